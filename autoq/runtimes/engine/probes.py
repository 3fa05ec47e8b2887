"""Inputs that the run's data lacks, made from one of its batches: other sizes, and masks with and without padding."""

from collections import defaultdict
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

Inputs = tuple[Tensor, ...]
Axes = tuple[tuple[int, int], ...]  # that change together, each as an input's place and one of its axes

_ALL_UP_TO = 1025


def free_axes(inputs: Inputs) -> list[Axes]:
    """The axes that have the same place and size, such as the tokens of ids and of their mask. The batch is first.

    Then come all later axes of one size, for a model that takes only square images.
    """
    by_place: dict[tuple[int, int], list[tuple[int, int]]] = defaultdict(list)
    by_size: dict[int, list[tuple[int, int]]] = defaultdict(list)
    for number, tensor in enumerate(inputs):
        for axis, size in enumerate(tensor.shape):
            by_place[axis, size].append((number, axis))
            if axis > 0:
                by_size[size].append((number, axis))
    return list(dict.fromkeys(map(tuple, [*(by_place[key] for key in sorted(by_place)), *by_size.values()])))


def size_along(inputs: Inputs, axes: Axes) -> int:
    number, axis = axes[0]
    return inputs[number].shape[axis]


def resized_shapes(inputs: Inputs, axes: Axes, size: int) -> list[list[int]]:
    shapes = [list(tensor.shape) for tensor in inputs]
    for number, axis in axes:
        shapes[number][axis] = size
    return shapes


def resized(inputs: Inputs, axes: Axes, size: int) -> Inputs:
    """Cut short, or with its values repeated."""
    tensors = list(inputs)
    for number, axis in axes:
        tensors[number] = tensors[number].index_select(axis, torch.arange(size) % tensors[number].shape[axis])
    return tuple(tensors)


def masks_among(names: Sequence[str], inputs: Inputs) -> list[int]:
    """The places of those that say which tokens are padding."""
    return [
        number
        for number, (name, x) in enumerate(zip(names, inputs, strict=True))
        if "mask" in name and x.dim() == 2 and bool(((x == 0) | (x == 1)).all())
    ]


def with_padding(inputs: Inputs, masks: Sequence[int], padded: Sequence[bool]) -> Inputs:
    """Each mask is all ones, or where it is `padded` has one zero. A single token cannot be padding."""
    tensors = list(inputs)
    for number, is_padded in zip(masks, padded, strict=True):
        tensors[number] = torch.ones_like(tensors[number])
        if is_padded and tensors[number].shape[1] > 1:
            tensors[number][0, -1] = 0
    return tuple(tensors)


def sizes_around(usual: int) -> list[int]:
    """Those at which a model's branches are looked for."""
    return sorted({*range(1, _ALL_UP_TO + 1), max(usual // 2, 1), max(usual - 1, 1), usual + 1, 2 * usual})


def sizes_to_try(missing: Sequence[int], usual: int) -> Iterator[int]:
    """Half and twice the usual size suit a model that takes only multiples of something. Then the nearest come."""
    first = [size for size in (usual // 2, 2 * usual) if size in missing]
    yield from first
    yield from sorted((size for size in missing if size not in first), key=lambda size: abs(size - usual))
