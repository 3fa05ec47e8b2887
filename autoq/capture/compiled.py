"""All that a fused module needs of the tracer and the compiler: a graph for a call, and a program for a graph."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from torch import Tensor, nn

from autoq.capture.graph import Call, Graph, NotCaptured
from autoq.capture.layers import form_of
from autoq.capture.passes import optimized
from autoq.capture.passes.target import Target
from autoq.capture.program import Program
from autoq.capture.symbolic import settled
from autoq.capture.torch_steps import Miss
from autoq.capture.tracer import Tracer
from autoq.quant.kernels.engine import engine
from autoq.quant.layers.base import QuantLayer

__all__ = ["Graph", "Miss", "NotCaptured", "Program", "Tracer", "settled"]


@dataclass(frozen=True)
class Settings:
    """How a model is fused. The names are the whole model's."""

    layers: frozenset[str]
    int8_residuals: Sequence[str] = ()  # the modules within which a residual may stay in int8
    int8_attention: bool = False
    floats: bool = False  # what has no quantized layer is fused too


class Compiler:
    """Makes programs for the graphs of one module, with the layers that it has now."""

    def __init__(self, module: nn.Module, name: str, settings: Settings) -> None:
        parts = module.named_modules(prefix=name)
        self.layers = {part_name: part for part_name, part in parts if part_name in settings.layers}
        self._target = Target(self.layers, engine(), settings.int8_residuals, settings.int8_attention)

    @property
    def is_lossy(self) -> bool:
        """Whether its programs may round where the module's own code does not."""
        return bool(self._target.int8_residuals or self._target.int8_attention)

    def has_quantized_layer(self, graph: Graph) -> bool:
        return any(isinstance(self.layers[name], QuantLayer) for step in graph.steps for name in step.layers)

    def program(self, graph: Graph) -> Program:
        return Program(optimized(graph, self._target), self._target)

    def exact_program(self, graph: Graph) -> Program:
        """One that rounds only where the module's own code does."""
        target = replace(self._target, int8_residuals=(), int8_attention=False)
        return Program(optimized(graph, target), target)

    def stepwise(self, graph: Graph, layers: Mapping[str, nn.Module]) -> Program:
        """The captured steps one by one in torch, on other layers."""
        return Program(graph, Target(layers, None))


def fixed_widths(layers: Mapping[str, nn.Module]) -> set[tuple[int, int]]:
    """The axis and size of each layer's input channels. An input's axis that matches one gets no symbol."""
    geometries = [form.geometry for form in map(form_of, layers.values()) if form and form.geometry]
    return {(1 if geometry.dims else -1, geometry.inputs) for geometry in geometries}


def constants_of(graph: Graph) -> Iterable[Tensor]:
    """The tensors that it reads besides its inputs and its layers' own."""
    return graph.constants.values()


def serves_any_plan(graph: Graph) -> bool:
    """False if it decodes the weight of a quantized layer, and so is bound to that very layer."""
    return not any(isinstance(step, Call) and step.name == "weight" for step in graph.steps)


def facts_of(program: Program) -> dict[str, Any]:
    """For the report."""
    return {"native_calls": len(program.scripts), "between_them": dict(Counter(program.interruptions))}
