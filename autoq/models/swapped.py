"""What the rest of autoq must know of a layer that it has swapped in, and of that layer's weight."""

from typing import Any

import torch
from torch import Tensor, nn

from autoq import torch_private
from autoq.engine.ir.nesting import leaves_in, mapped

_READ_ONLY = "a quantized model's weight cannot be written; change the float model, and quantize that"


class SwappedLayer(nn.Module):
    """A module that autoq has put in a layer's place."""


def is_capturing() -> bool:
    """True while torch records a graph, which sees torch operations and nothing else."""
    return torch.compiler.is_compiling() or torch.jit.is_tracing()


def written_in(operator: Any, args: Any, kwargs: Any) -> list[Any]:
    """The arguments that a call of one of torch's operators writes into."""
    declared = torch_private.declared_arguments(operator)
    given = dict(zip((own.name for own in declared), args, strict=False)) | (kwargs or {})
    return leaves_in([given.get(own.name) for own in declared if own.alias_info and own.alias_info.is_write])


class LazyWeight(Tensor):
    """Has a float weight's shape and dtype, decodes the values only if they are used, and refuses writes.

    Some models, such as T5, read `layer.weight.dtype` on every call.
    """

    decode: Any
    __torch_function__: Any = torch_private.no_torch_function

    @staticmethod
    def __new__(cls, shape: Any, dtype: torch.dtype, decode: Any, strides: Any = None) -> "LazyWeight":
        weight: Any = torch_private.make_wrapper_subclass(cls, shape, strides, dtype=dtype, device=torch.device("cpu"))
        weight.decode = decode
        return weight

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        if any(isinstance(leaf, LazyWeight) for leaf in written_in(func, args, kwargs)):
            raise RuntimeError(_READ_ONLY)
        args, kwargs = mapped((args, kwargs or {}), lambda x: x.decode() if isinstance(x, LazyWeight) else x)
        found = func(*args, **kwargs)
        if not func.is_view:
            return found
        return mapped(found, lambda view: cls(view.shape, view.dtype, lambda: view, view.stride()))

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "data":
            raise RuntimeError(_READ_ONLY)
        super().__setattr__(name, value)

    def numpy(self, *, force: bool = False) -> Any:
        array = self.decode().detach().numpy()
        array.flags.writeable = False
        return array

    def tolist(self) -> Any:
        return self.decode().tolist()

    def __deepcopy__(self, memo: Any) -> Tensor:
        return self.decode().clone()

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.decode().__reduce_ex__(protocol)

    def __repr__(self, *, tensor_contents: Any = None) -> str:  # type: ignore[override]
        return repr(self.decode())


def read_only(shape: Any, dtype: torch.dtype, decode: Any) -> Tensor:
    return decode() if is_capturing() else LazyWeight(shape, dtype, decode)
