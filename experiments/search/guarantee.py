"""Simulates the verdict, with autoq's own bounds, on holdouts drawn from populations whose drop is known."""

import argparse
from collections.abc import Callable
from functools import cache
from typing import NamedTuple

import numpy as np
from scipy.optimize import brentq

from autoq import Budget, Metric
from autoq.measure.bounds import Paired, drop_of
from autoq.measure.goals import MOST_FINALISTS
from autoq.measure.metrics.registry import scoring_for

POPULATION, ROWS = 200_000, (24, 100, 500, 2000)
JUST_PAST, HARMLESS = 1.01, 0.02  # true drops, as shares of the budget
_random = np.random.default_rng(0)
_UNIFORM, (_NORMAL, _NOISE, _OTHER) = _random.random(POPULATION), _random.standard_normal((3, POPULATION))
_ONES, _SIGNS = np.ones(POPULATION), _random.choice([-1, 1], POPULATION)
_CLASSES = _random.choice(3, POPULATION, p=[0.5, 0.35, 0.15])
ERRORS = {"log-normal": _random.lognormal(0, 2, POPULATION), "1% of rows": 1.0 * (_random.random(POPULATION) < 0.01)}


class Kind(NamedTuple):
    metric: str | Metric
    budget: Budget
    rows: Callable[[np.ndarray], np.ndarray]  # the metric's, given each row's error


def _ratio(totals: np.ndarray, count: int = 1) -> np.ndarray:
    return np.column_stack([totals * count, _ONES * count])


def _f1(errors: np.ndarray) -> np.ndarray:
    found, wanted = np.eye(3)[(_CLASSES + (errors > _UNIFORM)) % 3], np.eye(3)[_CLASSES]
    return np.hstack([2 * found * wanted, found + wanted])


def _moments(errors: np.ndarray) -> np.ndarray:
    x, y = _NORMAL + 0.5 * _NOISE + _SIGNS * errors**0.5, _NORMAL
    return np.column_stack([_ONES, x, y, x * x, y * y, x * y])


_ABSOLUTE, _RELATIVE = Budget(absolute=0.008), Budget(relative=0.03)
_LOSS = {"higher_is_better": False}
KINDS = {
    "accuracy": Kind("accuracy", _ABSOLUTE, lambda e: _ratio(e <= _UNIFORM)),
    "token accuracy": Kind("accuracy", _ABSOLUTE, lambda e: _ratio(1 - e.clip(max=1), 32)),
    "F1": Kind("f1", Budget(absolute=0.009), _f1),
    "cosine": Kind("cosine", _ABSOLUTE, lambda e: _ratio(1 - e.clip(max=2))),
    "own, with bounds": Kind(Metric(np.subtract, bounds=(0, 1)), _ABSOLUTE, lambda e: _ratio((0.9 - e).clip(0))),
    "MSE": Kind("mse", _RELATIVE, lambda e: _ratio(_NOISE**2 + e)),
    "perplexity": Kind("perplexity", _RELATIVE, lambda e: _ratio(4 + 0.4 * _OTHER + e, 127)),
    "correlation": Kind("correlation", _ABSOLUTE, _moments),
    "own, no bounds": Kind(Metric(np.subtract, **_LOSS), _RELATIVE, lambda e: _ratio(abs(_NOISE) + e)),
    "compute": Kind(
        Metric(compute=lambda found, wanted: np.mean((found - wanted) ** 2) ** 0.5, **_LOSS),
        _RELATIVE,
        lambda e: np.column_stack([_NORMAL + np.sign(_NOISE) * (_NOISE**2 + e) ** 0.5, _NORMAL]),
    ),
}


@cache
def population(name: str, errors: str, share: float) -> tuple[np.ndarray, np.ndarray]:
    """The float model's rows, and those of a model whose drop is that share of the budget."""
    metric, budget, rows = KINDS[name]
    scoring, before = scoring_for(metric), rows(0 * _ONES)
    unchanged = scoring.total(before)

    def excess(scale: float) -> float:
        return float(drop_of(scoring, budget, unchanged, scoring.total(rows(scale * ERRORS[errors])))) / budget.limit

    return before, rows(brentq(lambda scale: excess(scale) - share, 0, 100, rtol=1e-4) * ERRORS[errors])


def certified(name: str, errors: str, share: float, rows: int, runs: int, finalists: int, tried: int) -> float:
    """How often any of `tried` such models is certified, when that many `finalists` share the confidence."""
    (metric, budget, _), both, random = KINDS[name], population(name, errors, share), np.random.default_rng(rows)

    def passes() -> bool:
        drawn = random.integers(POPULATION, size=rows)
        paired = Paired.of(scoring_for(metric), budget, *(own[drawn] for own in both))
        return paired.certifies((1 - budget.confidence) / finalists)

    return float(np.mean([any(passes() for _ in range(tried)) for _ in range(runs)]))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=400)
    parser.add_argument("--finalists", type=int, default=1, help="each of them is just past the budget")
    args = parser.parse_args()
    print(f"| Metric | {' | '.join(f'{rows} rows' for rows in ROWS)} | Harmless |\n" + "|---" * (len(ROWS) + 2) + "|")
    for name in KINDS:
        cells = [(JUST_PAST, rows, args.runs, args.finalists, args.finalists) for rows in ROWS]
        cells.append((HARMLESS, ROWS[-1], args.runs // 4, MOST_FINALISTS, 1))
        shares = (", ".join(f"{certified(name, errors, *cell):.1%}" for errors in ERRORS) for cell in cells)
        print(f"| {name} | {' | '.join(shares)} |", flush=True)
    print(f"Each cell: {', '.join(ERRORS)}.")
