from itertools import product

import numpy as np
import pytest

from autoq_strategies.curve import solve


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
