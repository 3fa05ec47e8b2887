"""Attention's own two products stay in float. This runs them on c/attention.c instead of torch's kernel."""

import math
import struct
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import scaled_dot_product_attention
from torch.overrides import TorchFunctionMode

from autoq.quant import machine
from autoq.quant.kernels.native import library as native
from autoq.quant.layers.base import is_capturing

_JOB = struct.Struct("28qd")  # Attention in c/attention.c
_MOST_CACHED = 1 << 16  # a head's keys, in floats. With its values they must stay in L2; torch's kernel splits them.


def is_fast() -> bool:
    """With AVX-512, torch's kernel has vectors twice as wide."""
    return native.library() is not None and not machine.has("avx512_f")


def _is_plain(x: Tensor, *dtypes: torch.dtype) -> bool:
    return type(x) is Tensor and x.is_cpu and x.dtype in dtypes and not (x.requires_grad or x.is_nested)


def _fits(query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None) -> bool:
    if not all(_is_plain(x, torch.float32) and x.dim() == 4 and x.stride(3) == 1 for x in (query, key, value)):
        return False
    batch, heads, queries, width = query.shape
    keys = key.shape[2]
    if not (
        key.shape == value.shape == (batch, heads, keys, width) and batch * heads and 0 < keys * width <= _MOST_CACHED
    ):
        return False
    # With few queries, laying the keys out costs more than it saves.
    return (
        queries >= 6
        and width % 16 == 0
        and (
            mask is None
            or (
                _is_plain(mask, torch.bool, torch.float32)
                and mask.dim() > 1
                and (mask.shape[-1], mask.stride(-1)) == (keys, 1)
            )
        )
    )


def attend(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    **others: Any,
) -> Tensor:
    """`scaled_dot_product_attention`, to float rounding. Calls that the kernel is not made for go to torch."""
    library = native.library()
    unusual = dropout_p or any(others.values()) or (is_causal and attn_mask is not None)
    if not library or unusual or torch.is_autocast_enabled("cpu") or not _fits(query, key, value, attn_mask):
        return scaled_dot_product_attention(query, key, value, attn_mask, dropout_p, is_causal, scale=scale, **others)
    (batch, heads, queries, width), keys, threads = query.shape, key.shape[2], torch.get_num_threads()
    mask = None if attn_mask is None else attn_mask.expand(batch, heads, queries, keys)
    out, padded = torch.empty_like(query), math.ceil(keys / 16) * 16
    out = out if out.stride(3) == 1 else query.new_empty(query.shape)
    scratch = query.new_empty(threads, (2 * padded + 6) * width + 6 * padded)
    views = [
        n for x in (query, key, value, out, mask) for n in ((0,) * 4 if x is None else (x.data_ptr(), *x.stride()[:3]))
    ]
    job = _JOB.pack(
        *views, batch, heads, queries, keys, width, mask is not None and mask.dtype == torch.bool, bool(is_causal),
        threads, width**-0.5 if scale is None else scale,
    )  # fmt: skip
    library.attend(job, scratch.data_ptr())
    return out


class Redirect(TorchFunctionMode):
    """While it is entered, `replacement` is called for torch's attention."""

    def __init__(self, replacement: Callable[..., Tensor]) -> None:
        self.replacement = replacement

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return (self.replacement if func is scaled_dot_product_attention else func)(*args, **(kwargs or {}))


class Attending:
    """Set as a module's `forward`: runs the module's own code, with `attend` for torch's attention."""

    def __init__(self, module: nn.Module) -> None:
        self.module = module

    @property
    def __wrapped__(self) -> Callable[..., Any]:  # for inspect.signature
        return type(self.module).forward.__get__(self.module)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if is_capturing():
            return type(self.module).forward(self.module, *args, **kwargs)
        with Redirect(attend):
            return type(self.module).forward(self.module, *args, **kwargs)
