"""Gives a program's outputs their gradients, by running the module's own code again if those are asked for."""

from collections.abc import Sequence
from itertools import compress
from typing import Any

import torch
from torch import Tensor, nn

from autoq.capture.calls import Arguments
from autoq.capture.trees import Tree, built


class _Rerun(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, call: tuple[nn.Module, Arguments, list[bool], list[Tensor]], *sources: Tensor) -> Any:
        *context.call, outputs = call
        context.save_for_backward(*sources)
        return tuple(output.detach() for output in outputs)

    @staticmethod
    def backward(context: Any, *gradients: Tensor) -> Any:
        (module, arguments, wanted), again = context.call, torch.is_grad_enabled()
        count = len(arguments.tensors)
        with torch.enable_grad():
            inputs = [x if again else x.detach().requires_grad_(x.requires_grad) for x in context.saved_tensors[:count]]
            args, kwargs = built(arguments.spec, inputs, {})
            outputs = Tree((type(module).forward(module, *args, **kwargs), args, kwargs)).tensors
        sources = [*inputs, *context.saved_tensors[count:]]
        needed = [source for source in sources if source.requires_grad]
        ends = list(compress(outputs, wanted))
        found = iter(torch.autograd.grad(ends, needed, gradients, allow_unused=True, create_graph=again))
        return None, *(next(found) if source.requires_grad else None for source in sources)


def with_gradients(
    module: nn.Module, arguments: Arguments, constants: Sequence[Tensor], outputs: list[Tensor], wanted: list[bool]
) -> list[Tensor]:
    call, own = (module, arguments, wanted, list(compress(outputs, wanted))), [x for x in constants if x.requires_grad]
    attached = iter(_Rerun.apply(call, *arguments.tensors, *own))
    return [next(attached) if needs else output for output, needs in zip(outputs, wanted, strict=True)]
