"""Rules for norms and attention."""

from collections.abc import Sequence
from typing import Any

import torch
from torch.nn import functional as F

from autoq.capture.rules import copies, images, products  # noqa: F401
from autoq.capture.rules.registry import Context, Predicted, rule
from autoq.engine.ir.dtypes import FLOAT32
from autoq.engine.ir.image_ops import BatchNorm, Norm, NormKind, NormParameters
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
