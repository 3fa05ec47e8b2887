"""What each of the IR's operations is in torch. That defines its meaning, and runs it where no pass has lowered it."""

import operator
from collections.abc import Callable, Mapping
from functools import singledispatch
from types import MappingProxyType
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from autoq.capture.dtypes import torch_dtype
from autoq.capture.values import Externals
from autoq.engine.ir import ops, tensor_ops
from autoq.engine.ir.ops import Function


class TorchCall(NamedTuple):
    function: Callable[..., Any]
    args: tuple[Any, ...]
    kwargs: Mapping[str, Any] = MappingProxyType({})


_FUNCTIONS: Mapping[Function, Callable[..., Any]] = {
    Function.ADD: operator.add,
    Function.SUBTRACT: operator.sub,
    Function.MULTIPLY: operator.mul,
    Function.DIVIDE: operator.truediv,
    Function.POWER: operator.pow,
    Function.NEGATE: torch.neg,
    Function.ABS: torch.abs,
    Function.SQRT: torch.sqrt,
    Function.RSQRT: torch.rsqrt,
    Function.RECIPROCAL: torch.reciprocal,
    Function.EXP: torch.exp,
    Function.ERF: torch.erf,
    Function.SIN: torch.sin,
    Function.COS: torch.cos,
    Function.LOG: torch.log,
    Function.LOG1P: torch.log1p,
    Function.FLOOR: torch.floor,
    Function.CEIL: torch.ceil,
    Function.ROUND: torch.round,
    Function.TRUNC: torch.trunc,
    Function.SIGN: torch.sign,
    Function.MINIMUM: torch.minimum,
    Function.MAXIMUM: torch.maximum,
    Function.FLOOR_DIVIDE: operator.floordiv,
    Function.REMAINDER: operator.mod,
    Function.CLAMP: torch.clamp,
    Function.AND: operator.and_,
    Function.OR: operator.or_,
    Function.XOR: operator.xor,
    Function.NOT: operator.invert,
    Function.EQUAL: operator.eq,
    Function.NOT_EQUAL: operator.ne,
    Function.LESS: operator.lt,
    Function.LESS_EQUAL: operator.le,
    Function.GREATER: operator.gt,
    Function.GREATER_EQUAL: operator.ge,
}


@singledispatch
def torch_call(op: ops.Op, externals: Externals) -> TorchCall:
    raise TypeError(f"no torch call is registered for {type(op).__name__}")


@torch_call.register
def _opaque(op: ops.Opaque, externals: Externals) -> TorchCall:
    function = externals.foreign[op.function] if op.function else externals.layers[op.layers[0]].forward
    if not op.in_place:
        return TorchCall(function, op.args, op.kwargs)

    def on_a_copy(first: Tensor, /, *args: Any, **kwargs: Any) -> Tensor:
        copy = first.clone()
        function(copy, *args, **kwargs)
        return copy

    return TorchCall(on_a_copy, op.args, op.kwargs)


@torch_call.register
def _apply_layer(op: ops.ApplyLayer, externals: Externals) -> TorchCall:
    return TorchCall(externals.layers[op.layers[0]].forward, (op.x,))


@torch_call.register
def _copy(op: ops.Copy, externals: Externals) -> TorchCall:
    layout = torch.contiguous_format if op.out.is_contiguous() else torch.preserve_format
    return TorchCall(Tensor.clone, (op.x,), {"memory_format": layout})


@torch_call.register
def _cast(op: ops.Cast, externals: Externals) -> TorchCall:
    return TorchCall(Tensor.to, (op.x, torch_dtype(op.out.dtype)))


@torch_call.register
def _elementwise(op: ops.Elementwise, externals: Externals) -> TorchCall:
    return TorchCall(_FUNCTIONS[op.function], op.operands)


@torch_call.register
def _where(op: ops.Where, externals: Externals) -> TorchCall:
    return TorchCall(torch.where, (op.mask, op.if_true, op.if_false))


@torch_call.register
def _arange(op: ops.Arange, externals: Externals) -> TorchCall:
    stop = op.start + op.out.shape[0] * op.step
    return TorchCall(torch.arange, (op.start, stop, op.step), {"device": torch.device("cpu")})


@torch_call.register
def _gather(op: ops.Gather, externals: Externals) -> TorchCall:
    if op.wraps:
        return TorchCall(operator.getitem, (op.x, op.indices))
    return TorchCall(torch.index_select, (op.x, 0, *op.indices))


@torch_call.register
def _gather_along(op: tensor_ops.GatherAlong, externals: Externals) -> TorchCall:
    return TorchCall(torch.gather, (op.x, -1, op.indices))


@torch_call.register
def _flip(op: tensor_ops.Flip, externals: Externals) -> TorchCall:
    return TorchCall(torch.flip, (op.x, op.axes))


@torch_call.register
def _roll(op: tensor_ops.Roll, externals: Externals) -> TorchCall:
    return TorchCall(torch.roll, (op.x, op.shifts, tuple(range(op.x.rank))))


@torch_call.register
def _extreme(op: tensor_ops.Extreme, externals: Externals) -> TorchCall:
    if op.kind in ("highest", "lowest"):
        return TorchCall(torch.amax if op.kind == "highest" else torch.amin, (op.x, op.axes, True))
    return TorchCall(torch.argmax if op.kind == "first_highest" else torch.argmin, (op.x, *op.axes, True))


@torch_call.register
def _log_softmax(op: tensor_ops.LogSoftmax, externals: Externals) -> TorchCall:
    return TorchCall(torch.log_softmax, (op.x, -1))


def _rotated(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    first, second = x.chunk(2, -1)
    return x * cos + torch.cat([-second, first], -1) * sin


@torch_call.register
def _rotate(op: ops.Rotate, externals: Externals) -> TorchCall:
    return TorchCall(_rotated, (op.x, op.cos, op.sin))


@torch_call.register
def _softmax(op: ops.Softmax, externals: Externals) -> TorchCall:
    return TorchCall(torch.softmax, (op.x, -1))


@torch_call.register
def _matmul(op: ops.MatMul, externals: Externals) -> TorchCall:
    return TorchCall(torch.matmul, (op.a, op.b))


@torch_call.register
def _attention(op: ops.DotProductAttention, externals: Externals) -> TorchCall:
    options = {"is_causal": op.causal, "scale": op.scale, "enable_gqa": op.grouped}
    return TorchCall(F.scaled_dot_product_attention, (op.q, op.k, op.v, op.mask), options)


@torch_call.register
def _concat(op: ops.Concat, externals: Externals) -> TorchCall:
    return TorchCall(torch.cat, (op.parts, op.axis))


@torch_call.register
def _pad(op: ops.Pad, externals: Externals) -> TorchCall:
    last_axis_first = zip(op.before[::-1], op.after[::-1], strict=True)
    widths = [width for pair in last_axis_first for width in pair]
    if op.mode in ("zeros", "constant"):
        return TorchCall(F.pad, (op.x, widths, "constant", op.value))
    return TorchCall(F.pad, (op.x, widths, op.mode))


@torch_call.register
def _reduce(op: ops.Reduce, externals: Externals) -> TorchCall:
    if op.kind == "variance":
        return TorchCall(torch.var, (op.x, op.axes), {"keepdim": True, "correction": 0})
    return TorchCall(torch.mean if op.kind == "mean" else torch.sum, (op.x, op.axes, True))
