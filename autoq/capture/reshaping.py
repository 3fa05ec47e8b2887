"""The torch functions that only look at a tensor in another way. Each rule has its function's signature.

A rule returns a view or several, or None if the call is not of that kind after all.
"""

from collections.abc import Callable, Sequence
from typing import Any

from autoq.capture.sizes import Guards, Int, product
from autoq.capture.views import View, dense_strides


def _listed(sizes: Sequence[Any]) -> tuple[Any, ...]:
    return tuple(sizes[0] if len(sizes) == 1 and isinstance(sizes[0], tuple | list) else sizes)


class Reshaping:
    def __init__(self, guards: Guards, copy: Callable[[View], View]) -> None:
        self._guards, self._copy = guards, copy

    def _completed(self, sizes: Sequence[Int], total: Int) -> tuple[Int, ...]:
        known = product(size for size in sizes if size != -1)
        shape = tuple(total // known if size == -1 else size for size in sizes)
        for size in shape:
            self._guards.at_most(1, size)
        self._guards.equal(product(shape), total)
        return shape

    def reshape(self, x: View, *sizes: Any, shape: Any = None) -> View:
        wanted = self._completed(_listed(sizes or [shape]), product(x.shape))
        return x.reshaped(wanted, self._guards) or View(self._copy(x).buffer, wanted, dense_strides(wanted))

    def reshape_as(self, x: View, other: View) -> View:
        return self.reshape(x, other.shape)

    view, view_as = reshape, reshape_as

    def flatten(self, x: View, start_dim: int = 0, end_dim: int = -1) -> View:
        start, end = start_dim % x.rank, end_dim % x.rank + 1
        return self.reshape(x, (*x.shape[:start], product(x.shape[start:end]), *x.shape[end:]))

    def unflatten(self, x: View, dim: int, sizes: Sequence[Int]) -> View:
        dim %= x.rank
        return self.reshape(x, (*x.shape[:dim], *self._completed(sizes, x.shape[dim]), *x.shape[dim + 1 :]))

    def unsqueeze(self, x: View, dim: int) -> View:
        return x.with_axis(dim % (x.rank + 1))

    def squeeze(self, x: View, dim: int | None = None) -> View:
        axes = range(x.rank) if dim is None else [dim % x.rank]
        return x.permuted([a for a in range(x.rank) if a not in axes or not self._guards.equal(x.shape[a], 1)])

    def permute(self, x: View, *axes: Any, dims: Any = None) -> View:
        return x.permuted(_listed(axes or [dims]))

    def transpose(self, x: View, dim0: int, dim1: int) -> View:
        axes = list(range(x.rank))
        axes[dim0], axes[dim1] = axes[dim1], axes[dim0]
        return x.permuted(axes)

    swapaxes = swapdims = transpose

    def movedim(self, x: View, source: int, destination: int) -> View:
        axes = list(range(x.rank))
        axes.insert(destination % x.rank, axes.pop(source))
        return x.permuted(axes)

    def t(self, x: View) -> View:
        return x.permuted(range(x.rank)[::-1])

    T = t

    def mT(self, x: View) -> View:
        return self.transpose(x, -2, -1)

    def expand(self, x: View, *sizes: Any) -> View:
        sizes = _listed(sizes)
        for size in sizes:
            self._guards.at_most(1, size)
        return x.broadcast([x.shape[a] if sizes[a] == -1 else sizes[a] for a in range(-len(sizes), 0)], self._guards)

    broadcast_to = expand

    def expand_as(self, x: View, other: View) -> View:
        return x.broadcast(other.shape, self._guards)

    def getitem(self, x: View, index: Any) -> View | None:
        return x.indexed(index, self._guards)

    def select(self, x: View, dim: int, index: Int) -> View | None:
        return self.getitem(x, (*[slice(None)] * (dim % x.rank), index))

    def split(self, x: View, split_size_or_sections: Any, dim: int = 0) -> list[View] | None:
        sizes, total = split_size_or_sections, x.shape[dim]
        if not isinstance(sizes, tuple | list):
            count = self._guards.fixed((total + sizes - 1) // sizes)
            sizes = [sizes] * (count - 1) + [total - sizes * (count - 1)]
        if not self._guards.equal(sum(sizes), total) or not all(self._guards.at_most(1, size) for size in sizes):
            return None
        return [x.narrowed(dim, sum(sizes[:place]), size) for place, size in enumerate(sizes)]

    def chunk(self, x: View, chunks: int, dim: int = 0) -> list[View] | None:
        return self.split(x, (x.shape[dim] + chunks - 1) // chunks, dim)

    def unbind(self, x: View, dim: int = 0) -> list[View]:
        return [x.narrowed(dim, place, 1).without(dim % x.rank) for place in range(self._guards.fixed(x.shape[dim]))]

    def clone(self, x: View, *args: Any, **kwargs: Any) -> View:
        """Nothing in a graph is changed in place, and where a tensor lies is the engine's affair.

        A cast that does change the type fails the check that follows every rule.
        """
        return x

    contiguous = detach = to = float = long = bool = type = type_as = cpu = clone

    def pad(self, x: View, pad: Sequence[Int], mode: Any = None, value: Any = None) -> View | None:
        return x if self._guards.match(pad, [0] * len(pad)) else None

    def dropout(self, x: View, p: Any = 0.5, training: Any = True, inplace: Any = False) -> View | None:
        return None if training and p else x

    dropout1d = dropout2d = dropout3d = alpha_dropout = dropout
