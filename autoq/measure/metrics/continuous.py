"""Metrics of numbers: losses, errors and correlations."""

import copy
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from autoq.errors import InputError
from autoq.measure.metrics.scoring import IGNORED, Scoring, columns, paired_outputs
from autoq.measure.outputs import first_output, scored_outputs
from autoq.measure.spread import PART_RANGE, Part
from autoq.models.batches import inputs_of, target_of, tensors_in


class Perplexity(Scoring):
    """Labels that are the input tokens, or absent, are shifted by one. Others are taken as already aligned."""

    name = "perplexity"
    higher_is_better = False
    needs_labels = reads_labels = False  # its labels are the text itself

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


class _OfNumbers(Scoring):
    """It pools all the numbers of a row, so a part on a small scale needs a budget of its own."""

    reads_spreads = True
    _part: tuple[int, Part] | None = None  # the output and the part of it that alone is read

    def _aligned(self, output: Any, target: Any) -> list[tuple[Tensor, Tensor]]:
        pairs = paired_outputs(scored_outputs(output), target)
        for values, own in pairs:
            if values.numel() != own.numel():
                raise InputError(f"the target's shape {list(own.shape)} does not fit the output's {list(values.shape)}")
        if self._part is None:
            return [(values.double().reshape(own.shape), own.double()) for values, own in pairs]
        place, part = self._part
        values, own = pairs[place]
        return [(part.of(values.double()), part.of(own.double().reshape(values.shape)))]

    def by_part(self, batch: Any) -> dict[str, Scoring]:
        spreads = self.spreads[: self.judged(target_of(batch))]
        variances = [spread.whole.variance for spread in spreads]
        if not any(spread.parts for spread in spreads) and max(variances) <= PART_RANGE**2 * min(variances):
            return {}
        found: dict[str, Scoring] = {}
        for place, spread in enumerate(spreads):
            for part in spread.parts or [spread.whole]:
                found[part.name(self.head.outputs[place])] = scoring = copy.copy(self)
                scoring._part = place, part
        return found


class MeanSquaredError(_OfNumbers):
    name = "mse"
    higher_is_better = False

    def rows(self, output: Any, target: Any) -> np.ndarray:
        return np.sum([columns((x - y).square(), torch.ones_like(x)) for x, y in self._aligned(output, target)], 0)

    def judged(self, target: Any) -> int:
        return len(target) if isinstance(target, tuple | list) and isinstance(target[0], Tensor) else 1


class Correlation(_OfNumbers):
    """Pearson's."""

    name = "correlation"

    def rows(self, output: Any, target: Any) -> np.ndarray:
        x, y = self._aligned(output, target)[0]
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
