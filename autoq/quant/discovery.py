"""Finds a model's layers."""

from collections.abc import Container
from typing import Any

from torch import nn
from torch.nn.utils import parametrize
from torch.nn.utils.prune import BasePruningMethod
from torch.nn.utils.spectral_norm import SpectralNorm
from torch.nn.utils.weight_norm import WeightNorm

from autoq.errors import InputError
from autoq.models.copies import copy_of, loose_tensors, state_of
from autoq.models.tensor_forms import bytes_of
from autoq.quant.layers import HANDLERS
from autoq.quant.layers.attention import leave_nested_path
from autoq.quant.layers.base import Layer, LayerHandler, QuantLayer, inherit
from autoq.quant.layers.experts import Experts
from autoq.quant.layers.grafts import Graft
from autoq.quant.layers.registry import CONVERTERS, Convert
from autoq.quant.layers.subclasses import Wrapper
from autoq.quant.layers.transposed import Transposed

_HARMLESS_METHODS = {"__init__", "__repr__", "extra_repr", "reset_parameters", "__dict__", "__weakref__"}
_GRAFTS: tuple[type[Graft], ...] = Experts, Transposed, Wrapper
_LARGE = 2**20  # bytes; or else a hundredth of the model


def _settle_weights(module: nn.Module) -> None:
    """Replaces weights that are computed on every call by their values."""
    if parametrize.is_parametrized(module):
        values = {name: getattr(module, name).detach() for name in module.parametrizations}  # type: ignore[union-attr]
        # torch's own removal edits a class that the copy shares with the user's model.
        module.__class__ = parametrize.type_before_parametrizations(module)
        del module.parametrizations
        for name, value in values.items():
            module.register_parameter(name, nn.Parameter(value))
    for key, hook in list(module._forward_pre_hooks.items()):
        if isinstance(hook, WeightNorm | BasePruningMethod):
            hook.remove(module)
            del module._forward_pre_hooks[key]
        elif isinstance(hook, SpectralNorm):
            nn.utils.remove_spectral_norm(module, hook.name)


def _lookup(module: nn.Module) -> tuple[LayerHandler | Convert | None, str | None]:
    """What handles the module's nearest known class, and what a subclass changed that rules that out."""
    if isinstance(module, Graft):
        return None, None
    changed = ["forward"] if "forward" in vars(module) else []
    for cls in type(module).__mro__:
        own = next((handler for handler in HANDLERS if cls in handler.types), None)
        handler = CONVERTERS.get(cls) or CONVERTERS.get(f"{cls.__module__}.{cls.__qualname__}") or own
        if handler:
            return handler, f"{type(module).__name__} has its own {changed[0]}()" if changed else None
        if not cls.__module__.startswith("torch.nn.modules."):
            changed += [
                name for name, v in vars(cls).items() if hasattr(v, "__get__") and name not in _HARMLESS_METHODS
            ]
    return None, None


def is_known_layer(module: nn.Module) -> bool:
    """Whether it is a float layer that computes what its class is registered to."""
    handler, changed = _lookup(module)
    return handler is not None and not changed


def source_of(module: nn.Module) -> nn.Module:
    """The torch layer that computes the same, where a registered conversion gives one."""
    handler, changed = _lookup(module)
    return handler(module).eval() if handler and not changed and not isinstance(handler, LayerHandler) else module


def _refusal(handler: LayerHandler, source: nn.Module) -> str | None:
    weights = list(source.parameters(recurse=False))
    if any(nn.parameter.is_lazy(weight) or not weight.numel() for weight in weights):
        return "it has no weights"
    if not all(weight.is_floating_point() for weight in weights):
        return "its weights are not real floats"
    return handler.refusal(source)


def prepare(model: nn.Module, grafts: bool = True, whole: Container[str] = ()) -> nn.Module:
    """A copy on the same tensors, in which all that can be quantized is a layer of its own. It computes the same.

    The modules named in `whole` get no layers inside.
    """
    model, replacements = copy_of(model, share=True), {}
    for name, module in list(model.named_modules()):
        if isinstance(module, QuantLayer):
            raise InputError(f'model: layer "{name}" is already quantized; pass the float model')
        _settle_weights(module)
    for name, module in list(model.named_modules()):
        handler, changed = _lookup(module)
        may_graft = grafts and name not in whole
        for graft in _GRAFTS if may_graft and (changed or not handler) and "forward" not in vars(module) else ():
            if not isinstance(module, Graft) and graft.fits(module):
                graft.onto(module)
        if handler and not changed and not isinstance(handler, LayerHandler):
            converted = handler(module).eval()
            if not isinstance(_lookup(converted)[0], LayerHandler):
                inherit(converted, module, [*module._parameters, *module._buffers, *module._modules])
                replacements[module] = converted
        if isinstance(module, nn.TransformerEncoder):
            leave_nested_path(module)
        if isinstance(module, nn.TransformerEncoderLayer):
            module.activation_relu_or_gelu = 0  # rules out the fused float path, whatever its attention is
    return copy_of(model, True, replacements) if replacements else model


def find_layers(model: nn.Module) -> dict[str, Layer]:
    """The layers of a prepared model, each under its first name, with those that must stay in float."""
    layers: dict[str, Layer] = {}
    inside: set[nn.Module] = set()
    for name, module in model.named_modules():
        if module in inside:
            continue
        handler, reason = _lookup(source := source_of(module))
        if isinstance(handler, LayerHandler):
            reason = reason or _refusal(handler, source)
            layers[name] = Layer(name, module, source, None if reason else handler, reason)
        elif reason or (not module._modules and any(p.dim() > 1 for p in module.parameters())):
            reason = reason or f"autoq has no int8 form of {type(module).__name__}; see autoq.register_layer"
            layers[name] = Layer(name, module, module, None, reason)
        if name in layers:
            inside.update(module.modules())
    return layers


def outside_layers(model: nn.Module, layers: dict[str, Layer]) -> dict[str, str]:
    """The large float tensors that are no part of a layer, each with the reason why it stays so."""
    inside = {id(tensor) for layer in layers.values() for tensor in state_of(layer.module)}
    kinds: dict[str, dict[str, Any]] = {
        "it is a parameter that its module uses directly, not through a layer": dict(model.named_parameters()),
        "it is a buffer": dict(model.named_buffers()),
        "it is not registered as a parameter or a module": loose_tensors(model),
    }
    floats = [
        (name, tensor, reason)
        for reason, own in kinds.items()
        for name, tensor in own.items()
        if tensor.is_floating_point() and not nn.parameter.is_lazy(tensor)
    ]
    least = min(_LARGE, max(4096, sum(bytes_of(tensor) for _, tensor, _ in floats) / 100))
    return {name: reason for name, tensor, reason in floats if id(tensor) not in inside and bytes_of(tensor) >= least}
