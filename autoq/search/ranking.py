"""Ranks trials: which keep the budget, which are on the front, and which deserve a look at the holdout."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property

from autoq.measure.budget import Budget
from autoq.quant.choice import is_float
from autoq.search.trial import Trial

MOST_FINALISTS = 3
OBJECTIVES = {"latency": "latency_ms", "size": "size_mb"}


def pareto(trials: Sequence[Trial], cost: Callable[[Trial], float], loss: Callable[[Trial], float]) -> list[Trial]:
    """Cheapest first."""
    front: list[Trial] = []
    for trial in sorted(trials, key=lambda t: (cost(t), loss(t))):
        if not front or loss(trial) < loss(front[-1]):
            front.append(trial)
    return front


@dataclass(frozen=True)
class Ranking:
    trials: Sequence[Trial]
    budget: Budget
    objective: str
    exponent: float
    best_float: float  # the cost to beat

    def cost(self, trial: Trial) -> float:
        return getattr(trial, OBJECTIVES[self.objective])

    @property
    def complete(self) -> list[Trial]:
        return [trial for trial in self.trials if trial.status == "complete"]

    def front(self) -> list[Trial]:
        return pareto(self.complete, self.cost, lambda trial: trial.drop)

    @cached_property
    def _slope(self) -> float:
        """Of the drop against distortion ** exponent, pooled over the trials."""
        points = [(t.distortion**self.exponent, t.drop) for t in self.trials if t.distortion > 0]
        return max(0.0, sum(drop / x**0.5 for x, drop in points) / sum(x**0.5 for x, _ in points)) if points else 0.0

    def expected_drop(self, trial: Trial) -> float:
        """The measured drop, pulled towards what its distortion predicts by as much as the measurement is noisy."""
        if not trial.drop_error > 0:
            return trial.drop
        predicted = self._slope * trial.distortion**self.exponent
        doubt = max(predicted / 2, self.budget.limit / 2) ** 2
        return predicted + (trial.drop - predicted) * doubt / (doubt + trial.drop_error**2)

    def within_budget(self, trial: Trial) -> bool:
        return trial.status == "complete" and self.budget.allows(self.expected_drop(trial))

    def distortion_limit(self) -> float:
        return (self.budget.limit / self._slope) ** (1 / self.exponent) if self._slope else math.inf

    def margin(self, trial: Trial) -> float:
        """Costs closer than this share are the same, as far as can be told."""
        return 0.01 if self.objective == "size" else min(0.08, max(0.01, 1.5 * trial.latency_noise))

    def beats_float(self, trial: Trial) -> bool:
        noise = 0.0 if self.objective == "size" else 0.02 + 2 * trial.latency_noise
        return not is_float(trial.plan) and self.cost(trial) * (1 + noise) < self.best_float

    def best(self, trials: Sequence[Trial]) -> Trial | None:
        """The cheapest. Among those as cheap within noise, the smaller (or faster), and then the least distorted."""
        if not trials:
            return None
        cheapest = min(trials, key=self.cost)
        tied = [t for t in trials if self.cost(t) <= self.cost(cheapest) * (1 + self.margin(cheapest))]
        other = OBJECTIVES["latency" if self.objective == "size" else "size"]
        least = min(getattr(t, other) for t in tied)
        return min((t for t in tied if getattr(t, other) <= 1.03 * least), key=lambda t: t.distortion)

    def _hopeful(self, among: Sequence[Trial]) -> list[Trial]:
        passing = [t for t in among if self.within_budget(t) or self.budget.allows(t.drop)]
        return sorted(filter(self.beats_float, passing), key=self.cost)

    def _has_margin(self, trial: Trial) -> bool:
        return self.budget.allows(max(trial.drop, 0) + 3 * trial.drop_error)

    def finalists(self, among: Sequence[Trial] | None = None) -> list[Trial]:
        """The best that may keep the budget, then more cautious ones."""
        among = self.complete if among is None else among
        hopeful = self._hopeful(among)
        first = self.best(hopeful)
        if first is None:
            # Validation rows are few, so the holdout may yet clear the gentlest plan.
            noisy = [t for t in among if self.beats_float(t) and self.budget.allows(t.drop - 2 * t.drop_error)]
            return sorted(noisy, key=lambda t: t.distortion)[:1]
        found = [first]
        safer = [t for t in hopeful if self.within_budget(t)]
        while len(found) < MOST_FINALISTS and (safer := [t for t in safer if t.distortion < found[-1].distortion]):
            last = found[-1]
            # Where the metric is precise, a clear margin is caution enough, and costs far less than halving.
            clear = [t for t in safer if self._has_margin(t)] if last is first and not self._has_margin(first) else []
            halved = [t for t in safer if t.distortion <= last.distortion / 2]
            found.append(self.best(clear + halved) or min(safer, key=lambda t: t.distortion))
        return found

    def shortlist(self) -> list[Trial]:
        """Those worth timing again, side by side: the finalists and their near rivals."""
        hopeful = self._hopeful(self.complete)
        # Measured from the third cheapest, since the first is the likeliest to have been lucky.
        rivals = [t for t in hopeful if self.cost(t) <= 1.12 * self.cost(hopeful[:3][-1])]
        gentlest = sorted(rivals, key=lambda t: t.distortion)[:2]
        smallest = sorted(rivals, key=lambda t: (round(math.log(t.size_mb, 1.03)), t.distortion))[:1]
        return list({t.number: t for t in self.finalists() + hopeful[:4] + gentlest + smallest}.values())

    def moved_front(self, trial: Trial) -> bool:
        """Whether it was clearly better, in cost or distortion, than every trial before it."""
        return trial.status == "complete" and not any(
            self.cost(other) <= self.cost(trial) * (1 + 2 * self.margin(trial))
            and other.distortion <= 1.25 * trial.distortion
            and (self.within_budget(other) or not self.within_budget(trial))
            for other in self.complete
            if other.number < trial.number
        )
