"""A tensor in a captured graph: a strided view of a buffer. Reshaping and slicing one takes no step."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch

from autoq.capture.sizes import Guards, Int, hint, product

Shape = tuple[Int, ...]


@dataclass(frozen=True, eq=False, repr=False)
class Buffer:
    """Memory that one step writes and none changes. `shape` has its axes in the order in which they lie."""

    dtype: torch.dtype
    shape: Shape

    @property
    def size(self) -> Int:
        return product(self.shape)


def dense_strides(shape: Sequence[Int]) -> Shape:
    strides: list[Int] = [1] * len(shape)
    for axis in range(len(shape) - 1, 0, -1):
        strides[axis - 1] = strides[axis] * shape[axis]
    return tuple(strides)


def order_of(strides: Sequence[Int]) -> list[int]:
    """The axes, outermost first."""
    return sorted(range(len(strides)), key=lambda axis: -hint(strides[axis]))


def channels_last(rank: int) -> list[int]:
    return [0, *range(2, rank), 1]


@dataclass(frozen=True)
class View:
    buffer: Buffer
    shape: Shape
    strides: Shape
    offset: Int = 0

    @classmethod
    def new(cls, dtype: torch.dtype, shape: Sequence[Int], order: Iterable[int] | None = None) -> "View":
        """All of a new buffer."""
        axes = list(range(len(shape)) if order is None else order)
        buffer = Buffer(dtype, tuple(shape[axis] for axis in axes))
        strides = dict(zip(axes, dense_strides(buffer.shape), strict=True))
        return cls(buffer, tuple(shape), tuple(strides[axis] for axis in range(len(shape))))

    @property
    def dtype(self) -> torch.dtype:
        return self.buffer.dtype

    @property
    def rank(self) -> int:
        return len(self.shape)

    @property
    def order(self) -> list[int]:
        return order_of(self.strides)

    def is_whole(self) -> bool:
        """Whether it reads each value of its buffer once."""
        lying = self.permuted(self.order).reshaped((self.buffer.size,))
        return lying is not None and self.offset == 0 and (lying.strides == (1,) or self.buffer.size == 1)

    def permuted(self, axes: Sequence[int]) -> "View":
        return View(self.buffer, tuple(self.shape[a] for a in axes), tuple(self.strides[a] for a in axes), self.offset)

    def narrowed(self, axis: int, start: Int, length: Int, step: int = 1) -> "View":
        shape, strides = list(self.shape), list(self.strides)
        shape[axis], strides[axis] = length, strides[axis] * step
        return View(self.buffer, tuple(shape), tuple(strides), self.offset + start * self.strides[axis])

    def without(self, axis: int) -> "View":
        return self.permuted([other for other in range(self.rank) if other != axis])

    def with_axis(self, axis: int) -> "View":
        stride = self.shape[axis] * self.strides[axis] if axis < self.rank else 1
        shape, strides = ((*own[:axis], new, *own[axis:]) for own, new in ((self.shape, 1), (self.strides, stride)))
        return View(self.buffer, shape, strides, self.offset)

    def broadcast(self, shape: Sequence[Int], guards: Guards) -> "View":
        extra, strides = len(shape) - self.rank, []
        for own, stride, size in zip(self.shape, self.strides, shape[extra:], strict=True):
            stretched = own != size and (own == 1 or not guards.match([own], [size]))
            if stretched and not guards.equal(own, 1):
                raise ValueError(f"{self.shape} does not broadcast to {shape}")
            strides.append(0 if stretched else stride)
        return View(self.buffer, tuple(shape), (*[0] * extra, *strides), self.offset)

    def _restrided(self, shape: Shape, same: Callable[[Int, Int], bool]) -> "View | None":
        runs: list[tuple[Int, Int]] = []  # of evenly spaced values: how many, and how far apart
        for size, stride in zip(self.shape, self.strides, strict=True):
            if not same(size, 1):
                joins = runs and same(runs[-1][1], size * stride)
                runs.append((runs.pop()[0] * size if joins else size, stride))
        strides: list[Int] = []
        filled: Int = 1
        for size in reversed(shape):
            strides.append(runs[-1][1] * filled if runs else strides[-1] * shape[-len(strides)] if strides else 1)
            if not same(size, 1):
                if not runs:
                    return None
                filled *= size
                if same(filled, runs[-1][0]):
                    runs, filled = runs[:-1], 1
        return None if runs else replace(self, shape=shape, strides=tuple(reversed(strides)))

    def reshaped(self, shape: Sequence[Int], guards: Guards | None = None) -> "View | None":
        """None if that takes a copy. With `guards`, it may rely on what holds only for the captured shapes."""
        found = self._restrided(tuple(shape), lambda a, b: a == b)
        if found is None and guards is not None:
            own = Guards()
            if found := self._restrided(tuple(shape), lambda a, b: own.match([a], [b])):
                guards.conditions |= own.conditions
        return found

    def indexed(self, index: Any, guards: Guards) -> "View | None":
        """None unless the index is of numbers, slices, None and an ellipsis."""
        items = list(index) if isinstance(index, tuple) else [index]
        if any(isinstance(item, View | list | tuple | bool | range) for item in items):
            return None
        view, axis, named = self, 0, sum(item is not None and item is not ... for item in items)
        for item in items:
            if item is ...:
                axis += self.rank - named
            elif item is None:
                view, axis = view.with_axis(axis), axis + 1
            elif isinstance(item, slice):
                if any(isinstance(part, View) for part in (item.start, item.stop, item.step)):
                    return None
                size, step = view.shape[axis], guards.fixed(item.step or 1)
                start = 0 if item.start is None else _clamped(item.start, size, guards)
                length = ((size if item.stop is None else _clamped(item.stop, size, guards)) - start + step - 1) // step
                if not guards.at_most(1, length):
                    return None
                view, axis = view.narrowed(axis, start, length, step), axis + 1
            else:
                place = item if guards.at_most(0, item) else view.shape[axis] + item
                guards.at_most(0, place), guards.at_most(place + 1, view.shape[axis])
                view = view.narrowed(axis, place, 1).without(axis)
        return view


def _clamped(end: Int, size: Int, guards: Guards) -> Int:
    if not guards.at_most(0, end):
        return size + end if guards.at_most(0, size + end) else 0
    return end if guards.at_most(end, size) else size


def broadcast_shape(shapes: Sequence[Shape], guards: Guards) -> Shape:
    found: list[Int] = []
    for axis in range(-max(map(len, shapes)), 0):
        sizes = [shape[axis] for shape in shapes if len(shape) >= -axis and shape[axis] != 1]
        found.append(max(sizes, key=hint, default=1))
        for size in sizes:
            guards.equal(size, found[-1] if hint(size) == hint(found[-1]) else 1)
    return tuple(found)
