"""The native operations on integers and booleans, of which masks and positions are made."""

from dataclasses import dataclass
from enum import StrEnum, auto

from autoq.engine.ir.checker import Checker
from autoq.engine.ir.dtypes import FLOAT32
from autoq.engine.ir.index_ops import INTEGERS, TallyKind
from autoq.engine.ir.native_ops import NativeOp
from autoq.engine.ir.sizes import Int
from autoq.engine.ir.views import View, views_in

EVALUATE_AXES = 5  # the length of the arrays in C's struct


class IntegerFunction(StrEnum):
    """Of the operands a, b and c, in 64-bit integers that wrap around."""

    CONVERT = auto()
    ADD = auto()
    SUBTRACT = auto()
    MULTIPLY = auto()
    FLOOR_DIVIDE = auto()
    REMAINDER = auto()  # with the sign of b
    MINIMUM = auto()
    MAXIMUM = auto()
    ABS = auto()
    AND = auto()
    OR = auto()
    XOR = auto()
    EQUAL = auto()
    NOT_EQUAL = auto()
    LESS = auto()
    LESS_EQUAL = auto()
    CHOOSE = auto()  # b where a is true, and elsewhere c
    COUNT = auto()  # a, a + b, a + 2b and so on, along the last axis


_TAKE_FLOATS = ("convert", "equal", "not_equal", "less", "less_equal")


@dataclass(frozen=True, eq=False, kw_only=True)
class Evaluate(NativeOp):
    """Elementwise, over views of the same five axes. The result is converted to the type of `out`."""

    out: View
    function: IntegerFunction
    operands: tuple[View | Int, ...]

    def check(self, checker: Checker) -> None:
        views = views_in(self.operands)
        checker.require(self.out.rank == EVALUATE_AXES, f"its views must have {EVALUATE_AXES} axes")
        for view in (*views, self.out):
            checker.shape(view.shape, self.out.shape, "an operand")
            checker.require(view.dtype in (*INTEGERS, FLOAT32), f"native code has no {view.dtype}")
        if floats := [view for view in views if view.dtype == FLOAT32]:
            checker.require(self.function in _TAKE_FLOATS, "floats can only be converted or compared")
            checker.require(len(floats) == len(self.operands), "floats are compared only with floats")


@dataclass(frozen=True, eq=False, kw_only=True)
class Scan(NativeOp):
    """Along each row of a matrix of integers or booleans."""

    out: View
    kind: TallyKind
    x: View

    def check(self, checker: Checker) -> None:
        rows, count = self.x.shape
        checker.require(self.x.dtype in INTEGERS, "x must be integers or booleans")
        checker.require(self.out.dtype in (*INTEGERS, FLOAT32), f"native code has no {self.out.dtype}")
        checker.shape(self.out.shape, (rows, count if self.kind == "cumulative_sum" else 1), "out")


@dataclass(frozen=True, eq=False, kw_only=True)
class Require(NativeOp):
    """Ends the native call, as one that is meant for another program, unless `x` is `expected`."""

    out: tuple[View, ...] = ()
    x: View
    expected: int

    @property
    def is_guard(self) -> bool:
        return True

    def check(self, checker: Checker) -> None:
        checker.require(self.x.rank == 0 and self.x.dtype in INTEGERS, "it must read one integer or boolean")
