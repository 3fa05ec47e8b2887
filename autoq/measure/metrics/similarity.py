"""Metrics that need no labels: how close each row's output is to the float model's."""

from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from autoq.measure.metrics.scoring import Scoring, columns
from autoq.measure.outputs import scored_outputs
from autoq.measure.spread import Part, is_masked


def _by_row(tensor: Tensor, rows: int) -> Tensor:
    """A tensor that is not laid out in those rows is one row, whose score they all get."""
    return tensor.reshape(rows, -1) if len(tensor) == rows else tensor.reshape(1, tensor.numel())


def _unmasked(found: Tensor, expected: Tensor, centre: Tensor | float = 0.0) -> tuple[Tensor, Tensor]:
    """Both less the centre, with zero for the logits that both rule out."""
    masked = is_masked(expected) & (found == expected)
    return (found.double() - centre).masked_fill(masked, 0), (expected.double() - centre).masked_fill(masked, 0)


def _cosines(found: Tensor, expected: Tensor, rows: int) -> Tensor:
    x, y = _by_row(found, rows), _by_row(expected, rows)
    return torch.where((x == y).all(1), 1.0, F.cosine_similarity(x, y, eps=1e-30).clamp(-1, 1)).expand(rows)


def _explained(found: Tensor, expected: Tensor, part: Part, rows: int) -> Tensor:
    """R² of each row's part. Unlike a cosine, it sees an error in a single number."""
    x, y = _by_row(part.of(found), rows), _by_row(part.of(expected), rows)
    error = (x - y).square().mean(1)
    # A row far out is held to its own size, so that a rare, large value is not judged by the usual ones.
    variance = y.square().mean(1).clamp(min=part.variance)
    return torch.where((x == y).all(1), 1.0, (1 - error / variance).clamp(min=-1)).expand(rows)


class Cosine(Scoring):
    """Between each row of the output and the float model's. Of several outputs, the worst counts."""

    name = "cosine"
    needs_labels = reads_labels = False
    bounds = (-1.0, 1.0)

    def target(self, batch: Any, float_output: Any) -> Any:
        return [tensor.clone() for tensor in scored_outputs(float_output)]

    def _scores(self, place: int, found: Tensor, expected: Tensor, rows: int) -> Tensor:
        """For each row of the output at that place."""
        return _cosines(*_unmasked(found, expected), rows)

    def rows(self, output: Any, target: Any) -> np.ndarray:
        rows = len(target[0])
        worst = torch.ones(rows, dtype=torch.float64)
        for place, (found, expected) in enumerate(zip(scored_outputs(output), target, strict=True)):
            if found.shape == expected.shape:
                worst = torch.minimum(worst, self._scores(place, found, expected, rows))
            else:  # such as a detector that found other objects
                worst = worst.clamp(max=0)
        return columns(worst, torch.ones(rows))

    def judged(self, target: Any) -> int:
        return len(target)

    def blind_spot(self) -> str | None:
        if self.head.scalar:
            return "a cosine sees only the sign of an output that is one number; use centred_cosine, r2 or agreement"
        return None


class CentredCosine(Cosine):
    """The cosine of what is left once the float model's mean output is taken away.

    Where an output has parts on different scales, each part's R² counts too, and a row scores the worst of them all.
    """

    name = "centred_cosine"
    reads_spreads = True

    def _scores(self, place: int, found: Tensor, expected: Tensor, rows: int) -> Tensor:
        if place >= len(self.spreads):  # a list of outputs, longer here than on the rows that gave the means
            return super()._scores(place, found, expected, rows)
        spread = self.spreads[place]
        x, y = _unmasked(found, expected, spread.centre_for(expected))
        is_one_number = expected.numel() == rows
        scores = [_explained(x, y, spread.whole, rows) if is_one_number else _cosines(x, y, rows)]
        scores += [_explained(x, y, part, rows) for part in spread.parts_in(expected)]
        return torch.stack(scores).amin(0)

    def blind_spot(self) -> str | None:
        return None
