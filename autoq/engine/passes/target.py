"""What a graph is compiled for."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from autoq.engine.ir.layers import Layer


@dataclass(frozen=True)
class Target:
    layers: Mapping[str, Layer] = field(default_factory=dict)  # any other layer runs its own code
    native: bool = True  # without native code, layers still get their epilogues, and torch runs the rest
    int8_residuals: Sequence[str] = ()  # the modules within which a residual may stay in int8
    int8_attention: bool = False
    int8_cache: bool = False  # attention rounds its keys and values to 8 bits, whether or not this graph caches them
    encoders: Sequence[str] = ()  # the modules whose attention never has a cache, and so is not rounded
