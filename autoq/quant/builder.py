"""Builds quantized models from plans."""

import os
import shutil
import warnings
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Any, NoReturn

import torch
from torch import nn

from autoq.errors import InputError, nearest
from autoq.quant.batches import Caller, Forward
from autoq.quant.calibration.calibration import Calibration, Rewrites, relative_error
from autoq.quant.choice import SKIP, Choice, Plan
from autoq.quant.discovery import copy_of, find_layers, prepare, state_of, swap
from autoq.quant.fusion import float_attention
from autoq.quant.fusion.capture import Step
from autoq.quant.fusion.program import Program
from autoq.quant.layers.base import Layer
from autoq.quant.layers.int8 import Int8Linear
from autoq.quant.layers.linear import QuantLinear

UNREACHED = "calibration never ran it"


@dataclass(frozen=True)
class Record:
    """How a model was built. It rides on the model, as `_autoq`."""

    plan: Plan
    rewrites: Rewrites
    architecture: dict[str, Any]
    source: dict[str, Any] | None = None  # how to make the float architecture again


def record_of(model: nn.Module) -> Record:
    record = getattr(model, "_autoq", None)
    if not isinstance(record, Record):
        raise InputError(f"this {type(model).__name__} did not come from autoq.quantize, autoq.load or a Tuner")
    return record


def amend(model: nn.Module, **changes: Any) -> None:
    vars(model)["_autoq"] = replace(record_of(model), **changes)


def plan_of(model: nn.Module) -> Plan:
    """The plan that a quantized model runs. Layers in float have mode "skip", and their reason in `plan.reasons`."""
    return record_of(model).plan


def architecture_of(model: nn.Module) -> dict[str, Any]:
    """The settings that change what a model computes but not its tensors' shapes: strides, heads, activations."""
    found = {}
    for name, module in model.named_modules():
        if "Dropout" in type(module).__name__:
            continue
        settings: dict[str, Any] = {} if module._modules else {"class": type(module).__name__}
        for key, value in vars(module).items():
            numbers = value if isinstance(value, tuple) else (value,)
            plain = key in ("padding", "padding_mode", "mode") or all(type(v) in (bool, int, float) for v in numbers)
            if plain and not key.startswith("_") and key not in ("training", "inplace") and "drop" not in key:
                settings[key] = repr(value)
        found[name] = settings
    return found


def _refuse_save_pretrained(*args: Any, **kwargs: Any) -> NoReturn:
    raise InputError("save_pretrained would write a model that cannot be read back; use autoq.save(model, path)")


def assemble(
    prepared: nn.Module, built: Mapping[str, nn.Module], programs: Mapping[str, list[Step]], record: Record
) -> nn.Module:
    """A copy of `prepared`, on the same float tensors, with the built layers in place and the rewrites applied."""
    twin = copy_of(prepared, share=True)
    model = swap(twin, {twin.get_submodule(name): layer for name, layer in built.items()})
    for layer in built.values():
        if isinstance(layer, QuantLinear):
            layer.channels_last = record.rewrites.channels_last
    for first, *others in record.rewrites.shared:
        leader = built.get(first)
        for other in map(built.get, others):
            if isinstance(leader, Int8Linear) and isinstance(other, Int8Linear):
                alike = leader.geometry.dims == other.geometry.dims and other.geometry.pads_plainly
                if alike and leader.quantizer.same_as(other.quantizer):
                    leader.outboxes.append(other.inbox)
    options = record.plan.options
    attends = record.rewrites.attention and float_attention.is_fast()
    for name in record.rewrites.captured:
        module = model.get_submodule(name)
        if any(isinstance(part, QuantLinear) for part in module.modules()):
            module.forward = Program(module, programs[name], options.get("int8_residuals", True), bool(attends))
    for module in map(model.get_submodule, record.rewrites.attention if attends and built else ()):
        vars(module).setdefault("forward", float_attention.Attending(module))
    if hasattr(model, "save_pretrained"):
        vars(model)["save_pretrained"] = _refuse_save_pretrained
    vars(model)["_autoq"] = record
    if options.get("compile"):
        if shutil.which(os.environ.get("CXX", "g++")):
            model.compile()
        else:
            warnings.warn("the model runs uncompiled: torch.compile needs a C++ compiler", stacklevel=2)
    return model


class Builder:
    """Calibrates once, then builds any number of models, which share their float tensors and packed weights."""

    def __init__(self, model: nn.Module, caller: Caller) -> None:
        self.caller = caller
        self.float_model = copy_of(model)
        self.prepared = prepare(copy_of(self.float_model, share=True))
        self.layers = find_layers(self.prepared)
        for name, layer in self.layers.items():
            if layer.handler and not all(p.sum().isfinite() or p.isfinite().all() for p in layer.source.parameters()):
                self.layers[name] = replace(layer, handler=None, reason="its weights hold NaN or infinity")
        self.architecture = architecture_of(self.prepared)
        self.calibration = Calibration(self.prepared, self.layers, caller)
        self.caches: dict[str, dict[Any, Any]] = {name: {} for name in self.layers}

    @torch.no_grad()
    def calibrate(self, batches: Iterable[Any], observers: Collection[str]) -> None:
        self.calibration.calibrate(batches, observers)
        for name, layer in self.layers.items():
            if layer.handler and layer.module is not layer.source and name in self.calibration.called:
                self._check_conversion(layer)

    def _check_conversion(self, layer: Layer) -> None:
        statistics = self.calibration.statistics.get(layer.name)
        if statistics and statistics.count and not statistics.geometry.dims:
            x = statistics.sample[:4, :, 0].to(layer.source.weight.dtype)
            if relative_error(layer.source(x), layer.module.forward(x)) > 1e-2:
                raise InputError(
                    f'layer "{layer.name}": what register_layer converts {layer.type} to computes something else'
                )

    def expand(self, plan: Plan | Mapping[str, Choice] | Choice) -> Plan:
        """A resolved choice for every layer. A second name for a layer, or an attention module's, is understood."""
        given = (
            plan
            if isinstance(plan, Plan)
            else Plan(dict.fromkeys(self.layers, plan) if isinstance(plan, Choice) else plan)
        )
        named = {layer.module: name for name, layer in self.layers.items()}
        modules = dict(self.prepared.named_modules(remove_duplicate=False))
        wanted: dict[str, Choice] = {}
        for name in sorted(given, key=len):  # a layer's own entry overrides its parent's
            parts = [named[part] for part in modules[name].modules() if part in named] if name in modules else []
            if not parts:
                raise InputError(f'plan: "{name}" is not a layer of this model{nearest(name, self.layers)}')
            wanted |= dict.fromkeys(parts, given[name])
        choices, reasons = {}, {}
        for name, layer in self.layers.items():
            choices[name] = layer.handler.resolve(layer, wanted.get(name, SKIP)) if layer.handler else SKIP
            if choices[name] == SKIP:
                reasons[name] = layer.reason or given.reasons.get(name) or "the plan skips it"
        return Plan(choices, given.options, reasons, given.kernels)

    def layer(self, name: str, choice: Choice, kernel: str | None = None) -> nn.Module:
        layer = self.layers[name]
        if layer.handler is None or (
            choice == SKIP and (kernel or "torch") not in layer.handler.kernels(layer, SKIP)[1:]
        ):
            return layer.module
        built = layer.handler.blank(layer, choice, kernel)
        layer.handler.fill(built, layer, self.calibration.statistics.get(name), self.caches[name])
        return built

    @torch.no_grad()
    def build(self, plan: Plan) -> nn.Module:
        """`plan` is expanded. A layer whose choice needs statistics that it lacks stays in float."""
        choices, reasons = dict(plan), dict(plan.reasons)
        for name, choice in plan.items():
            statistics = self.calibration.statistics.get(name)
            if needs_calibration(choice) and not (statistics and statistics.count):
                choices[name], reasons[name] = SKIP, UNREACHED
        layers = {name: self.layer(name, choice, plan.kernels.get(name)) for name, choice in choices.items()}
        built = {name: layer for name, layer in layers.items() if layer is not self.layers[name].module}
        plan = Plan(choices, plan.options, reasons, {name: str(layer.kernel) for name, layer in built.items()})
        return assemble(
            self.prepared, built, self.calibration.programs, Record(plan, self.calibration.rewrites, self.architecture)
        )

    @torch.no_grad()
    def deliver(self, plan: Plan) -> nn.Module:
        """Builds a model to hand over: each fused part is checked against the same part unfused."""
        model = self.build(plan)
        record = record_of(model)
        fused = [name for name in record.rewrites.captured if isinstance(model.get_submodule(name).forward, Program)]
        for name, x in (self.calibration.inputs_of(fused) if fused else {}).items():
            module, expected = model.get_submodule(name), self.prepared.get_submodule(name).forward(x.clone())
            plain = relative_error(type(module).forward(module, x.clone()), expected)
            # Rounding differs between the two, and adding residuals in int8 is meant to cost a little.
            if not relative_error(module.forward(x.clone()), expected) <= 3 * plain + 0.02:
                warnings.warn(f'"{name or "the model"}" runs unfused: fusing it changed its output', stacklevel=2)
                del module.forward
                fused.remove(name)
        amend(model, rewrites=replace(record.rewrites, captured=fused))
        return model


def needs_calibration(choice: Choice) -> bool:
    return choice.mode == "static" or choice.smooth is not None


def quantize(
    model: nn.Module,
    plan: Plan | Mapping[str, Choice] | Choice,
    calibration: Iterable[Any] | None = None,
    *,
    forward: Forward | None = None,
) -> nn.Module:
    """A quantized copy of `model`, by a Plan or by one Choice for every layer.

    Static ranges and smoothing need `calibration`; with it, any mode also gets bias correction and fusion.
    """
    with torch.random.fork_rng(devices=[]), torch.inference_mode(False):
        builder = Builder(model, Caller(forward))
        expanded = builder.expand(plan)
        if calibration is not None:
            builder.calibrate(calibration, {choice.observer for choice in expanded.values() if choice.observer})
        elif needing := [name for name, choice in expanded.items() if needs_calibration(choice)]:
            raise InputError(f'layer "{needing[0]}" is to be {expanded[needing[0]]}, which needs calibration batches')
        quantized = builder.deliver(expanded)
    reasons = plan_of(quantized).reasons
    if refused := [name for name, reason in reasons.items() if reason == UNREACHED or builder.layers[name].reason]:
        listed = "; ".join(f'"{name}" ({reasons[name]})' for name in refused[:5])
        warnings.warn(f"{len(refused)} layers stay in float: {listed}. See autoq.plan_of(model).reasons", stacklevel=2)
    return quantized


def size_of(model: nn.Module) -> int:
    """The bytes of a model's tensors, with shared ones counted once."""
    return sum({tensor.data_ptr(): tensor.nbytes for tensor in state_of(model)}.values())
