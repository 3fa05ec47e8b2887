"""Int8 tensor cores, for a model that has been moved to a CUDA GPU."""

from importlib.util import find_spec

import torch
from torch import Tensor
from torch.nn import functional as F

from autoq.quant.codes import Codes
from autoq.quant.geometry import Geometry
from autoq.quant.kernels.base import NO_TAIL, Kernel, Tail

_ALIGNMENT = 16  # rows of whole 16 bytes are copied to shared memory without passing through registers


def _windows(values: Tensor, zero: Tensor, g: Geometry) -> Tensor:
    """A convolution's input with each output position's whole window in the last axis."""
    if any(g.padding):
        sizes = [n + 2 * p for n, p in zip(values.shape[1:-1], g.padding, strict=True)]
        padded = (zero - 128).to(torch.int8).expand(len(values), *sizes, g.inputs).clone()
        padded[(slice(None), *(slice(p, n - p) for n, p in zip(sizes, g.padding, strict=True)))] = values
        values = padded
    for axis, (size, stride, dilation) in enumerate(zip(g.size, g.stride, g.dilation, strict=True), 1):
        values = values.unfold(axis, dilation * (size - 1) + 1, stride)[..., ::dilation]
    return values.movedim(g.dims + 1, -1).flatten(g.dims + 1)


class Cuda(Kernel):
    name = "cuda"
    device = "cuda"

    def why_missing(self) -> str | None:
        if not (torch.version.cuda and torch.cuda.is_available()):
            return "there is no CUDA GPU"
        if torch.cuda.get_device_capability() < (8, 0):
            return "it needs a GPU of compute capability 8.0 or later"
        return None if find_spec("triton") else "it needs Triton, which is not installed"

    def supports(self, geometry: Geometry) -> bool:
        return geometry.groups == 1

    def pack(self, weight: Tensor, geometry: Geometry, top: int) -> tuple[Geometry, Tensor, Tensor]:
        rows = weight.movedim(1, -1).flatten(1)
        spare = -rows.shape[1] % _ALIGNMENT
        return geometry, (F.pad(rows, (0, spare)) if spare else rows).contiguous(), rows.sum(1, dtype=torch.int32)

    def run(
        self, packed: tuple[Geometry, Tensor, Tensor], x: Codes, scale: Tensor, bias: Tensor, tail: Tail = NO_TAIL
    ) -> Tensor | Codes:
        from autoq.quant import triton_int8

        (g, weight, totals), (residual, activation, encoder, dtype) = packed, tail
        values = x.values if x.values.dtype == torch.int8 else (x.values ^ 128).view(torch.int8)
        if g.dims:
            values = _windows(values, x.zero, g)
        if spare := weight.shape[1] - values.shape[-1]:
            values = F.pad(values, (0, spare))
        if residual is not None:
            residual = (residual.decode() if isinstance(residual, Codes) else residual).contiguous()
        out = values.new_empty((*values.shape[:-1], g.outputs), dtype=torch.int8 if encoder else dtype)
        factor, out_scale, out_zero = (encoder.factor, encoder.scale, encoder.zero) if encoder else (None, None, None)
        triton_int8.multiply(
            (values.contiguous(), x.scale, x.zero), (weight, totals, scale, bias), residual, activation, out,
            (factor, out_scale, out_zero), encoder.top if encoder else 0,
        )  # fmt: skip
        return out if out_scale is None or out_zero is None else Codes(out, out_scale, out_zero)
