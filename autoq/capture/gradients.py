"""Gives a program's outputs their gradients, by running the module's own code again if those are asked for."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import compress
from typing import Any

import torch
from torch import Tensor, nn

from autoq import torch_private
from autoq.capture.calls import run_own_code, unfused
from autoq.capture.capture import Capture, Guards
from autoq.capture.errors import NotCaptured
from autoq.capture.trees import Spec, Tree, built

_ADVICE = "quantize or load the model with fuse=False"


@dataclass(frozen=True)
class Call:
    """What it takes to run a call again."""

    module: nn.Module
    capture: Capture
    guards: Guards
    arguments: Spec


def trainable_tensors(guards: Guards) -> list[Tensor]:
    """Raises NotCaptured for one whose hooks, or whose own history, a second run would go through twice."""
    trainable = [tensor for tensor in guards.tensors if tensor.requires_grad]
    if not all(map(_is_plain_leaf, trainable)):
        raise NotCaptured("gradients are on, and one of its tensors has hooks or is computed from others")
    return trainable


def _is_plain_leaf(tensor: Tensor) -> bool:
    return tensor.is_leaf and not tensor._backward_hooks


def _versions(guards: Guards) -> list[int]:
    """These count the writes into each tensor."""
    return list(map(torch_private.version, guards.tensors))


def _depend_on(tensors: Sequence[Tensor], leaves: Sequence[Tensor]) -> bool:
    wanted, seen = set(map(id, leaves)), set()
    nodes = [tensor.grad_fn for tensor in tensors]
    while nodes:
        if (node := nodes.pop()) is not None and node not in seen:
            seen.add(node)
            if id(getattr(node, "variable", None)) in wanted:
                return True
            nodes += [earlier for earlier, _ in node.next_functions]
    return False


class _Rerun(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, call: Call, input_count: int, outputs: list[Tensor], *sources: Tensor) -> Any:
        context.call, context.input_count = call, input_count
        context.versions = _versions(call.guards)
        context.set_materialize_grads(False)  # an output that nothing used has no share, not a share of zero
        context.save_for_backward(*sources)
        return tuple(output.detach() for output in outputs)

    @staticmethod
    def backward(context: Any, *gradients: Tensor) -> Any:
        call, is_recorded = context.call, torch.is_grad_enabled()  # it is, for a gradient of the gradient
        given, trainable = context.saved_tensors[: context.input_count], context.saved_tensors[context.input_count :]
        with torch.enable_grad():
            is_unwritten = _versions(call.guards) == context.versions
            if not (is_unwritten and call.guards.hold() and all(map(_is_plain_leaf, trainable))):
                raise RuntimeError(f"the model, or something that it reads, changed before backward; {_ADVICE}")
            inputs = [x.view_as(x) if is_recorded else x.detach().requires_grad_(x.requires_grad) for x in given]
            if is_recorded and _depend_on(inputs, trainable):
                raise RuntimeError(f"create_graph=True needs inputs that do not depend on the model; {_ADVICE}")
            args, kwargs = passed = built(call.arguments, inputs, {})
            with unfused():
                output = run_own_code(call.module, args, kwargs)
        outputs = Tree((output, passed) if call.capture.changes_arguments else (output,)).tensors
        if len(outputs) != len(call.capture.differentiable):
            raise RuntimeError(f"the model's outputs share tensors in another way than when it was captured; {_ADVICE}")
        sources = [*inputs, *trainable]
        needed = [source for source in sources if source.requires_grad]
        ends = compress(outputs, call.capture.differentiable)
        used = [(end, gradient) for end, gradient in zip(ends, gradients, strict=True) if gradient is not None]
        if not used:
            return (None,) * (3 + len(sources))
        used_ends, seeds = zip(*used, strict=True)
        found = iter(torch.autograd.grad(used_ends, needed, seeds, allow_unused=True, create_graph=is_recorded))
        return None, None, None, *(next(found) if source.requires_grad else None for source in sources)


def with_gradients(call: Call, inputs: list[Tensor], trainable: list[Tensor], outputs: list[Tensor]) -> list[Tensor]:
    wanted = call.capture.differentiable
    attached = iter(_Rerun.apply(call, len(inputs), list(compress(outputs, wanted)), *inputs, *trainable))
    return [next(attached) if is_wanted else output for output, is_wanted in zip(outputs, wanted, strict=True)]
