"""Metrics of classes and of exact answers."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from autoq.errors import InputError
from autoq.measure.metrics.scoring import IGNORED, Scoring, columns, paired_outputs
from autoq.measure.outputs import Head, answers_in, first_output, same_answer, scored_outputs


def decided(head: Head, logits: Tensor) -> Tensor:
    """The classes that an output stands for, where no labels tell its layout."""
    if logits.dim() == 1 or logits.shape[1:] == (1,) or head.multi_label or (logits.dim() > 3 and logits.shape[1] == 1):
        return (logits > head.threshold).long()
    if logits.shape[-1] == 1:
        return (logits[..., 0] > head.threshold).long()
    return logits.argmax(1 if logits.dim() > 3 else -1)


def compared(head: Head, logits: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
    """The predicted classes and the labels, in one shape."""
    if logits.numel() == labels.numel():
        if logits.dim() == 2 and logits.shape[1] > 1 and head.binary_targets and not head.multi_label:
            return logits.argmax(1), labels.reshape(logits.shape).argmax(1)  # they are one-hot
        if ((labels != 0) & (labels != 1) & (labels != IGNORED)).any():
            raise InputError("with one output for each label, the labels must be 0 or 1; for regression use mse")
        return (logits > head.threshold).long().reshape(labels.shape), labels.long()
    if labels.is_floating_point() and not labels.equal(labels.round()):
        raise InputError("the labels are not class ids; for regression use the metric mse or correlation")
    last = logits.shape[:-1] == labels.shape or logits.shape[:-1].numel() == labels.numel() == len(labels)
    if not last and (logits.shape[0], *logits.shape[2:]) != labels.shape:
        raise InputError(f"the labels' shape {list(labels.shape)} does not fit the output's {list(logits.shape)}")
    if head.multi_label and logits.dim() == 2:
        raise InputError("the model is multi-label, so a label needs a 0 or 1 for each class, not one class id")
    classes = logits.shape[-1 if last else 1]
    if (stray := labels[(labels != IGNORED) & ((labels < 0) | (labels >= classes))]).numel():
        raise InputError(f"label {stray[0].item()} is not one of the model's classes, 0 to {classes - 1}")
    return logits.argmax(-1 if last else 1).reshape(labels.shape), labels.long()


def _tally(index: Tensor, weight: Tensor, classes: int) -> Tensor:
    flat = index.reshape(len(index), -1).clamp(min=0)
    return torch.zeros(len(index), classes, dtype=torch.float64).scatter_add_(
        1, flat, weight.reshape(flat.shape).double()
    )


class Accuracy(Scoring):
    """Of rows or of tokens. A row with several labels or outputs is right only if all of them are."""

    name = "accuracy"
    bounds = (0.0, 1.0)

    def _pairs(self, output: Any, target: Any) -> list[tuple[Tensor, Tensor]]:
        return [compared(self.head, *pair) for pair in paired_outputs(scored_outputs(output), target)]

    def rows(self, output: Any, target: Any) -> np.ndarray:
        if not self.head.outputs:
            answers, wanted = answers_in(output), answers_in(target)
            if len(answers) != len(wanted):
                raise InputError(f"the model gave {len(answers)} answers for {len(wanted)} labels")
            return np.array([(same_answer(*pair), 1.0) for pair in zip(answers, wanted, strict=True)])
        pairs = self._pairs(output, target)
        if len(pairs) == 1 and not self.head.multi_label:
            return columns(pairs[0][0] == pairs[0][1], pairs[0][1] != IGNORED)
        if len({len(labels) for _, labels in pairs}) > 1:
            raise InputError("the model's outputs have different numbers of rows; use cosine, or a Metric of your own")
        each = [((found == labels) | (labels == IGNORED)).reshape(len(labels), -1).all(1) for found, labels in pairs]
        return columns(torch.stack(each).all(0), torch.ones(len(each[0])))

    def by_class(self, output: Any, target: Any) -> np.ndarray | None:
        found, labels = self._pairs(output, target)[0] if self.head.outputs else (None, None)
        if found is None or labels is None or labels.numel() == len(labels):
            return None
        if self.head.multi_label:  # for each class, the rows that have it
            return torch.stack([(found == 1) & (labels == 1), labels == 1], 2).double().numpy()
        classes, counted = max(2, first_output(output).numel() // labels.numel()), labels != IGNORED
        return torch.stack([_tally(labels, own, classes) for own in (found == labels, counted)], 2).numpy()

    def judged(self, target: Any) -> int:
        return len(target) if isinstance(target, tuple | list) and isinstance(target[0], Tensor) else 1

    def guesses(self, output: Any, target: Any) -> tuple[Any, Any] | None:
        if not self.head.outputs or self.head.multi_label:
            return None
        found, labels = self._pairs(output, target)[0]
        return found[labels != IGNORED].numpy(), labels[labels != IGNORED].numpy()


class Agreement(Accuracy):
    """The share of answers that are the float model's."""

    name = "agreement"
    needs_labels = reads_labels = False
    exponent = 0.5
    reads_answers = True

    def _decided(self, output: Any) -> list[Tensor]:
        return [
            decided(self.head, logits.float()) for logits in scored_outputs(output)[: None if self.head.alike else 1]
        ]

    def target(self, batch: Any, float_output: Any) -> Any:
        return self._decided(float_output) if self.head.outputs else answers_in(float_output)

    def _pairs(self, output: Any, target: Any) -> list[tuple[Tensor, Tensor]]:
        return list(zip(self._decided(output), target, strict=True))

    def guesses(self, output: Any, target: Any) -> tuple[Any, Any] | None:
        found = super().guesses(output, target)
        return found and (found[0], None)


class F1(Accuracy):
    """Of class 1 where there are two classes; else the mean over the classes that occur."""

    name = "f1"

    def by_class(self, output: Any, target: Any) -> np.ndarray:
        found, labels = self._pairs(output, target)[0]
        counted = labels != IGNORED
        if self.head.multi_label:
            return torch.stack([2 * (found * labels) * counted, (found + labels) * counted], 2).double().numpy()
        classes = max(2, first_output(output).numel() // labels.numel())
        mentions = _tally(labels, counted, classes) + _tally(found, counted, classes)
        return torch.stack([2 * _tally(labels, found == labels, classes), mentions], 2).numpy()

    def rows(self, output: Any, target: Any) -> np.ndarray:
        return np.hstack(list(np.moveaxis(self.by_class(output, target), 2, 0)))

    def _is_binary(self, classes: int) -> bool:
        return classes == 2 and not self.head.multi_label

    def value(self, sums: np.ndarray) -> np.ndarray:
        hits, mentions = np.split(sums, 2, axis=-1)
        scores = hits / np.maximum(mentions, 1e-300)
        return scores[..., 1] if self._is_binary(scores.shape[-1]) else scores.sum(-1) / (mentions > 0).sum(-1).clip(1)

    def extremes(self, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray] | None:
        """The row is of the rarest class, where one row counts for most. With several labels, it has them all."""
        each = np.split(rows, 2, axis=1)[1]
        mentions = each.sum(0)
        if self.head.multi_label:
            own = (mentions > 0) * np.ceil(each.max() / 2)
            return np.concatenate([2 * own, 2 * own]), np.concatenate([0 * own, own])
        rare = 1 if self._is_binary(len(mentions)) else int(np.where(mentions > 0, mentions, np.inf).argmin())
        own, other = np.eye(len(mentions))[[rare, rare - 1]] * each.sum(1).max() / 2
        return np.concatenate([2 * own, 2 * own]), np.concatenate([0 * own, own + other])

    def judged(self, target: Any) -> int:
        return 1
