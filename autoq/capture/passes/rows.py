"""Skips the tokens that nothing reads: all but one in a classifier's last block, and padding.

A demand says which tokens of a buffer are read. It passes backwards through every step that treats tokens one by one.
What is skipped keeps its place in memory, and holds anything.
"""

import math
from dataclasses import replace
from typing import Any, NamedTuple

import torch

from autoq.capture.graph import Graph, Step
from autoq.capture.passes.lowering import after_layers
from autoq.capture.passes.target import Target
from autoq.capture.sizes import Guards, Int, hint, product
from autoq.capture.steps import MOST_DEMANDS, Attention, Linear, Lookup, Map, Mask, Normalize, Select
from autoq.capture.views import Buffer, View


class _Demand(NamedTuple):
    batch: Int
    tokens: Int
    parts: tuple[Any, ...]  # masks, and spans of tokens


Demand = _Demand | None  # None for everything


def _union(a: Demand, b: Demand) -> Demand:
    if a is None or b is None or a[:2] != b[:2]:
        return None
    parts = tuple(sorted(dict.fromkeys(a.parts + b.parts), key=repr))
    return a._replace(parts=parts) if len(parts) <= MOST_DEMANDS else None


def _last(view: View) -> Int:
    return view.offset + sum((size - 1) * stride for size, stride in zip(view.shape, view.strides, strict=True))


def _touched(view: View, guards: Guards) -> Demand:
    """The tokens that a view reaches, if it reaches the same few of each sequence."""
    if len(view.buffer.shape) < 3:
        return None
    batch, tokens, *rest = view.buffer.shape
    width = product(rest)
    one = view.permuted([axis for axis in range(view.rank) if view.strides[axis] != tokens * width])
    start, stop = view.offset // width, _last(one) // width + 1
    few = hint(stop - start) < hint(tokens) and isinstance(stop - start, int) and hint(stop) <= hint(tokens)
    return _Demand(batch, tokens, ((start, stop),)) if few and guards.at_most(stop, tokens) else None


def _is_by_row(view: View, axes: int, demand: _Demand) -> bool:
    """Whether the view's first axes count the buffer's tokens, and its others stay within a token."""
    rows = demand.batch * demand.tokens
    flat = view.reshaped((rows, *view.shape[axes:])) if product(view.shape[:axes]) == rows else None
    if flat is None or flat.strides[0] * rows != view.buffer.size:
        return False
    room = flat.strides[0] - _last(flat.without(0))
    return isinstance(room, int) and room > 0


def _row_axes(step: Step, demand: _Demand) -> int:
    """How many of its views' axes count tokens; 0 if it cannot be limited to those."""
    if isinstance(step, Map):
        return 3 * (product(step.out.shape[:3]) == demand.batch * demand.tokens)
    if isinstance(step, Normalize):
        return not step.ranges and step.x.shape[0] == demand.batch * demand.tokens
    tokenwise = isinstance(step, Lookup) or (isinstance(step, Linear) and not (step.in_torch or step.geometry.dims))
    return tokenwise and step.out.shape[0] == demand.batch * demand.tokens


class _Analysis:
    def __init__(self, graph: Graph) -> None:
        self.guards, self.late = graph.guards, after_layers(graph)
        self.demands: dict[Buffer, Demand] = {}
        self.selects: dict[_Demand, Select] = {}
        for view in graph.outputs:
            self.read(view)

    def read(self, view: View, demand: Demand = None, axes: int = 0) -> None:
        passes = demand and _is_by_row(view, axes, demand)
        own = demand if passes else _touched(view, self.guards)
        self.demands[view.buffer] = _union(own, self.demands.get(view.buffer, own))

    def select(self, demand: _Demand) -> tuple[View, View]:
        if demand not in self.selects:
            batch, tokens, parts = demand
            out = View.new(torch.int64, (batch, 2)), View.new(torch.int64, (batch * tokens + 1,))
            self.selects[demand] = Select(demands=parts, batch=batch, tokens=tokens, out=out)
        return self.selects[demand].out

    def _attention(self, step: Attention, wanted: Demand) -> Attention:
        batch, _, queries, _ = step.q.shape
        wanted = wanted if wanted and wanted[:2] == (batch, queries) else None
        # With a finite fill and a second mask, a query may end up weighing the keys that the first one hides.
        alone = len(step.masks) == 1 and not step.causal
        masks = [mask for mask in step.masks if alone or (mask.fill == -math.inf and mask is step.masks[-1])]
        masks = [m for m in masks if m.values.buffer not in self.late and (m.masking == "adds" or m.fill <= -1e9)]
        seen = _Demand(batch, step.k.shape[2], (masks[0],)) if masks else None
        for view, demand in (step.q, wanted), (step.k, seen), (step.v, seen):
            self.read(view.permuted((0, 2, 1, 3)), demand, 2)
        for mask in step.masks:
            self.read(mask.values)
        return replace(step, query_spans=wanted and self.select(wanted)[0], key_spans=seen and self.select(seen)[0])

    def _masking(self, step: Map) -> Map | None:
        """A step that hides whole tokens, as mean pooling does, reads only the others."""
        orders = {"times": (step.operands, step.operands[::-1]), "fill": (step.operands,)}
        for x, mask, *rest in orders.get(step.operation, ()):
            first, batch, tokens, line, _ = mask.shape
            if first == line == 1 and mask.strides[2::2] == (1, 0) and mask.buffer not in self.late:
                values = mask.permuted((1, 0, 3, 2))
                demand = _Demand(batch, tokens, (Mask(values, "fills" if rest else "scales", -math.inf),))
                for view in x, mask, *rest:
                    self.read(view, demand if view is x else None, 3)
                return step if rest else replace(step, operation="mask", operands=(x, mask))
        return None

    def limited(self, step: Step) -> Step:
        wanted, *others = [self.demands[buffer] for buffer in step.writes if buffer in self.demands] or [None]
        for other in others:
            wanted = _union(wanted, other)
        if isinstance(step, Attention):
            return self._attention(step, wanted)
        axes = _row_axes(step, wanted) if wanted else 0
        if not axes and isinstance(step, Map) and (masking := self._masking(step)):
            return masking
        for view in step.reads:
            self.read(view, wanted if axes else None, axes)
        return replace(step, chosen=self.select(wanted)[1]) if axes and wanted else step  # type: ignore[call-arg]


def skip_unread_rows(graph: Graph, target: Target) -> list[Step]:

    if target.library is None:
        return graph.steps
    analysis = _Analysis(graph)
    steps = [analysis.limited(step) for step in reversed(graph.steps)][::-1]
    return _in_order([*analysis.selects.values(), *steps])


def _in_order(steps: list[Step]) -> list[Step]:
    """In their order, but with each after the steps that it reads from."""
    producer = {buffer: step for step in steps for buffer in step.writes}
    placed: dict[Step, None] = {}

    def place(step: Step) -> None:
        if step not in placed:
            for view in step.reads:
                if view.buffer in producer:
                    place(producer[view.buffer])
            placed[step] = None

    for step in steps:
        place(step)
    return list(placed)
