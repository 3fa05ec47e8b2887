"""The interface of an integer kernel."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from autoq.quant.geometry import Geometry
from autoq.quant.quantizer import Codes, Encoder

ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "relu": torch.relu,
    "gelu": F.gelu,
    "gelu_tanh": partial(F.gelu, approximate="tanh"),
}


class Tail(NamedTuple):
    """What follows a product, in this order, and so can be done while its result is still in registers."""

    residual: Tensor | Codes | None = None
    activation: str | None = None
    encoder: Encoder | None = None  # a static one: the next layer's

    def apply(self, y: Tensor) -> Tensor | Codes:
        if self.residual is not None:
            y = y + (self.residual.decode() if isinstance(self.residual, Codes) else self.residual)
        if self.activation:
            y = ACTIVATIONS[self.activation](y)
        return self.encoder(y) if self.encoder else y


NO_TAIL = Tail()


class Kernel(ABC):
    """Multiplies uint8 inputs by int8 weights, exactly. Inputs and outputs are channels last."""

    name: str

    def why_missing(self) -> str | None:
        return None

    def supports(self, geometry: Geometry) -> bool:
        return True

    def is_fast(self) -> bool:
        """Whether it is worth timing on this CPU."""
        return True

    @abstractmethod
    def pack(self, weight: Tensor, geometry: Geometry, top: int) -> Any:
        """Lays the weight out for `run`, for input codes up to `top`."""

    @abstractmethod
    def run(self, packed: Any, x: Codes, scale: Tensor, bias: Tensor, tail: Tail = NO_TAIL) -> Tensor | Codes:
        """`tail` applied to `(x - zero) @ weight * x.scale * scale + bias`."""


def to_float(sums: Tensor, x: Codes, scale: Tensor, bias: Tensor) -> Tensor:
    """Scales integer sums from which the zero point is already gone."""
    rows = sums.reshape(-1, sums.shape[-1]).float()
    return torch.addcmul(bias, rows * scale, x.scale[:, None]).reshape(sums.shape)
