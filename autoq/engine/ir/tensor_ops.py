"""More of the operations that capture records: those that move, pick or compare values along axes."""

from dataclasses import dataclass
from typing import Literal

from autoq.engine.ir.checker import Checker
from autoq.engine.ir.dtypes import INT32, INT64
from autoq.engine.ir.ops import Op
from autoq.engine.ir.views import Shape, View


@dataclass(frozen=True, eq=False, kw_only=True)
class Flip(Op):
    out: View
    x: View
    axes: tuple[int, ...]

    def check(self, checker: Checker) -> None:
        checker.like(self.x, self.out, "x")


@dataclass(frozen=True, eq=False, kw_only=True)
class Roll(Op):
    """Moves values forwards along each axis, and those that pass its end to its start."""

    out: View
    x: View
    shifts: Shape  # one for each axis

    def check(self, checker: Checker) -> None:
        checker.like(self.x, self.out, "x")
        checker.require(len(self.shifts) == self.x.rank, "it needs a shift for each axis")
        for shift, size in zip(self.shifts, self.x.shape, strict=True):
            checker.require(checker.at_most(0, shift) and checker.at_most(shift, size), "a shift must fit its axis")


@dataclass(frozen=True, eq=False, kw_only=True)
class GatherAlong(Op):
    """out[..., j] = x[..., indices[..., j]]. A negative index is an error."""

    out: View
    x: View
    indices: View

    def check(self, checker: Checker) -> None:
        checker.require(self.indices.dtype in (INT32, INT64), "the indices must be integers")
        checker.shape(self.indices.shape, self.out.shape, "the indices")
        checker.like(self.x.without(self.x.rank - 1), self.out.without(self.out.rank - 1), "x, but for its last axis,")


ExtremeKind = Literal["highest", "lowest", "first_highest", "first_lowest"]


@dataclass(frozen=True, eq=False, kw_only=True)
class Extreme(Op):
    """The highest or lowest value or, along one axis, the place of the first such. NaN beats every number.

    Its result keeps the axes, with size 1.
    """

    out: View
    kind: ExtremeKind
    x: View
    axes: tuple[int, ...]

    def check(self, checker: Checker) -> None:
        finds_place = self.kind.startswith("first")
        checker.require(len(self.axes) == 1 or not finds_place, "a place is along one axis")
        checker.dtype(self.out, INT64 if finds_place else self.x.dtype, "out")
        checker.shape(self.out.shape, [1 if a in self.axes else size for a, size in enumerate(self.x.shape)], "out")


@dataclass(frozen=True, eq=False, kw_only=True)
class LogSoftmax(Op):
    """Over the last axis."""

    out: View
    x: View

    def check(self, checker: Checker) -> None:
        checker.like(self.x, self.out, "x")
