"""The dimensions of a linear layer or convolution, with what torch does for them."""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass, replace

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from autoq.engine.ir.layers import Dimensions
from autoq.quant import low_bit
from autoq.quant.choice import Choice


@dataclass(frozen=True)
class Geometry(Dimensions):
    @classmethod
    def of(cls, layer: nn.Module) -> "Geometry":
        if isinstance(layer, nn.Linear):
            return cls(layer.weight.shape[1], layer.weight.shape[0])
        assert isinstance(layer, nn.Conv1d | nn.Conv2d | nn.Conv3d)
        size, dilation = tuple(layer.kernel_size), tuple(layer.dilation)
        if isinstance(layer.padding, str):
            totals = [d * (k - 1) * (layer.padding == "same") for k, d in zip(size, dilation, strict=True)]
        else:
            totals = [2 * p for p in layer.padding]
        before, after = tuple(t // 2 for t in totals), tuple(t - t // 2 for t in totals)
        channels = layer.in_channels, layer.out_channels
        return cls(*channels, size, tuple(layer.stride), dilation, before, after, layer.padding_mode, layer.groups)

    @property
    def stored_shape(self) -> tuple[int, ...]:
        """Of its integer weights' bytes."""
        if not self.weight_group:
            return self.weight_shape
        return low_bit.stored_shape(self.outputs, self.inputs, self.weight_group, self.weight_bits)

    @property
    def stored_dtype(self) -> torch.dtype:
        return torch.uint8 if self.weight_group else torch.int8

    def integers(self, stored: Tensor) -> Tensor:
        """The weight that those bytes stand for, before its scale."""
        return (
            low_bit.integers(stored, self.inputs, self.weight_group, self.weight_bits) if self.weight_group else stored
        )

    def for_choice(self, choice: Choice) -> "Geometry":
        group = low_bit.group_for(self.inputs, choice.group_size) if choice.is_low_bit else 0
        return replace(self, weight_bits=choice.weight_bits or 8, weight_group=group)

    def positions(self, shape: tuple[int, ...]) -> tuple[int, ...]:
        """An input's shape without its channels."""
        channels = len(shape) - self.dims - 1
        return (*shape[:channels], *shape[channels + 1 :])

    def pad(self, x: Tensor) -> Tensor:
        widths = [width for pair in zip(self.before[::-1], self.after[::-1], strict=True) for width in pair]
        return F.pad(x, widths, "constant" if self.padding_mode == "zeros" else self.padding_mode)

    def taps(self, x: Tensor) -> Iterator[Tensor]:
        """For each position in the window, what it reads at every output position: views of [..., inputs]."""
        if not self.dims:
            yield x.reshape(-1, self.inputs)
            return
        padded = self.pad(x if x.dim() == self.dims + 2 else x[None]).movedim(1, -1)
        counts = self.output_size(padded.shape[1:-1])
        for tap in itertools.product(*map(range, self.size)):
            spans = zip(tap, self.dilation, self.stride, counts, strict=True)
            yield padded[(slice(None), *(slice(t * d, t * d + (n - 1) * s + 1, s) for t, d, s, n in spans))]

    def apply(self, x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
        """The float operation, on an input that already has any padding that is not plain."""
        if not self.dims:
            return F.linear(x, weight, bias)
        convolve = (F.conv1d, F.conv2d, F.conv3d)[self.dims - 1]
        return convolve(x, weight, bias, self.stride, self.padding, self.dilation, self.groups)

    def by_group(self, weight: Tensor) -> Tensor:
        """A weight as [groups, outputs per group, inputs per group, taps]."""
        return weight.reshape(self.groups, self.outputs // self.groups, self.inputs // self.groups, -1)
