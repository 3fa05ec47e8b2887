"""Tensors as native code takes them. Every address that it gets passes through here."""

from array import array
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from autoq import torch_private
from autoq.engine.native.jobs import Pointer


def has_memory(tensor: Any) -> bool:
    """Subclasses, and tensors that are sparse, nested or elsewhere, may have no values behind their address."""
    return (
        type(tensor) in (Tensor, nn.Parameter)
        and tensor.is_cpu
        and tensor.layout is torch.strided
        and not (tensor.is_nested or tensor.is_neg())
        and torch_private.has_storage(tensor)
    )


def span_of(tensor: Tensor) -> int:
    """How many items its memory holds, from its first value to its last. It has at least one value."""
    return 1 + sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))


def address(tensor: Tensor) -> int:
    if not has_memory(tensor) or not tensor.data_ptr():
        raise TypeError(f"autoq's native code cannot read a {type(tensor).__name__} with no values in the CPU's memory")
    return tensor.data_ptr()


def resolved(words: Sequence[Any]) -> "array[int]":
    """For words whose pointers are all to tensors, which the caller keeps alive."""
    return array("q", [address(word.target) if type(word) is Pointer else word for word in words])


def vector(tensor: Tensor | None, length: int) -> Tensor | None:
    """The tensor, once it is known to be that many values in a row."""
    if tensor is not None and (tensor.numel() != length or not tensor.is_contiguous()):
        raise ValueError(f"expected {length} contiguous values, found shape {list(tensor.shape)}")
    return tensor
