"""The user's own metrics."""

import math
from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from autoq.errors import InputError
from autoq.measure.metrics.classification import compared, decided
from autoq.measure.metrics.scoring import Scoring, columns
from autoq.measure.outputs import answers_in, first_output
from autoq.models.batches import cloned, target_of


@dataclass(frozen=True)
class Metric:
    """A metric of your own. Give one of the three functions.

    `per_example(output, target)` returns a number for each row of a batch, within `bounds` if those are given.
    `compute(predictions, targets)` returns the metric of a whole split; `predict(output)` makes a batch's predictions.
    `evaluate(model)` returns the metric itself. It is a black box, so it can earn `observed` but not `certified`.

    With `against="float"` no labels are read: `per_example` gets the float model's output as its target, and `compute`
    the float model's predictions.
    """

    per_example: Callable[[Any, Any], Any] | None = None
    evaluate: Callable[[nn.Module], float] | None = None
    higher_is_better: bool = True
    name: str = "metric"
    _: KW_ONLY
    bounds: tuple[float, float] | None = None
    compute: Callable[[Any, Any], float] | None = None
    predict: Callable[[Any], Any] | None = None
    against: str = "labels"

    def __post_init__(self) -> None:
        if self.against not in ("labels", "float"):
            raise InputError(f'metric.against: {self.against!r} is neither "labels" nor "float"')
        if self.against == "float" and self.evaluate:
            raise InputError("metric.against: evaluate is given only the model, so use per_example or compute")
        if sum(function is not None for function in (self.per_example, self.evaluate, self.compute)) != 1:
            raise InputError("metric: give either per_example or evaluate or compute")
        if self.predict and not self.compute:
            raise InputError("metric.predict: it goes with compute")
        if self.bounds is not None:
            if not self.per_example:
                raise InputError("metric.bounds: they are the range of a row's score, so they go with per_example")
            if np.shape(self.bounds) != (2,) or not -math.inf < self.bounds[0] < self.bounds[1] < math.inf:
                raise InputError(f"metric.bounds: {self.bounds!r} is not a low and a high number")
            object.__setattr__(self, "bounds", tuple(map(float, self.bounds)))


class _Own(Scoring):
    needs_labels = False

    def __init__(self, metric: Metric) -> None:
        self.metric, self.name, self.higher_is_better = metric, metric.name, metric.higher_is_better
        self.bounds, self.evaluate = metric.bounds, metric.evaluate
        # The other two functions are told when there are none.
        self.reads_labels = metric.compute is not None and metric.against == "labels"

    def judged(self, target: Any) -> int:
        return len(self.head.outputs)  # it is given the whole output, and what it reads is the user's choice


class _PerExample(_Own):
    def target(self, batch: Any, float_output: Any) -> Any:
        return cloned(float_output) if self.metric.against == "float" else target_of(batch)

    def rows(self, output: Any, target: Any) -> np.ndarray:
        assert self.metric.per_example
        values = torch.as_tensor(self.metric.per_example(output, cloned(target))).double()
        if not values.dim() or values.numel() != len(values):
            raise InputError(f"metric: per_example must return one number for each row, not shape {list(values.shape)}")
        if self.bounds and (stray := values[(values - values.clamp(*self.bounds)).abs() > 1e-5]).numel():
            raise InputError(f"metric: per_example returned {stray[0].item():g}, outside its bounds {self.bounds}")
        return columns(values, torch.ones_like(values))

    def extremes(self, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray] | None:
        """A score with few levels can jump across its range, even if no row has been seen to."""
        values = rows[:, 0] / rows[:, 1]
        if self.bounds or len(np.unique(values)) > max(2, len(values) / 4):
            return super().extremes(rows)
        seen = np.array([0.0, 1.0]) if np.isin(values, (0, 1)).all() else values
        low, high = (np.array([end, 1.0]) * rows[:, 1].max() for end in (seen.min(), seen.max()))
        return (high, low) if self.higher_is_better else (low, high)


def _items(values: Any) -> list[Any]:
    values = values.detach() if isinstance(values, Tensor) else values
    return list(
        (values.float() if values.dtype is torch.bfloat16 else values).numpy() if isinstance(values, Tensor) else values
    )


def _stacked(items: np.ndarray) -> Any:
    """Numbers of one shape as an array, and anything else as a list."""
    first = items[0]
    if isinstance(first, np.ndarray) and any(item.shape != first.shape for item in items):
        return list(items)
    return np.array(list(items)) if isinstance(first, np.ndarray | np.generic | int | float) else list(items)


class Computed(_Own):
    """A row is a prediction and its target. With no labels, the targets are the float model's predictions."""

    adds_up = False

    def __init__(self, metric: Metric) -> None:
        super().__init__(metric)
        self.reads_answers = not metric.predict

    def _predictions(self, output: Any, labels: Any) -> list[Any]:
        if self.metric.predict:
            return _items(self.metric.predict(output))
        if not self.head.outputs:
            return _items(output) if isinstance(output, Tensor) else answers_in(output)
        logits = first_output(output)
        if not isinstance(labels, Tensor):
            return _items(logits.flatten() if self.head.scalar else decided(self.head, logits))
        if labels.is_floating_point() and not self.head.binary_targets:
            return _items(logits.reshape(labels.shape) if logits.numel() == labels.numel() else logits)
        return _items(compared(self.head, logits, labels)[0])

    def target(self, batch: Any, float_output: Any) -> Any:
        labels = target_of(batch) if self.reads_labels else None
        return labels, self._predictions(float_output, None) if labels is None else None

    def rows(self, output: Any, target: Any) -> np.ndarray:
        labels, own = target
        predictions, targets = self._predictions(output, labels), own if labels is None else _items(labels)
        if len(predictions) != len(targets):
            raise InputError(f"metric: there are {len(predictions)} predictions for {len(targets)} targets")
        return np.stack([np.fromiter(items, object, len(items)) for items in (predictions, targets)], 1)

    def scorer(self, rows: np.ndarray) -> Callable[[np.ndarray], float]:
        """The metric of the rows at these places."""
        compute, both = self.metric.compute, [_stacked(rows[:, side]) for side in (0, 1)]
        assert compute
        return lambda at: float(
            compute(*(own[at] if isinstance(own, np.ndarray) else [own[i] for i in at] for own in both))
        )

    def value(self, sums: np.ndarray) -> np.ndarray:
        return np.asarray(self.scorer(sums)(np.arange(len(sums))))

    def judged(self, target: Any) -> int:
        return len(self.head.outputs) if self.metric.predict else 1


def scoring_of(metric: Metric) -> Scoring:
    return (_PerExample if metric.per_example else Computed if metric.compute else _Own)(metric)
