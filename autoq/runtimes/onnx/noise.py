"""Estimates how much rounding a layer's input or output moves the model's outputs.

Rounding errors e are close to independent, so they move a random projection of the outputs by a variance of
sum(g² e²), where g is the projection's gradient. One backward pass gives g for every layer and for any grid.
"""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from autoq.models.batches import named_tensors, rows_of
from autoq.models.copies import copy_of, own_buffers
from autoq.quant.builder import Builder
from autoq.quant.layers.linear_handler import LinearHandler

_ROWS = 8
_VALUES = 2**14  # of one tensor in one call


@dataclass(frozen=True)
class Sample:
    """Some values of a tensor, with their channels and their g², which is scaled to stand for the whole tensor."""

    values: Tensor
    channels: Tensor
    weights: Tensor

    def through(self, gain: Tensor, shift: Tensor) -> "Sample":
        """Of `tensor * gain + shift`, which have a number for each channel."""
        gain, shift = gain[self.channels], shift[self.channels]
        weights = (self.weights / gain.square()).where(gain != 0, 0)
        return Sample(self.values * gain + shift, self.channels, weights)

    def noise(self, scale: Tensor | float, zero: Tensor | int, qmax: int) -> float:
        """What this grid adds to the outputs' squared relative error.

        `scale` and `zero` are one number, or one for each channel.
        """
        scale, zero = (torch.as_tensor(part).flatten() for part in (scale, zero))
        scale, zero = (part[self.channels] if len(part) > 1 else part for part in (scale, zero))
        rounded = (((self.values / scale).round() + zero).clamp(0, qmax) - zero) * scale
        return float((self.weights * (rounded - self.values).square()).sum())


class Samples:
    """By layer. A layer that no gradient reaches has none, and so the harm of rounding there is unknown."""

    def __init__(self, builder: Builder, batches: Sequence[Any]) -> None:
        self._random = torch.Generator().manual_seed(0)
        self._parts: dict[tuple[str, str], list[Sample]] = defaultdict(list)
        model = copy_of(builder.prepared, True, own_buffers(builder.prepared))
        for name, layer in builder.layers.items():
            if isinstance(layer.handler, LinearHandler):
                module, axis = model.get_submodule(name), 1 if layer.is_convolution else -1
                module.register_forward_pre_hook(partial(self._before, name, axis))
                module.register_forward_hook(partial(self._after, name, axis), prepend=True)
        rows = self._calls = 0
        with torch.inference_mode(False), torch.enable_grad():
            # Added to each watched tensor, so that asking for its gradient visits them all, and no parameter.
            self._nought = torch.zeros((), requires_grad=True)
            for batch in batches:
                try:
                    torch.autograd.grad(self._projection(builder.caller(model, batch)), self._nought)
                except RuntimeError:  # the model has no gradient
                    self._parts.clear()
                    return
                rows, self._calls = rows + rows_of(batch), self._calls + 1
                if rows >= _ROWS:
                    return

    def _projection(self, output: Any) -> Tensor:
        """Each output counts alike, whatever its scale."""
        total = torch.zeros(())
        for tensor in named_tensors(output).values():
            if tensor.requires_grad:
                finite = tensor.nan_to_num(0, 0, 0)
                signs = torch.empty(tensor.shape).bernoulli_(0.5, generator=self._random) * 2 - 1
                total = total + (finite * signs).sum() / finite.detach().norm().clamp(min=1e-30)
        return total

    def _watched(self, key: tuple[str, str], axis: int, tensor: Tensor) -> Tensor:
        if not tensor.numel():
            return tensor
        places = torch.randint(tensor.numel(), (_VALUES,), generator=self._random)
        index = torch.unravel_index(places, tensor.shape)
        values, share = tensor.detach()[index], _VALUES / tensor.numel()
        watched = tensor + self._nought
        watched.register_hook(
            lambda gradient: self._parts[key].append(Sample(values, index[axis], gradient[index].square() / share))
        )
        return watched

    def _before(self, name: str, axis: int, module: nn.Module, args: tuple) -> tuple | None:
        return (self._watched((name, "input"), axis, args[0]), *args[1:]) if args else None

    def _after(self, name: str, axis: int, module: nn.Module, args: tuple, output: Tensor) -> Tensor:
        return self._watched((name, "output"), axis, output)

    def of(self, layer: str, side: str) -> Sample | None:
        """`side` is "input" or "output"."""
        if not (parts := self._parts.get((layer, side))):
            return None
        return Sample(
            torch.cat([part.values for part in parts]),
            torch.cat([part.channels for part in parts]),
            torch.cat([part.weights for part in parts]) / self._calls,
        )
