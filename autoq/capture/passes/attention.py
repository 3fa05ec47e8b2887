"""Finds attention: torch's own function, or a product, masks, a softmax and another product."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from autoq.capture.graph import Call, Graph, Step
from autoq.capture.passes.emitter import Emitter
from autoq.capture.passes.target import Target
from autoq.capture.sizes import hint
from autoq.capture.steps import Attention, Mask
from autoq.capture.views import View


class _Found(NamedTuple):
    q: View
    k: View
    v: View
    masks: Sequence[Mask]
    scale: float | None
    causal: bool = False
    blind: float = math.nan


def _is_number(value: Any) -> bool:
    return isinstance(value, int | float)


def _unscaled(graph: Graph, view: View, scale: float) -> tuple[View, float]:
    while (call := graph.call_for(view, "times", "divide")) and _is_number(by := call.given["b"]) and by:
        view, scale = call.given["a"], scale * by if call.operation == "times" else scale / by
    return view, scale


def _from_function(call: Call) -> _Found:
    q, k, v, mask, causal, scale = call.given.values()
    masks = [Mask(mask, "keeps", -math.inf) if mask.dtype is torch.bool else Mask(mask, "adds", 0)] if mask else []
    return _Found(q, k, v, masks, scale, causal, 0)


def _written_out(graph: Graph, last: Call) -> _Found | None:
    if not (softmax := graph.call_for(last.given["a"], "softmax")):
        return None
    scores, masks = softmax.given["x"], list[Mask]()
    while call := graph.call_for(scores, "add", "fill"):
        given = call.given
        if call.operation == "fill" and _is_number(given["fill"]) and given["mask"].dtype is torch.bool:
            scores, mask = given["a"], Mask(given["mask"], given["masking"], given["fill"])
        elif call.operation == "add" and type(given["b"]) is View and given["b"].dtype is torch.float32:
            scores, mask = given["a"], Mask(given["b"], "adds", 0)
        else:
            return None
        masks.insert(0, mask)
    scores, scale = _unscaled(graph, scores, 1)
    if not (first := graph.call_for(scores, "matmul")) or scores.shape != softmax.out.shape or len(masks) > 2:
        return None
    (q, scale), k = _unscaled(graph, first.given["a"], scale), first.given["b"]
    return _Found(q, k.permuted([*range(k.rank - 2), -1, -2]), last.given["b"], masks, scale)


def _ungrouped(graph: Graph, x: View) -> View:
    """Keys and values that were repeated for each head of a group, as they were before."""
    made = graph.producer.get(x.buffer)
    source = made.given["a"] if isinstance(made, Call) and made.operation == "copy" else None
    if source is None or source.rank != 5 or source.strides[2] != 0:
        return x
    batch, heads, group, *rest = source.shape
    return source.without(2) if made and made.out.reshaped((batch, heads * group, *rest)) == x else x


def _step(emit: Emitter, found: _Found, out: View, int8: bool) -> Attention | None:
    guards, views = emit.guards, (found.q, found.k, found.v, out)
    if {(view.rank, view.dtype) for view in views} not in ({(3, torch.float32)}, {(4, torch.float32)}):
        return None
    if not isinstance(found.scale, int | float | None):
        return None
    q, k, v, result = (view if view.rank == 4 else view.with_axis(1) for view in views)
    k, v = _ungrouped(emit.graph, k), _ungrouped(emit.graph, v)
    batch, heads, queries, value_width = result.shape
    own_heads, keys, width = guards.fixed(k.shape[1]), k.shape[2], guards.fixed(q.shape[3])
    matrix = result.permuted((0, 2, 1, 3)).reshaped((batch * queries, heads * value_width))
    if guards.fixed(heads) % own_heads or hint(v.shape[1]) != own_heads or not matrix:
        return None
    shapes = (heads, queries, width), (own_heads, keys, width), (own_heads, keys, value_width)
    q, k, v = (view.broadcast((batch, *shape), guards) for view, shape in zip((q, k, v), shapes, strict=True))
    masks = []
    for mask in found.masks:
        values = emit.with_adjacent_columns(mask.values).broadcast((*out.shape[:-1], keys), guards)
        masks.append(mask._replace(values=values if values.rank == 4 else values.with_axis(1)))
        if values.dtype not in (torch.bool, torch.float32) or (values.strides[-1] != 1 and keys != 1):
            return None
    q, k, v = map(emit.with_adjacent_columns, (q, k, v))
    scale = width**-0.5 if found.scale is None else found.scale
    return Attention(
        q=q, k=k, v=v, masks=tuple(masks), causal=found.causal, scale=scale, blind=found.blind, int8=int8, out=matrix
    )


def find_attention(graph: Graph, target: Target) -> list[Step]:
    def lower(emit: Emitter, call: Call) -> Step | None:
        found = _from_function(call) if call.operation == "attention" else _written_out(graph, call)
        return found and _step(emit, found, call.out, target.int8_attention)

    return Emitter(graph).lowered(dict.fromkeys(("attention", "matmul"), lower)) if target.library else graph.steps
