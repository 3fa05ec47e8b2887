"""Runs a native call on torch's tensors and threads."""

import math
import threading
from collections.abc import Callable, Sequence
from operator import itemgetter
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from autoq.capture.caches import ROOM, grown, with_room
from autoq.capture.dtypes import torch_dtype
from autoq.capture.errors import Miss
from autoq.capture.times import TIMES, note_time
from autoq.capture.values import Externals, Values
from autoq.engine.ir.views import Buffer, Shape, View
from autoq.engine.native.library import OtherBranch
from autoq.engine.program.block import Block, block_of
from autoq.engine.program.native_call import NativeCall
from autoq.engine.program.program import Program
from autoq.engine.program.runner import ARENA_BYTES, SIZES, WORK, Runner
from autoq.quant.kernels.engine import Engine, openmp, threads_for
from autoq.quant.kernels.memory import address

_MOST_KEPT = 256 << 20  # a thread keeps an arena of up to this many bytes between calls, since fresh pages are slow
_ARENA = threading.local()


def _arena(engine: Engine, size: int) -> Tensor:
    arena = getattr(_ARENA, "memory", None)
    if arena is None or arena.nbytes < size:
        arena = engine.empty((size + 64,), torch.uint8)
        _ARENA.memory = arena if size <= _MOST_KEPT else None
    return arena


def _shape_reader(shape: Shape, block: Block) -> Callable[[Sequence[int]], Any]:
    """A function from a binding to these sizes, as a tuple."""
    places = [SIZES + block.size_numbers[size] for size in shape]
    if len(places) > 1:
        return itemgetter(*places)
    return lambda binding: tuple(binding[place] for place in places)


class _Output(NamedTuple):
    """Its shape and strides are places in the step's list of shapes."""

    dtype: torch.dtype
    shape: int
    strides: int = 0
    old: Buffer | None = None  # the cache in whose memory it grows, which needs the strides


class NativeStep:
    """Any number of threads may call one at once."""

    def __init__(self, call: NativeCall, program: Program, engine: Engine, externals: Externals) -> None:
        self._call = call
        self._engine = engine
        self.caches: list[View] = []  # the outputs whose tensors it makes exactly as the caller gets them
        self._outputs: list[_Output] = []
        shapes: dict[Shape, int] = {}  # a model's caches share theirs
        for buffer in call.outputs:
            cache = program.caches.get(buffer)
            if cache and not cache.is_window and cache.old in call.inputs:
                self.caches.append(cache.new)
                shape = shapes.setdefault(cache.new.shape, len(shapes))
                strides = shapes.setdefault(cache.new.strides, len(shapes))
                self._outputs.append(_Output(torch_dtype(buffer.dtype), shape, strides, cache.old))
            else:
                self._outputs.append(_Output(torch_dtype(buffer.dtype), shapes.setdefault(buffer.shape, len(shapes))))
        wanted = [size for shape in shapes for size in shape]
        self._block = block_of(call, program.symbol_count, engine.declarations, wanted)
        self._shape_readers = [_shape_reader(shape, self._block) for shape in shapes]
        # Their memory must outlive a change to the model.
        self._weights = [externals.weights[weight.name].detach() for weight in self._block.weights]
        self._idle_runners = [self._new_runner()]

    def _new_runner(self) -> Runner:
        return Runner(self._engine.library, self._block, list(map(address, self._weights)))

    def __call__(self, values: Values, symbols: list[int]) -> None:
        try:
            runner = self._idle_runners.pop()
        except IndexError:
            runner = self._new_runner()
        try:
            self._run(runner, values, symbols)
        except OtherBranch:
            raise Miss from None
        finally:
            self._idle_runners.append(runner)

    def _empty(self, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
        if not (room := ROOM.get()):
            return self._engine.empty(shape, dtype)
        return with_room(self._engine.empty((math.ceil(math.prod(shape) * (1 + room)),), dtype), shape)

    def _run(self, runner: Runner, values: Values, symbols: list[int]) -> None:
        call, engine = self._call, self._engine
        binding = runner.bind(symbols)
        shapes = [read(binding) for read in self._shape_readers]
        outputs = [
            grown(values[old], shapes[shape], shapes[strides]) if old else self._empty(shapes[shape], dtype)
            for dtype, shape, strides, old in self._outputs
        ]
        tensors = _arena(engine, binding[ARENA_BYTES]), *map(values.__getitem__, call.inputs), *outputs
        addresses = list(map(Tensor.data_ptr, tensors))  # each was checked as it entered the program
        if not all(addresses):
            raise TypeError("autoq's native code cannot read a tensor with no values")
        threads = threads_for(binding[WORK])
        if (times := TIMES.get()) is None:
            runner.run(addresses, threads, openmp())
        else:
            seconds = np.zeros(len(call.job_ops))
            runner.run(addresses, threads, openmp(), seconds.ctypes.data)
            for op, job_seconds in zip(call.job_ops, seconds.tolist(), strict=True):
                note_time(times, op.layers, type(op).__name__, job_seconds)
        values.update(zip(call.outputs, outputs, strict=True))
