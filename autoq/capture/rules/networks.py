"""Rules for norms, attention and pools."""

from collections.abc import Sequence
from typing import Any, Literal

import torch
from torch.nn import functional as F

from autoq.capture.rules import copies, products  # noqa: F401
from autoq.capture.rules.reductions import mean
from autoq.capture.rules.registry import Context, Predicted, rule
from autoq.engine.ir.dtypes import FLOAT32
from autoq.engine.ir.image_ops import BatchNorm, Norm, NormKind, NormParameters, Pooling, Window
from autoq.engine.ir.ops import DotProductAttention
from autoq.engine.ir.sizes import Int, hint
from autoq.engine.ir.views import View, channels_last, views_in

_HEADS_SIDE_BY_SIDE = (0, 2, 1, 3)  # as the layer after attention takes them


def _fit(context: Context, parameters: NormParameters, width: Int) -> bool:
    vectors = all(context.guards.match(view.shape, [width]) for view in views_in(parameters))
    return vectors and isinstance(parameters.eps, int | float) and context.dtype == FLOAT32


def _norm(context: Context, kind: NormKind, x: View, shape: Sequence[Int], parameters: NormParameters) -> Any:
    if not (context.guards.match(shape, x.shape[-1:]) and _fit(context, parameters, x.shape[-1])):
        return Predicted(x.shape)
    return context.graph.add(Norm(kind=kind, x=x, parameters=parameters, out=View.new(x.dtype, x.shape)))


@rule("layer_norm")
def _layer_norm(
    context: Context,
    x: View,
    normalized_shape: Sequence[Int],
    weight: Any = None,
    bias: Any = None,
    eps: float = 1e-5,
    cudnn_enable: bool = True,
) -> Any:
    return _norm(context, "layer_norm", x, normalized_shape, NormParameters(eps, weight, bias))


@rule("rms_norm")
def _rms_norm(context: Context, x: View, normalized_shape: Sequence[Int], weight: Any = None, eps: Any = None) -> Any:
    eps = torch.finfo(torch.float32).eps if eps is None else eps
    return _norm(context, "rms_norm", x, normalized_shape, NormParameters(eps, weight))


@rule(F.batch_norm, is_pure=False)
def _batch_norm(
    context: Context,
    x: View,
    running_mean: Any,
    running_var: Any,
    weight: Any = None,
    bias: Any = None,
    training: bool = False,
    momentum: Any = 0.1,
    eps: float = 1e-5,
) -> View | Predicted:
    parameters = NormParameters(eps, weight, bias, running_mean, running_var)
    order = channels_last(x.rank)
    if training or not _fit(context, parameters, x.shape[1]):
        return Predicted(x.shape, order)
    return context.graph.add(BatchNorm(x=x, parameters=parameters, out=View.new(x.dtype, x.shape, order)))


@rule(F.scaled_dot_product_attention, is_pure=False)
def _attention(
    context: Context,
    query: View,
    key: View,
    value: View,
    attn_mask: View | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> View | None:
    q, k, v = query, key, value
    if not q.rank == k.rank == v.rank in (3, 4) or dropout_p or (is_causal and attn_mask):
        return None
    if not (scale is None or (isinstance(scale, int | float) and scale > 0)):
        return None
    if any(hint(view.shape[0]) not in (1, hint(q.shape[0])) for view in (k, v)):
        return None
    if not context.guards.match(k.shape[-2:], (v.shape[-2], q.shape[-1])):
        return None
    out = View.new(q.dtype, (*q.shape[:-1], v.shape[-1]), _HEADS_SIDE_BY_SIDE if q.rank == 4 else None)
    return context.graph.add(
        DotProductAttention(q=q, k=k, v=v, mask=attn_mask, causal=is_causal, scale=scale, grouped=enable_gqa, out=out)
    )


def _each(value: Any, dims: int) -> tuple[int, ...]:
    """torch takes one number for all spatial axes, or one for each."""
    values = tuple(value) if isinstance(value, tuple | list) else (value,)
    return values * (dims // len(values))


@rule(F.adaptive_avg_pool1d)
def _adaptive_average_1d(context: Context, x: View, output_size: Any) -> Any:
    return mean(context, x, -1, True) if _each(output_size, 1) == (1,) else None


@rule(F.adaptive_avg_pool2d)
def _adaptive_average_2d(context: Context, x: View, output_size: Any) -> Any:
    return mean(context, x, (-2, -1), True) if _each(output_size, 2) == (1, 1) else None


def _pool(context: Context, reduction: Literal["maximum", "average"], x: View, given: Window) -> View | None:
    settings = given.size, given.stride or given.size, given.padding, given.dilation
    size, stride, padding, dilation = (_each(setting, x.rank - 2) for setting in settings)
    if not all(type(number) is int for number in (*size, *stride, *padding, *dilation)):
        return None
    counts = []
    for length, taps, step, pad, gap in zip(x.shape[2:], size, stride, padding, dilation, strict=True):
        span = length + 2 * pad - gap * (taps - 1) - 1
        count = (span + step - 1) // step + 1 if given.ceil_mode else span // step + 1
        if given.ceil_mode and context.guards.at_most(length + pad, (count - 1) * step):
            count -= 1  # that window would start in the padding
        counts.append(count)
    out = View.new(x.dtype, (x.shape[0], context.guards.fixed(x.shape[1]), *counts), channels_last(x.rank))
    window = Window(size, stride, padding, dilation, given.ceil_mode)
    return context.graph.add(Pooling(reduction=reduction, x=x, window=window, out=out))


def _max_pool_window(
    kernel_size: Any,
    stride: Any = None,
    padding: Any = 0,
    dilation: Any = 1,
    ceil_mode: bool = False,
    return_indices: bool = False,
) -> Window:
    return Window(kernel_size, stride, padding, dilation, ceil_mode)


@rule("max_pool1d")
def _max_pool_1d(context: Context, x: View, *args: Any, **kwargs: Any) -> View | None:
    return _pool(context, "maximum", x, _max_pool_window(*args, **kwargs)) if x.rank == 3 else None


@rule("max_pool2d")
def _max_pool_2d(context: Context, x: View, *args: Any, **kwargs: Any) -> View | None:
    return _pool(context, "maximum", x, _max_pool_window(*args, **kwargs)) if x.rank == 4 else None


@rule(F.avg_pool2d)
def _average_pool_2d(
    context: Context,
    x: View,
    kernel_size: Any,
    stride: Any = None,
    padding: Any = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    divisor_override: Any = None,
) -> View | None:
    skips_padding = any(_each(padding, 2)) and not count_include_pad
    if x.rank != 4 or ceil_mode or divisor_override or skips_padding:
        return None
    return _pool(context, "average", x, Window(kernel_size, stride, padding, (1, 1)))
