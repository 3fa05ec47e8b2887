"""Rules for what masks and positions are made of: filled tensors, ranges, and functions of integers and booleans."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from autoq.capture.rules.pointwise import elementwise_result
from autoq.capture.rules.registry import Context, rule
from autoq.capture.rules.reshaping import are_sizes, reshaped
from autoq.capture.simplify import constant_of, full, span_of
from autoq.engine.ir.dtypes import BOOL, FLOAT32, INT32, INT64, DType
from autoq.engine.ir.index_ops import INTEGERS, Expect, Tally, TallyKind
from autoq.engine.ir.ops import COMPARISONS, Arange, Concat, Elementwise, Function, Operand, Where
from autoq.engine.ir.sizes import Int, Size, hint, product
from autoq.engine.ir.views import View, broadcast_shape, views_in

_BY_WIDTH = (BOOL, INT32, INT64, FLOAT32)  # of two of these, torch computes in the later
_MOST_LISTED = 8  # places in a list that indexes a tensor, each of which takes a job


def _apply(context: Context, function: Function, *operands: Operand) -> View:
    """The views among the operands have one type."""
    views = views_in(operands)
    shape = broadcast_shape([view.shape for view in views], context.guards)
    dtype = BOOL if function in COMPARISONS else views[0].dtype
    return context.graph.add(Elementwise(function=function, operands=operands, out=View.new(dtype, shape)))


# Filled tensors and ranges.


def _filled(context: Context, value: Any, shape: Sequence[Int]) -> View | None:
    is_number = isinstance(value, bool | int | float) or (isinstance(value, Size) and context.dtype != BOOL)
    if not (is_number and are_sizes(shape) and context.dtype in (*INTEGERS, FLOAT32)):
        return None
    return full(context.graph, value, context.dtype, tuple(shape))


def _of_size(
    value: int, context: Context, /, *sizes: Any, size: Any = None, dtype: Any = None, device: Any = None
) -> View | None:
    """torch takes sizes one by one, or in one sequence."""
    if size is None:
        size = sizes[0] if isinstance(sizes[0], tuple | list) else sizes
    return _filled(context, value, size)


def _new_of_size(value: int, context: Context, x: View, /, *sizes: Any, **options: Any) -> View | None:
    return _of_size(value, context, *sizes, **options)


def _like(value: int, context: Context, /, input: View, dtype: Any = None, device: Any = None) -> View | None:
    return _filled(context, value, input.shape)


for _value, _name in enumerate(("zeros", "ones")):
    rule(_name)(partial(_of_size, _value))
    rule(f"new_{_name}")(partial(_new_of_size, _value))
    rule(f"{_name}_like")(partial(_like, _value))
rule(Tensor.zero_)(partial(_like, 0))


@rule(torch.full)
def _full(context: Context, size: Sequence[Int], fill_value: Any, dtype: Any = None, device: Any = None) -> View | None:
    return _filled(context, fill_value, size)


@rule(Tensor.new_full)
def _new_full(context: Context, x: View, *args: Any, **kwargs: Any) -> View | None:
    return _full(context, *args, **kwargs)


@rule(torch.full_like, Tensor.fill_)
def _full_like(context: Context, input: View, fill_value: Any, dtype: Any = None, device: Any = None) -> View | None:
    return _filled(context, fill_value, input.shape)


@rule(torch.tensor, torch.scalar_tensor)
def _tensor(context: Context, data: Any, dtype: Any = None, device: Any = None) -> View | None:
    return _filled(context, data, ())


def _range(context: Context, count: Int, start: Int = 0, step: int = 1) -> View:
    return context.graph.add(Arange(start=start, step=step, out=View.new(INT64, (count,))))


@rule(torch.arange)
def _arange(context: Context, *bounds: Int, dtype: Any = None, device: Any = None) -> View | None:
    if not are_sizes(bounds) or context.dtype not in (INT32, INT64, FLOAT32):
        return None
    start, stop = bounds[:2] if len(bounds) > 1 else (0, bounds[0])
    step = context.guards.fixed(bounds[2]) if len(bounds) == 3 else 1
    if step > 0:
        values = _range(context, (stop - start + step - 1) // step, start, step)
    else:
        values = _apply(context, Function.NEGATE, _range(context, (start - stop - step - 1) // -step, -start, -step))
    return context.graph.cast(values, context.dtype)


# Elementwise functions.

rule("floor_divide", "remainder")(elementwise_result)


def _of_integers(function: Function, context: Context, /, *operands: Any) -> View | None:
    dtype = context.dtype
    if dtype not in (INT32, INT64) and (dtype, function) != (BOOL, Function.XOR):
        return None
    if len(operands) != (1 if function is Function.SIGN else 2):
        return None
    if not all(isinstance(x, int | Size) or (isinstance(x, View) and x.dtype in INTEGERS) for x in operands):
        return None
    views = [x if isinstance(x, View) else full(context.graph, x, dtype) for x in operands]
    views = [context.graph.cast(view, dtype) for view in views]
    if function is Function.SIGN:
        return _clamp(context, views[0], -1, 1)
    return _apply(context, function, *views)


for _function, _names in {
    Function.SIGN: ("sign",),
    Function.XOR: ("bitwise_xor", "__xor__", "__ixor__"),
    Function.FLOOR_DIVIDE: ("floor_divide", "__floordiv__", "__ifloordiv__"),
    Function.REMAINDER: ("remainder", "__mod__", "__imod__"),
}.items():
    rule(*_names, first=True)(partial(_of_integers, _function))


@rule("div", first=True)
def _divide(context: Context, x: View, other: Any, rounding_mode: Any = None) -> View | None:
    return _of_integers(Function.FLOOR_DIVIDE, context, x, other) if rounding_mode == "floor" else None


@rule("clamp", "clip", first=True)
def _clamp(context: Context, x: View, min: Any = None, max: Any = None) -> View | None:
    clamped: View | None = x
    for function, bound in (Function.MAXIMUM, min), (Function.MINIMUM, max):
        if clamped and bound is not None:
            clamped = _of_integers(function, context, clamped, bound)
    return clamped


@rule("clamp_min", first=True)
def _clamp_min(context: Context, x: View, min: Any) -> View | None:
    return _clamp(context, x, min=min)


@rule("clamp_max", first=True)
def _clamp_max(context: Context, x: View, max: Any) -> View | None:
    return _clamp(context, x, max=max)


def _logical(function: Function, context: Context, /, *operands: View) -> View | None:
    if context.dtype != BOOL:
        return None
    return _apply(context, function, *(context.graph.cast(x, BOOL) for x in operands))


for _function in Function.AND, Function.OR, Function.XOR, Function.NOT:
    rule(f"logical_{_function}", first=True)(partial(_logical, _function))


def _compared(function: Function, context: Context, /, a: View, b: Any) -> View | None:
    """As in `mask > 0.5`, both are first converted to the wider type."""
    kinds = {bool: BOOL, int: INT64, Size: INT64, float: FLOAT32}
    b_dtype = b.dtype if isinstance(b, View) else kinds.get(type(b))
    if context.dtype != BOOL or a.dtype not in _BY_WIDTH or b_dtype not in _BY_WIDTH:
        return None
    dtype = max(a.dtype, b_dtype, key=_BY_WIDTH.index)
    if {a.dtype, b_dtype} == {INT32, INT64} and (not isinstance(b, View) or 0 in (a.rank, b.rank)):
        return None  # a single number does not widen a tensor of its own kind
    operands = [context.graph.cast(x, dtype) if isinstance(x, View) else x for x in (a, b)]
    return None if operands == [a, b] else _apply(context, function, *operands)


for _function, _name in {
    Function.EQUAL: "eq",
    Function.NOT_EQUAL: "ne",
    Function.LESS: "lt",
    Function.LESS_EQUAL: "le",
    Function.GREATER: "gt",
    Function.GREATER_EQUAL: "ge",
}.items():
    rule(_name, f"__{_name}__", first=True)(partial(_compared, _function))


def _triangle(keeps: Function, context: Context, x: View, /, diagonal: Int = 0) -> View | None:
    if x.dtype not in _BY_WIDTH or not are_sizes([diagonal]):
        return None
    rows, columns = x.shape[-2:]
    mask = _apply(context, keeps, _range(context, columns), _range(context, rows, diagonal).with_axis(1))
    if x.dtype == BOOL:
        return _apply(context, Function.AND, x, mask)
    zero = full(context.graph, 0, x.dtype)
    return context.graph.add(Where(mask=mask, if_true=x, if_false=zero, out=View.new(x.dtype, x.shape)))


rule("tril", first=True)(partial(_triangle, Function.LESS_EQUAL))
rule("triu", first=True)(partial(_triangle, Function.GREATER_EQUAL))


# Reductions.


def _tallied(context: Context, kind: TallyKind, x: View, axes: Sequence[int], dtype: DType) -> View:
    """Without the axes."""
    kept = [axis for axis in range(x.rank) if axis not in axes]
    shape = (*(x.shape[axis] for axis in kept), product(x.shape[axis] for axis in axes))
    rows = reshaped(context, x.permuted([*kept, *axes]), shape)
    return context.graph.add(Tally(kind=kind, x=rows, out=View.new(dtype, shape[:-1])))


def _reduce(
    kind: TallyKind, context: Context, x: View, /, dim: Any = None, keepdim: bool = False, dtype: Any = None
) -> View | None:
    dims = range(x.rank) if dim is None else dim if isinstance(dim, tuple | list) else [dim]
    if x.dtype not in INTEGERS or context.dtype not in INTEGERS or not all(type(axis) is int for axis in dims):
        return None
    if (dim is not None and not dims) or (dtype is not None and context.dtype == BOOL):
        return None
    axes = sorted(axis % x.rank for axis in dims)
    result = _tallied(context, kind, x, axes, context.dtype)
    for axis in axes if keepdim else ():
        result = result.with_axis(axis)
    return result


rule("sum", first=True)(partial(_reduce, "sum"))
rule("amin", first=True)(partial(_reduce, "minimum"))
rule("amax", first=True)(partial(_reduce, "maximum"))
rule("argmax", first=True)(partial(_reduce, "argmax"))


def _all_or_any(kind: TallyKind, context: Context, x: View, /, *args: Any, **kwargs: Any) -> View | None:
    return _reduce(kind, context, context.graph.cast(x, BOOL), *args, **kwargs)


rule("all")(partial(_all_or_any, "minimum"))
rule("any")(partial(_all_or_any, "maximum"))


def _extreme(function: Function, context: Context, x: View, /, dim: Any = None, keepdim: bool = False) -> Any:
    """Of all values, of each pair with another tensor's, or along an axis and then with the places too."""
    if isinstance(dim, View):
        return _of_integers(function, context, x, dim)
    if dim is None:
        return _reduce("minimum" if function is Function.MINIMUM else "maximum", context, x)
    if function is Function.MINIMUM or x.dtype not in INTEGERS:
        return None
    places = _reduce("argmax", context._replace(dtype=INT64), x, dim, keepdim)
    return [_reduce("maximum", context, x, dim, keepdim), places]


rule("min", first=True)(partial(_extreme, Function.MINIMUM))
rule("max", first=True)(partial(_extreme, Function.MAXIMUM))


@rule("cumsum", first=True)
def _cumulative_sum(context: Context, x: View, dim: int, dtype: Any = None) -> View | None:
    # torch converts each value first. A boolean is exact as a float, and torch adds floats in double precision.
    if x.dtype not in INTEGERS or not (context.dtype in (INT32, INT64) or (x.dtype, context.dtype) == (BOOL, FLOAT32)):
        return None
    axes = [*(axis for axis in range(x.rank) if axis != dim % x.rank), dim % x.rank]
    out = View.new(context.dtype, x.shape, axes)
    context.graph.add(Tally(kind="cumulative_sum", x=x.permuted(axes), out=out.permuted(axes)))
    return out


# Indexing and padding.


def _by_ranges(context: Context, x: View, indices: Sequence[Any]) -> View | None:
    """Indices that are evenly spaced only look at a tensor in another way."""
    graph, guards = context.graph, context.guards
    ranges = [graph.writer.get(index.buffer) if isinstance(index, View) else None for index in indices]
    if not all(isinstance(source, Arange) for source in ranges):
        return None
    shape = broadcast_shape([index.shape for index in indices], guards)
    strides: list[Int] = [0] * len(shape)
    offset = x.offset
    for axis, (index, source) in enumerate(zip(indices, ranges, strict=True)):
        span = span_of(graph, index)
        assert span and isinstance(source, Arange)
        if not (guards.at_most(0, span.least) and guards.at_most(span.greatest + 1, x.shape[axis])):
            return None
        offset += span.least * x.strides[axis]
        for place, stride in enumerate(index.broadcast(shape, guards).strides):
            strides[place] += stride * source.step * x.strides[axis]
    return View(x.buffer, (*shape, *x.shape[len(indices) :]), (*strides, *x.strides[len(indices) :]), offset)


def _joined(context: Context, parts: Sequence[View], axis: int) -> View:
    shape = list(parts[0].shape)
    shape[axis] = sum(part.shape[axis] for part in parts)
    return context.graph.add(Concat(parts=tuple(parts), axis=axis, out=View.new(parts[0].dtype, shape)))


def _by_list(context: Context, x: View, indices: Sequence[Any]) -> View | None:
    """As in `ids[:, [-1, 0]]`."""
    *before, places = indices
    if not (isinstance(places, list) and 0 < len(places) <= _MOST_LISTED and are_sizes(places)):
        return None
    if x.dtype not in INTEGERS or before != [slice(None)] * len(before):
        return None
    axis, guards = len(before), context.guards
    starts = [place if guards.at_most(0, place) else x.shape[axis] + place for place in places]
    if not all(guards.at_most(0, start) and guards.at_most(start + 1, x.shape[axis]) for start in starts):
        return None
    return _joined(context, [x.narrowed(axis, start, 1) for start in starts], axis)


@rule(Tensor.__getitem__, first=True)
def _getitem(context: Context, x: View, index: Any) -> View | None:
    indices = index if isinstance(index, tuple) else (index,)
    return (_by_ranges(context, x, indices) or _by_list(context, x, indices)) if indices else None


@rule(F.pad, first=True)
def _pad(context: Context, x: View, pad: Sequence[Int], mode: str = "constant", value: Any = None) -> View | None:
    if x.dtype not in INTEGERS or mode != "constant" or not are_sizes(pad) or min(map(hint, pad)) < 0:
        return None
    for axis, widths in zip(reversed(range(x.rank)), zip(pad[0::2], pad[1::2], strict=True), strict=False):
        before: list[View] = []
        after: list[View] = []
        for side, width in zip((before, after), widths, strict=True):
            if context.guards.at_most(1, width):
                shape = (*x.shape[:axis], width, *x.shape[axis + 1 :])
                side.append(full(context.graph, value or 0, x.dtype, shape))
            else:
                context.guards.fixed(width)
        x = _joined(context, [*before, x, *after], axis) if before or after else x
    return x


# Branches on values.


def _single(context: Context, x: View) -> View:
    for size in x.shape:
        context.guards.fixed(size)
    return x.permuted([])


def _truth(context: Context, x: View) -> View:
    return context.graph.cast(_single(context, x), BOOL)


def _any(context: Context, x: View) -> View:
    return _tallied(context, "maximum", x, range(x.rank), BOOL)


def _contains(context: Context, x: View, element: Any) -> View | None:
    if x.dtype not in (INT32, INT64) or not are_sizes([element]):
        return None
    return _any(context, _apply(context, Function.EQUAL, x, element))


def _equal(context: Context, a: View, b: View) -> View | None:
    if a.dtype != b.dtype or not context.guards.match(a.shape, b.shape):
        return None
    return _apply(context, Function.NOT, _any(context, _apply(context, Function.NOT_EQUAL, a, b)))


# For each function that gives Python a value, the operations that find the same one.
_DECISIONS: dict[Any, Any] = {
    **dict.fromkeys([Tensor.__bool__, Tensor.is_nonzero, torch.is_nonzero], _truth),
    **dict.fromkeys([Tensor.item, Tensor.__int__, Tensor.__index__], _single),
    **dict.fromkeys([Tensor.equal, torch.equal], _equal),
    Tensor.__contains__: _contains,
}


def guard_by_rule(context: Context, function: Any, args: Sequence[Any], kwargs: Any, result: Any) -> bool:
    """Records that this call must give the same result again. False if it has no rule."""
    views = views_in(args)
    if function not in _DECISIONS or kwargs or any(view.is_empty() or view.dtype not in _BY_WIDTH for view in views):
        return False
    decision = _DECISIONS[function](context, *args)
    if decision is None or decision.dtype not in INTEGERS:
        return False
    if not isinstance(constant_of(context.graph, decision), int):
        context.graph.add(Expect(args=(decision,), expected=result))
    return True
