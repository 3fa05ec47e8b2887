"""Quantizes linear layers and convolutions: smoothing, ranges and bias correction."""

import math
from collections.abc import Collection
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from autoq.quant.calibration.channels import scales_channels
from autoq.quant.calibration.correction import FOLDS, confirmed_mean
from autoq.quant.calibration.statistics import Statistics
from autoq.quant.choice import CHANNEL_INPUTS, INT8_MODES, SKIP, Choice, eight_bit, input_qmax
from autoq.quant.geometry import Geometry
from autoq.quant.kernels import registry as kernels
from autoq.quant.kernels.quantizer import Quantizer
from autoq.quant.layers.base import Layer, LayerHandler, inherit
from autoq.quant.layers.int8 import Int8Linear
from autoq.quant.layers.linear import Bf16Linear, IntWeightLinear, PackedFloatLinear, QuantLinear, WeightOnlyLinear
from autoq.quant.layers.weights import Weight, float_weight, key_of, weight_for
from autoq.quant.rotation import block_for, rotated_back, rotation_of

_ESTIMATE_POSITIONS = 512


def _quantizer(choice: Choice, statistics: Statistics, factor: Tensor | None, zeros: Tensor | None) -> Quantizer:
    qmax, symmetric = input_qmax(choice), bool(choice.symmetric)
    if choice.mode == "dynamic":
        per_token = bool(choice.per_token) and not statistics.geometry.dims
        return Quantizer(qmax, symmetric, per_token, factor, rotation=rotation_of(choice, statistics.geometry.inputs))
    if zeros is not None:
        return Quantizer(qmax, symmetric, False, factor, torch.ones(1, dtype=torch.float32), zeros)
    assert choice.observer
    observer = statistics.observer(choice.observer, (choice.smooth, choice.smooth_by), factor)
    return Quantizer(qmax, symmetric, False, factor, *observer.qparams(qmax, symmetric))


def rounding_error(quantizer: Quantizer, values: Tensor) -> Tensor:
    """What encoding adds to these positions, in the float input's units."""
    decoded = rotated_back(quantizer(values).decode(), quantizer.rotation)
    return (decoded if quantizer.factor is None else decoded.div_(quantizer.factor)).sub_(values)


def _times(weight: Tensor, windows: Tensor) -> Tensor:
    """[count, outputs], from a weight by group and windows of [count, inputs, taps]."""
    by_group = windows.reshape(len(windows), len(weight), -1).transpose(0, 1)
    return torch.bmm(by_group, weight.flatten(2).mT).transpose(0, 1).flatten(1)


def _correction(layer: Layer, statistics: Statistics, weight: Weight, quantizer: Quantizer | None) -> Tensor:
    """Cancels the mean error from rounding each output's weights and each input, where that holds on other rows."""
    effective, correction = weight.effective(), torch.zeros(weight.geometry.outputs, dtype=torch.float32)
    # Only a fixed grid rounds a channel one way. With a measured range, what the folds confirm is mostly chance.
    if quantizer and quantizer.scale is not None:
        sample = statistics.sample
        by_fold = (sample.folds == torch.arange(FOLDS)[:, None]) * sample.weights
        drift = confirmed_mean(by_fold @ rounding_error(quantizer, sample.values), by_fold.sum(1))
        correction -= _times(effective, (drift[:, None] * statistics.share_inside)[None])[0]
    fold_weights = statistics.fold_weights
    means = (statistics.fold_totals / fold_weights.clamp(min=1e-300)[:, None, None]).float()
    errors = _times(effective.sub_(float_weight(layer)), means)
    return correction - confirmed_mean(errors * fold_weights[:, None], fold_weights)


def _stored_bytes(layer: Layer, choice: Choice) -> int:
    """Of the tensors that docs/saved-format.md lists for this choice."""
    geometry = Geometry.of(layer.source).for_choice(choice)
    weights = math.prod(geometry.stored_shape)
    if choice.mode == "bf16":
        return 2 * weights + 4 * geometry.outputs
    floats = 2 * geometry.outputs  # a scale and an offset
    if scales_channels(choice):
        floats += geometry.inputs
    if choice.mode == "static":
        floats += 1 + (geometry.inputs if choice.per_channel == CHANNEL_INPUTS else 1)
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
        """In a very narrow layer the scales, or the padding of low-bit rows, outweigh what the codes save."""
        float_bytes = sum(tensor.nbytes for tensor in (layer.source.weight, layer.source.bias) if tensor is not None)
        one_range = replace(choice, per_channel=choice.per_channel is not False)
        for wanted in choice, eight_bit(one_range):
            resolved = self._with_defaults(layer, wanted)
            if resolved == SKIP or _stored_bytes(layer, resolved) <= float_bytes:
                return resolved
        return SKIP

    def _with_defaults(self, layer: Layer, choice: Choice) -> Choice:
        linear = isinstance(layer.source, nn.Linear)
        is_dynamic = choice.per_token is not None or (linear and (choice.rotate or not choice.observer))
        unset = "dynamic" if is_dynamic else "static"
        mode, per_channel = choice.mode or unset, choice.per_channel is not False
        if mode not in (*INT8_MODES, "weight_only"):
            return Choice(mode)
        weights: dict[str, Any] = {"rounding": "gptq"} if choice.rounding == "gptq" else {}
        if is_low_bit := linear and choice.is_low_bit:
            weights |= {"weight_bits": choice.weight_bits, "group_size": choice.group_size}
            per_channel = True
        if mode == "weight_only":
            return Choice(mode, per_channel=per_channel, **weights)
        reduce_range = not is_low_bit and (kernels.safe_range() if choice.reduce_range is None else choice.reduce_range)
        shared = Choice(mode, None, reduce_range, bool(choice.symmetric), per_channel, **weights)
        wants_own_ranges = mode == "static" and choice.per_channel in (None, CHANNEL_INPUTS)
        if wants_own_ranges and Geometry.of(layer.source).is_depthwise:
            # These ranges clip nothing that was seen, and leave nothing to smooth.
            return replace(shared, observer="minmax", per_channel=CHANNEL_INPUTS)
        by_share = linear and choice.smooth is not None and choice.smooth_by == "share"
        smoothed = replace(shared, smooth=choice.smooth, smooth_by="share" if by_share else None)
        if mode == "static":
            return replace(smoothed, observer=choice.observer or "histogram")
        rotates = choice.rotate and linear and block_for(layer.source.weight.shape[1]) > 0
        return replace(smoothed, per_token=choice.per_token is not False, rotate=rotates or None)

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
        if isinstance(built, Int8Linear):
            built.factor = weight.factor
        if statistics and statistics.count:
            if choice not in cache:
                is_int8 = choice.mode in INT8_MODES
                quantizer = _quantizer(choice, statistics, weight.factor, weight.channel_zeros) if is_int8 else None
                cache[choice] = _correction(layer, statistics, weight, quantizer), quantizer
            correction, quantizer = cache[choice]
            built.offset = built.offset + correction
            if quantizer:
                built.input_scale, built.input_zero = quantizer.scale, quantizer.zero
        if not isinstance(built, Int8Linear):
            built.qweight = weight.unpacked = weight.codes
            return
        if weight.overflows:
            built.kernel = "portable"
        built.packed = weight.packed(built.kernel, input_qmax(choice))

    def estimate(self, layer: Layer, choice: Choice, statistics: Statistics | None, cache: dict[Any, Any]) -> float:
        """The output's squared error if the errors of different inputs are independent."""
        assert statistics
        if choice.mode == "bf16":
            return 0.0
        known, key = cache.setdefault("errors", {}), key_of(choice)
        values = statistics.sample.values[:: math.ceil(len(statistics.sample.values) / _ESTIMATE_POSITIONS)]
        if "power" not in known:
            known["power"] = float_weight(layer).square().sum((1, 3)).flatten()
            known["variance"] = values.var(0, correction=0)
        if key not in known:
            weight = weight_for(layer, choice, statistics, cache)
            errors = weight.effective().sub_(float_weight(layer)).square_().sum((1, 3)).flatten()
            known[key] = float(errors @ known["variance"]), weight.factor, weight.channel_zeros
        error, factor, zeros = known[key]
        if choice.mode in INT8_MODES:
            rounding = rounding_error(_quantizer(choice, statistics, factor, zeros), values)
            error += float(rounding.square_().mean(0) @ known["power"])
        return error
