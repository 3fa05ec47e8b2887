"""Reads a large model's parameters where they lie, where it is sure that tuning never writes into them."""

from collections.abc import Callable, Collection
from typing import Any

import torch
from torch import Tensor, nn

from autoq import torch_private
from autoq.models.copies import copy_of, own_buffers, state_of
from autoq.models.swapped import written_in

_LIBRARIES = ("transformers.", "sentence_transformers.")


def _address(tensor: Tensor) -> int:
    return tensor.untyped_storage().data_ptr()


def memory_of(model: nn.Module) -> set[int]:
    return set(map(_address, model.parameters()))


class _ReadOnly(torch_private.DispatchMode):
    def __init__(self, memory: Collection[int]) -> None:
        super().__init__()
        self._memory = memory

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if any(isinstance(own, Tensor) and _address(own) in self._memory for own in written_in(func, args, kwargs)):
            raise PermissionError
        return func(*args, **(kwargs or {}))


@torch.no_grad()
def may_share(model: nn.Module, run: Callable[[nn.Module], Any]) -> bool:
    """Only a library's code is known to do on every call what it does on the first. RWKV rescales its weights then."""
    if not type(model).__module__.startswith(_LIBRARIES) or any(
        t.is_inference() or not t.is_cpu for t in state_of(model)
    ):
        return False
    if not all(type(part).__module__.startswith((*_LIBRARIES, "torch.nn.")) for part in model.modules()):
        return False
    twin = copy_of(model, True, own_buffers(model))
    try:
        with _ReadOnly(memory_of(model)):
            run(twin)
    except Exception:  # whatever else is wrong will be said in its turn
        return False
    return True


def return_memory(model: nn.Module, borrowed: Collection[int]) -> None:
    """Gives a model copies of what it has in that memory. Tied tensors stay tied."""
    copies: dict[Any, Tensor] = {}
    for tensor in state_of(model):
        if borrowed and tensor.numel() and _address(tensor) in borrowed:
            key = tensor.data_ptr(), tensor.shape, tensor.stride()
            tensor.data = copies[key] = copies[key] if key in copies else tensor.detach().clone()
