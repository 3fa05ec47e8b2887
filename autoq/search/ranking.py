"""Ranks trials: which keep the budgets and limits, which are on the front, and which deserve a look at the holdout."""

import math
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from functools import cached_property

from autoq.measure.budget import Budget, Limits
from autoq.measure.goals import MOST_FINALISTS
from autoq.quant.choice import Plan, is_float
from autoq.search.trial import Trial


def pareto(trials: Sequence[Trial], *losses: Callable[[Trial], float]) -> list[Trial]:
    """Those that no other matches in every loss, in the order of the first."""
    front: list[Trial] = []
    for trial in sorted(trials, key=lambda t: [loss(t) for loss in losses]):
        if not any(all(loss(other) <= loss(trial) for loss in losses) for other in front):
            front.append(trial)
    return front


def drops_of(trial: Trial) -> list[tuple[float, float]]:
    """Each goal's drop and its standard error. A stopped trial has only the first."""
    return [(trial.drop, trial.drop_error), *((drop, error) for _, drop, error in trial.checks)]


@dataclass(frozen=True)
class Ranking:
    trials: Sequence[Trial]
    budgets: Sequence[tuple[Budget, float]]  # each goal's, and the power of the distortion as which its drop grows
    objective: str
    limits: Limits
    best_float_ms: float
    checkpoint_share: float = 1.0  # of the float model's size
    timed_float: Trial | None = None  # the fastest float model that the runtimes asked for can deliver
    barred: Collection[int] = ()  # the trials that may not be finalists

    @staticmethod
    def resource_of(objective: str, limits: Limits) -> str:
        """What is traded against distortion."""
        by_size = objective == "size" or (objective == "accuracy" and limits.latency_ms is None)
        return "size_mb" if by_size else "latency_ms"

    @property
    def resource(self) -> str:
        return self.resource_of(self.objective, self.limits)

    def cost(self, trial: Trial) -> float:
        return getattr(trial, self.resource)

    @property
    def complete(self) -> list[Trial]:
        return [trial for trial in self.trials if trial.status == "complete"]

    @property
    def float_trial(self) -> Trial:
        """Another worker may still be storing it."""
        unknown = Trial(-1, "torch", "float", Plan({}), latency_ms=self.best_float_ms, size_mb=math.inf)
        return next((trial for trial in self.trials if trial.origin == "float"), unknown)

    @property
    def fastest_float(self) -> Trial:
        return self.timed_float or self.float_trial

    @property
    def float_size_mb(self) -> float:
        """As the user has it."""
        return self.float_trial.size_mb * self.checkpoint_share

    def front(self, delivered: int | None = None, failed: Collection[int] = ()) -> list[Trial]:
        """Over latency, size and accuracy. The holdout outranks the validation rows, so the trial that it passed is on
        the front, and those that it failed are not."""
        among = [trial for trial in self.complete if trial.number not in failed or trial.number == delivered]
        harm = (lambda t: t.distortion) if self.objective == "accuracy" else (lambda t: t.drop)
        found = pareto(among, lambda t: t.latency_ms, lambda t: t.size_mb, harm)
        return sorted(found + [t for t in self.trials if t.number == delivered and t not in found], key=self.cost)

    @cached_property
    def _slopes(self) -> list[float]:
        """Of each goal's drop against distortion ** exponent, pooled over the trials."""
        slopes = []
        for place, (_, exponent) in enumerate(self.budgets):
            known = [t for t in self.trials if t.distortion > 0 and place < len(drops_of(t))]
            points = [(t.distortion**exponent, drops_of(t)[place][0]) for t in known]
            slopes.append(
                max(0.0, sum(drop / x**0.5 for x, drop in points) / sum(x**0.5 for x, _ in points)) if points else 0.0
            )
        return slopes

    def _expected(self, trial: Trial, place: int) -> float:
        """The measured drop, pulled towards what its distortion predicts by as much as the measurement is noisy."""
        (drop, error), (budget, exponent) = drops_of(trial)[place], self.budgets[place]
        if not error > 0:
            return drop
        predicted = self._slopes[place] * trial.distortion**exponent
        doubt = max(predicted / 2, budget.limit / 2) ** 2
        return predicted + (drop - predicted) * doubt / (doubt + error**2)

    def _keeps(self, trial: Trial, drop: Callable[[int, float, float], float]) -> list[bool]:
        pairs = enumerate(zip(self.budgets, drops_of(trial), strict=False))
        return [budget.allows(drop(place, *own)) for place, ((budget, _), own) in pairs]

    def within_budget(self, trial: Trial) -> bool:
        """A check's noisy slices make the pooled slope too steep, so there the measured drop will do as well."""
        expected = self._keeps(
            trial, lambda place, drop, _: min(self._expected(trial, place), drop if place else math.inf)
        )
        return trial.status == "complete" and all(expected)

    def may_keep(self, trial: Trial) -> list[bool]:
        """For each goal, whether the measured or the expected drop is within its budget."""
        return self._keeps(trial, lambda place, drop, _: min(drop, self._expected(trial, place)))

    def distortion_limit(self) -> float:
        pairs = zip(self.budgets, self._slopes, strict=True)
        return min(
            ((budget.limit / slope) ** (1 / power) for (budget, power), slope in pairs if slope), default=math.inf
        )

    def _noise(self, trial: Trial) -> float:
        return min(0.08, max(0.01, 1.5 * trial.latency_noise))

    def margin(self, trial: Trial) -> float:
        """Costs closer than this share are the same, as far as can be told."""
        return 0.01 if self.resource == "size_mb" else self._noise(trial)

    def broken_limits(self, trial: Trial) -> list[str]:
        """A latency must be under its limit by its own noise, so that it is again when timed again."""
        needs = {"latency_ms": trial.latency_ms * (1 + self._noise(trial)), "size_mb": trial.size_mb}
        return [name for name, limit in self.limits.given.items() if not needs[name] <= limit]

    def within_limits(self, trial: Trial) -> bool:
        return not self.broken_limits(trial)

    def beats_float(self, trial: Trial) -> bool:
        if self.resource == "size_mb":
            return not is_float(trial.plan) and trial.size_mb < self.float_size_mb
        return not is_float(trial.plan) and trial.latency_ms * (1.02 + 2 * trial.latency_noise) < self.best_float_ms

    def is_worthwhile(self, trial: Trial) -> bool:
        """Whether it would be better to deliver than the float model, which it need not beat if that breaks a limit."""
        better = self.beats_float(trial) or not self.within_limits(self.fastest_float)
        return better and self.within_limits(trial) and not is_float(trial.plan)

    @property
    def float_is_best(self) -> bool:
        return self.objective == "accuracy" and self.within_limits(self.fastest_float)

    def best(self, trials: Sequence[Trial]) -> Trial | None:
        """The cheapest. Among those as cheap within noise, the smaller (or faster), and then the least distorted."""
        if not trials or self.objective == "accuracy":
            return min(trials, key=lambda t: (t.distortion, self.cost(t)), default=None)
        cheapest = min(trials, key=self.cost)
        tied = [t for t in trials if self.cost(t) <= self.cost(cheapest) * (1 + self.margin(cheapest))]
        other = "latency_ms" if self.objective == "size" else "size_mb"
        least = min(getattr(t, other) for t in tied)
        return min((t for t in tied if getattr(t, other) <= 1.03 * least), key=lambda t: t.distortion)

    def _hopeful(self, among: Sequence[Trial]) -> list[Trial]:
        allowed = [trial for trial in among if not is_float(trial.plan) and trial.number not in self.barred]
        return sorted((trial for trial in allowed if all(self.may_keep(trial))), key=self.cost)

    def _has_margin(self, trial: Trial) -> bool:
        return all(self._keeps(trial, lambda _, drop, error: max(drop, 0) + 3 * error))

    def finalists(self, among: Sequence[Trial] | None = None) -> list[Trial]:
        """The best that may keep the budgets, then more cautious ones."""
        among = self.complete if among is None else among
        among = [trial for trial in among if self.is_worthwhile(trial) and trial.number not in self.barred]
        hopeful = self._hopeful(among)
        first = self.best(hopeful)
        if first is None:
            # Validation rows are few, so the holdout may yet clear the gentlest plan.
            noisy = [t for t in among if all(self._keeps(t, lambda _, drop, error: drop - 2 * error))]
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
        """Those worth timing again, side by side: the finalists and their near rivals, whatever float was timed at."""
        hopeful = [trial for trial in self._hopeful(self.complete) if "size_mb" not in self.broken_limits(trial)]
        # Measured from the third cheapest, since the first is the likeliest to have been lucky.
        rivals = [t for t in hopeful if self.cost(t) <= 1.12 * self.cost(hopeful[:3][-1])]
        gentlest = sorted(rivals, key=lambda t: t.distortion)[:2]
        smallest = sorted(rivals, key=lambda t: (round(math.log(t.size_mb, 1.03)), t.distortion))[:1]
        others = hopeful[:4] + gentlest + smallest if self.objective != "accuracy" else []
        if limit := self.limits.latency_ms:
            useful = pareto(hopeful, lambda t: t.latency_ms, lambda t: t.distortion if not others else self.cost(t))
            others += sorted(useful, key=lambda t: abs(math.log(t.latency_ms / limit)))[:4]
        return list({trial.number: trial for trial in self.finalists() + others}.values())

    def moved_front(self, trial: Trial) -> bool:
        """Whether it was clearly better, in cost or distortion, than every trial before it."""
        return trial.status == "complete" and not any(
            self.cost(other) <= self.cost(trial) * (1 + 2 * self.margin(trial))
            and other.distortion <= 1.25 * trial.distortion
            and (self.within_budget(other) or not self.within_budget(trial))
            and (self.within_limits(other) or not self.within_limits(trial))
            for other in self.complete
            if other.number < trial.number
        )
