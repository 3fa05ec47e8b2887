"""What each layer costs where it will run: inside its module's program.

A layer timed alone has warm weights, converts its own input and output, and works on tokens that the program skips.
"""

import time
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from autoq.capture.times import TIMES
from autoq.measure.latency import take_turns
from autoq.measure.noise import quiet_runs
from autoq.measure.workload import Workload
from autoq.quant.builder import Builder, plan_of
from autoq.quant.choice import SKIP, Choice, Plan

Entrants = Mapping[str, Mapping[tuple[str, str], Choice]]  # layer -> cost class and kernel -> a choice of that class
_SECONDS = 3.0


class Run(NamedTuple):
    seconds: float
    by_layer: dict[str, float]


def _recording(calls: Sequence[Callable[[], Any]], runs: list[Run]) -> Callable[[], None]:
    def run() -> None:
        by_layer: dict[str, float] = {}
        token, start = TIMES.set(by_layer), time.perf_counter()
        try:
            for call in calls:
                call()
        finally:
            TIMES.reset(token)
        runs.append(Run(time.perf_counter() - start, by_layer))

    return run


def layer_seconds(runs: Sequence[Run]) -> dict[str, float]:
    """From the runs that were quickest as a whole.

    A layer's own quickest times will not do. One thread holds the clock, and while that one has no core the others go
    on, so that the layers which they finish seem to take no time.
    """
    quiet = [runs[place].by_layer for place in quiet_runs(np.array([run.seconds for run in runs]))]
    return {name: float(np.median([run.get(name, 0.0) for run in quiet])) for name in runs[0].by_layer}


def time_fused(builder: Builder, entrants: Entrants, workload: Workload) -> dict[str, dict[tuple[str, str], float]]:
    """Milliseconds for the layers that a program runs. Each entrant is timed in a model made of its like."""
    waiting = {name: dict(own) for name, own in entrants.items()}
    models: list[tuple[dict[str, tuple[str, str]], list[Run]]] = []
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
    take_turns([[call] for call in calls], _SECONDS, (3, 25))
    found: dict[str, dict[tuple[str, str], float]] = defaultdict(dict)
    for picked, (_, *runs) in models:  # the first call makes the program
        seconds = layer_seconds(runs)
        for name in picked.keys() & seconds.keys():
            found[name][picked[name]] = seconds[name] * 1e3 / len(batches)
    return {name: own for name, own in found.items() if own.keys() == entrants[name].keys()}
