"""Admits a call by the operators that it runs: they must be torch's own, and have no effect but their result."""

from collections.abc import Collection
from typing import Any

import torch
from torch import Tensor

from autoq import torch_private
from autoq.capture.errors import NotCaptured
from autoq.models.swapped import written_in

_NAMESPACES = ("aten", "prims", "mkldnn")


def storage_of(tensor: Tensor) -> int:
    """0 for a tensor with no values."""
    return tensor.untyped_storage().data_ptr() if tensor.layout is torch.strided else 0


def _by_name(operator: Any, args: Any, kwargs: dict[str, Any]) -> dict[str, Any]:
    names = [argument.name for argument in torch_private.declared_arguments(operator)]
    return dict(zip(names, args, strict=False)) | kwargs


def _draws(operator: Any, args: Any, kwargs: dict[str, Any]) -> bool:
    if torch.Tag.nondeterministic_seeded not in operator.tags:
        return False
    has_dropout = any(argument.name == "dropout_p" for argument in torch_private.declared_arguments(operator))
    return bool(_by_name(operator, args, kwargs).get("dropout_p")) if has_dropout else True


def _written(operator: Any, args: Any, kwargs: dict[str, Any]) -> list[Tensor]:
    written = written_in(operator, args, kwargs)
    if "batch_norm" in operator.__name__:  # it updates its statistics, which its schema does not declare
        given = _by_name(operator, args, kwargs)
        if given.get("training", "update" in operator.__name__):
            written += [given.get("running_mean"), given.get("running_var")]
    return [tensor for tensor in written if isinstance(tensor, Tensor)]


class WithoutEffects(torch_private.DispatchMode):
    """Raises NotCaptured before an operator runs that a program could not repeat, so that nothing has changed."""

    def __init__(self, name: str, read_only: Collection[int]) -> None:
        """`read_only` are storages."""
        super().__init__()
        self._name = name
        self._read_only = read_only

    def __torch_dispatch__(self, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if operator.namespace not in _NAMESPACES:
            raise NotCaptured(f"it calls {operator.name()}, which is not one of torch's own operators")
        if torch.is_inference_mode_enabled():  # an operator that is made of others then arrives whole
            with self:
                result = operator.decompose(*args, **kwargs)
            if result is not NotImplemented:
                return result
        if _draws(operator, args, kwargs):
            raise NotCaptured("it draws random numbers")
        if any(storage_of(tensor) in self._read_only for tensor in _written(operator, args, kwargs)):
            raise NotCaptured(f"{self._name}() writes into an argument")
        return operator(*args, **kwargs)
