"""The quantization arithmetic: floats to integer codes and back."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from autoq.engine.native import jobs
from autoq.engine.native.library import NotFinite
from autoq.quant.kernels import memory
from autoq.quant.kernels.engine import engine
from autoq.quant.ranges import fit_range
from autoq.quant.rotation import butterflies


class QuantizedTensor(NamedTuple):
    """Activations as uint8, channels last. `scale` and `zero` hold one value, or one for each row.

    One scale with several zeros means a zero for each column. Of all layers, only depthwise ones read such codes.
    """

    values: Tensor
    scale: Tensor
    zero: Tensor

    @property
    def has_column_zeros(self) -> bool:
        return self.zero.numel() > self.scale.numel()

    def centred(self, dtype: torch.dtype) -> Tensor:
        """Each code less its zero."""
        rows = self.values.reshape(-1, self.values.shape[-1]).to(dtype)
        return (rows - (self.zero if self.has_column_zeros else self.zero[:, None])).reshape(self.values.shape)

    def decode(self) -> Tensor:
        rows = self.centred(torch.float32).reshape(-1, self.values.shape[-1])
        return (rows * self.scale[:, None]).reshape(self.values.shape)


@dataclass(frozen=True, eq=False)
class Quantizer:
    """Turns floats, channels last, into a QuantizedTensor. Static if it has a `scale`; else it measures each input."""

    qmax: int
    symmetric: bool = False
    per_token: bool = False
    factor: Tensor | None = None  # a positive multiplier for each channel, such as SmoothQuant's
    scale: Tensor | None = None
    zero: Tensor | None = None  # one, or one for each channel
    rotation: int = 0  # the channels that one Hadamard matrix mixes after their factors, which then have signs

    @property
    def has_column_zeros(self) -> bool:
        return self.zero is not None and self.zero.numel() > 1

    def __call__(self, x: Tensor) -> QuantizedTensor:
        """Raises NotFinite rather than make up a code."""
        library, x = engine(), x.detach()
        if library is None or not x.numel() or not memory.has_memory(x):
            if x.numel() and not all(end.isfinite() for end in x.aminmax()):
                raise NotFinite
            return self.portable(x)
        x, width = x.float().contiguous(), x.shape[-1]
        rows, scale, zero = x.numel() // width, self.scale, self.zero
        count = rows if scale is None and self.per_token else 1
        if scale is None or zero is None:
            scale, zero = x.new_empty(count), x.new_empty(count, dtype=torch.int32)
        found = QuantizedTensor(torch.empty_like(x, dtype=torch.uint8), scale, zero)
        source = {"data": x, "stride": width}
        zeros = memory.vector(zero, width if self.has_column_zeros else count)
        to = self.matrix(found.values, memory.vector(scale, count), zeros, width, count > 1)
        codes: dict[str, Any] = {"to": to, "range": "measured" if self.scale is None and self.per_token else "given"}
        codes |= {"symmetric": self.symmetric, "rotation": self.rotation}
        fields = {"rows": {"count": rows}, "x": source, "width": width, "codes": [codes]}
        work = [jobs.Job("Normalize", fields, 16 * x.numel())]
        if self.scale is None and not self.per_token:
            work[:0] = jobs.measuring(source, rows, width, codes, x.new_empty(rows, 2))
        library.run_jobs(work)
        return found

    def matrix(self, data: Any, scale: Any, zero: Any, width: int, group: Any) -> dict[str, Any]:
        """The Matrix struct through which native code writes these codes."""
        own = {"factor": memory.vector(self.factor, width), "qmax": self.qmax, "column_zeros": self.has_column_zeros}
        return own | {"data": data, "scale": scale, "zero": zero, "stride": width, "group": group}

    def portable(self, x: Tensor) -> QuantizedTensor:
        """The same codes from ordinary torch operations, which can be traced."""
        rows = x.reshape(-1, x.shape[-1]).float()
        if self.factor is not None:
            rows = rows * self.factor
        if self.rotation:
            rows = butterflies(rows, self.rotation)
        scale, zero = self.scale, self.zero
        if scale is None or zero is None:
            measured = rows if self.per_token else rows.reshape(1, -1)
            scale, zero = fit_range(measured.amin(1), measured.amax(1), self.qmax, self.symmetric)
        steps = (rows * scale.reciprocal()[:, None]).round_()
        values = steps.add_(zero if self.has_column_zeros else zero[:, None]).clamp_(0, self.qmax)
        return QuantizedTensor(values.to(torch.uint8).reshape(x.shape), scale, zero)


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
