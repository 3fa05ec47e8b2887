"""Metrics that are a mean over classes, in which a rare class counts as much as a common one."""

from collections.abc import Callable

import numpy as np

from autoq.measure.metrics.scoring import Scoring


class ClassMean(Scoring):
    """The mean is over the classes that the right answers have."""

    needs_labels = False
    exponent = 0.5
    bounds = (0.0, 1.0)

    def weighted(self, rows: np.ndarray) -> Callable[[np.ndarray], np.ndarray]:
        """From [draws, rows] of weights to the metric of each draw. It is NaN for a draw that has no class."""
        return lambda weights: self.value(weights @ rows)

    def amounts(self, rows: np.ndarray) -> np.ndarray:
        """[rows, classes]: how many objects or pixels of each class the right answers have."""
        raise NotImplementedError

    def loss(self, share: np.ndarray) -> np.ndarray:
        """What a class loses if this share of it is answered wrongly, in recall and again in precision."""
        return 1 - (1 - share) ** 2

    def flooding(self, rows: np.ndarray, units: np.ndarray) -> float:
        """What the mean loses if one more unit's wrong answers go to the classes for which that costs most."""
        raise NotImplementedError


def mean_over_classes(scores: np.ndarray, amounts: np.ndarray) -> np.ndarray:
    occurs = amounts > 0
    count = occurs.sum(-1)
    return np.where(count > 0, (scores * occurs).sum(-1) / count.clip(1), np.nan)
