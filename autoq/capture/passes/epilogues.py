"""Moves what follows a step into it, so that the values are finished while they are in the cache."""

from dataclasses import replace
from typing import Any

import torch

from autoq.capture.graph import Call, Graph, Step
from autoq.capture.passes.lowering import is_foldable
from autoq.capture.passes.target import Target
from autoq.capture.steps import Linear, Map, Normalize
from autoq.capture.views import View


def _beside(graph: Graph, other: Any, call: Call, matrix: View) -> View | None:
    """The call's other operand, as a matrix like this one."""
    if type(other) is not View or other.dtype is not torch.float32:
        return None
    found = other.broadcast(call.out.shape, graph.guards).permuted(call.out.order).reshaped(matrix.shape)
    return found if found and (found.strides[1] == 1 or found.shape[1] == 1) else None


def _changes(graph: Graph, step: Linear | Normalize | Map, call: Call) -> dict[str, Any] | None:
    """What makes the step do the call's work too."""
    own = next(view for view in call.reads if view.buffer is step.out.buffer)
    lying = own.permuted(call.out.order) if own.shape == call.out.shape else None
    flat = lying and lying.reshaped((own.buffer.size,))
    if step.activation or call.out.dtype is not torch.float32 or not (flat and flat.strides == (1,) and own.is_whole()):
        return None
    if call.operation == "activation":
        return {"activation": call.given["name"]}
    if isinstance(step, Linear) and call.operation == "batch_norm" and not (step.norm or step.other):
        width = step.geometry.outputs
        return {"norm": call.given["norm"]} if own.shape[1] == width and is_foldable(graph, call, width) else None
    if isinstance(step, Map) or call.operation not in ("add", "times"):
        return None
    others = [value for value in call.given.values() if type(value) is not View or value.buffer is not own.buffer]
    if len(others) != 1 or not (other := _beside(graph, others[0], call, step.out)):
        return None
    gates = call.operation == "times"
    if isinstance(step, Linear):
        return None if step.other or (gates and step.in_torch) else {"other": other, "gates": gates}
    norm = dict(step.norm or {})
    free = step.kind != "batch_norm" and not norm["bias"] and not (gates and norm["weight"])
    return (
        {"norm": norm | {"weight" if gates else "bias": other.without(0)}} if free and other.strides[0] == 0 else None
    )


def fold_epilogues(graph: Graph, target: Target) -> list[Step]:
    """A step moves down to the last call that it takes in. Of two that could take a call, the later does."""
    steps: dict[Step, Step | None] = {step: step for step in graph.steps}
    for first in reversed(graph.steps):
        step, place = first, first
        while isinstance(step, Linear | Normalize | Map):
            call, *others = graph.readers[step.out.buffer]
            if others or not (isinstance(call, Call) and call.operation and steps[call] is call):
                break
            if not (changes := _changes(graph, step, call)):
                break
            step = replace(step, out=replace(step.out, buffer=call.out.buffer), **changes)
            steps[place], steps[call], place = None, step, call
    return [step for step in steps.values() if step]
