"""Confidence bounds on the paired drop of a metric.

Each is a paired bootstrap with one extra row that goes badly. Where a row's score has a range, that row goes from the
best end to the worst. For a count of errors this is exactly the Clopper-Pearson bound, so it holds when few rows or
none differ, where the plain bootstrap and the normal approximation claim certainty.

Where there is no range, no bound is free of assumptions. The extra row is then three times as bad as the worst that was
seen, and there must be enough rows for that to say something of the tail. A "row" here may be a group of them.

A mean over classes takes a jackknife in place of the bootstrap, with the same extra row.
"""

import math
from abc import ABC, abstractmethod
from functools import cached_property

import numpy as np

from autoq.measure.budget import Budget
from autoq.measure.metrics.class_means import ClassMean
from autoq.measure.metrics.custom import Computed
from autoq.measure.metrics.scoring import Scoring

LEAST_ROWS = 500  # with no range. With 95% confidence, under 0.6% of all rows are then worse than any that was seen.
_UNSEEN = 3
_BLOCKS = 500  # more distinct rows than this are resampled in random blocks
_CHUNK = 2**21
_SUBSETS_AT_ONCE = 128


def drop_of(scoring: Scoring, budget: Budget, before: np.ndarray | float, after: np.ndarray | float) -> np.ndarray:
    drop = np.subtract(before, after) * (1 if scoring.higher_is_better else -1)
    return drop if budget.absolute is not None else drop / np.maximum(np.abs(before), 1e-300)


def _quantile(draws: np.ndarray, risk: float) -> float:
    """On the safe side by one standard error of the simulation."""
    beyond = risk * len(draws)
    return float(np.sort(np.nan_to_num(draws, nan=np.inf))[-max(1, int(beyond - beyond**0.5))])


class Paired(ABC):
    """The float model's rows and another model's, on the same data."""

    def __init__(
        self, scoring: Scoring, budget: Budget, before: np.ndarray, after: np.ndarray, units: np.ndarray
    ) -> None:
        """`units` numbers the independent rows, or groups of rows, from 0."""
        self.scoring, self.budget, self._before, self._after, self._units = scoring, budget, before, after, units
        self.float_metric, self.metric = scoring.total(before), scoring.total(after)
        self.drop = float(drop_of(scoring, budget, self.float_metric, self.metric))
        self.rows, self.size = len(before), int(units.max()) + 1

    @staticmethod
    def of(
        scoring: Scoring, budget: Budget, before: np.ndarray, after: np.ndarray, groups: np.ndarray | None = None
    ) -> "Paired":
        units = np.arange(len(before)) if groups is None else np.unique(groups, return_inverse=True)[1]
        if isinstance(scoring, ClassMean):
            return _Jackknifed(scoring, budget, before, after, units)
        return (_Summed if scoring.adds_up else _Resampled)(scoring, budget, before, after, units)

    @abstractmethod
    def _draws(self, risk: float, harmful: bool, times: float) -> np.ndarray:
        """Of the true drop; enough for that tail. `times` supposes that many times the rows."""

    @property
    def has_range(self) -> bool:
        return self.scoring.bounds is not None

    def upper(self, risk: float, times: float = 1) -> float:
        """The true drop is above this with chance `risk` at most, given `LEAST_ROWS` where there is no range."""
        return _quantile(self._draws(risk, True, times), risk)

    def lower(self, risk: float) -> float:
        return -_quantile(-self._draws(risk, False, 1), risk)

    def error(self) -> float:
        """The drop's standard error."""
        return float(np.nanstd(self._draws(0.5, False, 1)))

    def certifies(self, risk: float, times: float = 1) -> bool:
        enough = self.has_range or self.size * times >= LEAST_ROWS
        return enough and self.budget.allows(self.drop) and self.budget.allows(self.upper(risk, times))

    def times_needed(self, risk: float) -> float | None:
        """How many times these rows, and at least once, would certify. None if no number would."""
        if self.certifies(risk):
            return 1
        low, high = math.log2(1 if self.has_range else max(1, LEAST_ROWS / self.size)) + 1e-12, 20.0
        if self.certifies(risk, 2**low):
            return 2**low - 1e-9
        if self.drop >= self.budget.limit or not self.certifies(risk, 2**high):
            return None
        for _ in range(11):
            middle = (low + high) / 2
            low, high = (low, middle) if self.certifies(risk, 2**middle) else (middle, high)
        return 2**high


class _Summed(Paired):
    """A Bayesian bootstrap, for a metric of sums."""

    def _drop(self, sums: np.ndarray) -> np.ndarray:
        return drop_of(self.scoring, self.budget, *map(self.scoring.value, np.split(sums, 2, axis=-1)))

    @cached_property
    def _both(self) -> np.ndarray:
        both = np.zeros((self.size, 2 * self._before.shape[1]))
        np.add.at(both, self._units, np.hstack([self._before, self._after]))
        return both

    @cached_property
    def _worst(self) -> np.ndarray:
        """The extra row. A row that gained might as well have lost, so each is also tried the other way round."""
        both, halves = self._both, np.split(self._both, 2, axis=1)
        extremes = self.scoring.extremes(np.vstack(halves))
        options = [np.hstack(extremes)[None]] if extremes else []
        if not self.has_range:
            options += [_UNSEEN * both, _UNSEEN * np.hstack(halves[::-1])]
        rows = np.vstack(options)
        return rows[np.nan_to_num(self._drop(both.sum(0) + rows), nan=-np.inf).argmax()]

    @cached_property
    def _distinct(self) -> tuple[np.ndarray, np.ndarray]:
        rows, counts = np.unique(self._both, axis=0, return_counts=True)
        if len(rows) <= _BLOCKS:
            return rows, counts
        blocks = np.array_split(np.random.default_rng(0).permutation(self._both), _BLOCKS)
        return np.stack([block.sum(0) for block in blocks]), np.ones(_BLOCKS)

    def _draws(self, risk: float, harmful: bool, times: float) -> np.ndarray:
        """The lower side only guides the search, so it goes by the rows seen unless those are nearly all alike."""
        (rows, counts), random = self._distinct, np.random.default_rng(0)
        best = np.hstack(np.split(self._worst, 2)[::-1]) * (len(rows) <= max(4, self.size / 4))
        rows = np.vstack([rows, self._worst if harmful else best])
        shapes, wanted = np.append(counts * times, 1), math.ceil((1000 if len(rows) < 20 else 100) / risk)
        sizes = np.diff([*range(0, wanted, max(1, _CHUNK // max(rows.shape))), wanted])
        plain = (shapes == 1).all()
        weights = (
            random.standard_exponential((n, len(rows))) if plain else random.gamma(shapes, size=(n, len(rows)))
            for n in sizes
        )
        return np.concatenate([self._drop(own @ rows) for own in weights])


class _Resampled(Paired):
    """An ordinary bootstrap, for a function that takes rows and no weights. The extra row's harm is added on."""

    scoring: Computed

    @cached_property
    def _members(self) -> list[np.ndarray]:
        order = np.argsort(self._units, kind="stable")
        return np.split(order, np.cumsum(np.bincount(self._units))[:-1])

    @cached_property
    def _scorers(self) -> list:
        return [self.scoring.scorer(rows) for rows in (self._before, self._after)]

    def _drop_at(self, units: np.ndarray) -> float:
        if self._after is self._before:
            return 0.0
        rows = units if self.size == self.rows else np.concatenate([self._members[unit] for unit in units])
        try:
            return float(drop_of(self.scoring, self.budget, *(score(rows) for score in self._scorers)))
        except ValueError:  # as an area under a curve does for a resample with one class
            return math.nan

    @cached_property
    def _harm(self) -> float:
        """By leaving rows out. A class or a text can also be wholly wrong, even if none has been seen to."""
        random, units = np.random.default_rng(0), np.arange(self.size)
        blocks = np.array_split(random.permutation(units), min(self.size, _BLOCKS // 2)) if self.size > 1 else []
        moves = [_UNSEEN * abs(self._drop_at(np.delete(units, block)) - self.drop) for block in blocks]
        if np.asarray(self._before[0, 0]).dtype.kind != "f":
            for unit in random.choice(self.size, 24):
                wrong = self._after.copy()
                wrong[self._members[unit], 0] = self._after[random.choice(self.rows, len(self._members[unit])), 0]
                moves.append(
                    float(drop_of(self.scoring, self.budget, self.float_metric, self.scoring.total(wrong))) - self.drop
                )
        return float(np.nanmax([0, *moves]))

    def _resamples(self, count: int) -> np.ndarray:
        known = vars(self).setdefault("_known", [])
        for draw in range(len(known), count):
            known.append(self._drop_at(np.random.default_rng(draw).integers(self.size, size=self.size)))
        return np.array(known[:count])

    def error(self) -> float:
        return float(np.nan_to_num(np.nanstd(self._resamples(40))))

    def _draws(self, risk: float, harmful: bool, times: float) -> np.ndarray:
        draws = self._resamples(math.ceil(25 / risk))
        extra = self._harm * np.random.default_rng(0).standard_exponential(len(draws)) / times
        return self.drop + (draws - self.drop) / times**0.5 + (extra if harmful else -extra)


class _Jackknifed(Paired):
    """For a mean over classes, where much of the uncertainty lies in classes that only a row or two have.

    Weighting its only row otherwise does not move such a class's score, so a Bayesian bootstrap takes it for certain.
    Leaving rows out does move the mean, and errs towards too much variance (Efron and Stein, 1981). It also shows how
    much a small sample flatters the model, as it does with average precision.
    """

    scoring: ClassMean

    @cached_property
    def _moves(self) -> np.ndarray:
        """What each unit, or block of them, adds to the drop."""
        count = min(self.size, _BLOCKS)
        if self._after is self._before:
            return np.zeros(count)
        blocks = (np.random.default_rng(0).permutation(self.size) % count)[self._units]
        scorers = [self.scoring.weighted(rows) for rows in (self._before, self._after)]
        drops = []
        for left_out in np.array_split(np.arange(count), math.ceil(count / _SUBSETS_AT_ONCE)):
            weights = (blocks != left_out[:, None]).astype(float)
            drops.append(drop_of(self.scoring, self.budget, *(score(weights) for score in scorers)))
        return np.nan_to_num(self.drop - np.concatenate(drops))  # NaN where no class is left; `_harm` is large then

    @cached_property
    def _harm(self) -> float:
        """Of one more row that is wholly wrong, and has the classes of the row for which that costs most."""
        amounts = self.scoring.amounts(self._before)
        by_unit = np.zeros((self.size, amounts.shape[1]))
        np.add.at(by_unit, self._units, amounts)
        by_unit = by_unit[:, by_unit.any(0)]
        shares = by_unit / (by_unit.sum(0) + by_unit)
        loss = float(self.scoring.loss(shares).mean(1).max()) if shares.size else 1.0
        if shares.size:  # its wrong answers may fall on other classes than its own
            loss = max(loss, float(shares.mean(1).max()) + self.scoring.flooding(self._before, self._units))
        loss = float(drop_of(self.scoring, self.budget, self.float_metric, self.float_metric - loss))
        return max(loss, float(np.abs(self._moves).max())) if self.size <= _BLOCKS else loss

    def error(self) -> float:
        return float(np.sqrt((len(self._moves) - 1) * self._moves.var()))

    def _draws(self, risk: float, harmful: bool, times: float) -> np.ndarray:
        random, count = np.random.default_rng(0), math.ceil(200 / risk)
        draws = self.drop + self.error() / times**0.5 * random.standard_t(max(1, len(self._moves) - 1), count)
        extra = self._harm * random.standard_exponential(count)
        if not harmful:
            return draws - extra
        flattery = max(0.0, (len(self._moves) - 1) * float(self._moves.mean()))
        return draws + (flattery + extra) / times
