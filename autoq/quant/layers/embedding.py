"""Embedding tables in 8 bits, with a float scale and offset for each row."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from autoq.quant.calibration.statistics import Statistics
from autoq.quant.choice import SKIP, Choice
from autoq.quant.layers.base import Layer, LayerHandler, QuantLayer, inherit, read_only


def unsigned(codes: Tensor) -> Tensor:
    return codes.view(torch.uint8) ^ 128


class QuantEmbedding(QuantLayer):
    qweight: Tensor
    scale: Tensor
    offset: Tensor

    def __init__(self, weight: Tensor, choice: Choice) -> None:
        super().__init__(choice, "torch", weight.dtype)
        self.register_buffer("qweight", torch.empty(weight.shape, dtype=torch.uint8))
        self.register_buffer("scale", torch.empty(len(weight), 1, dtype=torch.float32))
        self.register_buffer("offset", torch.empty(len(weight), 1, dtype=torch.float32))

    def take_codes(self, codes: Tensor, scale: Tensor) -> None:
        """A tied linear layer's, as `unsigned` gives them, so that the table is stored once."""
        self.qweight, self.scale, self.offset = codes, scale[:, None].clone(), -128 * scale[:, None]

    def _table(self) -> Tensor:
        return (self.qweight * self.scale + self.offset).to(self.float_dtype)

    @property
    def weight(self) -> Tensor:
        return read_only(self.qweight.shape, self.float_dtype, self._table)

    def _rows(self, index: Tensor) -> Tensor:
        rows = F.embedding(index, self.qweight).float()
        return rows.mul_(F.embedding(index, self.scale)).add_(F.embedding(index, self.offset)).to(self.float_dtype)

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


class EmbeddingHandler(LayerHandler):
    types = (nn.Embedding, nn.EmbeddingBag)
    modes = ("weight_only",)

    def refusal(self, source: Any) -> str | None:
        return "max_norm rewrites its table as it runs" if source.max_norm is not None else None

    def resolve(self, layer: Layer, choice: Choice) -> Choice:
        return SKIP if choice.mode == "skip" else Choice("weight_only", per_channel=True)

    def blank(self, layer: Layer, choice: Choice, kernel: str | None) -> QuantEmbedding:
        bag = isinstance(layer.source, nn.EmbeddingBag)
        built = (QuantEmbeddingBag if bag else QuantEmbedding)(layer.source.weight, choice)
        inherit(built, layer.module, [*layer.module._parameters] if layer.module is not layer.source else ["weight"])
        inherit(built, layer.source, ["weight"])
        return built

    def fill(self, built: QuantEmbedding, layer: Layer, statistics: Statistics | None, cache: dict[Any, Any]) -> None:
        if "table" not in cache:
            weight = layer.source.weight.detach().float()
            low, high = weight.amin(1, keepdim=True), weight.amax(1, keepdim=True)
            scale = (high - low) / 255
            codes = (weight - low).div_(scale.clamp(min=1e-38)).round_().clamp_(max=255).to(torch.uint8)
            cache["table"] = codes.contiguous(), scale, low
        built.qweight, built.scale, built.offset = cache["table"]
