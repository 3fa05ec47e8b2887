"""Measures along the curve of least distortion at each cost, and corrects the curve from what it finds."""

from collections.abc import Iterator

import numpy as np

from autoq import Plan, Search, Strategy, Trial
from autoq_strategies.curve import Curve, Point

_SAME_COST = 0.01
_WORTH_A_TRIAL = 0.004  # of the area between the front and its corner


def is_feasible(search: Search, trial: Trial) -> bool:
    return search.within_budget(trial) and search.within_limits(trial)


def _fastest(points: list[Point]) -> Point:
    """Many plans cost about the same; of those, this is the least distorted."""
    return [point for point in points if point.cost <= points[0].cost * (1 + _SAME_COST)][-1]


def _at_the_budget(search: Search, curve: Curve) -> Point | None:
    """The next point to try between the cheapest plan that keeps the budget and those that break it."""
    own = [t for t in search.trials if t.status != "failed"]
    kept = min((curve.estimate(t.plan)[0] for t in own if is_feasible(search, t)), default=np.inf)
    broken = [curve.estimate(t.plan) for t in own if not search.within_budget(t)]
    ceiling = 0.999 * min((distortion for cost, distortion in broken if cost < kept), default=np.inf)
    between = [p for p in curve.points if p.cost < kept * (1 - _SAME_COST) and 0 < p.distortion < ceiling]
    if not between:
        return None
    expected = [point for point in between if point.distortion <= search.distortion_limit()]
    return _fastest(expected) if expected else between[len(between) // 2]


def _widest_gap(search: Search, curve: Curve) -> Point | None:
    """The point that would add the most area to the measured front."""
    cost, distortion = np.array([(point.cost, point.distortion) for point in curve.points]).T
    measured = np.array([curve.estimate(t.plan) for t in search.trials if t.status != "failed"])
    corner = 2 * distortion[0]
    # The front is a staircase; `roof` is its height over each stretch of the curve.
    roof = np.array([measured[measured[:, 0] <= c * (1 + _SAME_COST / 2), 1].min(initial=corner) for c in cost])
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


class Knapsack(Strategy):
    def propose(self, search: Search) -> Iterator[Plan]:
        return _at_the_limits(search) if search.objective == "accuracy" else self._at_the_least_cost(search)

    def _at_the_least_cost(self, search: Search) -> Iterator[Plan]:
        curve = Curve(search)
        proposed = {curve.plan(_fastest(curve.points))}
        yield from proposed
        while True:
            curve = Curve(search)
            # A plan with half the best one's distortion is the verdict's fallback, so it is always measured.
            kept = [t for t in search.trials if is_feasible(search, t) and t.distortion > 0]
            half = curve.estimate(min(kept, key=search.cost).plan)[1] * 0.4 if kept else 0
            gentler = [point for point in curve.points if 0 < point.distortion <= half]
            covered = any(0 < curve.estimate(t.plan)[1] <= half * 1.2 for t in kept)
            cautious = _fastest(gentler) if gentler and not covered else None
            points = _at_the_budget(search, curve), cautious, _widest_gap(search, curve)
            plans = (curve.plan(point) for point in points if point)
            plan = next((plan for plan in plans if plan not in proposed and not search.trial_of(plan)), None)
            if plan is None:
                return
            proposed.add(plan)
            yield plan
