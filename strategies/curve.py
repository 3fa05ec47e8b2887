"""The least distortion at each cost, from the profile's estimates as corrected by the trials."""

from dataclasses import dataclass

import numpy as np

from autoq import Choice, Plan, Search

_STATES = 1500  # the most partial plans that the dynamic programme keeps
_MIXES = 0.02, 0.1, 0.25, 0.5, 0.75, 0.95  # where two resources matter: the other's share in the cost that is minimised


@dataclass(frozen=True, eq=False)
class Point:
    cost: float
    distortion: float
    rows: np.ndarray  # each layer's, in the profile


def _multipliers(parts: np.ndarray, wanted: np.ndarray, doubt: np.ndarray, noise: np.ndarray) -> np.ndarray:
    """Factors near 1, by `doubt`, with which each row of `parts` sums to `wanted`, by `noise`: ridge regression."""
    spread = parts * doubt**2
    return 1 + spread.T @ np.linalg.solve(spread @ parts.T + np.diag(noise**2), wanted - parts.sum(1))


def _front(cost: np.ndarray, harm: np.ndarray) -> np.ndarray:
    """The places that no other dominates, cheapest first."""
    order = cost.argsort(kind="stable")
    order = order[harm[order] < np.minimum.accumulate(np.append(np.inf, harm[order][:-1]))]
    return order[np.diff(cost[order], append=np.inf) > 0]


def solve(layers: list[np.ndarray], cost: np.ndarray, harm: np.ndarray) -> np.ndarray:
    """A multiple-choice knapsack, solved for every cost at once. Returns each solution's row for each layer.

    Small layers go first, while the states that are kept lie close enough to tell their choices apart.
    """
    offered = [rows[_front(cost[rows], harm[rows])] for rows in layers]
    costs, harms, moves = np.zeros(1), np.zeros(1), []
    for layer in np.argsort([np.ptp(cost[rows]) for rows in offered], kind="stable"):
        rows, states = offered[layer], len(costs)
        costs, harms = np.add.outer(cost[rows], costs).ravel(), np.add.outer(harm[rows], harms).ravel()
        kept = _front(costs, harms)
        kept = kept[np.linspace(0, len(kept) - 1, min(len(kept), _STATES)).round().astype(int)]
        costs, harms = costs[kept], harms[kept]
        moves.append((layer, rows[kept // states], kept % states))
    at, picked = np.arange(len(costs)), np.empty((len(costs), len(layers)), int)
    for layer, rows, before in reversed(moves):
        picked[:, layer], at = rows[at], before[at]
    return picked


class Curve:
    def __init__(self, search: Search, headroom: float = 1.03) -> None:
        """A point's expected latency, times `headroom`, is within the limit."""
        self._headroom = headroom
        self._search, table = search, search.profile
        self._choices: list[Choice] = list(table["choice"])
        self._layers = {
            str(layer): np.asarray(rows) for layer, rows in table.groupby("layer", sort=False).indices.items()
        }
        self._index = {key: row for row, key in enumerate(zip(table["layer"], self._choices, strict=True))}
        self._harm = table["distortion"].to_numpy(float).copy()
        # Each resource has a figure for each row, and an overhead.
        self._costs = {name: table[name].to_numpy(float).copy() for name in ("cost", *search.limits.given)}
        self._overheads = dict.fromkeys(self._costs, 0.0)
        self._correct()
        self.points = self._within_limits()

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
        used = np.zeros((len(trials), len(self._harm)))
        for row, trial in enumerate(trials):
            used[row, self._rows(trial.plan)] = 1
        # A layer timed alone misses what fusion and the caches do, and that goes by the kind of choice.
        _, kinds = np.unique(
            [f"{c.mode} {c.per_token} {bool(c.reduce_range)} {c.weight_bits}" for c in self._choices],
            return_inverse=True,
        )
        for name, own in self._costs.items():
            parts = np.stack([used @ (own * (kinds == kind)) for kind in range(kinds.max() + 1)], 1)
            costs = np.array([search.cost(trial) if name == "cost" else getattr(trial, name) for trial in trials])
            rest = float(np.median(costs - parts.sum(1)))
            if name == "size_mb":  # the layers' sizes are exact
                self._overheads[name] = max(rest, float(costs[-1] - parts[-1].sum()))
                continue
            rest = max(rest, 0.05 * float(costs.min()))
            parts = np.column_stack([parts, np.full(len(trials), rest)])
            factors = _multipliers(parts, costs, np.append(np.full(parts.shape[1] - 1, 0.08), 2.0), 0.04 * costs)
            own *= factors[kinds].clip(0.5, 2)
            self._overheads[name] = rest * float(factors[-1])
        # Distortion: one factor for all, then one for each choice that the trials used.
        found, estimated = np.array([trial.distortion for trial in trials]), used @ self._harm
        known = (found > 0) & (estimated > 0)
        if known.any():
            self._harm *= np.median(found[known] / estimated[known])
            parts = used[known] * self._harm
            noise = 0.15 * np.maximum(found[known], parts.sum(1))
            self._harm *= _multipliers(parts, found[known], np.full(len(self._harm), 0.7), noise).clip(0.3, 30)

    def _total(self, name: str, rows: np.ndarray) -> np.ndarray:
        return self._overheads[name] + self._costs[name][rows].sum(-1)

    def _within_limits(self) -> list[Point]:
        """Cheapest first, and ever less distorted. If none is expected to keep the limits, the nearest alone."""
        limits, cost = self._search.limits.given, self._costs["cost"]
        others = [own / max(own.sum(), 1e-30) * cost.sum() for name, own in self._costs.items() if name != "cost"]
        mixed = [
            (1 - share) * cost + share * own for own in others if not np.allclose(own, cost, 0.05) for share in _MIXES
        ]
        rows = np.vstack([solve(list(self._layers.values()), own, self._harm) for own in (cost, *mixed)])
        needs = [
            self._total(name, rows) * (self._headroom if name == "latency_ms" else 1) / limit
            for name, limit in limits.items()
        ]
        share = np.max([np.zeros(len(rows)), *needs], 0)
        rows = rows[share <= max(1, share.min())]
        costs, harms = self._total("cost", rows), self._harm[rows].sum(1)
        return [Point(float(costs[place]), float(harms[place]), rows[place]) for place in _front(costs, harms)]

    def plan(self, point: Point) -> Plan:
        return self._search.plan(
            {layer: self._choices[row] for layer, row in zip(self._layers, point.rows, strict=True)}
        )

    def estimate(self, plan: Plan) -> tuple[float, float]:
        """Its cost and distortion."""
        rows = np.array([self._index[item] for item in plan.items() if item in self._index], int)
        return float(self._total("cost", rows)), float(self._harm[rows].sum())
