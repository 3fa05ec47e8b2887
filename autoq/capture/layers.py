"""Describes a layer to the compiler, whether that is one of autoq's or the user's own in float."""

from collections.abc import Hashable, Mapping
from dataclasses import fields
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from autoq.capture.dtypes import ir_dtype
from autoq.engine.ir.layers import Dimensions, Layer, Product, Quantization, Table
from autoq.engine.ir.views import View
from autoq.engine.native import jobs
from autoq.quant import low_bit, machine
from autoq.quant.discovery import source_of
from autoq.quant.geometry import Geometry
from autoq.quant.kernels import memory
from autoq.quant.kernels.engine import Engine
from autoq.quant.layers.embedding import QuantEmbedding
from autoq.quant.layers.int8 import Int8Linear
from autoq.quant.layers.linear import Bf16Linear, QuantLinear, WeightOnlyLinear


class LayerForm(NamedTuple):
    geometry: Geometry  # a table has an output for each entry
    weight: Tensor | None  # None if it is packed, or cannot be read in place
    scale: Tensor | None = None
    bias: Tensor | None = None
    is_table: bool = False


def form_of(layer: nn.Module) -> LayerForm | None:
    """None unless it is a linear layer, a convolution or an embedding."""
    if isinstance(layer, Int8Linear):
        return LayerForm(layer.geometry, None, layer.scale, layer.offset)
    if isinstance(layer, WeightOnlyLinear):
        return LayerForm(layer.geometry, layer.qweight, layer.scale, layer.offset)
    if isinstance(layer, QuantLinear):
        weight = layer.hweight if isinstance(layer, Bf16Linear) else layer.float_weight()
        return LayerForm(layer.geometry, weight, None, layer.offset)
    if type(layer) is QuantEmbedding:
        return LayerForm(layer.geometry, layer.qweight, layer.scale, layer.offset, is_table=True)
    source = source_of(layer)
    if not isinstance(source, nn.Embedding | nn.Linear | nn.Conv1d | nn.Conv2d | nn.Conv3d):
        return None
    # A registered conversion may have copied the tensors, and the copies would not follow the layer's own.
    addresses = {tensor.data_ptr() for tensor in layer.parameters()}
    readable = all(tensor.data_ptr() in addresses and tensor.dtype is torch.float32 for tensor in source.parameters())
    if isinstance(source, nn.Embedding):
        entries, width = source.weight.shape
        as_stored = readable and source.max_norm is None
        return LayerForm(Geometry(width, entries), source.weight if as_stored else None, is_table=True)
    return LayerForm(Geometry.of(source), source.weight if readable else None, None, source.bias)


def _is_readable(form: LayerForm) -> bool:
    """Native code takes a linear layer's 8-bit or float weights at any strides, and all others contiguous."""
    geometry, weight = form.geometry, form.weight
    if weight is None or weight.shape != geometry.stored_shape or not jobs.is_supported_in_floats(geometry):
        return False
    needs_contiguous = form.is_table or geometry.dims or geometry.weight_group
    return (weight.is_contiguous() or not needs_contiguous) and (form.bias is None or form.bias.is_contiguous())


def _dimensions(geometry: Geometry) -> Dimensions:
    return Dimensions(**{field.name: getattr(geometry, field.name) for field in fields(Dimensions)})


class LayerDescriptions:
    """`layers` has those that the compiler can do something with, and `weights` the tensors that they name."""

    def __init__(self, modules: Mapping[str, nn.Module], engine: Engine | None) -> None:
        self._engine = engine
        self._quantizations: dict[Hashable, Quantization] = {}
        self.weights: dict[str, Tensor] = {}
        described = {name: self._layer(name, module) for name, module in modules.items()}
        self.layers = {name: layer for name, layer in described.items() if layer}

    def _view(self, name: str, tensor: Tensor) -> View:
        self.weights[name] = tensor
        return View.of_weight(name, ir_dtype(tensor.dtype), tuple(tensor.shape), tensor.stride())

    def _vector(self, name: str, tensor: Tensor | None, length: int) -> View | None:
        if (values := memory.vector(tensor, length)) is None:
            return None
        self.weights[name] = values
        return View.of_weight(name, ir_dtype(values.dtype), (length,))

    def _layer(self, name: str, module: nn.Module) -> Layer | None:
        if isinstance(module, Int8Linear):
            return self._int8(name, module)
        if type(module) is Bf16Linear and machine.has_bf16():
            return None  # oneDNN has the bf16 instructions, which the engine lacks
        form = form_of(module)
        if not (self._engine and form and _is_readable(form)):
            return None
        geometry = form.geometry
        weights = self._stored_weights(name, form)
        scale = self._vector(f"{name}:scale", form.scale, geometry.outputs)
        bias = self._vector(f"{name}:bias", form.bias, geometry.outputs)
        if form.is_table:
            return Table(geometry.outputs, geometry.inputs, weights, scale, bias)
        return Product(_dimensions(geometry), weights, scale, bias)

    def _stored_weights(self, name: str, form: LayerForm) -> dict[str, Any]:
        """The Weights struct."""
        geometry, weight = form.geometry, form.weight
        assert weight is not None
        if geometry.weight_group or form.is_table:
            wanted = torch.float32 if form.scale is None else torch.uint8
            if weight.dtype is not wanted:
                raise ValueError(f'layer "{name}" must have weights of {wanted}, not {weight.dtype}')
        return {
            "data": self._view(f"{name}:weight", weight),
            "type": jobs.dtype_name(weight),
            "outputs": geometry.outputs,
            "output_stride": weight.stride(0),
            "input_stride": 1 if geometry.dims else weight.stride(1),
            "group": geometry.weight_group,
            "bits": geometry.weight_bits,
            "multipliers": low_bit.code_bytes(geometry.inputs, geometry.weight_bits),
        }

    def _int8(self, name: str, module: Int8Linear) -> Product | None:
        geometry = module.geometry
        is_native = self._engine is not None and module.kernel == self._engine.name
        if not is_native and geometry.dims and module.choice.per_token:
            return None  # another kernel takes one image at a time
        packed = module.packed.fields if is_native else {}
        weights = {
            field: self._view(f"{name}:{field}", value) if isinstance(value, Tensor) else value
            for field, value in packed.items()
        }
        return Product(
            _dimensions(geometry),
            weights,
            scale=self._vector(f"{name}:scale", module.scale, geometry.outputs),
            bias=self._vector(f"{name}:bias", module.offset, geometry.outputs),
            quantization=self._quantization(name, module),
            torch_kernel=None if is_native else module.kernel,
        )

    def _quantization(self, name: str, module: Int8Linear) -> Quantization:
        quantizer = module.quantizer
        settings = quantizer.qmax, quantizer.symmetric, bool(module.choice.per_token)
        tensors = quantizer.factor, quantizer.scale, quantizer.zero
        values = (None if tensor is None else tensor.numpy(force=True).tobytes() for tensor in tensors)
        key = settings, quantizer.rotation, *values
        if key not in self._quantizations:
            zeros = module.geometry.inputs if quantizer.has_column_zeros else 1
            self._quantizations[key] = Quantization(
                *settings,
                factor=self._vector(f"{name}:factor", quantizer.factor, module.geometry.inputs),
                scale=self._vector(f"{name}:input_scale", quantizer.scale, 1),
                zero=self._vector(f"{name}:input_zero", quantizer.zero, zeros),
                rotation=quantizer.rotation,
            )
        return self._quantizations[key]
