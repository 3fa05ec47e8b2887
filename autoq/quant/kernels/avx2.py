"""autoq's own kernel for x86 CPUs without VNNI. c/packed.h explains why it is faster than the usual ones."""

import itertools
import math
import struct
from dataclasses import dataclass
from functools import lru_cache

import torch
from torch import Tensor
from torch.nn import functional as F

from autoq.quant import native
from autoq.quant.codes import Codes
from autoq.quant.geometry import Geometry
from autoq.quant.kernels import onednn
from autoq.quant.kernels.base import NO_TAIL, Kernel, Tail

_HEADER, _JOB = struct.Struct("8q"), struct.Struct("20q")  # Packed in c/packed.h, and Job in c/multiply.c
_AXES = struct.Struct("3q")
_NOTHING = None, None, None
_ACTIVATIONS = {None: 0, "relu": 1, "gelu": 2, "gelu_tanh": 3}


@dataclass(frozen=True)
class _Packed:
    geometry: Geometry
    header: bytes
    overreads: bool  # spans are read four bytes at a time, so the last may end past the input
    memory: tuple[Tensor, ...]  # what `header` points into


def _merged(g: Geometry) -> int:
    """How many taps lie side by side in a channels-last input, and so are read as one span."""
    return g.size[-1] if g.dims and g.dilation[-1] == 1 else 1


@dataclass(frozen=True)
class _Windows:
    """How a convolution reads inputs of one shape."""

    starts: Tensor  # of each output position's window, in the padded input
    spans: Tensor  # of each span, within a window
    shape: tuple[int, ...]  # the output's
    padded_bytes: int
    size: bytes  # these two as `pad` in c/codes.c takes them
    margin: bytes


@lru_cache(maxsize=256)
def _windows(g: Geometry, shape: tuple[int, ...]) -> _Windows:
    batch, *spatial, _ = shape
    padded = [n + 2 * p for n, p in zip(spatial, g.padding, strict=True)]
    size = g.output_size(tuple(padded))
    if min(size) < 1:
        raise RuntimeError(f"the padded input {padded} is smaller than the convolution's window {list(g.size)}")
    whole, *strides = (math.prod(padded[d:]) * g.inputs for d in range(g.dims + 1))
    starts = torch.arange(batch, device="cpu") * whole
    for count, step, stride in zip(size, g.stride, strides, strict=True):
        starts = starts[..., None] + torch.arange(count, device="cpu") * step * stride
    taps = itertools.product(*map(range, g.size))
    spans = [sum(t * d * s for t, d, s in zip(tap, g.dilation, strides, strict=True)) for tap in taps]
    axes = (
        _AXES.pack(*[missing] * (3 - g.dims), *given[:-1], given[-1] * g.inputs)
        for missing, given in ((1, spatial), (0, g.padding))
    )
    return _Windows(
        starts.flatten(), starts.new_tensor(spans[:: _merged(g)]), (batch, *size, g.outputs), batch * whole, *axes
    )


class Avx2(Kernel):
    name = "avx2"

    def why_missing(self) -> str | None:
        return native.why_missing()

    def supports(self, geometry: Geometry) -> bool:
        return geometry.groups == 1

    def is_fast(self) -> bool:
        return onednn.saturates() or onednn.OneDnn().why_missing() is not None

    def pack(self, weight: Tensor, geometry: Geometry, top: int) -> _Packed:
        library = native.library()
        assert library
        span = geometry.inputs * _merged(geometry)
        spans = F.pad(weight.movedim(1, -1).reshape(len(weight), -1, span), (0, -span % 4, 0, 0, 0, -len(weight) % 16))
        outputs, segments, length = spans.shape
        steps = spans.reshape(outputs // 16, 16, -1).view(torch.int32).transpose(1, 2).contiguous()
        panels = torch.empty(outputs // 16 + 1, 2, dtype=torch.int64)
        sizes = geometry.outputs, segments, length
        library.pack(_HEADER.pack(*sizes, 0, 0, panels.data_ptr(), 0, 0), steps.data_ptr(), top)
        data_bytes, runs = panels[-1].tolist()
        memory = (
            torch.empty(data_bytes, dtype=torch.int8),
            torch.empty(runs, 3, dtype=torch.int32),
            panels,
            torch.zeros(outputs, dtype=torch.int32),
            spans.flatten(1).sum(1, dtype=torch.int32),
        )
        header = _HEADER.pack(*sizes, *(tensor.data_ptr() for tensor in memory))
        library.pack(header, steps.data_ptr(), top)
        return _Packed(geometry, header, length != span, memory)

    def run(self, packed: _Packed, x: Codes, scale: Tensor, bias: Tensor, tail: Tail = NO_TAIL) -> Tensor | Codes:
        library, g, values, threads = native.library(), packed.geometry, x.values.contiguous(), torch.get_num_threads()
        assert library
        residual, activation, encoder = tail
        if g.size:
            w = _windows(g, values.shape)
            shape, places = w.shape, (w.starts.data_ptr(), w.spans.data_ptr())
            if packed.overreads or any(g.padding):
                source, values = values, values.new_empty(w.padded_bytes + 4)
                library.pad(
                    source.data_ptr(), values.data_ptr(), shape[0], w.size, w.margin, x.zero.data_ptr(), threads
                )
        else:
            shape, places = (*values.shape[:-1], g.outputs), (0, 0)
            values = F.pad(values.flatten(), (0, 4)) if packed.overreads else values
        added: tuple[Tensor | None, ...] = _NOTHING
        if isinstance(residual, Codes):
            added = residual.values.contiguous(), residual.scale, residual.zero
        elif residual is not None:
            added = residual.float().contiguous(), None, None
        out = values.new_empty(shape) if encoder else scale.new_empty(shape)
        out_scale, out_zero, factor = (encoder.scale, encoder.zero, encoder.factor) if encoder else _NOTHING
        tensors = values, x.scale, x.zero, *added, out, out_scale, out_zero, scale, bias, factor
        job = _JOB.pack(
            *places, *[0 if tensor is None else tensor.data_ptr() for tensor in tensors], out.numel() // g.outputs,
            g.inputs, x.scale.numel() > 1, _ACTIVATIONS[activation], encoder.top if encoder else 0, threads,
        )  # fmt: skip
        library.multiply(packed.header, job)
        return out if out_scale is None or out_zero is None else Codes(out, out_scale, out_zero)
