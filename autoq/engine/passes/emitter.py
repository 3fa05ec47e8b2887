"""Replaces operations by native ones, and puts in the copies that give those the layouts that they need."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

from autoq.engine.ir.dtypes import FLOAT32
from autoq.engine.ir.graph import Graph
from autoq.engine.ir.native_ops import MAP_AXES
from autoq.engine.ir.native_tensors import MOVE_AXES, Map, MapOperation, Move, Piece
from autoq.engine.ir.ops import Copy, Op
from autoq.engine.ir.sizes import hint, product
from autoq.engine.ir.views import View, merged_axes
from autoq.engine.passes.target import Target

Rule = Callable[["Emitter", Any], Op | None]  # None leaves the operation as it is


def in_map_axes(views: Sequence[View], out: View) -> tuple[list[View], View] | None:
    """Views of `out`'s shape as a Map takes them: in `out`'s memory order, with its tokens or pixels as the rows."""
    axes = [axis for axis in out.order if out.shape[axis] != 1]
    arranged = [view.permuted(axes) for view in (out, *views)]
    if len(axes) > MAP_AXES:
        arranged = merged_axes(arranged)
    rank = arranged[0].rank
    if rank > MAP_AXES:
        return None
    arranged = [view.with_rank(1) for view in arranged]
    if rank < 4:  # a row has two axes, which only a token's heads need
        arranged = [view.with_axis(view.rank - 1) for view in arranged]
    out, *operands = (view.with_rank(MAP_AXES) for view in arranged)
    return operands, out


def _in_move_axes(piece: Piece, place: View) -> tuple[Piece, View] | None:
    """In the place's memory order, but with the source's adjacent values along one of the last two axes."""
    x = piece.values
    x = replace(x, strides=tuple(-step if axis in piece.flipped else step for axis, step in enumerate(x.strides)))
    place, x = merged_axes([view.permuted(place.order) for view in (place, x)])
    if place.rank > MOVE_AXES:
        return None
    place, x = place.with_rank(MOVE_AXES), x.with_rank(MOVE_AXES)
    *outer, last = range(MOVE_AXES)
    if x.strides[last] not in (-1, 0, 1):
        outer.sort(key=lambda axis: x.strides[axis] == 1 and x.shape[axis] != 1)
        place, x = place.permuted([*outer, last]), x.permuted([*outer, last])
    flipped = tuple(axis for axis, step in enumerate(x.strides) if hint(step) < 0)
    forwards = tuple(-step if axis in flipped else step for axis, step in enumerate(x.strides))
    return Piece(replace(x, strides=forwards), flipped), place


def moving(pieces: Sequence[Piece], places: Sequence[View]) -> Move | None:
    """None if a piece has too many axes."""
    arranged = [both for piece, place in zip(pieces, places, strict=True) if (both := _in_move_axes(piece, place))]
    if len(arranged) < len(pieces) or places[0].dtype.itemsize > 8:
        return None
    return Move(pieces=tuple(piece for piece, _ in arranged), out=tuple(place for _, place in arranged))


def copying(x: View, out: View) -> Map | Move | None:
    """A Map where that serves, since it can take in an activation and skip rows."""
    if x.dtype == FLOAT32 and sum(size != 1 for size in out.shape) <= MAP_AXES:
        arranged = in_map_axes([x], out)
        if arranged and arranged[0][0].strides[-1] in (0, 1):
            return Map(operation=MapOperation.COPY, operands=tuple(arranged[0]), out=arranged[1])
    return moving([Piece(x)], [out])


class Emitter:
    def __init__(self, graph: Graph, target: Target) -> None:
        self.graph = graph
        self.guards = graph.guards
        self.target = target
        self.absorbed: set[Op] = set()  # later operations whose results a rule has written already
        self._ops: list[Op] = []

    def lowered(self, rules: Mapping[type[Op], Rule]) -> list[Op]:
        for op in self.graph.ops:
            if op in self.absorbed:
                continue
            rule = None if op.in_torch else rules.get(type(op))
            self.add((rule and rule(self, op)) or op)
        return self._ops

    def add(self, op: Op) -> None:
        self._ops.append(op)

    def copy(self, x: View, order: Sequence[int] | None = None) -> View:
        out = View.new(x.dtype, x.shape, order)
        native = copying(x, out) if self.target.native else None
        self.add(native or Copy(x=x, out=out, in_torch=True))
        return out

    def with_adjacent_columns(self, x: View) -> View:
        return x if x.has_adjacent_columns() else self.copy(x)

    def matrix(self, x: View) -> View:
        """As [rows, the last axis]."""
        width = self.guards.fixed(x.shape[-1])
        shape = product(x.shape[:-1]), width
        matrix = x.reshaped(shape, self.guards) if x.has_adjacent_columns() else None
        if matrix is None:
            return View(self.copy(x).buffer, shape, (width, 1))
        return matrix
