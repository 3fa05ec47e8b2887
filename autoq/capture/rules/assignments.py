"""Rules for assigning to a part of a tensor. A graph has no writes in place, so the result is a new tensor."""

from typing import Any

from torch import Tensor

from autoq.capture.rules.registry import Context, rule
from autoq.capture.rules.reshaping import are_sizes, indexed
from autoq.capture.simplify import full
from autoq.engine.ir.dtypes import BOOL, FLOAT32
from autoq.engine.ir.index_ops import INTEGERS
from autoq.engine.ir.ops import Concat, Where
from autoq.engine.ir.sizes import Int, Size
from autoq.engine.ir.views import View


def _where_masked(context: Context, x: View, mask: View, value: View) -> View | None:
    if mask.dtype != BOOL or value.rank or not context.guards.match(mask.shape, x.shape[: mask.rank]):
        return None
    while mask.rank < x.rank:
        mask = mask.with_axis(mask.rank)
    return context.graph.add(Where(mask=mask, if_true=value, if_false=x, out=View.new(x.dtype, x.shape)))


def _between(context: Context, x: View, axis: int, start: Int, middle: View) -> View:
    """`x`, with `middle` in the place of its slices from `start`."""
    stop = start + middle.shape[axis]
    before, after = x.narrowed(axis, 0, start), x.narrowed(axis, stop, x.shape[axis] - stop)
    parts = [part for part in (before, middle, after) if not context.guards.equal(part.shape[axis], 0)]
    if len(parts) == 1:
        return middle
    return context.graph.add(Concat(parts=tuple(parts), axis=axis, out=View.new(x.dtype, x.shape)))


def _where_sliced(context: Context, x: View, items: list[Any], value: View) -> View | None:
    """The items are numbers, slices without a step, and an ellipsis."""
    place = items.index(...) if ... in items else len(items)
    named = [item for item in items if item is not ...]
    items = [*named[:place], *[slice(None)] * (x.rank - len(named)), *named[place:]]
    if not all(are_sizes([item]) or (isinstance(item, slice) and item.step is None) for item in items):
        return None
    region = indexed(context.guards, x, tuple(items))
    if region is None or region.is_empty():
        return None
    value = value.broadcast(region.shape, context.guards)
    for axis, item in enumerate(items):
        value = value if isinstance(item, slice) else value.with_axis(axis)

    starts, slabs = [], [x]  # each slab is the one before, cut to the region along one more axis
    for axis, item in enumerate(items):
        line = indexed(context.guards, View.new(x.dtype, [x.shape[axis]]), item)
        assert line
        starts.append(line.offset)
        slabs.append(slabs[-1].narrowed(axis, line.offset, value.shape[axis]))
    for axis in reversed(range(x.rank)):
        value = _between(context, slabs[axis], axis, starts[axis], value)
    return value


@rule(Tensor.__setitem__)
def _assign(context: Context, x: View, index: Any, value: Any) -> View | None:
    is_number = isinstance(value, int | float) or (isinstance(value, Size) and x.dtype != BOOL)
    if x.dtype not in (*INTEGERS, FLOAT32) or not (is_number or isinstance(value, View)):
        return None
    value = context.graph.cast(value, x.dtype) if isinstance(value, View) else full(context.graph, value, x.dtype)
    if isinstance(index, View):
        return _where_masked(context, x, index, value)
    return _where_sliced(context, x, list(index) if isinstance(index, tuple) else [index], value)
