"""What each layer costs where it will run: inside its module's program.

A layer timed alone has warm weights, converts its own input and output, and works on tokens that the program skips.
"""

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from autoq.capture.times import TIMES
from autoq.measure.latency import interleave
from autoq.measure.noise import quiet_time
from autoq.measure.workload import Workload
from autoq.quant.builder import Builder, plan_of
from autoq.quant.choice import SKIP, Choice, Plan

Entrants = Mapping[str, Mapping[tuple[str, str], Choice]]  # layer -> cost class and kernel -> a choice of that class
_SECONDS = 3.0


def _recording(calls: Sequence[Callable[[], Any]], runs: list[dict[str, float]]) -> Callable[[], None]:
    def run() -> None:
        runs.append({})
        token = TIMES.set(runs[-1])
        try:
            for call in calls:
                call()
        finally:
            TIMES.reset(token)

    return run


def time_fused(builder: Builder, entrants: Entrants, workload: Workload) -> dict[str, dict[tuple[str, str], float]]:
    """Milliseconds for the layers that a program runs. Each entrant is timed in a model made of its like."""
    waiting = {name: dict(own) for name, own in entrants.items()}
    models: list[tuple[dict[str, tuple[str, str]], list[dict[str, float]]]] = []
    calls, batches = [], workload.typical
    while fullest := max(waiting.values(), key=len, default=None):
        wanted = next(iter(fullest))
        # A layer that lacks this entrant times one that no other layer has, or else only keeps the others company.
        spare = {name: [key for key in own if key not in fullest] for name, own in waiting.items()}
        keys = {name: wanted if wanted in own else next(iter(spare[name]), None) for name, own in waiting.items()}
        picked = {name: key for name, key in keys.items() if key}
        choices = dict.fromkeys(builder.layers, SKIP) | {name: waiting[name].pop(key) for name, key in picked.items()}
        model = builder.build(Plan(choices, kernels={name: key[1] for name, key in picked.items()}), trial=True)
        models.append(({name: key for name, key in picked.items() if plan_of(model)[name] == choices[name]}, []))
        calls.append(_recording([workload.caller.bind(model, batch) for batch in batches], models[-1][1]))
    interleave(calls, _SECONDS, (3, 25))
    found: dict[str, dict[tuple[str, str], float]] = defaultdict(dict)
    for picked, (_, *runs) in models:  # the first call makes the program
        for name in picked.keys() & runs[0].keys():
            found[name][picked[name]] = quiet_time(np.array([run.get(name, 0.0) for run in runs])) * 1e3 / len(batches)
    return {name: own for name, own in found.items() if own.keys() == entrants[name].keys()}
