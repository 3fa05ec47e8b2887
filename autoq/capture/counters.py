"""Lets one program serve every value of a counter: an integer attribute of an argument, which calls change.

A sliding window's cache counts its tokens so. A counter enters a program as the length of a tensor that nothing reads,
and leaves it as a function of the inputs' sizes.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from autoq.engine.ir.sizes import Size, evaluator
from autoq.engine.ir.views import View, axis_of_each_size

Counters = Mapping[type, frozenset[str]]  # the names of the attributes, by the class that has them

LARGEST = 1 << 24  # a larger number is no count of tokens or calls, and stays a constant


def tensor_for(count: int) -> Tensor:
    """Its second axis shares a symbol with any other sequence of that length."""
    return torch.empty((1, count), dtype=torch.bool, device="cpu")


@dataclass(frozen=True)
class Count:
    """The length of the input at this place."""

    place: int

    def of(self, inputs: Sequence[Tensor]) -> int:
        return inputs[self.place].shape[1]


class ComputedCount:
    def __init__(self, size: Size, inputs: Sequence[View]) -> None:
        """Each of the size's symbols is an axis of an input."""
        self.size = size
        by_number = {min(length.symbols): where for length, where in axis_of_each_size(inputs).items()}
        self._axes = {number: by_number[number] for number in size.symbols}
        self._evaluate = evaluator(size)

    def of(self, inputs: Sequence[Tensor]) -> int:
        symbols: Any = {number: inputs[place].shape[axis] for number, (place, axis) in self._axes.items()}
        return self._evaluate(symbols)
