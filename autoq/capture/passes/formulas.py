"""Recognizes activations, norms and rotary embeddings, however they are written.

The first two are known by their values: the steps in question are run on a probe.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from autoq.capture.graph import Call, Graph, Step, mapped
from autoq.capture.operations import ARITHMETIC
from autoq.capture.passes.target import Target
from autoq.capture.sizes import symbols_in
from autoq.capture.views import View
from autoq.quant.kernels.base import ACTIVATIONS

_MOST_STEPS = 12
_PROBE = np.array([*np.linspace(-8, 8, 161), *np.logspace(-3, 9, 25), *-np.logspace(-3, 9, 25)], np.float32)
_NORMS: dict[str, Callable[..., Tensor]] = {"layer_norm": F.layer_norm, "rms_norm": F.rms_norm}


def _is_part(call: Call | None) -> bool:
    """Whether it treats each row by itself, in float, with no size among its arguments."""
    if call is None or any(view.dtype is not torch.float32 for view in (*call.reads, call.out)):
        return False
    by_row = call.operation != "reduce" or call.given["axes"] == [call.given["x"].rank - 1]
    return by_row and not symbols_in(
        [value for value in (*call.args, *call.kwargs.values()) if type(value) is not View]
    )


def _formulas(graph: Graph, last: Call, places: dict[Step, int]) -> Iterator[tuple[View, list[Call]]]:
    """Ever longer runs of steps that end in `last` and read one view, each with that view."""
    parts, needed = [last], set(last.reads)
    while len(parts) <= _MOST_STEPS:
        if len(needed) == 1:
            yield next(iter(needed)), sorted(parts, key=places.__getitem__)
        made = [graph.call_for(view, "pointwise", "reduce", *ARITHMETIC.values(), alone=False) for view in needed]
        latest = max(filter(None, filter(_is_part, made)), key=places.__getitem__, default=None)
        if latest is None:
            return
        parts.append(latest)
        needed = needed - {latest.out} | set(latest.reads)


def _run(root: View, parts: Sequence[Call], probe: Tensor) -> Tensor:
    values = {root: probe}
    for call in parts:
        args, kwargs = mapped((call.args, call.kwargs), lambda v: values[v].clone() if type(v) is View else v)
        assert call.function
        values[call.out] = call.function(*args, **kwargs)
    return values[parts[-1].out]


def _as_activation(root: View, parts: Sequence[Call]) -> dict[str, Any] | None:
    found = _run(root, parts, probe := torch.from_numpy(_PROBE)).numpy()
    name = next((name for name, own in ACTIVATIONS.items() if np.allclose(found, own(probe), 2e-6, 2e-6)), None)
    if name is None:
        return None
    return {
        "function": ACTIVATIONS[name],
        "args": (root,),
        "operation": "activation",
        "given": {"a": root, "name": name},
    }


def _as_norm(root: View, parts: Sequence[Call], width: int) -> dict[str, Any] | None:
    small = [value for call in parts for value in call.args if type(value) is float and 0 < value < 0.1]
    eps = small[0] if small else 0.0
    rows = torch.randn(4, width, generator=torch.Generator().manual_seed(0), dtype=torch.float32) + 0.5
    probe = (rows * torch.tensor([[1], [100], [1e-2], [(eps or 1e-12) ** 0.5]])).reshape(
        *[1] * (root.rank - 2), 4, width
    )
    found = _run(root, parts, probe)
    for kind, function in _NORMS.items():
        if found.shape == probe.shape and torch.allclose(found, function(probe, [width], eps=eps), 1e-5, 1e-5):
            given = {"kind": kind, "x": root, "weight": None, "bias": None, "eps": eps}
            return {
                "function": function,
                "args": (root, [width]),
                "kwargs": {"eps": eps},
                "operation": "norm",
                "given": given,
            }
    return None


def find_formulas(graph: Graph, target: Target) -> list[Step]:
    places, steps = {step: place for place, step in enumerate(graph.steps)}, list(graph.steps)
    for place, last in enumerate(graph.steps):
        if not (isinstance(last, Call) and last.operation in ("pointwise", *ARITHMETIC.values()) and _is_part(last)):
            continue
        for root, parts in _formulas(graph, last, places):
            if root.shape != last.out.shape:
                continue
            if not any(call.operation == "reduce" for call in parts):
                found = _as_activation(root, parts)
            else:
                found = _as_norm(root, parts, graph.guards.fixed(root.shape[-1])) if root.rank > 1 else None
            if found:
                steps[place] = replace(replace(last, kwargs={}, in_place=False), **found)
    return steps


def _rotate(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    first, second = x.chunk(2, -1)
    return x * cos + torch.cat([-second, first], -1) * sin


def _rotation(graph: Graph, straight: Call | None, turned: Call | None) -> dict[str, Any] | None:
    joined = turned and graph.call_for(turned.given["a"], "cat")
    if not (straight and turned and joined and len(joined.given["parts"]) == 2):
        return None
    x, (second, first) = straight.given["a"], joined.given["parts"]
    negated, operands = graph.call_for(second, "pointwise"), (x, straight.given["b"], turned.given["b"])
    if not (negated and negated.name == "neg" and all(type(view) is View for view in operands)):
        return None
    half = x.shape[-1] // 2
    halves = x.narrowed(-1, 0, half), x.narrowed(-1, half, half)
    fits = (first, negated.args[0]) == halves and 2 * half == x.shape[-1] and joined.given["axis"] == x.rank - 1
    return dict(zip("abc", operands, strict=True)) if fits else None


def find_rotations(graph: Graph, target: Target) -> list[Step]:
    steps = list(graph.steps)
    for place, call in enumerate(steps):
        if isinstance(call, Call) and call.operation == "add":
            a, b = (graph.call_for(call.given[name], "times") for name in "ab")
            if given := _rotation(graph, a, b) or _rotation(graph, b, a):
                changes: dict[str, Any] = {
                    "function": _rotate,
                    "args": tuple(given.values()),
                    "operation": "rotate",
                    "given": given,
                }
                steps[place] = replace(call, in_place=False, **changes)
    return steps
