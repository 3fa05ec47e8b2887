"""The quantized forms of a linear layer's or convolution's weight, each shared by every model built with it."""

import math
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from torch import Tensor

from autoq.quant import low_bit
from autoq.quant.calibration.channels import channel_scaling
from autoq.quant.calibration.rounding import gptq
from autoq.quant.calibration.statistics import Statistics
from autoq.quant.choice import CHANNEL_INPUTS, Choice, input_qmax, weight_qmax
from autoq.quant.geometry import Geometry
from autoq.quant.kernels.quantizer import quantize_weight
from autoq.quant.kernels.registry import KERNELS
from autoq.quant.layers.base import Layer
from autoq.quant.rotation import rotated, rotated_back, rotation_of

_KEPT = 2  # forms of one weight that stay between builds, besides those that GPTQ rounded


@dataclass
class Weight:
    geometry: Geometry
    unpacked: Tensor | None  # until a kernel has packed it
    scale: Tensor
    factor: Tensor | None
    channel_zeros: Tensor | None
    rotation: int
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
        if g.depth * 255 * 127 * (2 ** (g.weight_bits - 1) if g.weight_group else 1) < 2**31:
            return False
        return any(
            int(g.integers(rows).abs().sum(1).max()) * 255 >= 2**31 for rows in low_bit.chunks(self.codes.flatten(1))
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
        values = rotated(values, self.rotation)
        return values if self.factor is None else values.mul_(self.factor.reshape(g.groups, 1, -1, 1))


def float_weight(layer: Layer) -> Tensor:
    return Geometry.of(layer.source).by_group(layer.source.weight.detach().float())


def key_of(choice: Choice) -> tuple[Any, ...]:
    """The same for choices that have the same weights."""
    own_ranges = choice.per_channel == CHANNEL_INPUTS and (input_qmax(choice), choice.symmetric)
    scaling = choice.smooth, choice.smooth_by, own_ranges, choice.rotate
    return weight_qmax(choice), choice.per_channel, scaling, choice.weight_bits, choice.group_size, choice.rounding


def _covariance(statistics: Statistics, factor: Tensor | None, rotation: int) -> Tensor:
    covariance, g = statistics.covariance(), statistics.geometry
    if factor is None:
        return covariance
    by_tap = factor.repeat_interleave(math.prod(g.size)).reshape(g.groups, g.depth, 1)
    scaled = covariance.mul_(by_tap).mul_(by_tap.mT)
    return rotated(rotated(scaled, rotation).mT, rotation).mT


def _made(layer: Layer, choice: Choice, statistics: Statistics | None) -> Weight:
    weight, g = float_weight(layer), Geometry.of(layer.source).for_choice(choice)
    factor, zeros = channel_scaling(weight, choice, statistics)
    if factor is not None:
        weight = weight / factor.reshape(g.groups, 1, -1, 1)
    rotation = rotation_of(choice, g.inputs)
    weight, covariance = rotated_back(weight.reshape(g.weight_shape), rotation), None
    if choice.rounding == "gptq":
        assert statistics
        covariance = _covariance(statistics, factor, rotation)
    if group := g.weight_group:
        importance = None if covariance is None else covariance[0].diagonal().clamp(min=1e-30).sqrt()
        multipliers, scale = low_bit.fit(weight, group, g.weight_bits, importance)
        if covariance is None:
            codes = low_bit.nearest(weight, multipliers, scale, group, g.weight_bits)
        else:
            steps = multipliers * scale[:, None]
            codes = gptq(weight[None], covariance, steps[None], group, *low_bit.code_range(g.weight_bits))[0]
        return Weight(g, low_bit.stored(codes, multipliers, g.weight_bits), scale, factor, zeros, rotation)
    codes, scale = quantize_weight(weight, qmax := weight_qmax(choice), bool(choice.per_channel))
    if covariance is not None:
        rows, steps = weight.reshape(g.groups, -1, g.depth), scale.reshape(g.groups, -1, 1)
        codes = gptq(rows, covariance, steps, g.depth, -qmax, qmax).reshape(g.weight_shape)
    return Weight(g, codes, scale, factor, zeros, rotation)


def weight_for(layer: Layer, choice: Choice, statistics: Statistics | None, cache: dict[Any, Any]) -> Weight:
    kept, key = cache.setdefault(choice.rounding or "weights", {}), key_of(choice)
    kept[key] = found = kept.pop(key, None) or _made(layer, choice, statistics)
    if len(kept) > _KEPT and not choice.rounding:
        del kept[next(iter(kept))]
    return found
