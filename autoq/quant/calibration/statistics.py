"""What calibration remembers of one layer's inputs, in bounded memory."""

import math
from collections.abc import Collection, Hashable
from functools import cached_property

import torch
from torch import Tensor

from autoq.errors import InputError
from autoq.quant.calibration.correction import FOLDS
from autoq.quant.calibration.headroom import RowExtremes
from autoq.quant.calibration.rounding import InputProducts
from autoq.quant.calibration.sample import Sample
from autoq.quant.choice import PRODUCTS
from autoq.quant.geometry import Geometry
from autoq.quant.ranges import OBSERVERS, HistogramObserver, MinMaxObserver

_SAMPLE_TOKENS = 384
_SAMPLE_VALUES = 2**20  # an image fills this, since an error in its correction adds up over all of its pixels
_ORDINARY_PEAK = 3  # times the median token's
_WINDOWS_A_ROW = 64  # that GPTQ takes of an image, or more if a window is larger: neighbours are much alike


def _token_weights(tokens: Tensor) -> Tensor:
    """1, but less for a token whose values are huge, so that it counts in a sum of squares as an ordinary one does.

    Transformers park such values on a few tokens. A mean that they ruled would be wrong for all the others.
    """
    peaks = torch.maximum(tokens.amax(1), -tokens.amin(1))
    ordinary = _ORDINARY_PEAK * peaks[peaks > 0].median().nan_to_num(1)
    return (ordinary / peaks).clamp_(1e-15, 1).square_()


class Statistics:
    """A row is one text, image or clip, and a position one of its tokens or pixels.

    A window is what one output position reads, as [inputs, taps]: for a linear layer, one token.
    """

    def __init__(self, geometry: Geometry, observers: Collection[str]) -> None:
        self.geometry = geometry
        self.observers = {name: OBSERVERS[name]() for name in observers if name != PRODUCTS}
        self._products = InputProducts(geometry.groups, geometry.depth) if PRODUCTS in observers else None
        self.low = torch.zeros(geometry.inputs, dtype=torch.float32)
        self.high = self.low.clone()
        self.count = 0  # of the positions
        self._rows = 0
        taps, room = math.prod(geometry.size), max(16, _SAMPLE_VALUES // geometry.inputs)
        self.sample = Sample(geometry.inputs, room if geometry.dims else min(room, _SAMPLE_TOKENS))
        self.fold_totals = torch.zeros(FOLDS, geometry.inputs, taps, dtype=torch.float64)  # of the windows
        self.fold_weights = torch.zeros(FOLDS, dtype=torch.float64)
        self._inside = torch.zeros(taps, dtype=torch.float64)
        self._extremes = RowExtremes(geometry.inputs) if geometry.dims else None
        self._random = torch.Generator().manual_seed(0)
        self._smoothed: dict[Hashable, MinMaxObserver] = {}

    @property
    def share_inside(self) -> Tensor:
        """For each tap, how often it reads the input and not a convolution's zero padding."""
        return (self._inside / self.fold_weights.sum()).float()

    @cached_property
    def channel_ranges(self) -> tuple[Tensor, Tensor]:
        """The lows and the highs, which include zero. A convolution's have headroom."""
        if self._extremes is None:
            return self.low, self.high
        return self._extremes.ranges(self.sample.values.double().std(0, correction=0), self.count)

    def covariance(self) -> Tensor:
        """Of each group's windows, as [groups, depth, depth]."""
        assert self._products
        return self._products.covariance()

    def update(self, x: Tensor, real: Tensor | None = None) -> None:
        """`real` says which positions are not padding, in the shape of the input without its channels."""
        if not x.numel():
            return
        g, x = self.geometry, x.detach().float()
        if x.dim() == g.dims + 1:
            x, real = x[None], None
        if g.dims:  # one copy into this layout makes every later pass contiguous
            x = x.movedim(1, -1).contiguous().movedim(-1, 1)
        folds = (self._rows + torch.arange(len(x))) % FOLDS
        values = (x.movedim(1, -1) if g.dims else x).reshape(-1, g.inputs)
        value_folds = folds.repeat_interleave(len(values) // len(x))
        if real is not None and not real.all():
            values, value_folds = values[real.flatten()], value_folds[real.flatten()]
            if not len(values):
                return
            if g.dims:
                x = x.where(real[:, None], 0)
        # A convolution's are kept for each row.
        by_row = x.flatten(2).mT if g.dims else values[None]
        lows, highs = by_row.amin(1), by_row.amax(1)
        low, high = lows.amin(0), highs.amax(0)
        if not (low.isfinite().all() and high.isfinite().all()):
            raise InputError("its input holds NaN or infinity")
        self.low, self.high = torch.minimum(self.low, low), torch.maximum(self.high, high)
        self._observe(values, low.min(), high.max())
        self._rows, self.count = self._rows + len(x), self.count + len(values)
        if self._extremes:
            self._extremes.update(lows, highs)
            weights = values.new_ones(len(values))
            self._add_windows(x, real, folds)
        else:
            weights = _token_weights(values)
            self._add_tokens(values, value_folds, weights)
        self.sample.update(values, value_folds, weights)

    def _add_tokens(self, tokens: Tensor, folds: Tensor, weights: Tensor) -> None:
        by_fold = (folds == torch.arange(FOLDS)[:, None]) * weights
        self.fold_totals += (by_fold @ tokens)[..., None]
        self.fold_weights += by_fold.sum(1)
        self._inside += weights.sum()
        if self._products:
            self._products.update(tokens[None], weights)

    def _add_windows(self, x: Tensor, real: Tensor | None, folds: Tensor) -> None:
        g, spatial = self.geometry, tuple(range(1, x.dim() - 1))
        counted = x.new_ones(len(x), 1, *x.shape[2:]) if real is None else real[:, None].float()
        taps = list(g.taps(x))
        inside = torch.stack([tap.sum((*spatial, -1)) for tap in g.taps(counted)], 1)
        positions = taps[0].shape[:-1]
        self.fold_totals.index_add_(0, folds, torch.stack([tap.sum(spatial) for tap in taps], 2).double())
        self.fold_weights.index_add_(0, folds, (counted.flatten(1).mean(1) * positions[1:].numel()).double())
        self._inside += inside.sum(0)
        if self._products:
            wanted = len(x) * max(_WINDOWS_A_ROW, g.depth // 4)
            drawn = torch.randperm(positions.numel(), generator=self._random)[:wanted]
            places = torch.unravel_index(drawn, positions)
            windows = torch.stack([tap[places] for tap in taps], 2).reshape(len(drawn), g.groups, g.depth)
            self._products.update(windows.transpose(0, 1), x.new_ones(len(drawn)))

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

    def observer(self, name: str, smoothing: Hashable, factor: Tensor | None) -> MinMaxObserver:
        """Smoothing is settled only after calibration, so its observers see the sample and each channel's range.

        `smoothing` tells one factor from another.
        """
        if factor is None:
            return self.observers[name]
        if (name, smoothing) not in self._smoothed:
            observer = self._smoothed[name, smoothing] = OBSERVERS[name]()
            ends = torch.stack(self.channel_ranges)
            observer((ends if type(observer) is MinMaxObserver else torch.cat([ends, self.sample.values])) * factor)
        return self._smoothed[name, smoothing]
