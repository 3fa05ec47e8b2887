"""Moves work across a concatenation where that saves a pass over its values, as after a detector's heads."""

from collections.abc import Sequence
from dataclasses import replace

from autoq.engine.ir.activations import Activate
from autoq.engine.ir.graph import Graph
from autoq.engine.ir.ops import ApplyLayer, Concat, Copy, Op
from autoq.engine.ir.views import View
from autoq.engine.passes.target import Target


def _has_an_epilogue(graph: Graph, part: View) -> bool:
    """Whether it is all of a layer's result, and nothing else reads that."""
    is_private = isinstance(graph.writer.get(part.buffer), ApplyLayer) and len(graph.readers[part.buffer]) == 1
    return is_private and part.permuted(part.order).is_flat()


def concatenate_last(graph: Graph, target: Target) -> Sequence[Op]:
    """An activation goes before it, into the layers' epilogues, and a change of layout becomes part of it."""
    if not target.native:
        return graph.ops
    ops: list[Op] = []
    concats: dict[View, Concat] = {}  # those with one reader, by their results
    for op in graph.ops:
        concat = concats.get(op.x) if isinstance(op, Activate | Copy) and not op.in_torch else None
        if concat and isinstance(op, Copy):
            op = replace(concat, out=op.out)
        elif concat and isinstance(op, Activate) and all(_has_an_epilogue(graph, part) for part in concat.parts):
            activated = [replace(op, x=x, out=View.new(x.dtype, x.shape, x.order)) for x in concat.parts]
            ops += activated
            op = replace(concat, parts=tuple(each.out for each in activated), out=op.out)
        if isinstance(op, Concat) and not op.in_torch and len(graph.readers[op.out.buffer]) == 1:
            concats[op.out] = op
        ops.append(op)
    return ops
