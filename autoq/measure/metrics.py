"""Metrics. Each is a function of sums over rows, so any subset or resample of the rows can be scored again."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from autoq.errors import InputError, nearest
from autoq.quant.batches import inputs_of, target_of, tensors_in

IGNORED = -100  # the label that torch and transformers leave out of a loss


def scored_outputs(output: Any) -> list[Tensor]:
    """The logits if the output names any; else its float tensors."""
    logits = output.get("logits") if isinstance(output, Mapping) else getattr(output, "logits", None)
    found = [logits] if isinstance(logits, Tensor) else [t for t in tensors_in(output) if t.is_floating_point()]
    if not found:
        raise InputError(f"the model's output ({type(output).__name__}) holds no float tensor; pass forward=")
    return found


def _first(output: Any) -> Tensor:
    found = scored_outputs(output)
    return next((t for t in found if t.dim()), found[0].reshape(1)[:1] if not found[0].dim() else found[0]).float()


def _columns(*columns: Tensor) -> np.ndarray:
    return torch.stack([c.reshape(len(c), -1).sum(1, dtype=torch.float64) for c in columns], 1).numpy()


@dataclass(frozen=True)
class Metric:
    """A metric of your own. Give one of the two functions.

    `per_example(output, target)` returns a number for each row of a batch; the metric is their mean.
    `evaluate(model)` returns the metric itself. It is a black box, so it can earn `observed` but not `certified`.
    """

    per_example: Callable[[Any, Any], Any] | None = None
    evaluate: Callable[[nn.Module], float] | None = None
    higher_is_better: bool = True
    name: str = "metric"

    def __post_init__(self) -> None:
        if (self.per_example is None) == (self.evaluate is None):
            raise InputError("metric: give either per_example or evaluate")


class Scoring:
    """How a metric is computed from rows."""

    name: str
    higher_is_better = True
    needs_labels = True
    exponent = 1.0  # the drop grows about as this power of the distortion
    evaluate: Callable[[nn.Module], float] | None = None

    def target(self, batch: Any, float_output: Any) -> Any:
        """What `rows` compares an output with."""
        return torch.as_tensor(target_of(batch))

    def rows(self, output: Any, target: Any) -> np.ndarray:
        """[rows, columns] of numbers that add up."""
        raise NotImplementedError

    def value(self, sums: np.ndarray) -> np.ndarray:
        return sums[..., 0] / sums[..., 1]

    def extremes(self, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray] | None:
        """The best and the worst that one row could score, if the metric has such limits."""
        return None


def _predicted(logits: Tensor, labels: Tensor) -> Tensor:
    if logits.numel() == labels.numel():
        return (logits > 0).long().reshape(labels.shape)
    if labels.is_floating_point() and not labels.equal(labels.round()):
        raise InputError("the labels are not class ids; for regression use the metric mse or correlation")
    last = logits.shape[:-1] == labels.shape or logits.shape[:-1].numel() == labels.numel() == len(labels)
    if not last and (logits.shape[0], *logits.shape[2:]) != labels.shape:
        raise InputError(f"the labels' shape {list(labels.shape)} does not fit the output's {list(logits.shape)}")
    classes = logits.shape[-1 if last else 1]
    if (stray := labels[(labels != IGNORED) & ((labels < 0) | (labels >= classes))]).numel():
        raise InputError(f"label {stray[0].item()} is not one of the model's classes, 0 to {classes - 1}")
    return logits.argmax(-1 if last else 1).reshape(labels.shape)


class Accuracy(Scoring):
    name = "accuracy"

    def rows(self, output: Any, target: Any) -> np.ndarray:
        return _columns(_predicted(_first(output), target) == target, target != IGNORED)

    def extremes(self, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray] | None:
        if (rows[:, 1] > 1).any():
            return None  # with many labels in a row, a row that is all wrong is no fair worst case
        return np.array([1.0, 1.0]), np.array([0.0, 1.0])


class Agreement(Accuracy):
    """The share of top-1 predictions that are the float model's."""

    name = "agreement"
    needs_labels = False
    exponent = 0.5

    def target(self, batch: Any, float_output: Any) -> Any:
        logits = _first(float_output)
        if logits.dim() == 1 or logits.shape[1:] == (1,):
            return (logits > 0).long()
        return logits.argmax(1 if logits.dim() > 3 else -1)


class F1(Scoring):
    """Of class 1 where there are two classes; else the mean over the classes that occur."""

    name = "f1"

    def rows(self, output: Any, target: Any) -> np.ndarray:
        logits = _first(output)
        predicted, labels = _predicted(logits, target).reshape(len(target), -1), target.reshape(len(target), -1).long()
        counted, classes = (labels != IGNORED).double(), max(2, logits.numel() // target.numel())

        def tally(index: Tensor, weight: Tensor) -> Tensor:
            return weight.new_zeros(len(index), classes).scatter_add_(1, index.clamp(min=0), weight)

        hits = tally(labels, counted * (predicted == labels))
        return torch.cat([2 * hits, tally(labels, counted) + tally(predicted, counted)], 1).numpy()

    def value(self, sums: np.ndarray) -> np.ndarray:
        hits, mentions = np.split(sums, 2, axis=-1)
        scores = hits / np.maximum(mentions, 1e-300)
        return scores[..., 1] if scores.shape[-1] == 2 else scores.sum(-1) / (mentions > 0).sum(-1)

    def extremes(self, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray] | None:
        mentions = np.split(rows.sum(0), 2)[1]
        rare = 1 if len(mentions) == 2 else int(np.where(mentions > 0, mentions, np.inf).argmin())
        own, other = np.eye(len(mentions))[[rare, rare - 1]]
        return np.concatenate([2 * own, 2 * own]), np.concatenate([0 * own, own + other])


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
        logits = _first(output)
        if logits.shape[:-1] != target.shape:
            raise InputError(f"perplexity: the labels' shape {list(target.shape)} does not fit {list(logits.shape)}")
        losses = [F.cross_entropy(row, labels, reduction="sum") for row, labels in zip(logits, target, strict=True)]
        return _columns(torch.stack(losses), target != IGNORED)

    def value(self, sums: np.ndarray) -> np.ndarray:
        return np.exp(np.minimum(super().value(sums), 700))


def _aligned(output: Any, target: Tensor) -> tuple[Tensor, Tensor]:
    values = _first(output)
    if values.numel() != target.numel():
        raise InputError(f"the target's shape {list(target.shape)} does not fit the output's {list(values.shape)}")
    return values.double().reshape(target.shape), target.double()


class MeanSquaredError(Scoring):
    name = "mse"
    higher_is_better = False

    def rows(self, output: Any, target: Any) -> np.ndarray:
        x, y = _aligned(output, target)
        return _columns((x - y).square(), torch.ones_like(x))


class Correlation(Scoring):
    """Pearson's."""

    name = "correlation"

    def rows(self, output: Any, target: Any) -> np.ndarray:
        x, y = _aligned(output, target)
        return _columns(torch.ones_like(x), x, y, x * x, y * y, x * y)

    def value(self, sums: np.ndarray) -> np.ndarray:
        n, x, y, xx, yy, xy = np.moveaxis(sums, -1, 0)
        return (n * xy - x * y) / np.sqrt(np.maximum((n * xx - x * x) * (n * yy - y * y), 1e-300))


class Cosine(Scoring):
    """Between each row of the output and the float model's."""

    name = "cosine"
    needs_labels = False

    def target(self, batch: Any, float_output: Any) -> Any:
        return _first(float_output).clone()

    def rows(self, output: Any, target: Any) -> np.ndarray:
        x, y = (t.double().reshape(len(target), -1) for t in (_first(output), target))
        cosine = torch.where((x == y).all(1), 1.0, F.cosine_similarity(x, y, eps=1e-30))
        return _columns(cosine, torch.ones_like(cosine))


class _Custom(Scoring):
    needs_labels = False

    def __init__(self, metric: Metric) -> None:
        self.name, self.higher_is_better = metric.name, metric.higher_is_better
        self.per_example, self.evaluate = metric.per_example, metric.evaluate

    def target(self, batch: Any, float_output: Any) -> Any:
        return target_of(batch)

    def rows(self, output: Any, target: Any) -> np.ndarray:
        if self.per_example is None:
            return np.ones((len(_first(output)), 2))
        values = torch.as_tensor(self.per_example(output, target)).double()
        if not values.dim() or values.numel() != len(values):
            raise InputError(f"metric: per_example must return one number for each row, not shape {list(values.shape)}")
        return _columns(values, torch.ones_like(values))

    def extremes(self, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray] | None:
        values = rows[:, 0]
        if np.isin(values, (0, 1)).all():
            values = np.array([0.0, 1.0])
        elif len(np.unique(values)) > len(values) / 4:
            return None  # a continuous score; one with few levels can jump across its range
        low, high = np.array([values.min(), 1.0]), np.array([values.max(), 1.0])
        return (high, low) if self.higher_is_better else (low, high)


METRICS: dict[str, Scoring] = {
    cls.name: cls() for cls in (Accuracy, F1, Perplexity, MeanSquaredError, Correlation, Agreement, Cosine)
}


def scoring_for(metric: str | Metric | Scoring) -> Scoring:
    if isinstance(metric, Metric):
        return _Custom(metric)
    if isinstance(metric, Scoring):
        return metric
    if not isinstance(metric, str):
        raise InputError("metric: expected a name or an autoq.Metric; wrap a function as autoq.Metric(per_example=...)")
    if metric.lower() not in METRICS:
        raise InputError(f'metric: "{metric}" is unknown{nearest(metric, METRICS)}')
    return METRICS[metric.lower()]


def default_scoring(batch: Any) -> Scoring:
    target = target_of(batch)
    if target is None:
        return METRICS["cosine"]
    return METRICS["mse" if torch.as_tensor(target).is_floating_point() else "accuracy"]
