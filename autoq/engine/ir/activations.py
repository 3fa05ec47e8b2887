"""The activation functions."""

from dataclasses import dataclass
from enum import StrEnum, auto
from typing import NamedTuple

from autoq.engine.ir.checker import Checker
from autoq.engine.ir.ops import Op
from autoq.engine.ir.views import View


class ActivationKind(StrEnum):
    """Those that native code has, under its names for them."""

    RELU = auto()
    RELU6 = auto()
    GELU = auto()
    GELU_TANH = auto()
    QUICK_GELU = auto()
    SILU = auto()
    SIGMOID = auto()
    TANH = auto()
    HARDSWISH = auto()
    HARDSIGMOID = auto()
    LEAKY_RELU = auto()  # with a slope
    PRELU = auto()
    CLAMP = auto()  # with a least and a greatest
    ELU = auto()  # with alpha
    CELU = auto()  # with alpha
    SELU = auto()
    SOFTPLUS = auto()  # with beta and a threshold
    MISH = auto()


# Those that a layer on another kernel than the engine's can apply.
IN_EVERY_KERNEL = frozenset(
    {"relu", "relu6", "gelu", "gelu_tanh", "quick_gelu", "silu", "sigmoid", "tanh", "hardswish", "hardsigmoid"}
)


class Activation(NamedTuple):
    kind: ActivationKind
    parameters: tuple[float, ...] = ()
    slopes: View | None = None  # PReLU's: one for each column, or the same one repeated


@dataclass(frozen=True, eq=False, kw_only=True)
class Activate(Op):
    out: View
    activation: Activation
    x: View

    def check(self, checker: Checker) -> None:
        checker.like(self.x, self.out, "x")
        checker.require(self.activation.slopes is None, "only a PRelu knows which axis its slopes are for")


@dataclass(frozen=True, eq=False, kw_only=True)
class PRelu(Op):
    """With a slope for each place along the last axis."""

    out: View
    x: View
    slopes: View

    @property
    def activation(self) -> Activation:
        return Activation(ActivationKind.PRELU, slopes=self.slopes)

    def check(self, checker: Checker) -> None:
        checker.like(self.x, self.out, "x")
        checker.dtype(self.slopes, self.x.dtype, "the slopes")
        checker.shape(self.slopes.shape, self.x.shape[-1:], "the slopes")
