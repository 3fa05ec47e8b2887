"""autoq's own kernel for x86 CPUs without VNNI. avx2.c explains why it is faster than the usual ones."""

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

_HEADER, _JOB = struct.Struct("8q"), struct.Struct("18q2d")  # Packed and Job in avx2.c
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


@lru_cache(maxsize=256)
def _addresses(g: Geometry, shape: tuple[int, ...]) -> tuple[Tensor, Tensor, tuple[int, ...]]:
    """Where each output position's window starts in a padded input, and each span within a window."""
    batch, *spatial, _ = shape
    size = g.output_size(tuple(spatial))
    if min(size) < 1:
        raise RuntimeError(f"the padded input {spatial} is smaller than the convolution's window {list(g.size)}")
    strides = [math.prod(shape[d + 1 :]) for d in range(g.dims + 1)]
    starts = torch.arange(batch) * strides[0]
    for count, step, stride in zip(size, g.stride, strides[1:], strict=True):
        starts = starts[..., None] + torch.arange(count) * step * stride
    taps = itertools.product(*map(range, g.size))
    spans = [sum(t * d * s for t, d, s in zip(tap, g.dilation, strides[1:], strict=True)) for tap in taps]
    return starts.flatten(), torch.tensor(spans[:: _merged(g)]), (batch, *size, g.outputs)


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
        library, g, values = native.library(), packed.geometry, x.values
        assert library
        residual, activation, encoder = tail
        starts = spans = None
        if g.dims:
            if any(g.padding):
                values = F.pad(values, [0, 0, *(p for p in g.padding[::-1] for _ in range(2))], value=int(x.zero))
            starts, spans, shape = _addresses(g, tuple(values.shape))
        else:
            shape = (*values.shape[:-1], g.outputs)
        values = F.pad(values.flatten(), (0, 4)) if packed.overreads else values.contiguous()
        added, added_scale, added_zero = None, 0.0, 0
        if isinstance(residual, Codes):
            added, added_scale, added_zero = residual.values.contiguous(), residual.scale.item(), int(residual.zero)
        elif residual is not None:
            added = residual.float().contiguous()
        out_scale, out_zero, out_top, factor = 0.0, 0, 0, None
        if encoder:
            assert encoder.scale is not None and encoder.zero is not None
            out_scale, out_zero, out_top, factor = encoder.scale.item(), int(encoder.zero), encoder.top, encoder.factor
        out = values.new_empty(shape, dtype=torch.uint8 if encoder else torch.float32)
        pointers = map(native.address, (values, starts, spans, x.scale, x.zero, scale, bias, factor, added, out))
        job = _JOB.pack(
            *pointers, out.numel() // g.outputs, g.inputs, x.scale.numel() > 1, _ACTIVATIONS[activation], added_zero,
            out_zero, out_top, torch.get_num_threads(), added_scale, out_scale,
        )  # fmt: skip
        library.multiply(packed.header, job)
        return Codes(out, encoder.scale, encoder.zero) if encoder else out  # type: ignore[arg-type]
