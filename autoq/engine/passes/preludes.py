"""Leaves to torch what comes before the layers and feeds an operation that only torch has.

Masks and positions are worked out so. To run a part of that natively would take a native call of its own.
"""

from dataclasses import replace

from autoq.engine.ir.activations import Activate
from autoq.engine.ir.dtypes import FLOAT32
from autoq.engine.ir.graph import Graph
from autoq.engine.ir.native_ops import NativeOp
from autoq.engine.ir.ops import Elementwise, Op, Pad
from autoq.engine.ir.views import Buffer
from autoq.engine.passes import elementwise, lowering
from autoq.engine.passes.target import Target


def _may_run_natively(op: Op) -> bool:
    if isinstance(op, Elementwise) and op.function not in elementwise.ARITHMETIC:
        return False
    has_rule = type(op) in lowering.RULES or type(op) in elementwise.RULES
    return (has_rule or isinstance(op, Activate | Pad)) and op.out.dtype == FLOAT32


def leave_preludes(graph: Graph, target: Target) -> list[Op]:
    read_by_torch: set[Buffer] = set()
    ops = []
    for op in reversed(graph.ops):
        is_prelude = graph.after_layers.isdisjoint(op.writes) and not isinstance(op, NativeOp)
        if is_prelude and not (_may_run_natively(op) and read_by_torch.isdisjoint(op.writes)):
            read_by_torch.update(view.buffer for view in op.reads)
            op = replace(op, in_torch=True)
        ops.append(op)
    return ops[::-1]
