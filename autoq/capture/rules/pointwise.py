"""Rules for the functions that treat each value by itself."""

import math
from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from autoq.capture.rules.registry import Context, Predicted, rule
from autoq.engine.ir.dtypes import BOOL, FLOAT32, INT32, INT64, DType
from autoq.engine.ir.ops import COMPARISONS, Elementwise, Function, Operand, Where
from autoq.engine.ir.sizes import Size
from autoq.engine.ir.views import View, broadcast_shape, views_in

_WIDER = {BOOL: (INT32, INT64, FLOAT32), INT32: (INT64, FLOAT32), INT64: (FLOAT32,), FLOAT32: ()}


def elementwise_result(context: Context, *args: Any, **kwargs: Any) -> Predicted:
    """The result is laid out as the first operand that has its whole shape."""
    views = views_in((args, kwargs))
    shape = broadcast_shape([view.shape for view in views], context.guards)
    order = next((view.order for view in views if view.shape == shape and not view.is_broadcast()), None)
    return Predicted(shape, order)


def _converts(operand: Any, dtype: DType) -> bool:
    """Whether torch, too, converts the operand to this type before it computes."""
    if isinstance(operand, View):
        is_double_scalar = operand.rank == 0 and operand.dtype.name == "float64" and dtype == FLOAT32
        return operand.dtype == dtype or dtype in _WIDER.get(operand.dtype, ()) or is_double_scalar
    if isinstance(operand, bool):
        return True
    if isinstance(operand, int | Size):
        return dtype != BOOL
    return isinstance(operand, float) and dtype == FLOAT32


def _in_one_type(context: Context, operands: Sequence[Any], dtype: DType) -> tuple[Operand, ...] | None:
    if dtype not in _WIDER or not all(_converts(operand, dtype) for operand in operands):
        return None
    return tuple(context.graph.cast(x, dtype) if isinstance(x, View) else x for x in operands)


def elementwise(function: Function, arity: int, context: Context, /, *args: Any, **kwargs: Any) -> View | Predicted:
    predicted = elementwise_result(context, *args, **kwargs)
    if kwargs or len(args) != arity:
        return predicted
    dtype = context.dtype
    if function in COMPARISONS:
        dtypes = {view.dtype for view in views_in(args)}
        if len(dtypes) != 1 or dtype != BOOL:
            return predicted
        (dtype,) = dtypes
    if (operands := _in_one_type(context, args, dtype)) is None:
        return predicted
    return context.graph.add(Elementwise(function=function, operands=operands, out=View.new(context.dtype, *predicted)))


def computed(context: Context, function: Function, *operands: Operand) -> View:
    """For a rule that is made of several operations. The views have one type, which is also the result's."""
    out = View.new(views_in(operands)[0].dtype, *elementwise_result(context, *operands))
    return context.graph.add(Elementwise(function=function, operands=operands, out=out))


_UNARY = {
    Function.NEGATE: ("neg", "negative"),
    Function.ABS: ("abs",),
    Function.SQRT: ("sqrt",),
    Function.RSQRT: ("rsqrt",),
    Function.RECIPROCAL: ("reciprocal",),
    Function.EXP: ("exp",),
    Function.ERF: ("erf", torch.special.erf),
    Function.SIN: ("sin",),
    Function.COS: ("cos",),
    Function.LOG: ("log",),
    Function.LOG1P: ("log1p",),
    Function.FLOOR: ("floor",),
    Function.CEIL: ("ceil",),
    Function.ROUND: ("round",),
    Function.TRUNC: ("trunc",),
    Function.SIGN: ("sign",),
    Function.NOT: ("bitwise_not", "__invert__"),
}
_BINARY = {
    Function.ADD: ("add",),
    Function.SUBTRACT: ("sub", "subtract"),
    Function.MULTIPLY: ("mul", "multiply"),
    Function.DIVIDE: ("div", "divide", "true_divide"),
    Function.POWER: ("pow", "__pow__", "__ipow__"),
    Function.MINIMUM: ("minimum",),
    Function.MAXIMUM: ("maximum",),
    Function.AND: ("bitwise_and", "__and__", "__iand__"),
    Function.OR: ("bitwise_or", "__or__", "__ior__"),
    Function.EQUAL: ("eq", "__eq__"),
    Function.NOT_EQUAL: ("ne", "__ne__"),
    Function.LESS: ("lt", "__lt__"),
    Function.LESS_EQUAL: ("le", "__le__"),
    Function.GREATER: ("gt", "__gt__"),
    Function.GREATER_EQUAL: ("ge", "__ge__"),
}
for _arity, _table in (1, _UNARY), (2, _BINARY):
    for _function, _names in _table.items():
        rule(*_names)(partial(elementwise, _function, _arity))


@rule("rsub", "__rsub__")
def _subtract_from(context: Context, x: View, other: Operand) -> View | Predicted:
    return elementwise(Function.SUBTRACT, 2, context, other, x)


@rule("__rdiv__")
def _divide_into(context: Context, x: View, other: Operand) -> View | Predicted:
    return elementwise(Function.DIVIDE, 2, context, other, x)


@rule("__rpow__")
def _raise_to(context: Context, x: View, base: Operand) -> View | Predicted:
    return elementwise(Function.POWER, 2, context, base, x)


@rule("square")
def _square(context: Context, x: View) -> View | Predicted:
    return elementwise(Function.POWER, 2, context, x, 2)


@rule("clamp", "clip")
def _clamp(context: Context, x: View, min: Any = None, max: Any = None) -> View | Predicted:
    bounds = -math.inf if min is None else min, math.inf if max is None else max
    if any(isinstance(bound, View) for bound in bounds) and all(
        view.dtype == FLOAT32 for view in views_in([x, bounds])
    ):
        for function, bound in (Function.MAXIMUM, min), (Function.MINIMUM, max):
            x = x if bound is None else computed(context, function, x, bound)
        return x
    if x.dtype != FLOAT32 or not all(isinstance(bound, int | float) for bound in bounds):
        return elementwise_result(context, x, min, max)
    return elementwise(Function.CLAMP, 3, context, x, *map(float, bounds))


@rule("clamp_min")
def _clamp_min(context: Context, x: View, min: Any) -> View | Predicted:
    return _clamp(context, x, min)


@rule("clamp_max")
def _clamp_max(context: Context, x: View, max: Any) -> View | Predicted:
    return _clamp(context, x, None, max)


@rule("hardtanh")
def _hardtanh(context: Context, x: View, min_val: float = -1.0, max_val: float = 1.0, inplace: bool = False) -> Any:
    return _clamp(context, x, min_val, max_val)


def _choose(context: Context, mask: View, if_true: Any, if_false: Any, predicted: Predicted) -> View | Predicted:
    operands = _in_one_type(context, (if_true, if_false), context.dtype)
    if operands is None or mask.dtype != BOOL:
        return predicted
    out = View.new(context.dtype, *predicted)
    return context.graph.add(Where(mask=mask, if_true=operands[0], if_false=operands[1], out=out))


@rule(torch.where)
def _where(context: Context, condition: View, input: Any, other: Any) -> View | Predicted:
    return _choose(context, condition, input, other, elementwise_result(context, input, other, condition))


@rule(Tensor.where)
def _where_method(context: Context, x: View, condition: View, other: Any) -> View | Predicted:
    return _where(context, condition, x, other)


@rule("masked_fill")
def _masked_fill(context: Context, x: View, mask: View, value: Any) -> View | Predicted:
    return _choose(context, mask, value, x, elementwise_result(context, x, mask))
