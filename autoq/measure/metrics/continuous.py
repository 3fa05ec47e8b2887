"""Metrics of numbers: losses, errors, correlations and closeness to the float model."""

from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from autoq.errors import InputError
from autoq.measure.metrics.scoring import IGNORED, Scoring, columns, paired_outputs
from autoq.measure.outputs import first_output, scored_outputs
from autoq.models.batches import inputs_of, target_of, tensors_in


class Perplexity(Scoring):
    """Labels that are the input tokens, or absent, are shifted by one. Others are taken as already aligned."""

    name = "perplexity"
    higher_is_better = False
    needs_labels = False

    def target(self, batch: Any, float_output: Any) -> Any:
        args, kwargs = inputs_of(batch)
        tokens, labels = kwargs.get("input_ids", next(tensors_in([args, kwargs]))), target_of(batch)
        if labels is None:
            labels = (
                tokens.masked_fill(kwargs["attention_mask"] == 0, IGNORED) if "attention_mask" in kwargs else tokens
            )
        if labels.shape == tokens.shape and ((labels == tokens) | (labels == IGNORED)).all():
            labels = F.pad(labels[..., 1:], (0, 1), value=IGNORED)
        return labels.long()

    def rows(self, output: Any, target: Any) -> np.ndarray:
        logits = first_output(output)
        if logits.shape[:-1] != target.shape:
            raise InputError(f"perplexity: the labels' shape {list(target.shape)} does not fit {list(logits.shape)}")
        losses = [F.cross_entropy(row, labels, reduction="sum") for row, labels in zip(logits, target, strict=True)]
        return columns(torch.stack(losses), target != IGNORED)

    def value(self, sums: np.ndarray) -> np.ndarray:
        return np.exp(np.minimum(super().value(sums), 700))

    def chance(self, output: Any) -> float:
        return 0.9 * first_output(output).shape[-1]


def _aligned(output: Any, target: Any) -> list[tuple[Tensor, Tensor]]:
    pairs = paired_outputs(scored_outputs(output), target)
    for values, own in pairs:
        if values.numel() != own.numel():
            raise InputError(f"the target's shape {list(own.shape)} does not fit the output's {list(values.shape)}")
    return [(values.double().reshape(own.shape), own.double()) for values, own in pairs]


class MeanSquaredError(Scoring):
    name = "mse"
    higher_is_better = False

    def rows(self, output: Any, target: Any) -> np.ndarray:
        return np.sum([columns((x - y).square(), torch.ones_like(x)) for x, y in _aligned(output, target)], 0)

    def judged(self, target: Any) -> int:
        return len(target) if isinstance(target, tuple | list) and isinstance(target[0], Tensor) else 1


class Correlation(Scoring):
    """Pearson's."""

    name = "correlation"

    def rows(self, output: Any, target: Any) -> np.ndarray:
        x, y = _aligned(output, target)[0]
        return columns(torch.ones_like(x), x, y, x * x, y * y, x * y)

    def value(self, sums: np.ndarray) -> np.ndarray:
        n, x, y, xx, yy, xy = np.moveaxis(sums, -1, 0)
        return (n * xy - x * y) / np.sqrt(np.maximum((n * xx - x * x) * (n * yy - y * y), 1e-300))

    def chance(self, output: Any) -> float:
        return 0.1


class RSquared(Correlation):
    """The share of the targets' variance that the outputs explain. With no labels, those are the float model's."""

    name = "r2"
    needs_labels = False

    def target(self, batch: Any, float_output: Any) -> Any:
        labels = target_of(batch)
        return first_output(float_output).clone() if labels is None else labels

    def value(self, sums: np.ndarray) -> np.ndarray:
        n, _, y, xx, yy, xy = np.moveaxis(sums, -1, 0)
        return 1 - np.maximum(xx - 2 * xy + yy, 0) / np.maximum(yy - y * y / n, 1e-300)

    def chance(self, output: Any) -> float:
        return 0.01


def cosines(found: Tensor, expected: Tensor, rows: int) -> Tensor:
    """One for each row. A tensor that is not laid out in those rows gives them all its own."""
    if found.shape != expected.shape:
        return torch.zeros(rows, dtype=torch.float64)  # such as a detector that found other objects
    x, y = (t.double().reshape(rows if len(expected) == rows else 1, -1) for t in (found, expected))
    x, y = (t.masked_fill(y.isinf() & (x == y), 0) for t in (x, y))  # masked logits
    return torch.where((x == y).all(1), 1.0, F.cosine_similarity(x, y, eps=1e-30).clamp(-1, 1)).expand(rows)


class Cosine(Scoring):
    """Between each row of the output and the float model's. Of several outputs, the worst counts."""

    name = "cosine"
    needs_labels = False
    bounds = (-1.0, 1.0)

    def target(self, batch: Any, float_output: Any) -> Any:
        return [tensor.clone() for tensor in scored_outputs(float_output)]

    def rows(self, output: Any, target: Any) -> np.ndarray:
        each = [cosines(*pair, len(target[0])) for pair in zip(scored_outputs(output), target, strict=True)]
        return columns(torch.stack(each).amin(0), torch.ones(len(target[0])))

    def judged(self, target: Any) -> int:
        return len(target)

    def blind_spot(self) -> str | None:
        return (
            "a cosine sees only the sign of an output that is one number; use r2 or agreement"
            if self.head.scalar
            else None
        )
