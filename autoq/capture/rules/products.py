"""Rules for products of tensors, where neither is a layer's weight."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch.nn import functional as F

from autoq.capture.rules.pointwise import computed
from autoq.capture.rules.reductions import reduced
from autoq.capture.rules.registry import Context, rule
from autoq.capture.rules.reshaping import reshaped
from autoq.engine.ir.dtypes import FLOAT32
from autoq.engine.ir.ops import Function, MatMul, Softmax
from autoq.engine.ir.sizes import hint, product
from autoq.engine.ir.views import Shape, View, broadcast_shape

_HEADS_SIDE_BY_SIDE = (0, 2, 1, 3)  # as the layer after attention takes them


@rule("matmul", "bmm", "mm", "mv", "dot")
def _matmul(context: Context, a: View, b: View) -> View:
    if b.rank == 1:
        y = _matmul(context, a, b.with_axis(1))
        return y.without(y.rank - 1)
    if a.rank == 1:
        y = _matmul(context, a.with_axis(0), b)
        return y.without(y.rank - 2)
    if not context.guards.match(a.shape[-1:], b.shape[-2:-1]) or not a.dtype == b.dtype == context.dtype:
        raise ValueError
    shape = (*broadcast_shape([a.shape[:-2], b.shape[:-2]], context.guards), a.shape[-2], b.shape[-1])
    attends = len(shape) == 4 and isinstance(context.graph.writer.get(a.buffer), Softmax)
    return context.graph.add(MatMul(a=a, b=b, out=View.new(a.dtype, shape, _HEADS_SIDE_BY_SIDE if attends else None)))


def _scaled(context: Context, x: View, factor: float) -> View:
    return x if factor == 1 else computed(context, Function.MULTIPLY, x, factor)


@rule("baddbmm", "addmm")
def _add_product(
    context: Context, input: View, batch1: View, batch2: View, *, beta: Any = 1, alpha: Any = 1
) -> View | None:
    """With a beta of 0 the input is not read, so a NaN in it does not spread."""
    if input.dtype != FLOAT32 or not all(isinstance(factor, int | float) for factor in (alpha, beta)) or alpha == 0:
        return None
    y = _scaled(context, _matmul(context, batch1, batch2), alpha)
    if beta == 0:
        return y
    return computed(context, Function.ADD, y, _scaled(context, input, beta))


@rule(F.linear)
def _linear(context: Context, input: View, weight: View, bias: View | None = None) -> View | None:
    if weight.rank != 2 or input.dtype != FLOAT32:
        return None
    y = _matmul(context, input, weight.permuted((1, 0)))
    return computed(context, Function.ADD, y, bias) if bias else y


@rule("outer")
def _outer(context: Context, a: View, b: View) -> View | None:
    return computed(context, Function.MULTIPLY, a.with_axis(1), b) if a.dtype == b.dtype == FLOAT32 else None


class _Term(NamedTuple):
    """An operand of einsum, with a label for each axis."""

    view: View
    labels: Sequence[str]

    def arranged(self, labels: Sequence[str]) -> View:
        """With an axis of size 1 for each label that it lacks."""
        view = self.view.permuted([self.labels.index(label) for label in labels if label in self.labels])
        for axis, label in enumerate(labels):
            if label not in self.labels:
                view = view.with_axis(axis)
        return view

    def shape(self, labels: Sequence[str]) -> Shape:
        return tuple(self.view.shape[self.labels.index(label)] for label in labels)


def _labels(text: str, unnamed: int) -> list[str]:
    """The axes of an ellipsis are numbered from the last, since they broadcast."""
    before, ellipsis, after = text.partition("...")
    return [*before, *(map(str, range(unnamed, 0, -1)) if ellipsis else ()), *after]


def _summed_to(context: Context, term: _Term, needed: Sequence[str]) -> _Term:
    axes = tuple(axis for axis, label in enumerate(term.labels) if label not in needed)
    if not axes:
        return term
    kept = [axis for axis in range(term.view.rank) if axis not in axes]
    return _Term(reduced(context, "sum", term.view, axes).permuted(kept), [term.labels[axis] for axis in kept])


def _without_broadcast(context: Context, term: _Term, other: _Term) -> _Term:
    """Without the axes of size 1 that are longer in the other term, which can then be summed by itself, as in torch."""
    longer = [label for label, size in zip(other.labels, other.view.shape, strict=True) if hint(size) > 1]
    kept = [
        axis
        for axis, (label, size) in enumerate(zip(term.labels, term.view.shape, strict=True))
        if not (label in longer and context.guards.match([size], [1]))
    ]
    return _Term(term.view.permuted(kept), [term.labels[axis] for axis in kept])


def _contracted(context: Context, a: _Term, b: _Term, needed: Sequence[str]) -> _Term:
    """Their product, summed over the labels that are not needed."""
    a, b = _without_broadcast(context, a, b), _without_broadcast(context, b, a)
    a, b = _summed_to(context, a, [*needed, *b.labels]), _summed_to(context, b, [*needed, *a.labels])
    batch = [label for label in needed if label in a.labels and label in b.labels]
    rows = [label for label in needed if label in a.labels and label not in b.labels]
    columns = [label for label in needed if label in b.labels and label not in a.labels]
    depth = [label for label in a.labels if label not in needed]
    if not (depth and (rows or columns) and context.guards.match(a.shape(depth), b.shape(depth))):
        labels = batch + rows + columns + depth
        products = computed(context, Function.MULTIPLY, a.arranged(labels), b.arranged(labels))
        return _summed_to(context, _Term(products, labels), needed)

    def matrices(term: _Term, down: list[str], across: list[str]) -> View:
        shape = (*term.shape(batch), product(term.shape(down)), product(term.shape(across)))
        return reshaped(context, term.arranged(batch + down + across), shape)

    y = _matmul(context, matrices(a, rows, depth), matrices(b, depth, columns))
    return _Term(reshaped(context, y, (*y.shape[:-2], *a.shape(rows), *b.shape(columns))), batch + rows + columns)


@rule(torch.einsum)
def _einsum(context: Context, equation: str, *operands: Any) -> View | None:
    """From left to right. Diagonals are left to torch, and so is a single operand, whose result may be a view."""
    views = operands[0] if isinstance(operands[0], tuple | list) else operands
    given, arrow, wanted = equation.replace(" ", "").partition("->")
    texts = given.split(",")
    counts = [view.rank - len(text.replace("...", "")) for view, text in zip(views, texts, strict=True)]
    terms = [_Term(view, _labels(text, count)) for view, text, count in zip(views, texts, counts, strict=True)]
    if len(terms) < 2 or any(len(set(labels)) < len(labels) or view.dtype != FLOAT32 for view, labels in terms):
        return None
    if not arrow:
        wanted = "..." + "".join(sorted(label for label in given if label.isalpha() and given.count(label) == 1))
    result = _labels(wanted, max(counts))
    y = terms[0]
    for place, term in enumerate(terms[1:], 2):
        later = [label for other in terms[place:] for label in other.labels]
        y = _contracted(context, y, term, list(dict.fromkeys(result + later)))
    return y.arranged(result)
