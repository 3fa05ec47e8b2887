"""The interface of an integer kernel."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from autoq.quant.geometry import Geometry
from autoq.quant.kernels.quantizer import QuantizedTensor, Quantizer

ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "relu": torch.relu,
    "relu6": F.relu6,
    "gelu": F.gelu,
    "gelu_tanh": partial(F.gelu, approximate="tanh"),
    "quick_gelu": lambda x: x * torch.sigmoid(1.702 * x),
    "silu": F.silu,
    "sigmoid": torch.sigmoid,
    "tanh": torch.tanh,
    "hardswish": F.hardswish,
    "hardsigmoid": F.hardsigmoid,
}


class Epilogue(NamedTuple):
    """What follows a product, in this order, and so can be done while its result is still in registers."""

    residual: Tensor | QuantizedTensor | None = None
    activation: str | None = None
    quantizer: Quantizer | None = None  # a static one: the next layer's

    def apply(self, y: Tensor) -> Tensor | QuantizedTensor:
        if self.residual is not None:
            y = y + (self.residual.decode() if isinstance(self.residual, QuantizedTensor) else self.residual)
        if self.activation:
            y = ACTIVATIONS[self.activation](y)
        return self.quantizer(y) if self.quantizer else y


NO_EPILOGUE = Epilogue()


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
    def pack(self, weight: Tensor, geometry: Geometry, qmax: int) -> Any:
        """Lays the weight out for `run`, for input codes up to `qmax`."""

    @abstractmethod
    def unpack(self, packed: Any) -> Tensor:
        """The weight again. A layer keeps only the packed form."""

    @abstractmethod
    def run(
        self, packed: Any, x: QuantizedTensor, scale: Tensor, bias: Tensor, epilogue: Epilogue = NO_EPILOGUE
    ) -> Tensor | QuantizedTensor:
        """`epilogue` applied to `(x - zero) @ weight * x.scale * scale + bias`."""


def to_float(sums: Tensor, x: QuantizedTensor, scale: Tensor, bias: Tensor) -> Tensor:
    """Scales integer sums from which the zero point is already gone."""
    rows = sums.reshape(-1, sums.shape[-1]).float()
    return torch.addcmul(bias, rows * scale, x.scale[:, None]).reshape(sums.shape)
