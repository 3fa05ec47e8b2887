"""Measures along the curve of least distortion at each cost, and corrects the curve from what it finds."""

from collections.abc import Callable, Iterable, Iterator
from functools import partial

import numpy as np

from autoq import Plan, Search, Strategy, Trial
from autoq_strategies.curve import Curve, Point

_WORTH_A_TRIAL = 0.004  # of the area between the front and its corner
# The verdict falls back on a plan with half of the best one's distortion. Aiming lower allows for a poor estimate.
_FALLBACK_AIM, _FALLBACK = 0.4, 0.5
_SLIGHTLY_OVER = 1.1  # times the budget's distortion, which is only an estimate, so that such a plan is worth a trial
_NEAR_MISS = 2  # times that distortion
_FAR_OVER = 4  # times that distortion doubles even a drop that goes by its root


def is_feasible(search: Search, trial: Trial) -> bool:
    return search.within_budget(trial) and search.within_limits(trial)


def quantized_trials(search: Search) -> list[Trial]:
    """Those that were measured."""
    return [trial for trial in search.trials if trial.status != "failed" and trial.origin != "float"]


def fastest(points: list[Point]) -> Point:
    """Many plans cost about the same; of those, this is the least distorted.

    The verdict gives up a negligible share for that too, so only a third of one is given up here.
    """
    return [point for point in points if point.cost <= points[0].cost * (1 + Search.negligible / 3)][-1]


def _open_points(search: Search, curve: Curve) -> list[Point]:
    """Those between the cheapest plan that keeps the budget and the plans that break it."""
    own = [t for t in search.trials if t.status != "failed"]
    kept = min((curve.estimate(t.plan)[0] for t in own if is_feasible(search, t)), default=np.inf)
    broken = [curve.estimate(t.plan) for t in own if not search.within_budget(t)]
    ceiling = 0.999 * min((distortion for cost, distortion in broken if cost < kept), default=np.inf)
    return [p for p in curve.points if p.cost * (1 + search.negligible / 2) < kept and 0 < p.distortion < ceiling]


def _after_near_misses(search: Search, points: list[Point]) -> Iterator[Point]:
    """While no plan keeps the budget, each near miss after the first halves the distortion that is aimed at.

    Some errors, such as a rare token that changes altogether, shrink far more slowly than the curve expects. Plans
    aimed at the budget would then creep towards it until the trials ran out.
    """
    quantized = quantized_trials(search)
    limit = search.distortion_limit()
    misses = sum(trial.distortion < _NEAR_MISS * limit for trial in quantized)
    if misses < 2 or any(map(search.within_budget, quantized)):
        return
    if gentle := [point for point in points if point.distortion <= limit * _FALLBACK ** (misses - 1)]:
        yield fastest(gentle)


def _decisive(search: Search, curve: Curve) -> Iterator[Point]:
    """The points that the verdict may deliver, the likeliest first."""
    points, limit = _open_points(search, curve), search.distortion_limit()
    yield from _after_near_misses(search, points)
    if expected := [point for point in points if point.distortion <= limit]:
        yield fastest(expected)
    yield from _fallbacks(search, curve)
    if near := [point for point in points if point.distortion <= _SLIGHTLY_OVER * limit]:
        yield fastest(near)
    # Halving finds the plans that the budget's estimate is wrong about. Far ones are for when there is no other hope.
    if any(is_feasible(search, trial) and trial.origin != "float" for trial in search.trials):
        points = [point for point in points if point.distortion <= _FAR_OVER * limit]
    if points:
        yield points[len(points) // 2]


def _fallbacks(search: Search, curve: Curve) -> Iterator[Point]:
    """The verdict's more cautious finalists: each has half the distortion of the one before."""
    kept = [t for t in search.trials if is_feasible(search, t) and t.distortion > 0]
    last = min(kept, key=search.cost, default=None)
    for _ in range(2):
        # A plan this far inside the budget needs no further fallback.
        if last is None or last.distortion < _FALLBACK**4 * search.distortion_limit() < np.inf:
            return
        aim = _FALLBACK_AIM * curve.estimate(last.plan)[1]
        gentler = [point for point in curve.points if 0 < point.distortion <= aim]
        last = min((t for t in kept if t.distortion <= _FALLBACK * last.distortion), key=search.cost, default=None)
        if gentler and (last is None or gentler[0].cost * (1 + 2 * search.negligible) < curve.estimate(last.plan)[0]):
            yield fastest(gentler)


def _widest_gap(search: Search, curve: Curve) -> Point | None:
    """The point that would add the most area to the measured front."""
    cost, distortion = np.array([(point.cost, point.distortion) for point in curve.points]).T
    measured = np.array([curve.estimate(t.plan) for t in search.trials if t.status != "failed"])
    corner = 2 * distortion[0]
    # The front is a staircase; `roof` is its height over each stretch of the curve.
    roof = np.array([measured[measured[:, 0] <= c * (1 + search.negligible / 3), 1].min(initial=corner) for c in cost])
    widths = np.diff(cost, append=cost[-1])
    gains = [float(widths[i:] @ (roof[i:] - distortion[i]).clip(0)) for i in range(len(cost))]
    best = int(np.argmax(gains))
    return curve.points[best] if gains[best] > _WORTH_A_TRIAL * corner * (cost[-1] - cost[0]) else None


def _at_the_limits(search: Search) -> Iterator[Plan]:
    """The least distorted plan that should keep the limits; then ones on either side, since latency is uncertain."""
    for headroom in (1.03, 1.03, 1.12, 1.03, 0.95, 1.25, 1.07, 1.0, 1.5) * 2:
        curve = Curve(search, headroom)
        if not search.trial_of(plan := curve.plan(curve.points[-1])):
            yield plan


def _measuring(search: Search, points: Callable[[Curve], Iterable[Point | None]]) -> Iterator[Plan]:
    """The first new plan among `points`, on a curve that every trial so far has corrected, until there is none."""
    proposed = set()
    while True:
        curve = Curve(search)
        plans = (curve.plan(point) for point in points(curve) if point)
        plan = next((plan for plan in plans if plan not in proposed and not search.trial_of(plan)), None)
        if plan is None:
            return
        proposed.add(plan)
        yield plan


def for_the_budget(search: Search) -> Iterator[Plan]:
    """The plans that the verdict may deliver."""
    if search.objective == "accuracy":
        return _at_the_limits(search)
    return _measuring(search, partial(_decisive, search))


def for_the_front(search: Search) -> Iterator[Plan]:
    """The plans that show what another budget would give."""
    if search.objective != "accuracy":
        yield from _measuring(search, lambda curve: [_widest_gap(search, curve)])


class Knapsack(Strategy):
    def propose(self, search: Search) -> Iterator[Plan]:
        yield from for_the_budget(search)
        yield from for_the_front(search)
