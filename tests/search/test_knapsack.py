from itertools import product
from types import SimpleNamespace

import numpy as np
import pytest

from autoq_strategies.curve import Point, solve
from autoq_strategies.knapsack import _after_near_misses


@pytest.mark.parametrize("seed", range(5))
def test_a_small_problem_gives_exactly_its_front(seed):
    cost, harm = np.random.default_rng(seed).integers(0, 20, (2, 15)).astype(float)
    layers = list(np.arange(15).reshape(5, 3))
    every = {(cost[list(rows)].sum(), harm[list(rows)].sum()) for rows in product(*layers)}
    front = [one for one in every if not any(other != one and np.less_equal(other, one).all() for other in every)]
    assert [(cost[rows].sum(), harm[rows].sum()) for rows in solve(layers, cost, harm)] == sorted(front)


def test_small_layers_count_beside_large_ones():
    random = np.random.default_rng(0)
    sizes = np.append(300, np.tile([0.1, 0.3, 1], 100))
    cost = np.outer(sizes, [0.5, 1, 4]).ravel()
    harm = np.outer(sizes * random.lognormal(size=len(sizes)), [16, 1, 0]).ravel()
    layers = np.arange(len(cost)).reshape(-1, 3)
    found = solve(list(layers), cost, harm)
    for price in (15, 30, 60):  # what is best at a price for each cost is on the true front
        least = (harm + price * cost)[layers].min(1).sum()
        assert (harm + price * cost)[found].sum(1).min() == pytest.approx(least, rel=0.002)


@pytest.mark.parametrize(
    ("measured", "aims"),
    [([1.2], []), ([30, 20, 1.2], []), ([1.5, 1.2], [0.5]), ([1.5, 1.2, 1.1], [0.25]), ([1.5, 1.2, 0.9], [])],
)
def test_near_misses_lower_the_aim_until_a_plan_keeps_the_budget(measured, aims):
    trials = [SimpleNamespace(status="complete", origin="auto", distortion=distortion) for distortion in measured]
    search = SimpleNamespace(trials=trials, distortion_limit=lambda: 1, within_budget=lambda t: t.distortion <= 1)
    points = [Point(cost, 1 / cost, np.array([]), {}) for cost in range(1, 9)]
    assert [point.distortion for point in _after_near_misses(search, points)] == aims
