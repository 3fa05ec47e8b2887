"""What each layer costs on the example that latency is measured on."""

import math
import time
from collections import defaultdict
from collections.abc import Mapping
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import nn

from autoq.measure.latency import take_turns
from autoq.measure.noise import quiet_time
from autoq.measure.workload import Workload
from autoq.models.batches import cloned, tensors_in
from autoq.quant.builder import Builder
from autoq.quant.calibration.channels import scales_channels
from autoq.quant.calibrator import watching
from autoq.quant.choice import SKIP, Choice
from autoq.runtimes.base import Runtime
from autoq.search.profile.fused_times import Entrants, time_fused
from autoq.search.space import Space, cost_class

Times = dict[str, dict[str, tuple[float, str]]]  # layer -> cost class -> milliseconds and the kernel

# Another kernel must be this much faster to displace the preferred one: alone, and where it would split a program.
_CLEAR_WIN = 0.97, 0.8


@dataclass(frozen=True)
class Share:
    time: float  # of the float model's whole time
    work: int  # multiplications, for linear layers and convolutions


def _timed_class(choice: Choice, smoothing_costs: bool = True) -> str:
    return cost_class(choice) + " smoothed" * (smoothing_costs and scales_channels(choice))


def time_of(times: Mapping[str, tuple[float, str]], choice: Choice) -> tuple[float, str] | None:
    """Smoothing never saves time, and is free where it was not timed apart."""
    return max((times[cls] for cls in (cost_class(choice), _timed_class(choice)) if cls in times), default=None)


@torch.no_grad()
def shares(builder: Builder, workload: Workload) -> dict[str, Share]:
    """Measured inside the running float model."""
    runs: list[dict[str, float]] = []
    work: dict[str, int] = {}

    def enter(name: str, args: tuple, kwargs: dict) -> None:
        runs[-1][name] -= time.perf_counter()

    def leave(name: str, module: nn.Module, args: tuple, output: Any) -> None:
        runs[-1][name] += time.perf_counter()
        if (layer := builder.layers[name]).is_convolution or isinstance(layer.source, nn.Linear):
            work[name] += next(tensors_in(output)).numel() * math.prod(layer.shape[1:])

    modules = {name: layer.module for name, layer in builder.layers.items()}
    totals = []
    with watching(modules, enter), ExitStack() as stack:
        for name, module in modules.items():
            stack.enter_context(module.register_forward_hook(partial(leave, name)))
        call = workload.caller.bind(builder.prepared, workload.example)
        for _ in range(3):
            runs.append(dict.fromkeys(modules, 0.0))
            work.update(dict.fromkeys(modules, 0))
            start = time.perf_counter()
            call()
            totals.append(time.perf_counter() - start)
    quietest = int(np.argmin(totals))
    return {name: Share(runs[quietest][name] / totals[quietest], work[name]) for name in modules}


@torch.no_grad()
def _time_alone(runtime: Runtime, entrants: Entrants, workload: Workload) -> dict[str, dict[tuple[str, str], float]]:
    """Once for all layers of one shape."""
    builder, batches = runtime.builder, workload.typical
    inputs: dict[Any, tuple[str, tuple, dict]] = {}
    calls: dict[str, list[Any]] = defaultdict(list)

    def keep(name: str, args: tuple, kwargs: dict) -> None:
        key = repr(builder.layers[name].source), *entrants[name], tuple(t.shape for t in tensors_in((args, kwargs)))
        calls[name].append(key)
        if key not in inputs:
            inputs[key] = name, cloned(args), cloned(kwargs)

    with watching({name: builder.layers[name].module for name in entrants}, keep):
        for batch in batches if entrants else ():
            workload.caller(builder.prepared, batch)
    timed = {}
    for key, (name, args, kwargs) in inputs.items():
        own = [runtime.layer_call(name, choice, kernel, args, kwargs) for (_, kernel), choice in entrants[name].items()]
        laps = take_turns([[call] for call in own], 0.25, (3, 7))
        timed[key] = [quiet_time(np.ravel(entrant.turns)) * 1e3 / len(batches) for entrant in laps]
    totals = {name: np.sum([timed[key] for key in keys], 0).tolist() for name, keys in calls.items()}
    return {name: dict(zip(entrants[name], own, strict=True)) for name, own in totals.items()}


def _entrants(runtime: Runtime, space: Space, fused: bool) -> Entrants:
    found = {}
    for name, layer in runtime.builder.layers.items():
        typical = {_timed_class(c, runtime.smoothing_costs): c for c in reversed((SKIP, *space.choices[name]))}
        if layer.handler:
            found[name] = {(cls, k): c for cls, c in typical.items() for k in runtime.kernels(layer, c, fused)}
    return found


def time_layers(runtime: Runtime, space: Space, workload: Workload) -> Times:
    """Times each cost class on each kernel, for the mean of the typical batches, and keeps the fastest."""
    fused = time_fused(runtime.builder, _entrants(runtime, space, True), workload) if runtime.fuses else {}
    rest = {name: own for name, own in _entrants(runtime, space, False).items() if name not in fused}
    times: Times = {name: {} for name in space.choices}
    for name, own in (fused | _time_alone(runtime, rest, workload)).items():
        for (cls, kernel), ms in own.items():
            if cls not in times[name] or ms < _CLEAR_WIN[name in fused] * times[name][cls][0]:
                times[name][cls] = ms, kernel
    return times
