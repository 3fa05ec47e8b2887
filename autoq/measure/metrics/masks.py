"""Metrics of a class for each pixel. A row counts, for each class, the pixels that are right, wanted and found."""

from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from autoq.errors import InputError
from autoq.measure.metrics.class_means import ClassMean, mean_over_classes
from autoq.measure.metrics.scoring import IGNORED
from autoq.measure.outputs import first_output
from autoq.models.batches import target_of

VOID = 255  # marks the pixels that are not judged, in PASCAL VOC, Cityscapes and most data since
_MOST_VALUES = 2**24  # of resized logits, held at once
_MODES = {1: "linear", 2: "bilinear", 3: "trilinear"}


def classes_of(logits: Tensor, size: tuple[int, ...], threshold: float = 0.0) -> Tensor:
    """One image's mask in that size, from [classes, *sides]. One channel stands for the classes 0 and 1."""

    def resized(part: Tensor) -> Tensor:
        return part if part.shape[1:] == size else F.interpolate(part[None], size, mode=_MODES[len(size)])[0]

    if len(logits) == 1:
        return (resized(logits)[0] > threshold).long()
    best, classes = torch.full(size, -torch.inf), torch.zeros(size, dtype=torch.long)
    step = max(1, _MOST_VALUES // best.numel())
    for start in range(0, len(logits), step):
        scores, places = resized(logits[start : start + step]).max(0)
        classes, best = torch.where(scores > best, places + start, classes), torch.maximum(scores, best)
    return classes


class MeanIoU(ClassMean):
    """Each class's intersection over union, over the pixels of all images. Logits are resized to the mask."""

    name = "miou"

    def _logits(self, output: Any) -> Tensor:
        logits = first_output(output)
        if logits.dim() - 2 not in _MODES:
            raise InputError(
                f'metric: "{self.name}" takes an output of [rows, classes, height, width], not {list(logits.shape)}'
            )
        return logits

    def target(self, batch: Any, float_output: Any) -> Tensor:
        logits, labels = self._logits(float_output), target_of(batch)
        if labels is None:
            return torch.stack([classes_of(row, row.shape[1:], self.head.threshold) for row in logits]).int()
        if isinstance(labels, Tensor) and labels.dim() == logits.dim() and labels.shape[1] == 1:
            labels = labels[:, 0]
        if not isinstance(labels, Tensor) or labels.dim() != logits.dim() - 1 or len(labels) != len(logits):
            found = list(labels.shape) if isinstance(labels, Tensor) else type(labels).__name__
            raise InputError(f'metric: "{self.name}" takes a tensor with a class id for each pixel, not {found}')
        if labels.is_floating_point() and not labels.equal(labels.round()):
            raise InputError(f'metric: "{self.name}" takes class ids, but these masks hold fractions')
        labels, classes = labels.int(), max(2, logits.shape[1])
        if classes == 2 and (labels == VOID).any() and not (labels == 1).any():
            raise InputError(
                f'metric: "{self.name}" found masks with {VOID} and no 1, so {VOID} may be the object or be unjudged. '
                f"Write 1 for the object, and {IGNORED} for pixels that are not to be judged"
            )
        if classes <= VOID:
            labels = labels.masked_fill(labels == VOID, IGNORED)
        if (stray := labels[(labels != IGNORED) & ((labels < 0) | (labels >= classes))]).numel():
            raise InputError(f"label {stray[0].item()} is not one of the model's classes, 0 to {classes - 1}")
        return labels

    def rows(self, output: Any, target: Tensor) -> np.ndarray:
        rows = []
        for logits, mask in zip(self._logits(output), target, strict=True):
            judged = mask != IGNORED
            found, wanted = classes_of(logits, mask.shape, self.head.threshold)[judged], mask[judged]
            parts = wanted[found == wanted], wanted, found
            rows.append(torch.cat([part.bincount(minlength=max(2, len(logits))) for part in parts]))
        return torch.stack(rows).double().numpy()

    def _fractions(self, sums: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The numerator and the denominator of each class's score."""
        right, wanted, found = np.split(sums, 3, axis=-1)
        return right, wanted + found - right

    def amounts(self, rows: np.ndarray) -> np.ndarray:
        return np.split(rows, 3, axis=-1)[1]

    def value(self, sums: np.ndarray) -> np.ndarray:
        above, below = self._fractions(sums)
        return mean_over_classes(above / np.maximum(below, 1e-300), self.amounts(sums))

    def flooding(self, rows: np.ndarray, units: np.ndarray) -> float:
        _, wanted, _ = np.split(rows, 3, axis=-1)
        sums, classes, pixels = rows.sum(0), wanted.shape[1], np.bincount(units, wanted.sum(1)).max()
        flooded = sums + pixels * np.eye(classes, 3 * classes, 2 * classes)
        return float(np.nan_to_num(self.value(sums) - self.value(flooded).min()))

    def total(self, rows: np.ndarray) -> float:
        return float(np.nan_to_num(super().total(rows)))  # the first rows of a split may have no pixel to judge

    def by_class(self, output: Any, target: Any) -> np.ndarray:
        return np.stack(self._fractions(self.rows(output, target)), 2)

    def guesses(self, output: Any, target: Any) -> tuple[Any, Any] | None:
        """Of a thin grid of pixels, which is enough to tell masks whose ids are not the model's."""
        logits = self._logits(output)
        wanted = F.interpolate(target[:, None].float(), [8] * (target.dim() - 1), mode="nearest-exact")[:, 0].long()
        found = torch.stack([classes_of(row, wanted.shape[1:], self.head.threshold) for row in logits])
        return found[wanted != IGNORED].numpy(), wanted[wanted != IGNORED].numpy()


class Dice(MeanIoU):
    """The F1 of the pixels: of class 1 where there are two classes, and else the mean over the classes."""

    name = "dice"

    def _fractions(self, sums: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        right, wanted, found = np.split(sums, 3, axis=-1)
        return 2 * right, wanted + found

    def amounts(self, rows: np.ndarray) -> np.ndarray:
        wanted = super().amounts(rows)
        return wanted * [0, 1] if wanted.shape[-1] == 2 else wanted

    def loss(self, share: np.ndarray) -> np.ndarray:
        return share  # a harmonic mean of recall and precision falls no further than both
