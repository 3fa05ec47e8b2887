"""Runs a block through C, which works out its sizes and addresses. The caller brings the memory and the threads."""

import ctypes
import struct
import weakref
from array import array
from collections.abc import Sequence

from autoq.engine.native.library import NO_OPENMP, Library, OpenMP
from autoq.engine.program.block import Block
from autoq.engine.program.memory import bytes_of

# The words of C's Binding.
ARENA_BYTES, WORK, FAILED_GUARD, SIZES = range(4)
_REASON_BYTES = 256


class Runner:
    """For one caller at a time."""

    def __init__(self, library: Library, block: Block, weight_addresses: Sequence[int]) -> None:
        self._library = library
        self._block = block  # C goes on reading it
        memory = array("q")
        for weight, address in zip(block.weights, weight_addresses, strict=True):
            memory.extend((address, bytes_of(weight)))  # type: ignore[arg-type]
        instance, reason = ctypes.c_void_p(), ctypes.create_string_buffer(_REASON_BYTES)
        words = block.words.ctypes.data, len(block.words)
        weights = memory.buffer_info()[0], len(block.weights)
        if status := library.c.new_instance(*words, *weights, ctypes.byref(instance), reason):
            raise library.failure(status, reason.value.decode())
        self._instance = instance
        weakref.finalize(self, library.c.free_instance, instance).atexit = False  # a daemon thread may be running it
        self._binding = array("q", [0]) * (SIZES + block.size_count)
        self._binding_address = self._binding.buffer_info()[0]
        self._write_symbols = struct.Struct(f"{block.symbol_count}q").pack_into

    @property
    def addresses(self) -> tuple[int, int]:
        """Of C's Instance and Binding."""
        return self._instance.value or 0, self._binding_address

    def bind(self, symbols: Sequence[int]) -> "array[int]":
        """Returns C's Binding, which holds until the next call. Raises OtherBranch if a guard fails."""
        self._write_symbols(self._binding, (SIZES + 1) * self._binding.itemsize, *symbols)
        if status := self._library.c.bind_sizes(self._instance, self._binding_address):
            raise self._library.failure(status)
        return self._binding

    def check(self, memory_limit: int, trusts_inputs: bool = False) -> None:
        """After `bind`. Raises InvalidProgram if a job could leave its buffers, and MemoryError past a limit."""
        limits, reason = array("q", [memory_limit, trusts_inputs]), ctypes.create_string_buffer(_REASON_BYTES)
        status = self._library.c.check_instance(self._instance, self._binding_address, limits.buffer_info()[0], reason)
        if status:
            raise self._library.failure(status, reason.value.decode())

    def run(
        self, addresses: Sequence[int], threads: int = 1, openmp: OpenMP = NO_OPENMP, seconds: int | None = None
    ) -> None:
        """After `bind`, with the addresses of the arena, the inputs and the outputs.

        `seconds` is the address of a float64 for each job, which receives its time.
        """
        table = array("q", addresses)
        run = self._library.c.run_instance
        if status := run(self._instance, self._binding_address, table.buffer_info()[0], threads, *openmp, seconds):
            raise self._library.failure(status)
