"""Finds rotary embeddings, written as x * cos + cat(-second half of x, first half of x) * sin."""

from autoq.engine.ir.graph import Graph
from autoq.engine.ir.ops import Concat, Elementwise, Function, Op, Rotate
from autoq.engine.ir.views import View
from autoq.engine.passes.target import Target


def _view_operands(graph: Graph, value: object, function: Function) -> list[View] | None:
    """If the value is this function of views alone, and nothing else reads it."""
    op = graph.private_source(value, Elementwise)
    return op.reads if op and op.function is function and len(op.reads) == len(op.operands) else None


def _rotation(graph: Graph, straight: object, turned: object, out: View) -> Rotate | None:
    first_product = _view_operands(graph, straight, Function.MULTIPLY)
    second_product = _view_operands(graph, turned, Function.MULTIPLY)
    if not (first_product and second_product):
        return None
    (x, cos), (swapped, sin) = first_product, second_product
    joined = graph.private_source(swapped, Concat)
    if not joined or len(joined.parts) != 2 or joined.axis != x.rank - 1 or x.shape != out.shape:
        return None
    half = x.shape[-1] // 2
    negated = _view_operands(graph, joined.parts[0], Function.NEGATE)
    if 2 * half != x.shape[-1] or negated != [x.narrowed(-1, half, half)] or joined.parts[1] != x.narrowed(-1, 0, half):
        return None
    return Rotate(x=x, cos=cos, sin=sin, out=out)


def find_rotations(graph: Graph, target: Target) -> list[Op]:
    def rewritten(op: Op) -> Op:
        if not (isinstance(op, Elementwise) and op.function is Function.ADD):
            return op
        a, b = op.operands
        return _rotation(graph, a, b, op.out) or _rotation(graph, b, a, op.out) or op

    return [rewritten(op) for op in graph.ops]
