"""Copies a model and finds its layers."""

import copy
import itertools
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils import parametrize
from torch.nn.utils.prune import BasePruningMethod
from torch.nn.utils.spectral_norm import SpectralNorm
from torch.nn.utils.weight_norm import WeightNorm

from autoq.errors import InputError, one_line
from autoq.quant.layers import HANDLERS
from autoq.quant.layers.attention import leave_nested_path
from autoq.quant.layers.base import Layer, LayerHandler, QuantLayer, inherit
from autoq.quant.layers.registry import CONVERTERS, Convert

_HARMLESS_METHODS = {"__init__", "__repr__", "extra_repr", "reset_parameters", "__dict__", "__weakref__"}


def state_of(model: nn.Module) -> Iterator[Tensor]:
    return itertools.chain(model.parameters(), model.buffers())


def _alias(tensor: Tensor) -> Tensor:
    """`.to()` changes a parameter in place, so each copy has its own, on the same memory."""
    return copy.copy(tensor) if type(tensor) is nn.Parameter and not tensor.is_inference() else tensor


def copy_of(model: nn.Module, share: bool = False) -> nn.Module:
    """A copy in eval mode, on the CPU. With `share`, it has its own modules but the same tensors' memory."""
    if not isinstance(model, nn.Module) or isinstance(model, torch.jit.ScriptModule):
        raise InputError(f"model: expected an ordinary torch.nn.Module, found {type(model).__name__}")
    memo: dict[int, Any] = {id(tensor): _alias(tensor) for tensor in state_of(model)} if share else {}
    for module in model.modules():
        if share and isinstance(module, QuantLayer):
            memo[id(module)] = module  # copying one would unpack its weight
        # weight_norm and pruning keep a computed tensor as an attribute, which deepcopy refuses.
        memo |= {id(v): v.detach() for v in vars(module).values() if isinstance(v, Tensor) and not v.is_leaf}
        # A hook that is a bound method must go on reporting to the user's own object.
        hooks = (*module._forward_hooks.values(), *module._forward_pre_hooks.values())
        memo |= {id(hook): hook for hook in hooks if not isinstance(getattr(hook, "__self__", hook), nn.Module)}
    try:
        twin = copy.deepcopy(model, memo)
    except (TypeError, RuntimeError) as error:
        raise InputError(f"model: autoq works on a copy, and this one cannot be copied ({one_line(error)})") from error
    if not share and any(tensor.device.type not in ("cpu", "meta") for tensor in state_of(twin)):
        twin.cpu()
    return twin.eval()


def swap(model: nn.Module, replacements: Mapping[nn.Module, nn.Module]) -> nn.Module:
    """Replaces modules under every name they have."""
    for parent in list(model.modules()):
        for name, child in parent._modules.items():
            if child is not None and child in replacements:
                parent._modules[name] = replacements[child]
    return replacements.get(model, model)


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


def prepare(model: nn.Module) -> nn.Module:
    """Rewrites a copy, in place, so that all that can be quantized is a layer of its own. It computes the same."""
    replacements = {}
    for name, module in list(model.named_modules()):
        if isinstance(module, QuantLayer):
            raise InputError(f'model: layer "{name}" is already quantized; pass the float model')
        _settle_weights(module)
    for module in model.modules():
        handler, changed = _lookup(module)
        if handler and not changed and not isinstance(handler, LayerHandler):
            converted = handler(module).eval()
            if not isinstance(_lookup(converted)[0], LayerHandler):
                inherit(converted, module, [*module._parameters, *module._buffers, *module._modules])
                replacements[module] = converted
        if isinstance(module, nn.TransformerEncoder):
            leave_nested_path(module)
        if isinstance(module, nn.TransformerEncoderLayer):
            module.activation_relu_or_gelu = 0  # rules out the fused float path, whatever its attention is
    return swap(model, replacements)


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
