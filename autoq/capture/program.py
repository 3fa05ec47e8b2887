"""Runs an optimized graph: torch's steps and native calls in turn, with as few turns as the steps allow."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import fields

from torch import Tensor

from autoq.capture.graph import Call, Graph, Step
from autoq.capture.passes.target import Target
from autoq.capture.script import Script
from autoq.capture.sizes import Size, evaluator, symbols_in
from autoq.capture.steps import Linear, Native
from autoq.capture.torch_steps import Action, Miss, Values, action_for, places_of, reader, writer
from autoq.capture.views import Buffer


def _symbols_of(step: Step) -> set[int]:
    return symbols_in([getattr(step, f.name) for f in fields(step) if f.name not in ("layer", "form", "function")])


def _stages(graph: Graph, target: Target) -> list[Step | list[Native]]:
    """Each step runs at the earliest turn of its kind. Torch has the even turns."""
    turns: dict[int, list[Step]] = defaultdict(list)
    ready: dict[Buffer | int, int] = {}  # the turn that makes each buffer, or binds each symbol
    binding = any(isinstance(step, Call) and step.binds for step in graph.steps)
    for step in graph.steps:
        native = bool(target.library) and isinstance(step, Native) and not (isinstance(step, Linear) and step.in_torch)
        needs = [view.buffer for view in step.reads] + [*(_symbols_of(step) if binding else ())]
        turn = max((ready.get(need, 0) for need in needs), default=0)
        turn += turn % 2 != native
        turns[turn].append(step)
        ready |= dict.fromkeys([*step.writes, *symbols_in(getattr(step, "binds", ()))], turn)
    return [stage for turn in sorted(turns) for stage in ([turns[turn]] if turn % 2 else turns[turn])]  # type: ignore[misc]


def _guarding(conditions: Sequence[str]) -> Action:
    hold = evaluator(" and ".join(conditions))

    def guard(values: Values, symbols: list[int]) -> None:
        if not hold(symbols):
            raise Miss

    return guard


class Program:
    def __init__(self, graph: Graph, target: Target) -> None:
        stages, constants = _stages(graph, target), graph.constants
        given = places_of({size for view in graph.inputs for size in view.shape if type(size) is Size}, graph.inputs)
        self._symbols, self._enter = graph.symbols, writer(graph.inputs, given, True)
        self._actions: list[tuple[Action, list[Buffer]]] = []  # each with the buffers that are done with after it
        steps = [stage if isinstance(stage, list) else [stage] for stage in stages]
        last = {view.buffer: place for place, own in enumerate(steps) for step in own for view in step.reads}
        last |= {view.buffer: len(steps) for view in graph.outputs}
        waiting, bound = {condition: symbols_in(condition) for condition in graph.guards.conditions}, set(given)
        for place, stage in enumerate([*stages, None]):
            if due := [condition for condition, needs in waiting.items() if needs <= bound]:
                self._actions.append((_guarding(due), []))
                waiting = {condition: needs for condition, needs in waiting.items() if not needs <= bound}
            if isinstance(stage, list) and target.library:
                wanted = {buffer for step in stage for buffer in step.writes if last.get(buffer, 0) > place}
                script = Script(stage, target.library, constants, wanted, graph.growing)
                self._actions.append((script, [buffer for buffer in script.inputs if last[buffer] == place]))
            elif isinstance(stage, Step):
                done = {view.buffer for view in stage.reads if last[view.buffer] == place} - constants.keys()
                self._actions.append((action_for(stage, target.layers, constants), list(done)))
                bound |= symbols_in(getattr(stage, "binds", ()))
        self.scripts = [action for action, _ in self._actions if isinstance(action, Script)]
        ready = {view for script in self.scripts for view in script.whole_views}
        self._outputs = [view.buffer if view in ready else reader(view, constants) for view in graph.outputs]
        native = [place for place, stage in enumerate(stages) if isinstance(stage, list)] or [0]
        self.interruptions = [  # what comes between the native calls
            stage.name if isinstance(stage, Call) else f"{stage.layer.kernel} kernel"
            for stage in stages[native[0] : native[-1]]
            if isinstance(stage, Call | Linear)
        ]

    def __call__(self, inputs: list[Tensor]) -> list[Tensor]:
        """Raises Miss if the inputs do not fit. It changes nothing, so it can give up at any point."""
        values: Values = {}
        symbols = [0] * self._symbols
        self._enter(values, symbols, inputs)
        for action, done in self._actions:
            action(values, symbols)
            for buffer in done:
                del values[buffer]
        return [values[own] if isinstance(own, Buffer) else own(values, symbols) for own in self._outputs]
