"""Copies of a model in which every way to a part, be it a list, a bound method or a closure, leads into the copy."""

import copy
import itertools
import logging
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from functools import partial
from types import CellType, FunctionType, MethodType, ModuleType
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader, Dataset

from autoq.errors import InputError, one_line
from autoq.models.swapped import LazyWeight, SwappedLayer
from autoq.models.tensor_forms import is_plain

_HOOKS = "_forward_hooks", "_forward_pre_hooks"
_REGISTRIES = "_parameters", "_buffers", "_modules"
_NOT_ITS_OWN = frozenset([*vars(nn.Module()), "_autoq"])
_PLAIN = (bool, int, float, str, bytes, type(None))


def state_of(model: nn.Module) -> Iterator[Tensor]:
    return itertools.chain(model.parameters(), model.buffers())


def _cells(function: FunctionType) -> Iterator[tuple[str, Any]]:
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        with suppress(ValueError):  # it is empty
            yield name, cell.cell_contents


def _items(value: Any, objects: bool) -> Iterable[tuple[Any, Any]]:
    if isinstance(value, nn.Module):
        own = {name: item for name, item in vars(value).items() if name not in _NOT_ITS_OWN}
        return (own | {name: item for table in _REGISTRIES for name, item in vars(value)[table].items()}).items()
    if isinstance(value, Dataset | DataLoader):  # rows are no part of a model, and so are not saved with it
        return ()
    if isinstance(value, dict):
        return value.items()
    if isinstance(value, list | tuple):
        return enumerate(value)
    if isinstance(value, partial):
        return enumerate((value.func, value.args, value.keywords))
    if isinstance(value, MethodType):
        return [("self", value.__self__)]
    if isinstance(value, FunctionType):
        return [*_cells(value), ("defaults", value.__defaults__)]
    foreign = isinstance(value, type | ModuleType | Tensor | logging.Logger) or type(value).__module__[:6] == "autoq."
    return getattr(value, "__dict__", {}).items() if objects and not foreign else ()


def _reached(value: Any, path: str, seen: set[int], objects: bool = True) -> Iterator[tuple[str, Any]]:
    """All that `value` leads to. Of objects that are no modules, it enters only the first on a path."""
    for key, item in _items(value, objects):
        if type(item) not in _PLAIN and id(item) not in seen:
            seen.add(id(item))
            yield (own := f"{path}.{key}".removeprefix(".")), item
            inner = isinstance(item, nn.Module) or (objects and not _is_object(value))
            yield from _reached(item, own, seen, inner)


def _is_object(value: Any) -> bool:
    return not isinstance(value, nn.Module | dict | list | tuple | partial | MethodType | FunctionType)


def _unregistered(model: nn.Module) -> Iterator[tuple[str, Any]]:
    seen = set(map(id, itertools.chain(model.modules(), state_of(model))))
    for name, module in model.named_modules():
        if not isinstance(module, SwappedLayer):
            yield from _reached(module, name, seen)


def loose_tensors(model: nn.Module) -> dict[str, Tensor]:
    """Those that it holds but that its state dict leaves out, by the way to each."""
    found = {path: item for path, item in _unregistered(model) if isinstance(item, Tensor)}
    return {path: t for path, t in found.items() if not isinstance(t, LazyWeight)}


def _holds_parts(value: Any) -> bool:
    return any(isinstance(item, nn.Module | Tensor) for _, item in _reached([value], "", set()))


def _closure_twins(model: nn.Module, functions: Iterable[tuple[str, Any]], memo: dict[int, Any]) -> list[Any]:
    """deepcopy leaves functions as they are. This puts twins in `memo`; the calls returned then fill them in."""
    own, fills = set(map(id, model.modules())), []

    def fill(twin: FunctionType, function: FunctionType, moved: set[int]) -> None:
        for cell, old in zip(twin.__closure__ or (), function.__closure__ or (), strict=True):
            if cell is not old:
                cell.cell_contents = copy.deepcopy(old.cell_contents, memo)
        if function.__defaults__:
            twin.__defaults__ = tuple(copy.deepcopy(d, memo) if id(d) in moved else d for d in function.__defaults__)

    for path, function in functions:
        code, values = function.__code__, dict(_cells(function))
        if path and (named := [name for name in code.co_names if id(function.__globals__.get(name)) in own]):
            raise InputError(
                f'model: "{path}" reaches the model through the global "{named[0]}", so a copy would still run the '
                "original; reach it through self"
            )
        # A hook goes on reporting to whatever of the user's it writes into.
        held = [*values.values(), *(function.__defaults__ or ())]
        if moved := {id(value) for value in held if (_holds_parts(value) if path else id(value) in own)}:
            pairs = zip(code.co_freevars, function.__closure__ or (), strict=True)
            cells = tuple(CellType() if id(values.get(name)) in moved else cell for name, cell in pairs)
            twin = memo[id(function)] = FunctionType(code, function.__globals__, function.__name__, None, cells)
            twin.__kwdefaults__, twin.__dict__ = function.__kwdefaults__, dict(function.__dict__)
            fills.append(partial(fill, twin, function, moved))
    return fills


def _alias(tensor: Tensor) -> Tensor:
    """`.to()` changes a parameter in place, so each copy has its own, on the same memory."""
    return copy.copy(tensor) if type(tensor) is nn.Parameter and not tensor.is_inference() else tensor


def copy_of(model: nn.Module, share: bool = False, replacements: Mapping[Any, Any] | None = None) -> nn.Module:
    """A copy in eval mode, on the CPU. With `share`, it has its own modules but the same tensors' memory.

    `replacements` has modules or tensors of the model, and what takes their place. A module's hooks carry over.
    """
    if not isinstance(model, nn.Module) or isinstance(model, torch.jit.ScriptModule):
        raise InputError(f"model: expected an ordinary torch.nn.Module, found {type(model).__name__}")
    model, replacements = model._modules.get("_orig_mod") or model, replacements or {}  # torch.compile's wrapper
    memo: dict[int, Any] = {id(tensor): _alias(tensor) for tensor in state_of(model)} if share else {}
    # Copying a quantized layer would unpack its weight.
    memo |= {id(module): module for module in model.modules() if share and isinstance(module, SwappedLayer)}
    hooks = [hook for module in model.modules() for table in _HOOKS for hook in vars(module)[table].values()]
    # A hook that is a bound method must go on reporting to the user's own object.
    memo |= {id(hook): hook for hook in hooks if not isinstance(getattr(hook, "__self__", hook), nn.Module)}
    held = [*_unregistered(model), *(("", hook) for hook in hooks)]
    # weight_norm and pruning keep a computed tensor as an attribute, which deepcopy refuses.
    memo |= {id(item): item.detach() for _, item in held if isinstance(item, Tensor) and not item.is_leaf}
    # Nor can it copy a compressed sparse tensor.
    tensors = [*state_of(model), *(item for _, item in held if type(item) is Tensor)]
    memo |= {id(t): t.detach().clone() for t in tensors if type(t) is Tensor and t.layout is not torch.strided}
    memo |= (given := {id(old): new for old, new in replacements.items()})
    for _, item in held:
        if isinstance(item, MethodType) and hasattr(given.get(id(item.__self__)), item.__name__):
            memo[id(item)] = getattr(given[id(item.__self__)], item.__name__)
    fills = _closure_twins(model, [pair for pair in held if isinstance(pair[1], FunctionType)], memo)
    try:
        twin = copy.deepcopy(model, memo)
        for fill in fills:
            fill()
        for old, new in replacements.items():
            if isinstance(old, nn.Module):
                vars(new).update({table: copy.deepcopy(vars(old)[table], memo) for table in _HOOKS})
    except (TypeError, RuntimeError) as error:
        raise InputError(f"model: autoq works on a copy, and this one cannot be copied ({one_line(error)})") from error
    if not share and any(tensor.device.type not in ("cpu", "meta") for tensor in state_of(twin)):
        twin.cpu()
    return twin.eval()


def own_buffers(model: nn.Module) -> dict[Any, Any]:
    """Replacements for a copy that shares the parameters, and nothing that a call may write into."""
    return {buffer: buffer.clone() for buffer in model.buffers()}


def hollow(model: nn.Module) -> nn.Module:
    """Its architecture alone: each float tensor is NaN, and takes no memory."""

    def emptied(tensor: Tensor) -> Tensor:
        own = torch.full((), torch.nan, dtype=tensor.dtype).expand(tensor.shape)
        return nn.Parameter(own, tensor.requires_grad) if isinstance(tensor, nn.Parameter) else own

    tensors = [t for t in (*state_of(model), *loose_tensors(model).values()) if not nn.parameter.is_lazy(t)]
    return copy_of(model, True, {t: emptied(t) for t in tensors if t.is_floating_point() and is_plain(t)})
