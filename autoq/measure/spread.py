"""What the rows of a float model's output share, and which of its parts lie on different scales."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

PART_RANGE = 10  # the scales within one part differ by at most this factor
_LEAST_VALUES = 8  # for a mean
_MOST_MEANS = 2**22
_CONSTANT = 1e-6  # a deviation under this share of the mean is float32's rounding
_MASKED = -1e9  # what models write, or anything lower, where a logit is ruled out


def is_masked(values: Tensor) -> Tensor:
    return values.isinf() | (values <= _MASKED)


@dataclass(frozen=True)
class Part:
    """Some places along one axis of an output, or all of it."""

    axis: int
    places: tuple[int, ...] | None
    variance: float  # of a value, about its place's mean

    def of(self, tensor: Tensor) -> Tensor:
        return tensor if self.places is None else tensor.index_select(self.axis, torch.tensor(self.places))

    def name(self, output: str) -> str:
        if self.places is None:
            return output
        first, last = self.places[0], self.places[-1]
        if len(self.places) > 1 and last - first + 1 == len(self.places):
            places = f"{first}:{last + 1}"
        else:
            places = " ".join(map(str, self.places[:3])) + " and more" * (len(self.places) > 3)
        return f"{output}[{':, ' * self.axis}{places}]"


@dataclass(frozen=True)
class Spread:
    """Of one output tensor."""

    mean: Tensor  # of size 1 on the axis of rows, and on any whose size varies
    whole: Part
    parts: tuple[Part, ...]  # none if all is on one scale

    def centre_for(self, tensor: Tensor) -> Tensor:
        """The mean, in a shape that broadcasts to the tensor's."""
        if tensor.dim() != self.mean.dim():
            return self.mean.mean()
        mean = self.mean
        for axis, size in enumerate(tensor.shape):
            if mean.shape[axis] != size:
                mean = mean.mean(axis, keepdim=True)
        return mean

    def parts_in(self, tensor: Tensor) -> list[Part]:
        """Those whose axis has the size that it had."""
        if tensor.dim() != self.mean.dim():
            return []
        return [part for part in self.parts if tensor.shape[part.axis] == self.mean.shape[part.axis]]

    def evened(self, tensor: Tensor) -> Tensor:
        """Scaled so that each part has the same weight in a sum of squares."""
        by_axis = defaultdict(list)
        for part in self.parts_in(tensor):
            by_axis[part.axis].append(part)
        if not by_axis:
            return tensor / (self.whole.variance * self.mean.numel() or 1) ** 0.5
        for axis, parts in by_axis.items():
            energies = [part.variance * len(part.places or ()) for part in parts]
            weights = torch.full((tensor.shape[axis],), max(energies) ** -0.5)
            for part, energy in zip(parts, energies, strict=True):
                weights[list(part.places or ())] = energy**-0.5
            tensor = tensor * weights.reshape(-1, *[1] * (tensor.dim() - axis - 1))
        return tensor


class _Sums:
    """Of the values at each place, their squares, how many are not zero, and how many lie outside 0 to 1."""

    def __init__(self) -> None:
        self.totals = torch.empty(0)  # the four, stacked along the axis of rows
        self.count = 0  # of the values in each total

    def _pool(self, axis: int) -> None:
        self.count *= self.totals.shape[axis]
        self.totals = self.totals.sum(axis, keepdim=True)

    def add(self, tensor: Tensor) -> None:
        if not tensor.numel() or (self.count and tensor.dim() != self.totals.dim()):
            return
        shape = [1, *tensor.shape[1:]]
        for axis in range(1, tensor.dim()):
            too_many = torch.Size(shape).numel() > _MOST_MEANS and axis < tensor.dim() - 1
            if too_many or (self.count and self.totals.shape[axis] != shape[axis]):
                shape[axis] = 1
                if self.count:
                    self._pool(axis)
        if not self.count:
            self.totals = torch.zeros(4, *shape[1:], dtype=torch.float64)
        for rows in tensor.split(max(1, _MOST_MEANS // tensor[0].numel())):
            values = rows.double().nan_to_num(0).masked_fill(is_masked(rows), 0)
            for place, summed in enumerate((values, values.square(), values != 0, (values < 0) | (values > 1))):
                self.totals[place] += summed.double().sum_to_size(shape)[0]
        self.count += tensor.numel() // torch.Size(shape).numel()

    def _parts_along(self, axis: int) -> list[Part]:
        by_place = self.totals.movedim(axis, 1).reshape(4, self.totals.shape[axis], -1).mean(2) / self.count
        mean, square, active, outside = by_place
        variance = square - mean.square()
        # The scale of a place that is mostly zero, as after a ReLU, tells only how often it was not.
        usable = (variance > _CONSTANT**2 * square) & (active >= active.max() / 2)
        # Probabilities have one scale, however rare a class is.
        scale = torch.where(outside == 0, (variance * (outside == 0)).max(), variance).clamp(min=0).sqrt()
        parts = []
        while usable.any():
            members = usable & (scale >= scale[usable].max() / PART_RANGE)
            parts.append(Part(axis, tuple(members.nonzero()[:, 0].tolist()), float(variance[members].mean())))
            usable &= ~members
        return parts if len(parts) > 1 else []

    def spread(self) -> Spread:
        if not self.count:
            return Spread(torch.zeros(1, dtype=torch.float64), Part(0, None, 0.0), ())
        for axis in range(1, self.totals.dim() - 1):
            if self.count < _LEAST_VALUES:
                self._pool(axis)
        mean, square = self.totals[:1] / self.count, self.totals[1:2] / self.count
        variance = float((square - mean.square()).mean())
        if variance <= _CONSTANT**2 * float(square.mean()):  # the rows differ in nothing, so all of each is judged
            return Spread(torch.zeros_like(mean), Part(0, None, float(square.mean())), ())
        parts = [part for axis in range(1, mean.dim()) for part in self._parts_along(axis)]
        return Spread(mean, Part(0, None, variance), tuple(parts))


def spreads_of(outputs: Iterable[Sequence[Tensor]]) -> list[Spread]:
    """For each output tensor, from its values on some batches."""
    sums: dict[int, _Sums] = defaultdict(_Sums)
    for tensors in outputs:
        for place, tensor in enumerate(tensors):
            sums[place].add(tensor.detach())
    return [own.spread() for own in sums.values()]
