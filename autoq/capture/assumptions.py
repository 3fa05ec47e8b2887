"""What a capture takes for granted about a module, and a quick check that it is still so."""

import dataclasses
import gc
import operator
import sys
import sysconfig
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from itertools import starmap
from pathlib import Path
from types import FrameType, ModuleType
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from autoq.capture.errors import NotCaptured
from autoq.capture.versions import versions_of
from autoq.quant.kernels.memory import has_memory
from autoq.quant.layers.base import QuantLayer

PLAIN = (bool, int, float, str, type(None))
_LARGEST = 256  # a container with more items, such as a vocabulary, is watched only for its length
_DEEPEST = 4  # for objects within objects within a module
_UNWATCHED = frozenset(vars(nn.Module())) - {
    *("_parameters", "_buffers", "_modules", "_forward_hooks", "_forward_pre_hooks"),
}
_LIBRARIES = (*(sysconfig.get_path(name) for name in ("stdlib", "purelib")), str(Path(__file__).parents[1]), "<frozen")
_OUTSIDE_WORLD = {"time", "io", "_io", "posix", "nt", "datetime", "_datetime"}
_REQUIRES_GRAD = operator.attrgetter("requires_grad")


class Assumptions:
    """A module's attributes, hooks, children and classes, where its tensors lie, and the globals that its code reads.

    The tensors' values are not among them: the engine reads those where they lie.
    """

    def __init__(self, module: nn.Module) -> None:
        self.tensors: dict[int, Tensor] = {}
        self._seen: set[int] = set()
        self._containers: list[Any] = []
        self._contents: list[Any] = []
        self._large: list[Any] = []
        self._lengths: list[int] = []
        self._globals: list[tuple[dict[str, Any], str, Any]] = []
        self._addresses: list[int] = []
        self._gradients: list[bool] = []
        self._memory: list[Tensor] = []  # kept, so that other values cannot come to lie at the same address
        self._counted = 0
        self._read_versions: Callable[[], bytes] | None = None
        self._watch(module, _DEEPEST)

    def _keep(self, container: Any, contents: Any) -> None:
        self._containers.append(container)
        self._contents.append(contents)

    def _watch(self, value: Any, depth: int) -> None:
        if type(value) in PLAIN or id(value) in self._seen:
            return
        self._seen.add(id(value))
        if isinstance(value, Tensor):
            if has_memory(value):
                self.tensors[id(value)] = value
                self._memory.append(value.detach())
                self._addresses.append(value.data_ptr())
                self._gradients.append(value.requires_grad)
        elif isinstance(value, nn.Module):
            self._keep(vars(value), dict(vars(value)))
            if id(type(value)) not in self._seen:
                self._seen.add(id(type(value)))
                [own] = gc.get_referents(vars(type(value)))  # the dictionary behind the proxy
                self._keep(own, dict(own))
            derived = ("derived", "packed") if isinstance(value, QuantLayer) else ()
            for name, item in vars(value).items():
                if name not in _UNWATCHED and name not in derived:
                    self._watch(item, _DEEPEST)
        elif isinstance(value, dict | list | set | tuple):
            items = value.values() if isinstance(value, dict) else value
            if len(value) > _LARGEST and not isinstance(next(iter(items)), nn.Module | Tensor):
                self._large.append(value)
                self._lengths.append(len(value))
                return
            if not isinstance(value, tuple):
                self._keep(value, next(kind(value) for kind in (dict, list, set) if isinstance(value, kind)))
            for item in items:
                self._watch(item, depth)
        elif depth and hasattr(value, "__dict__") and not (callable(value) or isinstance(value, ModuleType)):
            frozen = dataclasses.is_dataclass(value) and value.__dataclass_params__.frozen  # type: ignore[union-attr]
            if not frozen and type(value).__module__ != "logging":
                self._watch(vars(value), depth - 1)

    def _has_same_contents(self) -> bool:
        """With the caches cold, comparing every dictionary would take a twentieth of a small model's time."""
        if (read := self._read_versions) is None or len(self._containers) != self._counted:
            pairs = list(zip(self._containers, self._contents, strict=False))
            self._others = [pair for pair in pairs if not isinstance(pair[0], dict)]
            self._counted, self._versions = len(pairs), b""
            read = self._read_versions = versions_of([own for own, _ in pairs if isinstance(own, dict)])
        if (versions := read()) and versions == self._versions:
            return all(starmap(operator.eq, self._others))
        same = self._containers == self._contents
        self._versions = versions if same else b""
        return same

    def hold(self, gradients: bool = False) -> bool:
        try:
            return (
                self._has_same_contents()
                and list(map(Tensor.data_ptr, self.tensors.values())) == self._addresses
                and list(map(len, self._large)) == self._lengths
                and all(space.get(name) is value for space, name, value in self._globals)
                and (not gradients or list(map(_REQUIRES_GRAD, self.tensors.values())) == self._gradients)
            )
        except (RuntimeError, ValueError):  # an array took another's place, and `==` went on to compare their values
            return False

    def _notice(self, frame: FrameType, event: str, callee: Any) -> None:
        code = frame.f_code
        if event == "c_call":
            home = callee.__module__ or type(callee.__self__).__module__
            outside = home in _OUTSIDE_WORLD or callee is print
            if home in ("random", "_random") or (outside and _is_users(code.co_filename)):
                raise NotCaptured(f"it calls {callee.__name__}()")
        elif event == "call" and id(code) not in self._seen:
            self._seen.add(id(code))
            if _is_users(code.co_filename):
                with torch._C.DisableTorchFunction():
                    self._watch_names_in(frame)

    def _watch_names_in(self, frame: FrameType) -> None:
        for name in frame.f_globals.keys() & set(frame.f_code.co_names):
            self._globals.append((frame.f_globals, name, frame.f_globals[name]))
            self._watch(frame.f_globals[name], 1)
        for name in frame.f_code.co_freevars:
            self._watch(frame.f_locals.get(name), 1)

    @contextmanager
    def noticing(self) -> Iterator[None]:
        """Meanwhile, what the user's code reads outside its module is added, and what it does there is refused."""
        free, drawn = sys.getprofile() is None, np.random.get_state()  # a profiler that is running keeps its place
        collects = gc.isenabled()
        gc.disable()  # a collection runs other code's finalizers and callbacks, which would pass for the module's
        if free:
            sys.setprofile(self._notice)
        try:
            yield
        finally:
            if free:
                sys.setprofile(None)
            if collects:
                gc.enable()
        if not all(map(np.array_equal, drawn, np.random.get_state())):
            np.random.set_state(drawn)  # its own code is about to draw them again
            raise NotCaptured("it draws random numbers")


def _is_users(file: str) -> bool:
    return not file.startswith(_LIBRARIES) and "-packages" not in file


@contextmanager
def unnoticed() -> Iterator[None]:
    """Within `noticing`, for autoq's own work, which would be several times as slow."""
    profile = sys.getprofile()
    mine = isinstance(getattr(profile, "__self__", None), Assumptions)
    if mine:
        sys.setprofile(None)
    try:
        yield
    finally:
        if mine:
            sys.setprofile(profile)
