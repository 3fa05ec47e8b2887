"""Rotates a linear layer's input, a block of channels at a time, so that a huge channel is spread over its block.

The input becomes `(x * factor) @ H` and the weight `(w / factor) @ H / block`, where `H` has Sylvester's Hadamard
matrix for each block. Since `H @ H` is `block` times the identity, their product stays the same.
"""

import torch
from torch import Tensor

from autoq.quant.choice import Choice

_LEAST_BLOCK = 16  # the widest vector, so that native code works on whole ones
_LARGEST_BLOCK = 256


def block_for(inputs: int) -> int:
    """The largest power of two that divides them, up to a limit, or 0 if that is too small. Saved models rely on it."""
    block = min(inputs & -inputs, _LARGEST_BLOCK)
    return block if block >= _LEAST_BLOCK else 0


def rotation_of(choice: Choice, inputs: int) -> int:
    """The block, or 0 for a choice that does not rotate."""
    return block_for(inputs) if choice.rotate else 0


def rotation_factor(smoothing: Tensor) -> Tensor:
    """It has random signs, without which a mean that all channels share would gather in one of them.

    It is also small enough that no sum over a block overflows.
    """
    random = torch.Generator().manual_seed(0)
    signs = torch.randint(2, smoothing.shape, generator=random, device="cpu") * 2 - 1
    return signs * (smoothing / (smoothing.max() * block_for(len(smoothing))))


def butterflies(x: Tensor, block: int) -> Tensor:
    """`x @ H` by the fast Walsh-Hadamard transform, in the order of native code's sums and so with its very digits."""
    y, distance = x, 1
    while distance < block:
        first, second = y.reshape(-1, 2, distance).unbind(1)
        y = torch.stack([first + second, first - second], 1)
        distance *= 2
    return y.reshape(x.shape)


def hadamard_matrix(block: int) -> Tensor:
    return butterflies(torch.eye(block, dtype=torch.float32, device="cpu"), block)


def rotated(x: Tensor, block: int) -> Tensor:
    """`x @ H` as a product, which in torch is far quicker. With a `block` of 0 it is `x` itself."""
    if not block:
        return x
    with torch.autocast("cpu", enabled=False):
        return (x.reshape(-1, block) @ hadamard_matrix(block)).reshape(x.shape)


def rotated_back(x: Tensor, block: int) -> Tensor:
    """Undoes `rotated`."""
    return rotated(x, block).div_(block) if block else x
