"""A transposed convolution as an ordinary one, with an output for each phase of the stride, and then a shuffle."""

import math
from typing import Any, NamedTuple

from torch import Tensor, nn
from torch.nn import functional as F

from autoq.models.swapped import read_only
from autoq.quant.layers.grafts import Graft

_PLAIN: dict[type, Any] = {nn.ConvTranspose1d: nn.Conv1d, nn.ConvTranspose2d: nn.Conv2d, nn.ConvTranspose3d: nn.Conv3d}


def _order(dims: int) -> list[int]:
    """From [groups, inputs, outputs, (tap, phase)...] to [groups, outputs, phases..., inputs, taps...]."""
    return [0, 2, *range(4, 3 + 2 * dims, 2), 1, *range(3, 3 + 2 * dims, 2)]


def _pairs(first: Any, second: Any) -> list[Any]:
    return [item for pair in zip(first, second, strict=True) for item in pair]


class _Axis(NamedTuple):
    """How the ordinary convolution lays out the kernel along one axis."""

    spread: int  # the kernel is spread out with zeros, so that its weights lie this far apart
    length: int  # of the spread kernel
    taps: int
    dilation: int


def _axes(module: Any) -> list[_Axis]:
    """A dilation that is a multiple of the stride keeps to one phase, and stays a dilation. Any other becomes zeros."""
    axes = []
    for size, stride, dilation in zip(module.kernel_size, module.stride, module.dilation, strict=True):
        kept = dilation // stride if dilation % stride == 0 else 1
        spread = dilation // kept
        length = (size - 1) * spread + 1
        axes.append(_Axis(spread, length, math.ceil(length / stride), kept))
    return axes


def _spread_places(axes: list[_Axis]) -> tuple[Any, ...]:
    return (..., *(slice(0, axis.length, axis.spread) for axis in axes))


class Transposed(Graft):
    @classmethod
    def fits(cls, module: Any) -> bool:
        return type(module) in _PLAIN and module.weight.is_floating_point()

    @classmethod
    def take_layers(cls, module: Any) -> dict[str, Any]:
        weight, bias = (module._parameters.pop(name) for name in ("weight", "bias"))
        axes, stride, groups, phases = _axes(module), module.stride, module.groups, math.prod(module.stride)
        taps, dilation = [axis.taps for axis in axes], [axis.dilation for axis in axes]
        own = weight.new_zeros(*weight.shape[:2], *(t * s for t, s in zip(taps, stride, strict=True)))
        own[_spread_places(axes)] = weight.detach()
        own = own.reshape(groups, -1, weight.shape[1], *_pairs(taps, stride)).permute(_order(len(axes)))
        padding = [(axis.taps - 1) * axis.dilation for axis in axes]
        conv = _PLAIN[type(module)](
            len(weight), module.out_channels * phases, taps, 1, padding, dilation, groups, False, device="meta"
        )
        conv.weight = nn.Parameter(own.reshape(conv.weight.shape).flip(list(range(2, weight.dim()))), False)
        conv.bias = None if bias is None else nn.Parameter(bias.detach().repeat_interleave(phases), False)
        return {"conv": conv.eval()}

    def _weight(self: Any) -> Tensor:
        own, dims = self.conv.weight, len(self.stride)
        own = own.flip(list(range(2, own.dim()))).reshape(self.groups, -1, *self.stride, *own.shape[1:])
        own = own.permute([_order(dims).index(axis) for axis in range(own.dim())])
        own = own.reshape(
            self.in_channels, own.shape[2], *map(math.prod, zip(own.shape[3::2], self.stride, strict=True))
        )
        return own[_spread_places(_axes(self))]

    @property
    def weight(self: Any) -> Tensor:
        shape = self.in_channels, self.out_channels // self.groups, *self.kernel_size
        return read_only(shape, self.conv.weight.dtype, self._weight)

    @property
    def bias(self: Any) -> Tensor | None:
        own, step = self.conv.bias, math.prod(self.stride)
        return None if own is None else read_only((self.out_channels,), own.dtype, own[::step].clone)

    def forward(self: Any, input: Tensor, output_size: list[int] | None = None) -> Tensor:
        stride, padding, size, dims = self.stride, self.padding, self.kernel_size, len(self.stride)
        extra = self._output_padding(input, output_size, stride, padding, size, dims, self.dilation)
        x = input if input.dim() == dims + 2 else input[None]
        crop, shortfall = [], 0
        for n, axis, s, p, e in zip(x.shape[2:], _axes(self), stride, padding, extra, strict=True):
            tail = (axis.length - 1) * axis.dilation + 1 + e - p  # the outputs from the last input's place on
            crop.append(slice(p, (n - 1) * s + tail))
            shortfall = max(shortfall, math.ceil(tail / s) - (axis.taps - 1) * axis.dilation - 1)
        if shortfall:
            x = F.pad(x, (0, shortfall) * dims)
        y = self.conv(x)
        lengths = [n * s for n, s in zip(y.shape[2:], stride, strict=True)]
        y = y.unflatten(1, (-1, *stride)).permute(0, 1, *_pairs(range(2 + dims, 2 + 2 * dims), range(2, 2 + dims)))
        y = y.reshape(*y.shape[:2], *lengths)[(..., *crop)].contiguous()
        return y if input.dim() == dims + 2 else y[0]
