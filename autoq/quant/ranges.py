"""Observers watch activations and settle the range that the codes will cover."""

import torch
from torch import Tensor, nn

from autoq.errors import InputError


def fit_range(low: Tensor, high: Tensor, qmax: int, symmetric: bool) -> tuple[Tensor, Tensor]:
    """The scale and zero point that map a range, widened to include zero, onto the codes 0..qmax."""
    low, high = low.clamp(max=0), high.clamp(min=0)
    if symmetric:
        scale = (torch.maximum(-low, high) / (qmax / 2)).clamp(min=1e-30)
        return scale, torch.full_like(scale, (qmax + 1) // 2, dtype=torch.int32)
    scale = ((high - low) / qmax).clamp(min=1e-30)
    return scale, (-low / scale).round().clamp(max=qmax).to(torch.int32)


class MinMaxObserver(nn.Module):
    """Covers every value seen."""

    min_val: Tensor
    max_val: Tensor

    def __init__(self, *, symmetric: bool = False, reduce_range: bool = False) -> None:
        super().__init__()
        self.symmetric = symmetric
        self.reduce_range = reduce_range
        self.register_buffer("min_val", torch.tensor(torch.inf))
        self.register_buffer("max_val", torch.tensor(-torch.inf))

    def forward(self, x: Tensor) -> Tensor:
        if x.numel():
            values = x.detach().float()
            low, high = values.aminmax()
            if not (low.isfinite() and high.isfinite()):
                raise InputError("the observed tensor holds NaN or infinity")
            self.update(values, low, high)
        return x

    def update(self, x: Tensor, low: Tensor, high: Tensor) -> None:
        self.min_val = torch.minimum(self.min_val, low)
        self.max_val = torch.maximum(self.max_val, high)

    def covered(self, qmax: int, symmetric: bool) -> tuple[Tensor, Tensor]:
        return self.min_val, self.max_val

    def qparams(self, qmax: int, symmetric: bool) -> tuple[Tensor, Tensor]:
        """For any scheme, so that one calibration serves them all."""
        if self.min_val > self.max_val:
            raise InputError("the observer has seen no values; call it on a tensor first")
        low, high = self.covered(qmax, symmetric)
        scale, zero = fit_range(low.double(), high.double(), qmax, symmetric)
        if low == 0 == high:
            scale = torch.tensor(torch.finfo(torch.float32).eps)
        return scale.float().reshape(1), zero.reshape(1)

    def calculate_qparams(self) -> tuple[Tensor, Tensor]:
        """The scale and the zero point, for unsigned codes."""
        return self.qparams(127 if self.reduce_range is True else 255, self.symmetric)


class MovingAverageObserver(MinMaxObserver):
    """Covers an exponential moving average of each batch's extremes."""

    def __init__(
        self, *, averaging_constant: float = 0.01, symmetric: bool = False, reduce_range: bool = False
    ) -> None:
        super().__init__(symmetric=symmetric, reduce_range=reduce_range)
        self.averaging_constant = averaging_constant

    def update(self, x: Tensor, low: Tensor, high: Tensor) -> None:
        if self.min_val <= self.max_val:
            low = self.min_val.lerp(low, self.averaging_constant)
            high = self.max_val.lerp(high, self.averaging_constant)
        self.min_val, self.max_val = low, high


class HistogramObserver(MinMaxObserver):
    """Covers the range of least squared error: clipping the tails buys finer steps for the rest."""

    histogram: Tensor
    zeros: Tensor

    def __init__(self, bins: int = 2048, *, symmetric: bool = False, reduce_range: bool = False) -> None:
        super().__init__(symmetric=symmetric, reduce_range=reduce_range)
        if bins < 1:
            raise InputError(f"bins: {bins} is not a positive number")
        self.bins = bins
        self.register_buffer("histogram", torch.zeros(bins, dtype=torch.float64))
        self.register_buffer("zeros", torch.zeros((), dtype=torch.float64))

    def edges(self) -> Tensor:
        return torch.linspace(self.min_val.item(), self.max_val.item(), self.bins + 1, dtype=torch.float64)

    def below(self) -> Tensor:
        """How many values lie below each edge."""
        return nn.functional.pad(self.histogram.cumsum(0), (1, 0))

    def update(self, x: Tensor, low: Tensor, high: Tensor) -> None:
        old_low, old_high = self.min_val.item(), self.max_val.item()
        super().update(x, low, high)
        start, end = self.min_val.item(), self.max_val.item()
        if old_low <= old_high and (start, end) != (old_low, old_high):
            # Spread the old counts over the wider bins, taking values as even within a bin.
            place = ((self.edges() - old_low) / max(old_high - old_low, 1e-300) * self.bins).clamp(0, self.bins)
            place[-1] = self.bins
            index = place.long().clamp(max=self.bins - 1)
            self.histogram = (self.below()[index] + (place - index) * self.histogram[index]).diff()
        if start == end:
            self.histogram[0] += x.numel()
        else:
            # histc counts in the input's precision, which is exact up to 2**24, and multiplies by the bin count.
            for part in x.reshape(-1).split(2**24):
                self.histogram += torch.histc(part.double() if end - start > 1e30 else part, self.bins, start, end)
        self.zeros += x.numel() - x.count_nonzero()

    def covered(self, qmax: int, symmetric: bool) -> tuple[Tensor, Tensor]:
        edges = self.edges()
        centres, counts = (edges[1:] + edges[:-1]) / 2, self.histogram.clone()
        # An exact zero, such as half of what follows a ReLU, has a code of its own and so no error.
        home = (torch.searchsorted(edges, 0.0, right=True) - 1).clamp(0, self.bins - 1)
        counts[home] = (counts[home] - self.zeros).clamp(min=0)
        moments = nn.functional.pad(torch.stack([counts * centres**p for p in range(3)]).cumsum(1), (1, 0))

        def clipping(edge: Tensor, upper: bool) -> tuple[Tensor, Tensor]:
            inner = moments[:, torch.searchsorted(centres, edge.contiguous())]
            count, first, second = moments[:, -1, None, None] - inner if upper else inner
            return second - 2 * edge * first + edge**2 * count, count

        shares = torch.linspace(1, 0, 129, dtype=torch.float64)[:-1]
        low, high = edges[0].clamp(max=0) * shares[:, None], edges[-1].clamp(min=0) * shares[None, :]
        if symmetric:
            high = edges.abs().max() * shares[None, :]
            low = -high
        (low_error, low_count), (high_error, high_count) = clipping(low, False), clipping(high, True)
        rounding = (counts.sum() - low_count - high_count) * ((high - low) / qmax) ** 2 / 12
        low, high = torch.broadcast_tensors(low, high)
        best = (low_error + high_error + rounding).argmin()
        return low.reshape(-1)[best], high.reshape(-1)[best]


class PercentileObserver(HistogramObserver):
    """Covers all but the outermost values at each end."""

    def __init__(
        self, bins: int = 2048, *, percentile: float = 99.99, symmetric: bool = False, reduce_range: bool = False
    ) -> None:
        super().__init__(bins, symmetric=symmetric, reduce_range=reduce_range)
        if not 50 < percentile <= 100:
            raise InputError(f"percentile: {percentile} is not above 50 and at most 100")
        self.percentile = percentile

    def covered(self, qmax: int, symmetric: bool) -> tuple[Tensor, Tensor]:
        edges, below = self.edges(), self.below()
        tail = below[-1] * (1 - self.percentile / 100)
        first = torch.searchsorted(below, tail, right=True) - 1
        return edges[first], edges[torch.searchsorted(below, below[-1] - tail)]


OBSERVERS: dict[str, type[MinMaxObserver]] = {
    "minmax": MinMaxObserver,
    "moving_average": MovingAverageObserver,
    "histogram": HistogramObserver,
    "percentile": PercentileObserver,
}
