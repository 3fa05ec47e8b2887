"""A program holds no tensor, module or function. It names the weights and the torch objects that it needs."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

from autoq.engine.ir.graph import Cache, Graph
from autoq.engine.ir.ops import Op
from autoq.engine.ir.sizes import Condition, symbols_in
from autoq.engine.ir.views import CONSTANTS, Buffer, View
from autoq.engine.native.jobs import Declarations
from autoq.engine.program import schedule
from autoq.engine.program.native_call import NativeCall, native_call


class Step(NamedTuple):
    action: NativeCall | Op | tuple[Condition, ...]  # an operation is torch's to run, and conditions must hold
    frees: tuple[Buffer, ...] = ()  # what nothing reads after it


@dataclass(frozen=True, eq=False)
class Program:
    inputs: tuple[View, ...]
    steps: tuple[Step, ...]
    outputs: tuple[View, ...]
    symbol_count: int
    caches: Mapping[Buffer, Cache]

    @property
    def native_calls(self) -> list[NativeCall]:
        return [step.action for step in self.steps if isinstance(step.action, NativeCall)]

    @property
    def interruptions(self) -> list[Op]:
        """What torch runs between the native calls."""
        places = [place for place, step in enumerate(self.steps) if isinstance(step.action, NativeCall)]
        between = self.steps[places[0] : places[-1]] if places else ()
        return [step.action for step in between if isinstance(step.action, Op)]


def assemble(graph: Graph, declarations: Declarations | None) -> Program:
    """`declarations` are those of the native library, if the graph has operations for one."""
    units: list[schedule.Stage] = []
    for stage in schedule.stages(graph):
        units += [stage] if stage.is_native else [schedule.Stage(False, [op]) for op in stage.ops]
    last_read = {view.buffer: place for place, unit in enumerate(units) for op in unit.ops for view in op.reads}
    last_read |= {view.buffer: len(units) for view in graph.outputs}

    steps: list[Step] = []
    waiting = dict(graph.guards.conditions)
    known_symbols: set[int] = set()

    def learn(symbols: frozenset[int]) -> None:
        """Each guard is checked as soon as its symbols are known, by the native call if one comes next."""
        known_symbols.update(symbols)
        due = tuple(condition for condition in waiting if condition.size.symbols <= known_symbols)
        for condition in due:
            del waiting[condition]
        if due:
            steps.append(Step(due))

    learn(symbols_in(size for view in graph.inputs for size in view.shape))
    for place, unit in enumerate(units):
        if unit.is_native:
            assert declarations, "a graph with native operations needs a library"
            wanted = {buffer for op in unit.ops for buffer in op.writes if last_read.get(buffer, place) > place}
            guards = steps.pop().action if steps and isinstance(steps[-1].action, tuple) else ()
            assert isinstance(guards, tuple)
            call = native_call(unit.ops, guards, wanted, declarations)
            steps.append(Step(call, tuple(buffer for buffer in call.inputs if last_read[buffer] == place)))
        else:
            (op,) = unit.ops
            read = dict.fromkeys(view.buffer for view in op.reads if not isinstance(view.buffer, CONSTANTS))
            steps.append(Step(op, tuple(buffer for buffer in read if last_read[buffer] == place)))
            if op.bound_symbols:
                learn(op.bound_symbols)
    return Program(tuple(graph.inputs), tuple(steps), tuple(graph.outputs), len(graph.symbols), dict(graph.caches))
