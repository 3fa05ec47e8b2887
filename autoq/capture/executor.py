"""Runs a program on tensors."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from autoq.capture.errors import Miss
from autoq.capture.native_step import NativeStep
from autoq.capture.torch_steps import torch_step
from autoq.capture.values import Action, Externals, Values, reader, writer
from autoq.engine.ir.sizes import Condition, evaluator, hint
from autoq.engine.ir.views import Buffer, View, Weight
from autoq.engine.program.native_call import NativeCall
from autoq.engine.program.program import Program
from autoq.quant.kernels.engine import Engine


def _guard(conditions: tuple[Condition, ...]) -> Action:
    """Of an operation of torch's. A native call tests its own."""
    evaluate = evaluator(conditions)

    def guard(values: Values, symbols: list[int]) -> None:
        try:
            holds = all(evaluate(symbols))
        except ZeroDivisionError:
            holds = False
        if not holds:
            raise Miss

    return guard


class Executor:
    def __init__(self, program: Program, externals: Externals, engine: Engine | None) -> None:
        self.program = program
        self.externals = externals
        input_sizes = [size for view in program.inputs for size in view.shape]
        self._write_inputs = writer(program.inputs, input_sizes, have_memory=True)
        self._actions: list[tuple[Action, tuple[Buffer, ...]]] = []
        caches: set[View] = set()
        for step, frees in program.steps:
            action: Action
            if isinstance(step, NativeCall):
                assert engine
                action = NativeStep(step, program, engine, externals)
                caches.update(action.caches)
            elif isinstance(step, tuple):
                action = _guard(step)
            else:
                action = torch_step(step, externals)
            self._actions.append((action, frees))
        self.grows_caches = bool(caches)
        self._outputs = [view.buffer if view in caches else reader(view, externals) for view in program.outputs]

    def refresh(self) -> None:
        """Brings what it keeps between calls up to date with the model's weights."""

    def __call__(self, inputs: Sequence[Tensor]) -> list[Tensor]:
        """Raises Miss if the inputs do not fit. It changes nothing, so it can give up at any point."""
        values: Values = {}
        symbols = [0] * self.program.symbol_count
        self._write_inputs(values, symbols, inputs)
        for action, frees in self._actions:
            action(values, symbols)
            for buffer in frees:
                del values[buffer]
        return [values[output] if isinstance(output, Buffer) else output(values, symbols) for output in self._outputs]


def stored_weights(executor: Executor) -> dict[str, np.ndarray]:
    """The bytes of each weight that its native calls or its outputs read, as they lie in memory."""
    program = executor.program
    buffers = [relocation.buffer for call in program.native_calls for relocation in call.relocations]
    weights = {}
    for weight in {*buffers, *(view.buffer for view in program.outputs)}:
        if isinstance(weight, Weight):
            flat = executor.externals.weights[weight.name].detach().as_strided((hint(weight.size),), (1,))
            weights[weight.name] = flat.view(torch.uint8).numpy()
    return weights
