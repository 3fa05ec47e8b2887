"""Lowers what no epilogue has taken in: elementwise operations here, and copies, products and reductions beside it."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import cast

from autoq.engine.ir.activations import Activate, Activation
from autoq.engine.ir.dtypes import FLOAT32
from autoq.engine.ir.graph import Graph
from autoq.engine.ir.native_ops import MAP_AXES
from autoq.engine.ir.native_tensors import Map, MapOperation, Move
from autoq.engine.ir.ops import Copy, Elementwise, Function, Op, Operand, Rotate, Where
from autoq.engine.ir.sizes import Size
from autoq.engine.ir.views import View, views_in
from autoq.engine.passes import copies, products, reductions
from autoq.engine.passes.emitter import Emitter, Rule, copying, in_map_axes
from autoq.engine.passes.target import Target

ARITHMETIC = {
    Function.ADD: MapOperation.ADD,
    Function.SUBTRACT: MapOperation.SUBTRACT,
    Function.MULTIPLY: MapOperation.TIMES,
    Function.DIVIDE: MapOperation.DIVIDE,
    Function.POWER: MapOperation.POWER,
    Function.MINIMUM: MapOperation.LOWER,
    Function.MAXIMUM: MapOperation.HIGHER,
    Function.CLAMP: MapOperation.CLAMPED,
    Function.ABS: MapOperation.ABSOLUTE,
    Function.SQRT: MapOperation.ROOT,
    Function.RSQRT: MapOperation.INVERSE_ROOT,
    Function.EXP: MapOperation.EXPONENTIAL,
    Function.LOG: MapOperation.LOGARITHM,
    Function.LOG1P: MapOperation.LOGARITHM_1P,
    Function.ERF: MapOperation.ERROR_FUNCTION,
    Function.SIN: MapOperation.SINE,
    Function.COS: MapOperation.COSINE,
    Function.FLOOR: MapOperation.FLOOR,
    Function.CEIL: MapOperation.CEILING,
    Function.ROUND: MapOperation.ROUND,
    Function.TRUNC: MapOperation.TRUNCATE,
    Function.SIGN: MapOperation.SIGNUM,
}


def _innermost(view: View) -> int | None:
    return next((axis for axis in reversed(view.order) if view.shape[axis] != 1), None)


def _map(
    emit: Emitter, operation: MapOperation, operands: Sequence[Operand], out: View, activation: Activation | None = None
) -> Map | None:
    if out.dtype != FLOAT32 or any(isinstance(operand, Size) for operand in operands):
        return None
    inner = _innermost(out)
    views = []
    for operand in operands:
        view = operand if isinstance(operand, View) else View.of_number(cast(float, operand))
        view = view.broadcast(out.shape, emit.guards)
        if inner is not None and view.strides[inner] not in (0, 1):
            view = emit.copy(view.unbroadcast(), out.order).broadcast(out.shape, emit.guards)
        views.append(view)
    arranged = in_map_axes(views, out) or in_map_axes([emit.copy(view, out.order) for view in views], out)
    assert arranged
    return Map(operation=operation, operands=tuple(arranged[0]), activation=activation, out=arranged[1])


def _activate(emit: Emitter, op: Activate) -> Map | None:
    return _map(emit, MapOperation.COPY, [op.x], op.out, op.activation)


def _copy(emit: Emitter, op: Copy) -> Map | Move | None:
    return copying(op.x, op.out)


def _simplest(op: Elementwise) -> tuple[Function, Sequence[Operand]]:
    """In the functions that a Map has. torch takes the same shortcuts for these powers."""
    x, *others = op.operands
    if op.function is Function.NEGATE:
        return Function.MULTIPLY, (x, -1)
    if op.function is Function.RECIPROCAL:
        return Function.DIVIDE, (1, x)
    if op.function is Function.POWER:
        powers: Mapping[Operand, tuple[Function, Sequence[Operand]]] = {
            2: (Function.MULTIPLY, (x, x)),
            -1: (Function.DIVIDE, (1, x)),
            0.5: (Function.SQRT, (x,)),
            -0.5: (Function.RSQRT, (x,)),
        }
        return powers.get(others[0], (op.function, op.operands))
    return op.function, op.operands


def _gated(emit: Emitter, op: Elementwise) -> Map | None:
    """An activation that no epilogue could take in, as of half a layer's result, times something else."""
    for gate, other in op.operands, op.operands[::-1]:
        source = emit.graph.private_source(gate, Activate)
        if source and gate != other and source.out.shape == op.out.shape and not source.activation.slopes:
            return _map(emit, MapOperation.GATED, [source.x, other], op.out, source.activation)
    return None


def _reshaping_copy(graph: Graph, operand: View, out: View) -> Copy | None:
    """The copy that makes this operand, if nothing else reads it and it has its values in the same places as `out`."""
    copy = graph.writer.get(operand.buffer)
    if not (isinstance(copy, Copy) and len(graph.readers[operand.buffer]) == 1 and copy.x.has_adjacent_columns()):
        return None
    if not (copy.out.is_flat() and out.is_flat() and operand.is_contiguous() and operand.offset == 0):
        return None
    return copy if graph.guards.match((*operand.shape, operand.buffer.size), (*out.shape, out.buffer.size)) else None


def _through_copy(graph: Graph, operands: Sequence[Operand], out: View) -> tuple[Sequence[Operand], View] | None:
    """An operand that was copied only to be reshaped is read from its source, and the others in the source's shape."""
    guards, views = graph.guards, views_in(operands)
    for operand in views:
        if copy := _reshaping_copy(graph, operand, out):
            split = {view: view.broadcast(out.shape, guards).reshaped(copy.x.shape, guards) for view in views}
            split[operand] = copy.x
            if all(split.values()):
                operands = [cast(View, split[each]) if isinstance(each, View) else each for each in operands]
                return operands, replace(copy.out, buffer=out.buffer)
    return None


def _arithmetic(emit: Emitter, op: Elementwise) -> Map | None:
    if op.function is Function.MULTIPLY and (gated := _gated(emit, op)):
        return gated
    function, operands = _simplest(op)
    if function not in ARITHMETIC or op.out.dtype != FLOAT32:
        return None
    operands, out = _through_copy(emit.graph, operands, op.out) or (operands, op.out)
    return _map(emit, ARITHMETIC[function], operands, out)


def _where(emit: Emitter, op: Where) -> Map | None:
    return _map(emit, MapOperation.FILL, [op.if_false, op.mask, op.if_true], op.out)


def _rotate(emit: Emitter, op: Rotate) -> Map | None:
    if _innermost(op.out) != op.out.rank - 1 or op.out.rank > MAP_AXES:
        return None
    return _map(emit, MapOperation.ROTATE, [op.x, op.cos, op.sin], op.out)


RULES: Mapping[type[Op], Rule] = {
    Copy: _copy,
    Elementwise: _arithmetic,
    Where: _where,
    Rotate: _rotate,
    **copies.RULES,
    **products.RULES,
    **reductions.RULES,
}


def lower_elementwise(graph: Graph, target: Target) -> Sequence[Op]:
    """Activations are left, since what is lowered here can take them in."""
    return Emitter(graph, target).lowered(RULES) if target.native else graph.ops


def lower_activations(graph: Graph, target: Target) -> Sequence[Op]:
    return Emitter(graph, target).lowered({Activate: _activate}) if target.native else graph.ops
