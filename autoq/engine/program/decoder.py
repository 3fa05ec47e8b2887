"""Drives C's decoder, which holds a state between steps. c/decoding/decoder.h describes both."""

import ctypes
import weakref
from array import array
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from autoq.engine.native.library import Library, NotFinite, OpenMP
from autoq.engine.program.chooser import Chooser
from autoq.engine.program.runner import Runner
from autoq.engine.program.steps import StepBlock

_AXES = 8
_STATE_TENSOR_WORDS = 5 + 2 * _AXES
_REASON_BYTES = 256


class StateTensor(NamedTuple):
    address: int
    bytes: int  # none for a counter
    item_bytes: int
    shape: Sequence[int]
    strides: Sequence[int]
    may_grow: bool = False  # into the bytes after its last value

    def words(self) -> list[int]:
        padding = [0] * (_AXES - len(self.shape))
        return [*self[:3], len(self.shape), *self.shape, *padding, *self.strides, *padding, self.may_grow]


class StepProgram:
    """For one caller at a time."""

    def __init__(self, step: StepBlock, runner: Runner, threads: int, openmp: OpenMP) -> None:
        self._kept = step, runner  # C goes on reading them
        words = step.words.ctypes.data, len(step.words)
        no_limits = 0
        self._struct = array("q", [*runner.addresses, *words, no_limits, threads, *(each or 0 for each in openmp)])
        self.address = self._struct.buffer_info()[0]


class Decoder:
    """Its steps raise OtherBranch for a program that does not fit. The state's memory must outlive it."""

    def __init__(self, library: Library, state: Sequence[StateTensor]) -> None:
        self._library, self._count = library, len(state)
        self._reason = ctypes.create_string_buffer(_REASON_BYTES)
        self._handle = ctypes.c_void_p()
        words = array("q", [word for tensor in state for word in tensor.words()])
        self._check(library.c.new_decoder(words.buffer_info()[0], len(state), ctypes.byref(self._handle), self._reason))
        self.close = weakref.finalize(self, library.c.free_decoder, self._handle)
        self.close.atexit = False  # a daemon thread may be running it

    def _check(self, status: int) -> None:
        if status:
            raise self._library.failure(status, self._reason.value.decode())

    def decode(self, program: StepProgram, chooser: Chooser, most_steps: int) -> None:
        """Raises FloatingPointError itself, and not NotFinite, if a step was taken and no token could be chosen."""
        try:
            self._check(self._library.c.decode(self._handle, program.address, chooser.handle, most_steps, self._reason))
        except NotFinite:
            if self._reason.value:
                raise FloatingPointError(self._reason.value.decode()) from None
            raise

    def decode_step(self, program: StepProgram, tokens: np.ndarray) -> np.ndarray:
        """Returns a copy of the logits."""
        tokens = np.ascontiguousarray(tokens, np.int64)
        logits = array("q", [0] * 4)
        given = tokens.ctypes.data, *tokens.shape
        decode_step = self._library.c.decode_step
        self._check(decode_step(self._handle, program.address, *given, logits.buffer_info()[0], self._reason))
        address, rows, vocabulary, stride = logits
        values = np.ctypeslib.as_array((ctypes.c_float * ((rows - 1) * stride + vocabulary)).from_address(address))
        strides = stride * values.itemsize, values.itemsize
        return np.lib.stride_tricks.as_strided(values, (rows, vocabulary), strides).copy()

    def state(self) -> list[StateTensor]:
        words = np.empty((self._count, _STATE_TENSOR_WORDS), np.int64)
        self._library.c.describe_state(self._handle, words.ctypes.data)
        return [
            StateTensor(address, size, item_bytes, axes[:rank], axes[_AXES : _AXES + rank])
            for address, size, item_bytes, rank, *axes in words.tolist()
        ]

    def read_state(self, number: int, address: int) -> None:
        """Into memory with the tensor's shape and strides."""
        self._library.c.read_state(self._handle, number, address)
