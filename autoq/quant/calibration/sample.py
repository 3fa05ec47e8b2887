"""A fair sample of a layer's input, in bounded memory."""

import torch
from torch import Tensor


class Sample:
    """Each token or pixel draws a ticket and the highest stay, so every one seen is equally likely to be kept."""

    def __init__(self, channels: int, room: int) -> None:
        self.values = torch.empty(0, channels, dtype=torch.float32)
        self.folds = torch.empty(0, dtype=torch.int64)
        self.weights = torch.empty(0, dtype=torch.float32)
        self._tickets = torch.empty(0, dtype=torch.float32)
        self._room = room
        self._random = torch.Generator().manual_seed(0)

    def update(self, values: Tensor, folds: Tensor, weights: Tensor) -> None:
        """`values` is [positions, channels], and the others have an item for each position."""
        drawn = torch.rand(len(values), generator=self._random, dtype=torch.float32)
        is_full = len(self._tickets) == self._room
        hopeful = (drawn > (self._tickets.min() if is_full else -1)).nonzero()[:, 0]
        tickets = torch.cat([self._tickets, drawn[hopeful]])
        stays = torch.zeros(len(tickets), dtype=torch.bool)
        stays[tickets.topk(min(self._room, len(tickets)), sorted=False).indices] = True
        staying, entering = stays[: len(self._tickets)], hopeful[stays[len(self._tickets) :]]

        def renewed(held: Tensor, new: Tensor) -> Tensor:
            if is_full:
                return held.index_copy_(0, (~staying).nonzero()[:, 0], new[entering])
            return torch.cat([held[staying], new[entering]])

        self.values = renewed(self.values, values)
        self.folds = renewed(self.folds, folds)
        self.weights = renewed(self.weights, weights)
        self._tickets = renewed(self._tickets, drawn)
