"""The float model's results on a set of batches, against which other models are scored."""

import math
import time
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components
from torch import nn

from autoq.errors import InputError
from autoq.measure.bounds import Paired, drop_of
from autoq.measure.distortion import Distortion, Divergence, Mismatch, SquaredError
from autoq.measure.goals import Finding, Goal
from autoq.measure.labels import WHERE
from autoq.measure.metrics.continuous import Perplexity
from autoq.measure.metrics.scoring import Scoring
from autoq.measure.sanity import Sanity
from autoq.measure.slices import Slicer
from autoq.measure.splits import Batches, Entry, Shelf
from autoq.models.batches import target_of
from autoq.models.caller import Caller
from autoq.models.padding import answered_tokens

_STOP_RISK = 0.005  # for each of the few looks at which a trial may be stopped


@dataclass(frozen=True)
class Score:
    findings: list[Finding]  # the main budget's first
    distortion: float
    stopped: bool = False

    @property
    def metric(self) -> float:
        return math.nan if self.stopped else self.findings[0].metric

    @property
    def drop(self) -> float:
        return self.findings[0].drop

    def worst(self) -> list[Finding]:
        """For each goal, the slice with the largest drop."""
        goals = dict.fromkeys(found.goal for found in self.findings)
        return [max((f for f in self.findings if f.goal is goal), key=lambda f: f.drop) for goal in goals]


def distortion_for(scoring: Scoring) -> Distortion:
    if scoring.generates or isinstance(scoring, Perplexity):
        return Divergence()
    return SquaredError(scoring.spreads) if scoring.head.outputs else Mismatch()


def _identities(entry: Entry, count: int) -> list[tuple[bytes, bytes]]:
    """For each of the `count` rows that a metric made of a batch: the fingerprints of its input and of its group."""
    own = entry.digests
    if len(own) == entry.rows and count % entry.rows == 0:
        pairs = zip(own, entry.groups or own, strict=True)
        return [pair for pair in pairs for _ in range(count // entry.rows)]
    # Its inputs are not laid out in those rows, so all that is known is the batch.
    return [(own[0] + row.to_bytes(4), (entry.groups or [own[0] + row.to_bytes(4)])[0]) for row in range(count)]


def _units(identities: Sequence[tuple[bytes, bytes]]) -> np.ndarray:
    """Rows of one group are not independent, and nor are copies of one input."""
    numbers: dict[bytes, int] = {}
    ends = np.array([[numbers.setdefault(digest, len(numbers)) for digest in pair] for pair in identities]).T
    links = coo_array((np.ones(len(identities)), tuple(ends)), shape=(len(numbers),) * 2)
    return connected_components(links, directed=False)[1][ends[0]]


class _Tally:
    """One goal's rows for the float model."""

    def __init__(
        self, goal: Goal, slicer: Slicer, entries: Sequence[Entry], rows: list[np.ndarray], used: Collection[bytes]
    ) -> None:
        self.goal, self.slicer, self._float_rows = goal, slicer, np.concatenate(rows)
        self.before = goal.scoring.together(self._float_rows, self._float_rows)
        identities = [pair for entry, own in zip(entries, rows, strict=True) for pair in _identities(entry, len(own))]
        size = len(entries[0].digests[0])
        self.fresh = np.array([digest[:size] not in used and group not in used for digest, group in identities])
        self.units = _units(identities)

    def findings(self, rows: Sequence[np.ndarray] | None) -> Iterator[Finding]:
        """On the first batches, or for the float model itself. If no row is fresh, all are used."""
        after = self.before if rows is None else self.goal.scoring.together(np.concatenate(rows), self._float_rows)
        before = self.before if rows is None else self.before[: len(after)]
        kept = (self.fresh if self.fresh.any() else ~self.fresh)[: len(after)]
        for name, scoring, places, own in self.slicer.slices(kept, before, after):
            paired = Paired.of(scoring, self.goal.budget, *own, self.units[places])
            yield Finding(self.goal, name, paired.float_metric, paired.metric, paired.drop, paired)


class Reference:
    @torch.no_grad()
    def __init__(
        self,
        name: str,
        model: nn.Module,
        batches: Batches,
        caller: Caller,
        goals: Sequence[Goal],
        used: Collection[bytes] = (),
        distorts: bool = True,
    ) -> None:
        """The rows with a fingerprint in `used` are left out of every finding. `distorts` asks for distortion."""
        self.batches, self.caller, self.goals = batches, caller, goals
        self.distortion, self.sanity = distortion_for(goals[0].scoring), Sanity(goals)
        self._calls = distorts or not all(goal.scoring.generates for goal in goals)
        self._kept, start = Shelf(), time.monotonic()
        slicers = {goal: Slicer(goal, model) for goal in goals if not goal.scoring.evaluate}
        rows: dict[Goal, list[np.ndarray]] = {goal: [] for goal in slicers}
        for entry, batch in zip(batches.entries, batches, strict=True):
            outputs, targets = self._outputs(model, batch), []
            for goal, slicer in slicers.items():
                output, decoder = outputs[goal.scoring.generates], goal.scoring.generates and caller.decoder
                own = decoder.references(batch) if decoder else batch
                if goal.scoring.needs_labels and target_of(own) is None:
                    raise InputError(
                        f'{name}: the metric "{goal.scoring.name}" needs labels: {WHERE}. '
                        "Without any, use agreement or centred_cosine"
                    )
                targets.append(goal.scoring.target(own, output))
                rows[goal].append(slicer.float_rows(entry, own, output, targets[-1]))
                self.sanity.see(goal, output, targets[-1])
            tokens = answered_tokens(batch, caller.decoder is not None)
            self._kept.add((targets, self.distortion.sketch(outputs[0], tokens) if self._calls else None))
        self._tallies = {goal: _Tally(goal, slicers[goal], batches.entries, rows[goal], used) for goal in slicers}
        self._boxes = {goal: float(goal.scoring.evaluate(model)) for goal in goals if goal.scoring.evaluate}
        self.unchanged = self._findings(None, model)  # what a model that changed no row would score
        self.metric, self.seconds = self.unchanged[0].float_metric, time.monotonic() - start
        for found in self.unchanged:
            if not math.isfinite(found.float_metric):
                raise InputError(
                    f"{name}: the float model's {found.name} is {found.float_metric}; check the data for NaN"
                )
            if found.float_metric == 0 and found.goal.budget.absolute is None and found.slice is None:
                raise InputError(f"budget: the float model's {found.name} is 0, so use an absolute budget")

    def _outputs(self, model: nn.Module, batch: Any) -> tuple[Any, Any]:
        """Of a call, and of generating."""
        decoder = any(goal.scoring.generates for goal in self.goals) and self.caller.decoder
        return self.caller(model, batch) if self._calls else None, decoder and decoder.answers(model, batch)

    @property
    def rows(self) -> int:
        """Those that a metric reads. A black box reads none."""
        return self.batches.rows if self._tallies else 0

    @property
    def fresh_rows(self) -> int:
        return min((round(self.rows * tally.fresh.mean()) for tally in self._tallies.values()), default=0)

    def _findings(self, rows: dict[Goal, list[np.ndarray]] | None, model: nn.Module) -> list[Finding]:
        found: list[Finding] = []
        for goal in self.goals:
            if goal.scoring.evaluate:
                before = self._boxes[goal]
                after = before if rows is None else float(goal.scoring.evaluate(model))
                found.append(
                    Finding(goal, None, before, after, float(drop_of(goal.scoring, goal.budget, before, after)), None)
                )
            else:
                found += self._tallies[goal].findings(None if rows is None else rows[goal])
        return found

    def _is_hopeless(self, rows: dict[Goal, list[np.ndarray]]) -> Finding | None:
        main = self.goals[0]
        if main not in rows or not main.scoring.adds_up or main.scoring.pooled:
            return None
        [found] = self._tallies[main].findings(rows[main])
        over = (
            found.paired
            and not main.budget.allows(found.drop)
            and not main.budget.allows(found.paired.lower(_STOP_RISK))
        )
        return found if over else None

    @torch.no_grad()
    def score(self, model: nn.Module, stop_early: bool = False) -> Score:
        """With `stop_early`, scoring ends once the main drop is surely over its budget."""
        rows: dict[Goal, list[np.ndarray]] = {goal: [] for goal in self._tallies}
        error = size = 0.0
        seen, look = 0, max(8, self.batches.rows // 8)
        for index, (entry, batch) in enumerate(zip(self.batches.entries, self.batches, strict=True)):
            if stop_early and seen >= look:
                look = 2 * seen
                if found := self._is_hopeless(rows):
                    return Score([found], error / max(size, 1e-300), stopped=True)
            outputs, (targets, sketch) = self._outputs(model, batch), self._kept[index]
            for (goal, tally), target in zip(self._tallies.items(), targets, strict=True):
                rows[goal].append(tally.slicer.rows(outputs[goal.scoring.generates], target))
            more_error, more_size = self.distortion.compare(outputs[0], sketch) if self._calls else (0, 0)
            error, size, seen = error + more_error, size + more_size, seen + entry.rows
            if not math.isfinite(error):
                raise FloatingPointError("the model's outputs hold NaN or infinity")
        findings = self._findings(rows, model)
        if wrong := [found for found in findings if not math.isfinite(found.metric)]:
            raise FloatingPointError(f"its {wrong[0].name} is {wrong[0].metric}")
        return Score(findings, error / max(size, 1e-300))
