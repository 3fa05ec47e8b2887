"""What the compiler knows of a layer: its dimensions, and its weights as named views."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from autoq.engine.ir.views import View


@dataclass(frozen=True)
class Dimensions:
    """Of a product of weights and inputs. A linear layer is a convolution with no spatial axes."""

    inputs: int
    outputs: int
    size: tuple[int, ...] = ()
    stride: tuple[int, ...] = ()
    dilation: tuple[int, ...] = ()
    before: tuple[int, ...] = ()
    after: tuple[int, ...] = ()
    padding_mode: str = "zeros"
    groups: int = 1
    weight_bits: int = 8  # of its integer weights; a linear layer may have 4 or 5
    weight_group: int = 0  # with fewer than 8 bits, the inputs that share a multiplier

    @property
    def dims(self) -> int:
        return len(self.size)

    @property
    def is_depthwise(self) -> bool:
        """Each output reads one of several input channels."""
        return self.groups == self.inputs > 1

    @property
    def weight_shape(self) -> tuple[int, ...]:
        return (self.outputs, self.inputs // self.groups, *self.size)

    @property
    def depth(self) -> int:
        """How many weights one output has."""
        return self.inputs // self.groups * math.prod(self.size)

    @property
    def pads_plainly(self) -> bool:
        """Kernels pad with zeros, evenly. Any other padding is applied to the float input first."""
        return self.before == self.after and (self.padding_mode == "zeros" or not any(self.before))

    @property
    def padding(self) -> tuple[int, ...]:
        """What is left for a kernel to pad."""
        return self.before if self.pads_plainly else (0,) * self.dims

    def padded_size(self, size: tuple[Any, ...]) -> tuple[Any, ...]:
        return tuple(map(sum, zip(size, self.before, self.after, strict=True)))

    def output_size(self, padded: tuple[Any, ...]) -> tuple[int, ...]:
        spans = zip(padded, self.size, self.stride, self.dilation, strict=True)
        return tuple((n - d * (k - 1) - 1) // s + 1 for n, k, s, d in spans)

    def output_shape(self, shape: tuple[Any, ...]) -> tuple[Any, ...]:
        """For a channels-last input that lacks only the kernel's padding."""
        if not self.dims:
            return (*shape[:-1], self.outputs)
        size = self.output_size(tuple(n + 2 * p for n, p in zip(shape[1:-1], self.padding, strict=True)))
        return (shape[0], *size, self.outputs)


@dataclass(frozen=True, eq=False)
class Quantization:
    """How a layer's input becomes codes from 0 to `qmax`. Layers that give the same codes share one object."""

    qmax: int
    symmetric: bool = False
    per_token: bool = False  # a convolution's windows overlap, so its token is a whole image or clip
    factor: View | None = None  # a positive multiplier for each channel, such as SmoothQuant's
    scale: View | None = None  # with no scale and zero, the range is measured on each call
    zero: View | None = None  # one or, for a depthwise layer, one for each channel
    rotation: int = 0  # the channels that one Hadamard matrix mixes after their factors, which then have signs

    @property
    def has_column_zeros(self) -> bool:
        return self.zero is not None and self.zero.shape != (1,)

    @property
    def is_static(self) -> bool:
        return self.scale is not None


@dataclass(frozen=True, eq=False)
class Product:
    """A linear layer or convolution: (input x weights) * scale + bias."""

    dimensions: Dimensions
    weights: Mapping[str, Any]  # the fields of C's Packed or Weights struct
    scale: View | None = None
    bias: View | None = None
    quantization: Quantization | None = None  # None where it multiplies floats
    torch_kernel: str | None = None  # the kernel that runs it, unless that is the engine's own


@dataclass(frozen=True, eq=False)
class Table:
    """An embedding. Each row is floats, or codes * scale + offset."""

    entries: int
    width: int
    weights: Mapping[str, Any]  # the fields of C's Weights struct
    scale: View | None = None
    offset: View | None = None


Layer = Product | Table
