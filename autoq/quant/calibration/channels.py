"""A factor for each input channel, by which it is multiplied before it is rounded. Its weights are divided by it."""

from typing import NamedTuple

import torch
from torch import Tensor

from autoq.quant.calibration.statistics import Statistics
from autoq.quant.choice import CHANNEL_INPUTS, Choice, input_qmax
from autoq.quant.ranges import fit_range
from autoq.quant.rotation import rotation_factor

_HUGE = 8  # times the median channel's share, which leaves that one five of its eight bits
_LEAST_SIZE = 0.05  # of the median channel's: one that was quiet in calibration may not stay so


class ChannelScaling(NamedTuple):
    factor: Tensor | None = None
    zero: Tensor | None = None  # with a zero for each channel, the factor alone gives the codes


def _least(sizes: Tensor) -> float:
    return max(float(sizes.median()) * _LEAST_SIZE, float(sizes.max()) * 1e-5, 1e-12)


def _shares(statistics: Statistics) -> Tensor:
    """How large each channel is beside the others of its token, which is all that a token's own range goes by.

    The fourth power counts the tokens in which the channel sets the range, without being ruled by one of them.
    """
    sizes = statistics.sample.values.abs()
    return (sizes / sizes.mean(1, keepdim=True).clamp(min=1e-30)).square_().square_().mean(0) ** 0.25


def has_huge_channels(statistics: Statistics) -> bool:
    """Whether a few channels of a linear layer's input dwarf the others."""
    if statistics.geometry.dims or not statistics.count:
        return False
    shares = _shares(statistics)
    return bool(shares.max() > _HUGE * shares.median())


def peak_ratio(statistics: Statistics) -> float:
    """The largest peak of a linear layer's input over its median channel's. It is 0 where there is no such ratio."""
    peaks = torch.maximum(-statistics.low, statistics.high)
    if statistics.geometry.dims or not peaks.median() > 0:
        return 0.0
    return float(peaks.max() / peaks.median())


def _smoothing(weight: Tensor, choice: Choice, statistics: Statistics) -> Tensor:
    """SmoothQuant (Xiao et al. 2023): shrink the input channels that hold outliers, and grow their weights to match."""
    assert choice.smooth is not None
    if choice.smooth_by == "share":
        inputs = _shares(statistics)
    else:
        low, high = statistics.channel_ranges
        inputs = torch.maximum(-low, high)
    weights = torch.maximum(weight.amax((1, 3)), -weight.amin((1, 3))).flatten()
    weights = weights.clamp(min=max(float(weights.max()) * 1e-4, 1e-12))
    return weights ** (1 - choice.smooth) / inputs.clamp(min=_least(inputs)) ** choice.smooth


def _own_ranges(choice: Choice, statistics: Statistics) -> ChannelScaling:
    low, high = statistics.channel_ranges
    widths = high - low
    # A channel that was all but silent may go either way, if any other does.
    missing = (_least(widths) - widths).clamp(min=0)
    below = missing / 2 * (low.min() < 0)
    step, zero = fit_range(low - below, high + missing - below, input_qmax(choice), bool(choice.symmetric))
    return ChannelScaling(step.reciprocal(), zero)


def scales_channels(choice: Choice) -> bool:
    return choice.smooth is not None or choice.per_channel == CHANNEL_INPUTS or bool(choice.rotate)


def channel_scaling(weight: Tensor, choice: Choice, statistics: Statistics | None) -> ChannelScaling:
    """`weight` is by group."""
    if not scales_channels(choice):
        return ChannelScaling()
    if choice.smooth is None and choice.rotate:
        return ChannelScaling(rotation_factor(weight.new_ones(weight.shape[2])))
    assert statistics
    if choice.per_channel == CHANNEL_INPUTS:
        return _own_ranges(choice, statistics)
    smoothing = _smoothing(weight, choice, statistics)
    return ChannelScaling(rotation_factor(smoothing) if choice.rotate else smoothing)
