"""Orders a graph's operations so that torch and native code take as few turns as can be."""

from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

from autoq.engine.ir.graph import Graph
from autoq.engine.ir.native_ops import NativeOp
from autoq.engine.ir.ops import Op
from autoq.engine.ir.views import Buffer
from autoq.engine.program.joins import joined_in_place


class Stage(NamedTuple):
    is_native: bool
    ops: list[Op]


def runs_natively(op: Op) -> bool:
    return isinstance(op, NativeOp) and not op.in_torch


def stages(graph: Graph) -> list[Stage]:
    """Each operation runs in the first stage of its kind that comes after all it needs. torch has the even stages."""
    stage_of_buffer: dict[Buffer, int] = {}
    stage_of_symbol: dict[int, int] = {}  # only those that no input gives
    ops_in: dict[int, list[Op]] = defaultdict(list)
    for op in graph.ops:
        needed = [stage_of_buffer.get(view.buffer, 0) for view in op.reads]
        if stage_of_symbol:
            needed += [stage_of_symbol.get(number, 0) for number in op.symbols]
        stage = max(needed, default=0)
        if _is_native(stage) != runs_natively(op):
            stage += 1
        ops_in[stage].append(op)
        stage_of_buffer.update(dict.fromkeys(op.writes, stage))
        stage_of_symbol.update(dict.fromkeys(op.bound_symbols, stage))
    return [
        Stage(True, joined_in_place(graph, ops)) if _is_native(stage) else Stage(False, ops)
        for stage, ops in sorted(ops_in.items())
    ]


def _is_native(stage: int) -> bool:
    return stage % 2 == 1


def phases(ops: Sequence[Op]) -> list[list[Op]]:
    """Runs of operations that do not need each other, such as the query, key and value layers.

    Threads wait for each other only between phases. A guard ends its phase, since nothing may start after it fails.
    """
    runs: list[list[Op]] = []
    written: set[Buffer] = set()
    for op in ops:
        if not runs or runs[-1][-1].is_guard or any(view.buffer in written for view in op.reads):
            runs.append([])
            written.clear()
        runs[-1].append(op)
        written.update(op.writes)
    return runs
