"""Builds quantized models from plans."""

import math
import os
import shutil
import warnings
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NoReturn

import torch
from torch import nn

from autoq.capture import fused
from autoq.capture.compiler import Settings
from autoq.capture.generation.generate import companions_of
from autoq.errors import InputError, nearest
from autoq.models.batches import relative_error
from autoq.models.borrowing import may_share, memory_of, return_memory
from autoq.models.caller import Caller, Forward
from autoq.models.checksums import weights_checksum
from autoq.models.copies import copy_of, loose_tensors, own_buffers, state_of
from autoq.models.sources import described
from autoq.models.tensor_forms import dense_parts
from autoq.models.transformers.companions import processor_of
from autoq.models.transformers.decoding import encoders_in
from autoq.quant.calibrator import Calibration
from autoq.quant.choice import SKIP, Choice, Plan, is_float, to_gather_for
from autoq.quant.discovery import find_layers, outside_layers, prepare
from autoq.quant.layers.base import Layer, QuantLayer
from autoq.quant.layers.grafts import Graft
from autoq.quant.layers.int8 import Int8Linear
from autoq.quant.layers.linear import QuantLinear
from autoq.quant.ties import borrowed, share_codes, tied

UNREACHED = "calibration never ran it"
NO_SMALLER = "quantizing would make it bigger"


@dataclass(frozen=True)
class Rewrites:
    """Where speed-ups that change a model's behaviour apply. They are saved with it."""

    captured: Sequence[str] = ("",)  # the modules within which `int8_residuals` applies
    channels_last: bool = False
    grafts: bool = True  # experts, transposed convolutions and wrapping subclasses have layers inside


@dataclass(frozen=True)
class Record:
    """How a model was built. It rides on the model, as `_autoq`."""

    plan: Plan
    rewrites: Rewrites
    architecture: dict[str, Any]
    source: dict[str, Any] | None = None  # how to make the float architecture again
    evidence: dict[str, Any] | None = None  # checksums of the weights and data that it was made from
    files: Mapping[str, bytes] = field(default_factory=dict)  # that are saved beside it, such as its tokenizer's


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
    prepared: nn.Module,
    layers: Mapping[str, Layer],
    built: Mapping[str, nn.Module],
    record: Record,
    shared: fused.Captures | None = None,
    tensors: Mapping[Any, Any] | None = None,
    *,
    fuse: bool = True,
) -> nn.Module:
    """A copy of `prepared`, on the same float tensors but for `tensors`, with the built layers in place.

    With `shared` it is a model for measuring only. A plan that is all float is fused then, or with `fused_float`.
    """
    model = copy_of(prepared, True, {**(tensors or {}), **{prepared.get_submodule(n): own for n, own in built.items()}})
    for layer in built.values():
        if isinstance(layer, QuantLinear):
            layer.channels_last = record.rewrites.channels_last
    options, names = record.plan.options, frozenset(name for name, layer in layers.items() if layer.handler)
    scopes = [f"{name}." * bool(name) for name in record.rewrites.captured if options.get("int8_residuals", True)]
    floats = is_float(record.plan) and (shared is not None or options.get("fused_float", False))
    if fuse and (built or floats):
        settings = Settings(names, scopes, options.get("int8_attention", False), floats)
        if options.get("int8_cache"):
            settings = replace(settings, int8_cache=True, encoders=[f"{name}." for name in encoders_in(model)])
        fused.fuse(model, settings, shared, companions_of)
    for part in model.modules():
        if hasattr(part, "save_pretrained") and (
            part is model or any(isinstance(inner, QuantLayer | Graft) for inner in part.modules())
        ):
            vars(part)["save_pretrained"] = _refuse_save_pretrained
    vars(model)["_autoq"] = record
    if options.get("compile"):
        if shutil.which(os.environ.get("CXX", "g++")):
            model.compile()
        else:
            warnings.warn("the model runs uncompiled: torch.compile needs a C++ compiler", stacklevel=2)
    return model


class Builder:
    """Calibrates once, then builds any number of models, which share their float tensors and packed weights."""

    def __init__(self, model: nn.Module, caller: Caller, example: Any = None) -> None:
        """With an `example` to try, the model's parameters may need no copy until a model is handed over."""
        self.caller = caller
        shares = example is not None and may_share(model, lambda twin: caller(twin, example))
        self._borrowed = memory_of(model) if shares else set()
        self.float_model = copy_of(model, shares, own_buffers(model) if shares else None)
        # No call is ever made to these two, so they keep no state from one.
        self.untouched = copy_of(self.float_model, True, own_buffers(self.float_model))
        self._template = prepare(self.untouched)
        self.prepared = copy_of(self._template, True, own_buffers(self._template))
        self.layers = find_layers(self.prepared)
        for name, layer in self.layers.items():
            if layer.handler and not all(p.sum().isfinite() or p.isfinite().all() for p in layer.source.parameters()):
                self.layers[name] = replace(layer, handler=None, reason="its weights hold NaN or infinity")
        self.architecture = architecture_of(self.prepared)
        self.calibration = Calibration(self.prepared, self.layers, caller)
        self.caches: dict[str, dict[Any, Any]] = {name: {} for name in self.layers}
        self.outside_layers = outside_layers(self.prepared, self.layers)
        self.ties = tied(self.layers)
        for names in self.ties:
            tables = [name for name in names if not isinstance(self.layers[name].source, nn.Linear)]
            self.caches |= dict.fromkeys(tables, self.caches[tables[0]])
        self._captures: fused.Captures = {}

    def is_reached(self, name: str) -> bool:
        """By calibration, if there was any. A table that is tied to a layer that ran goes with it."""
        others = [] if self.calibration.statistics.get(name) else [n for own in self.ties if name in own for n in own]
        return self.calibration.example is None or not self.calibration.called.isdisjoint([name, *others])

    @torch.no_grad()
    def calibrate(self, batches: Iterable[Any], observers: Collection[str]) -> None:
        self.calibration.calibrate(batches, observers)
        for name, layer in self.layers.items():
            if layer.handler and layer.module is not layer.source and name in self.calibration.called:
                self._check_conversion(layer)

    def _check_conversion(self, layer: Layer) -> None:
        statistics = self.calibration.statistics.get(layer.name)
        if statistics and statistics.count and not statistics.geometry.dims:
            x = statistics.sample.values[:4].to(layer.source.weight.dtype)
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
            module = modules.get(name, modules.get(name.removeprefix("_orig_mod.")))
            parts = [] if module is None else [named[part] for part in module.modules() if part in named]
            if not parts:
                raise InputError(f'plan: "{name}" is not a layer of this model{nearest(name, self.layers)}')
            wanted |= dict.fromkeys(parts, given[name])
        choices, reasons = {}, {}
        for name, layer in self.layers.items():
            choices[name] = layer.handler.resolve(layer, wanted.get(name, SKIP)) if layer.handler else SKIP
            if choices[name] == SKIP:
                unasked = NO_SMALLER if wanted.get(name, SKIP).mode != "skip" else None
                reasons[name] = layer.reason or unasked or given.reasons.get(name) or "the plan skips it"
        return Plan(choices, given.options, reasons, given.kernels)

    def layer(self, name: str, choice: Choice, kernel: str | None = None) -> nn.Module:
        layer = self.layers[name]
        if layer.handler is None or (
            choice == SKIP and (kernel or "torch") not in layer.handler.kernels(layer, SKIP)[1:]
        ):
            return layer.module
        built = layer.handler.blank(layer, choice, kernel)
        with torch.autocast("cpu", enabled=False):  # a caller's is meant for the model, and not for its rounding
            layer.handler.fill(built, layer, self.calibration.statistics.get(name), self.caches[name])
        return built

    @torch.no_grad()
    def build(self, plan: Plan, trial: bool = False, *, fuse: bool = True) -> nn.Module:
        """`plan` is expanded. A layer whose choice needs statistics that it lacks stays in float.

        Trials share their captures. A model to hand over makes and checks its own.
        """
        choices, reasons = dict(plan), dict(plan.reasons)
        for name, choice in plan.items():
            statistics = self.calibration.statistics.get(name)
            if needs_calibration(choice) and not (statistics and statistics.count):
                choices[name], reasons[name] = SKIP, UNREACHED
        layers = {name: self.layer(name, choice, plan.kernels.get(name)) for name, choice in choices.items()}
        built = {name: layer for name, layer in layers.items() if layer is not self.layers[name].module}
        for names in self.ties if plan.options.get("shared_tables", True) else ():
            share_codes([layers[name] for name in names], self.caches[names[0]])
        kernels = {name: str(layer.kernel) for name, layer in built.items()}
        plan = Plan(choices, plan.options, reasons | self.outside_layers, kernels)
        record = Record(plan, Rewrites(channels_last=self.calibration.channels_last), self.architecture)
        if trial:
            return assemble(self.prepared, self.layers, built, record, self._captures, fuse=fuse)
        model = assemble(self._template, self.layers, built, record, tensors=own_buffers(self._template), fuse=fuse)
        return_memory(model, self._borrowed)
        return model


def needs_calibration(choice: Choice) -> bool:
    return choice.mode == "static" or choice.smooth is not None or choice.rounding == "gptq"


def quantize(
    model: nn.Module,
    plan: Plan | Mapping[str, Choice] | Choice,
    calibration: Iterable[Any] | None = None,
    *,
    forward: Forward | None = None,
    fuse: bool = True,
) -> nn.Module:
    """A quantized copy of `model`, by a Plan or by one Choice for every layer.

    Static ranges, smoothing and GPTQ need `calibration`; with it, any mode also gets bias correction.
    With `fuse=False` only the layers are swapped: nothing is captured, and the model's own code runs around them.
    """
    with torch.random.fork_rng(devices=[]), torch.inference_mode(False):
        builder = Builder(model, caller := Caller(forward).for_model(model))
        expanded = builder.expand(plan)
        if calibration is not None:
            batches = (caller.prepared(model, batch) for batch in calibration)
            builder.calibrate(batches, to_gather_for(expanded))
        elif needing := [name for name, choice in expanded.items() if needs_calibration(choice)]:
            raise InputError(f'layer "{needing[0]}" is to be {expanded[needing[0]]}, which needs calibration batches')
        quantized = builder.build(expanded, fuse=fuse)
    source, files = described(builder.untouched, processor_of(builder.untouched))
    amend(quantized, source=source, files=files, evidence={"weights": weights_checksum(builder.untouched)})
    reasons = plan_of(quantized).reasons
    known = builder.layers
    if refused := [n for n, why in reasons.items() if why == UNREACHED or (n in known and known[n].reason)]:
        listed = "; ".join(f'"{name}" ({reasons[name]})' for name in refused[:5])
        warnings.warn(f"{len(refused)} layers stay in float: {listed}. See autoq.plan_of(model).reasons", stacklevel=2)
    return quantized


def size_of(model: nn.Module) -> int:
    """The bytes of a model's tensors as they are saved, with shared ones counted once."""
    packed = sum(math.prod(part.geometry.stored_shape) for part in model.modules() if isinstance(part, Int8Linear))
    parts = [
        part for tensor in (*state_of(model), *loose_tensors(model).values()) for part in dense_parts(tensor).values()
    ]
    sizes = {part.data_ptr(): part.nbytes for part in parts}
    return packed + sum((sizes | {table.qweight.data_ptr(): 0 for table in borrowed(model)}).values())
