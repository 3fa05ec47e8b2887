"""What calibration remembers of one layer's inputs, in bounded memory."""

import math
from collections.abc import Collection

import torch
from torch import Tensor

from autoq.errors import InputError
from autoq.quant.calibration.rounding import InputProducts
from autoq.quant.choice import PRODUCTS
from autoq.quant.geometry import Geometry
from autoq.quant.ranges import OBSERVERS, HistogramObserver, MinMaxObserver

_SAMPLE_ROWS = 384
_SAMPLE_VALUES = 2**20
_CENTRING = 0.9  # not all of it, since other text has another mean


class Statistics:
    """A window is what one output position reads, as [inputs, taps]: for a linear layer, one token."""

    def __init__(self, geometry: Geometry, observers: Collection[str]) -> None:
        self.geometry = geometry
        self.observers = {name: OBSERVERS[name]() for name in observers if name != PRODUCTS}
        self._products = InputProducts(geometry.inputs) if PRODUCTS in observers and not geometry.dims else None
        window = geometry.inputs, math.prod(geometry.size)
        self.low = torch.zeros(geometry.inputs, dtype=torch.float32)
        self.high = self.low.clone()
        self.count = 0
        self.sample = torch.empty(0, *window, dtype=torch.float32)
        self._total = torch.zeros(window, dtype=torch.float64)
        self._room = max(16, min(_SAMPLE_ROWS, _SAMPLE_VALUES // math.prod(window)))
        self._tickets = torch.empty(0)
        self._random = torch.Generator().manual_seed(0)
        self._smoothed: dict[tuple[str, float], MinMaxObserver] = {}

    @property
    def mean(self) -> Tensor:
        return (self._total / self.count).float()

    def covariance(self) -> Tensor:
        """Of the inputs. What their mean does, the bias takes care of."""
        assert self._products
        return torch.addr(self._products.total() / self.count, self.mean[:, 0], self.mean[:, 0], alpha=-_CENTRING)

    def update(self, x: Tensor) -> None:
        if not x.numel():
            return
        x = x.detach().float()
        channel = x.dim() - self.geometry.dims - 1
        others = [d + 1 for d in range(-1, x.dim()) if d != channel]
        low, high = x[None].amin(others), x[None].amax(others)
        if not (low.isfinite().all() and high.isfinite().all()):
            raise InputError("its input holds NaN or infinity")
        self.low, self.high = torch.minimum(self.low, low), torch.maximum(self.high, high)
        self._observe(x, low.min(), high.max())
        taps = list(self.geometry.taps(x))
        if self._products:
            self._products.update(taps[0])
        positions = taps[0].shape[:-1]
        self._total += torch.stack([tap.sum(tuple(range(len(positions)))) for tap in taps], 1)
        self.count += positions.numel()
        # Each window draws a ticket and the highest stay, so every window seen is equally likely to be kept.
        held = len(self._tickets)
        tickets = torch.cat([self._tickets, torch.rand(positions.numel(), generator=self._random)])
        kept = tickets.topk(min(self._room, len(tickets))).indices.sort().values
        entering = torch.unravel_index(kept[kept >= held] - held, positions)
        self.sample = torch.cat([self.sample[kept[kept < held]], torch.stack([tap[entering] for tap in taps], 2)])
        self._tickets = tickets[kept]

    def _observe(self, x: Tensor, low: Tensor, high: Tensor) -> None:
        counted: HistogramObserver | None = None
        for observer in self.observers.values():
            if not isinstance(observer, HistogramObserver):
                observer.update(x, low, high)
            elif counted is None:
                observer.update(x, low, high)
                counted = observer
            else:
                observer._buffers.update(counted._buffers)  # the same counts, read another way

    def observer(self, name: str, smooth: float | None, factor: Tensor | None) -> MinMaxObserver:
        """Smoothing is settled only after calibration, so its observers see the sample and each channel's extremes."""
        if smooth is None or factor is None:
            return self.observers[name]
        if (name, smooth) not in self._smoothed:
            observer = self._smoothed[name, smooth] = OBSERVERS[name]()
            extremes = torch.stack([self.low, self.high]) * factor
            observer(torch.cat([extremes.flatten(), (self.sample * factor[:, None]).flatten()]))
        return self._smoothed[name, smooth]
