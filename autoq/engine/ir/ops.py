"""The operations that capture records. Each reads views, and writes all of a new buffer in any order of axes.

The passes lower most of them to the operations of `native_ops`. torch runs those that are left.
"""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass, field
from enum import StrEnum, auto
from functools import cached_property
from typing import Any, ClassVar, Literal

from autoq.engine.ir.checker import Checker
from autoq.engine.ir.dtypes import BOOL, INT32, INT64
from autoq.engine.ir.nesting import leaves_in
from autoq.engine.ir.sizes import Guards, Int, Size, symbols_in
from autoq.engine.ir.views import Buffer, Shape, View, views_in

Operand = View | Size | float


@dataclass(frozen=True, eq=False, kw_only=True)
class Op(ABC):
    written: ClassVar[tuple[str, ...]] = ("out",)  # the fields that hold what it writes

    out: Any
    layers: tuple[str, ...] = ()  # those whose choices decide its time
    in_torch: bool = False  # no pass may give it to native code

    @abstractmethod
    def check(self, checker: Checker) -> None:
        """Raises InvalidGraph unless its operands have the types, shapes and layouts that it needs."""

    @property
    def arguments(self) -> dict[str, Any]:
        return {
            name: getattr(self, name) for name in self.__dataclass_fields__ if name not in ("written", *self.written)
        }

    @cached_property
    def reads(self) -> list[View]:
        return views_in(self.arguments)

    @cached_property
    def results(self) -> list[View]:
        return views_in([getattr(self, name) for name in self.written])

    @cached_property
    def writes(self) -> list[Buffer]:
        return list(dict.fromkeys(view.buffer for view in self.results))

    @property
    def symbols(self) -> frozenset[int]:
        """Those that it needs the values of."""
        in_views = [size for view in (*self.reads, *self.results) for size in view.sizes]
        return symbols_in([*in_views, *leaves_in(self.arguments, Size)]) - self.bound_symbols

    @property
    def bound_symbols(self) -> frozenset[int]:
        """Those that it finds the values of."""
        return frozenset()

    @property
    def is_guard(self) -> bool:
        """Whether it runs even if nothing reads its results."""
        return False


@dataclass(frozen=True)
class Foreign:
    """Stands for an object of torch's, such as a function or a dtype, that whoever runs the program supplies."""

    name: str

    def __repr__(self) -> str:
        return self.name


@dataclass(frozen=True, eq=False, kw_only=True)
class Opaque(Op):
    """Whatever torch must run. The shapes of its results are a prediction, which is checked on every call."""

    out: tuple[View, ...]
    function: Foreign | None  # None for the `forward` of its one layer
    args: tuple[Any, ...] = ()
    kwargs: Mapping[str, Any] = field(default_factory=dict)
    in_place: bool = False  # it is given a copy of its first argument, and that is its result
    binds: tuple[Size, ...] = ()  # symbols whose values only its results can tell
    expected: Any = None  # with no results, what it must return for the graph to hold

    @property
    def bound_symbols(self) -> frozenset[int]:
        return symbols_in(self.binds)

    @property
    def is_guard(self) -> bool:
        """Python may have acted on its results' shapes, or on its not failing."""
        return bool(self.reads or leaves_in(self.arguments, Size))

    def check(self, checker: Checker) -> None:
        checker.require(self.function or len(self.layers) == 1, "it must name a function or one layer")
        checker.require(self.out or self.is_guard, "it must have a result or be a guard")
        sizes = {size for view in self.out for size in view.shape}
        checker.require(sizes.issuperset(self.binds), "each symbol that it binds must be an axis of a result")


@dataclass(frozen=True, eq=False, kw_only=True)
class ApplyLayer(Op):
    """A linear layer, convolution or embedding, whatever its choice: one capture serves every plan."""

    out: View
    x: View

    def check(self, checker: Checker) -> None:
        checker.require(len(self.layers) == 1, "it must name one layer")


@dataclass(frozen=True, eq=False, kw_only=True)
class Copy(Op):
    out: View
    x: View

    def check(self, checker: Checker) -> None:
        checker.like(self.x, self.out, "x")


@dataclass(frozen=True, eq=False, kw_only=True)
class Cast(Op):
    """The only operation that changes a type: all others take operands of one."""

    out: View
    x: View

    def check(self, checker: Checker) -> None:
        checker.shape(self.x.shape, self.out.shape, "x")


class Function(StrEnum):
    ADD = auto()
    SUBTRACT = auto()
    MULTIPLY = auto()
    DIVIDE = auto()
    POWER = auto()
    NEGATE = auto()
    ABS = auto()
    SQRT = auto()
    RSQRT = auto()
    RECIPROCAL = auto()
    EXP = auto()
    ERF = auto()
    SIN = auto()
    COS = auto()
    LOG = auto()
    LOG1P = auto()
    FLOOR = auto()
    CEIL = auto()
    ROUND = auto()
    TRUNC = auto()
    SIGN = auto()
    MINIMUM = auto()
    MAXIMUM = auto()
    FLOOR_DIVIDE = auto()
    REMAINDER = auto()
    CLAMP = auto()  # of a value, a least and a greatest
    AND = auto()
    OR = auto()
    XOR = auto()
    NOT = auto()
    EQUAL = auto()
    NOT_EQUAL = auto()
    LESS = auto()
    LESS_EQUAL = auto()
    GREATER = auto()
    GREATER_EQUAL = auto()


COMPARISONS = frozenset(
    [Function.EQUAL, Function.NOT_EQUAL, Function.LESS, Function.LESS_EQUAL, Function.GREATER, Function.GREATER_EQUAL]
)


@dataclass(frozen=True, eq=False, kw_only=True)
class Elementwise(Op):
    """A function of floats, integers or booleans. Its operands are broadcast."""

    out: View
    function: Function
    operands: tuple[Operand, ...]

    def check(self, checker: Checker) -> None:
        checker.require(self.reads, "one operand must be a view")
        compares = self.function in COMPARISONS
        checker.dtype(self.out, BOOL if compares else self.reads[0].dtype, "out")
        for view in self.reads:
            checker.dtype(view, self.reads[0].dtype, "an operand")
            checker.broadcasts(view.shape, self.out.shape, "an operand")


@dataclass(frozen=True, eq=False, kw_only=True)
class Where(Op):
    out: View
    mask: View
    if_true: Operand
    if_false: Operand

    def check(self, checker: Checker) -> None:
        checker.dtype(self.mask, BOOL, "the mask")
        for view in views_in([self.if_true, self.if_false]):
            checker.dtype(view, self.out.dtype, "an operand")
        for view in self.reads:
            checker.broadcasts(view.shape, self.out.shape, "an operand")


@dataclass(frozen=True, eq=False, kw_only=True)
class Arange(Op):
    """start, start + step, and so on."""

    out: View
    start: Int
    step: int

    def check(self, checker: Checker) -> None:
        checker.dtype(self.out, INT64, "out")
        checker.require(self.out.rank == 1 and self.step > 0, "it must rise along one axis")


@dataclass(frozen=True, eq=False, kw_only=True)
class Gather(Op):
    """x[indices], where each of the indices is for one of the first axes of `x`. They are broadcast together."""

    out: View
    x: View
    indices: tuple[View, ...]
    wraps: bool = True  # a negative index counts from the end, and is otherwise an error

    def check(self, checker: Checker) -> None:
        sliced = self.x.shape[len(self.indices) :]
        indexed = self.out.rank - len(sliced)
        checker.require(self.wraps or [view.rank for view in self.indices] == [1], "only a list need not wrap")
        checker.dtype(self.out, self.x.dtype, "out")
        checker.shape(self.out.shape[indexed:], sliced, "a slice of out")
        for view in self.indices:
            checker.require(view.dtype in (INT32, INT64), "the indices must be integers")
            checker.broadcasts(view.shape, self.out.shape[:indexed], "an index")


@dataclass(frozen=True, eq=False, kw_only=True)
class Rotate(Op):
    """A rotary embedding: x * cos + cat(-second half of x, first half of x) * sin."""

    out: View
    x: View
    cos: View
    sin: View

    def check(self, checker: Checker) -> None:
        checker.like(self.x, self.out, "x")
        for view in self.cos, self.sin:
            checker.dtype(view, self.out.dtype, "an angle")
            checker.broadcasts(view.shape, self.out.shape, "an angle")


@dataclass(frozen=True, eq=False, kw_only=True)
class Softmax(Op):
    """Over the last axis."""

    out: View
    x: View

    def check(self, checker: Checker) -> None:
        checker.like(self.x, self.out, "x")


@dataclass(frozen=True, eq=False, kw_only=True)
class MatMul(Op):
    out: View
    a: View
    b: View

    def check(self, checker: Checker) -> None:
        a, b, out = self.a.shape, self.b.shape, self.out.shape
        checker.shape(b[-2:], (a[-1], out[-1]), "b's matrix")
        checker.shape(a[-2:-1], out[-2:-1], "a's rows")
        for view in self.a, self.b:
            checker.dtype(view, self.out.dtype, "an operand")
            checker.broadcasts(view.shape[:-2], out[:-2], "an operand's batch")


@dataclass(frozen=True, eq=False, kw_only=True)
class DotProductAttention(Op):
    """torch's scaled_dot_product_attention. A group of the queries' heads may share one head of keys and values."""

    out: View
    q: View
    k: View
    v: View
    mask: View | None
    causal: bool
    scale: float | None
    grouped: bool

    def check(self, checker: Checker) -> None:
        checker.shape(self.out.shape, (*self.q.shape[:-1], self.v.shape[-1]), "out")
        checker.shape(self.k.shape[-2:], (self.v.shape[-2], self.q.shape[-1]), "k's matrix")


@dataclass(frozen=True, eq=False, kw_only=True)
class Concat(Op):
    out: View
    parts: tuple[View, ...]
    axis: int

    def check(self, checker: Checker) -> None:
        length = sum(part.shape[self.axis] for part in self.parts)
        checker.shape([self.out.shape[self.axis]], [length], "the joined axis")
        for part in self.parts:
            checker.like(part.without(self.axis), self.out.without(self.axis), "a part")


@dataclass(frozen=True, eq=False, kw_only=True)
class Pad(Op):
    """Widens the last axes, with zeros, with a "constant" `value`, or as a convolution's other padding modes do."""

    out: View
    x: View
    before: Shape
    after: Shape
    mode: str = "zeros"
    value: float = 0.0

    def check(self, checker: Checker) -> None:
        kept = self.x.rank - len(self.before)
        widened = map(sum, zip(self.x.shape[kept:], self.before, self.after, strict=True))
        checker.dtype(self.out, self.x.dtype, "out")
        checker.shape(self.out.shape, (*self.x.shape[:kept], *widened), "out")
        checker.require(all(checker.at_most(0, width) for width in self.before + self.after), "it must not crop")

    def has_enough_values(self, guards: Guards) -> bool:
        """torch refuses to reflect or wrap around more than once."""
        if self.mode not in ("reflect", "circular"):
            return True
        for size, before, after in zip(self.x.shape[-len(self.before) :], self.before, self.after, strict=True):
            widest = size - 1 if self.mode == "reflect" else size
            if not (guards.at_most(before, widest) and guards.at_most(after, widest)):
                return False
        return True


@dataclass(frozen=True, eq=False, kw_only=True)
class Reduce(Op):
    """Its result keeps the reduced axes, with size 1. A variance is the mean of the squared deviations."""

    out: View
    kind: Literal["sum", "mean", "variance"]
    x: View
    axes: tuple[int, ...]

    def check(self, checker: Checker) -> None:
        checker.dtype(self.out, self.x.dtype, "out")
        checker.shape(self.out.shape, [1 if a in self.axes else size for a, size in enumerate(self.x.shape)], "out")
