"""What a model holds besides parameters of fixed shape: extra state, loose tensors, and tensors that grow."""

import ast
import warnings
from collections.abc import Mapping
from typing import Any

from torch import Tensor, nn

from autoq.errors import InputError
from autoq.models.copies import loose_tensors
from autoq.models.values import decoded, encoded
from autoq.quant.builder import architecture_of
from autoq.quant.layers.base import QuantLayer


def _float_modules(model: nn.Module) -> dict[str, nn.Module]:
    return {name: module for name, module in model.named_modules() if not isinstance(module, QuantLayer)}


def _held(module: nn.Module) -> dict[str, Tensor]:
    """Its own tensors that are no parameters."""
    found = (vars(module) | module._buffers).items()
    return {key: item for key, item in found if isinstance(item, Tensor) and not isinstance(item, nn.Parameter)}


def describe(model: nn.Module, tensors: dict[str, Tensor]) -> dict[str, Any]:
    """For the manifest. The tensors that it names are added to `tensors`."""
    modules, settings, extra = _float_modules(model), architecture_of(model), {}
    for name, module in modules.items():
        if type(module).get_extra_state is not nn.Module.get_extra_state:
            try:
                extra[name] = encoded(module.get_extra_state(), f"{name}._extra_state", tensors)
            except TypeError as error:
                raise InputError(
                    f'model: the extra state of "{name or "the model"}" cannot be saved without pickle, since {error}'
                ) from None
    tensors |= (loose := loose_tensors(model))
    holders = {
        name: {
            "settings": settings.get(name, {}),
            "buffers": {key: key not in module._non_persistent_buffers_set for key in module._buffers},
            "shapes": {key: list(tensor.shape) for key, tensor in _held(module).items()},
        }
        for name, module in modules.items()
        if _held(module) or not (name and module._parameters)
    }
    return {"extra": extra, "loose": list(loose), "holders": holders}


def regrow(model: nn.Module, state: Mapping[str, Any], tensors: Mapping[str, Tensor]) -> set[str]:
    """A module whose tensors have grown, as a table of positions may, gets the saved ones and the numbers that go with
    them. Returns those modules' names."""
    grown = set()
    for name, module in _float_modules(model).items():
        saved, own = state["holders"].get(name), _held(module)
        if saved is None or saved["shapes"] == {key: list(tensor.shape) for key, tensor in own.items()}:
            continue
        grown.add(name)
        for key in own.keys() | saved["shapes"].keys():
            tensor = tensors.get(f"{name}.{key}".removeprefix("."))
            if key in saved["buffers"] and key not in vars(module):
                module.register_buffer(key, tensor, saved["buffers"][key])
            else:
                setattr(module, key, tensor)
        numbers = {key: text for key, text in saved["settings"].items() if text.lstrip("-").isdecimal()}
        vars(module).update({key: ast.literal_eval(text) for key, text in numbers.items()})
    return grown


def loose_replacements(model: nn.Module, state: Mapping[str, Any], tensors: Mapping[str, Tensor]) -> dict[Any, Any]:
    own, found = loose_tensors(model), dict[Any, Any]()
    for path in state["loose"]:
        if path not in own:
            if path.rpartition(".")[0] not in dict(model.named_modules()):
                warnings.warn(f'the saved tensor "{path}" has no place in this architecture', stacklevel=2)
        elif isinstance(own[path], nn.Parameter):
            found[own[path]] = nn.Parameter(tensors[path].clone(), own[path].requires_grad)
        else:
            found[own[path]] = tensors[path].clone()
    return found


def restore_extra(model: nn.Module, state: Mapping[str, Any], tensors: Mapping[str, Tensor]) -> None:
    for name, value in state["extra"].items():
        model.get_submodule(name).set_extra_state(decoded(value, tensors))
