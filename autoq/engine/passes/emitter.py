"""Replaces operations by native ones, and puts in the copies that give those the layouts that they need."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from autoq.engine.ir.dtypes import FLOAT32
from autoq.engine.ir.graph import Graph
from autoq.engine.ir.native_ops import MAP_AXES
from autoq.engine.ir.native_tensors import Map, MapOperation
from autoq.engine.ir.ops import Copy, Op
from autoq.engine.ir.sizes import product
from autoq.engine.ir.views import View
from autoq.engine.passes.target import Target

Rule = Callable[["Emitter", Any], Op | None]  # None leaves the operation as it is


def in_map_axes(views: Sequence[View], out: View) -> tuple[list[View], View] | None:
    """Views of `out`'s shape as a Map takes them: in `out`'s memory order, with its tokens or pixels as the rows."""
    axes = [axis for axis in out.order if out.shape[axis] != 1]
    if len(axes) > MAP_AXES:
        return None
    arranged = [view.permuted(axes) for view in (*views, out)]
    if not axes:
        arranged = [view.with_axis(0) for view in arranged]
    # A row has two axes. A transposing copy needs both, and so do a token's heads.
    transposes = any(view.strides[-1] not in (0, 1) for view in arranged)
    if len(axes) < 2 or (len(axes) < 4 and not transposes):
        arranged = [view.with_axis(view.rank - 1) for view in arranged]
    while arranged[0].rank < MAP_AXES:
        arranged = [view.with_axis(0) for view in arranged]
    return arranged[:-1], arranged[-1]


class Emitter:
    def __init__(self, graph: Graph, target: Target) -> None:
        self.graph = graph
        self.guards = graph.guards
        self.target = target
        self._ops: list[Op] = []

    def lowered(self, rules: Mapping[type[Op], Rule]) -> list[Op]:
        for op in self.graph.ops:
            rule = None if op.in_torch else rules.get(type(op))
            self.add((rule and rule(self, op)) or op)
        return self._ops

    def add(self, op: Op) -> None:
        self._ops.append(op)

    def copy(self, x: View, order: Sequence[int] | None = None) -> View:
        out = View.new(x.dtype, x.shape, order)
        if self.target.native and x.dtype == FLOAT32 and (arranged := in_map_axes([x], out)):
            self.add(Map(operation=MapOperation.COPY, operands=tuple(arranged[0]), out=arranged[1]))
        else:
            self.add(Copy(x=x, out=out, in_torch=True))
        return out

    def with_adjacent_columns(self, x: View) -> View:
        return x if x.has_adjacent_columns() else self.copy(x)

    def matrix(self, x: View, dense: bool = False) -> View:
        """As [rows, the last axis]. With `dense`, the rows too are adjacent."""
        width = self.guards.fixed(x.shape[-1])
        shape = product(x.shape[:-1]), width
        matrix = x.reshaped(shape, self.guards) if x.has_adjacent_columns() else None
        if matrix is None or (dense and matrix.strides[0] != width):
            return View(self.copy(x).buffer, shape, (width, 1))
        return matrix
