"""The tensors that a random module is called with: their values, and how they lie in memory."""

import math
from dataclasses import dataclass

import torch


def _with(value):
    """Ordinary values, and this one in a few places."""

    def make(shape, generator):
        x = torch.randn(shape, generator=generator)
        if x.numel():
            x.view(-1)[torch.randint(x.numel(), (1 + x.numel() // 100,), generator=generator)] = value
        return x

    return make


def _times(scale):
    return lambda shape, generator: torch.randn(shape, generator=generator) * scale


def _uneven(shape, generator):
    scales = 10.0 ** torch.randint(-5, 4, (*shape[:-1], 1), generator=generator)
    return torch.randn(shape, generator=generator) * scales


def _padded(shape, generator, shortest=1):
    batch, tokens = shape
    return torch.arange(tokens) < torch.randint(shortest, max(tokens, shortest) + 1, (batch, 1), generator=generator)


def _below(end):
    return lambda shape, generator: torch.randint(end, shape, generator=generator)


FLOATS = {
    "ordinary": _times(1),
    "large": _times(100),
    "huge": _times(1e7),
    "small": _times(1e-3),
    "tiny": _times(1e-9),
    "zeros": _times(0),
    "uneven": _uneven,
    "off centre": lambda shape, generator: torch.randn(shape, generator=generator) + 30,
    "whole": lambda shape, generator: torch.randint(-3, 7, shape, generator=generator),
    "spikes": _with(200),
    "nan": _with(math.nan),
    "infinity": _with(math.inf),
    "minus infinity": _with(-math.inf),
}
MASKS = {
    "ones": lambda shape, generator: torch.ones(shape),
    "padded": _padded,
    "padded on the left": lambda shape, generator: _padded(shape, generator).flip(1),
    "some empty": lambda shape, generator: _padded(shape, generator) & (torch.arange(shape[0]) > 0)[:, None],
    "holes": _below(2),
}
IDS = {"below 2": _below(2), "below 8": _below(8)}
_VALUES = FLOATS | MASKS | IDS

GAPPED = ["every other", "narrowed"]
EXPANDED = ["expanded first", "expanded last"]


@dataclass(frozen=True)
class Input:
    shape: tuple[int, ...]
    dtype: torch.dtype
    values: str
    layout: str | tuple[int, ...] = "contiguous"  # or one of those above, or the order of its axes in memory
    seed: int = 0

    def make(self):
        """A new tensor, the same each time."""
        x = _VALUES[self.values](self.shape, torch.Generator().manual_seed(self.seed)).to(self.dtype)
        match self.layout:
            case "contiguous":
                return x
            case "every other":
                return x.repeat_interleave(2, -1)[..., ::2]
            case "narrowed":
                return torch.cat([x.flip(-1), x], -1)[..., self.shape[-1] :]
            case "expanded first":
                return x[:1].expand(self.shape)
            case "expanded last":
                return x[..., :1].expand(self.shape)
            case order:
                return torch.empty_permuted(self.shape, order, dtype=self.dtype).copy_(x)

    def __str__(self):
        return f"{str(self.dtype).removeprefix('torch.')}{list(self.shape)} {self.values}, {self.layout}"
