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

from autoq.measure.latency import interleave
from autoq.quant.batches import cloned, tensors_in
from autoq.quant.builder import Builder
from autoq.quant.calibration.calibration import watching
from autoq.quant.choice import SKIP, Choice
from autoq.runtimes.base import Runtime
from autoq.search.space import Space, cost_class

Times = dict[str, dict[str, tuple[float, str]]]  # layer -> cost class -> milliseconds and the kernel

_CLEAR_WIN = 0.97  # another kernel must be this much faster to displace the preferred one


@dataclass(frozen=True)
class Share:
    time: float  # of the float model's whole time
    work: int  # multiplications, for linear layers and convolutions


def _timed_class(choice: Choice, smoothing_costs: bool = True) -> str:
    return cost_class(choice) + " smoothed" * (smoothing_costs and choice.smooth is not None)


def time_of(times: Mapping[str, tuple[float, str]], choice: Choice) -> tuple[float, str] | None:
    """Smoothing never saves time, and is free where it was not timed apart."""
    return max((times[cls] for cls in (cost_class(choice), _timed_class(choice)) if cls in times), default=None)


@torch.no_grad()
def shares(builder: Builder, example: Any) -> dict[str, Share]:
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
        call = builder.caller.bind(builder.prepared, example)
        for _ in range(3):
            runs.append(dict.fromkeys(modules, 0.0))
            work.update(dict.fromkeys(modules, 0))
            start = time.perf_counter()
            call()
            totals.append(time.perf_counter() - start)
    quietest = int(np.argmin(totals))
    return {name: Share(runs[quietest][name] / totals[quietest], work[name]) for name in modules}


@torch.no_grad()
def time_layers(runtime: Runtime, space: Space, example: Any) -> Times:
    """Times each cost class on each kernel, once for all layers of one shape."""
    builder, class_of = runtime.builder, partial(_timed_class, smoothing_costs=runtime.smoothing_costs)
    inputs: dict[Any, tuple[str, tuple, dict]] = {}
    calls: dict[str, list[Any]] = defaultdict(list)

    def keep(name: str, args: tuple, kwargs: dict) -> None:
        classes = frozenset(map(class_of, space.choices[name]))
        key = repr(builder.layers[name].source), classes, tuple(t.shape for t in tensors_in((args, kwargs)))
        calls[name].append(key)
        if key not in inputs:
            inputs[key] = name, cloned(args), cloned(kwargs)

    with watching({name: layer.module for name, layer in builder.layers.items() if layer.handler}, keep):
        builder.caller(builder.prepared, example)
    timed: dict[Any, dict[tuple[str, str], float]] = {}
    for key, (name, args, kwargs) in inputs.items():
        typical = {class_of(choice): choice for choice in reversed((SKIP, *space.choices[name]))}
        entrants = {
            (cls, kernel): call
            for cls, choice in typical.items()
            for kernel, call in runtime.layer_calls(name, choice, args, kwargs).items()
        }
        seconds = interleave(list(entrants.values()), 0.25, (3, 7))
        timed[key] = dict(zip(entrants, np.median(seconds, 1) * 1e3, strict=True))
    times: Times = {name: {} for name in space.choices}
    for name, keys in calls.items():
        for cls, kernel in timed[keys[0]]:
            total = float(sum(timed[key][cls, kernel] for key in keys))
            if cls not in times[name] or total < _CLEAR_WIN * times[name][cls][0]:
                times[name][cls] = total, kernel
    return times
