"""oneDNN's int8 multiply and convolution: the fast path with VNNI or AMX."""

from dataclasses import dataclass, field
from functools import cache
from typing import Any

import torch
from torch import Tensor

from autoq.errors import one_line
from autoq.quant import machine
from autoq.quant.geometry import Geometry
from autoq.quant.kernels.base import NO_EPILOGUE, Epilogue, Kernel, to_float
from autoq.quant.kernels.quantizer import QuantizedTensor

_POST_OPS = {None: ("none", ""), "relu": ("relu", ""), "gelu": ("gelu", "none"), "gelu_tanh": ("gelu", "tanh")}


@dataclass
class _Packed:
    geometry: Geometry
    parts: list[Tensor]  # their sum is the weight
    totals: Tensor
    no_zeros: Tensor
    # oneDNN picks a convolution's layout from the input, and reorders on every call if it was told another.
    laid_out: list[Tensor] = field(default_factory=list)

    def weights(self, x: Tensor, scale: Tensor, x_scale: float, zero: int) -> list[Tensor]:
        if not self.laid_out:
            g, ops = self.geometry, torch.ops.onednn
            self.laid_out = [
                ops.qconv_prepack(w, scale, x_scale, zero, g.stride, g.padding, g.dilation, g.groups, x.shape)
                if g.dims
                else ops.qlinear_prepack(w, None)
                for w in self.parts
            ]
        return self.laid_out


def _pack(parts: list[Tensor], geometry: Geometry) -> _Packed:
    totals = sum(part.flatten(1).sum(1, dtype=torch.float32) for part in parts)
    return _Packed(geometry, parts, torch.as_tensor(totals), torch.zeros(geometry.outputs, dtype=torch.int64))


def _product(
    packed: _Packed, values: Tensor, x_scale: float, zero: int, scale: Tensor, bias: Tensor | None, epilogue: Epilogue
) -> Any:
    g, ops = packed.geometry, torch.ops.onednn
    x = values.movedim(-1, 1) if g.dims else values
    first, *others = packed.weights(x, scale, x_scale, zero)
    residual, activation, quantizer = epilogue
    adds = residual is not None
    fuses = not others and activation in ((None, "relu") if g.dims else _POST_OPS) and not (adds and g.dims != 2)
    # oneDNN clamps to 0..255 and takes one scale and zero, and adds in place into a tensor of the output's type.
    is_uniform = quantizer is not None and quantizer.factor is None and not quantizer.has_column_zeros
    encodes = fuses and is_uniform and quantizer is not None and quantizer.qmax == 255
    if isinstance(residual, QuantizedTensor) and residual.zero.numel() > 1:
        residual = residual.decode()
    output: tuple[Any, ...] = (1.0, 0, torch.float32)
    if encodes and (not adds or isinstance(residual, QuantizedTensor)):
        assert quantizer and quantizer.scale is not None and quantizer.zero is not None
        output = (quantizer.scale.item(), quantizer.zero.item(), torch.uint8)
    post, algorithm = _POST_OPS[activation if fuses else None]
    window = (g.stride, g.padding, g.dilation, g.groups) if g.dims else ()
    multiply = ops.qconv_pointwise.default if g.dims else ops.qlinear_pointwise.default
    if fuses and residual is not None:
        if not isinstance(residual, QuantizedTensor):
            start, read = residual.to(torch.float32, copy=True, memory_format=torch.contiguous_format), (1.0, 0)
        elif output[2] == torch.uint8:
            start, read = residual.values.clone(), (residual.scale.item(), int(residual.zero))
        else:
            start, read = residual.decode(), (1.0, 0)
        y = ops.qconv2d_pointwise.binary(
            x, x_scale, zero, first, scale, packed.no_zeros, start.movedim(-1, 1), bias, *window, *output, *read,
            "sum", 1.0, post, [], algorithm,
        )  # fmt: skip
    else:
        y = multiply(x, x_scale, zero, first, scale, packed.no_zeros, bias, *window, *output, post, [], algorithm)
    for weight in others:
        y += multiply(x, x_scale, zero, weight, scale, packed.no_zeros, None, *window, *output, post, [], algorithm)
    if g.dims:
        y = y.movedim(1, -1).contiguous()
    if y.dtype == torch.uint8:
        assert quantizer and quantizer.scale is not None and quantizer.zero is not None
        return QuantizedTensor(y, quantizer.scale, quantizer.zero)
    return (Epilogue(quantizer=quantizer) if fuses else epilogue).apply(y)


@cache
def _probe() -> tuple[bool, str | None]:
    """Multiplies the largest codes there are, and sees whether the sums are right."""
    try:
        wrong = False
        for g in Geometry(64, 32), Geometry(64, 32, (1, 1), (1, 1), (1, 1), (0, 0), (0, 0)):
            packed = _pack([torch.full(g.weight_shape, 127, dtype=torch.int8)], g)
            x = torch.full((8, *[4] * g.dims, 64), 255, dtype=torch.uint8)
            y = _product(packed, x, 1.0, 0, torch.ones(32, dtype=torch.float32), None, NO_EPILOGUE)
            wrong |= bool((y != 255 * 127 * 64).any())
        return wrong, None
    except (AttributeError, RuntimeError) as error:
        return False, f"this build of torch cannot run it ({one_line(error)})"


def saturates() -> bool:
    """Without VNNI, x86 adds each two uint8 × int8 products in 16 bits, and clips what does not fit."""
    return _probe()[0]


class OneDnn(Kernel):
    name = "onednn"

    def why_missing(self) -> str | None:
        return _probe()[1] if torch.backends.mkldnn.enabled else "torch.backends.mkldnn is switched off"

    def is_fast(self) -> bool:
        """On Arm it runs these operators on its reference code."""
        return machine.has("sse2")

    def supports(self, geometry: Geometry) -> bool:
        # With AVX-512, its convolutions in three dimensions give wrong sums or crash, by the input's size.
        return geometry.dims < 3 and not geometry.weight_group

    def pack(self, weight: Tensor, geometry: Geometry, qmax: int) -> _Packed:
        if saturates() and 2 * qmax * int(weight.abs().max()) > 32767:
            # Two 7-bit halves take twice the time, and give the exact sum.
            half = weight.div(2, rounding_mode="trunc")
            return _pack([half, weight - half], geometry)
        return _pack([weight], geometry)

    def unpack(self, packed: _Packed) -> Tensor:
        return packed.parts[0] if len(packed.parts) == 1 else torch.add(*packed.parts)

    def run(
        self, packed: _Packed, x: QuantizedTensor, scale: Tensor, bias: Tensor, epilogue: Epilogue = NO_EPILOGUE
    ) -> Tensor | QuantizedTensor:
        if x.has_column_zeros:
            # oneDNN takes one zero, so the sums come from torch's convolution, in a type that holds them exactly.
            g = packed.geometry
            dtype = torch.float32 if g.depth * 255 * 128 <= 2**24 else torch.float64
            sums = g.apply(x.centred(dtype).movedim(-1, 1), self.unpack(packed).to(dtype)).movedim(1, -1)
            return epilogue.apply(to_float(sums, x, scale, bias))
        if x.scale.numel() == 1:
            return _product(packed, x.values, x.scale.item(), int(x.zero), scale, bias, epilogue)
        # oneDNN takes one scale for the whole input, so per-token scales are applied to its result.
        y = _product(packed, x.values, 1.0, 0, scale, None, NO_EPILOGUE)
        rows, totals = y.view(-1, len(scale)), packed.totals * scale
        torch.addcmul(bias, rows.addr_(x.zero.float(), totals, alpha=-1), x.scale[:, None], out=rows)
        return epilogue.apply(y)
