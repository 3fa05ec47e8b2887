"""The native operations on tensors of floats at any strides, and those that choose tokens."""

from dataclasses import dataclass
from enum import StrEnum, auto
from typing import ClassVar, NamedTuple

from autoq.engine.ir.activations import Activation
from autoq.engine.ir.checker import Checker
from autoq.engine.ir.dtypes import BOOL, FLOAT32, INT32, INT64
from autoq.engine.ir.layers import Table
from autoq.engine.ir.native_ops import MAP_AXES, Matrix, NativeOp, check_rows_out, matrix_shape
from autoq.engine.ir.sizes import Int, product
from autoq.engine.ir.views import View

# The lengths of the arrays in C's structs.
MOST_MASKS = 2
MOST_DEMANDS = 4


class Masking(StrEnum):
    ADDS = auto()  # floats to add
    KEEPS = auto()  # booleans that are true where a value stays
    FILLS = auto()  # booleans that are true where the fill takes its place
    SCALES = auto()  # floats to multiply by


class Mask(NamedTuple):
    values: View  # [batch, heads, queries, keys]
    masking: Masking
    fill: float = 0.0


class Span(NamedTuple):
    """Of tokens, in each sequence."""

    start: Int
    stop: Int


def check_mask(checker: Checker, mask: Mask) -> None:
    checker.dtype(mask.values, BOOL if mask.masking in (Masking.KEEPS, Masking.FILLS) else FLOAT32, "a mask")
    checker.adjacent_columns(mask.values, "a mask")


@dataclass(frozen=True, eq=False, kw_only=True)
class Attention(NativeOp):
    """The queries, keys and values are [batch, heads, tokens, width]. A result's row has a query's heads in turn."""

    out: Matrix
    q: View
    k: View
    v: View
    masks: tuple[Mask, ...]
    causal: bool
    scale: float
    if_all_masked: float  # what a query that sees no key gets
    int8: bool = False
    query_spans: View | None = None
    key_spans: View | None = None

    def check(self, checker: Checker) -> None:
        batch, heads, queries, width = self.q.shape
        _, key_heads, keys, value_width = self.v.shape
        for name, view in ("q", self.q), ("k", self.k), ("v", self.v):
            checker.dtype(view, FLOAT32, name)
            checker.adjacent_columns(view, name)
        checker.shape(self.k.shape, (batch, key_heads, keys, width), "k")
        checker.shape(self.v.shape[:1], [batch], "v's batch")
        checker.require(checker.equal(heads // key_heads * key_heads, heads), "the keys' heads must divide the heads")
        checker.require(len(self.masks) <= MOST_MASKS, "it has too many masks")
        for mask in self.masks:
            check_mask(checker, mask)
            checker.require(mask.masking is not Masking.SCALES, "a mask cannot scale the scores")
            checker.shape(mask.values.shape, (batch, heads, queries, keys), "a mask")
        check_rows_out(checker, self.out, (batch * queries, heads * value_width))


class MapOperation(StrEnum):
    COPY = auto()
    ADD = auto()
    SUBTRACT = auto()
    TIMES = auto()
    DIVIDE = auto()
    FILL = auto()  # the third operand where the second is true, and elsewhere the first
    MASK = auto()  # TIMES, but it does not read what it multiplies by zero
    ROTATE = auto()


def _check_map_axes(checker: Checker, view: View, out: View) -> None:
    checker.require(view.rank == MAP_AXES, f"its views must have {MAP_AXES} axes")
    checker.shape(view.shape, out.shape, "an operand")


@dataclass(frozen=True, eq=False, kw_only=True)
class Map(NativeOp):
    """Elementwise, over views of the same five axes. The first three count its rows."""

    out: View
    operation: MapOperation
    operands: tuple[View, ...]
    activation: Activation | None = None

    @property
    def rows(self) -> Int:
        return product(self.out.shape[:3])

    @property
    def transposes(self) -> bool:
        """Only a plain copy can."""
        return any(view.strides[-1] not in (0, 1) for view in self.operands)

    def check(self, checker: Checker) -> None:
        check_rows_out(checker, self.out, matrix_shape(self.out))
        for place, view in enumerate(self.operands):
            _check_map_axes(checker, view, self.out)
            checker.dtype(view, BOOL if (self.operation, place) == (MapOperation.FILL, 1) else FLOAT32, "an operand")
        if self.transposes:
            checker.require(self.operation is MapOperation.COPY and not self.activation, "only a copy can transpose")


@dataclass(frozen=True, eq=False, kw_only=True)
class Lookup(NativeOp):
    out: View
    indices: View  # of two axes
    table: Table

    def check(self, checker: Checker) -> None:
        checker.require(self.indices.rank == 2, "the indices must have two axes")
        checker.require(self.indices.dtype in (INT32, INT64), "the indices must be integers")
        checker.vector(self.table.scale, self.table.entries, "the scale")
        checker.vector(self.table.offset, self.table.entries, "the offset")
        check_rows_out(checker, self.out, (product(self.indices.shape), self.table.width))


@dataclass(frozen=True, eq=False, kw_only=True)
class Select(NativeOp):
    """Finds the span of each sequence that covers all demands, and lists its rows after their count."""

    written: ClassVar[tuple[str, ...]] = ("out", "spans")

    out: View
    spans: View
    demands: tuple[Mask | Span, ...]
    batch: Int
    tokens: Int

    def check(self, checker: Checker) -> None:
        checker.require(len(self.demands) <= MOST_DEMANDS, "it has too many demands")
        checker.vector(self.out, self.batch * self.tokens + 1, "out", INT64)
        checker.dtype(self.spans, INT64, "the spans")
        checker.shape(self.spans.shape, (self.batch, 2), "the spans")
        for demand in self.demands:
            if isinstance(demand, Mask):
                check_mask(checker, demand)
                batch, _, _, tokens = demand.values.shape
                checker.shape((batch, tokens), (self.batch, self.tokens), "a mask's batch and keys")
