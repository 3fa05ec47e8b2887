"""The least distortion at each cost, from the profile's estimates as corrected by the trials."""

from dataclasses import dataclass

import numpy as np

from autoq import Choice, Plan, Search

_STEPS = 1500  # the dynamic programme's resolution in cost


@dataclass(frozen=True)
class Point:
    cost: float
    distortion: float
    step: int


def _multipliers(parts: np.ndarray, wanted: np.ndarray, doubt: np.ndarray, noise: np.ndarray) -> np.ndarray:
    """Factors near 1, by `doubt`, with which each row of `parts` sums to `wanted`, by `noise`: ridge regression."""
    spread = parts * doubt**2
    return 1 + spread.T @ np.linalg.solve(spread @ parts.T + np.diag(noise**2), wanted - parts.sum(1))


class Curve:
    def __init__(self, search: Search) -> None:
        self._search, table = search, search.profile
        self._choices: list[Choice] = list(table["choice"])
        self._layers = {
            str(layer): np.asarray(rows) for layer, rows in table.groupby("layer", sort=False).indices.items()
        }
        self._index = {key: row for row, key in enumerate(zip(table["layer"], self._choices, strict=True))}
        self._cost, self._harm = table["cost"].to_numpy(float).copy(), table["distortion"].to_numpy(float).copy()
        self._overhead = 0.0
        self._correct()
        self._solve()

    def _rows(self, plan: Plan) -> list[int]:
        return [self._index[item] for item in plan.items()]

    def _correct(self) -> None:
        search = self._search
        trials = [
            t
            for t in search.trials
            if t.status != "failed" and t.origin != "float" and t.plan.options == search.options
        ]
        if not trials:
            return
        used = np.zeros((len(trials), len(self._cost)))
        for row, trial in enumerate(trials):
            used[row, self._rows(trial.plan)] = 1
        # A layer timed alone misses what fusion and the caches do, and that goes by the kind of choice.
        _, kinds = np.unique(
            [f"{c.mode} {c.per_token} {bool(c.reduce_range)}" for c in self._choices], return_inverse=True
        )
        parts = np.stack([used @ (self._cost * (kinds == kind)) for kind in range(kinds.max() + 1)], 1)
        costs = np.array([search.cost(trial) for trial in trials])
        rest = max(float(np.median(costs - parts.sum(1))), 0.05 * float(costs.min()))
        parts = np.column_stack([parts, np.full(len(trials), rest)])
        factors = _multipliers(parts, costs, np.append(np.full(parts.shape[1] - 1, 0.08), 2.0), 0.04 * costs)
        self._cost *= factors[kinds].clip(0.5, 2)
        self._overhead = rest * float(factors[-1])
        # Distortion: one factor for all, then one for each choice that the trials used.
        found, estimated = np.array([trial.distortion for trial in trials]), used @ self._harm
        known = (found > 0) & (estimated > 0)
        if known.any():
            self._harm *= np.median(found[known] / estimated[known])
            parts = used[known] * self._harm
            noise = 0.15 * np.maximum(found[known], parts.sum(1))
            self._harm *= _multipliers(parts, found[known], np.full(len(self._harm), 0.7), noise).clip(0.3, 30)

    def _solve(self) -> None:
        """A multiple-choice knapsack, solved for every cost at once."""
        offered = {}
        for layer, rows in self._layers.items():
            rows = rows[np.lexsort((self._harm[rows], self._cost[rows]))]
            earlier = np.minimum.accumulate(np.append(np.inf, self._harm[rows][:-1]))
            offered[layer] = rows[self._harm[rows] < earlier]
        span = sum(self._cost[rows[-1]] - self._cost[rows[0]] for rows in offered.values())
        unit = span / _STEPS or 1.0
        least = np.zeros(_STEPS + len(offered) + 1)
        self._moves = []
        for layer, rows in offered.items():
            steps = np.round((self._cost[rows] - self._cost[rows[0]]) / unit).astype(int)
            totals = np.full((len(rows), len(least)), np.inf)
            for place, (row, step) in enumerate(zip(rows, steps, strict=True)):
                totals[place, step:] = least[: len(least) - step] + self._harm[row]
            least = totals.min(0)
            self._moves.append((layer, rows, steps, totals.argmin(0)))
        floor = self._overhead + sum(self._cost[rows[0]] for rows in offered.values())
        falls = np.flatnonzero(np.diff(least, prepend=np.inf) < 0)
        self.points = [Point(floor + step * unit, float(least[step]), int(step)) for step in falls]

    def plan(self, point: Point) -> Plan:
        choices, step = {}, point.step
        for layer, rows, steps, best in reversed(self._moves):
            choices[layer] = self._choices[rows[best[step]]]
            step -= steps[best[step]]
        return self._search.plan(choices)

    def estimate(self, plan: Plan) -> tuple[float, float]:
        """Its cost and distortion."""
        rows = [self._index[item] for item in plan.items() if item in self._index]
        return self._overhead + float(self._cost[rows].sum()), float(self._harm[rows].sum())
