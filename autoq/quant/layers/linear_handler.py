"""Quantizes linear layers and convolutions: smoothing, ranges and bias correction."""

import math
from collections.abc import Collection
from typing import Any

import torch
from torch import Tensor, nn

from autoq.quant.calibration.statistics import Statistics
from autoq.quant.choice import INT8_MODES, SKIP, Choice, eight_bit, input_qmax
from autoq.quant.geometry import Geometry
from autoq.quant.kernels import registry as kernels
from autoq.quant.kernels.quantizer import Quantizer
from autoq.quant.layers.base import Layer, LayerHandler, inherit
from autoq.quant.layers.int8 import Int8Linear
from autoq.quant.layers.linear import Bf16Linear, IntWeightLinear, PackedFloatLinear, QuantLinear, WeightOnlyLinear
from autoq.quant.layers.weights import Weight, float_weight, key_of, weight_for


def _quantizer(choice: Choice, statistics: Statistics, factor: Tensor | None, per_token: bool) -> Quantizer:
    qmax, symmetric = input_qmax(choice), bool(choice.symmetric)
    if choice.mode == "dynamic":
        return Quantizer(qmax, symmetric, per_token, factor)
    assert choice.observer
    scale, zero = statistics.observer(choice.observer, choice.smooth, factor).qparams(qmax, symmetric)
    return Quantizer(qmax, symmetric, False, factor, scale, zero)


def _rounding(choice: Choice, statistics: Statistics, factor: Tensor | None) -> Tensor:
    """What encoding adds to the sampled windows, in the float input's units."""
    sample = statistics.sample.transpose(1, 2).contiguous()
    quantizer = _quantizer(choice, statistics, factor, bool(choice.per_token) and not statistics.geometry.dims)
    decoded = quantizer(sample).decode()
    return ((decoded if factor is None else decoded / factor) - sample).transpose(1, 2)


def _times(weight: Tensor, window: Tensor) -> Tensor:
    return torch.bmm(weight.flatten(2), window.reshape(len(weight), -1, 1)).flatten()


def _stored_bytes(layer: Layer, choice: Choice) -> int:
    """Of the tensors that docs/saved-format.md lists for this choice."""
    geometry = Geometry.of(layer.source).for_choice(choice)
    weights = math.prod(geometry.stored_shape)
    if choice.mode == "bf16":
        return 2 * weights + 4 * geometry.outputs
    floats = 2 * geometry.outputs  # a scale and an offset
    if choice.smooth is not None:
        floats += geometry.inputs
    if choice.mode == "static":
        floats += 2
    return weights + 4 * floats


class LinearHandler(LayerHandler):
    types = (nn.Linear, nn.Conv1d, nn.Conv2d, nn.Conv3d)
    modes = ("static", "dynamic", "weight_only", "bf16")

    def statistics(self, layer: Layer, observers: Collection[str]) -> Statistics:
        return Statistics(Geometry.of(layer.source), observers)

    def kernels(self, layer: Layer, choice: Choice) -> list[str]:
        geometry = Geometry.of(layer.source).for_choice(choice)
        if choice.mode in INT8_MODES:
            return kernels.candidates(geometry)
        packs = (
            geometry.dims in (0, 2)
            and layer.source.weight.dtype == torch.float32
            and torch.backends.mkldnn.is_available()
            and torch.backends.mkldnn.enabled
        )
        return ["torch", "onednn_float"] if choice == SKIP and packs else ["torch"]

    def resolve(self, layer: Layer, choice: Choice) -> Choice:
        """In a very narrow layer the scales, or the padding of 4-bit rows, outweigh what the codes save."""
        float_bytes = sum(tensor.nbytes for tensor in (layer.source.weight, layer.source.bias) if tensor is not None)
        for wanted in choice, eight_bit(choice):
            resolved = self._with_defaults(layer, wanted)
            if resolved == SKIP or _stored_bytes(layer, resolved) <= float_bytes:
                return resolved
        return SKIP

    def _with_defaults(self, layer: Layer, choice: Choice) -> Choice:
        linear = isinstance(layer.source, nn.Linear)
        unset = "dynamic" if choice.per_token is not None or (linear and not choice.observer) else "static"
        mode, per_channel = choice.mode or unset, choice.per_channel is not False
        if mode not in (*INT8_MODES, "weight_only"):
            return Choice(mode)
        weights: dict[str, Any] = {"rounding": "gptq"} if linear and choice.rounding == "gptq" else {}
        if four := linear and choice.weight_bits == 4:
            weights, per_channel = weights | {"weight_bits": 4, "group_size": choice.group_size}, True
        if mode == "weight_only":
            return Choice(mode, per_channel=per_channel, **weights)
        return Choice(
            mode,
            (choice.observer or "histogram") if mode == "static" else None,
            not four and (kernels.safe_range() if choice.reduce_range is None else choice.reduce_range),
            bool(choice.symmetric),
            per_channel,
            None if mode == "static" else choice.per_token is not False,
            choice.smooth,
            **weights,
        )

    def blank(self, layer: Layer, choice: Choice, kernel: str | None) -> QuantLinear:
        geometry, weight = Geometry.of(layer.source).for_choice(choice), layer.source.weight
        built: QuantLinear
        if choice == SKIP:
            built = PackedFloatLinear(geometry, weight.dtype)
        elif choice.mode in INT8_MODES:
            built = Int8Linear(geometry, choice, kernels.pick(geometry, kernel), weight.dtype)
        else:
            built = (Bf16Linear if choice.mode == "bf16" else WeightOnlyLinear)(geometry, choice, "torch", weight.dtype)
        built.has_bias = layer.source.bias is not None
        own = getattr(layer.module, "weight", None)
        built.transposed = (
            isinstance(own, Tensor) and own.dim() == 2 and (own.shape, own.stride()) != (weight.shape, weight.stride())
        )
        inherit(
            built, layer.module, ["weight", "bias"] if layer.module is layer.source else [*layer.module._parameters]
        )
        return built

    def fill(self, built: QuantLinear, layer: Layer, statistics: Statistics | None, cache: dict[Any, Any]) -> None:
        source, choice, geometry = layer.source, built.choice, built.geometry
        built.offset = built.offset.zero_() if source.bias is None else source.bias.detach().float()
        if isinstance(built, PackedFloatLinear):
            built.fweight = source.weight.detach().contiguous()
            if not geometry.dims:
                built.derived = cache.setdefault("float", {})
            return
        if isinstance(built, Bf16Linear):
            built.hweight = source.weight.detach().bfloat16().contiguous()
            return
        assert isinstance(built, IntWeightLinear)
        weight = weight_for(layer, choice, statistics, cache)
        built.scale = weight.scale
        if statistics and statistics.count:
            if choice not in cache:
                cache[choice] = self._calibrated(layer, choice, statistics, weight)
            correction, quantizer = cache[choice]
            built.offset = built.offset + correction
            if quantizer:
                built.factor, built.input_scale, built.input_zero = quantizer.factor, quantizer.scale, quantizer.zero
        if not isinstance(built, Int8Linear):
            built.qweight = weight.unpacked = weight.codes
            return
        if weight.overflows:
            built.kernel = "portable"
        built.packed = weight.packed(built.kernel, input_qmax(choice))

    def _calibrated(
        self, layer: Layer, choice: Choice, statistics: Statistics, weight: Weight
    ) -> tuple[Tensor, Quantizer | None]:
        """The mean output error on the calibration data, which the bias can cancel for free, and the encoder."""
        mean, quantizer = statistics.mean, None
        seen = mean
        if choice.mode in INT8_MODES:
            quantizer = _quantizer(choice, statistics, weight.factor, False)
            seen = mean + _rounding(choice, statistics, weight.factor).mean(0)
        return _times(float_weight(layer), mean) - _times(weight.effective(), seen), quantizer

    def estimate(self, layer: Layer, choice: Choice, statistics: Statistics | None, cache: dict[Any, Any]) -> float:
        """The output's squared error if the errors of different inputs are independent."""
        assert statistics
        if choice.mode == "bf16":
            return 0.0
        known, key = cache.setdefault("errors", {}), key_of(choice)
        if "power" not in known:
            known["power"] = float_weight(layer).square().sum(1).flatten()
            known["variance"] = (statistics.sample - statistics.mean).square().mean(0).flatten()
        if key not in known:
            weight = weight_for(layer, choice, statistics, cache)
            errors = weight.effective().sub_(float_weight(layer)).square_().sum(1).flatten()
            known[key] = float(errors @ known["variance"]), weight.factor
        error, factor = known[key]
        if choice.mode in INT8_MODES:
            error += float(_rounding(choice, statistics, factor).square().mean(0).flatten() @ known["power"])
        return error
