"""The operations that capture records for norms and pools."""

from dataclasses import dataclass
from typing import Literal, NamedTuple

from autoq.engine.ir.checker import Checker
from autoq.engine.ir.ops import Op
from autoq.engine.ir.views import View, views_in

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


class Window(NamedTuple):
    """A pool's, with a number for each spatial axis."""

    size: tuple[int, ...]
    stride: tuple[int, ...]
    padding: tuple[int, ...]
    dilation: tuple[int, ...]
    ceil_mode: bool = False


@dataclass(frozen=True, eq=False, kw_only=True)
class Pooling(Op):
    """Of [batch, channels, *spatial]. An average counts the padding."""

    out: View
    reduction: Literal["maximum", "average"]
    x: View
    window: Window

    def check(self, checker: Checker) -> None:
        checker.dtype(self.out, self.x.dtype, "out")
        checker.shape(self.out.shape[:2], self.x.shape[:2], "out's batch and channels")
        checker.require(self.x.rank == self.out.rank == 2 + len(self.window.size), "its window must fit its rank")
