"""Knows the view that each tensor of a captured call stands for, and which tensors share memory.

In a graph nothing is changed in place and copies are left out, so torch's sharing of memory is followed here.
"""

import gc
import weakref
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import NamedTuple

from torch import Tensor

from autoq import torch_private
from autoq.capture.errors import NotCaptured
from autoq.engine.ir.views import View


class Sharing(Enum):
    """Whether a function's result shares its first argument's memory."""

    AS_SEEN = auto()  # on every call, or on none
    BY_LAYOUT = auto()  # where it can, as `reshape` does
    UNKNOWN = auto()


@dataclass(eq=False)
class Memory:
    """Of the tensors that may share their values, on this call or on one with other sizes."""

    is_callers: bool = False  # an input's or the model's
    writes: int = 0


@dataclass(frozen=True, eq=False)
class Origin:
    """Of the tensors that share their values on every call."""

    memory: Memory = field(default_factory=Memory)


class Traced(NamedTuple):
    view: View
    origin: Origin


class _Entry(NamedTuple):
    tensor: weakref.ref[Tensor]
    traced: Traced
    writes: tuple[int, int]


def _writes(tensor: Tensor, origin: Origin) -> tuple[int, int]:
    """Those that the tracer saw, and torch's own count, which has any that went past it."""
    return origin.memory.writes, torch_private.version(tensor)


class TracedTensors:
    def __init__(self) -> None:
        self._entries: dict[int, _Entry] = {}

    def bind(self, tensor: Tensor, traced: Traced) -> Traced:
        self._entries[id(tensor)] = _Entry(weakref.ref(tensor), traced, _writes(tensor, traced.origin))
        return traced

    def get(self, tensor: Tensor) -> Traced | None:
        entry = self._entries.get(id(tensor))
        if entry is None or entry.tensor() is not tensor:
            return None
        if entry.writes != _writes(tensor, entry.traced.origin):
            raise NotCaptured("it writes into a tensor through a view of it")
        return entry.traced


class MadeTensors:
    """Those that the call made."""

    def __init__(self) -> None:
        self._references: list[weakref.ref[Tensor]] = []

    def add(self, tensor: Tensor) -> None:
        self._references.append(weakref.ref(tensor))

    def _any_is_alive(self) -> bool:
        return any(reference() is not None for reference in self._references)

    def any_is_held(self) -> bool:
        if self._any_is_alive():
            gc.collect()  # a cycle may be all that holds it
        return self._any_is_alive()
