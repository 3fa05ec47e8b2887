"""Embedding tables: in 8 bits with a float scale and offset for each row, or in 4 or 5 as a linear layer's are."""

import math
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from autoq.models.swapped import read_only
from autoq.quant import low_bit
from autoq.quant.calibration.statistics import Statistics
from autoq.quant.choice import SKIP, Choice
from autoq.quant.geometry import Geometry
from autoq.quant.layers.base import Layer, LayerHandler, QuantLayer, inherit


def unsigned(codes: Tensor) -> Tensor:
    """A linear layer's weights, as a table holds them."""
    return codes if codes.dtype is torch.uint8 else codes.view(torch.uint8) ^ 128


class QuantEmbedding(QuantLayer):
    qweight: Tensor
    scale: Tensor
    offset: Tensor | None

    def __init__(self, weight: Tensor, choice: Choice) -> None:
        super().__init__(choice, "torch", weight.dtype)
        self.geometry = Geometry(*weight.shape[::-1]).for_choice(choice)
        self.register_buffer("qweight", torch.empty(self.geometry.stored_shape, dtype=torch.uint8))
        self.register_buffer("scale", torch.empty(len(weight), 1, dtype=torch.float32))
        self.register_buffer("offset", None if self.geometry.weight_group else torch.empty_like(self.scale))

    def take_codes(self, codes: Tensor, scale: Tensor) -> None:
        """A tied linear layer's, as `unsigned` gives them, so that the table is stored once."""
        self.qweight, self.scale = codes, scale[:, None].clone()
        self.offset = None if self.geometry.weight_group else -128 * self.scale

    def _table(self) -> Tensor:
        return self._rows(torch.arange(len(self.qweight)))

    @property
    def weight(self) -> Tensor:
        return read_only(self.geometry.weight_shape, self.float_dtype, self._table)

    def _rows(self, index: Tensor) -> Tensor:
        rows = self.geometry.integers(F.embedding(index, self.qweight)).float().mul_(F.embedding(index, self.scale))
        return (rows if self.offset is None else rows.add_(F.embedding(index, self.offset))).to(self.float_dtype)

    def forward(self, input: Tensor) -> Tensor:
        return self._rows(input)


class QuantEmbeddingBag(QuantEmbedding):
    mode: str
    include_last_offset: bool
    padding_idx: int | None

    def forward(self, input: Tensor, offsets: Tensor | None = None, per_sample_weights: Tensor | None = None) -> Tensor:
        # Decode only the rows in use, into a small table whose row 0 stands for padding.
        table = F.pad(self._rows(input.reshape(-1)), (0, 0, 1, 0))
        index = torch.arange(1, input.numel() + 1, dtype=input.dtype).reshape(input.shape)
        if self.padding_idx is not None:
            index = index.masked_fill(input == self.padding_idx, 0)
        return F.embedding_bag(
            index,
            table,
            offsets,
            mode=self.mode,
            per_sample_weights=per_sample_weights,
            include_last_offset=self.include_last_offset,
            padding_idx=None if self.padding_idx is None else 0,
        )


def _stored_bytes(table: Tensor, choice: Choice) -> int:
    geometry = Geometry(*table.shape[::-1]).for_choice(choice)
    floats_in_a_row = 1 if geometry.weight_group else 2  # a scale, and in 8 bits an offset
    return math.prod(geometry.stored_shape) + 4 * floats_in_a_row * len(table)


class EmbeddingHandler(LayerHandler):
    types = (nn.Embedding, nn.EmbeddingBag)
    modes = ("weight_only",)

    def refusal(self, source: Any) -> str | None:
        return "max_norm rewrites its table as it runs" if source.max_norm is not None else None

    def resolve(self, layer: Layer, choice: Choice) -> Choice:
        """In a very narrow table the scales, or the padding of low-bit rows, outweigh what the codes save."""
        if choice.mode == "skip":
            return SKIP
        forms = [Choice("weight_only", per_channel=True)]
        if choice.is_low_bit:
            forms.insert(0, replace(forms[0], weight_bits=choice.weight_bits, group_size=choice.group_size))
        table = layer.source.weight
        return next((form for form in forms if _stored_bytes(table, form) < table.nbytes), SKIP)

    def blank(self, layer: Layer, choice: Choice, kernel: str | None) -> QuantEmbedding:
        bag = isinstance(layer.source, nn.EmbeddingBag)
        built = (QuantEmbeddingBag if bag else QuantEmbedding)(layer.source.weight, choice)
        inherit(built, layer.module, [*layer.module._parameters] if layer.module is not layer.source else ["weight"])
        inherit(built, layer.source, ["weight"])
        return built

    def fill(self, built: QuantEmbedding, layer: Layer, statistics: Statistics | None, cache: dict[Any, Any]) -> None:
        if group := built.geometry.weight_group:
            bits = built.geometry.weight_bits
            if (group, bits) not in cache:
                weight = layer.source.weight.detach().float()
                multipliers, scale = low_bit.fit(weight, group, bits)
                codes = low_bit.nearest(weight, multipliers, scale, group, bits)
                cache[group, bits] = low_bit.stored(codes, multipliers, bits), scale[:, None]
            built.qweight, built.scale = cache[group, bits]
            return
        if "table" not in cache:
            weight = layer.source.weight.detach().float()
            low, high = weight.amin(1, keepdim=True), weight.amax(1, keepdim=True)
            scale = (high - low) / 255
            codes = (weight - low).div_(scale.clamp(min=1e-38)).round_().clamp_(max=255).to(torch.uint8)
            cache["table"] = codes.contiguous(), scale, low
        built.qweight, built.scale, built.offset = cache["table"]
