"""The quantized forms of a linear layer's or convolution's weight, each shared by every model built with it."""

from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from autoq.quant import nibbles
from autoq.quant.calibration.rounding import gptq
from autoq.quant.calibration.statistics import Statistics
from autoq.quant.choice import Choice, weight_qmax
from autoq.quant.geometry import Geometry
from autoq.quant.kernels.quantizer import quantize_weight
from autoq.quant.kernels.registry import KERNELS
from autoq.quant.layers.base import Layer

_KEPT = 2  # forms of one weight that stay between builds, besides those that GPTQ rounded


@dataclass
class Weight:
    geometry: Geometry
    unpacked: Tensor | None  # until a kernel has packed it
    scale: Tensor
    factor: Tensor | None
    packs: dict[tuple[str, int], Any] = field(default_factory=dict)  # by kernel and largest input code

    @property
    def codes(self) -> Tensor:
        if self.unpacked is not None:
            return self.unpacked
        (kernel, _), packed = next(iter(self.packs.items()))
        return KERNELS[kernel].unpack(packed)

    @cached_property
    def overflows(self) -> bool:
        """Whether a sum could pass the 32 bits in which the fast kernels add."""
        g = self.geometry
        if g.depth * 255 * 127 * (8 if g.weight_group else 1) < 2**31:
            return False
        return any(
            int(g.integers(rows).abs().sum(1).max()) * 255 >= 2**31 for rows in nibbles.chunks(self.codes.flatten(1))
        )

    def packed(self, kernel: str, qmax: int) -> Any:
        if (kernel, qmax) not in self.packs:
            self.packs[kernel, qmax] = KERNELS[kernel].pack(self.codes, self.geometry, qmax)
            self.unpacked = None
        return self.packs[kernel, qmax]

    def effective(self) -> Tensor:
        """The float weight that the codes amount to, by group."""
        g = self.geometry
        values = g.by_group(g.integers(self.codes)).float().mul_(self.scale.reshape(g.groups, -1, 1, 1))
        return values if self.factor is None else values.mul_(self.factor.reshape(g.groups, 1, -1, 1))


def float_weight(layer: Layer) -> Tensor:
    return Geometry.of(layer.source).by_group(layer.source.weight.detach().float())


def key_of(choice: Choice) -> tuple[Any, ...]:
    return (
        weight_qmax(choice),
        choice.per_channel,
        choice.smooth,
        choice.weight_bits,
        choice.group_size,
        choice.rounding,
    )


def _smoothing(weight: Tensor, strength: float, statistics: Statistics) -> Tensor:
    """SmoothQuant: shrink the input channels that hold outliers, and grow their weights to match."""
    inputs = torch.maximum(-statistics.low, statistics.high)
    inputs = inputs.clamp(min=max(float(inputs.median()) * 0.05, float(inputs.max()) * 1e-5, 1e-12))
    weights = torch.maximum(weight.amax((1, 3)), -weight.amin((1, 3))).flatten()
    weights = weights.clamp(min=max(float(weights.max()) * 1e-4, 1e-12))
    return weights ** (1 - strength) / inputs**strength


def _made(layer: Layer, choice: Choice, statistics: Statistics | None) -> Weight:
    weight, factor, g = float_weight(layer), None, Geometry.of(layer.source).for_choice(choice)
    if choice.smooth is not None:
        assert statistics
        factor = _smoothing(weight, choice.smooth, statistics)
        weight = weight / factor.reshape(len(weight), 1, -1, 1)
    weight, covariance = weight.reshape(g.weight_shape), None
    if choice.rounding == "gptq":
        assert statistics
        covariance = statistics.covariance()
        covariance = covariance if factor is None else covariance.mul_(factor).mul_(factor[:, None])
    if group := g.weight_group:
        multipliers, scale = nibbles.fit(
            weight, group, None if covariance is None else covariance.diagonal().clamp(min=1e-30).sqrt()
        )
        if covariance is None:
            codes = nibbles.nearest(weight, multipliers, scale, group)
        else:
            codes = gptq(weight, covariance, multipliers * scale[:, None], group, -8, 7)
        return Weight(g, nibbles.stored(codes, multipliers), scale, factor)
    codes, scale = quantize_weight(weight, qmax := weight_qmax(choice), bool(choice.per_channel))
    if covariance is not None:
        codes = gptq(weight, covariance, scale[:, None], g.inputs, -qmax, qmax)
    return Weight(g, codes, scale, factor)


def weight_for(layer: Layer, choice: Choice, statistics: Statistics | None, cache: dict[Any, Any]) -> Weight:
    kept, key = cache.setdefault(choice.rounding or "weights", {}), key_of(choice)
    kept[key] = found = kept.pop(key, None) or _made(layer, choice, statistics)
    if len(kept) > _KEPT and not choice.rounding:
        del kept[next(iter(kept))]
    return found
