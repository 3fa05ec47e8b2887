"""One native call: its jobs as words, with the sizes and addresses that are filled in for each shape."""

import threading
from collections.abc import Collection, Mapping, Sequence
from contextvars import ContextVar
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from autoq.capture.caches import grown
from autoq.capture.sizes import Int, Size, evaluator, hint
from autoq.capture.steps import Native, Select
from autoq.capture.views import Buffer, View
from autoq.engine.native.jobs import Pointer, address
from autoq.quant.kernels.engine import Engine

# While it is set, each step adds its seconds under its layers' names, or else under its own type's.
TIMES: ContextVar[dict[str, float] | None] = ContextVar("times", default=None)

_MOST_SHAPES = 256
_MOST_KEPT = 256 << 20  # a thread keeps this much scratch memory between calls, since fresh pages are slow
_SCRATCH = threading.local()


def note_time(times: dict[str, float], layers: Sequence[str], kind: str, seconds: float) -> None:
    for name in layers or [f"<{kind}>"]:
        times[name] = times.get(name, 0.0) + seconds / max(1, len(layers))


def _phases(steps: Sequence[Native]) -> list[list[Native]]:
    """Steps that do not need each other, such as the query, key and value layers, run with no wait between them."""
    phases: list[list[Native]] = []
    written: set[Buffer] = set()
    for step in steps:
        if not phases or any(view.buffer in written for view in step.reads):
            phases.append([])
            written.clear()
        phases[-1].append(step)
        written.update(step.writes)
    return phases


def _bytes(buffer: Buffer) -> Int:
    return buffer.size * buffer.dtype.itemsize


def _slots(phases: Sequence[Sequence[Native]], outside: Collection[Buffer]) -> list[list[Buffer]]:
    """Groups the buffers that are never in use together, to share their memory."""
    last = {view.buffer: place for place, phase in enumerate(phases) for step in phase for view in step.reads}
    slots: list[list[Buffer]] = []
    room: list[int] = []
    busy_until: list[int] = []
    for place, phase in enumerate(phases):
        for step, buffer in [(own, b) for own in phase for b in own.writes if b not in outside]:
            size, free = hint(_bytes(buffer)), [slot for slot, until in enumerate(busy_until) if until < place]
            slot = min(free, key=lambda s: (room[s] < size, abs(room[s] - size), -busy_until[s]), default=len(slots))
            if slot == len(slots):
                slots, room, busy_until = [*slots, []], [*room, 0], [*busy_until, 0]
            slots[slot].append(buffer)
            # A thread that lags behind still counts a finished job's rows, so what a Select wrote must last.
            busy_until[slot] = len(phases) if isinstance(step, Select) else last.get(buffer, place)
            room[slot] = max(room[slot], size)
    return slots


class _Bound(NamedTuple):
    words: np.ndarray
    scratch: int
    work: int
    shapes: tuple[Any, ...]


class Script:
    """`wanted` are the buffers that something reads after it."""

    def __init__(
        self,
        steps: Sequence[Native],
        library: Engine,
        constants: Mapping[Buffer, Tensor],
        wanted: Collection[Buffer],
        growing: Mapping[Buffer, tuple[View, Buffer]],
    ) -> None:
        self.steps, self.constants, self._library = steps, constants, library
        phases, written = _phases(steps), {buffer for step in steps for buffer in step.writes}
        read = dict.fromkeys(view.buffer for step in steps for view in step.reads)
        self.inputs = [buffer for buffer in read if buffer not in written and buffer not in constants]
        self.outputs = list(dict.fromkeys(buffer for step in steps for buffer in step.writes if buffer in wanted))
        slots = _slots(phases, set(self.outputs))
        # A word is a number, plus a size, plus the start of a slot, plus an address that each call has its own of.
        base = {buffer: place for place, buffer in enumerate(self.inputs + self.outputs, 2)}
        slot_of = {buffer: place for place, slot in enumerate(slots, 1) for buffer in slot}
        sizes: dict[Int, int] = {0: 0}
        columns: list[tuple[int, int, int, int]] = []
        self._kept: list[Tensor] = []
        self._owners: list[Native] = []
        work: Int = 0

        def column(word: Any) -> tuple[int, int, int, int]:
            start, slot, own = 0, 0, 0
            if type(word) is Pointer:
                target, word = word.target, 0
                if type(target) is View:
                    word, target = target.offset * target.dtype.itemsize, target.buffer
                    slot, own = slot_of.get(target, 0), base.get(target, target in slot_of)
                if not own:
                    self._kept.append(constants.get(target, target).detach())
                    start = address(self._kept[-1])
            return (
                (start, sizes.setdefault(word, len(sizes)), slot, own)
                if type(word) is Size
                else (start + word, 0, slot, own)
            )

        for phase in phases:
            for step in phase:
                jobs = step.jobs()
                for job in jobs:
                    words = library.declarations.job_words(job, waits=job is not jobs[-1] or step is phase[-1])
                    columns += [(word, 0, 0, 0) if type(word) is int else column(word) for word in words]
                    self._owners.append(step)
                    work += job.work
        table = np.array(columns, np.int64)
        self._numbers, self._varying = table[:, 0].copy(), np.flatnonzero(table[:, 1:].any(1))
        self._starts, self._sizes, self._slots, self._bases = table[self._varying].T.copy()
        views = [growing[buffer][0] if buffer in growing else None for buffer in self.outputs]
        self._extended = [
            growing[buffer][1] if buffer in growing and growing[buffer][1] in read else None for buffer in self.outputs
        ]
        self.whole_views = [
            view for view, old in zip(views, self._extended, strict=True) if view and old
        ]  # as it makes them
        shapes = tuple(
            (view.shape, view.strides) if view and old else buffer.shape
            for buffer, view, old in zip(self.outputs, views, self._extended, strict=True)
        )
        needs = tuple(tuple(dict.fromkeys(map(_bytes, slot))) for slot in slots)
        self._evaluate = evaluator((tuple(sizes), needs, work, shapes))
        self._bound: dict[tuple[int, ...], _Bound] = {}
        self._spare: list[np.ndarray] = []  # copies of the words that no call is using

    def _bind(self, symbols: list[int]) -> _Bound:
        sizes, needs, work, shapes = self._evaluate(symbols)
        # The odd extra lines keep slots from starting at the same place in a page, where they would share cache sets.
        starts = np.cumsum([0, 0, *(-(-max(need) // 64) * 64 + 320 for need in needs)])
        return _Bound(self._starts + np.array(sizes)[self._sizes] + starts[self._slots], int(starts[-1]), work, shapes)

    def _scratch(self, size: int) -> Tensor:
        scratch = getattr(_SCRATCH, "memory", None)
        if scratch is None or scratch.nbytes < size:
            scratch = self._library.empty((size + 64,), torch.uint8)
            _SCRATCH.memory = scratch if size <= _MOST_KEPT else None
        return scratch

    def __call__(self, values: dict[Buffer, Tensor], symbols: list[int]) -> None:
        if (bound := self._bound.get(key := tuple(symbols))) is None:
            if len(self._bound) >= _MOST_SHAPES:
                self._bound = {}
            bound = self._bound[key] = self._bind(symbols)
        outputs = [
            grown(values[old], *shape) if old else self._library.empty(shape, buffer.dtype)
            for shape, buffer, old in zip(bound.shapes, self.outputs, self._extended, strict=True)
        ]
        tensors = self._scratch(bound.scratch), *[values[buffer] for buffer in self.inputs], *outputs
        if not all(addresses := [*map(Tensor.data_ptr, tensors)]):  # each was checked as it entered the program
            raise TypeError("autoq's native code cannot read a tensor with no values")
        try:
            words = self._spare.pop()
        except IndexError:
            words = self._numbers.copy()
        words[self._varying] = bound.words + np.array([0, *addresses])[self._bases]
        seconds = None if (times := TIMES.get()) is None else np.zeros(len(self._owners))
        self._library.run(words.ctypes.data, len(words), bound.work, None if seconds is None else seconds.ctypes.data)
        self._spare.append(words)
        values.update(zip(self.outputs, outputs, strict=True))
        if times is not None and seconds is not None:
            for step, own in zip(self._owners, seconds.tolist(), strict=True):
                note_time(times, step.layers, type(step).__name__, own)
