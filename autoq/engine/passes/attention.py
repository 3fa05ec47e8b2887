"""Finds attention: torch's own function, or a product, masks, a softmax and another product."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from autoq.engine.ir.dtypes import BOOL, FLOAT32
from autoq.engine.ir.graph import Graph, OpType
from autoq.engine.ir.native_tensors import MOST_MASKS, Attention, Mask, Masking
from autoq.engine.ir.ops import Concat, Copy, DotProductAttention, Elementwise, Function, MatMul, Op, Softmax, Where
from autoq.engine.ir.sizes import hint, product
from autoq.engine.ir.views import Shape, View
from autoq.engine.passes.emitter import Emitter
from autoq.engine.passes.target import Target

_LEAST_FACTOR = 1e-9  # a few such can be multiplied in any order


class _Match(NamedTuple):
    """softmax(masks(q @ k.T * scale)) @ v"""

    q: View
    k: View
    v: View
    masks: Sequence[Mask]
    scale: float | None  # None for the inverse root of the width
    causal: bool
    if_all_masked: float


class _Scores(NamedTuple):
    """masks(product * scale). Each mask has the shape in which it was applied."""

    product: MatMul
    scale: float = 1.0
    masks: tuple[Mask, ...] = ()


def _source(graph: Graph, view: View, kind: type[OpType]) -> OpType | None:
    """The operation whose matrices these are, in any batch axes, if nothing else reads them."""
    op = graph.writer.get(view.buffer)
    if not isinstance(op, kind) or len(graph.readers[view.buffer]) != 1 or op.out.shape[-2:] != view.shape[-2:]:
        return None
    regrouped = op.out.reshaped(view.shape)
    return op if regrouped and regrouped.is_same_as(view) else None


def _scaling(op: Elementwise | None) -> tuple[View, float] | None:
    """If it multiplies or divides a view by a positive number, or adds zero to it: that view, and the factor."""
    if op is None or len(op.operands) != 2:
        return None
    x, number = op.operands if isinstance(op.operands[0], View) or op.function is Function.DIVIDE else op.operands[::-1]
    if not (isinstance(x, View) and isinstance(number, int | float)):
        return None
    if op.function is Function.ADD and number == 0:
        return x, 1.0
    if op.function in (Function.MULTIPLY, Function.DIVIDE) and _LEAST_FACTOR < number < 1 / _LEAST_FACTOR:
        return x, number if op.function is Function.MULTIPLY else 1 / number
    return None


def _unscaled(graph: Graph, view: View) -> tuple[View, float]:
    """The view before it was multiplied or divided by positive numbers, and their product."""
    scale = 1.0
    while earlier := _scaling(graph.private_source(view, Elementwise)):
        view = earlier[0]
        scale *= earlier[1]
    return view, scale


def _terms(graph: Graph, bias: View, factor: float = 1.0) -> list[Mask]:
    """Scores that layers have computed are added one by one, which saves a pass over them for each sum and factor."""
    if bias.buffer not in graph.after_layers:
        return [Mask(bias, Masking.ADDS, factor=factor)]
    bias, scale = _unscaled(graph, bias)
    op = graph.private_source(bias, Elementwise)
    if op and op.function is Function.ADD and len(op.reads) == 2:
        return [term for view in op.reads for term in _terms(graph, view, factor * scale)]
    return [Mask(bias, Masking.ADDS, factor=factor * scale)]


def _masked(graph: Graph, op: Op, x: View, *alternatives: Sequence[Mask]) -> _Scores | None:
    """With the first of these equivalent lists of masks that there is room for."""
    scores = _scores(graph, x) if graph.guards.match(x.shape, op.out.shape) else None
    for masks in alternatives:
        if scores and len(scores.masks) + len(masks) <= MOST_MASKS:
            shaped = [mask._replace(values=mask.values.broadcast(op.out.shape, graph.guards)) for mask in masks]
            return scores._replace(masks=(*scores.masks, *shaped))
    return None


def _scores(graph: Graph, view: View) -> _Scores | None:
    if first := _source(graph, view, MatMul):
        return _Scores(first)
    if where := _source(graph, view, Where):
        if isinstance(where.if_false, View) and isinstance(where.if_true, int | float):
            return _masked(graph, where, where.if_false, [Mask(where.mask, Masking.FILLS, where.if_true)])
        if isinstance(where.if_true, View) and isinstance(where.if_false, int | float):
            return _masked(graph, where, where.if_true, [Mask(where.mask, Masking.KEEPS, where.if_false)])
        return None
    op = _source(graph, view, Elementwise)
    if earlier := _scaling(op):
        scores = _scores(graph, earlier[0])
        return scores._replace(scale=scores.scale * earlier[1]) if scores and not scores.masks else None
    if op and op.function is Function.ADD and len(op.reads) == 2:
        for x, bias in op.reads, op.reads[::-1]:
            if scores := _masked(graph, op, x, _terms(graph, bias), [Mask(bias, Masking.ADDS)]):
                return scores
    return None


def _written_out(graph: Graph, last: MatMul) -> _Match | None:
    softmax = _source(graph, last.a, Softmax)
    scores = _scores(graph, softmax.x) if softmax else None
    if scores is None or not graph.guards.match(last.a.shape[:-1], last.out.shape[:-1]):
        return None
    first = scores.product
    (q, q_scale), (b, k_scale) = _unscaled(graph, first.a), _unscaled(graph, first.b)
    k = b.permuted([*range(b.rank - 2), -1, -2])
    v = last.b
    if first.out.rank == last.out.rank and not graph.guards.match(first.out.shape[:-2], last.out.shape[:-2]):
        return None
    if not q.rank == k.rank == v.rank == last.out.rank == 4:
        q, k = (view.broadcast((*first.out.shape[:-2], *view.shape[-2:]), graph.guards) for view in (q, k))
        v = v.broadcast((*last.out.shape[:-2], *v.shape[-2:]), graph.guards)
    return _Match(q, k, v, scores.masks, scores.scale * q_scale * k_scale, causal=False, if_all_masked=math.nan)


def _ungrouped(graph: Graph, x: View) -> View:
    """Keys or values that were repeated for each head of a group, as they were before."""
    copy = graph.writer.get(x.buffer)
    if not isinstance(copy, Copy) or copy.x.rank != 5 or copy.x.strides[2] != 0:
        return x
    batch, heads, group, tokens, width = copy.x.shape
    return copy.x.without(2) if copy.out.reshaped((batch, heads * group, tokens, width)) == x else x


def _batch_and_heads(graph: Graph, match: _Match, result: View) -> Shape:
    """Some models fold the heads into the batch. A mask may show them, or the copy that puts them side by side."""
    shapes = [result.shape, *(mask.values.shape for mask in match.masks)]
    for reader in graph.readers[result.buffer]:
        if isinstance(reader, Copy) and reader.x.rank == 4:
            shapes.append(reader.x.permuted((0, 2, 1, 3)).shape)
    for shape in shapes:
        if len(shape) >= 4 and product(shape[:-2]) == product(result.shape[:-2]):
            return product(shape[:-3]), shape[-3]
    return product(result.shape[:-2]), 1


def _regrouped(emit: Emitter, view: View, batch: Shape) -> View:
    """The same matrices, in other batch axes."""
    shape = (*batch, *view.shape[-2:])
    if regrouped := view.reshaped(shape, emit.guards):
        return regrouped
    rows = 1 if view.strides[-2] == 0 else view.shape[-2]
    copy = emit.copy(view.narrowed(view.rank - 2, 0, rows))
    return replace(View.new(view.dtype, (*batch, rows, shape[-1])), buffer=copy.buffer).broadcast(shape, emit.guards)


def _rows_of(emit: Emitter, out: View) -> View | None:
    """A result with each query's heads side by side: its own, or that of the copy which alone reads it."""
    batch, heads, queries, width = out.shape
    by_query, shape = out.permuted((0, 2, 1, 3)), (batch, queries, heads * width)
    if (rows := by_query.reshaped(shape)) and rows.is_flat():
        return rows
    copy, *other_readers = emit.graph.readers[out.buffer]
    if other_readers or not isinstance(copy, Copy) or not copy.out.is_flat():
        return None
    copied = copy.x.reshaped(by_query.shape)
    if not (copied and copied.is_same_as(by_query)):
        return None
    emit.absorbed.add(copy)
    return copy.out.reshaped(shape)


def _nearest_layers(graph: Graph, view: View) -> set[str]:
    """Those whose results reach the view through no other layer."""
    layers: set[str] = set()
    pending, seen = [view.buffer], {view.buffer}
    while pending:
        op = graph.writer.get(pending.pop())
        if op and op.layers:
            layers.update(op.layers)
        elif op:
            earlier = {read.buffer for read in op.reads} - seen
            seen |= earlier
            pending += earlier
    return layers


def _has_int8_cache(graph: Graph, target: Target, q: View) -> bool:
    """It goes by whose queries these are, which is the same in a whole sequence's graph as in a decoding step's."""
    if not target.int8_cache:
        return False
    layers = _nearest_layers(graph, q)
    is_in_an_encoder = bool(layers) and all(name.startswith(tuple(target.encoders)) for name in layers)
    return not is_in_an_encoder


def _lowered(emit: Emitter, match: _Match, result: View) -> Op | None:
    guards = emit.guards
    if any(view.dtype != FLOAT32 for view in (match.q, match.k, match.v, result)):
        return None
    if any(mask.values.dtype not in (BOOL, FLOAT32) for mask in match.masks):
        return None
    groups = _batch_and_heads(emit.graph, match, result)
    if not (out := result.reshaped((*groups, *result.shape[-2:]))):
        return None
    has_heads = match.q.rank == match.v.rank == result.rank == 4
    q, k, v = (view if has_heads else _regrouped(emit, view, groups) for view in (match.q, match.k, match.v))
    ungrouped = _ungrouped(emit.graph, k), _ungrouped(emit.graph, v)
    if hint(ungrouped[0].shape[1]) == hint(ungrouped[1].shape[1]):
        k, v = ungrouped
    batch, heads, queries, value_width = out.shape
    keys = k.shape[2]
    if hint(heads) % hint(k.shape[1]) or hint(v.shape[1]) != hint(k.shape[1]):
        return None
    guards.fixed(heads)
    key_heads = guards.fixed(k.shape[1])
    width = guards.fixed(q.shape[3])

    masks = []
    for mask in match.masks:
        values = mask.values
        if not values.has_adjacent_columns():
            distinct = values.unbroadcast()
            values = emit.copy(replace(distinct, shape=(*distinct.shape[:-1], keys))).broadcast(values.shape, guards)
        masks.append(mask._replace(values=_regrouped(emit, values, groups)))
    rows = _rows_of(emit, out)
    attention = Attention(
        q=emit.with_adjacent_columns(q.broadcast((batch, heads, queries, width), guards)),
        k=emit.with_adjacent_columns(k.broadcast((batch, key_heads, keys, width), guards)),
        v=emit.with_adjacent_columns(v.broadcast((batch, key_heads, keys, value_width), guards)),
        masks=tuple(masks),
        causal=match.causal,
        scale=width**-0.5 if match.scale is None else match.scale,
        if_all_masked=match.if_all_masked,
        int8=emit.target.int8_attention,
        int8_cache=_has_int8_cache(emit.graph, emit.target, match.q),
        out=rows or View.new(FLOAT32, (batch, queries, heads * value_width)),
    )
    if rows:
        return attention
    emit.add(attention)
    by_head = View.new(FLOAT32, out.shape, (0, 2, 1, 3))
    return Copy(x=replace(by_head, buffer=attention.writes[0]), out=out)


def _decodes_one_token(graph: Graph) -> bool:
    writers = (graph.writer.get(buffer) for buffer in graph.caches)
    return any(isinstance(op, Concat) and op.parts[-1].shape[op.axis] == 1 for op in writers)


def _with_queries_as_heads(emit: Emitter, match: _Match, result: View) -> Op | None:
    """Under a mask, transformers passes a token's heads that share their keys as several queries of one head.

    As heads of one query again, they read the cache in place, and a decoding loop can give them a History.
    """
    has_few_queries = result.rank == 4 and isinstance(result.shape[2], int) and result.shape[2] > 1
    if match.causal or not (has_few_queries and _decodes_one_token(emit.graph)):
        return None

    def unfolded(view: View) -> View | None:
        batch, heads, queries, columns = view.shape
        return view.reshaped((batch, heads * queries, 1, columns), emit.guards)

    copy, *other_readers = emit.graph.readers[result.buffer]
    absorbed: set[Op] = set()
    if not other_readers and isinstance(copy, Copy) and copy.x.is_same_as(result) and copy.out.is_flat():
        result, absorbed = copy.out, {copy}
    q, out = unfolded(match.q), unfolded(result)
    masks = [mask._replace(values=values) for mask in match.masks if (values := unfolded(mask.values))]
    if not (q and out and len(masks) == len(match.masks)):
        return None
    attention = _lowered(emit, match._replace(q=q, masks=masks), out)
    if attention:
        emit.absorbed |= absorbed
    return attention


def _lower_function(emit: Emitter, op: DotProductAttention) -> Op | None:
    masks = []
    if op.mask:
        values = op.mask.broadcast((*op.out.shape[:-1], op.k.shape[-2]), emit.guards)
        masks = [Mask(values, Masking.KEEPS, -math.inf) if values.dtype == BOOL else Mask(values, Masking.ADDS)]
    q, k, v = op.q, op.k, op.v
    if op.out.rank == 3:
        k, v = (view.broadcast((op.out.shape[0], *view.shape[1:]), emit.guards) for view in (k, v))
    match = _Match(q, k, v, masks, op.scale, op.causal, if_all_masked=0.0)
    return _with_queries_as_heads(emit, match, op.out) or _lowered(emit, match, op.out)


def _lower_written_out(emit: Emitter, op: MatMul) -> Op | None:
    match = _written_out(emit.graph, op)
    return _lowered(emit, match, op.out) if match else None


def lower_attention(graph: Graph, target: Target) -> Sequence[Op]:
    if not target.native:
        return graph.ops
    return Emitter(graph, target).lowered({DotProductAttention: _lower_function, MatMul: _lower_written_out})
