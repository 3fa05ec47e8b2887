"""Checks a program's outputs against those of the module's own code."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from autoq.capture.compiled import Compiler, Graph
from autoq.models.batches import relative_error

_CLOSE = 0.02
_DRAWS = 6


class _Dithered(nn.Module):
    def __init__(self, layer: nn.Module, random: torch.Generator) -> None:
        super().__init__()
        self.run, self.dither = layer.forward, partial(_dither, random)

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return self.run(*map(self.dither, args), **{name: self.dither(value) for name, value in kwargs.items()})


def _dither(random: torch.Generator, x: Any) -> Any:
    if not (isinstance(x, Tensor) and x.is_floating_point() and x.numel()):
        return x
    return x + (torch.rand(x.shape, generator=random) - 0.5).to(x.dtype) * (x.max() - x.min()) / 128


def _noisy_runs(graph: Graph, target: Compiler) -> Callable[[list[Tensor]], list[Tensor]]:
    """The captured steps one by one in torch, with each layer's input moved by up to a code."""
    random = torch.Generator().manual_seed(0)
    return target.stepwise(graph, {name: _Dithered(layer, random) for name, layer in target.layers.items()})


def agrees(
    found: Sequence[Tensor], expected: Sequence[Tensor], inputs: list[Tensor], graph: Graph, target: Compiler
) -> bool:
    """A last digit that differs can change a code, and that the next layer's codes. So where the outputs are far apart,
    the measure is how far rounding alone moves this model's."""
    if (error := relative_error(found, expected)) <= _CLOSE:
        return True
    noisy = _noisy_runs(graph, target)
    first = noisy(inputs)  # two noisy runs are compared, so that a wrong graph cannot excuse itself
    return any(error <= 2 * relative_error(noisy(inputs), first) for _ in range(_DRAWS))
