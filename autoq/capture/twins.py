"""A twin is a copy of a module on the same tensors, whose layers are handed to a function. What it keeps is lost."""

import copy
from collections.abc import Callable, Mapping
from typing import Any

from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from autoq.capture.assumptions import PLAIN, is_same
from autoq.models.copies import state_of
from autoq.quant.layers.base import MODULE_STATE

CallLayer = Callable[..., Any]  # takes a layer's name, the layer, and the call's arguments


class _SharingTensors(TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is not Tensor.__deepcopy__:
            return func(*args, **(kwargs or {}))
        tensor, copies = args
        copies[id(tensor)] = tensor
        return tensor


class _LayerForward:
    def __init__(self, call_layer: CallLayer, name: str, layer: nn.Module) -> None:
        self._call_layer, self._name, self._layer = call_layer, name, layer

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self._call_layer(self._name, self._layer, *args, **kwargs)


def twin_of(
    module: nn.Module, layers: Mapping[str, nn.Module], call_layer: CallLayer
) -> tuple[nn.Module, dict[int, Any]]:
    """Also returns its parts, by the ids of the originals."""
    copies: dict[int, Any] = {id(tensor): tensor for tensor in state_of(module)}
    if record := vars(module).get("_autoq"):
        copies[id(record)] = record
    for name, layer in layers.items():  # copying a quantized layer would unpack its weight
        stand_in = copies[id(layer)] = object.__new__(type(layer))
        vars(stand_in).update(vars(layer), forward=_LayerForward(call_layer, name, layer))
        for key in MODULE_STATE:
            if isinstance(table := vars(layer).get(key), dict):
                vars(stand_in)[key] = copies[id(table)] = table.copy()
    with _SharingTensors():
        twin = copy.deepcopy(module, copies)
    return twin, copies


def is_still_twin(module: nn.Module, copies: Mapping[int, Any]) -> bool:
    """False if another thread has changed a setting of the module since, or if copying it changed one."""
    for part in module.modules():
        copied = vars(copies.get(id(part), part))
        if not all(is_same(copied.get(name), value) for name, value in vars(part).items() if type(value) in PLAIN):
            return False
    return True
