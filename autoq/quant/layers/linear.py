"""The modules that stand in for linear layers and convolutions."""

import torch
from torch import Tensor
from torch.autograd import forward_ad

from autoq import torch_private
from autoq.models.swapped import is_capturing, read_only
from autoq.quant.choice import SKIP, Choice
from autoq.quant.geometry import Geometry
from autoq.quant.kernels.quantizer import dequantize_weight
from autoq.quant.layers.base import QuantLayer


def is_differentiated(x: Tensor) -> bool:
    """Whether autograd, backward or forward, may want the derivative by this tensor."""
    return (x.requires_grad and torch.is_grad_enabled()) or forward_ad._current_level >= 0


class QuantLinear(QuantLayer):
    """Handles shapes, layouts and padding. Subclasses multiply."""

    offset: Tensor  # the bias, with its correction

    def __init__(self, geometry: Geometry, choice: Choice, kernel: str, dtype: torch.dtype) -> None:
        super().__init__(choice, kernel, dtype)
        self.geometry = geometry
        self.has_bias = True
        self.transposed = False  # the float layer kept its weight as [inputs, outputs]
        self.channels_last = False  # the model is known to accept outputs in that layout
        self.register_buffer("offset", torch.empty(geometry.outputs, dtype=torch.float32))

    def float_weight(self) -> Tensor:
        raise NotImplementedError

    def multiply(self, x: Tensor) -> Tensor:
        return self.geometry.apply(x.float(), self.float_weight(), self.offset)

    def _presented(self) -> Tensor:
        weight = self.float_weight().to(self.float_dtype)
        return weight.t().contiguous() if self.transposed else weight

    @property
    def weight(self) -> Tensor:
        return read_only(self.geometry.weight_shape[:: -1 if self.transposed else 1], self.float_dtype, self._presented)

    @property
    def bias(self) -> Tensor | None:
        if not self.has_bias or self.float_dtype is torch.float32:
            return self.offset if self.has_bias else None
        return read_only(self.offset.shape, self.float_dtype, lambda: self.offset.to(self.float_dtype))

    def forward(self, input: Tensor) -> Tensor:
        g = self.geometry
        if not g.dims:
            return self.multiply(input).to(input.dtype)
        x = input if input.dim() == g.dims + 2 else input[None]
        y = self.multiply(x if g.pads_plainly else g.pad(x)).to(input.dtype)
        y = y if self.channels_last else y.contiguous()
        return y if x is input else y[0]

    def extra_repr(self) -> str:
        return f"{'x'.join(map(str, self.geometry.weight_shape))}, {super().extra_repr()}"


class IntWeightLinear(QuantLinear):
    qweight: Tensor
    scale: Tensor

    def __init__(self, geometry: Geometry, choice: Choice, kernel: str, dtype: torch.dtype) -> None:
        super().__init__(geometry, choice, kernel, dtype)
        self.register_buffer("scale", torch.empty(geometry.outputs, dtype=torch.float32))

    def float_weight(self) -> Tensor:
        return dequantize_weight(self.geometry.integers(self.qweight), self.scale)


class WeightOnlyLinear(IntWeightLinear):
    def __init__(self, geometry: Geometry, choice: Choice, kernel: str, dtype: torch.dtype) -> None:
        super().__init__(geometry, choice, kernel, dtype)
        self.register_buffer("qweight", torch.empty(geometry.stored_shape, dtype=geometry.stored_dtype))


class Bf16Linear(QuantLinear):
    hweight: Tensor
    rounds_input = True

    def __init__(self, geometry: Geometry, choice: Choice, kernel: str, dtype: torch.dtype) -> None:
        super().__init__(geometry, choice, kernel, dtype)
        self.register_buffer("hweight", torch.empty(geometry.weight_shape, dtype=torch.bfloat16))

    def float_weight(self) -> Tensor:
        return self.hweight.float()

    def input_step(self, x: Tensor) -> Tensor:
        return x.abs() * torch.finfo(torch.bfloat16).eps

    def multiply(self, x: Tensor) -> Tensor:
        return self.geometry.apply(x.bfloat16(), self.hweight) + self.offset.reshape(-1, *[1] * self.geometry.dims)


class PackedFloatLinear(QuantLinear):
    """A layer left in float, on oneDNN's packed kernel, which on many CPUs beats torch's default."""

    fweight: Tensor

    def __init__(self, geometry: Geometry, dtype: torch.dtype) -> None:
        super().__init__(geometry, SKIP, "onednn_float", dtype)
        self.register_buffer("fweight", torch.empty(geometry.weight_shape, dtype=torch.float32))

    def float_weight(self) -> Tensor:
        return self.fweight

    def multiply(self, x: Tensor) -> Tensor:
        if is_capturing() or not x.numel() or is_differentiated(x):  # oneDNN's packed kernels have no gradient
            return super().multiply(x)
        g = self.geometry
        window = g.padding, g.stride, g.dilation, g.groups
        if "packed" not in self.derived:
            if g.dims:
                weight = self.fweight.contiguous(memory_format=torch.channels_last)
                weight = torch_private.pack_float_convolution(weight, window, x.shape)
            else:
                weight = torch_private.pack_float_linear(self.fweight, x.numel() // g.inputs)
            self.derived["packed"] = weight
        x, weight = x.detach().float(), self.derived["packed"]
        if not g.dims:
            return torch_private.packed_float_linear(x, weight, self.offset)
        x = x.contiguous(memory_format=torch.channels_last)
        return torch_private.packed_float_convolution(x, weight, self.offset, window)
