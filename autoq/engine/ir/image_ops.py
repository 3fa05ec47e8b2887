"""The operations that capture records for norms, pools and interpolation."""

from dataclasses import dataclass
from enum import StrEnum, auto
from typing import Literal, NamedTuple

from autoq.engine.ir.checker import Checker
from autoq.engine.ir.ops import Op
from autoq.engine.ir.views import Shape, View, views_in

NormKind = Literal["layer_norm", "rms_norm"]


class NormParameters(NamedTuple):
    """y = (x - mean) / sqrt(variance + eps) * weight + bias. Only a batch norm is given its mean and variance."""

    eps: float
    weight: View | None = None
    bias: View | None = None
    mean: View | None = None
    variance: View | None = None


@dataclass(frozen=True, eq=False, kw_only=True)
class Norm(Op):
    """Over the last axis."""

    out: View
    kind: NormKind
    x: View
    parameters: NormParameters

    def check(self, checker: Checker) -> None:
        checker.like(self.x, self.out, "x")
        for view in views_in(self.parameters):
            checker.shape(view.shape, self.x.shape[-1:], "a parameter")


@dataclass(frozen=True, eq=False, kw_only=True)
class BatchNorm(Op):
    """With stored statistics for each channel, which is the second axis."""

    out: View
    x: View
    parameters: NormParameters

    def check(self, checker: Checker) -> None:
        checker.like(self.x, self.out, "x")
        checker.require(self.parameters.mean and self.parameters.variance, "it needs a mean and a variance")
        for view in views_in(self.parameters):
            checker.shape(view.shape, self.x.shape[1:2], "a parameter")


@dataclass(frozen=True, eq=False, kw_only=True)
class GroupNorm(Op):
    """Over each group of the channels, which are the second axis, and all later axes."""

    out: View
    x: View
    groups: int
    parameters: NormParameters

    def check(self, checker: Checker) -> None:
        checker.like(self.x, self.out, "x")
        for view in views_in(self.parameters):
            checker.shape(view.shape, self.x.shape[1:2], "a parameter")


class Window(NamedTuple):
    """A pool's, with a number for each spatial axis."""

    size: tuple[int, ...]
    stride: tuple[int, ...]
    padding: tuple[int, ...]
    dilation: tuple[int, ...]
    ceil_mode: bool = False


class SamplingKind(StrEnum):
    """How an output pixel finds its inputs, under native code's names."""

    BY_WINDOW = auto()
    BY_BINS = auto()  # an adaptive pool's
    BY_NEAREST = auto()
    BY_NEAREST_EXACT = auto()
    BY_LINEAR = auto()
    BY_CUBIC = auto()
    PAD_CONSTANT = auto()
    PAD_REFLECT = auto()
    PAD_REPLICATE = auto()
    PAD_CIRCULAR = auto()


class Sampling(NamedTuple):
    """A pool, an interpolation or a padding, with torch's settings."""

    kind: SamplingKind
    window: Window | None = None
    takes_maximum: bool = False  # of a window or a bin, in place of the average
    counts_padding: bool = False
    divisor: int = 0  # of a window's sum, in place of its count
    factors: tuple[float, ...] = ()  # where those, and not the sizes, place an interpolation's pixels
    aligns_corners: bool = False
    before: Shape = ()  # a padding's widths
    fill: float = 0.0  # what an output with no input gets

    @property
    def only_picks(self) -> bool:
        """Whether each output is one of the inputs, and the same one after any function that never falls."""
        return self.takes_maximum or self.kind in _PICKING

    def check(self, checker: Checker, dims: int) -> None:
        checker.require((self.kind is SamplingKind.BY_WINDOW) == bool(self.window), "a window goes with its kind")
        for_each_axis = *(self.window[:4] if self.window else ()), self.factors, self.before
        checker.require({len(each) for each in for_each_axis} <= {0, dims}, "its settings must fit its rank")
        checker.require(all(checker.at_most(0, width) for width in self.before), "it must not crop")


_PICKING = (
    SamplingKind.BY_NEAREST,
    SamplingKind.BY_NEAREST_EXACT,
    SamplingKind.PAD_REFLECT,
    SamplingKind.PAD_REPLICATE,
    SamplingKind.PAD_CIRCULAR,
)


@dataclass(frozen=True, eq=False, kw_only=True)
class Resampling(Op):
    """A pool or an interpolation of [batch, channels, *spatial]."""

    out: View
    x: View
    sampling: Sampling

    def check(self, checker: Checker) -> None:
        checker.dtype(self.out, self.x.dtype, "out")
        checker.shape(self.out.shape[:2], self.x.shape[:2], "out's batch and channels")
        checker.require(self.x.rank == self.out.rank, "it must keep its rank")
        self.sampling.check(checker, self.x.rank - 2)
