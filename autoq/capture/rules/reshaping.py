"""Rules for the functions that only look at a tensor in another way, or put its values in other places."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from autoq.capture.rules.registry import Context, Predicted, rule
from autoq.capture.tensors import Sharing
from autoq.engine.ir.dtypes import FLOAT32, INT32, INT64
from autoq.engine.ir.ops import Concat, Gather, Pad
from autoq.engine.ir.sizes import Guards, Int, Size, hint, product
from autoq.engine.ir.views import Shape, View, broadcast_shape, dense_strides

TOKENS_FIRST = (2, 0, 1, 3)  # a key-value cache in this order can grow in place


def listed(sizes: Sequence[Any]) -> tuple[Any, ...]:
    """torch takes sizes one by one, or in one sequence."""
    if len(sizes) == 1 and isinstance(sizes[0], tuple | list):
        return tuple(sizes[0])
    return tuple(sizes)


def are_sizes(values: Sequence[Any]) -> bool:
    return all(type(value) in (int, Size) for value in values)


def _completed(guards: Guards, sizes: Sequence[Int], total: Int) -> Shape:
    """With the size that -1 stands for."""
    if not are_sizes(sizes):
        raise TypeError
    known = product(size for size in sizes if size != -1)
    shape = tuple(total // known if size == -1 else size for size in sizes)
    guards.equal(product(shape), total)
    return shape


def reshaped(context: Context, x: View, shape: Shape) -> View:
    return x.reshaped(shape, context.guards) or View(context.graph.copy(x).buffer, shape, dense_strides(shape))


def moved_last(x: View, dim: int) -> tuple[View, list[int]]:
    """With that axis last, and the permutation that puts it back."""
    axes = list(range(x.rank))
    axes.append(axes.pop(dim))
    return x.permuted(axes), [axes.index(axis) for axis in range(x.rank)]


@rule(Tensor.view)
@rule("reshape", sharing=Sharing.BY_LAYOUT)
def _reshape(context: Context, x: View, *sizes: Any, shape: Any = None) -> View:
    return reshaped(context, x, _completed(context.guards, listed(sizes or [shape]), product(x.shape)))


@rule("view_as")
@rule("reshape_as", sharing=Sharing.BY_LAYOUT)
def _reshape_as(context: Context, x: View, other: View) -> View:
    return _reshape(context, x, other.shape)


@rule("flatten", "ravel", sharing=Sharing.BY_LAYOUT)
def _flatten(context: Context, x: View, start_dim: int = 0, end_dim: int = -1) -> View:
    start, stop = start_dim % x.rank, end_dim % x.rank + 1
    return _reshape(context, x, (*x.shape[:start], product(x.shape[start:stop]), *x.shape[stop:]))


@rule("unflatten")
def _unflatten(context: Context, x: View, dim: int, sizes: Sequence[Int]) -> View:
    dim %= x.rank
    return _reshape(context, x, (*x.shape[:dim], *_completed(context.guards, sizes, x.shape[dim]), *x.shape[dim + 1 :]))


@rule(torch.unsqueeze, Tensor.unsqueeze)
def _unsqueeze(context: Context, x: View, dim: int) -> View:
    return x.with_axis(dim % (x.rank + 1))


@rule(torch.squeeze, Tensor.squeeze)
def _squeeze(context: Context, x: View, dim: int | None = None) -> View:
    axes = range(x.rank) if dim is None else [dim % x.rank]
    dropped = [axis for axis in axes if context.guards.equal(x.shape[axis], 1)]
    return x.permuted([axis for axis in range(x.rank) if axis not in dropped])


@rule("permute")
def _permute(context: Context, x: View, *axes: Any, dims: Any = None) -> View:
    return x.permuted(listed(axes or [dims]))


@rule("transpose", "swapaxes", "swapdims")
def _transpose(context: Context, x: View, dim0: int, dim1: int) -> View:
    axes = list(range(x.rank))
    axes[dim0], axes[dim1] = axes[dim1], axes[dim0]
    return x.permuted(axes)


@rule("movedim", "moveaxis")
def _movedim(context: Context, x: View, source: int, destination: int) -> View:
    axes = list(range(x.rank))
    axes.insert(destination % x.rank, axes.pop(source))
    return x.permuted(axes)


@rule("t", Tensor.T.__get__)  # type: ignore[attr-defined]
def _reversed(context: Context, x: View) -> View:
    return x.permuted(range(x.rank)[::-1])


@rule(Tensor.mT.__get__)  # type: ignore[attr-defined]
def _matrix_transpose(context: Context, x: View) -> View:
    return _transpose(context, x, -2, -1)


@rule("expand", "broadcast_to")
def _expand(context: Context, x: View, *given: Any) -> View | None:
    sizes = listed(given)
    if not are_sizes(sizes):
        return None
    shape = [x.shape[axis] if sizes[axis] == -1 else sizes[axis] for axis in range(-len(sizes), 0)]
    return x.broadcast(shape, context.guards)


@rule("expand_as")
def _expand_as(context: Context, x: View, other: View) -> View:
    return x.broadcast(other.shape, context.guards)


def _slice_end(guards: Guards, end: Int, size: Int) -> Int:
    """As Python has it: from the back if it is negative, and within the size."""
    if guards.at_most(0, end):
        return end if guards.at_most(end, size) else size
    return size + end if guards.at_most(0, size + end) else 0


def _sliced(guards: Guards, x: View, axis: int, index: slice) -> View:
    size, step = x.shape[axis], guards.fixed(1 if index.step is None else index.step)
    start = 0 if index.start is None else _slice_end(guards, index.start, size)
    stop = size if index.stop is None else _slice_end(guards, index.stop, size)
    length = (stop - start + step - 1) // step
    return x.narrowed(axis, start, length, step) if guards.at_most(1, length) else x.narrowed(axis, 0, 0)


def _selected(guards: Guards, x: View, axis: int, index: Int) -> View:
    place = index if guards.at_most(0, index) else x.shape[axis] + index
    guards.at_most(0, place)
    guards.at_most(place + 1, x.shape[axis])
    return x.narrowed(axis, place, 1).without(axis)


def indexed(guards: Guards, x: View, index: Any) -> View | None:
    """None unless the index is of numbers, slices, None and an ellipsis."""
    items = index if isinstance(index, tuple) else (index,)
    unnamed = x.rank - sum(item is not None and item is not ... for item in items)
    axis = 0
    for item in items:
        if item is ...:
            axis += unnamed
        elif item is None:
            x = x.with_axis(axis)
            axis += 1
        elif are_sizes([item]):
            x = _selected(guards, x, axis, item)
        elif isinstance(item, slice) and are_sizes([p for p in (item.start, item.stop, item.step) if p is not None]):
            x = _sliced(guards, x, axis, item)
            axis += 1
        else:
            return None
    return x


def _gathered(context: Context, x: View, items: tuple[Any, ...]) -> View | None:
    """For an index with tensors in it. torch takes the slices and numbers first, and then gathers."""
    indices = tuple(item for item in items if isinstance(item, View))
    if any(view.dtype not in (INT32, INT64) or view.rank == 0 for view in indices):
        return None
    sliced = indexed(context.guards, x, tuple(slice(None) if isinstance(item, View) else item for item in items))
    if sliced is None or sliced.is_empty():
        return None
    axes = []
    axis = 0
    for item in items:
        if isinstance(item, View):
            axes.append(axis)
        if item is ...:
            axis += x.rank - sum(other is not None and other is not ... for other in items)
        elif not are_sizes([item]):
            axis += 1
    sliced = sliced.permuted(axes + [other for other in range(sliced.rank) if other not in axes])
    shape = broadcast_shape([view.shape for view in indices], context.guards)
    # The indices' axes take the place of those that they index if these are neighbours, and otherwise come first.
    before = axes[0] if axes[-1] - axes[0] + 1 == len(axes) else 0
    rank = len(shape) + sliced.rank - len(axes)
    order = [*range(len(shape), len(shape) + before), *range(len(shape)), *range(len(shape) + before, rank)]
    out = View.new(x.dtype, (*shape, *sliced.shape[len(axes) :]), order)
    return context.graph.add(Gather(x=sliced, indices=indices, out=out)).permuted(order)


@rule(Tensor.__getitem__)
def _getitem(context: Context, x: View, index: Any) -> View | None:
    items = index if isinstance(index, tuple) else (index,)
    if any(isinstance(item, View) for item in items):
        return _gathered(context, x, items)
    return indexed(context.guards, x, index)


@rule("select")
def _select(context: Context, x: View, dim: int, index: Int) -> View | None:
    return _selected(context.guards, x, dim % x.rank, index) if are_sizes([index]) else None


@rule("narrow")
def _narrow(context: Context, x: View, dim: int, start: Int, length: Int) -> View | None:
    guards = context.guards
    if not (are_sizes([start, length]) and guards.at_most(0, start) and guards.at_most(start + length, x.shape[dim])):
        return None
    return x.narrowed(dim, start, length)


@rule("split", "split_with_sizes")
def _split(context: Context, x: View, split_size_or_sections: Any, dim: int = 0) -> list[View] | None:
    sizes, total = split_size_or_sections, x.shape[dim]
    if are_sizes([sizes]):
        count = context.guards.fixed((total + sizes - 1) // sizes)
        sizes = [sizes] * (count - 1) + [total - sizes * (count - 1)]
    if not (are_sizes(sizes) and context.guards.equal(sum(sizes), total)):
        return None
    return [x.narrowed(dim, sum(sizes[:place]), size) for place, size in enumerate(sizes)]


@rule("chunk")
def _chunk(context: Context, x: View, chunks: int, dim: int = 0) -> list[View] | None:
    return _split(context, x, (x.shape[dim] + chunks - 1) // chunks, dim)


@rule("unbind")
def _unbind(context: Context, x: View, dim: int = 0) -> list[View]:
    count = context.guards.fixed(x.shape[dim])
    return [x.narrowed(dim, place, 1).without(dim % x.rank) for place in range(count)]


@rule("contiguous", sharing=Sharing.BY_LAYOUT)
@rule("clone", "detach", "cpu", "to", "type", "type_as", "float", "double", "half", "bfloat16", "long", "int", "bool")
def _convert(context: Context, x: View, *args: Any, **kwargs: Any) -> View:
    """Only the type matters: no operation changes a buffer, and the compiler picks the layouts."""
    return context.graph.cast(x, context.dtype)


@rule(torch.dropout, F.dropout, F.dropout1d, F.dropout2d, F.dropout3d, F.alpha_dropout, is_pure=False)
def _dropout(context: Context, x: View, p: float = 0.5, training: bool = True, inplace: bool = False) -> View | None:
    return None if training and p else x


def concatenated(context: Context, parts: Sequence[View], axis: int, order: Sequence[int] | None) -> View:
    for part in parts[1:]:
        context.guards.match(part.without(axis).shape, parts[0].without(axis).shape)
    shape = list(parts[0].shape)
    shape[axis] = sum(part.shape[axis] for part in parts)
    return context.graph.add(Concat(parts=tuple(parts), axis=axis, out=View.new(parts[0].dtype, shape, order)))


@rule("cat", "concat", "concatenate")
def _cat(context: Context, tensors: Sequence[View], dim: int = 0) -> View | None:
    guards = context.guards
    parts = [part for part in tensors if part.shape != (0,) and not guards.equal(part.shape[dim], 0)]
    if any(part.dtype != context.dtype for part in parts):
        return None
    axis = dim % parts[0].rank
    order: Sequence[int] | None = None if parts[-1].is_broadcast() else parts[-1].order
    if (len(parts), parts[0].rank, axis) == (2, 4, 2):
        order = TOKENS_FIRST
    return concatenated(context, parts, axis, order)


@rule(F.pad)
def _pad(context: Context, x: View, pad: Sequence[Int], mode: str = "constant", value: Any = None) -> Any:
    if not are_sizes(pad):
        return None
    if context.guards.match(pad, [0] * len(pad)):
        return x
    before, after = tuple(pad[0::2][::-1]), tuple(pad[1::2][::-1])
    kept = x.rank - len(before)
    shape = (*x.shape[:kept], *map(sum, zip(x.shape[kept:], before, after, strict=True)))
    crops = min(map(hint, pad)) < 0
    if not isinstance(value, int | float | None) or (crops and mode != "constant") or (value and x.dtype != FLOAT32):
        return Predicted(shape)
    widths = []
    for axis, ends in enumerate(zip(before, after, strict=True), kept):
        start, end = (0 if context.guards.at_most(0, width) else -width for width in ends)
        if not context.guards.at_most(start + end + 1, x.shape[axis]):
            return Predicted(shape)
        x = x.narrowed(axis, start, x.shape[axis] - start - end)
        widths.append((ends[0] + start, ends[1] + end))
    before, after = zip(*widths, strict=True)
    mode = "zeros" if mode == "constant" and not value else mode
    out = View.new(x.dtype, shape, None if x.is_broadcast() else x.order)
    return context.graph.add(Pad(x=x, before=before, after=after, mode=mode, value=float(value or 0), out=out))
