"""The interface of a place where plans run."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable
from typing import Any, ClassVar

from torch import nn

from autoq.quant.builder import Builder
from autoq.quant.choice import Choice, Plan
from autoq.quant.layers.base import Layer


class Runtime(ABC):
    name: ClassVar[str]
    smoothing_costs: ClassVar[bool] = False  # it takes a pass of its own, apart from quantizing
    fuses: ClassVar[bool] = False  # its models run on the engine
    generates: ClassVar[bool] = False  # its models keep a key-value cache

    def __init__(self, builder: Builder) -> None:
        self.builder = builder
        self.options: dict[str, bool] = {}  # the whole-model switches worth searching, each with its default

    def start(self, calibration: Iterable[Any], example: Any) -> None:  # noqa: B027 (optional)
        """Called once, after calibration."""

    def add_generation_options(self) -> None:  # noqa: B027 (optional)
        """Called after `start`, if what is timed is generating tokens."""

    @abstractmethod
    def offers(self, layer: Layer, choice: Choice) -> bool:
        """Whether it runs this resolved choice correctly, on real kernels."""

    @abstractmethod
    def ranges(self) -> list[bool | str]:
        """The values of `reduce_range` to search by default."""

    def followers(self) -> dict[str, str]:
        """The tables that can be stored as a tied linear layer's weights, each with that layer."""
        return {}

    def kernels(self, layer: Layer, choice: Choice, fused: bool) -> list[str]:
        """Those worth timing, the preferred first: within a program, or for a layer that runs by itself."""
        return [self.name]

    @abstractmethod
    def layer_call(self, name: str, choice: Choice, kernel: str, args: tuple, kwargs: dict) -> Callable[[], Any]:
        """Runs this layer by itself, for timing."""

    @abstractmethod
    def build(self, plan: Plan) -> nn.Module: ...

    def deliver(self, plan: Plan) -> nn.Module:
        """Builds a model to hand over, with any checks that are too slow for every trial."""
        return self.build(plan)

    @abstractmethod
    def size(self, model: nn.Module) -> int:
        """In bytes, as saved."""
