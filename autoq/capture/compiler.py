"""Compiles a module's recordings for its present layers, and says what came of that."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from torch import nn

from autoq.capture.constants import executor_for
from autoq.capture.errors import NotCaptured
from autoq.capture.executor import Executor
from autoq.capture.layers import LayerDescriptions, form_of
from autoq.capture.recurrent import RECURRENT, native_parts
from autoq.capture.tracer import Recording
from autoq.capture.values import Externals
from autoq.engine.ir.native_ops import Linear
from autoq.engine.ir.ops import Elementwise, Op, Opaque
from autoq.engine.passes import optimized
from autoq.engine.passes.target import Target
from autoq.quant.discovery import is_known_layer
from autoq.quant.kernels.engine import engine
from autoq.quant.layers.base import QuantLayer


@dataclass(frozen=True)
class Settings:
    """How a model is fused. The names are the whole model's."""

    layers: frozenset[str]
    int8_residuals: Sequence[str] = ()  # the modules within which a residual may stay in int8
    int8_attention: bool = False
    floats: bool = False  # what has no quantized layer is fused too
    int8_cache: bool = False
    encoders: Sequence[str] = ()  # the modules that `int8_cache` leaves alone

    def of_part(self, prefix: str) -> "Settings":
        """For the part whose names start with this prefix, as a model of its own."""

        def inside(scopes: Iterable[str]) -> list[str]:
            overlapping = (scope for scope in scopes if scope.startswith(prefix) or prefix.startswith(scope))
            return [scope[len(prefix) :] for scope in overlapping]

        layers = frozenset(name.removeprefix(prefix) for name in self.layers if name.startswith(prefix))
        return replace(self, layers=layers, int8_residuals=inside(self.int8_residuals), encoders=inside(self.encoders))

    def under(self, prefix: str) -> "Settings":
        """For a module that holds the model, and so has this prefix, such as "model.", before each name."""
        return replace(
            self,
            layers=frozenset(prefix + name for name in self.layers),
            int8_residuals=[prefix + scope for scope in self.int8_residuals],
            encoders=[prefix + scope for scope in self.encoders],
        )


def _is_layer(name: str, part: nn.Module) -> bool:
    """Anything else that has been put in a layer's place is traced as an ordinary module."""
    if not isinstance(part, QuantLayer):
        return is_known_layer(part)
    overrides = form_of(part) is not None and not type(part).forward.__module__.startswith("autoq.")
    if overrides or "forward" in vars(part):
        raise NotCaptured(f'the forward of its layer "{name}" has been replaced')
    return True


class Compiler:
    """Makes programs for the graphs of one module, with the layers that it has now."""

    def __init__(self, module: nn.Module, name: str, settings: Settings) -> None:
        parts = module.named_modules(prefix=name)
        self.layers = {key: part for key, part in parts if key in settings.layers and _is_layer(key, part)}
        self._settings = settings
        self._engine = engine()

    @cached_property
    def _described(self) -> LayerDescriptions:
        return LayerDescriptions(self.layers | native_parts(self.layers), self._engine)

    @property
    def _target(self) -> Target:
        settings = self._settings
        return Target(
            layers=self._described.layers,
            native=bool(self._engine),
            int8_residuals=settings.int8_residuals,
            int8_attention=settings.int8_attention,
            int8_cache=settings.int8_cache,
            encoders=settings.encoders,
        )

    @property
    def is_lossy(self) -> bool:
        """Whether its programs may round where the module's own code does not."""
        return bool(self._settings.int8_residuals or self._settings.int8_attention or self._settings.int8_cache)

    def has_quantized_layer(self, recording: Recording) -> bool:
        return any(isinstance(self.layers[name], QuantLayer) for op in recording.graph.ops for name in op.layers)

    def _compiled(self, recording: Recording, target: Target) -> Executor:
        externals = Externals({**recording.weights, **self._described.weights}, recording.foreign, self.layers)
        return executor_for(optimized(recording.graph, target), externals, self._engine)

    def program(self, recording: Recording) -> Executor:
        return self._compiled(recording, self._target)

    def exact_program(self, recording: Recording) -> Executor:
        """One that rounds only where the module's own code does."""
        exact = replace(self._target, int8_residuals=(), int8_attention=False, int8_cache=False)
        return self._compiled(recording, exact)


def fixed_widths(layers: Mapping[str, nn.Module]) -> set[tuple[int, int]]:
    """The axis and size of each layer's input channels. An input's axis that matches one gets no symbol."""
    geometries = [form.geometry for form in map(form_of, layers.values()) if form and not form.is_table]
    widths = {(1 if geometry.dims else -1, geometry.inputs) for geometry in geometries}
    return widths | {(-1, layer.input_size) for layer in layers.values() if isinstance(layer, RECURRENT)}


def name_in_report(op: Op, layers: Mapping[str, nn.Module]) -> str:
    if isinstance(op, Linear):
        return f"{op.layer.torch_kernel} kernel"
    if op.layers:
        return type(layers[op.layers[0]]).__name__
    if isinstance(op, Opaque | Elementwise):
        return str(op.function).partition("#")[0]
    return type(op).__name__.lower()


def facts_of(executor: Executor) -> dict[str, Any]:
    """For the report."""
    program = executor.program
    between = Counter(name_in_report(op, executor.externals.layers) for op in program.interruptions)
    return {"native_calls": len(program.native_calls), "between_them": dict(between)}
