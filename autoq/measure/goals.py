"""The budgets that a model must keep, and what a look at some rows says of each."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from autoq.errors import InputError
from autoq.measure.bounds import LEAST_ROWS, Paired
from autoq.measure.budget import Budget
from autoq.measure.metrics.custom import Metric
from autoq.measure.metrics.registry import scoring_for
from autoq.measure.metrics.scoring import Scoring

MOST_FINALISTS = 3  # they share the confidence
BY_LABEL = "label"


@dataclass(frozen=True)
class Check:
    """A further budget. With `by`, it holds for each class ("label") or for each value of that key of the batches."""

    metric: str | Metric | Scoring
    budget: Budget
    by: str | None = None

    def __post_init__(self) -> None:
        scoring = scoring_for(self.metric)
        if not isinstance(self.budget, Budget):
            raise InputError(f"checks: expected an autoq.Budget, found {self.budget!r}")
        if not isinstance(self.by, str | None):
            raise InputError(f'checks: by is "label" or the name of a column, not {self.by!r}')
        if self.by is not None and scoring.evaluate:
            raise InputError("checks: a black-box metric has no rows to slice; use per_example or compute")


@dataclass(frozen=True, eq=False)
class Goal:
    name: str
    scoring: Scoring
    budget: Budget
    by: str | None = None


@dataclass(frozen=True)
class Finding:
    """One goal, on one slice if it has any. A black box has no `paired`."""

    goal: Goal
    slice: str | None
    float_metric: float
    metric: float
    drop: float
    paired: Paired | None

    @property
    def name(self) -> str:
        return self.goal.name + ("" if self.slice is None else f' "{self.slice}"')

    def risk(self, finalists: int) -> float:
        return (1 - self.goal.budget.confidence) / finalists

    def bound(self, finalists: int) -> float | None:
        """None where there are too few rows for one to mean anything."""
        if not (self.paired and (self.paired.has_range or self.paired.size >= LEAST_ROWS)):
            return None
        return bound if math.isfinite(bound := self.paired.upper(self.risk(finalists))) else None

    def to_dict(self, bound: float | None) -> dict[str, Any]:
        own = {"check": self.goal.name, "slice": self.slice, "rows": self.paired.rows if self.paired else 0}
        figures = {"float_metric": self.float_metric, "metric": self.metric, "drop": self.drop, "drop_bound": bound}
        return own | figures | {"budget": self.goal.budget.limit}


def rows_needed(findings: Sequence[Finding], rows: int) -> int | None:
    """How many rows like these `rows` would certify them all, as one of the most finalists. None if no number would.

    Several budgets need no correction, since all must hold.
    """
    times = [found.paired.times_needed(found.risk(MOST_FINALISTS)) if found.paired else None for found in findings]
    return None if None in times else math.ceil(rows * max(filter(None, times), default=1))
