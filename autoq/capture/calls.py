"""One call of a module: its arguments, and whether anything is watching it."""

import sys
from collections.abc import Callable
from typing import Any

import torch
from torch import nn
from torch.nn.modules import module as modules

from autoq.capture.errors import NotCaptured
from autoq.capture.trees import Tree
from autoq.models.swapped import is_capturing
from autoq.quant.kernels.memory import has_memory
from autoq.quant.layers.attention import zero_padding

_COLLECTING = "transformers.utils.output_capturing"  # its hooks stay for good, and are idle unless a caller asks


class Arguments(Tree):
    def __init__(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        super().__init__((args, kwargs))
        if not all(has_memory(tensor) and tensor.numel() for tensor in self.tensors):
            raise NotCaptured("it is given an empty or unusual tensor")
        gradients = torch.is_grad_enabled()
        tensors = [(x.dtype, x.dim(), x.is_contiguous(), gradients and x.requires_grad) for x in self.tensors]
        self.kind = self.spec, tensors, gradients, torch.get_default_dtype()  # all but the tensors' sizes and values


def is_observed() -> bool:
    """Whether something watches, or changes, the operations that a module's own code would run."""
    return bool(
        is_capturing()
        or torch._C._is_torch_function_mode_enabled()
        or torch._C._len_torch_dispatch_stack()
        or torch._C._are_functorch_transforms_active()
        or torch.is_autocast_enabled("cpu")
        or modules._global_forward_hooks
        or modules._global_forward_pre_hooks
    )


def hooks_inside(module: nn.Module) -> Callable[[], Any]:
    """Raises NotCaptured for any that a program would have to call. Returns a test for the others being in use."""
    collects = False
    for part in module.modules():
        for hook in (*part._forward_pre_hooks.values(), *part._forward_hooks.values()) if part is not module else ():
            own = getattr(hook, "__module__", None) == _COLLECTING and hasattr(
                sys.modules[_COLLECTING], "_active_collector"
            )
            if not (own or hook is zero_padding) or not part._modules:  # a layer is one step, with no hooks
                raise NotCaptured("it has hooks inside")
            collects |= own
    return sys.modules[_COLLECTING]._active_collector.get if collects else bool
