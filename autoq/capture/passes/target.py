"""What a graph is optimized for."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from torch import nn

from autoq.quant.kernels.engine import Engine


@dataclass(frozen=True)
class Target:
    layers: Mapping[str, nn.Module]
    library: Engine | None  # without one, layers still get their epilogues, and torch runs the rest
    int8_residuals: Sequence[str] = ()  # the modules within which a residual may stay in int8
    int8_attention: bool = False
