"""Lowers the elementwise operations that no epilogue has taken in."""

from collections.abc import Mapping, Sequence

from autoq.engine.ir.activations import Activate, Activation
from autoq.engine.ir.dtypes import FLOAT32
from autoq.engine.ir.graph import Graph
from autoq.engine.ir.image_ops import BatchNorm
from autoq.engine.ir.native_ops import Normalize
from autoq.engine.ir.native_tensors import Map, MapOperation
from autoq.engine.ir.ops import Copy, Elementwise, Function, Op, Operand, Rotate, Where
from autoq.engine.ir.sizes import Size
from autoq.engine.ir.views import CONSTANTS, View, channels_last, views_in
from autoq.engine.passes.emitter import Emitter, Rule, in_map_axes
from autoq.engine.passes.lowering import are_vectors, is_float32
from autoq.engine.passes.target import Target

ARITHMETIC = {
    Function.ADD: MapOperation.ADD,
    Function.SUBTRACT: MapOperation.SUBTRACT,
    Function.MULTIPLY: MapOperation.TIMES,
    Function.DIVIDE: MapOperation.DIVIDE,
}


def has_native_parameters(op: BatchNorm) -> bool:
    """Threads read a batch norm's parameters before they wait for each other, so those must be the model's own."""
    return are_vectors(op.parameters) and all(isinstance(view.buffer, CONSTANTS) for view in views_in(op.parameters))


def _innermost(view: View) -> int | None:
    return next((axis for axis in reversed(view.order) if view.shape[axis] != 1), None)


def _map(
    emit: Emitter, operation: MapOperation, operands: Sequence[Operand], out: View, activation: Activation | None = None
) -> Map | None:
    if out.dtype != FLOAT32 or not in_map_axes([], out):
        return None
    inner = _innermost(out)
    can_transpose = operation is MapOperation.COPY and activation is None
    views = []
    for operand in operands:
        if isinstance(operand, Size):
            return None
        view = operand if isinstance(operand, View) else View.of_number(operand)
        view = view.broadcast(out.shape, emit.guards)
        if not (can_transpose or inner is None or view.strides[inner] in (0, 1)):
            view = emit.copy(view, out.order)
        views.append(view)
    arranged = in_map_axes(views, out)
    assert arranged
    return Map(operation=operation, operands=tuple(arranged[0]), activation=activation, out=arranged[1])


def _activate(emit: Emitter, op: Activate) -> Map | None:
    return _map(emit, MapOperation.COPY, [op.x], op.out, op.activation)


def _copy(emit: Emitter, op: Copy) -> Map | None:
    return _map(emit, MapOperation.COPY, [op.x], op.out)


def _arithmetic(emit: Emitter, op: Elementwise) -> Map | None:
    return _map(emit, ARITHMETIC[op.function], op.operands, op.out) if op.function in ARITHMETIC else None


def _where(emit: Emitter, op: Where) -> Map | None:
    return _map(emit, MapOperation.FILL, [op.if_false, op.mask, op.if_true], op.out)


def _rotate(emit: Emitter, op: Rotate) -> Map | None:
    if _innermost(op.out) != op.out.rank - 1:
        return None
    return _map(emit, MapOperation.ROTATE, [op.x, op.cos, op.sin], op.out)


def _batch_norm(emit: Emitter, op: BatchNorm) -> Normalize | None:
    if not (is_float32(op) and has_native_parameters(op)):
        return None
    x, out = (view.permuted(channels_last(view.rank)) for view in (op.x, op.out))
    return Normalize(kind="batch_norm", x=emit.matrix(x), norm=op.parameters, out=out)


RULES: Mapping[type[Op], Rule] = {
    Copy: _copy,
    Elementwise: _arithmetic,
    Where: _where,
    Rotate: _rotate,
    BatchNorm: _batch_norm,
}


def lower_elementwise(graph: Graph, target: Target) -> Sequence[Op]:
    """Activations are left, since what is lowered here can take them in."""
    return Emitter(graph, target).lowered(RULES) if target.native else graph.ops


def lower_activations(graph: Graph, target: Target) -> Sequence[Op]:
    return Emitter(graph, target).lowered({Activate: _activate}) if target.native else graph.ops
