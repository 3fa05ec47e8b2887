"""What the engine needs of a layer, whether that is one of autoq's or the user's own in float."""

from typing import NamedTuple

import torch
from torch import Tensor, nn

from autoq.quant.discovery import source_of
from autoq.quant.geometry import Geometry
from autoq.quant.layers.embedding import QuantEmbedding
from autoq.quant.layers.int8 import Int8Linear
from autoq.quant.layers.linear import Bf16Linear, QuantLinear, WeightOnlyLinear


class LayerForm(NamedTuple):
    geometry: Geometry | None  # None for a table
    weight: Tensor | None  # None if it is packed, or cannot be read where it lies
    scale: Tensor | None = None
    bias: Tensor | None = None
    table: Geometry | None = None  # with an output for each entry


def form_of(layer: nn.Module) -> LayerForm | None:
    if isinstance(layer, Int8Linear):
        return LayerForm(layer.geometry, None, layer.scale, layer.offset)
    if isinstance(layer, WeightOnlyLinear):
        return LayerForm(layer.geometry, layer.qweight, layer.scale, layer.offset)
    if isinstance(layer, QuantLinear):
        weight = layer.hweight if isinstance(layer, Bf16Linear) else layer.float_weight()
        return LayerForm(layer.geometry, weight, None, layer.offset)
    if type(layer) is QuantEmbedding:
        return LayerForm(None, layer.qweight, layer.scale, layer.offset, layer.geometry)
    source = source_of(layer)
    if not isinstance(source, nn.Embedding | nn.Linear | nn.Conv1d | nn.Conv2d | nn.Conv3d):
        return None
    # A registered conversion may have copied the tensors, and the copies would not follow the layer's own.
    own = {tensor.data_ptr() for tensor in layer.parameters()}
    readable = all(tensor.data_ptr() in own and tensor.dtype is torch.float32 for tensor in source.parameters())
    if isinstance(source, nn.Embedding):
        return LayerForm(None, source.weight if readable else None, table=Geometry(*source.weight.shape[::-1]))
    return LayerForm(Geometry.of(source), source.weight if readable else None, None, source.bias)
