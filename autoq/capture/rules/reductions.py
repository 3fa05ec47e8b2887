"""Rules for sums, variances, extremes, norms and softmax, over any axes."""

import math
from functools import partial
from typing import Any, Literal

import torch
from torch import Tensor
from torch.nn import functional as F

from autoq.capture.rules.pointwise import computed, elementwise
from autoq.capture.rules.registry import Context, Predicted, rule
from autoq.capture.rules.reshaping import moved_last, reshaped
from autoq.engine.ir.dtypes import FLOAT32, INT64
from autoq.engine.ir.ops import Function, Reduce, Softmax
from autoq.engine.ir.sizes import product
from autoq.engine.ir.tensor_ops import Extreme, ExtremeKind, LogSoftmax
from autoq.engine.ir.views import Shape, View

Axes = tuple[int, ...]


def _axes(x: View, dim: Any) -> Axes:
    """None, or an empty list, stands for all of them."""
    dims = [] if dim is None else dim if isinstance(dim, tuple | list) else [dim]
    if x.rank == 0 or not all(type(axis) is int for axis in dims):
        raise TypeError
    return tuple(sorted(axis % x.rank for axis in dims or range(x.rank)))


def _reduced_shape(x: View, axes: Axes) -> Shape:
    return tuple(1 if axis in axes else size for axis, size in enumerate(x.shape))


def _finished(y: View, axes: Axes, keepdim: bool) -> View:
    return y.permuted([axis for axis in range(y.rank) if keepdim or axis not in axes])


def _predicted(x: View, axes: Axes, keepdim: bool) -> Predicted:
    y = _finished(View.new(x.dtype, _reduced_shape(x, axes), x.order), axes, keepdim)
    return Predicted(y.shape, y.order)


def reduced(context: Context, kind: Literal["sum", "mean", "variance"], x: View, axes: Axes) -> View:
    """It keeps the axes, with size 1."""
    return context.graph.add(Reduce(kind=kind, x=x, axes=axes, out=View.new(x.dtype, _reduced_shape(x, axes), x.order)))


def _total(
    kind: Literal["sum", "mean"], context: Context, x: View, dim: Any = None, keepdim: bool = False, dtype: Any = None
) -> View | Predicted:
    axes = _axes(x, dim)
    if x.dtype != context.dtype:
        return _predicted(x, axes, keepdim)
    return _finished(reduced(context, kind, x, axes), axes, keepdim)


mean = rule("mean")(partial(_total, "mean"))
rule("sum")(partial(_total, "sum"))


def _spread(
    takes_root: bool,
    context: Context,
    x: View,
    dim: Any = None,
    unbiased: bool = True,
    keepdim: bool = False,
    correction: Any = None,
) -> View | Predicted:
    axes = _axes(x, dim)
    correction = int(unbiased) if correction is None else correction
    if x.dtype != context.dtype or correction not in (0, 1) or (correction and x.dtype != FLOAT32):
        return _predicted(x, axes, keepdim)
    y = reduced(context, "variance", x, axes)
    if correction:
        count = product(x.shape[axis] for axis in axes)
        y = computed(context, Function.MULTIPLY, computed(context, Function.DIVIDE, y, count - 1), count)
    return _finished(computed(context, Function.SQRT, y) if takes_root else y, axes, keepdim)


rule("var")(partial(_spread, False))
rule("std")(partial(_spread, True))


def _extreme(context: Context, kind: ExtremeKind, x: View, axes: Axes) -> View:
    out = View.new(INT64 if kind.startswith("first") else x.dtype, _reduced_shape(x, axes), x.order)
    return context.graph.add(Extreme(kind=kind, x=x, axes=axes, out=out))


def _extreme_value(kind: ExtremeKind, context: Context, x: View, dim: Any = None, keepdim: bool = False) -> Any:
    axes = _axes(x, dim)
    if x.dtype != FLOAT32:
        return _predicted(x, axes, keepdim)
    return _finished(_extreme(context, kind, x, axes), axes, keepdim)


def _extreme_place(kind: ExtremeKind, context: Context, x: View, dim: Any = None, keepdim: bool = False) -> Any:
    if dim is None and not keepdim:
        x, dim = reshaped(context, x, (product(x.shape),)), 0
    return None if dim is None else _extreme_value(kind, context, x, dim, keepdim)


def _max_or_min(
    function: Function,
    value: ExtremeKind,
    place: ExtremeKind,
    context: Context,
    x: View,
    dim: Any = None,
    keepdim: bool = False,
) -> Any:
    """These take nothing, an axis or another tensor."""
    if isinstance(dim, View):
        return elementwise(function, 2, context, x, dim)
    if dim is None:
        return _extreme_value(value, context, x)
    return [_extreme_value(kind, context, x, dim, keepdim) for kind in (value, place)] if x.dtype == FLOAT32 else None


rule("amax")(partial(_extreme_value, "highest"))
rule("amin")(partial(_extreme_value, "lowest"))
rule("argmax")(partial(_extreme_place, "first_highest"))
rule("argmin")(partial(_extreme_place, "first_lowest"))
rule("max")(partial(_max_or_min, Function.MAXIMUM, "highest", "first_highest"))
rule("min")(partial(_max_or_min, Function.MINIMUM, "lowest", "first_lowest"))


def _length(context: Context, x: View, order: Any, axes: Axes) -> View:
    """The p-norm. It keeps the axes."""
    if x.dtype != FLOAT32 or context.dtype != FLOAT32 or not isinstance(order, int | float) or order < 1:
        raise TypeError
    sizes = [x.shape[axis] for axis in axes]
    has_several = any(isinstance(size, int) and size != 1 for size in sizes)  # which takes no guard to know
    if not has_several and context.guards.equal(product(sizes), 1):  # torch takes no power then, which could overflow
        return computed(context, Function.ABS, x)
    if order == 2:
        squares = computed(context, Function.POWER, x, 2)
        return computed(context, Function.SQRT, reduced(context, "sum", squares, axes))
    magnitudes = computed(context, Function.ABS, x)
    if order == math.inf:
        return _extreme(context, "highest", magnitudes, axes)
    if order == 1:
        return reduced(context, "sum", magnitudes, axes)
    total = reduced(context, "sum", computed(context, Function.POWER, magnitudes, order), axes)
    return computed(context, Function.POWER, total, 1 / order)


@rule(torch.linalg.vector_norm)
def _vector_norm(context: Context, x: View, ord: Any = 2, dim: Any = None, keepdim: bool = False) -> View:
    axes = _axes(x, dim)
    return _finished(_length(context, x, ord, axes), axes, keepdim)


@rule(torch.linalg.norm)
def _linalg_norm(context: Context, x: View, ord: Any = None, dim: Any = None, keepdim: bool = False) -> View | None:
    """With an order and two axes, it is a norm of matrices."""
    if ord is not None and len(_axes(x, dim)) > 1:
        return None
    return _vector_norm(context, x, 2 if ord is None else ord, dim, keepdim)


@rule(torch.norm, Tensor.norm)
def _norm(
    context: Context,
    x: View,
    p: Any = "fro",
    dim: Any = None,
    keepdim: bool = False,
    out: Any = None,
    dtype: Any = None,
) -> View | None:
    return None if out else _vector_norm(context, x, 2 if p in ("fro", None) else p, dim, keepdim)


@rule(F.normalize)
def _normalize(context: Context, x: View, p: Any = 2, dim: Any = 1, eps: Any = 1e-12, out: Any = None) -> View | None:
    if out or not isinstance(eps, int | float):
        return None
    length = computed(context, Function.CLAMP, _length(context, x, p, _axes(x, dim)), float(eps), math.inf)
    return computed(context, Function.DIVIDE, x, length)


def _softmax(
    kind: type[Softmax | LogSoftmax],
    context: Context,
    x: View,
    dim: Any = None,
    _stacklevel: Any = None,
    dtype: Any = None,
) -> View | Predicted:
    if type(dim) is not int or x.rank == 0:
        return Predicted(x.shape)
    x, back = moved_last(context.graph.cast(x, context.dtype), dim)
    return context.graph.add(kind(x=x, out=View.new(x.dtype, x.shape))).permuted(back)


rule("softmax", torch.special.softmax)(partial(_softmax, Softmax))
rule("log_softmax", torch.special.log_softmax)(partial(_softmax, LogSoftmax))
