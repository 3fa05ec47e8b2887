"""Has each operation write what its readers want: their static codes, some of its columns, or a part of a Join.

A reader asks for a store, and reads that in place of the result. Operations are visited from last to first, so each
knows all that is asked of it, and whether its floats are still read. Every store is made from the same floats, so no
value changes.
"""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from itertools import accumulate
from typing import Any

from autoq.engine.ir.dtypes import FLOAT32, UINT8
from autoq.engine.ir.graph import Graph
from autoq.engine.ir.native_images import Affine, Join, Resample
from autoq.engine.ir.native_ops import MOST_STORES, Codes, Linear, Matrix, Normalize, Store, StoringOp, matrix_shape
from autoq.engine.ir.native_tensors import Attention
from autoq.engine.ir.ops import Op
from autoq.engine.ir.sizes import Int, hint
from autoq.engine.ir.views import Buffer, View
from autoq.engine.passes.target import Target


def is_result(x: View, result: object) -> bool:
    """Whether a matrix is all of the floats that an operation writes, in the same rows."""
    return isinstance(result, View) and x.buffer is result.buffer and x.is_flat() and x.shape == matrix_shape(result)


def _first_column(x: View, result: object) -> int | None:
    """If a matrix is some columns of the floats that an operation writes."""
    if not isinstance(result, View) or x.buffer is not result.buffer:
        return None
    (rows, width), count = matrix_shape(result), x.shape[1]
    if not (isinstance(x.offset, int) and isinstance(width, int) and isinstance(count, int)):
        return None
    has_its_rows = x.shape[0] == rows and (x.strides[0] == width or rows == 1)
    return x.offset if has_its_rows and x.offset + count <= width else None


def _like(to: Matrix, rows: Int, first: int, count: int) -> Matrix:
    """A new matrix, in the form that these columns of `to` have."""
    if isinstance(to, View):
        return View.new(FLOAT32, (rows, count))
    data = View.new(UINT8, (rows, count))
    if count == to.shape[1]:
        return to._replace(data=data)
    factor = to.quantization.factor and to.quantization.factor.narrowed(0, first, count)
    zero = to.zero.narrowed(0, first, count) if to.quantization.has_column_zeros else to.zero
    return Codes(data, to.scale, zero, replace(to.quantization, factor=factor, zero=zero))


class _Stores:
    def __init__(self, graph: Graph, target: Target) -> None:
        self._graph = graph
        self._target = target
        self._asked: dict[Buffer, list[Store]] = defaultdict(list)
        self._readers: dict[Buffer, list[Op | None]] = defaultdict(list)  # so far. None stands for the caller.
        self._residuals: dict[Op | None, Codes] = {}
        self._ops: list[Op] = []  # last first
        for view in graph.outputs:
            self._readers[view.buffer].append(None)

    def rewritten(self) -> list[Op]:
        for op in reversed(self._graph.ops):
            stores = self._asked.pop(op.out.buffer, []) if isinstance(op.out, View) else []
            if isinstance(op, Join):
                self._visit_join(op, stores)
            elif stores:
                self._visit_writer(op, stores)
            elif not (isinstance(op, Normalize) and self._hands_over(op)):
                self._keep(op)
        ops = reversed(self._ops)
        return [replace(op, other=self._residuals[op]) if op in self._residuals else op for op in ops]  # type: ignore[call-arg]

    def _keep(self, op: Op) -> None:
        self._ops.append(op)
        for view in op.reads:
            self._readers[view.buffer].append(op)

    def _stored_column(self, x: View) -> int | None:
        """The first of `x` in its writer's result, if that writer takes stores."""
        writer = self._graph.writer.get(x.buffer)
        return _first_column(x, writer.out) if isinstance(writer, StoringOp | Join) and not writer.in_torch else None

    def _ask(self, x: View, to: Matrix) -> bool:
        """Whether the writer of `x` will write it to `to`."""
        first = self._stored_column(x)
        if first is not None:
            self._asked[x.buffer].append(Store(to, first))
        return first is not None

    def _may_add_codes(self, writer: Op, reader: Op | None, codes: Codes) -> bool:
        """Whether the reader takes the writer's result only as a residual, which may stay in int8."""
        if not (isinstance(writer, Linear) and isinstance(reader, Linear)):
            return False
        if reader.in_torch and codes.quantization.factor:
            return False
        if reader.gates or not isinstance(reader.other, View) or not is_result(reader.other, writer.out):
            return False
        int8_convolutions = all(op.layer.quantization and op.layer.dimensions.dims for op in (writer, reader))
        names = *writer.layers, *reader.layers
        allowed = any(all(name.startswith(scope) for name in names) for scope in self._target.int8_residuals)
        return int8_convolutions and allowed

    def _hands_over(self, quantizer: Normalize) -> bool:
        """Whether the writer of a quantizer's input will do its work."""
        if not (quantizer.codes and quantizer.codes[0].quantization.is_static):
            return False
        x, (codes,) = quantizer.x, quantizer.codes
        if self._ask(x, codes):
            return True
        # Attention, and a layer on another kernel, write one result.
        writer = self._graph.writer.get(x.buffer)
        if not (isinstance(writer, Linear | Attention) and is_result(x, writer.out)):
            return False
        others = [reader for reader in self._graph.readers[x.buffer] if reader is not quantizer]
        if not all(self._may_add_codes(writer, reader, codes) for reader in others):
            return False
        self._asked[x.buffer].append(Store(codes, 0))
        return True

    def _visit_writer(self, op: Op, stores: Sequence[Store]) -> None:
        result = op.out
        readers = self._readers[result.buffer]
        whole = next((store for store in stores if store.to.shape[1] == result.shape[-1]), None)
        only = whole.to if whole and len(stores) == 1 else None
        if isinstance(only, Codes) and all(self._may_add_codes(op, reader, only) for reader in readers):
            self._residuals.update(dict.fromkeys(readers, only))
            readers = []
        if not readers and isinstance(op, Resample) and self._picks_codes(op, stores):
            return
        if not readers and only:
            self._keep(replace(op, out=only))
            return
        assert isinstance(op, StoringOp)
        others = tuple(store for store in stores if store is not whole)
        if not readers and len(others) <= MOST_STORES:
            self._keep(replace(op, out=whole and whole.to, also=others))
            return
        floats = result.reshaped(matrix_shape(result))
        for start in range(MOST_STORES, len(stores), MOST_STORES):
            self._keep(Affine(x=floats, out=None, also=tuple(stores[start : start + MOST_STORES])))
        self._keep(replace(op, also=tuple(stores[:MOST_STORES])))

    def _picks_codes(self, op: Resample, stores: Sequence[Store]) -> bool:
        """The code of the greatest or the nearest value is the greatest or the nearest code."""
        x = op.x
        if not (op.sampling.only_picks and isinstance(x, View) and self._stored_column(x) is not None):
            return False
        if not all(isinstance(store.to, Codes) for store in stores):
            return False
        for to, first in stores:
            count = hint(to.shape[1])
            codes = _like(to, x.shape[0], 0, count)
            self._ask(x.narrowed(1, first, count), codes)
            self._keep(replace(op, x=codes, out=to))
        return True

    def _visit_join(self, op: Join, stores: Sequence[Store]) -> None:
        """What is asked of it is asked of its parts."""
        assert isinstance(op.out, View)
        if self._readers[op.out.buffer]:
            stores = [*stores, Store(op.out, 0)]
        for to, first in stores:
            sources = _columns_of(op, first, hint(to.shape[-1]))
            parts: list[Matrix] = []
            quantizers = []
            for x in sources:
                part = _like(to, x.shape[0], sum(hint(each.shape[1]) for each in parts), hint(x.shape[1]))
                if not self._ask(x, part):
                    if isinstance(part, Codes):
                        quantizers.append(Affine(x=x, out=part))
                    else:
                        part = x
                parts.append(part)
            for each in Join(parts=tuple(parts), out=to), *quantizers:
                self._keep(each)


def _columns_of(join: Join, first: int, count: int) -> list[View]:
    """The pieces of its parts that these columns are. Neighbours that were split from one matrix are one again."""
    pieces: list[View] = []
    start = 0
    for part in join.parts:
        assert isinstance(part, View)
        width = hint(part.shape[1])
        left, right = max(first, start), min(first + count, start + width)
        if left < right:
            piece = part.narrowed(1, left - start, right - left)
            if pieces and pieces[-1].narrowed(1, pieces[-1].shape[1], piece.shape[1]) == piece:
                earlier = pieces.pop()
                piece = earlier.narrowed(1, 0, earlier.shape[1] + piece.shape[1])
            pieces.append(piece)
        start += width
    return pieces


def _leaves(graph: Graph, x: View) -> list[View]:
    """The matrices that `x` is joined from, if nothing needs them side by side but Joins and Affines."""
    join = graph.writer.get(x.buffer)
    first = _first_column(x, join.out) if isinstance(join, Join) else None
    if first is None or not all(isinstance(reader, Join | Affine) for reader in graph.readers[x.buffer]):
        return [x]
    assert isinstance(join, Join)
    return [leaf for piece in _columns_of(join, first, hint(x.shape[1])) for leaf in _leaves(graph, piece)]


def _on_columns(op: Affine, x: View, first: int) -> Affine:
    """What it does to its columns from `first`, which are `x`."""
    count = x.shape[1]
    terms: dict[str, Any] = {name: view.narrowed(1, first, count) for name, view in op.by_channel.items()}
    if op.other:
        terms["other"] = op.other.narrowed(1, first, count)
    if op.activation and op.activation.slopes:
        terms["activation"] = op.activation._replace(slopes=op.activation.slopes.narrowed(0, first, count))
    return replace(op, x=x, out=View.new(FLOAT32, x.shape), **terms)


def join_late(graph: Graph, target: Target) -> list[Op]:
    """What treats each channel by itself is done to a Join's parts, so that it is their codes that are joined."""
    ops: list[Op] = []
    for op in graph.ops:
        if not isinstance(op, Affine) or (leaves := _leaves(graph, op.x)) == [op.x]:
            ops.append(op)
            continue
        starts = accumulate((hint(leaf.shape[1]) for leaf in leaves), initial=0)
        parts: list[Op] = [_on_columns(op, leaf, first) for leaf, first in zip(leaves, starts, strict=False)]
        assert op.out
        ops += [*parts, Join(parts=tuple(part.out for part in parts), out=op.out)]
    return ops


def hand_results_on(graph: Graph, target: Target) -> list[Op]:
    return _Stores(graph, target).rewritten()
