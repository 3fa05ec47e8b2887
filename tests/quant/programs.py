"""Looks at what a fused model ran."""

from collections import Counter

import torch
from torch import nn
from torch.overrides import BaseTorchFunctionMode

from autoq.capture.executor import Executor


class Around(nn.Module):
    def __init__(self, run, **parts):
        super().__init__()
        self.run = run
        for name, part in parts.items():
            setattr(self, name, part)

    def forward(self, *inputs):
        return self.run(self, *inputs)


def unfused(model, *args, **kwargs):
    """A model that is watched runs its own code."""
    with BaseTorchFunctionMode(), torch.no_grad():
        return model(*args, **kwargs)


def native_calls_of(model):
    return model.forward.last.program.native_calls


def steps_of(model):
    """Of the last call, which must have been one native call."""
    program = model.forward.last
    assert isinstance(program, Executor), program
    (call, *others) = native_calls_of(model)
    assert not others, program.program.interruptions
    return call.ops


def kinds_in(model):
    return Counter(getattr(step, "kind", None) or type(step).__name__ for step in steps_of(model))


def variants_of(model):
    return len(model.forward.variants)
