"""Lowers reductions and softmax."""

from collections.abc import Mapping, Sequence

from autoq.engine.ir.dtypes import FLOAT32
from autoq.engine.ir.native_tensors import RowSoftmax, Summarize, Summary
from autoq.engine.ir.ops import Op, Reduce, Softmax
from autoq.engine.ir.sizes import product
from autoq.engine.ir.tensor_ops import Extreme, LogSoftmax
from autoq.engine.ir.views import View
from autoq.engine.passes.emitter import Emitter, Rule


def _in_three_axes(x: View, kept: Sequence[int], reduced: Sequence[int]) -> View | None:
    """As [outer, count, width], with adjacent values along the last axis that has several."""
    for split in range(len(kept), -1, -1):
        groups = kept[:split], reduced, kept[split:]
        shape = [product(x.shape[axis] for axis in group) for group in groups]
        view = x.permuted([axis for group in groups for axis in group]).reshaped(shape)
        if view and (view.without(2) if shape[2] == 1 else view).has_adjacent_columns():
            return view
    return None


def _summarize(emit: Emitter, op: Reduce | Extreme) -> Summarize | None:
    if op.x.dtype != FLOAT32:
        return None
    kept = [axis for axis in op.out.order if axis not in op.axes]
    reduced = [axis for axis in op.x.order if axis in op.axes]
    x = _in_three_axes(op.x, kept, reduced) or _in_three_axes(emit.copy(op.x, kept + reduced), kept, reduced)
    out = op.out.permuted(kept).reshaped((x.shape[0], x.shape[2])) if x else None
    if not (x and out and out.is_flat()):
        return None
    return Summarize(summary=Summary("total" if op.kind == "sum" else op.kind), x=x, out=out)


def _softmax(emit: Emitter, op: Softmax | LogSoftmax) -> RowSoftmax | None:
    if op.x.dtype != FLOAT32 or not op.out.is_flat():
        return None
    shape = product(op.out.shape[:-1]), op.out.shape[-1]
    x = op.x.reshaped(shape)
    if x is None or not x.has_adjacent_columns():
        x = View(emit.copy(op.x).buffer, shape, (shape[1], 1))
    return RowSoftmax(x=x, takes_logarithm=isinstance(op, LogSoftmax), out=op.out)


RULES: Mapping[type[Op], Rule] = {Reduce: _summarize, Extreme: _summarize, Softmax: _softmax, LogSoftmax: _softmax}
