"""Finds attention: torch's own function, or a product, masks, a softmax and another product."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from autoq.engine.ir.dtypes import BOOL, FLOAT32
from autoq.engine.ir.graph import Graph
from autoq.engine.ir.native_tensors import MOST_MASKS, Attention, Mask, Masking
from autoq.engine.ir.ops import Copy, DotProductAttention, Elementwise, Function, MatMul, Op, Softmax, Where
from autoq.engine.ir.sizes import hint
from autoq.engine.ir.views import View
from autoq.engine.passes.emitter import Emitter
from autoq.engine.passes.target import Target


class _Match(NamedTuple):
    """softmax(masks(q @ k.T * scale)) @ v"""

    q: View
    k: View
    v: View
    masks: Sequence[Mask]
    scale: float | None  # None for the inverse root of the width
    causal: bool
    if_all_masked: float


def _unscaled(graph: Graph, view: View) -> tuple[View, float]:
    """The view before it was multiplied or divided by positive numbers, and their product."""
    scale = 1.0
    while (op := graph.private_source(view, Elementwise)) and op.function in (Function.MULTIPLY, Function.DIVIDE):
        x, number = op.operands
        if not (isinstance(x, View) and isinstance(number, int | float) and 0 < number < math.inf):
            break
        view = x
        scale = scale * number if op.function is Function.MULTIPLY else scale / number
    return view, scale


def _unmasked(graph: Graph, view: View) -> tuple[View, Mask] | None:
    """The scores before their last mask, and that mask."""
    if where := graph.private_source(view, Where):
        if isinstance(where.if_false, View) and isinstance(where.if_true, int | float):
            return where.if_false, Mask(where.mask, Masking.FILLS, where.if_true)
        if isinstance(where.if_true, View) and isinstance(where.if_false, int | float):
            return where.if_true, Mask(where.mask, Masking.KEEPS, where.if_false)
    elif (added := graph.private_source(view, Elementwise)) and added.function is Function.ADD:
        scores, bias = added.operands
        if isinstance(scores, View) and isinstance(bias, View):
            return scores, Mask(bias, Masking.ADDS)
    return None


def _written_out(graph: Graph, last: MatMul) -> _Match | None:
    if not (softmax := graph.private_source(last.a, Softmax)):
        return None
    scores = softmax.x
    masks: list[Mask] = []
    while earlier := _unmasked(graph, scores):
        scores = earlier[0]
        masks.insert(0, earlier[1])
    scores, scores_scale = _unscaled(graph, scores)
    first = graph.private_source(scores, MatMul)
    if not first or scores.shape != softmax.out.shape or len(masks) > MOST_MASKS:
        return None
    q, q_scale = _unscaled(graph, first.a)
    k = first.b.permuted([*range(first.b.rank - 2), -1, -2])
    return _Match(q, k, last.b, masks, scores_scale * q_scale, causal=False, if_all_masked=math.nan)


def _ungrouped(graph: Graph, x: View) -> View:
    """Keys or values that were repeated for each head of a group, as they were before."""
    copy = graph.writer.get(x.buffer)
    if not isinstance(copy, Copy) or copy.x.rank != 5 or copy.x.strides[2] != 0:
        return x
    batch, heads, group, tokens, width = copy.x.shape
    return copy.x.without(2) if copy.out.reshaped((batch, heads * group, tokens, width)) == x else x


def _with_heads(view: View) -> View:
    return view if view.rank == 4 else view.with_axis(1)


def _lowered(emit: Emitter, match: _Match, result: View) -> Attention | None:
    guards = emit.guards
    views = match.q, match.k, match.v, result
    if result.rank not in (3, 4) or any((view.rank, view.dtype) != (result.rank, FLOAT32) for view in views):
        return None
    q, k, v, out = map(_with_heads, views)
    ungrouped = _ungrouped(emit.graph, k), _ungrouped(emit.graph, v)
    if hint(ungrouped[0].shape[1]) == hint(ungrouped[1].shape[1]):
        k, v = ungrouped
    batch, heads, queries, value_width = out.shape
    keys = k.shape[2]
    rows = out.permuted((0, 2, 1, 3)).reshaped((batch, queries, heads * value_width))
    if rows is None or hint(heads) % hint(k.shape[1]) or hint(v.shape[1]) != hint(k.shape[1]):
        return None
    guards.fixed(heads)
    key_heads = guards.fixed(k.shape[1])
    width = guards.fixed(q.shape[3])

    masks = []
    for mask in match.masks:
        values = emit.with_adjacent_columns(mask.values) if mask.values.rank else mask.values
        values = _with_heads(values.broadcast((*result.shape[:-1], keys), guards))
        if values.dtype not in (BOOL, FLOAT32) or not values.has_adjacent_columns():
            return None
        masks.append(mask._replace(values=values))
    return Attention(
        q=emit.with_adjacent_columns(q.broadcast((batch, heads, queries, width), guards)),
        k=emit.with_adjacent_columns(k.broadcast((batch, key_heads, keys, width), guards)),
        v=emit.with_adjacent_columns(v.broadcast((batch, key_heads, keys, value_width), guards)),
        masks=tuple(masks),
        causal=match.causal,
        scale=width**-0.5 if match.scale is None else match.scale,
        if_all_masked=match.if_all_masked,
        int8=emit.target.int8_attention,
        out=rows,
    )


def _lower_function(emit: Emitter, op: DotProductAttention) -> Attention | None:
    masks = []
    if op.mask:
        masks = [Mask(op.mask, Masking.KEEPS, -math.inf) if op.mask.dtype == BOOL else Mask(op.mask, Masking.ADDS)]
    return _lowered(emit, _Match(op.q, op.k, op.v, masks, op.scale, op.causal, if_all_masked=0.0), op.out)


def _lower_written_out(emit: Emitter, op: MatMul) -> Attention | None:
    match = _written_out(emit.graph, op)
    return _lowered(emit, match, op.out) if match else None


def lower_attention(graph: Graph, target: Target) -> Sequence[Op]:
    if not target.native:
        return graph.ops
    return Emitter(graph, target).lowered({DotProductAttention: _lower_function, MatMul: _lower_written_out})
