"""A transposed convolution as an ordinary one, with an output for each phase of the stride, and then a shuffle."""

import math
from typing import Any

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


class Transposed(Graft):
    @classmethod
    def fits(cls, module: Any) -> bool:
        return type(module) in _PLAIN and set(module.dilation) == {1} and module.weight.is_floating_point()

    @classmethod
    def take_layers(cls, module: Any) -> dict[str, Any]:
        weight, bias = (module._parameters.pop(name) for name in ("weight", "bias"))
        size, stride, groups, phases = module.kernel_size, module.stride, module.groups, math.prod(module.stride)
        taps = [math.ceil(k / s) for k, s in zip(size, stride, strict=True)]
        spare = [t * s - k for t, s, k in zip(taps, stride, size, strict=True)]
        own = F.pad(weight.detach(), _pairs([0] * len(size), spare[::-1]))
        own = own.reshape(groups, -1, weight.shape[1], *_pairs(taps, stride)).permute(_order(len(size)))
        conv = _PLAIN[type(module)](
            len(weight), module.out_channels * phases, taps, 1, [t - 1 for t in taps], 1, groups, False, device="meta"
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
        return own[(..., *map(slice, self.kernel_size))]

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
        tails = [k + e - p for k, e, p in zip(size, extra, padding, strict=True)]  # beyond the last input's place
        crop = [slice(p, (n - 1) * s + t) for p, n, s, t in zip(padding, x.shape[2:], stride, tails, strict=True)]
        if any(t > math.ceil(k / s) * s for t, k, s in zip(tails, size, stride, strict=True)):
            x = F.pad(x, (0, 1) * dims)
        y = self.conv(x)
        lengths = [n * s for n, s in zip(y.shape[2:], stride, strict=True)]
        y = y.unflatten(1, (-1, *stride)).permute(0, 1, *_pairs(range(2 + dims, 2 + 2 * dims), range(2, 2 + dims)))
        y = y.reshape(*y.shape[:2], *lengths)[(..., *crop)].contiguous()
        return y if input.dim() == dims + 2 else y[0]
