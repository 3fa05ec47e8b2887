"""Finds how a captured step's outputs feed its inputs."""

from autoq.capture.capture import Capture
from autoq.capture.counters import ComputedCount
from autoq.capture.trees import Spec, successors
from autoq.engine.ir.sizes import Int
from autoq.engine.ir.views import View
from autoq.engine.native.jobs import Declarations
from autoq.engine.program.program import Program
from autoq.engine.program.steps import NotAStep, StepBlock, step_block


def step_block_of(arguments: Spec, capture: Capture, program: Program, declarations: Declarations) -> StepBlock:
    """For a capture of a Step on arguments with this spec. Raises NotAStep."""
    if not capture.changes_arguments:
        raise NotAStep("it keeps nothing for the next step")
    logits, arguments_after = capture.result[3]
    found = successors(arguments, arguments_after)
    if found is None:
        raise NotAStep("its state has another form after it")
    next_state: list[View | Int] = []
    for place in range(len(program.inputs)):
        kind, value = found[place]
        if kind is None:
            next_state.append(program.outputs[value])
        else:
            next_state.append(value.size if isinstance(value, ComputedCount) else value)
    return step_block(program, capture.recording.graph, next_state, program.outputs[logits[1]], declarations)
