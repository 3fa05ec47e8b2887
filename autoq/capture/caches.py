"""Lets a key-value cache grow in place. Its tokens come first in memory, with room after them for more.

Only the newest tensor on a memory may be extended, and only once. If the caller has kept an older one, the newest then
moves, so that a write to either never reaches the other.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from autoq import torch_private

_ATTRIBUTE = "_autoq_newest"
_LEAST_ROOM = 64


class _Room(NamedTuple):
    tensor: int  # the id of the newest, which a copy of it does not have
    tokens: int
    users: int  # of the memory, while the newest is alone on it


def grown(old: Tensor, shape: Sequence[int], strides: tuple[int, ...]) -> Tensor:
    """A tensor for `old` and more tokens. If it has the same address, it already holds the old ones."""
    room = vars(old).pop(_ATTRIBUTE, None)
    if room and room.tensor == id(old) and room.tokens >= shape[2] and old.stride() == strides:
        new = old.as_strided(shape, strides)
        vars(new)[_ATTRIBUTE] = _Room(id(new), room.tokens, room.users)
        return new
    tokens = shape[2] + max(_LEAST_ROOM, shape[2] // 4)
    new = torch.empty(tokens * strides[2], dtype=old.dtype, device="cpu").as_strided(shape, strides)
    vars(new)[_ATTRIBUTE] = _Room(id(new), tokens, torch_private.storage_users(new))
    return new


def separate(tensors: Sequence[Tensor]) -> None:
    """For a call's results, once it holds none of its arguments' tensors."""
    for tensor in tensors:
        room = vars(tensor).get(_ATTRIBUTE)
        if room and torch_private.storage_users(tensor) > room.users:
            del vars(tensor)[_ATTRIBUTE]
            tensor.data = tensor.clone()
