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


class Activation(NamedTuple):
    kind: ActivationKind
    parameters: tuple[float, ...] = ()
    slopes: View | None = None  # one for each channel


@dataclass(frozen=True, eq=False, kw_only=True)
class Activate(Op):
    out: View
    activation: Activation
    x: View

    def check(self, checker: Checker) -> None:
        checker.like(self.x, self.out, "x")
