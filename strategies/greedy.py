"""Starts fully quantized and puts back the most harmful layers, as Neural Compressor and NNCF do."""

import math
from collections.abc import Iterator

from autoq import Choice, Plan, Search, Strategy


class Greedy(Strategy):
    exhaustive = True  # its early steps are often stopped trials, which move no front

    def propose(self, search: Search) -> Iterator[Plan]:
        recipes = [search.plan(Choice("static", observer)) for observer in ("minmax", "histogram")]
        measured = [trial for plan in recipes if (trial := search.trial_of(plan)) and trial.status != "failed"]
        start = min(measured, key=lambda trial: trial.distortion).plan if measured else recipes[0]
        harm = {row.layer: row.distortion for row in search.profile.itertuples() if row.choice == start[row.layer]}
        order = sorted((layer for layer in start if start[layer].mode != "skip"), key=lambda layer: -harm[layer])
        step = math.ceil(len(order) / max(1, search.max_trials)) or 1
        for count in range(0, len(order), step):
            plan = search.plan({layer: start[layer] for layer in order[count:]})
            yield plan
            trial = search.trial_of(plan)
            # Each step costs more, so past a limit there is nothing to find.
            if trial and (
                not search.within_limits(trial) or (search.within_budget(trial) and search.objective != "accuracy")
            ):
                return
