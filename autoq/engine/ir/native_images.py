"""The native operations on channels-last images, whose pixels are a matrix's rows."""

from dataclasses import dataclass
from typing import ClassVar

from autoq.engine.ir.activations import Activation
from autoq.engine.ir.checker import Checker
from autoq.engine.ir.dtypes import FLOAT32
from autoq.engine.ir.image_ops import Sampling
from autoq.engine.ir.native_ops import (
    Codes,
    Matrix,
    NativeOp,
    StoringOp,
    check_activation,
    check_matrix,
    check_rows_out,
    matrix_shape,
)
from autoq.engine.ir.sizes import Int, product
from autoq.engine.ir.views import Shape, View

MOST_SPATIAL_AXES = 3
SECTION_MOMENTS = 3  # as in C


@dataclass(frozen=True, eq=False, kw_only=True)
class Affine(StoringOp):
    """activation((x - centre) * gain + shift + other). Each term is optional.

    The centre, gain, shift and variance are [images, channels]. A variance divides the gain by sqrt(variance + eps).
    """

    x: View
    images: Int = 1
    centre: View | None = None
    gain: View | None = None
    shift: View | None = None
    variance: View | None = None
    eps: float = 0.0
    other: View | None = None
    activation: Activation | None = None

    @property
    def pixels(self) -> Int:
        return self.x.shape[0] // self.images

    @property
    def by_channel(self) -> dict[str, View]:
        views = {"centre": self.centre, "gain": self.gain, "shift": self.shift, "variance": self.variance}
        return {name: view for name, view in views.items() if view}

    def check(self, checker: Checker) -> None:
        shape = self.images * self.pixels, self.x.shape[1]
        check_matrix(checker, self.x, shape, "x")
        for view in self.by_channel.values():
            check_matrix(checker, view, (self.images, shape[1]), "a value for each channel")
        if self.other:
            check_matrix(checker, self.other, shape, "other")
        check_activation(checker, self.activation, shape[1])
        self.check_stores(checker, shape)
        checker.require(not self.chosen, "it works on all rows")


@dataclass(frozen=True, eq=False, kw_only=True)
class GroupStatistics(NativeOp):
    """What an Affine needs to be a group norm: each channel's group's mean, and its weight over their deviation."""

    written: ClassVar[tuple[str, ...]] = ("out", "gain", "moments")

    out: View
    gain: View
    moments: View  # [images, sections, SECTION_MOMENTS, channels]
    x: View
    pixels: Int
    section: int  # the pixels that are measured together
    groups: int
    weight: View | None
    eps: float

    def check(self, checker: Checker) -> None:
        images, width = self.out.shape
        sections = (self.pixels + self.section - 1) // self.section
        check_matrix(checker, self.x, (images * self.pixels, width), "x")
        checker.require(checker.equal(width // self.groups * self.groups, width), "its groups must divide its channels")
        checker.vector(self.weight, width, "the weight")
        check_rows_out(checker, self.out, (images, width))
        check_rows_out(checker, self.gain, (images, width), "the gain")
        check_rows_out(checker, self.moments, (images * sections * SECTION_MOMENTS, width), "the moments")
        checker.require(not self.chosen, "it works on all rows")


@dataclass(frozen=True, eq=False, kw_only=True)
class Resample(StoringOp):
    """A pool, an interpolation or a padding. One that only picks values can pick them among codes."""

    x: Matrix
    sampling: Sampling
    images: Int
    inputs: Shape  # the spatial sizes
    outputs: Shape

    def check(self, checker: Checker) -> None:
        channels, dims = self.x.shape[-1], len(self.inputs)
        checker.require(0 < dims == len(self.outputs) <= MOST_SPATIAL_AXES, "it has one to three spatial axes")
        checker.require(all(checker.at_most(1, size) for size in self.inputs), "it needs pixels to read")
        self.sampling.check(checker, dims)
        check_matrix(checker, self.x, (self.images * product(self.inputs), channels), "x")
        self.check_stores(checker, (self.images * product(self.outputs), channels))
        if isinstance(self.x, Codes):
            alike = isinstance(self.out, Codes) and self.out.quantization is self.x.quantization and not self.also
            checker.require(alike and self.sampling.only_picks, "from codes it can only pick the same codes")
        checker.require(not self.chosen, "it works on all rows")


@dataclass(frozen=True, eq=False, kw_only=True)
class QuantizePlanes(NativeOp):
    """From floats of [images, channels, pixels] to codes of [images * pixels, channels]."""

    out: Codes
    x: View

    def check(self, checker: Checker) -> None:
        images, channels, pixels = self.x.shape
        checker.dtype(self.x, FLOAT32, "x")
        checker.adjacent_columns(self.x, "x")
        check_rows_out(checker, self.out, (images * pixels, channels))
        checker.require(
            self.out.quantization.is_static and not self.out.quantization.has_column_zeros, "it has one scale and zero"
        )
        checker.require(not self.chosen, "it works on all rows")


@dataclass(frozen=True, eq=False, kw_only=True)
class Join(NativeOp):
    """Puts matrices side by side. It has no job: in a program, each part is written in its place, or else copied."""

    out: Matrix
    parts: tuple[Matrix, ...]

    def check(self, checker: Checker) -> None:
        rows, _ = matrix_shape(self.out)
        check_rows_out(checker, self.out, (rows, sum(part.shape[1] for part in self.parts)))
        for part in self.parts:
            check_matrix(checker, part, (rows, part.shape[1]), "a part")
            checker.require(isinstance(part.shape[1], int), "a part's width must be a number")
            checker.require(type(part) is type(self.out), "its parts must be all floats or all codes")
