"""Lets a key-value cache grow where it is. Its tokens lie first, with room after them for more.

Only the newest tensor on a memory may be extended, and only once. Any other is copied, so no tensor's values change.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

_NEWEST = (
    "_autoq_newest"  # the tensor's own id, which a copy of it does not have, and the tokens that there is room for
)
_LEAST_ROOM = 64


def grown(old: Tensor, shape: Sequence[int], strides: tuple[int, ...]) -> Tensor:
    """A tensor for `old` and more tokens. If it has the same address, it already holds the old ones."""
    mark, room = vars(old).pop(_NEWEST, (0, 0))
    if mark != id(old) or room < shape[2] or old.stride() != strides:
        room = shape[2] + max(_LEAST_ROOM, shape[2] // 4)
        old = torch.empty(room * strides[2], dtype=old.dtype, device="cpu")
    new = old.as_strided(shape, strides)
    vars(new)[_NEWEST] = id(new), room
    return new
