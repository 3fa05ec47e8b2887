"""The recorded operations that masks and positions need besides those of `ops`."""

from dataclasses import dataclass, field
from typing import Literal

from autoq.engine.ir.checker import Checker
from autoq.engine.ir.dtypes import BOOL, INT32, INT64, UINT8
from autoq.engine.ir.ops import Foreign, Op, Opaque
from autoq.engine.ir.sizes import Size
from autoq.engine.ir.views import View

INTEGERS = (BOOL, UINT8, INT32, INT64)  # native code takes a boolean for the integer 0 or 1

Number = bool | int | float | Size
TallyKind = Literal["sum", "cumulative_sum", "minimum", "maximum", "argmax"]


@dataclass(frozen=True, eq=False, kw_only=True)
class Full(Op):
    """One number. A tensor that is filled with it is a broadcast view."""

    out: View
    value: Number

    def check(self, checker: Checker) -> None:
        checker.shape(self.out.shape, (), "out")


@dataclass(frozen=True, eq=False, kw_only=True)
class Tally(Op):
    """Over the last axis of integers or booleans, which only a cumulative sum keeps. `all` is a minimum."""

    out: View
    kind: TallyKind
    x: View

    def check(self, checker: Checker) -> None:
        checker.require(self.x.dtype in INTEGERS, "x must be integers or booleans")
        checker.shape(self.out.shape, self.x.shape if self.kind == "cumulative_sum" else self.x.shape[:-1], "out")


@dataclass(frozen=True, eq=False, kw_only=True)
class Expect(Opaque):
    """Python has branched on one integer or boolean, its only argument. The graph holds while that is `expected`."""

    out: tuple[View, ...] = ()
    function: Foreign | None = field(default=Foreign("item"))

    def check(self, checker: Checker) -> None:
        (x,) = self.args
        checker.require(x.rank == 0 and x.dtype in INTEGERS, "it must read one integer or boolean")
