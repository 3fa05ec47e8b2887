"""Grades a model on the holdout: certified, observed or missed."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from functools import cached_property

from torch import nn

from autoq.measure.bounds import LEAST_ROWS
from autoq.measure.goals import Finding, rows_needed
from autoq.measure.reference import Reference


@dataclass(frozen=True)
class Grade:
    verdict: str  # "missed" here means over a budget
    findings: Sequence[Finding]  # the main budget's first
    bounds: Sequence[float | None]  # of each one's drop
    rows_to_settle: int | None
    reasons: Sequence[str]  # why it is not certified

    @property
    def drop(self) -> float:
        return self.findings[0].drop

    @property
    def drop_bound(self) -> float | None:
        return self.bounds[0]


@dataclass(frozen=True)
class Holdout:
    reference: Reference
    looked_at: Collection[bytes] = ()  # by earlier studies
    slices: Collection[str] = ()  # those known to exist

    @cached_property
    def least_rows(self) -> int | None:
        """What even a model that changed no row would need. None if that is out of reach."""
        return rows_needed([found for found in self.reference.unchanged if found.paired], self._rows)

    @property
    def _rows(self) -> int:
        return self.reference.fresh_rows or self.reference.rows

    @cached_property
    def obstacles(self) -> list[str]:
        """What keeps any model from being certified here. It is known before the search."""
        own, found = self.reference, []
        if boxes := [goal.name for goal in own.goals if goal.scoring.evaluate]:
            found.append(f'"{boxes[0]}" is a black box: it never saw the holdout, and its drop has no bound.')
        found += [f"Nothing can be certified, since {spot}." for spot in own.sanity.blind_spots()]
        if absent := sorted({*self.slices} - {finding.name for finding in own.unchanged}):
            found.append(f"Nothing can be certified, since the holdout has no fresh row for {absent[0]}.")
        if own.rows and not own.fresh_rows:
            found.append(f"Nothing can be certified, since every holdout row {self._used}. Use fresh rows.")
        elif own.rows and self.least_rows != self._rows:
            grouped = any(f.paired and f.paired.size < f.paired.rows for f in own.unchanged)
            advice = (
                f"that takes at least {self.least_rows} rows"
                if self.least_rows
                else "no number of rows can certify this budget"
            )
            advice += ", since a group or a row's copies count as one" * (grouped and bool(self.least_rows))
            fresh = " fresh" * (own.fresh_rows < own.rows)
            found.append(f"The holdout's {self._rows}{fresh} rows are too few to certify any plan: {advice}.")
        return found

    @property
    def _used(self) -> str:
        return "is also calibration or validation data" + ", or was used by an earlier look" * bool(self.looked_at)

    def notes(self) -> list[str]:
        own, used = self.reference, self.reference.rows - self.reference.fresh_rows
        left_out = [f"{used} of the {own.rows} holdout rows are left out: each {self._used}."] * (0 < used < own.rows)
        return [*left_out, *self.obstacles, *own.sanity.warnings(own.unchanged)]

    def grade(self, model: nn.Module, finalists: int = 1, objection: str | None = None) -> Grade:
        """That many `finalists` share the confidence. With an `objection`, it is not certified."""
        findings = self.reference.score(model).findings
        bounds = [found.bound(finalists) for found in findings]
        if over := [found for found in findings if not found.goal.budget.allows(found.drop)]:
            return Grade("missed", findings, bounds, None, [_over(found) for found in over[:3]])
        doubtful = [
            f for f, bound in zip(findings, bounds, strict=True) if bound is None or not f.goal.budget.allows(bound)
        ]
        if not (doubtful or objection or self.obstacles):
            return Grade("certified", findings, bounds, None, [])
        needed, reasons = None, [objection] if objection else []
        if self.reference.rows and (
            bounded := [found for found in doubtful if found.paired] or self.least_rows != self._rows
        ):
            needed = rows_needed([found for found in findings if found.paired], self._rows)
            needed = needed and self.least_rows and max(needed, self.least_rows)
            about = f" for {bounded[0].name}" if isinstance(bounded, list) and bounded[0] is not findings[0] else ""
            close = f"The drop{about} is too close to the budget for more rows to settle it."
            reasons.append(f"About {needed} holdout rows would settle it{about}." if needed else close)
        return Grade("observed", findings, bounds, needed, reasons)

    def caveats(self) -> list[str]:
        """What `certified` leaves open."""
        rangeless = {
            f.goal.name: f.paired.size for f in self.reference.unchanged if f.paired and not f.paired.has_range
        }
        return [
            f"A row's {name} has no worst value, so the bound does not cover rows over three times as bad as any in "
            f"the holdout. With 95% confidence, under {3 / max(size, LEAST_ROWS):.2%} of rows are worse than all seen."
            for name, size in rangeless.items()
        ]


def _over(found: Finding) -> str:
    budget = found.goal.budget
    return f"The {found.name} drop is {budget.show(found.drop)}, against a budget of {budget.show(budget.limit)}."
