"""How a metric is computed from rows, so that any subset or resample of them can be scored again."""

import copy
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor, nn

from autoq.errors import InputError
from autoq.measure.outputs import Head, scored_outputs
from autoq.measure.spread import Spread, spreads_of
from autoq.models.batches import target_of

IGNORED = -100  # the label that torch and transformers leave out of a loss


def columns(*values: Tensor) -> np.ndarray:
    """Each one's sum for each row, side by side."""
    return torch.stack([c.reshape(len(c), -1).sum(1, dtype=torch.float64) for c in values], 1).numpy()


class Scoring:
    """By default a row is a total and a count, and the metric is their ratio."""

    name: str
    higher_is_better = True
    needs_labels = True
    reads_labels = True  # where there are any
    reads_spreads = False  # it needs `spreads`
    exponent = 1.0  # the drop grows about as this power of the distortion
    bounds: tuple[float, float] | None = None  # of what one thing that is counted can score
    evaluate: Callable[[nn.Module], float] | None = None  # a black box
    adds_up = True  # if not, rows are any objects, and `value` takes them all
    pooled = False  # a row's score depends on the other rows, and `together` works it out
    reads_answers = False  # of an encoder-decoder model, it judges what that generates
    generates = False  # and so it does for this model
    head = Head()
    spreads: Sequence[Spread] = ()  # of the float model's outputs

    def reading(self, head: Head, seen: Iterable[tuple[Any, Any]] = ()) -> Self:
        """A copy for one model. `seen` has some batches, each with the float model's output."""
        own = copy.copy(self)
        own.generates = self.reads_answers and head.follows_labels
        own.head = replace(head, outputs=()) if own.generates else head
        if self.reads_spreads:
            own.spreads = spreads_of(own.compared(batch, output) for batch, output in seen)
        return own

    def compared(self, batch: Any, output: Any) -> list[Tensor]:
        """The tensors whose `spreads` it needs."""
        return scored_outputs(output)

    def by_part(self, batch: Any) -> dict[str, "Scoring"]:
        """The same metric for each part of the output, by name, where it would otherwise see only the largest."""
        return {}

    def target(self, batch: Any, float_output: Any) -> Any:
        """What `rows` compares an output with."""
        return target_of(batch)

    def rows(self, output: Any, target: Any) -> np.ndarray:
        """[rows, columns] of numbers that add up."""
        raise NotImplementedError

    def together(self, rows: np.ndarray, float_rows: np.ndarray) -> np.ndarray:
        """The rows of all batches, as numbers that add up."""
        return rows

    def value(self, sums: np.ndarray) -> np.ndarray:
        return sums[..., 0] / np.maximum(sums[..., 1], 1e-300)

    def total(self, rows: np.ndarray) -> float:
        return float(self.value(rows.sum(0) if self.adds_up else rows))

    def extremes(self, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray] | None:
        """The best and the worst that a row as large as the largest of these could score, where that is known."""
        if self.bounds is None:
            return None
        low, high = (np.array([end, 1.0]) * rows[:, 1].max() for end in self.bounds)
        return (high, low) if self.higher_is_better else (low, high)

    def by_class(self, output: Any, target: Any) -> np.ndarray | None:
        """[rows, classes, a total and a count], where a class is not simply the rows that have its label."""
        return None

    def judged(self, target: Any) -> int:
        """How many of the model's outputs it reads."""
        return 1

    def blind_spot(self) -> str | None:
        """Damage that it cannot see, even in the outputs that it reads."""
        return None

    def guesses(self, output: Any, target: Any) -> tuple[Any, Any] | None:
        """A classifier's answers and the right ones, for telling whether it does better than chance."""
        return None

    def chance(self, output: Any) -> float | None:
        """What a model that knew nothing would score, where that needs no labels."""
        return None


def paired_outputs(outputs: list[Tensor], target: Any) -> list[tuple[Tensor, Tensor]]:
    """One target goes with the first output. A tuple of tensors has one for each output."""
    several = isinstance(target, tuple | list) and all(isinstance(item, Tensor) and item.dim() for item in target)
    if several and len(target) == len(outputs):
        return [(output.float(), own) for output, own in zip(outputs, target, strict=True)]
    try:
        return [(outputs[0].float(), torch.as_tensor(target))]
    except (TypeError, ValueError, RuntimeError):
        raise InputError(f"the labels ({type(target).__name__}) are neither a tensor nor one for each output") from None
