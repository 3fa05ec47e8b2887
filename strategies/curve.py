"""The least distortion at each cost, from the profile's estimates as corrected by the trials."""

from collections.abc import Mapping
from dataclasses import dataclass
from itertools import product

import numpy as np

from autoq import Choice, Plan, Search, Trial

_STATES = 1500  # the most partial plans that the dynamic programme keeps
_MIXES = 0.02, 0.1, 0.25, 0.5, 0.75, 0.95  # where two resources matter: the other's share in the cost that is minimised

# Standard deviations, as shares: how far the profile may be off, and a trial's figure from a sum over its layers.
_KIND_DOUBT = 0.08  # the time of all layers with one kind of choice
_OVERHEAD_DOUBT = 2.0  # the time outside the layers, which the profile does not measure
_TIME_NOISE = 0.03  # a trial's time, beyond its own timing's noise
_SPOILT = 0.4  # a timing with more noise never had its cores, so its time is mostly waiting, and is left out
_CONTRADICTED = 5  # times a trial's noise. If the corrected profile is off by more, some layer was timed wrongly.
_HARM_DOUBT = 0.7  # one choice's distortion, which rests on a few random projections
_HARM_NOISE = 0.15  # a trial's distortion, since layers' errors are not quite independent
_DRAW_DOUBT = 0.2  # one choice's time or distortion, after the trials have corrected what they can
# Errors add up only while they are small. Past this many times the budget's distortion, a trial says ever less.
_NEAR_THE_BUDGET = 4


@dataclass(frozen=True, eq=False)
class Point:
    cost: float
    distortion: float
    rows: np.ndarray  # each layer's, in the profile
    options: Mapping[str, bool]


@dataclass(frozen=True)
class _Flip:
    """What setting switches away from their defaults does. Harm that they add is their own, and harm that they remove
    was a share of the layers'."""

    costs: Mapping[str, float]  # added to each resource
    added_harm: float = 0.0
    harm_share: float = 1.0


def _ridge(parts: np.ndarray, wanted: np.ndarray, doubt: np.ndarray, noise: np.ndarray) -> np.ndarray:
    """Factors near 0, by `doubt`, with which each row of `parts` sums to `wanted`, by `noise`."""
    spread = parts * doubt**2
    return spread.T @ np.linalg.solve(spread @ parts.T + np.diag(noise**2), wanted)


def _multipliers(parts: np.ndarray, wanted: np.ndarray, doubt: np.ndarray, noise: np.ndarray) -> np.ndarray:
    """The same, for factors near 1."""
    return 1 + _ridge(parts, wanted - parts.sum(1), doubt, noise)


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
    def __init__(self, search: Search, headroom: float = 1.03, random: np.random.Generator | None = None) -> None:
        """A point's expected latency, times `headroom`, is within the limit.

        With `random`, this is one draw of what the curve might be, given the doubt in each estimate.
        """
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
        self._by_size = np.array_equal(table["cost"], table["size_mb"])
        trials = [trial for trial in search.trials if trial.status != "failed" and trial.origin != "float"]
        self._switches = self._measured_switches(trials)
        if known := [trial for trial in trials if self._flipped(trial.plan.options) <= self._switches.keys()]:
            self._correct_costs(known)
            self._correct_harm(known)
        if random:
            self._draw(random)
        self.points = self._within_limits()

    def _rows(self, plan: Plan) -> list[int]:
        return [self._index[item] for item in plan.items() if item in self._index]

    def _used(self, trials: list[Trial]) -> np.ndarray:
        used = np.zeros((len(trials), len(self._harm)))
        for row, trial in enumerate(trials):
            used[row, self._rows(trial.plan)] = 1
        return used

    def _measured(self, trial: Trial, name: str) -> float:
        return self._search.cost(trial) if name == "cost" else getattr(trial, name)

    def _is_time(self, name: str) -> bool:
        return name == "latency_ms" or (name == "cost" and not self._by_size)

    def _tells(self, trial: Trial, name: str) -> bool:
        return not (self._is_time(name) and trial.latency_noise > _SPOILT)

    def _flipped(self, options: Mapping[str, bool]) -> set[str]:
        return {name for name, default in self._search.options.items() if options.get(name, default) != default}

    def _measured_switches(self, trials: list[Trial]) -> dict[str, _Flip]:
        """From pairs of trials that differ in one switch and in nothing else."""
        found = {}
        for plain, other in product(trials if self._search.options else (), repeat=2):
            before, after = self._flipped(plain.plan.options), self._flipped(other.plan.options)
            if before < after and len(after - before) == 1 and plain.plan.choices == other.plan.choices:
                costs = dict.fromkeys(self._costs, 0.0)
                for name in costs:
                    if self._tells(plain, name) and self._tells(other, name):
                        costs[name] = self._measured(other, name) - self._measured(plain, name)
                share = other.distortion / plain.distortion if plain.distortion > 0 else 1.0
                [name] = after - before
                found[name] = _Flip(costs, max(0.0, other.distortion - plain.distortion), min(1.0, share) or 1.0)
        return found

    def _flip(self, options: Mapping[str, bool]) -> _Flip:
        flips = [self._switches[name] for name in sorted(self._flipped(options) & self._switches.keys())]
        costs = {name: sum(flip.costs[name] for flip in flips) for name in self._costs}
        return _Flip(costs, sum(flip.added_harm for flip in flips), float(np.prod([f.harm_share for f in flips])))

    def _kinds(self) -> np.ndarray:
        """A layer timed alone misses what fusion and the caches do, and that goes by the kind of choice."""
        names = [f"{c.mode} {c.per_token} {bool(c.reduce_range)} {c.weight_bits} {c.rotate}" for c in self._choices]
        return np.unique(names, return_inverse=True)[1]

    def _correct_costs(self, known: list[Trial]) -> None:
        kinds = self._kinds()
        for name, own in self._costs.items():
            if not (trials := [trial for trial in known if self._tells(trial, name)]):
                continue
            used = self._used(trials)
            parts = np.stack([used @ (own * (kinds == kind)) for kind in range(kinds.max() + 1)], 1)
            measured = np.array([self._measured(trial, name) for trial in trials])
            costs = measured - [self._flip(trial.plan.options).costs[name] for trial in trials]
            rest = float(np.median(costs - parts.sum(1)))
            if name == "size_mb":  # the layers' sizes are exact
                self._overheads[name] = max(rest, float(costs[-1] - parts[-1].sum()))
                continue
            rest = max(rest, 0.05 * float(measured.min()))  # a factor can do nothing with an overhead of 0
            parts = np.column_stack([parts, np.full(len(trials), rest)])
            is_time = self._is_time(name)
            noise = measured * np.hypot(_TIME_NOISE, [trial.latency_noise * is_time for trial in trials])
            doubt = np.append(np.full(parts.shape[1] - 1, _KIND_DOUBT), _OVERHEAD_DOUBT)
            factors = _multipliers(parts, costs, doubt, noise)
            own *= factors[kinds].clip(0.5, 2)
            self._overheads[name] = rest * float(factors[-1])
            errors = costs - used @ own - self._overheads[name]
            if is_time and (np.abs(errors) > _CONTRADICTED * noise).any():
                self._correct_layers(name, used, errors, noise)

    def _correct_layers(self, name: str, used: np.ndarray, errors: np.ndarray, noise: np.ndarray) -> None:
        """Shares the trials' `errors` out among the layers in which they differ, the slow layers first.

        It adds to a time and does not multiply it, since a layer that was timed wrongly may seem to take none.
        """
        times, kinds = self._costs[name], self._kinds()
        groups = [rows[kinds[rows] == kind] for rows in self._layers.values() for kind in np.unique(kinds[rows])]
        slowest = np.empty(len(times))
        for rows in self._layers.values():
            slowest[rows] = times[rows].max()
        doubts = np.array([slowest[group[0]] for group in groups] + [np.abs(errors).max()])  # the overhead's is last
        doubts = np.maximum(doubts, doubts.mean() / 4)
        taken = np.column_stack([*(used[:, group].sum(1) for group in groups), np.ones(len(used))])
        *shifts, overhead = _ridge(taken, errors, doubts, noise)
        for group, shift in zip(groups, shifts, strict=True):
            times[group] += shift
        self._overheads[name] += overhead

    def _correct_harm(self, trials: list[Trial]) -> None:
        """One factor for all, then one for each choice that the trials used."""
        flips, used = [self._flip(trial.plan.options) for trial in trials], self._used(trials)
        found = np.array([(t.distortion - f.added_harm) / f.harm_share for t, f in zip(trials, flips, strict=True)])
        known = (found > 0) & (used @ self._harm > 0)
        if not known.any():
            return
        found, used = found[known], used[known]
        near = max(_NEAR_THE_BUDGET * self._search.distortion_limit(), found.min())
        farness = np.maximum(1, found / near)
        self._harm *= np.exp(np.average(np.log(found / (used @ self._harm)), weights=1 / farness))
        parts = used * self._harm
        noise = _HARM_NOISE * np.sqrt(farness) * np.maximum(found, parts.sum(1))
        self._harm *= _multipliers(parts, found, np.full(len(self._harm), _HARM_DOUBT), noise).clip(0.3, 30)

    def _draw(self, random: np.random.Generator) -> None:
        self._harm *= random.lognormal(0, _DRAW_DOUBT, len(self._harm))
        if self._by_size:
            return
        kinds = self._kinds()
        for rows in self._layers.values():  # a layer's choices of one kind take the same time
            self._costs["cost"][rows] *= random.lognormal(0, _DRAW_DOUBT, kinds.max() + 1)[kinds[rows]]

    def _total(self, name: str, rows: np.ndarray, flip: _Flip) -> np.ndarray:
        return self._overheads[name] + flip.costs[name] + self._costs[name][rows].sum(-1)

    def _total_harm(self, rows: np.ndarray, flip: _Flip) -> np.ndarray:
        return flip.harm_share * self._harm[rows].sum(-1) + flip.added_harm

    def _need(self, rows: np.ndarray, flip: _Flip) -> np.ndarray:
        """The largest share of any limit."""
        needs = [
            self._total(name, rows, flip) * (self._headroom if name == "latency_ms" else 1) / limit
            for name, limit in self._search.limits.given.items()
        ]
        return np.max([np.zeros(len(rows)), *needs], 0)

    def _within_limits(self) -> list[Point]:
        """Cheapest first, and ever less distorted. If none is expected to keep the limits, the nearest alone."""
        cost, defaults = self._costs["cost"], self._search.options
        others = [own / max(own.sum(), 1e-30) * cost.sum() for name, own in self._costs.items() if name != "cost"]
        mixed = [
            (1 - share) * cost + share * own for own in others if not np.allclose(own, cost, 0.05) for share in _MIXES
        ]
        rows = np.vstack([solve(list(self._layers.values()), own, self._harm) for own in (cost, *mixed)])
        values = [
            (default, not default) if name in self._switches else (default,) for name, default in defaults.items()
        ]
        settings = [dict(zip(defaults, own, strict=True)) for own in product(*values)]
        flips = [self._flip(options) for options in settings]
        need = np.concatenate([self._need(rows, flip) for flip in flips])
        costs = np.concatenate([self._total("cost", rows, flip) for flip in flips])
        harms = np.concatenate([self._total_harm(rows, flip) for flip in flips])
        [allowed] = np.nonzero(need <= max(1, need.min()))
        return [
            Point(float(costs[place]), float(harms[place]), rows[place % len(rows)], settings[place // len(rows)])
            for place in allowed[_front(costs[allowed], harms[allowed])]
        ]

    def plan(self, point: Point) -> Plan:
        choices = {layer: self._choices[row] for layer, row in zip(self._layers, point.rows, strict=True)}
        return self._search.plan(choices, point.options)

    def estimate(self, plan: Plan) -> tuple[float, float]:
        """Its cost and distortion."""
        rows, flip = np.array(self._rows(plan), int), self._flip(plan.options)
        return float(self._total("cost", rows, flip)), float(self._total_harm(rows, flip))
