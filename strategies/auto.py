"""Knapsack plans first, then the runtime's switches, then Optuna near the budget."""

import math
from collections.abc import Iterator
from itertools import islice

from optuna.samplers import TPESampler

from autoq import Choice, Plan, Search, Strategy, Trial
from autoq_strategies.curve import Curve
from autoq_strategies.knapsack import Knapsack, is_feasible
from autoq_strategies.sampling import sample

_OPEN_LAYERS = 8
_ALTERNATIVES = 3


def _best(search: Search) -> Trial | None:
    """The cheapest quantized plan that keeps everything or, failing that or for accuracy, the least distorted."""
    quantized = [t for t in search.trials if t.status != "failed" and t.origin != "float"]
    kept = [trial for trial in quantized if is_feasible(search, trial)]
    if kept and search.objective != "accuracy":
        return min(kept, key=search.cost)
    return min(quantized, key=lambda t: (not search.within_limits(t), t.distortion), default=None)


def _neighbourhood(search: Search, trial: Trial) -> dict[str, list[Choice]]:
    """The plan's own choices, with alternatives for the few layers where a change would matter most."""
    plan, gains, alternatives = trial.plan, {}, {}
    for layer, rows in search.profile.groupby("layer", sort=False):
        own = rows[rows["choice"] == plan[layer]].iloc[0]
        # One percent of the cost is traded for ten of the distortion.
        gain = (own["cost"] - rows["cost"]) / search.cost(trial) * 10
        gain += (own["distortion"] - rows["distortion"]) / max(trial.distortion, 1e-30)
        others = gain[rows["measured"] & (rows["choice"] != plan[layer])].nlargest(_ALTERNATIVES)
        if len(others):
            stake = abs(own["cost"] - rows["cost"][others.index]).max() / search.cost(trial) * 10
            gains[layer], alternatives[layer] = others.iloc[0] + stake, list(rows["choice"][others.index])
    opened = sorted(gains, key=gains.__getitem__, reverse=True)[:_OPEN_LAYERS]
    return {layer: [choice, *(alternatives[layer] if layer in opened else ())] for layer, choice in plan.items()}


class Auto(Strategy):
    def propose(self, search: Search) -> Iterator[Plan]:
        knapsack = Knapsack().propose(search)
        yield from islice(knapsack, 3)
        for name in search.options:
            if best := _best(search):
                yield search.plan(best.plan, {**best.plan.options, name: not best.plan.options[name]})
        yield from islice(knapsack, math.ceil(0.6 * search.max_trials))
        if best := _best(search):
            sampler = TPESampler(seed=search.seed, n_startup_trials=0)
            # Where the budget does not bind, there is little to trade, and so little to refine.
            curve = Curve(search)
            binds = curve.estimate(best.plan)[0] > 1.03 * curve.points[0].cost or not is_feasible(search, best)
            binds &= search.objective != "accuracy"
            refined = sample(search, sampler, _neighbourhood(search, best), {}, best.plan)
            yield from islice(refined, None if binds else 3)
