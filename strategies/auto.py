"""Knapsack plans at the budget, the runtime's switches, plans that the profile may have misjudged, and the front."""

from collections.abc import Iterator
from itertools import islice

import numpy as np

from autoq import Plan, Search, Strategy, Trial
from autoq_strategies.curve import Curve
from autoq_strategies.knapsack import fastest, for_the_budget, for_the_front, is_feasible, quantized_trials

_BEFORE_SWITCHES = 2  # trials, which come near enough to the budget to show what a switch does there
_DRAWS = 24  # of the curve. Most give a plan that is measured already, or no better.
_DRAWN_TRIALS, _DRAWN_WHERE_SLACK = 6, 1  # the most that they lead to; and where the budget does not bind
_FRONT_TRIALS, _FRONT_WHERE_SLACK = 3, 1


def _best(search: Search) -> Trial | None:
    """The cheapest quantized plan that keeps everything or, failing that or for accuracy, the least distorted."""
    quantized = quantized_trials(search)
    kept = [trial for trial in quantized if is_feasible(search, trial)]
    if kept and search.objective != "accuracy":
        return min(kept, key=search.cost)
    return min(quantized, key=lambda t: (not search.within_limits(t), t.distortion), default=None)


def _drawn(search: Search) -> Iterator[Plan]:
    """Thompson sampling: the best plan on a random draw of the curve, where that beats the best trial."""
    random = np.random.default_rng(search.seed)
    for _ in range(_DRAWS):
        if (best := _best(search)) is None:
            return
        curve = Curve(search, random=random)
        if search.objective == "accuracy":
            points = curve.points[-1:]
        else:
            cost = curve.estimate(best.plan)[0] if is_feasible(search, best) else np.inf
            limit = search.distortion_limit()
            points = [p for p in curve.points if 0 < p.distortion <= limit and p.cost * (1 + search.negligible) < cost]
        if points and not search.trial_of(plan := curve.plan(fastest(points))):
            yield plan


def _binds(search: Search) -> bool:
    """Whether the budget keeps the search from the cheapest plans. If not, there is little to trade."""
    curve, best = Curve(search), _best(search)
    if best is None or not is_feasible(search, best):
        return True
    return search.objective != "accuracy" and curve.points[0].distortion > search.distortion_limit()


def _whatever_the_profiles_times(search: Search) -> Iterator[Plan]:
    """If no plan keeps the budget though a trial is faster than float: that trial's gentlest layers alone.

    The curve offers no such plan where it takes each layer to be faster in float. This trial shows whether that is so.
    """
    quantized = quantized_trials(search)
    if search.objective != "latency" or not quantized or any(map(search.within_budget, quantized)):
        return
    quickest = min(quantized, key=search.cost)
    if search.cost(quickest) >= search.cost(search.trials[0]):
        return
    plan = quickest.plan
    harms = {row.layer: row.distortion for row in search.profile.itertuples() if row.choice == plan[row.layer]}
    order = sorted(harms, key=harms.__getitem__)
    sums = np.cumsum([harms[layer] for layer in order])
    count = int(np.sum(sums * quickest.distortion <= sums[-1] * search.distortion_limit()))
    yield search.plan({layer: plan[layer] for layer in order[:count]}, plan.options)


class Auto(Strategy):
    def propose(self, search: Search) -> Iterator[Plan]:
        yield from islice(for_the_budget(search), _BEFORE_SWITCHES)
        for name in search.options:
            if best := _best(search):
                yield search.plan(best.plan, {**best.plan.options, name: not best.plan.options[name]})
        yield from for_the_budget(search)
        for plan in _whatever_the_profiles_times(search):
            yield plan
            yield from for_the_budget(search)
        binds = _binds(search)
        yield from islice(_drawn(search), _DRAWN_TRIALS if binds else _DRAWN_WHERE_SLACK)
        yield from for_the_budget(search)
        yield from islice(for_the_front(search), _FRONT_TRIALS if binds else _FRONT_WHERE_SLACK)
