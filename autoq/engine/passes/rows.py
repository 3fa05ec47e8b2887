"""Skips the tokens that nothing reads: all but one in a classifier's last block, and padding.

A demand says which tokens of a buffer are read. It passes backwards through every operation that treats tokens one by
one. A skipped token keeps its place in memory, and holds anything.
"""

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import reduce
from typing import NamedTuple

from autoq.engine.ir.dtypes import INT64
from autoq.engine.ir.graph import Graph
from autoq.engine.ir.native_ops import Linear, Normalize
from autoq.engine.ir.native_tensors import MOST_DEMANDS, Attention, Map, MapOperation, Mask, Masking, Select, Span
from autoq.engine.ir.ops import Op
from autoq.engine.ir.sizes import Guards, Int, hint, product
from autoq.engine.ir.views import CONSTANTS, Buffer, View, views_in
from autoq.engine.passes.target import Target

_HIDES = -1e9  # a score this low gets no weight beside an ordinary one; C's Select has the same bound


class Demand(NamedTuple):
    """Some tokens of [batch, tokens, ...]. Where a demand is optional, None stands for all of them."""

    batch: Int
    tokens: Int
    parts: tuple[Mask | Span, ...]

    @property
    def rows(self) -> Int:
        return self.batch * self.tokens


def _union(a: Demand | None, b: Demand | None) -> Demand | None:
    if a is None or b is None or (a.batch, a.tokens) != (b.batch, b.tokens):
        return None
    parts = tuple(sorted(dict.fromkeys(a.parts + b.parts), key=repr))  # sorted, so that equal demands share a Select
    return a._replace(parts=parts) if len(parts) <= MOST_DEMANDS else None


def _tokens_reached(view: View, guards: Guards) -> Demand | None:
    """If a view reaches the same few tokens of each sequence, those."""
    if len(view.buffer.shape) < 3:
        return None
    batch, tokens, *token_shape = view.buffer.shape
    width = product(token_shape)
    one_sequence = view.permuted([axis for axis in range(view.rank) if view.strides[axis] != tokens * width])
    start = view.offset // width
    stop = one_sequence.last_index // width + 1
    count = stop - start
    if not isinstance(count, int) or count >= hint(tokens) or hint(stop) > hint(tokens):
        return None
    guards.at_most(stop, tokens)
    return Demand(batch, tokens, (Span(start, stop),))


def _is_by_token(view: View, row_axes: int, demand: Demand) -> bool:
    """Whether the view's first axes count its buffer's tokens, and its others stay within a token."""
    if product(view.shape[:row_axes]) != demand.rows:
        return False
    by_row = view.reshaped((demand.rows, *view.shape[row_axes:]))
    if by_row is None or by_row.strides[0] * demand.rows != view.buffer.size:
        return False
    spare = by_row.strides[0] - by_row.without(0).last_index
    return isinstance(spare, int) and spare > 0


def _row_operands(op: Op, demand: Demand) -> tuple[list[View], int] | None:
    """If it can be limited to the demand: the views that it reads by row, and how many of their axes count rows.

    A Lookup never is, so that an index out of range is an error wherever it stands.
    """
    if isinstance(op, Map) and op.rows == demand.rows:
        return list(op.operands), 3
    if isinstance(op, Normalize) and not op.ranges and op.x.shape[0] == demand.rows:
        return [op.x], 1
    if isinstance(op, Linear) and not (op.in_torch or op.layer.dimensions.dims) and op.rows == demand.rows:
        return views_in([op.x, op.other]), 1
    return None


def _from_float_inputs(graph: Graph) -> set[Buffer]:
    """The buffers in which a caller can put NaN or infinity. Those spread even from tokens that a mask hides."""
    buffers = {view.buffer for view in graph.inputs if view.dtype.is_float}
    buffers -= {cache.old for cache in graph.caches.values()}  # the model's own earlier results
    for op in graph.ops:
        sources = [op.q, op.k, op.v] if isinstance(op, Attention) else op.reads
        if any(view.buffer in buffers for view in sources):
            buffers.update(op.writes)
    return buffers


class _Demands:
    """Visits the operations from last to first, so that it knows all readers of a result before its writer."""

    def __init__(self, graph: Graph) -> None:
        self._graph = graph
        self._of: dict[Buffer, Demand | None] = {}
        self._never_hidden = _from_float_inputs(graph)
        self.selects: dict[Demand, Select] = {}
        for view in graph.outputs:
            self._read(view)

    def _read(self, view: View, demand: Demand | None = None, row_axes: int = 0) -> None:
        if isinstance(view.buffer, CONSTANTS) or view.is_empty():
            return
        if demand is None or not _is_by_token(view, row_axes, demand):
            demand = _tokens_reached(view, self._graph.guards)
        self._of[view.buffer] = _union(demand, self._of.get(view.buffer, demand))

    def _select(self, demand: Demand) -> Select:
        if demand not in self.selects:
            self.selects[demand] = Select(
                demands=demand.parts,
                batch=demand.batch,
                tokens=demand.tokens,
                spans=View.new(INT64, (demand.batch, 2)),
                out=View.new(INT64, (demand.rows + 1,)),
            )
        return self.selects[demand]

    def _is_known_early(self, mask: View) -> bool:
        return mask.buffer not in self._graph.after_layers

    def _visible_keys(self, op: Attention) -> Demand | None:
        if not op.masks or not self._never_hidden.isdisjoint([op.k.buffer, op.v.buffer]):
            return None
        mask = op.masks[-1]
        # A finite fill hides a key only while a better one is left, and another mask could take that away.
        decides = mask.fill == -math.inf or (len(op.masks) == 1 and not op.causal)
        hides = mask.masking is Masking.ADDS or mask.fill <= _HIDES
        if not (decides and hides and self._is_known_early(mask.values)):
            return None
        return Demand(op.q.shape[0], op.k.shape[2], (mask,))

    def _attention(self, op: Attention, wanted: Demand | None) -> Attention:
        batch, _, queries, _ = op.q.shape
        if wanted and (wanted.batch, wanted.tokens) != (batch, queries):
            wanted = None
        visible = self._visible_keys(op)
        for view, demand in (op.q, wanted), (op.k, visible), (op.v, visible):
            self._read(view.permuted((0, 2, 1, 3)), demand, 2)
        for mask in op.masks:
            self._read(mask.values)
        query_spans = self._select(wanted).spans if wanted else None
        key_spans = self._select(visible).spans if visible else None
        return replace(op, query_spans=query_spans, key_spans=key_spans)

    def _token_mask(self, mask: View, masking: Masking) -> Demand | None:
        """The tokens that a Map's operand lets through, if it has one value for each token."""
        first, batch, tokens, lines, _ = mask.shape
        by_token = first == lines == 1 and mask.strides[2] == 1 and mask.strides[4] == 0
        if not (by_token and self._is_known_early(mask)):
            return None
        return Demand(batch, tokens, (Mask(mask.permuted((1, 0, 3, 2)), masking, -math.inf),))

    def _masking(self, op: Map) -> Map | None:
        """A Map that hides whole tokens, as mean pooling's does, reads only the others."""
        if op.operation is MapOperation.FILL:
            x, mask, fill = op.operands
            if demand := self._token_mask(mask, Masking.FILLS):
                self._read(x, demand, 3)
                self._read(mask)
                self._read(fill)
                return op
        elif op.operation is MapOperation.TIMES:
            for x, mask in op.operands, op.operands[::-1]:
                if x.buffer not in self._never_hidden and (demand := self._token_mask(mask, Masking.SCALES)):
                    self._read(x, demand, 3)
                    self._read(mask)
                    return replace(op, operation=MapOperation.MASK, operands=(x, mask))
        return None

    def limited(self, op: Op) -> Op:
        """The operation, made to work only on the tokens that are read."""
        demands = [self._of[buffer] for buffer in op.writes if buffer in self._of]
        wanted = reduce(_union, demands) if demands else None
        if isinstance(op, Attention):
            return self._attention(op, wanted)
        if wanted and (by_row := _row_operands(op, wanted)):
            views, row_axes = by_row
            for view in op.reads:
                self._read(view, wanted if view in views else None, row_axes)
            return replace(op, chosen=self._select(wanted).out)  # type: ignore[call-arg]
        if isinstance(op, Map) and (masking := self._masking(op)):
            return masking
        for view in op.reads:
            self._read(view)
        return op


def skip_unread_rows(graph: Graph, target: Target) -> Sequence[Op]:
    if not target.native:
        return graph.ops
    demands = _Demands(graph)
    ops = [demands.limited(op) for op in reversed(graph.ops)][::-1]
    return _writers_first([*demands.selects.values(), *ops])


def _writers_first(ops: Sequence[Op]) -> list[Op]:
    """In their order, but with each after the operations whose results it reads or whose symbols it needs."""
    writer = {buffer: op for op in ops for buffer in op.writes}
    binder = {number: op for op in ops for number in op.bound_symbols}
    placed: dict[Op, None] = {}

    def place(op: Op) -> None:
        if op not in placed:
            for view in op.reads:
                if view.buffer in writer:
                    place(writer[view.buffer])
            for number in sorted(op.symbols & binder.keys()) if binder else ():
                place(binder[number])
            placed[op] = None

    for op in ops:
        place(op)
    return list(placed)
