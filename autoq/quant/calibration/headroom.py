"""The range that each channel of a convolution's input needs on images that calibration has not seen.

Deep in a network a channel may fire for few images, so its extremes on a few dozen are far short of those to come.
Near the input every image fills every channel's range, and room to spare only makes the steps coarser.
"""

import itertools

import torch
from torch import Tensor

_SLOTS = 64  # further rows share them
# A channel's reach is how far its extreme lies beyond a typical row's. Its headroom is a multiple of its own reach
# and a multiple of the mean channel's, which covers the channels that have been quiet so far.
_OWN_REACHES = 0.0, 0.25, 0.5, 1.0, 2.0
_MEAN_REACHES = 0.0, 0.25, 0.5, 1.0, 2.0, 4.0
# A peak spreads over neighbouring pixels, whose clipping errors add up with one sign while rounding errors cancel.
_PEAK_VALUES = 64
_LEAST_DEVIATION = 0.05  # of the median channel's
_STEPS = 255


def _with_headroom(extreme: Tensor, typical: Tensor, own: float, shared: float) -> Tensor:
    """For tensors of [..., channels] that grow away from zero."""
    reach = extreme - typical
    alone = extreme + own * reach
    # An activation's floor or ceiling is the same for all channels, so none needs more than the widest.
    return torch.minimum(alone + shared * reach.mean(-1, keepdim=True), alone.amax(-1, keepdim=True)).clamp(min=0)


class RowExtremes:
    """The least and the greatest value of each channel in each row."""

    def __init__(self, channels: int) -> None:
        self._peaks = torch.full((_SLOTS, 2, channels), -torch.inf, dtype=torch.float32)  # of -x and of x
        self._rows = 0

    def update(self, low: Tensor, high: Tensor) -> None:
        """Each is [rows, channels]."""
        peaks = torch.stack([-low, high], 1)
        slots = (self._rows + torch.arange(len(peaks))) % _SLOTS
        self._peaks.scatter_reduce_(0, slots[:, None, None].expand_as(peaks), peaks, "amax")
        self._rows += len(peaks)

    def ranges(self, deviation: Tensor, positions: int) -> tuple[Tensor, Tensor]:
        """With the headroom that gives the least error to a row that is left out, in clipping and rounding together.

        A channel's error counts against its `deviation`. `positions` is how many values each channel has had.
        """
        peaks = self._peaks[: self._rows].double()
        if len(peaks) == 1:
            return -peaks[0, 0].clamp(min=0).float(), peaks[0, 1].clamp(min=0).float()
        highest, second = peaks.topk(2, dim=0).values
        typical = peaks.mean(0)
        least = max(_LEAST_DEVIATION * float(deviation.median()), 1e-5 * float(deviation.max()), 1e-30)
        importance = deviation.double().clamp(min=least) ** -2
        peak_share = min(_PEAK_VALUES / positions, 1 / len(peaks))

        def error(reaches: tuple[float, float]) -> float:
            # Only the row with a channel's extreme can be clipped, when the others set the range.
            clipped = (highest - _with_headroom(second, torch.minimum(typical, second), *reaches)).clamp(min=0)
            step = _with_headroom(highest, typical, *reaches).sum(0) / _STEPS
            return float((peak_share * clipped.square().sum(0) + step.square() / 12) @ importance)

        best = min(itertools.product(_OWN_REACHES, _MEAN_REACHES), key=error)
        below, above = _with_headroom(highest, typical, *best).clamp(max=torch.finfo(torch.float32).max / 2).float()
        return -below, above
