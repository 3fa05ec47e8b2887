"""One call of a module: its arguments, and whether anything is watching it."""

import sys
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.modules import module as modules
from torch.utils import _pytree as pytree

from autoq.quant.fusion.assumptions import PLAIN
from autoq.quant.fusion.graph import NotCaptured
from autoq.quant.kernels.native.jobs import has_memory
from autoq.quant.layers.attention import zero_padding
from autoq.quant.layers.base import is_capturing

_COLLECTING = "transformers.utils.output_capturing"  # its hooks stay for good, and are idle unless a caller asks


class Arguments(NamedTuple):
    kind: Any  # all about them but their tensors' sizes and values
    tensors: list[Tensor]
    leaves: list[Any]
    tree: Any

    @classmethod
    def of(cls, args: tuple[Any, ...], kwargs: dict[str, Any]) -> "Arguments":
        leaves, tree = pytree.tree_flatten((args, kwargs))
        gradients, tensors, kinds = torch.is_grad_enabled(), dict[int, Tensor](), list[Any]()
        for leaf in leaves:
            if type(leaf) in PLAIN:
                kinds.append((type(leaf), leaf))
            elif has_memory(leaf) and leaf.numel():
                place = list(tensors).index(id(leaf)) if id(leaf) in tensors else None
                kinds.append((leaf.dtype, leaf.dim(), leaf.is_contiguous(), gradients and leaf.requires_grad, place))
                tensors[id(leaf)] = leaf
            else:
                raise NotCaptured(
                    f"it is given {'an empty or unusual' if isinstance(leaf, Tensor) else 'a'} {type(leaf).__name__}"
                )
        return cls((kinds, gradients, torch.get_default_dtype(), tree), list(tensors.values()), leaves, tree)

    def with_tensors(self, tensors: Sequence[Tensor]) -> tuple[tuple[Any, ...], dict[str, Any]]:
        """The positional and keyword arguments, with these in the place of their own."""
        others = dict(zip(map(id, self.tensors), tensors, strict=True))
        return pytree.tree_unflatten([others.get(id(leaf), leaf) for leaf in self.leaves], self.tree)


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
