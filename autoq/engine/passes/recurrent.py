"""Lowers an LSTM or a GRU. For each depth and direction, one product takes in all steps, and a recurrence follows."""

from collections.abc import Sequence

from autoq.engine.ir.dtypes import FLOAT32
from autoq.engine.ir.graph import Graph
from autoq.engine.ir.layers import Product
from autoq.engine.ir.native_ops import Linear
from autoq.engine.ir.ops import Concat, Op
from autoq.engine.ir.recurrent_ops import Recur, Recurrence
from autoq.engine.ir.views import View
from autoq.engine.passes.emitter import Emitter
from autoq.engine.passes.target import Target


def _part(emit: Emitter, op: Recur, name: str) -> Product | None:
    """By torch's name for its weight, such as hh_l0_reverse."""
    part = emit.target.layers.get(f"{op.layers[0]}.{name}")
    return part if isinstance(part, Product) else None


def _direction(emit: Emitter, op: Recur, x: View, depth: int, reverse: bool) -> Recurrence:
    suffix = f"l{depth}_reverse" if reverse else f"l{depth}"
    of_input, recurrent, projection = (_part(emit, op, f"{kind}_{suffix}") for kind in ("ih", "hh", "hr"))
    assert of_input and recurrent
    gates = View.new(FLOAT32, (*x.shape[:2], of_input.dimensions.outputs))
    shape = (*x.shape[:2], of_input.dimensions.inputs)
    emit.add(Linear(x=emit.matrix(x), layer=of_input, shape=shape, layers=op.layers, out=gates))

    place = depth * op.directions + int(reverse)
    first_state = [part.narrowed(0, place, 1).without(0) for part in op.state]
    return Recurrence(
        kind=op.kind,
        gates=gates,
        first_state=tuple(part if part.is_contiguous() else emit.copy(part) for part in first_state),
        recurrent=recurrent,
        projection=projection,
        batch_first=op.batch_first,
        reverse=reverse,
        layers=op.layers,
        out=View.new(FLOAT32, (*x.shape[:2], recurrent.dimensions.inputs)),
        last_state=tuple(View.new(FLOAT32, part.shape[1:]) for part in op.out[1:]),
    )


def _recur(emit: Emitter, op: Recur) -> Op | None:
    if not _part(emit, op, "hh_l0") or any(view.dtype != FLOAT32 for view in op.reads):
        return None
    sequence, *last_state = op.out
    depths = emit.guards.fixed(last_state[0].shape[0]) // op.directions
    x = op.x
    recurrences: list[Recurrence] = []
    for depth in range(depths):
        # The directions come one right after the other, so that two threads take one each.
        directions = [_direction(emit, op, x, depth, reverse) for reverse in (False, True)[: op.directions]]
        for recurrence in directions:
            emit.add(recurrence)
        recurrences += directions
        x = sequence if depth == depths - 1 else View.new(FLOAT32, sequence.shape)
        emit.add(Concat(parts=tuple(recurrence.out for recurrence in directions), axis=2, out=x))

    joins = [
        Concat(parts=tuple(recurrence.last_state[part].with_axis(0) for recurrence in recurrences), axis=0, out=out)
        for part, out in enumerate(last_state)
    ]
    for join in joins[:-1]:
        emit.add(join)
    return joins[-1]


def lower_recurrent(graph: Graph, target: Target) -> Sequence[Op]:
    return Emitter(graph, target).lowered({Recur: _recur})
