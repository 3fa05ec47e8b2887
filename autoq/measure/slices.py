"""Divides a goal's rows among its slices."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from autoq.errors import InputError
from autoq.measure.goals import BY_LABEL, Goal
from autoq.measure.metrics.classification import Accuracy, decided
from autoq.measure.metrics.scoring import Scoring
from autoq.measure.outputs import answers_in, first_output
from autoq.measure.splits import Entry
from autoq.models.batches import target_of

MOST_SLICES = 1000

Slice = tuple[str | None, Scoring, np.ndarray, tuple[np.ndarray, np.ndarray]]  # name, scoring, places and rows


class Slicer:
    """A slice is some of the rows or, where a row holds several classes, each row's part for one class."""

    def __init__(self, goal: Goal, model: nn.Module) -> None:
        self._goal, self._keys = goal, list[str]()
        self._names = getattr(getattr(model, "config", None), "id2label", None) or {}

    def rows(self, output: Any, target: Any) -> np.ndarray:
        parts = self._goal.scoring.by_class(output, target) if self._goal.by == BY_LABEL else None
        return self._goal.scoring.rows(output, target) if parts is None else parts

    def _classes(self, batch: Any, output: Any) -> list[str]:
        """With no labels, those that the float model gives."""
        labels, head = target_of(batch), self._goal.scoring.head
        if labels is None:
            labels = decided(head, first_output(output)) if head.outputs else output
        if isinstance(labels, Tensor):
            one_hot = labels.dim() == 2 and head.binary_targets and labels.shape[1] > 1 and not head.multi_label
            labels = labels.argmax(1) if one_hot else labels
            if labels.numel() != len(labels) or not torch.equal(labels, labels.long().to(labels.dtype)):
                raise InputError(f'checks: "{self._goal.name}" needs one class for each row; slice by a column instead')
            labels = labels.long().flatten()
        return [str(self._names.get(label, label)) for label in answers_in(labels)]

    def float_rows(self, entry: Entry, batch: Any, output: Any, target: Any) -> np.ndarray:
        """Also notes each row's slice."""
        rows, by = self.rows(output, target), self._goal.by
        if by is not None and rows.ndim == 2:
            keys = self._classes(batch, output) if by == BY_LABEL else entry.columns[by]
            if len(rows) % len(keys):
                raise InputError(f'checks: "{self._goal.name}" has {len(rows)} scores for a batch of {len(keys)} rows')
            self._keys += np.repeat(keys, len(rows) // len(keys)).tolist()
        return rows

    def slices(self, kept: np.ndarray, before: np.ndarray, after: np.ndarray) -> Iterator[Slice]:
        scoring, keys = self._goal.scoring, np.array(self._keys)
        if before.ndim == 3:
            names = [str(self._names.get(own, own)) for own in range(before.shape[1])]
            masks, scoring = (before[..., 1] + after[..., 1] > 0).T, Accuracy()
        else:
            names = [None] if self._goal.by is None else sorted(set(self._keys), key=lambda key: (len(key), key))  # type: ignore[list-item]
            masks = (True if name is None else keys == name for name in names)
        if len(names) > MOST_SLICES:
            raise InputError(f'checks: "{self._goal.name}" has {len(names)} slices, and the limit is {MOST_SLICES}')
        for place, (name, mask) in enumerate(zip(names, masks, strict=True)):
            if len(at := np.flatnonzero(kept & mask)):
                part = (at, place) if before.ndim == 3 else at
                yield name, scoring, at, (own := before[part], own if after is before else after[part])
