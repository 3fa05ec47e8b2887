"""Fills in a native call's words for given sizes and addresses. Whoever runs it brings the memory and the threads."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from autoq.engine.ir.sizes import evaluator
from autoq.engine.ir.views import Scalar, Weight
from autoq.engine.program.native_call import NativeCall

_MOST_BINDINGS = 256
_CACHE_LINE = 64
_STAGGER = 5 * _CACHE_LINE  # slots that started at the same place in a page would compete for the same cache sets


class Binding(NamedTuple):
    """For one value of each symbol."""

    relocated: np.ndarray  # the words that vary, but for the addresses
    arena_bytes: int
    work: int
    extras: Any


class Runner:
    """Any number of threads may use one at once."""

    def __init__(self, call: NativeCall, address_of: Callable[[Weight], int], extras: Any = ()) -> None:
        """`extras` are sizes, in nested tuples, whose values the caller wants with each binding."""
        self._words = call.words.copy()
        self._scalars: list[np.ndarray] = []
        for place, buffer in call.constants:
            if isinstance(buffer, Scalar):
                with np.errstate(over="ignore"):
                    self._scalars.append(np.array([buffer.value], np.float32))
                self._words[place] += self._scalars[-1].ctypes.data
            elif isinstance(buffer, Weight):
                self._words[place] += address_of(buffer)
        self._places, self._sizes, self._slots, self._addresses = call.relocations.T.copy()
        self._numbers = self._words[self._places]
        self._evaluate = evaluator((call.sizes, call.slots, call.work, extras))
        self._bindings: dict[tuple[int, ...], Binding] = {}
        self._idle_words: list[np.ndarray] = []  # copies that no call is using

    def bind(self, symbols: Sequence[int]) -> Binding:
        key = tuple(symbols)
        if (binding := self._bindings.get(key)) is None:
            if len(self._bindings) >= _MOST_BINDINGS:
                self._bindings = {}
            sizes, slots, work, extras = self._evaluate(key)
            lengths = [-(-max(slot) // _CACHE_LINE) * _CACHE_LINE + _STAGGER for slot in slots]
            starts = np.cumsum([0, 0, *lengths])
            relocated = self._numbers + np.array(sizes)[self._sizes] + starts[self._slots]
            binding = self._bindings[key] = Binding(relocated, int(starts[-1]), work, extras)
        return binding

    def run(self, binding: Binding, addresses: Sequence[int], launch: Callable[..., None], *options: Any) -> None:
        """`addresses` are the arena's, the inputs' and the outputs'.

        `launch` is given the address of the words, their count, and then the options.
        """
        try:
            words = self._idle_words.pop()
        except IndexError:
            words = self._words.copy()
        words[self._places] = binding.relocated + np.array([0, *addresses])[self._addresses]
        launch(words.ctypes.data, len(words), *options)
        self._idle_words.append(words)
