"""Runs an unfused model in float64, to find the elements of which its float32 answer has no correct digit.

In float32 a square or a sum can overflow on the way to a result that is in range. Some of torch's kernels also
multiply by zero what they should not read, such as a hidden key in attention, which spreads a NaN or an infinity.
Here attention and bf16 layers compute their definitions.
"""

import math
from contextlib import ExitStack
from functools import partial
from unittest import mock

import torch
from torch import Tensor
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_map

from autoq.quant.layers.base import QuantLayer
from autoq.quant.layers.linear import QuantLinear


def _widened(value):
    """A tensor keeps its strides, since a module may branch on them."""
    if value is torch.float32:
        return torch.float64
    if not isinstance(value, Tensor) or value.dtype is not torch.float32:
        return value
    if type(value) not in (Tensor, torch.nn.Parameter):  # a quantized layer's `weight`, which has no memory
        return value.double()
    memory = torch.empty(0, dtype=torch.float32).set_(value.untyped_storage())
    return memory.double().as_strided(value.shape, value.stride(), value.storage_offset())


def _narrowed(value):
    return value.float() if isinstance(value, Tensor) and value.dtype is torch.float64 else value


def _attention(query, key, value, attn_mask=None, dropout_p=0.0, is_causal=False, scale=None, enable_gqa=False):
    if enable_gqa:
        key, value = (x.repeat_interleave(query.shape[-3] // x.shape[-3], -3) for x in (key, value))
    scores = query @ key.mT * (query.shape[-1] ** -0.5 if scale is None else scale)
    hidden = torch.zeros(scores.shape, dtype=torch.bool)
    if is_causal:
        hidden = torch.ones_like(hidden).triu(1)
    if attn_mask is not None and attn_mask.dtype is torch.bool:
        hidden = hidden | ~attn_mask
    elif attn_mask is not None:
        hidden, scores = hidden | attn_mask.isneginf(), scores + attn_mask
    weights = scores.masked_fill(hidden, -math.inf).softmax(-1)
    return (weights[..., None] * value[..., None, :, :]).masked_fill(hidden[..., None], 0).sum(-2)


class _Widening(TorchFunctionMode):
    def __torch_function__(self, function, types, args=(), kwargs=None):
        function = {Tensor.float: Tensor.double, F.scaled_dot_product_attention: _attention}.get(function, function)
        args, kwargs = tree_map(_widened, (args, kwargs or {}))
        result = function(*args, **kwargs)
        return _widened(result) if isinstance(result, Tensor) else result


def _multiply(layer, x):
    with torch._C.DisableTorchFunction():
        return layer.geometry.apply(x.double(), layer.float_weight().double(), layer.offset.double())


def _in_float32(forward, *args, **kwargs):
    with torch._C.DisableTorchFunction():
        args, kwargs = tree_map(_narrowed, (args, kwargs))
        return tree_map(_widened, forward(*args, **kwargs))


def _patches(module):
    """Layers that sum integers run as they are, and so do any inside them."""
    if isinstance(module, QuantLinear) and module.choice.mode not in ("static", "dynamic"):
        yield mock.patch.dict(vars(module), multiply=partial(_multiply, module))
    elif isinstance(module, QuantLayer):
        yield mock.patch.dict(vars(module), forward=partial(_in_float32, module.forward))
    else:
        for child in module.children():
            yield from _patches(child)


@torch.no_grad()
def in_float64(model, arguments):
    """The model's outputs, and then its arguments as it leaves them."""
    arguments = list(map(_widened, arguments))
    with ExitStack() as stack:
        for patch in _patches(model):
            stack.enter_context(patch)
        with _Widening():
            return [*model(*arguments), *arguments]
