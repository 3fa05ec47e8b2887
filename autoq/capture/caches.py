"""Lets a key-value cache grow in place. Its tokens come first in memory, with room after them for more.

Only the newest tensor on a memory may be extended, and only once. If the caller has kept an older one, the newest then
moves, so that a write to either never reaches the other.
"""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import NamedTuple

import torch
from torch import Tensor

from autoq import torch_private
from autoq.quant.kernels.memory import span_of

_ATTRIBUTE = "_autoq_newest"
_ROOM_START = "_autoq_room_start"
_LEAST_ROOM = 64

ROOM = ContextVar("room", default=0.0)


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
    memory = torch.empty(tokens * strides[2], dtype=old.dtype, device="cpu")
    memory[shape[2] * strides[2] :].zero_()  # a cache is pickled with all its memory
    new = memory.as_strided(shape, strides)
    vars(new)[_ATTRIBUTE] = _Room(id(new), tokens, torch_private.storage_users(new))
    return new


@contextmanager
def leaving_room(share: float) -> Iterator[None]:
    """Meanwhile each output of a native call gets this share of its size after it, for a cache to grow into."""
    token = ROOM.set(share)
    try:
        yield
    finally:
        ROOM.reset(token)


def with_room(memory: Tensor, shape: Sequence[int]) -> Tensor:
    """The start of some fresh memory, whose rest `claim_room` will find."""
    memory[math.prod(shape) :].zero_()  # a cache is pickled with all its memory
    tensor = memory.resize_(shape)
    vars(tensor.untyped_storage())[_ROOM_START] = tensor.nbytes
    return tensor


def claim_room(tensor: Tensor) -> int:
    """The bytes after its last value that nothing else uses. Only the first caller gets them."""
    storage = tensor.untyped_storage()
    end = (int(tensor.storage_offset()) + span_of(tensor)) * tensor.element_size()
    if vars(storage).get(_ROOM_START) != end:
        return 0
    del vars(storage)[_ROOM_START]
    return storage.nbytes() - end


def separate(tensors: Sequence[Tensor]) -> None:
    """For a call's results, once it holds none of its arguments' tensors."""
    for tensor in tensors:
        room = vars(tensor).get(_ATTRIBUTE)
        if room and torch_private.storage_users(tensor) > room.users:
            del vars(tensor)[_ATTRIBUTE]
            tensor.data = tensor.clone()
