"""The native operations on tensors of floats at any strides, and those that choose tokens."""

from dataclasses import dataclass
from enum import StrEnum, auto
from typing import ClassVar, NamedTuple

from autoq.engine.ir.activations import Activation
from autoq.engine.ir.checker import Checker
from autoq.engine.ir.dtypes import BOOL, FLOAT32, INT32, INT64
from autoq.engine.ir.layers import Table
from autoq.engine.ir.native_ops import MAP_AXES, Codes, Matrix, NativeOp, check_rows_out, matrix_shape
from autoq.engine.ir.sizes import Int, product
from autoq.engine.ir.views import Shape, View

# The lengths of the arrays in C's structs.
MOST_MASKS = 4
MOST_INDICES = 3
MOVE_AXES = 8
TAKE_AXES = 6
PRODUCT_AXES = 3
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
    factor: float = 1.0  # of the floats that attention adds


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
    int8: bool = False  # both products are in integers, where there are several queries
    int8_cache: bool = False  # the keys and values are rounded to 8 bits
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
    GATED = auto()  # TIMES, with the activation applied to the first operand and not to the result
    POWER = auto()
    LOWER = auto()
    HIGHER = auto()
    CLAMPED = auto()
    ABSOLUTE = auto()
    ROOT = auto()
    INVERSE_ROOT = auto()
    EXPONENTIAL = auto()
    LOGARITHM = auto()
    LOGARITHM_1P = auto()
    ERROR_FUNCTION = auto()
    SINE = auto()
    COSINE = auto()
    FLOOR = auto()
    CEILING = auto()
    ROUND = auto()
    TRUNCATE = auto()
    SIGNUM = auto()


@dataclass(frozen=True, eq=False, kw_only=True)
class Map(NativeOp):
    """Elementwise, over views of the same five axes. The first three count its rows."""

    out: Matrix
    operation: MapOperation
    operands: tuple[View, ...]
    activation: Activation | None = None

    @property
    def shape(self) -> Shape:
        return self.operands[0].shape

    @property
    def rows(self) -> Int:
        return product(self.shape[:3])

    def check(self, checker: Checker) -> None:
        checker.require(len(self.shape) == MAP_AXES, f"its views must have {MAP_AXES} axes")
        if isinstance(self.out, Codes):
            checker.require(self.out.quantization.is_static, "its codes must be static")
            check_rows_out(checker, self.out, matrix_shape(self.operands[0]))
        else:
            checker.dtype(self.out, FLOAT32, "out")
            checker.shape(self.out.shape, self.shape, "out")
            checker.require(
                self.out.is_contiguous(), "out is written row after row, and its readers take it in another order"
            )
        for place, view in enumerate(self.operands):
            checker.shape(view.shape, self.shape, "an operand")
            checker.dtype(view, BOOL if (self.operation, place) == (MapOperation.FILL, 1) else FLOAT32, "an operand")
            checker.require(view.strides[-1] in (0, 1), "it cannot transpose")


class Piece(NamedTuple):
    values: View
    flipped: tuple[int, ...] = ()  # the axes that are read from their ends


@dataclass(frozen=True, eq=False, kw_only=True)
class Move(NativeOp):
    """Copies each piece to its place in one buffer. It takes values of any type, at any strides."""

    out: tuple[View, ...]
    pieces: tuple[Piece, ...]

    def check(self, checker: Checker) -> None:
        checker.require(len(self.writes) == 1 and len(self.pieces) == len(self.out), "each piece needs its place")
        checker.require(not self.chosen, "it works on all rows")
        for piece, place in zip(self.pieces, self.out, strict=True):
            checker.require(place.rank == MOVE_AXES, f"its views must have {MOVE_AXES} axes")
            checker.require(place.dtype.itemsize in (1, 2, 4, 8), "a value must have 1, 2, 4 or 8 bytes")
            checker.like(piece.values, place, "a piece")


class Index(NamedTuple):
    """Places along one axis of a view, which has this size and stride."""

    values: View
    limit: Int
    step: Int


@dataclass(frozen=True, eq=False, kw_only=True)
class Take(NativeOp):
    """Gathers values of any type. Each is found from the start of `x`, by its own place in `out` and by the indices."""

    out: View
    x: View
    strides: Shape  # in `x`, for each axis of `out`
    indices: tuple[Index, ...]
    wraps: bool  # a negative index counts from the end

    def check(self, checker: Checker) -> None:
        checker.require(self.out.rank == TAKE_AXES and self.out.is_flat(), f"out must be flat, in {TAKE_AXES} axes")
        checker.require(0 < len(self.indices) <= MOST_INDICES, "it has too many indices")
        checker.require(self.out.dtype.itemsize in (1, 2, 4, 8), "a value must have 1, 2, 4 or 8 bytes")
        checker.dtype(self.x, self.out.dtype, "x")
        for index in self.indices:
            checker.require(index.values.dtype in (INT32, INT64), "the indices must be integers")
            checker.shape(index.values.shape, self.out.shape, "an index")
        farthest = View(self.x.buffer, self.out.shape, self.strides, self.x.offset).last_index
        farthest += sum((index.limit - 1) * index.step for index in self.indices)
        checker.require(checker.at_most(farthest, self.x.last_index), "it reaches outside x")


@dataclass(frozen=True, eq=False, kw_only=True)
class MatrixProduct(NativeOp):
    """a @ b, for three axes of matrices. With `picks`, a row of `out` has only the columns that they name."""

    out: View
    a: View
    b: View
    picks: View | None = None

    def check(self, checker: Checker) -> None:
        *batch, rows, depth = self.a.shape
        columns = self.b.shape[-1]
        checker.require(len(batch) == PRODUCT_AXES, f"its matrices must be in {PRODUCT_AXES} axes")
        checker.shape(self.b.shape, (*batch, depth, columns), "b")
        checker.shape(self.out.shape, (*batch, rows, self.picks.shape[-1] if self.picks else columns), "out")
        for name, view in ("a", self.a), ("b", self.b), ("out", self.out):
            checker.dtype(view, FLOAT32, name)
        checker.adjacent_columns(self.a, "a")
        checker.adjacent_columns(self.out, "out")
        checker.require(1 in self.b.strides[-2:], "b needs adjacent rows or adjacent columns")
        if self.picks:
            checker.dtype(self.picks, INT64, "the picks")
            checker.shape(self.picks.shape, self.out.shape, "the picks")
            checker.adjacent_columns(self.picks, "the picks")


class Summary(StrEnum):
    TOTAL = auto()
    MEAN = auto()
    VARIANCE = auto()
    HIGHEST = auto()
    LOWEST = auto()
    FIRST_HIGHEST = auto()
    FIRST_LOWEST = auto()


@dataclass(frozen=True, eq=False, kw_only=True)
class Summarize(NativeOp):
    """Over the middle of three axes."""

    out: View
    summary: Summary
    x: View

    def check(self, checker: Checker) -> None:
        outer, count, width = self.x.shape
        finds_place = self.summary in (Summary.FIRST_HIGHEST, Summary.FIRST_LOWEST)
        checker.dtype(self.x, FLOAT32, "x")
        checker.adjacent_columns(self.x, "x")
        checker.require(checker.at_most(1, count), "it needs a value to summarize")
        checker.dtype(self.out, INT64 if finds_place else FLOAT32, "out")
        checker.shape(self.out.shape, (outer, width), "out")
        checker.require(self.out.is_flat(), "out must be flat")


@dataclass(frozen=True, eq=False, kw_only=True)
class RowSoftmax(NativeOp):
    out: View
    x: View  # a matrix
    takes_logarithm: bool

    def check(self, checker: Checker) -> None:
        rows, width = self.x.shape
        checker.dtype(self.x, FLOAT32, "x")
        checker.adjacent_columns(self.x, "x")
        check_rows_out(checker, self.out, (rows, width))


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
