"""The quantization arithmetic: floats to integer codes and back."""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from autoq.quant.calibration.observers import fit_range
from autoq.quant.kernels.native import library as native


class QuantizedTensor(NamedTuple):
    """Activations as uint8, channels last. `scale` and `zero` hold one value, or one for each row."""

    values: Tensor
    scale: Tensor
    zero: Tensor

    def decode(self) -> Tensor:
        rows = self.values.reshape(-1, self.values.shape[-1]).float()
        return ((rows - self.zero[:, None]) * self.scale[:, None]).reshape(self.values.shape)


@dataclass(frozen=True, eq=False)
class Quantizer:
    """Turns floats, channels last, into a QuantizedTensor. Static if it has a `scale`; else it measures each input."""

    qmax: int
    symmetric: bool = False
    per_token: bool = False
    factor: Tensor | None = None  # SmoothQuant's multiplier for each channel
    scale: Tensor | None = None
    zero: Tensor | None = None

    @property
    def mode(self) -> int:
        """As `quantize` in c/codes.c takes it."""
        return 0 if self.scale is not None else 1 + self.per_token

    def __call__(self, x: Tensor) -> QuantizedTensor:
        library = native.library()
        if library is None:
            return self.portable(x.detach())
        if x.dtype is not torch.float32 or not x.is_contiguous():
            x = x.float().contiguous()
        width = x.shape[-1]
        rows = x.numel() // width
        values = torch.empty_like(x, dtype=torch.uint8)
        scale, zero = self.scale, self.zero
        if scale is None or zero is None:
            count = rows if self.per_token else 1
            scale, zero = x.new_empty(count), x.new_empty(count, dtype=torch.int32)
        library.quantize(
            x.data_ptr(), values.data_ptr(), rows, width, native.address(self.factor), scale.data_ptr(),
            zero.data_ptr(), self.mode, self.qmax, self.symmetric, torch.get_num_threads(),
        )  # fmt: skip
        return QuantizedTensor(values, scale, zero)

    def portable(self, x: Tensor) -> QuantizedTensor:
        """The same codes from ordinary torch operations, which can be traced."""
        rows = x.reshape(-1, x.shape[-1]).float()
        if self.factor is not None:
            rows = rows * self.factor
        scale, zero = self.scale, self.zero
        if scale is None or zero is None:
            measured = rows if self.per_token else rows.reshape(1, -1)
            scale, zero = fit_range(measured.amin(1), measured.amax(1), self.qmax, self.symmetric)
        values = (rows * scale.reciprocal()[:, None]).round_().add_(zero[:, None]).clamp_(0, self.qmax)
        return QuantizedTensor(values.to(torch.uint8).reshape(x.shape), scale, zero)

    def same_as(self, other: "Quantizer") -> bool:
        pairs = (self.factor, other.factor), (self.scale, other.scale), (self.zero, other.zero)
        return (self.qmax, self.symmetric, self.per_token) == (other.qmax, other.symmetric, other.per_token) and all(
            a is b or (a is not None and b is not None and torch.equal(a, b)) for a, b in pairs
        )


def quantize_weight(weight: Tensor, qmax: int, per_channel: bool) -> tuple[Tensor, Tensor]:
    """Symmetric int8 codes, and a scale for each output."""
    rows = weight.reshape(len(weight), -1)
    largest = torch.maximum(rows.amax(1), -rows.amin(1))
    if not per_channel:
        largest = largest.max().expand_as(largest)
    scale = torch.where(largest > 0, (largest / qmax).clamp(min=1e-30), 1.0)
    return (rows / scale[:, None]).round_().to(torch.int8).reshape(weight.shape).contiguous(), scale


def dequantize_weight(codes: Tensor, scale: Tensor) -> Tensor:
    return codes * scale.reshape(-1, *[1] * (codes.dim() - 1))
