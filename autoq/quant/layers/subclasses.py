"""Subclasses of Linear and Embedding whose forward wraps the plain operation, as in Falcon, Gemma and BART.

Their own code still runs. Where it applies its weight, a plain layer named `plain` is called instead.
"""

import copy
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from autoq.models.swapped import LazyWeight
from autoq.quant.layers.grafts import Graft
from autoq.quant.layers.registry import linear_of

_FACTS = {"dtype", "device", "shape", "size", "dim", "ndim", "requires_grad"}


class _Transpose:
    """Stands for the weight's, until it is multiplied. With this method, torch's functions take it as an argument."""

    @classmethod
    def __torch_function__(cls, *args: Any, **kwargs: Any) -> Any:
        return NotImplemented


class _Route(TorchFunctionMode):
    def __init__(self, plain: nn.Module, linear: bool) -> None:
        super().__init__()
        self.plain, self.linear, self.routed, self.bypassed = plain, linear, False, False

    def _is_weight(self, x: Any) -> bool:
        if isinstance(x, LazyWeight):
            return getattr(x.decode, "__self__", None) is self.plain
        return x is not None and x is self.plain._parameters.get("weight")

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = getattr(func, "__name__", ""), kwargs or {}
        name = getattr(func.__self__, "__name__", "") if name == "__get__" else name.strip("_")
        x, weight, third = (*args, None, None, None)[:3]
        if self.linear and name in ("T", "t", "mT") and self._is_weight(x):
            return _Transpose()
        applies = name == ("linear" if self.linear else "embedding") and self._is_weight(weight)
        if (applies and kwargs.get("max_norm") is None) or (name == "matmul" and isinstance(weight, _Transpose)):
            self.routed, bias = True, kwargs.get("bias", third) if name == "linear" else None
            return self.plain(x) if bias is None else self.plain(x) + bias
        self.bypassed |= name not in _FACTS and any(self._is_weight(a) or isinstance(a, _Transpose) for a in args)
        return func(*(self.plain.weight.t() if isinstance(a, _Transpose) else a for a in args), **kwargs)  # type: ignore[operator]


class Wrapper(Graft):
    plain: nn.Module

    @classmethod
    def fits(cls, module: Any) -> bool:
        """If a trial call applies the weight plainly, and does nothing else with its values."""
        if (
            not isinstance(module, nn.Linear | nn.Embedding)
            or type(module._parameters.get("weight")) is not nn.Parameter
        ):
            return False
        weight, linear = module.weight, isinstance(module, nn.Linear)
        twin = copy.deepcopy(module, {id(tensor): tensor for tensor in module.parameters()})
        cls.onto(twin)
        x = weight.new_ones(1, 2, weight.shape[-1]) if linear else torch.ones(1, 2, dtype=torch.long)
        try:
            with torch.no_grad(), _Route(twin.plain, linear) as route:  # type: ignore[arg-type]
                type(module).forward(twin, x)  # type: ignore[arg-type]
        except Exception:
            return False
        return route.routed and not route.bypassed

    @classmethod
    def take_layers(cls, module: Any) -> dict[str, Any]:
        weight = module._parameters.pop("weight")
        if isinstance(module, nn.Linear):
            plain: nn.Module = linear_of(weight, None)
        else:
            plain = nn.Embedding.from_pretrained(weight.detach(), padding_idx=module.padding_idx).eval()
        plain.weight = weight  # which may be tied
        return {"plain": plain}

    @property
    def weight(self) -> Tensor:
        return self.plain.weight  # type: ignore[return-value]

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        with _Route(self.plain, isinstance(self, nn.Linear)):
            return super().forward(*args, **kwargs)  # type: ignore[misc]
