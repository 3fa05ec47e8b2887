"""4-bit weights. Each is a code from -8 to 7, times its group's int8 multiplier, times its row's float scale.

That takes 4.25 bits in groups of 32, and a whole row's sum is still one exact integer. As stored, a row has its codes
plus 8, eight inputs to four bytes with the first four in the low halves, and then its multipliers.
"""

import math
from collections.abc import Iterator

import torch
from torch import Tensor
from torch.nn import functional as F

BLOCK = 32  # a group is a whole number of these, and a row is padded to one
_LOWEST = -7.5, -8.0, -8.5, -9.0, -9.5  # where a group's extreme weight may fall on the grid; past -8 it is clipped
_CHUNK = 2**18


def padded(inputs: int) -> int:
    return math.ceil(inputs / BLOCK) * BLOCK


def group_for(inputs: int, group_size: int | None) -> int:
    return min(group_size or padded(inputs), padded(inputs))


def stored_shape(outputs: int, inputs: int, group: int) -> tuple[int, int]:
    return outputs, padded(inputs) // 2 + math.ceil(inputs / group)


def chunks(matrix: Tensor) -> Iterator[Tensor]:
    """Of rows, few enough that what is computed from them stays in the cache."""
    return iter(matrix.split(max(1, _CHUNK // matrix.shape[1])))


def _grouped(rows: Tensor, group: int) -> Tensor:
    return F.pad(rows, (0, -rows.shape[-1] % group)).unflatten(-1, (-1, group))


def _steps(groups: Tensor, importance: Tensor | float) -> Tensor:
    low, high = groups.aminmax(dim=2, keepdim=True)
    options = torch.stack([torch.where(high > -low, high, low) / lowest for lowest in _LOWEST])
    errors = []
    for step in options:
        exact = groups / step.where(step != 0, 1.0)
        errors.append((exact.round().clamp_(-8, 7).sub_(exact).square_() * importance).sum(2, True) * step.square())
    return options.gather(0, torch.stack(errors).min(0, keepdim=True).indices)[0, ..., 0]


def fit(weight: Tensor, group: int, importance: Tensor | None = None) -> tuple[Tensor, Tensor]:
    """The multipliers and scales with the least squared error, weighed by each input's `importance`."""
    weights = 1.0 if importance is None else _grouped(importance, group)
    steps = torch.cat([_steps(_grouped(rows, group), weights) for rows in chunks(weight)])
    largest = steps.abs().amax(1)
    scale = torch.where(largest > 0, (largest / 127).clamp(min=1e-30), 1.0)
    return (steps / scale[:, None]).abs_().round_().clamp_(1, 127).copysign_(steps).to(torch.int8), scale


def nearest(weight: Tensor, multipliers: Tensor, scale: Tensor, group: int) -> Tensor:
    steps = (multipliers * scale[:, None]).split(len(next(chunks(weight))))
    pairs = zip(chunks(weight), steps, strict=True)
    codes = [(_grouped(rows, group) / own[..., None]).round_().clamp_(-8, 7).to(torch.int8) for rows, own in pairs]
    return torch.cat(codes).flatten(1)[:, : weight.shape[1]]


def stored(codes: Tensor, multipliers: Tensor) -> Tensor:
    halves = (_grouped(codes, BLOCK) + 8).view(torch.uint8).reshape(len(codes), -1, 2, 4)
    return torch.cat([(halves[:, :, 0] | halves[:, :, 1] << 4).flatten(1), multipliers.view(torch.uint8)], 1)


def parts(rows: Tensor, inputs: int) -> tuple[Tensor, Tensor]:
    """The codes plus 8, padded, and the multipliers."""
    both, multipliers = rows[..., : padded(inputs) // 2].unflatten(-1, (-1, 1, 4)), rows[..., padded(inputs) // 2 :]
    return torch.cat([both % 16, both // 16], -2).flatten(-3), multipliers.to(torch.int8)


def integers(rows: Tensor, inputs: int, group: int) -> Tensor:
    """Each code times its multiplier, for stored rows along any number of axes."""
    codes, multipliers = parts(rows, inputs)
    grouped = _grouped(codes[..., :inputs].to(torch.int16) - 8, group)
    return (grouped * multipliers[..., None]).flatten(-2)[..., :inputs]
