"""A captured module: a list of steps, each of which reads views and writes new buffers."""

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, fields
from functools import cached_property
from typing import Any, ClassVar

from torch import Tensor

from autoq.capture.sizes import Guards, Size
from autoq.capture.views import Buffer, View


class NotCaptured(BaseException):
    """The message says why. It is raised through the user's code, which must not be able to catch it."""


def mapped(value: Any, function: Callable[[Any], Any]) -> Any:
    """Arguments with `function` applied to each. Unlike torch's pytrees, this looks inside slices and sizes."""
    if isinstance(value, tuple | list):
        items = [mapped(item, function) for item in value]
        return items if isinstance(value, list) else getattr(value, "_make", tuple)(items)
    if isinstance(value, dict):
        return {key: mapped(item, function) for key, item in value.items()}
    return slice(*mapped((value.start, value.stop, value.step), function)) if type(value) is slice else function(value)


def leaves_in(value: Any, kind: Any = object) -> list[Any]:
    if isinstance(value, tuple | list | dict | slice):
        items = (value.start, value.stop, value.step) if isinstance(value, slice) else value
        return [
            leaf for item in (items.values() if isinstance(items, dict) else items) for leaf in leaves_in(item, kind)
        ]
    return [value] if isinstance(value, kind) else []


def views_in(value: Any) -> list[View]:
    return leaves_in(value, View)


@dataclass(frozen=True, eq=False, kw_only=True)
class Step:
    written: ClassVar[tuple[str, ...]] = ("out",)  # the fields that hold what it writes

    out: Any
    layers: tuple[str, ...] = ()  # whose choices decide its time

    @cached_property
    def reads(self) -> list[View]:
        return views_in([getattr(self, f.name) for f in fields(self) if f.name not in self.written])

    @cached_property
    def writes(self) -> list[Buffer]:
        return [view.buffer for view in views_in([getattr(self, name) for name in self.written])]


@dataclass(frozen=True, eq=False, kw_only=True)
class Call(Step):
    """A call of torch, with views and sizes among its arguments. A layer's has no `function`, and names it instead."""

    function: Callable[..., Any] | None
    name: str
    args: tuple[Any, ...]
    kwargs: Mapping[str, Any] = field(default_factory=dict)
    operation: str = ""  # what it is known to do
    given: Mapping[str, Any] = field(default_factory=dict)  # that operation's arguments
    in_place: bool = False  # it gets a copy of its first argument, and that is its result
    binds: tuple[Size, ...] = ()  # symbols that only its result can tell
    expected: Any = None  # with no `out`, what it must return for the graph to hold


@dataclass(frozen=True)
class Graph:
    inputs: list[View]
    steps: list[Step]
    outputs: list[View]
    constants: Mapping[Buffer, Tensor]
    guards: Guards
    symbols: int
    growing: Mapping[Buffer, tuple[View, Buffer]] = field(default_factory=dict)  # a cache's, and the input it extends

    @cached_property
    def producer(self) -> dict[Buffer, Step]:
        return {buffer: step for step in self.steps for buffer in step.writes}

    @cached_property
    def readers(self) -> dict[Buffer, list[Step | None]]:
        """None stands for the caller."""
        found: dict[Buffer, list[Step | None]] = defaultdict(list)
        for step in self.steps:
            for buffer in dict.fromkeys(view.buffer for view in step.reads):
                found[buffer].append(step)
        for view in self.outputs:
            found[view.buffer].append(None)
        return found

    def call_for(self, view: Any, *operations: str, alone: bool = True) -> Call | None:
        """The call, doing one of these, whose result is this very view. With `alone`, only one step may read that."""
        call = self.producer.get(view.buffer) if isinstance(view, View) else None
        fits = isinstance(call, Call) and call.out == view and call.operation in operations
        return call if fits and isinstance(call, Call) and not (alone and len(self.readers[view.buffer]) > 1) else None


def pruned(steps: Sequence[Step], outputs: Sequence[View]) -> list[Step]:
    """Without the steps whose results nothing needs."""
    needed, kept = {view.buffer for view in outputs}, []
    for step in reversed(steps):
        if needed.intersection(step.writes) or (isinstance(step, Call) and (step.binds or step.out is None)):
            needed.update(view.buffer for view in step.reads)
            kept.append(step)
    return kept[::-1]
