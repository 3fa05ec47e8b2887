"""The integer kernel on autoq's own C code, one layer at a time."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from autoq.engine.native import jobs
from autoq.quant.geometry import Geometry
from autoq.quant.kernels import engine, huge_pages, memory
from autoq.quant.kernels.base import NO_EPILOGUE, Epilogue, Kernel
from autoq.quant.kernels.quantizer import QuantizedTensor


@dataclass(frozen=True)
class Packed:
    geometry: Geometry
    fields: dict[str, Any]  # of a Packed struct or, for a depthwise layer, its weights by `taps`


def _matrix(x: Tensor | QuantizedTensor, shape: tuple[int, ...]) -> dict[str, Any]:
    values, dtype = (x.values, torch.uint8) if isinstance(x, QuantizedTensor) else (x, torch.float32)
    if values.shape != shape or values.dtype is not dtype:
        raise ValueError(f"expected {dtype} {list(shape)}, found {values.dtype} {list(values.shape)}")
    fields = {"data": values.contiguous(), "stride": shape[-1]}
    if not isinstance(x, QuantizedTensor):
        return fields
    count = 1 if x.scale.numel() == 1 else math.prod(shape[:-1])
    zero = memory.vector(x.zero, shape[-1] if x.has_column_zeros else count)
    fields |= {"scale": memory.vector(x.scale, count), "zero": zero}
    return fields | {"group": count > 1, "column_zeros": x.has_column_zeros}


def _merged_rows(weight: Tensor, geometry: Geometry) -> Tensor:
    """As [outputs, *taps, inputs]. An output's weights for the other groups that its own is merged with are zero."""
    rows, merged = weight.movedim(1, -1), jobs.merged_groups(geometry)
    if merged == 1:
        return rows.contiguous()
    wide = rows.new_zeros(*rows.shape[:-1], merged, rows.shape[-1])
    wide[_own_groups(geometry)] = rows
    return wide.flatten(-2)


def _own_groups(geometry: Geometry) -> tuple[Any, ...]:
    """The index of each output's own weights in [outputs, *taps, merged groups, inputs of a group]."""
    outputs = np.arange(geometry.outputs)
    groups = outputs // (geometry.outputs // geometry.groups)
    return outputs, ..., groups % jobs.merged_groups(geometry), slice(None)


class Native(Kernel):
    """Named after its instruction set."""

    def __init__(self, name: str) -> None:
        self.name = name

    @property
    def _engine(self) -> engine.Engine:
        found = engine.load(self.name)
        assert isinstance(found, engine.Engine), found
        return found

    def why_missing(self) -> str | None:
        found = engine.load(self.name)
        return found if isinstance(found, str) else None

    def supports(self, geometry: Geometry) -> bool:
        return jobs.is_supported(geometry)

    def is_fast(self) -> bool:
        return engine.load(self.name) is engine.engine()

    def pack(self, weight: Tensor, geometry: Geometry, qmax: int) -> Packed:
        if weight.shape != geometry.stored_shape or weight.dtype is not geometry.stored_dtype:
            raise ValueError(
                f"expected {geometry.stored_dtype} {list(geometry.stored_shape)}, found {weight.dtype} {weight.shape}"
            )
        if geometry.is_depthwise:
            return Packed(geometry, {"taps": weight.flatten(1).T.clone(memory_format=torch.contiguous_format)})
        library, group, bits = self._engine.library, geometry.weight_group, geometry.weight_bits
        rows, inputs = _merged_rows(weight, geometry), geometry.depth * jobs.merged_groups(geometry)
        panels = math.ceil(geometry.outputs / library.c.panel_outputs(bits))
        depth = library.c.packed_depth(inputs, bits)
        panel_bytes = library.c.panel_bytes(depth, group, bits)
        fields: dict[str, Any] = {"outputs": geometry.outputs, "depth": depth, "bytes": panel_bytes, "group": group}
        fields |= {"bits": bits, "inputs": inputs, "qmax": qmax}
        fields["data"] = huge_pages.empty_bytes(panels * panel_bytes).view(panels, panel_bytes)
        fields["first_excess"] = rows.new_empty(panels + 1, dtype=torch.int64)

        def fill() -> int:
            words = memory.resolved(self._engine.declarations.words("Packed", fields))
            return library.c.pack(words.buffer_info()[0], memory.address(rows), inputs, qmax)

        if count := fill():
            fields["excess"] = rows.new_empty(count, 4 * library.c.panel_outputs(bits))
            fields["excess_input"] = rows.new_empty(count, dtype=torch.int32)
            fill()
        return Packed(geometry, fields)

    def unpack(self, packed: Packed) -> Tensor:
        g = packed.geometry
        if g.is_depthwise:
            return packed.fields["taps"].T.reshape(g.weight_shape).contiguous()
        # In numpy, so that a graph that is being recorded sees a constant.
        if g.weight_group:
            rows: np.ndarray = np.empty(g.stored_shape, np.uint8)
        else:
            rows = np.empty((g.outputs, *g.size, jobs.merged_groups(g), g.inputs // g.groups), np.int8)
        words = memory.resolved(self._engine.declarations.words("Packed", packed.fields))
        self._engine.library.c.unpack(words.buffer_info()[0], rows.ctypes.data, packed.fields["inputs"])
        if not g.weight_group:
            rows = rows[_own_groups(g)] if g.groups > 1 else rows[..., 0, :]
        return torch.from_numpy(np.ascontiguousarray(np.moveaxis(rows, -1, 1)))

    def run(
        self, packed: Packed, x: QuantizedTensor, scale: Tensor, bias: Tensor, epilogue: Epilogue = NO_EPILOGUE
    ) -> Tensor | QuantizedTensor:
        g, (residual, activation, quantizer) = packed.geometry, epilogue
        shape = (*x.values.shape[: g.dims + 1 if g.dims else -1], g.inputs)
        size = g.output_shape(shape)
        if min(size) < 1 or (g.dims and x.scale.numel() > 1):
            raise RuntimeError(f"the input {list(shape[1:-1])} does not fit the convolution's window {list(g.size)}")
        if x.has_column_zeros and not g.is_depthwise:
            raise ValueError("only a depthwise layer takes codes with a zero for each channel")
        out: Tensor | QuantizedTensor = self._engine.empty(size, torch.float32)
        then = {
            "scale": memory.vector(scale, g.outputs),
            "bias": memory.vector(bias, g.outputs),
            "activation": {"kind": activation},
        }
        if quantizer and quantizer.scale is not None and quantizer.zero is not None:
            out = QuantizedTensor(x.values.new_empty(size), quantizer.scale, quantizer.zero)
        writing = {"factor": memory.vector(quantizer.factor, g.outputs), "qmax": quantizer.qmax} if quantizer else {}
        if isinstance(residual, QuantizedTensor) and residual.scale.numel() > 1:
            residual = residual.decode()  # the epilogue reads codes with one scale
        fields = then | {"other": None if residual is None else _matrix(residual, size)}
        fields["out"] = _matrix(out, size) | writing
        rows, spatial = {"count": math.prod(size[:-1])}, jobs.product_windows(g, shape[1:-1], size[1:-1], g.padding)
        self._engine.run_jobs([jobs.product(g, rows, _matrix(x, shape), spatial, packed.fields, fields)])
        return out
