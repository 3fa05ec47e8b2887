"""Confidence bounds on the paired drop of a metric.

This is a paired Bayesian bootstrap with one extra row that goes as badly as a row can. For a count of errors that
is exactly the Clopper-Pearson bound, so it holds when few rows or none differ, where the plain bootstrap and the
normal approximation claim certainty.
"""

import math

import numpy as np

from autoq.measure.budget import Budget
from autoq.measure.metrics import Scoring

_GROUPS = 2000  # more distinct rows than this are resampled in groups
_DRAWS = 4000


def drop_of(scoring: Scoring, budget: Budget, before: np.ndarray | float, after: np.ndarray | float) -> np.ndarray:
    drop = np.subtract(before, after) * (1 if scoring.higher_is_better else -1)
    return drop if budget.absolute is not None else drop / np.maximum(np.abs(before), 1e-300)


class Paired:
    """The float model's rows and another model's, on the same data."""

    def __init__(self, scoring: Scoring, budget: Budget, before: np.ndarray, after: np.ndarray) -> None:
        self.scoring, self.budget, self.size = scoring, budget, len(before)
        both = np.hstack([before, after])
        self.metric = float(scoring.value(after.sum(0)))
        self.drop = float(self._drop(both.sum(0)))
        self._rows, self._counts = np.unique(both, axis=0, return_counts=True)
        if limits := scoring.extremes(np.vstack([before, after])):
            self._worst, self._best = np.hstack(limits), np.hstack(limits[::-1])
        else:
            harm = self._drop(both.sum(0) + self._rows)
            self._worst, self._best = self._rows[harm.argmax()], self._rows[harm.argmin()]
        if len(self._rows) > _GROUPS:
            groups = np.array_split(np.random.default_rng(0).permutation(both), _GROUPS)
            self._rows, self._counts = np.stack([g.sum(0) for g in groups]), np.ones(_GROUPS, int)

    def _drop(self, sums: np.ndarray) -> np.ndarray:
        return drop_of(self.scoring, self.budget, *map(self.scoring.value, np.split(sums, 2, axis=-1)))

    def _draws(self, extra: np.ndarray, times: float = 1) -> np.ndarray:
        draws = _DRAWS * (5 if len(self._rows) < 20 else 1)
        weights = np.random.default_rng(0).gamma(np.append(self._counts * times, 1), size=(draws, len(self._rows) + 1))
        return self._drop(weights @ np.vstack([self._rows, extra]))

    def upper(self, risk: float, times: float = 1) -> float:
        """The true drop is above this with chance `risk` at most. `times` supposes that many times the rows."""
        return float(np.quantile(self._draws(self._worst, times), 1 - risk))

    def lower(self, risk: float) -> float:
        return float(np.quantile(self._draws(self._best), risk))

    def error(self) -> float:
        """The drop's standard error."""
        return float(self._draws(self._worst).std())

    def rows_to_settle(self, risk: float) -> int | None:
        """How many rows like these would bring the upper bound within the budget. None if no number would."""
        low, high = 0.0, 16.0
        if not self.budget.allows(self.upper(risk, 2**high)) or self.drop >= self.budget.limit:
            return None
        for _ in range(10):
            middle = (low + high) / 2
            low, high = (low, middle) if self.budget.allows(self.upper(risk, 2**middle)) else (middle, high)
        return math.ceil(self.size * 2**high)
