"""A tensor in a graph is a strided view of a buffer, so reshaping and slicing one takes no operation."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache
from typing import Any

from autoq.engine.ir.dtypes import FLOAT32, DType
from autoq.engine.ir.nesting import leaves_in
from autoq.engine.ir.sizes import Guards, Int, Size, hint, product

Shape = tuple[Int, ...]


@dataclass(frozen=True, eq=False)
class Buffer:
    """Memory that one operation writes and none changes. `shape` has its axes in memory order, outermost first."""

    dtype: DType
    shape: Shape

    @cached_property
    def size(self) -> Int:
        return product(self.shape)


@dataclass(frozen=True, eq=False)
class Weight(Buffer):
    """One of the model's tensors. Whoever runs the program supplies it by its name."""

    name: str


@dataclass(frozen=True, eq=False)
class Scalar(Buffer):
    """A number that native code reads from memory."""

    value: float


CONSTANTS = (Weight, Scalar)


def dense_strides(shape: Sequence[Int]) -> Shape:
    return tuple(product(shape[axis + 1 :]) for axis in range(len(shape)))


def order_of(strides: Sequence[Int]) -> list[int]:
    """The axes, outermost first. Where a size of 1 made two strides equal, the one with more factors is the greater."""

    def extent(axis: int) -> tuple[int, int]:
        stride = strides[axis]
        return hint(stride), stride.degree if isinstance(stride, Size) else 0

    return sorted(range(len(strides)), key=extent, reverse=True)


def channels_last(rank: int) -> list[int]:
    return [0, *range(2, rank), 1]


@dataclass(frozen=True)
class View:
    buffer: Buffer
    shape: Shape
    strides: Shape
    offset: Int = 0

    @classmethod
    def new(cls, dtype: DType, shape: Sequence[Int], order: Iterable[int] | None = None) -> "View":
        """All of a new buffer, in which the axes are in this order."""
        axes = list(range(len(shape)) if order is None else order)
        buffer = Buffer(dtype, tuple(shape[axis] for axis in axes))
        strides = dict(zip(axes, dense_strides(buffer.shape), strict=True))
        return cls(buffer, tuple(shape), tuple(strides[axis] for axis in range(len(shape))))

    @classmethod
    def of_weight(cls, name: str, dtype: DType, shape: Shape, strides: Shape | None = None) -> "View":
        strides = dense_strides(shape) if strides is None else strides
        extent = 0 if 0 in shape else _reach(shape, strides) + 1
        return cls(Weight(dtype, (extent,), name), shape, strides)

    @classmethod
    def of_number(cls, value: float) -> "View":
        return cls(Scalar(FLOAT32, (), value), (), ())

    @property
    def dtype(self) -> DType:
        return self.buffer.dtype

    @property
    def rank(self) -> int:
        return len(self.shape)

    @property
    def order(self) -> list[int]:
        return order_of(self.strides)

    @property
    def last_index(self) -> Int:
        """The place in the buffer of the farthest value that it reads."""
        return self.offset + _reach(self.shape, self.strides)

    @property
    def sizes(self) -> Shape:
        """Every size that says where its values are."""
        return (*self.shape, *self.strides, self.offset, *self.buffer.shape)

    def is_contiguous(self) -> bool:
        """Whether its values follow each other in row-major order."""
        return _is_contiguous(self.shape, self.strides)

    def is_flat(self) -> bool:
        """Whether it is its whole buffer, in row-major order."""
        return self.offset == 0 and self.is_contiguous() and product(self.shape) == self.buffer.size

    def is_empty(self) -> bool:
        """For the hints. A guard keeps it so."""
        return 0 in map(hint, self.shape)

    def is_broadcast(self) -> bool:
        return any(stride == 0 and size != 1 for size, stride in zip(self.shape, self.strides, strict=True))

    def has_adjacent_columns(self) -> bool:
        return self.strides[-1] == 1 or self.shape[-1] == 1

    def permuted(self, axes: Sequence[int]) -> "View":
        shape = tuple(self.shape[axis] for axis in axes)
        strides = tuple(self.strides[axis] for axis in axes)
        return View(self.buffer, shape, strides, self.offset)

    def narrowed(self, axis: int, start: Int, length: Int, step: int = 1) -> "View":
        shape, strides = list(self.shape), list(self.strides)
        shape[axis] = length
        strides[axis] *= step
        return View(self.buffer, tuple(shape), tuple(strides), self.offset + start * self.strides[axis])

    def without(self, axis: int) -> "View":
        """Its first slice along an axis."""
        return self.permuted([other for other in range(self.rank) if other != axis])

    def with_axis(self, axis: int) -> "View":
        """With a new axis of size 1."""
        stride = self.shape[axis] * self.strides[axis] if axis < self.rank else 1
        shape = (*self.shape[:axis], 1, *self.shape[axis:])
        strides = (*self.strides[:axis], stride, *self.strides[axis:])
        return View(self.buffer, shape, strides, self.offset)

    def with_rank(self, rank: int) -> "View":
        """With new axes of size 1 before its own."""
        view = self
        while view.rank < rank:
            view = view.with_axis(0)
        return view

    def is_same_as(self, other: "View") -> bool:
        """Whether it has the same values in the same shape. The stride of an axis of size 1 says nothing."""
        if (self.buffer, self.offset, self.shape) != (other.buffer, other.offset, other.shape):
            return False
        return all(size == 1 or a == b for size, a, b in zip(self.shape, self.strides, other.strides, strict=True))

    def broadcast(self, shape: Sequence[Int], guards: Guards) -> "View":
        added = len(shape) - self.rank
        strides: list[Int] = [0] * added
        for size, stride, wanted in zip(self.shape, self.strides, shape[added:], strict=True):
            if size == wanted or (size != 1 and guards.match([size], [wanted])):
                strides.append(stride)
            elif guards.equal(size, 1):
                strides.append(0)
            else:
                raise ValueError(f"{self.shape} does not broadcast to {tuple(shape)}")
        return View(self.buffer, tuple(shape), tuple(strides), self.offset)

    def unbroadcast(self) -> "View":
        """With size 1 along each axis on which it repeats itself."""
        shape = tuple(1 if stride == 0 else size for size, stride in zip(self.shape, self.strides, strict=True))
        return replace(self, shape=shape)

    def reshaped(self, shape: Sequence[Int], guards: Guards | None = None) -> "View | None":
        """None if that takes a copy. With `guards`, it may rely on what holds only for the hints."""
        shape = tuple(shape)
        strides = _strides_for_all_sizes(self.shape, self.strides, shape)
        if strides is None and guards is not None:
            needed = Guards()
            strides = _strides_as(self.shape, self.strides, shape, lambda a, b: needed.match([a], [b]))
            if strides is not None:
                guards.conditions |= needed.conditions
        return None if strides is None else View(self.buffer, shape, strides, self.offset)


def views_in(value: Any) -> list[View]:
    return leaves_in(value, View)


def axis_of_each_size(views: Sequence[View]) -> dict[Size, tuple[int, int]]:
    """For each size that is not a number: the place of a view that has it, and its axis there."""
    axes = {size: (place, axis) for place, view in enumerate(views) for axis, size in enumerate(view.shape)}
    return {size: where for size, where in axes.items() if isinstance(size, Size)}


def merged_axes(views: Sequence[View]) -> list[View]:
    """Views of the first one's shape, without the axes of size 1, and with neighbours joined where all allow it."""
    shape: list[Int] = []
    steps: list[list[Int]] = []  # for each axis, each view's stride
    for axis, size in enumerate(views[0].shape):
        strides = [view.strides[axis] for view in views]
        if size == 1:
            continue
        if steps and steps[-1] == [stride * size for stride in strides]:
            shape[-1] *= size
            steps[-1] = strides
        else:
            shape.append(size)
            steps.append(strides)
    return [
        View(view.buffer, tuple(shape), tuple(strides[place] for strides in steps), view.offset)
        for place, view in enumerate(views)
    ]


def broadcast_shape(shapes: Sequence[Shape], guards: Guards) -> Shape:
    result: list[Int] = []
    for axis in range(-max(map(len, shapes)), 0):
        sizes = [shape[axis] for shape in shapes if len(shape) >= -axis and shape[axis] != 1]
        largest = max(sizes, key=hint, default=1)
        for size in sizes:
            guards.equal(size, largest if hint(size) == hint(largest) else 1)
        result.append(largest)
    return tuple(result)


@lru_cache(1 << 12)
def _reach(shape: Shape, strides: Shape) -> Int:
    return sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True))


@lru_cache(1 << 12)
def _is_contiguous(shape: Shape, strides: Shape) -> bool:
    axes = zip(shape, strides, dense_strides(shape), strict=True)
    return all(size == 1 or stride == dense for size, stride, dense in axes)


@lru_cache(1 << 12)
def _strides_for_all_sizes(shape: Shape, strides: Shape, wanted: Shape) -> Shape | None:
    return _strides_as(shape, strides, wanted, lambda a, b: a == b)


def _strides_as(shape: Shape, strides: Shape, wanted: Shape, same: Callable[[Int, Int], bool]) -> Shape | None:
    """The strides that give the same values the `wanted` shape, if there are any.

    Neighbouring axes join into runs of evenly spaced values, and each run must split into whole new axes.
    """
    runs: list[tuple[Int, Int]] = []  # how many values, and how far apart
    for size, stride in zip(shape, strides, strict=True):
        if same(size, 1):
            continue
        if runs and same(runs[-1][1], size * stride):
            size *= runs.pop()[0]
        runs.append((size, stride))

    innermost_first: list[Int] = []
    taken: Int = 1  # of the innermost run that is left
    extent: Int = 1  # of the axes so far, which is the stride for a leading axis of size 1
    for size in reversed(wanted):
        stride = runs[-1][1] * taken if runs else extent
        innermost_first.append(stride)
        extent = stride * size
        if same(size, 1):
            continue
        if not runs:
            return None
        taken *= size
        if same(taken, runs[-1][0]):
            runs.pop()
            taken = 1
    return None if runs else tuple(reversed(innermost_first))
