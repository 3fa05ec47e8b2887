"""Rules for the functions that repeat, reorder or gather values."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from autoq.capture.rules.registry import Context, rule
from autoq.capture.rules.reshaping import are_sizes, concatenated, listed, moved_last, reshaped
from autoq.engine.ir.dtypes import INT32, INT64
from autoq.engine.ir.ops import Copy, Gather
from autoq.engine.ir.sizes import Guards, Int, hint, product
from autoq.engine.ir.tensor_ops import Flip, GatherAlong, Roll
from autoq.engine.ir.views import View, channels_last


def _like(x: View) -> View:
    return View.new(x.dtype, x.shape, None if x.is_broadcast() else x.order)


@rule("flip")
def _flip(context: Context, x: View, *axes: Any, dims: Any = None) -> View:
    flipped = tuple(sorted(axis % x.rank for axis in listed(axes or [dims])))
    return context.graph.add(Flip(x=x, axes=flipped, out=_like(x)))


@rule("roll")
def _roll(context: Context, x: View, shifts: Any, dims: Any = None) -> View | None:
    given = listed([shifts])
    if not are_sizes(given):
        return None
    if dims is None:
        return reshaped(context, _rolled(context, reshaped(context, x, (product(x.shape),)), given), x.shape)
    totals: list[Int] = [0] * x.rank
    for axis, shift in zip(listed([dims]), given, strict=True):
        totals[axis] += shift
    return _rolled(context, x, totals)


def _remainder(guards: Guards, shift: Int, size: Int) -> Int:
    """A shift is nearly always within its axis, and then takes no quotient."""
    if isinstance(shift, int) and abs(shift) <= hint(size) and guards.at_most(abs(shift), size):
        return shift if shift >= 0 else size + shift
    return shift - shift // size * size


def _rolled(context: Context, x: View, shifts: Sequence[Int]) -> View:
    within = tuple(_remainder(context.guards, shift, size) for shift, size in zip(shifts, x.shape, strict=True))
    return context.graph.add(Roll(x=x, shifts=within, out=_like(x)))


@rule("repeat", "tile")
def _repeat(context: Context, x: View, *given: Any) -> View | None:
    """Each axis gets a new one before it, along which it is broadcast."""
    counts = listed(given)
    if not are_sizes(counts):
        return None
    counts = (1,) * (x.rank - len(counts)) + counts
    x = x.with_rank(len(counts))
    shape = tuple(size for pair in zip(counts, x.shape, strict=True) for size in pair)
    strides = tuple(step for stride in x.strides for step in (0, stride))
    repeated = View(x.buffer, shape, strides, x.offset)
    return reshaped(context, repeated, tuple(count * size for count, size in zip(counts, x.shape, strict=True)))


@rule("repeat_interleave")
def _repeat_interleave(context: Context, x: View, repeats: Any, dim: Any = None, output_size: Any = None) -> Any:
    if not are_sizes([repeats]):
        return None
    if dim is None:
        x, dim = reshaped(context, x, (product(x.shape),)), 0
    after = dim % x.rank + 1
    repeated = x.with_axis(after).broadcast((*x.shape[:after], repeats, *x.shape[after:]), context.guards)
    return reshaped(context, repeated, (*x.shape[: after - 1], x.shape[dim] * repeats, *x.shape[after:]))


@rule("stack")
def _stack(context: Context, tensors: Sequence[View], dim: int = 0) -> View | None:
    axis = dim % (tensors[0].rank + 1)
    if any(part.dtype != context.dtype for part in tensors):
        return None
    return concatenated(context, [part.with_axis(axis) for part in tensors], axis, order=None)


def _regrouped(context: Context, x: View, split: Sequence[Int], axes: Sequence[int], shape: Sequence[Int]) -> View:
    """Images whose axes are split, permuted and joined in pairs or threes. Channels that are last in memory stay so."""
    permuted = reshaped(context, x, tuple(split)).permuted(axes)
    out = View.new(x.dtype, shape, channels_last(4) if x.strides[1] == 1 else None)
    places = out.reshaped(permuted.shape)
    assert places
    written = context.graph.add(Copy(x=permuted, out=places))
    return out if written is places else reshaped(context, written, out.shape)


@rule("pixel_shuffle")
def _pixel_shuffle(context: Context, x: View, upscale_factor: int) -> View:
    factor = context.guards.fixed(upscale_factor)
    batch, channels, height, width = x.shape
    channels = context.guards.fixed(channels) // factor**2
    split = batch, channels, factor, factor, height, width
    return _regrouped(context, x, split, (0, 1, 4, 2, 5, 3), (batch, channels, height * factor, width * factor))


@rule("pixel_unshuffle")
def _pixel_unshuffle(context: Context, x: View, downscale_factor: int) -> View:
    factor = context.guards.fixed(downscale_factor)
    batch, channels, height, width = x.shape
    rows, columns = height // factor, width // factor
    context.guards.match((height, width), (rows * factor, columns * factor))
    split = batch, channels, rows, factor, columns, factor
    return _regrouped(context, x, split, (0, 1, 3, 5, 2, 4), (batch, channels * factor**2, rows, columns))


@rule("index_select")
def _index_select(context: Context, x: View, dim: int, index: View) -> View | None:
    if index.rank != 1 or index.dtype not in (INT32, INT64):
        return None
    axis = dim % x.rank
    first = [axis, *(other for other in range(x.rank) if other != axis)]
    out = View.new(x.dtype, (*x.shape[:axis], *index.shape, *x.shape[axis + 1 :]))
    gathered = context.graph.add(Gather(x=x.permuted(first), indices=(index,), wraps=False, out=out.permuted(first)))
    return gathered.permuted([first.index(other) for other in range(x.rank)])


@rule(F.embedding, is_pure=False)
def _embedding(
    context: Context,
    input: View,
    weight: View,
    padding_idx: int | None = None,
    max_norm: float | None = None,
    norm_type: float = 2.0,
    scale_grad_by_freq: bool = False,
    sparse: bool = False,
) -> View | None:
    """Of a table that is no layer, such as Marian's positions. With `max_norm` it writes to the table."""
    return _index_select(context, weight, 0, input) if max_norm is None else None


@rule(torch.gather, Tensor.gather)
def _gather(context: Context, input: View, dim: int, index: View, sparse_grad: bool = False) -> View | None:
    """Along the other axes, the index may be the shorter."""
    if input.rank != index.rank or index.rank == 0:
        return None
    (x, back), (indices, _) = moved_last(input, dim), moved_last(index, dim)
    for axis, size in enumerate(indices.shape[:-1]):
        if not context.guards.match([size], [x.shape[axis]]):
            context.guards.at_most(size, x.shape[axis])
            x = x.narrowed(axis, 0, size)
    out, _ = moved_last(View.new(x.dtype, index.shape), dim)
    return context.graph.add(GatherAlong(x=x, indices=indices, out=out)).permuted(back)
