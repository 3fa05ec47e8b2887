"""Runs a native call on torch's tensors and threads."""

import threading
from typing import Any

import numpy as np
import torch
from torch import Tensor

from autoq.capture.caches import grown
from autoq.capture.dtypes import torch_dtype
from autoq.capture.times import TIMES, note_time
from autoq.capture.values import Externals, Values
from autoq.engine.ir.views import Buffer, View, Weight
from autoq.engine.program.native_call import NativeCall
from autoq.engine.program.program import Program
from autoq.engine.program.runner import Runner
from autoq.quant.kernels.engine import Engine
from autoq.quant.kernels.memory import address

_MOST_KEPT = 256 << 20  # a thread keeps an arena of up to this many bytes between calls, since fresh pages are slow
_ARENA = threading.local()


def _arena(engine: Engine, size: int) -> Tensor:
    arena = getattr(_ARENA, "memory", None)
    if arena is None or arena.nbytes < size:
        arena = engine.empty((size + 64,), torch.uint8)
        _ARENA.memory = arena if size <= _MOST_KEPT else None
    return arena


class NativeStep:
    def __init__(self, call: NativeCall, program: Program, engine: Engine, externals: Externals) -> None:
        self._call = call
        self._engine = engine
        self._weights = externals.weights
        self._held: list[Tensor] = []  # so that their memory outlives a change to the model
        self._dtypes = [torch_dtype(buffer.dtype) for buffer in call.outputs]
        self._extended: list[Buffer | None] = []  # for each output, the cache in whose memory it grows
        self.caches: list[View] = []  # the outputs whose tensors it makes exactly as the caller gets them
        layouts: list[Any] = []
        for buffer in call.outputs:
            cache = program.caches.get(buffer)
            if cache and cache.old in call.inputs:
                self._extended.append(cache.old)
                self.caches.append(cache.new)
                layouts.append((cache.new.shape, cache.new.strides))
            else:
                self._extended.append(None)
                layouts.append(buffer.shape)
        self._runner = Runner(call, self._address_of, tuple(layouts))

    def _address_of(self, weight: Weight) -> int:
        self._held.append(self._weights[weight.name].detach())
        return address(self._held[-1])

    def __call__(self, values: Values, symbols: list[int]) -> None:
        call, engine = self._call, self._engine
        binding = self._runner.bind(symbols)
        outputs = [
            grown(values[source], *layout) if source else engine.empty(layout, dtype)
            for layout, dtype, source in zip(binding.extras, self._dtypes, self._extended, strict=True)
        ]
        tensors = _arena(engine, binding.arena_bytes), *[values[buffer] for buffer in call.inputs], *outputs
        addresses = list(map(Tensor.data_ptr, tensors))  # each was checked as it entered the program
        if not all(addresses):
            raise TypeError("autoq's native code cannot read a tensor with no values")
        if (times := TIMES.get()) is None:
            self._runner.run(binding, addresses, engine.run, binding.work)
        else:
            seconds = np.zeros(len(call.job_ops))
            self._runner.run(binding, addresses, engine.run, binding.work, seconds.ctypes.data)
            for op, job_seconds in zip(call.job_ops, seconds.tolist(), strict=True):
                note_time(times, op.layers, type(op).__name__, job_seconds)
        values.update(zip(call.outputs, outputs, strict=True))
