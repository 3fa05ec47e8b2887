"""Weights of 4 or 5 bits. Each is a signed code, times its group's int8 multiplier, times its row's float scale.

In groups of 32 that takes a quarter of a bit more, and a whole row's sum is still one exact integer. As stored, a row
has its levels, which are the codes counted from the lowest, and then its multipliers. docs/saved-format.md gives the
order of their bits.
"""

import math
from collections.abc import Iterator

import torch
from torch import Tensor
from torch.nn import functional as F

WIDTHS = (4, 5)
BLOCK = 32  # a group is a whole number of these, and a row is padded to one
_OVERSHOOTS = -0.5, 0.0, 0.5, 1.0, 1.5  # how far below the lowest code a group's extreme weight may fall, in steps
_CHUNK = 2**18


def padded(inputs: int) -> int:
    return math.ceil(inputs / BLOCK) * BLOCK


def group_for(inputs: int, group_size: int | None) -> int:
    return min(group_size or padded(inputs), padded(inputs))


def code_range(bits: int) -> tuple[int, int]:
    return -(2 ** (bits - 1)), 2 ** (bits - 1) - 1


def code_bytes(inputs: int, bits: int) -> int:
    return padded(inputs) * bits // 8


def stored_shape(outputs: int, inputs: int, group: int, bits: int) -> tuple[int, int]:
    return outputs, code_bytes(inputs, bits) + math.ceil(inputs / group)


def chunks(matrix: Tensor) -> Iterator[Tensor]:
    """Of rows, few enough that what is computed from them stays in the cache."""
    return iter(matrix.split(max(1, _CHUNK // matrix.shape[1])))


def _grouped(rows: Tensor, group: int) -> Tensor:
    return F.pad(rows, (0, -rows.shape[-1] % group)).unflatten(-1, (-1, group))


def _steps(groups: Tensor, bits: int, importance: Tensor | float) -> Tensor:
    lowest, highest = code_range(bits)
    low, high = groups.aminmax(dim=2, keepdim=True)
    options = torch.stack([torch.where(high > -low, high, low) / (lowest - overshoot) for overshoot in _OVERSHOOTS])
    errors = []
    for step in options:
        exact = groups / step.where(step != 0, 1.0)
        squares = exact.round().clamp_(lowest, highest).sub_(exact).square_()
        errors.append(squares.mul_(importance).sum(2, True) * step.square())
    return options.gather(0, torch.stack(errors).min(0, keepdim=True).indices)[0, ..., 0]


def _largest_multiplier(inputs: int, bits: int) -> int:
    """Less in a very long row, whose sum could else pass the 32 bits in which the fast kernels add.

    The mean code is about a third of the largest in size, and this leaves room for a half.
    """
    return max(15, min(127, 2**24 // (inputs * -code_range(bits)[0])))


def fit(weight: Tensor, group: int, bits: int, importance: Tensor | None = None) -> tuple[Tensor, Tensor]:
    """The multipliers and scales with the least squared error, weighed by each input's `importance`."""
    weights = 1.0 if importance is None else _grouped(importance, group)
    steps = torch.cat([_steps(_grouped(rows, group), bits, weights) for rows in chunks(weight)])
    largest, most = steps.abs().amax(1), _largest_multiplier(weight.shape[1], bits)
    scale = torch.where(largest > 0, (largest / most).clamp(min=1e-30), 1.0)
    return (steps / scale[:, None]).abs_().round_().clamp_(1, most).copysign_(steps).to(torch.int8), scale


def nearest(weight: Tensor, multipliers: Tensor, scale: Tensor, group: int, bits: int) -> Tensor:
    steps = (multipliers * scale[:, None]).split(len(next(chunks(weight))))
    pairs = zip(chunks(weight), steps, strict=True)
    exact = (_grouped(rows, group) / step[..., None] for rows, step in pairs)
    codes = [rows.round_().clamp_(*code_range(bits)).to(torch.int8) for rows in exact]
    return torch.cat(codes).flatten(1)[:, : weight.shape[1]]


def _words(quads: Tensor, bits: int) -> Tensor:
    """A block's eight quads of four levels, as `bits` words of four bytes. Both have those as their last two axes."""
    if bits == 4:
        return quads[..., 0::2, :] | quads[..., 1::2, :] << 4
    a, b, c = quads[..., 5:, :].unbind(-2)
    tops = torch.stack([a, a >> 3 | b << 2, b >> 1, b >> 4 | c << 1, c >> 2], -2)
    return quads[..., :5, :] | tops << 5


def _quads(words: Tensor, bits: int) -> Tensor:
    """The inverse of `_words`."""
    if bits == 4:
        return torch.stack([words % 16, words // 16], -2).flatten(-3, -2)
    tops = (words // 32).unbind(-2)
    last = [tops[0] + tops[1] * 8, tops[1] // 4 + tops[2] * 2 + tops[3] % 2 * 16, tops[3] // 2 + tops[4] * 4]
    return torch.cat([words, torch.stack(last, -2)], -2) % 32


def stored(codes: Tensor, multipliers: Tensor, bits: int) -> Tensor:
    levels = (_grouped(codes, BLOCK) - code_range(bits)[0]).view(torch.uint8)
    return torch.cat([_words(levels.unflatten(-1, (-1, 4)), bits).flatten(1), multipliers.view(torch.uint8)], 1)


def parts(rows: Tensor, inputs: int, bits: int) -> tuple[Tensor, Tensor]:
    """The levels, padded, and the multipliers."""
    size = code_bytes(inputs, bits)
    words, multipliers = rows[..., :size].unflatten(-1, (-1, bits, 4)), rows[..., size:]
    return _quads(words, bits).flatten(-3), multipliers.to(torch.int8)


def integers(rows: Tensor, inputs: int, group: int, bits: int) -> Tensor:
    """Each code times its multiplier, for stored rows along any number of axes."""
    levels, multipliers = parts(rows, inputs, bits)
    grouped = _grouped(levels[..., :inputs].to(torch.int16) + code_range(bits)[0], group)
    return (grouped * multipliers[..., None]).flatten(-2)[..., :inputs]
