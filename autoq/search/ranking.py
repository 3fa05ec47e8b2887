"""Ranks trials: which keep the budgets and limits, which are on the front, and which deserve a look at the holdout."""

import math
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from autoq.measure import noise
from autoq.measure.budget import Budget, Limits
from autoq.measure.goals import MOST_FINALISTS
from autoq.quant.choice import Plan, is_float
from autoq.search.trial import Trial

MOST_RIVALS = 8  # in one heat of a race. Each holds a model in memory, and lengthens the rounds.
_LEAST_RIVALS = 4  # so that a lucky timing stands out from the median of the others

# A drop is expected to follow the distortion to within this share of that prediction, or of the budget if that is more.
_PREDICTION_DOUBT = 0.5
# A drop over the budget by less than this share of it, and within its own error, is worth one look at the holdout.
_LONG_SHOT = 0.05
# A drop follows its power of the distortion only so far. Past this many times the budget's, a trial says ever less.
_NEAR_THE_BUDGET = 4
_GENTLER = 0.5  # a fallback's share of the distortion, which lowers even a drop that goes by its root by 30%
_SAME_SIZE = 0.03  # among equally fast plans, a saving under this share is not worth any distortion
_NEW_DISTORTION = 0.8  # a trial has less distortion than another, in a way that a user would notice, at this share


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


def _slope(distortions: np.ndarray, drops: np.ndarray, exponent: float, budget: float) -> float:
    """Each fit says where the budget runs out, and so which trials the next should go by. Three are enough."""
    root, weights = distortions ** (exponent / 2), np.ones(len(drops))
    for _ in range(3):
        slope = float(weights @ (drops / root) / (weights @ root))
        if not slope > 0:
            return 0.0
        near = max(_NEAR_THE_BUDGET * (budget / slope) ** (1 / exponent), distortions.min())
        weights = np.minimum(1, near / distortions) ** 2
    return slope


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

    @property
    def minimises_latency(self) -> bool:
        return self.objective == "latency"

    def without(self, numbers: Collection[int]) -> "Ranking":
        """Those trials are no finalists, though they still tell how a drop follows the distortion."""
        return replace(self, barred={*self.barred, *numbers})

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
        for place, (budget, exponent) in enumerate(self.budgets):
            known = [t for t in self.trials if t.distortion > 0 and place < len(drops_of(t))]
            distortions, drops = (
                np.array([t.distortion for t in known]),
                np.array([drops_of(t)[place][0] for t in known]),
            )
            slopes.append(_slope(distortions, drops, exponent, budget.limit) if known else 0.0)
        return slopes

    def expected_drop(self, trial: Trial, place: int) -> float:
        """The measured drop, pulled towards what its distortion predicts by as much as the measurement is noisy."""
        (drop, error), (budget, exponent) = drops_of(trial)[place], self.budgets[place]
        if not error > 0:
            return drop
        predicted = self._slopes[place] * trial.distortion**exponent
        doubt = (_PREDICTION_DOUBT * max(predicted, budget.limit)) ** 2
        return predicted + (drop - predicted) * doubt / (doubt + error**2)

    def _keeps(self, trial: Trial, drop: Callable[[int, float, float], float]) -> list[bool]:
        pairs = enumerate(zip(self.budgets, drops_of(trial), strict=False))
        return [budget.allows(drop(place, *own)) for place, ((budget, _), own) in pairs]

    def within_budget(self, trial: Trial) -> bool:
        """A check's noisy slices make the pooled slope too steep, so there the measured drop will do as well."""
        expected = self._keeps(
            trial, lambda place, drop, _: min(self.expected_drop(trial, place), drop if place else math.inf)
        )
        return trial.status == "complete" and all(expected)

    def may_keep(self, trial: Trial) -> list[bool]:
        """For each goal, whether the measured or the expected drop is within its budget."""
        return self._keeps(trial, lambda place, drop, _: min(drop, self.expected_drop(trial, place)))

    def distortion_limit(self) -> float:
        pairs = zip(self.budgets, self._slopes, strict=True)
        return min(
            ((budget.limit / slope) ** (1 / power) for (budget, power), slope in pairs if slope), default=math.inf
        )

    def estimate(self, trial: Trial) -> noise.Estimate:
        return noise.Estimate(self.cost(trial), trial.latency_noise if self.resource == "latency_ms" else 0.0)

    def broken_limits(self, trial: Trial) -> list[str]:
        """A latency must be under its limit by more than a negligible share, so that it is again when timed again."""
        needs = {"latency_ms": trial.latency_ms * (1 + noise.NEGLIGIBLE), "size_mb": trial.size_mb}
        return [name for name, limit in self.limits.given.items() if not needs[name] <= limit]

    def within_limits(self, trial: Trial) -> bool:
        return not self.broken_limits(trial)

    def beats_float(self, trial: Trial) -> bool:
        if self.resource == "size_mb":
            return not is_float(trial.plan) and trial.size_mb < self.float_size_mb
        return not is_float(trial.plan) and trial.latency_ms * (1 + noise.NEGLIGIBLE) < self.best_float_ms

    def is_worthwhile(self, trial: Trial) -> bool:
        """Whether it would be better to deliver than the float model, which it need not beat if that breaks a limit."""
        better = self.beats_float(trial) or not self.within_limits(self.fastest_float)
        return better and self.within_limits(trial) and not is_float(trial.plan)

    @property
    def float_is_best(self) -> bool:
        return self.objective == "accuracy" and self.within_limits(self.fastest_float)

    def best(self, trials: Sequence[Trial]) -> Trial | None:
        """The cheapest. Among those that cost negligibly more, the smaller (or faster), then the least distorted."""
        if not trials or self.objective == "accuracy":
            return min(trials, key=lambda t: (t.distortion, self.cost(t)), default=None)
        cheapest = min(map(self.cost, trials))
        tied = [t for t in trials if self.cost(t) <= cheapest * (1 + noise.NEGLIGIBLE)]
        if self.objective == "size":
            # Latency is not raced here, so it counts only where it is settled. Else noise would pick the finalists.
            times = {t.number: noise.Estimate(t.latency_ms, t.latency_noise) for t in tied}
            tied = [t for t in tied if noise.may_match(times[t.number], min(times.values()))]
        else:
            smallest = min(t.size_mb for t in tied)
            tied = [t for t in tied if t.size_mb <= (1 + _SAME_SIZE) * smallest]
        return min(tied, key=lambda t: t.distortion)

    def is_hopeful(self, trial: Trial) -> bool:
        """Whether it may keep every budget on the holdout."""

        def least_drop(place: int, drop: float, error: float) -> float:
            leeway = min(noise.SETTLED * error, _LONG_SHOT * self.budgets[place][0].limit)
            return min(drop, self.expected_drop(trial, place)) - leeway

        allowed = trial.status == "complete" and not is_float(trial.plan) and trial.number not in self.barred
        return allowed and all(self._keeps(trial, least_drop))

    def _hopeful(self, among: Sequence[Trial]) -> list[Trial]:
        return sorted(filter(self.is_hopeful, among), key=self.cost)

    def _is_clear(self, trial: Trial) -> bool:
        """Whether it is settled that it keeps every budget."""

        def most_drop(place: int, drop: float, error: float) -> float:
            return max(drop, self.expected_drop(trial, place), 0) + noise.SETTLED * error

        return all(self._keeps(trial, most_drop))

    def _fallback(self, last: Trial, hopeful: Sequence[Trial]) -> Trial | None:
        """The best trial that is a step safer: expected to keep the budgets, or clear of them, or half as distorted."""
        safer = [t for t in hopeful if t.distortion < last.distortion and self.within_budget(t)]
        if not self.within_budget(last):
            return self.best(safer)
        # Where the metric is precise, a clear margin is caution enough, and costs far less than halving.
        clear = [] if self._is_clear(last) else [t for t in safer if self._is_clear(t)]
        halved = [t for t in safer if t.distortion <= _GENTLER * last.distortion]
        return self.best(clear + halved) or min(safer, key=lambda t: t.distortion, default=None)

    def finalists(self, among: Sequence[Trial] | None = None, most: int = MOST_FINALISTS) -> list[Trial]:
        """The best that may keep the budgets, then more cautious ones."""
        among = self.complete if among is None else among
        among = [trial for trial in among if self.is_worthwhile(trial) and trial.number not in self.barred]
        hopeful = self._hopeful(among)
        first = self.best(hopeful)
        if first is None:
            # Validation rows are few, so the holdout may yet clear the gentlest plan.
            noisy = [t for t in among if all(self._keeps(t, lambda _, drop, error: drop - noise.SETTLED * error))]
            return sorted(noisy, key=lambda t: t.distortion)[:1]
        found = [first]
        while len(found) < most and (fallback := self._fallback(found[-1], hopeful)):
            found.append(fallback)
        return found

    def reserves(self, failed: Sequence[Trial]) -> list[Trial]:
        """For when the holdout has failed those: costlier trials that should keep the budgets, the gentlest first.

        Where a few rows hold most of the error, a low distortion can be luck, and a plan that seems rougher be safer.
        """
        costlier = [t for t in self._hopeful(self.complete) if all(self.cost(t) > self.cost(f) for f in failed)]
        useful = [trial for trial in costlier if self.within_budget(trial) and self.is_worthwhile(trial)]
        return sorted(useful, key=lambda trial: trial.distortion)

    def _candidates(self) -> list[Trial]:
        """Those that only a timing could keep from being finalists, the cheapest first."""
        return [trial for trial in self._hopeful(self.complete) if "size_mb" not in self.broken_limits(trial)]

    def leaders(self) -> list[Trial]:
        """The finalists that are likely to be delivered or, if float was timed faster than all, the nearest trial."""
        finalists = self.finalists() or self._candidates()[:1]
        return finalists[:1] if finalists and self._is_clear(finalists[0]) else finalists[:2]

    def rivals(self, leader: Trial) -> list[Trial]:
        """Those that a better timing could put in a leader's place."""
        first = self.leaders()[0]
        others = [
            t for t in self._candidates() if t is not leader and (leader is first or t.distortion < first.distortion)
        ]
        if self.resource == "size_mb":
            return [t for t in others if t.size_mb <= leader.size_mb * (1 + noise.NEGLIGIBLE)]
        return [t for t in others if noise.may_match(self.estimate(t), self.estimate(leader))]

    def shortlist(self) -> list[Trial]:
        """Those worth timing again, side by side: the finalists and their near rivals, whatever float was timed at."""
        candidates, others = self._candidates(), []
        if limit := self.limits.latency_ms:
            loss = (lambda t: t.distortion) if self.objective == "accuracy" else self.cost
            useful = pareto(candidates, lambda t: t.latency_ms, loss)
            others += sorted(useful, key=lambda t: abs(math.log(t.latency_ms / limit)))[:_LEAST_RIVALS]
        if self.objective != "accuracy":
            others += candidates[:_LEAST_RIVALS] + [t for leader in self.leaders() for t in self.rivals(leader)]
        return list({trial.number: trial for trial in self.finalists() + others}.values())[:MOST_RIVALS]

    def moved_front(self, trial: Trial) -> bool:
        """Whether it was clearly better, in cost or distortion, than every trial before it."""
        return trial.status == "complete" and not any(
            self.cost(other) <= self.cost(trial) * (1 + noise.NEGLIGIBLE + self.estimate(trial).noise)
            and _NEW_DISTORTION * other.distortion <= trial.distortion
            and (self.within_budget(other) or not self.within_budget(trial))
            and (self.within_limits(other) or not self.within_limits(trial))
            for other in self.complete
            if other.number < trial.number
        )
