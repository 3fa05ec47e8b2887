"""Simulates the verdict, with autoq's own bound, on plans whose true drop is known."""

import numpy as np

from autoq import Budget
from autoq.measure.bounds import Paired
from autoq.measure.metrics import METRICS
from autoq.search.ranking import MOST_FINALISTS

BUDGET = Budget(absolute=0.01)
TRIALS, VALIDATION_ROWS = 20, 256


def is_certified(random: np.random.Generator, rows: int, harm: float, gain: float, finalists: int) -> bool:
    """`harm` and `gain` are the chances that a row goes from right to wrong, and from wrong to right."""
    harmed, helped, _ = random.multinomial(rows, [harm, gain, 1 - harm - gain])
    before, after = np.ones((rows, 2)), np.ones((rows, 2))
    after[:harmed, 0] = before[harmed : harmed + helped, 0] = 0
    paired = Paired(METRICS["accuracy"], BUDGET, before, after)
    return BUDGET.allows(paired.drop) and BUDGET.allows(paired.upper((1 - BUDGET.confidence) / finalists))


def wrongly_certified(runs: int, rows: int, gain: float, finalists: int) -> float:
    """Every finalist is just past the budget, so certifying any of them is wrong."""
    random = np.random.default_rng(0)
    return float(
        np.mean(
            [
                any(is_certified(random, rows, 0.0101 + gain, gain, finalists) for _ in range(finalists))
                for _ in range(runs)
            ]
        )
    )


def wrongly_chosen_on_validation(runs: int, gain: float) -> float:
    counts = np.random.default_rng(0).multinomial(
        VALIDATION_ROWS, [0.0101 + gain, gain, 0.9899 - 2 * gain], (runs, TRIALS)
    )
    return float(((counts[..., 0] - counts[..., 1]).min(1) / VALIDATION_ROWS <= BUDGET.limit).mean())


def harmless_certified(runs: int) -> float:
    random = np.random.default_rng(0)
    return float(np.mean([is_certified(random, 1800, 0.003, 0.003, MOST_FINALISTS) for _ in range(runs)]))


if __name__ == "__main__":
    for rows, gain in (500, 0.0), (1800, 0.003), (1800, 0.02):
        wrong = [f"{wrongly_certified(2000, rows, gain, count):.1%} with {count}" for count in (1, MOST_FINALISTS)]
        print(
            f"{rows} rows, {0.0101 + 2 * gain:.1%} changed: certified wrongly {' and '.join(wrong)} finalists; "
            f"validation alone passes a wrong plan {wrongly_chosen_on_validation(2000, gain):.1%}"
        )
    print(f"A harmless plan is certified {harmless_certified(2000):.1%} of the time")
