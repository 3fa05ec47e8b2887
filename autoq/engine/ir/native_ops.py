"""The operations that native code runs. Each check states what its C takes for granted.

A matrix is a view of [rows, width] with adjacent columns. Most of these operations write one row after another, so
their `out` has its axes in the order in which they work, and must be flat: all of its buffer, in row-major order.
"""

from dataclasses import dataclass
from functools import cached_property
from typing import ClassVar, NamedTuple

from autoq.engine.ir.activations import Activation
from autoq.engine.ir.checker import Checker
from autoq.engine.ir.dtypes import FLOAT32, INT32, UINT8
from autoq.engine.ir.image_ops import NormKind, NormParameters
from autoq.engine.ir.layers import Product, Quantization
from autoq.engine.ir.ops import Op
from autoq.engine.ir.sizes import Int, hint, product
from autoq.engine.ir.views import Shape, View, Weight, views_in

# The lengths of the arrays in C's structs, and the rows in a section of its sums.
MOST_CODES = 3
MOST_STORES = 4
SUM_SECTION = 128
MAP_AXES = 5


class Codes(NamedTuple):
    """A quantized matrix. Each `group` of its rows has a scale and a zero; 0 means that all rows share them."""

    data: View
    scale: View
    zero: View
    quantization: Quantization
    group: Int = 0

    @property
    def shape(self) -> Shape:
        return self.data.shape


Matrix = View | Codes


class Store(NamedTuple):
    """A further place for some columns of a result: as many as `to` has, from `first`."""

    to: Matrix
    first: int


def matrix_shape(x: Matrix) -> tuple[Int, Int]:
    return product(x.shape[:-1]), x.shape[-1]


def check_values(checker: Checker, x: Matrix, what: str) -> View:
    """Returns the view that holds the floats or the codes."""
    if isinstance(x, View):
        checker.dtype(x, FLOAT32, what)
        return x
    rows, width = matrix_shape(x)
    groups = rows // x.group if x.group else 1
    checker.dtype(x.data, UINT8, what)
    checker.vector(x.scale, groups, f"{what}'s scale")
    checker.vector(x.zero, width if x.quantization.has_column_zeros else groups, f"{what}'s zero", INT32)
    checker.require(x.quantization.factor or not x.quantization.has_column_zeros, "column zeros go with a factor")
    checker.vector(x.quantization.factor, width, f"{what}'s factor")
    if block := x.quantization.rotation:
        checker.require(x.quantization.factor and hint(width) % block == 0, "a rotation takes a factor and full blocks")
        checker.require(not x.quantization.is_static, "only a Normalize rotates, so rotated codes must be dynamic")
    return x.data


def check_matrix(checker: Checker, x: Matrix, shape: tuple[Int, Int], what: str) -> None:
    view = check_values(checker, x, what)
    checker.shape(view.shape, shape, what)
    checker.adjacent_columns(view, what)


def check_rows_out(checker: Checker, out: Matrix, shape: tuple[Int, Int], what: str = "out") -> None:
    view = check_values(checker, out, what)
    checker.shape(matrix_shape(view), shape, f"{what}, as a matrix,")
    checker.require(view.is_flat(), f"{what} is written row after row, and its readers take it in another order")


def check_norm(checker: Checker, norm: NormParameters, width: Int) -> None:
    for view in views_in(norm):
        checker.vector(view, width, "a norm's parameter")


def check_activation(checker: Checker, activation: Activation | None, width: Int) -> None:
    if activation and (slopes := activation.slopes):
        checker.dtype(slopes, FLOAT32, "the slopes")
        checker.shape(slopes.shape, [width], "the slopes")
        checker.require(slopes.strides in ((0,), (1,)), "the slopes must be adjacent, or one that is repeated")


@dataclass(frozen=True, eq=False, kw_only=True)
class NativeOp(Op):
    chosen: View | None = None  # the rows to work on, as a Select lists them. The others hold anything.

    @cached_property
    def results(self) -> list[View]:
        """Static codes name their scale and zero, which are weights."""
        views = views_in([getattr(self, name) for name in self.written])
        return [view for view in views if not isinstance(view.buffer, Weight)]


@dataclass(frozen=True, eq=False, kw_only=True)
class StoringOp(NativeOp):
    """One that can write its result to several places, each as floats or as static codes."""

    written: ClassVar[tuple[str, ...]] = ("out", "also")

    out: Matrix | None
    also: tuple[Store, ...] = ()

    def check_stores(self, checker: Checker, shape: tuple[Int, Int]) -> None:
        rows, width = shape
        checker.require(self.out or self.also, "it must write something")
        checker.require(len(self.also) <= (0 if self.in_torch else MOST_STORES), "it has too many stores")
        if self.out:
            check_rows_out(checker, self.out, shape)
        for to, first in self.also:
            check_rows_out(checker, to, (rows, to.shape[-1]), "a store")
            checker.require(first >= 0 and checker.at_most(first + to.shape[-1], width), "a store is past its columns")
        for codes in self.out, *(store.to for store in self.also):
            checker.require(not isinstance(codes, Codes) or codes.quantization.is_static, "its codes must be static")


@dataclass(frozen=True, eq=False, kw_only=True)
class Linear(StoringOp):
    """A linear layer or convolution, and then in this order: batch norm, `other` added or multiplied, activation."""

    x: Matrix
    layer: Product
    shape: Shape  # the input's, channels last
    before: Shape = ()  # the zeros before each spatial axis. As many follow as `outputs` calls for.
    outputs: Shape = ()  # the result's spatial sizes
    norm: NormParameters | None = None
    other: Matrix | None = None
    gates: bool = False  # `other` multiplies
    adds_last: bool = False  # `other` is added after the activation
    activation: Activation | None = None

    @property
    def rows(self) -> Int:
        return product((self.shape[0], *self.outputs) if self.outputs else self.shape[:-1])

    def check(self, checker: Checker) -> None:
        dimensions = self.layer.dimensions
        checker.require(len(self.before) == len(self.outputs) == dimensions.dims, "its windows must fit its layer")
        checker.shape(self.shape[-1:], [dimensions.inputs], "the input's width")
        check_matrix(checker, self.x, (product(self.shape[:-1]), dimensions.inputs), "x")
        self.check_stores(checker, (self.rows, dimensions.outputs))
        checker.vector(self.layer.scale, dimensions.outputs, "the scale")
        checker.vector(self.layer.bias, dimensions.outputs, "the bias")
        if isinstance(self.x, Codes):
            checker.require(self.x.quantization is self.layer.quantization, "its codes must be its layer's")
        if self.other:
            check_matrix(checker, self.other, (self.rows, dimensions.outputs), "other")
            checker.require(isinstance(self.other, View) or not self.gates, "a gate must be floats")
            checker.require(not (self.adds_last and (self.gates or self.in_torch)), "only native code adds last")
            checker.require(isinstance(self.other, View) or self.other.quantization.is_static, "its codes are static")
        if self.norm:
            check_norm(checker, self.norm, dimensions.outputs)
            only_scales = self.norm.weight and not (self.norm.bias or self.in_torch)
            checker.require(self.norm.mean or only_scales, "its norm is a batch norm, or a weight alone")
        check_activation(checker, self.activation, dimensions.outputs)
        checker.require(not (self.chosen and dimensions.dims), "a convolution works on all rows")


@dataclass(frozen=True, eq=False, kw_only=True)
class Normalize(NativeOp):
    """Normalizes each row, and writes it as floats, as codes or both. With no `kind`, it only quantizes."""

    written: ClassVar[tuple[str, ...]] = ("out", "codes", "ranges")

    out: View | None
    kind: NormKind | None = None
    x: View
    norm: NormParameters | None = None
    activation: Activation | None = None
    codes: tuple[Codes, ...] = ()
    ranges: View | None = None  # each row's least and greatest, where one range is measured over several rows

    def check(self, checker: Checker) -> None:
        shape = matrix_shape(self.x)
        check_matrix(checker, self.x, shape, "x")
        checker.require((self.kind is None) == (self.norm is None), "a kind of norm goes with its parameters")
        checker.require(self.kind or not (self.out or self.activation), "without a norm it writes only codes")
        checker.require(len(self.codes) <= MOST_CODES, "it has too many codes")
        if self.norm:
            check_norm(checker, self.norm, shape[1])
        check_activation(checker, self.activation, shape[1])
        if self.out:
            check_rows_out(checker, self.out, shape)
        for codes in self.codes:
            check_rows_out(checker, codes, shape, "its codes")
        if self.ranges:
            check_rows_out(checker, self.ranges, (shape[0], 2), "its ranges")
            alone = len(self.codes) == 1 and not (self.kind or self.chosen)
            checker.require(alone, "a range over several rows needs all of them, as they are")


@dataclass(frozen=True, eq=False, kw_only=True)
class Sum(NativeOp):
    """Over the middle of three axes."""

    written: ClassVar[tuple[str, ...]] = ("out", "sections")

    out: View
    sections: View | None = None  # their sums, where threads are to share the rows
    x: View
    averages: bool

    def check(self, checker: Checker) -> None:
        outer, count, width = self.x.shape
        checker.dtype(self.x, FLOAT32, "x")
        checker.adjacent_columns(self.x, "x")
        check_rows_out(checker, self.out, (outer, width))
        if self.sections:
            sections = (count + SUM_SECTION - 1) // SUM_SECTION
            check_rows_out(checker, self.sections, (outer * sections, width), "its sections")
