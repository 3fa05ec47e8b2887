"""autoq's own kernel for x86 CPUs without VNNI. c/packed.h explains why it is faster than the usual ones."""

import itertools
import math
import struct
from collections.abc import Iterable
from dataclasses import dataclass
from functools import lru_cache

import torch
from torch import Tensor
from torch.nn import functional as F

from autoq.quant.geometry import Geometry
from autoq.quant.kernels import onednn
from autoq.quant.kernels.base import NO_EPILOGUE, Epilogue, Kernel
from autoq.quant.kernels.native import library as native
from autoq.quant.quantizer import QuantizedTensor, Quantizer

_HEADER, _JOB = struct.Struct("8q"), struct.Struct("21q")  # Packed in c/packed.h, and Job in c/tile.h
_AXES = struct.Struct("3q")
_ACTIVATIONS = {None: 0, "relu": 1, "gelu": 2, "gelu_tanh": 3}


@dataclass(frozen=True)
class Packed:
    geometry: Geometry
    header: bytes
    spans: tuple[int, int]  # how many stretches of the input one output reads, and their length
    memory: tuple[Tensor, ...]  # what `header` points into


def _merged(g: Geometry) -> int:
    """How many taps lie side by side in a channels-last input, and so are read as one span."""
    return g.size[-1] if g.dims and g.dilation[-1] == 1 else 1


@dataclass(frozen=True)
class Windows:
    """How a convolution reads inputs of one shape."""

    starts: Tensor  # of each output position's window, in the padded input
    spans: Tensor  # of each span, within a window
    shape: tuple[int, ...]  # the output's
    padded_bytes: int
    size: bytes  # these two as `pad` in c/codes.c takes them
    margin: bytes


@lru_cache(maxsize=256)
def windows(g: Geometry, shape: tuple[int, ...]) -> Windows:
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
    return Windows(
        starts.flatten(), starts.new_tensor(spans[:: _merged(g)]), (batch, *size, g.outputs), batch * whole, *axes
    )


def job(
    packed: Packed,
    w: Windows | None,
    places: Iterable[int],
    scale: Tensor,
    bias: Tensor,
    rows: int,
    per_token: bool,
    activation: str | None,
    quantizer: Quantizer | None,
    threads: int,
) -> bytes:
    """`places` has the addresses of the input and the residual, each with its scale and zero, and of the output."""
    reading = (w.starts.data_ptr(), w.spans.data_ptr()) if w else (0, 0)
    writing = map(native.address, (quantizer.scale, quantizer.zero, quantizer.factor)) if quantizer else (0, 0, 0)
    return _JOB.pack(
        *reading, *places, *writing, scale.data_ptr(), bias.data_ptr(), rows, *packed.spans, per_token,
        _ACTIVATIONS[activation], quantizer.qmax if quantizer else 0, threads,
    )  # fmt: skip


class Avx2(Kernel):
    name = "avx2"

    def why_missing(self) -> str | None:
        return native.why_missing()

    def supports(self, geometry: Geometry) -> bool:
        return geometry.groups == 1

    def is_fast(self) -> bool:
        return onednn.saturates() or onednn.OneDnn().why_missing() is not None

    def pack(self, weight: Tensor, geometry: Geometry, qmax: int) -> Packed:
        library = native.library()
        assert library
        rows, span = weight.movedim(1, -1).flatten(1), geometry.inputs * _merged(geometry)
        outputs, inputs = rows.shape
        rows = F.pad(rows, (0, -inputs % 32, 0, -outputs % 16)).contiguous()
        panels, blocks = len(rows) // 16, rows.shape[1] // 32
        panel_bytes = 64 * (8 * blocks + blocks + 1 + math.ceil(blocks / 8))  # steps, lane sums and room
        first_excess = rows.new_zeros(panels + 1, dtype=torch.int64)
        memory = rows.new_empty(panels, panel_bytes), rows.new_empty(panels, 32, dtype=torch.int32), first_excess

        def fill(*excess: Tensor | None) -> bytes:
            header = _HEADER.pack(outputs, blocks, panel_bytes, *map(native.address, (*memory, *excess)))
            library.pack(header, rows.data_ptr(), qmax)
            return header

        header, count = fill(None, None), int(first_excess[-1])
        excess = rows.new_empty(count, 64), rows.new_empty(count, dtype=torch.int32)
        return Packed(geometry, fill(*excess) if count else header, (inputs // span, span), (*memory, *excess))

    def run(
        self, packed: Packed, x: QuantizedTensor, scale: Tensor, bias: Tensor, epilogue: Epilogue = NO_EPILOGUE
    ) -> Tensor | QuantizedTensor:
        library, g, values, threads = native.library(), packed.geometry, x.values.contiguous(), torch.get_num_threads()
        assert library
        residual, activation, quantizer = epilogue
        w = windows(g, values.shape) if g.size else None
        shape = w.shape if w else g.output_shape(values.shape)
        if w and any(g.padding):
            source, values = values, values.new_empty(w.padded_bytes)
            library.pad(source.data_ptr(), values.data_ptr(), shape[0], w.size, w.margin, x.zero.data_ptr(), threads)
        added: tuple[Tensor | None, ...] = None, None, None
        if isinstance(residual, QuantizedTensor):
            added = residual.values.contiguous(), residual.scale, residual.zero
        elif residual is not None:
            added = residual.float().contiguous(), None, None
        out = values.new_empty(shape) if quantizer else scale.new_empty(shape)
        places = map(native.address, (values, x.scale, x.zero, *added, out))
        rows, per_token = out.numel() // g.outputs, x.scale.numel() > 1
        work = job(packed, w, places, scale, bias, rows, per_token, activation, quantizer, threads)
        if not library.multiply(packed.header, work):
            raise MemoryError
        return QuantizedTensor(out, quantizer.scale, quantizer.zero) if quantizer else out  # type: ignore[arg-type]
