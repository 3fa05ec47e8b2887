"""Tables that are tied to each other or to a linear layer, and so are stored once."""

from collections import defaultdict
from collections.abc import Mapping
from typing import Any

import torch
from torch import nn

from autoq.quant.calibration.channels import scales_channels
from autoq.quant.choice import INT8_MODES, Choice
from autoq.quant.layers.base import Layer
from autoq.quant.layers.embedding import QuantEmbedding, unsigned
from autoq.quant.layers.linear import IntWeightLinear


def tied(layers: Mapping[str, Layer]) -> list[list[str]]:
    """The names of the layers on one weight, for each that is a table."""
    groups = defaultdict(list)
    for name, layer in layers.items():
        if layer.handler and isinstance(layer.source, nn.Linear | nn.Embedding | nn.EmbeddingBag):
            weight = layer.source.weight
            groups[weight.data_ptr(), weight.shape, weight.stride()].append(name)
    shared = [names for names in groups.values() if len(names) > 1]
    return [names for names in shared if not all(isinstance(layers[name].source, nn.Linear) for name in names)]


def lends_codes(choice: Choice) -> bool:
    """Whether a table can use such a linear layer's. A smoothed or rotated layer's are of another matrix."""
    return choice.mode in (*INT8_MODES, "weight_only") and not scales_channels(choice)


def share_codes(built: list[nn.Module], cache: dict[Any, Any]) -> None:
    """Among the layers on one weight."""
    heads = [layer for layer in built if isinstance(layer, IntWeightLinear) and lends_codes(layer.choice)]
    for table in built if heads else ():
        if isinstance(table, QuantEmbedding) and table.geometry == heads[0].geometry:
            if cache.get("head's scale") is not heads[0].scale:
                cache["head's scale"], cache["head's codes"] = heads[0].scale, unsigned(heads[0].qweight)
            table.take_codes(cache["head's codes"], heads[0].scale)


def borrowed(model: nn.Module) -> dict[QuantEmbedding, IntWeightLinear]:
    """The tables that, by their scales, hold a linear layer's codes."""
    tables = [part for part in model.modules() if isinstance(part, QuantEmbedding)]
    heads = [part for part in model.modules() if isinstance(part, IntWeightLinear)] if tables else []
    return {
        table: head
        for table in tables
        for head in heads
        if table.geometry == head.geometry and torch.equal(table.scale[:, 0], head.scale)
    }
