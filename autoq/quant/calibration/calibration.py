"""Watches the float model run: calibration statistics, and what may safely be fused or shared."""

from collections import deque
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode

from autoq.errors import InputError
from autoq.quant.batches import Caller, cloned, is_empty, tensors_in
from autoq.quant.calibration.statistics import Statistics
from autoq.quant.discovery import copy_of
from autoq.quant.fusion.capture import NotCaptured, Step, capture
from autoq.quant.fusion.program import Program
from autoq.quant.geometry import Geometry
from autoq.quant.layers.base import Layer
from autoq.quant.layers.linear_handler import LinearHandler


@dataclass(frozen=True)
class Rewrites:
    """Speed-ups that are known to be safe for this model. They are saved with it."""

    captured: list[str] = field(default_factory=list)  # modules that run as a Program
    shared: list[list[str]] = field(default_factory=list)  # layers that read one tensor, in calling order
    channels_last: bool = False
    attention: list[str] = field(default_factory=list)  # modules that call torch's attention


@contextmanager
def watching(modules: Mapping[str, nn.Module], before: Callable[[str, tuple, dict], None]) -> Iterator[None]:
    with ExitStack() as stack:
        for name, module in modules.items():
            hook = partial(lambda name, _, args, kwargs: before(name, args, kwargs), name)
            stack.enter_context(module.register_forward_pre_hook(hook, with_kwargs=True))
        yield


def first_input(args: tuple, kwargs: dict) -> Any:
    return args[0] if args else next(iter(kwargs.values()))


def relative_error(found: Any, expected: Any) -> float:
    """Relative L2 distance between two nestings of tensors; infinite if their shapes differ."""
    left, right = list(tensors_in(found)), list(tensors_in(expected))
    if [t.shape for t in left] != [t.shape for t in right]:
        return torch.inf
    error = power = 0.0
    for a, b in zip(left, right, strict=True):
        a, b = (t.detach().float().nan_to_num(0, 0, 0) for t in (a, b))
        error += float(torch.linalg.vector_norm(a - b)) ** 2
        power += float(torch.linalg.vector_norm(b)) ** 2
    return (error / max(power, 1e-30)) ** 0.5


class _CallWatch(TorchFunctionMode):
    """Notices attention, and calls that fail or mean something else on a channels-last tensor."""

    def __init__(self) -> None:
        super().__init__()
        self.views = False
        self.last_layer = ""
        self.before_attention: dict[str, None] = {}  # layers, in order

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if getattr(func, "__name__", "") in ("view", "view_as", "as_strided", "stride", "view_as_complex"):
            self.views = True
        if func is F.scaled_dot_product_attention and self.last_layer:
            self.before_attention[self.last_layer] = None
        return func(*args, **(kwargs or {}))


class Calibration:
    """One pass over the calibration batches, which serves every choice."""

    def __init__(self, model: nn.Module, layers: dict[str, Layer], caller: Caller) -> None:
        self.model, self.layers, self.caller = model, layers, caller
        self.statistics: dict[str, Statistics] = {}
        self.called: set[str] = set()
        self.example: Any = None
        self.rewrites = Rewrites()
        self.programs: dict[str, list[Step]] = {}
        self.notes: list[str] = []

    @torch.no_grad()
    def calibrate(self, batches: Iterable[Any], observers: Collection[str]) -> None:
        for name, layer in self.layers.items():
            if layer.handler and (statistics := layer.handler.statistics(layer, observers)):
                self.statistics[name] = statistics
        number, calls = 0, _CallWatch()
        recent: deque[tuple[Tensor, int, str]] = deque(maxlen=4)
        follows: dict[str, set[str]] = {name: set() for name in self.layers}

        def record(name: str, args: tuple, kwargs: dict) -> None:
            self.called.add(name)
            calls.last_layer = name
            if name not in self.statistics:
                return
            x = first_input(args, kwargs)
            try:
                self.statistics[name].update(x)
            except InputError as error:
                raise InputError(f'layer "{name}", calibration batch {number}: {error}') from None
            version = -1 if x.is_inference() else x._version
            leader = next((first for seen, then, first in recent if seen is x and then == version >= 0), None)
            if leader is None:
                recent.append((x, version, name))
            follows[name].add(name if leader is None else leader)

        spatial_output = False
        with watching({name: layer.module for name, layer in self.layers.items()}, record):
            for number, batch in enumerate(batches):  # noqa: B007 (`record` reads it)
                if is_empty(batch):
                    continue
                if self.example is None:
                    self.caller.check(self.model, batch)
                    self.example = cloned(batch)
                with calls:
                    output = self.caller(self.model, batch)
                spatial_output |= any(tensor.dim() > 2 for tensor in tensors_in(output))
        if self.example is None:
            raise InputError("calibration: there are no batches, or all are empty")
        groups: dict[str, list[str]] = {}
        for name, leaders in follows.items():
            if len(leaders) == 1 and name not in leaders:
                groups.setdefault(leader := next(iter(leaders)), [leader]).append(name)
        self._capture()
        attention = list(dict.fromkeys(map(self._caller_of, calls.before_attention)))
        channels_last = not (calls.views or spatial_output)
        self.rewrites = Rewrites(list(self.programs), list(groups.values()), channels_last, attention)

    def _caller_of(self, name: str) -> str:
        """The nearest module around a layer that is more than a container."""
        name = name.rpartition(".")[0]
        container = isinstance(self.model.get_submodule(name), nn.Sequential | nn.ModuleList | nn.ModuleDict)
        return self._caller_of(name) if name and container else name

    def residual_readers(self) -> set[str]:
        """The convolutions whose input is also added on further down. That sum then reads their codes too."""
        found = set()
        for name, steps in self.programs.items():
            fused = [step for step in steps if step.op == "layer"]
            added = {slot for step in fused for slot in step.args[1:]}
            found |= {f"{name}.{step.target}".removeprefix(".") for step in fused if step.args[0] in added}
        return {name for name in found if name in self.layers and self.layers[name].is_convolution}

    def inputs_of(self, names: Collection[str]) -> dict[str, Tensor]:
        """What each of these modules is first called with on the example, where that is one tensor."""
        found: dict[str, Tensor] = {}

        def keep(name: str, args: tuple, kwargs: dict) -> None:
            if name not in found and len(args) == 1 and isinstance(args[0], Tensor) and not kwargs:
                found[name] = args[0].clone()

        with watching({name: self.model.get_submodule(name) for name in names}, keep):
            self.caller(self.model, self.example)
        return found

    def _capture(self) -> None:
        programs, refused = capture_all(self.model, self.layers)
        for name, x in (self.inputs_of(programs) if programs else {}).items():
            module, mine, theirs = self.model.get_submodule(name), x.clone(), x.clone()
            try:
                found = Program(module, programs[name])(mine)
                expected = module.forward(theirs)
                same = type(found) is type(expected) and relative_error([found, mine], [expected, theirs]) < 1e-4
            except Exception:
                same = False
            if same:
                self.programs[name] = programs[name]
            else:
                refused[name] = "its captured graph computes something else"
        inside = {part for name in self.programs for part in self.model.get_submodule(name).modules()}
        for name, reason in refused.items():
            loose = [part for part in self.model.get_submodule(name).children() if part not in inside]
            if any(isinstance(part, nn.modules.batchnorm._BatchNorm) for part in loose):
                self.notes.append(f'Batch norm in "{name or "the model"}" is not folded: {reason}.')


def capture_all(
    model: nn.Module, layers: Mapping[str, Layer], only: Collection[str] | None = None
) -> tuple[dict[str, list[Step]], dict[str, str]]:
    """The outermost modules that can be captured (or `only` those), and why those around them cannot."""
    scratch = copy_of(model, share=True)
    products = [layer for layer in layers.values() if isinstance(layer.handler, LinearHandler)]
    dims = {scratch.get_submodule(layer.name): Geometry.of(layer.source).dims for layer in products}
    programs, refused = {}, {}
    covered: set[nn.Module] = set()
    for name, module in list(scratch.named_modules()):
        if module in covered or name in layers or (only is not None and name not in only):
            continue
        if not any(part in dims for part in module.modules()) or "forward" in vars(module):
            continue
        try:
            programs[name] = capture(module, dims)
            covered.update(module.modules())
        except NotCaptured as why:
            refused[name] = str(why)
    return programs, refused
