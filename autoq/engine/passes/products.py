"""Lowers the products of two tensors that are no part of an attention."""

from collections.abc import Mapping
from dataclasses import replace

from autoq.engine.ir.dtypes import FLOAT32, INT64
from autoq.engine.ir.native_tensors import PRODUCT_AXES, MatrixProduct
from autoq.engine.ir.ops import Copy, MatMul, Op
from autoq.engine.ir.sizes import product
from autoq.engine.ir.tensor_ops import GatherAlong
from autoq.engine.ir.views import View, merged_axes
from autoq.engine.passes.emitter import Emitter, Rule


def _in_batches(views: list[View]) -> list[View] | None:
    """Batches of matrices, with as many axes before those as the job has."""
    batches = merged_axes([view.permuted(range(view.rank - 2)) for view in views])
    if batches[0].rank > PRODUCT_AXES:
        return None
    return [
        View(view.buffer, batch.shape + view.shape[-2:], batch.strides + view.strides[-2:], view.offset)
        for view, batch in zip(views, (batch.with_rank(PRODUCT_AXES) for batch in batches), strict=True)
    ]


def _as_one_matrix(view: View) -> View | None:
    return view.reshaped((product(view.shape[:-1]), view.shape[-1]))


def _without_repeats(emit: Emitter, b: View, others: list[View]) -> list[View] | None:
    """Matrices that were repeated for each sequence are read where they were before. All get one more axis for that."""
    copy = emit.graph.writer.get(b.buffer)
    if not (isinstance(copy, Copy) and copy.x.rank > 1 and copy.x.strides[0] == 0 and copy.out.is_flat()):
        return None
    if b.rank != 3 or b.offset != 0 or b.shape[0] * b.strides[0] != b.buffer.size:
        return None
    matrices = b.shape[0] // copy.x.shape[0]
    spare = b.strides[0] - b.without(0).last_index
    if matrices * copy.x.shape[0] != b.shape[0] or not (isinstance(spare, int) and spare > 0):
        return None
    views = [view.reshaped((copy.x.shape[0], matrices, *view.shape[1:])) for view in (b, *others)]
    if not all(views):
        return None
    repeated, *split = filter(None, views)
    once = emit.copy(copy.x.without(0))
    return [replace(repeated, buffer=once.buffer, strides=(0, *repeated.strides[1:])), *split]


def _product(emit: Emitter, op: MatMul, out: View, picks: View | None = None) -> MatrixProduct | None:
    if out.dtype != FLOAT32 or not out.has_adjacent_columns():
        return None
    a = emit.with_adjacent_columns(op.a)
    b = op.b if 1 in op.b.strides[-2:] else emit.copy(op.b)
    if b.rank == 2 and not picks and (all_rows := _as_one_matrix(a)) and (all_results := _as_one_matrix(out)):
        a, out = all_rows, all_results
    a, b = (view.broadcast((*out.shape[:-2], *view.shape[-2:]), emit.guards) for view in (a, b))
    rest = [picks] if picks else []
    if split := _without_repeats(emit, b, [out, a, *rest]):
        b, out, a, *rest = split
    arranged = _in_batches([out, a, b, *rest]) or _in_batches([out, emit.copy(a), emit.copy(b), *rest])
    if not arranged:
        return None
    return MatrixProduct(a=arranged[1], b=arranged[2], picks=arranged[3] if picks else None, out=arranged[0])


def _matmul(emit: Emitter, op: MatMul) -> MatrixProduct | None:
    return _product(emit, op, op.out)


def picked_product(emit: Emitter, op: GatherAlong) -> MatrixProduct | None:
    """A product of which only some columns are gathered, as with relative positions, is never written whole."""
    source = emit.graph.private_source(op.x, MatMul)
    if not source or op.indices.dtype != INT64 or not op.indices.has_adjacent_columns():
        return None
    return _product(emit, source, op.out, op.indices)


RULES: Mapping[type[Op], Rule] = {MatMul: _matmul}
