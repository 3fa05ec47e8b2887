"""Lowers flips, rolls, pads, concatenations and gathers, for values of any type."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

from autoq.engine.ir.dtypes import FLOAT32
from autoq.engine.ir.native_tensors import MOST_INDICES, TAKE_AXES, Index, Move, Piece, Take
from autoq.engine.ir.ops import Concat, Gather, Op, Pad
from autoq.engine.ir.sizes import Int
from autoq.engine.ir.tensor_ops import Flip, GatherAlong, Roll
from autoq.engine.ir.views import View, merged_axes
from autoq.engine.passes.emitter import Emitter, Rule, moving
from autoq.engine.passes.products import picked_product

_MOST_PIECES = 27  # a border on each side of three axes


class _Run(NamedTuple):
    """A stretch of one axis of a result, and where along the source's axis its values start."""

    length: Int
    source: Int
    step: int = 1  # 0 repeats one value, and -1 takes them in reverse


def _in_runs(x: View, runs: Mapping[int, Sequence[_Run]], out: View) -> Move | None:
    """Each of these axes of the result is its runs, one after another."""
    both = [(Piece(x), out)]
    for axis, along in runs.items():
        whole, both = both, []
        start: Int = 0
        for length, source, step in (run for run in along if run.length != 0):
            for (values, flipped), place in whole:
                part = values.narrowed(axis, source, length, abs(step))
                both.append(
                    (Piece(part, (*flipped, axis) if step < 0 else flipped), place.narrowed(axis, start, length))
                )
            start += length
        if len(both) > _MOST_PIECES:
            return None
    return moving([piece for piece, _ in both], [place for _, place in both])


def _flip(emit: Emitter, op: Flip) -> Move | None:
    return moving([Piece(op.x, op.axes)], [op.out])


def _roll(emit: Emitter, op: Roll) -> Move | None:
    axes = enumerate(zip(op.shifts, op.out.shape, strict=True))
    runs = {axis: [_Run(shift, size - shift), _Run(size - shift, 0)] for axis, (shift, size) in axes}
    return _in_runs(op.x, runs, op.out)


def _pad_with_number(emit: Emitter, op: Pad) -> Move | None:
    """Each border spans what the borders before it have left."""
    if op.out.dtype != FLOAT32:
        return None
    borders = []
    inside = op.out
    for axis, (before, after) in enumerate(zip(op.before, op.after, strict=True), op.x.rank - len(op.before)):
        size = op.x.shape[axis]
        borders += [inside.narrowed(axis, 0, before), inside.narrowed(axis, before + size, after)]
        inside = inside.narrowed(axis, before, size)
    borders = [border for border in borders if 0 not in border.shape]
    fills = [Piece(View.of_number(op.value).broadcast(border.shape, emit.guards)) for border in borders]
    return moving([Piece(op.x), *fills], [inside, *borders])


def _pad(emit: Emitter, op: Pad) -> Move | None:
    if op.mode in ("zeros", "constant"):
        return _pad_with_number(emit, op)
    if not op.has_enough_values(emit.guards):
        return None
    runs = {}
    for axis, (before, after) in enumerate(zip(op.before, op.after, strict=True), op.x.rank - len(op.before)):
        size = op.x.shape[axis]
        if op.mode == "replicate":
            first, last = _Run(before, 0, step=0), _Run(after, size - 1, step=0)
        elif op.mode == "reflect":
            first, last = _Run(before, 1, step=-1), _Run(after, size - 1 - after, step=-1)
        else:
            first, last = _Run(before, size - before), _Run(after, 0)
        runs[axis] = [first, _Run(size, 0), last]
    return _in_runs(op.x, runs, op.out)


def _concatenate(emit: Emitter, op: Concat) -> Move | None:
    places = []
    start: Int = 0
    for part in op.parts:
        places.append(op.out.narrowed(op.axis, start, part.shape[op.axis]))
        start += part.shape[op.axis]
    return moving([Piece(part) for part in op.parts], places)


def _take(x: View, starts: View, indices: Sequence[Index], wraps: bool, out: View) -> Take | None:
    """`starts` is where each result is if all its indices are 0. It and the indices have the shape of `out`."""
    views = out, starts, *(index.values for index in indices)
    out, starts, *values = merged_axes([view.permuted(out.order) for view in views])
    if out.rank > TAKE_AXES or len(indices) > MOST_INDICES:
        return None
    arranged = [index._replace(values=view.with_rank(TAKE_AXES)) for index, view in zip(indices, values, strict=True)]
    strides = starts.with_rank(TAKE_AXES).strides
    return Take(x=x, strides=strides, indices=tuple(arranged), wraps=wraps, out=out.with_rank(TAKE_AXES))


def _gather(emit: Emitter, op: Gather) -> Take | None:
    x, shape, count = op.x, op.out.shape, len(op.indices)
    sliced = x.rank - count
    indices = []
    for axis, values in enumerate(op.indices):
        for _ in range(sliced):
            values = values.with_axis(values.rank)
        indices.append(Index(values.broadcast(shape, emit.guards), x.shape[axis], x.strides[axis]))
    starts = replace(x, shape=shape, strides=(0,) * (len(shape) - sliced) + x.strides[count:])
    return _take(x, starts, indices, op.wraps, op.out)


def _gather_along(emit: Emitter, op: GatherAlong) -> Op | None:
    x = op.x
    starts = replace(x, shape=op.out.shape, strides=(*x.strides[:-1], 0))
    return picked_product(emit, op) or _take(x, starts, [Index(op.indices, x.shape[-1], x.strides[-1])], False, op.out)


RULES: Mapping[type[Op], Rule] = {
    Flip: _flip,
    Roll: _roll,
    Pad: _pad,
    Concat: _concatenate,
    Gather: _gather,
    GatherAlong: _gather_along,
}
