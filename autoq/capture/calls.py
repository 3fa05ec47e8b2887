"""One call of a module: its arguments, and whether anything is watching it."""

import operator
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import lru_cache
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from autoq import torch_private
from autoq.capture.counters import Counters
from autoq.capture.errors import NotCaptured
from autoq.capture.trees import Spec, Tree
from autoq.models.swapped import SwappedLayer, is_capturing
from autoq.quant.discovery import find_layers
from autoq.quant.kernels.memory import has_memory
from autoq.quant.layers.attention import zero_padding

HAS_HOOKS = "it has hooks inside"

_COLLECTING = "transformers.utils.output_capturing"  # its hooks stay for good, and are idle unless a caller asks
_UNFUSED = ContextVar("unfused", default=False)
_MOST_LAYOUTS = 1024
_SHAPE, _DTYPE, _REQUIRES_GRAD = map(operator.attrgetter, ("shape", "dtype", "requires_grad"))


class Layout(NamedTuple):
    """All of a tensor's shape and strides but how large they are."""

    is_contiguous: bool
    sizes: tuple[int, ...]  # 0, 1, or 2 for many
    order: tuple[int, ...]  # of the axes that have many items and are not broadcast, outermost in memory first
    is_dense: bool  # there are no gaps between its items


@lru_cache(maxsize=_MOST_LAYOUTS)
def _layout(shape: torch.Size, strides: tuple[int, ...]) -> Layout:
    if 0 in shape:
        raise NotCaptured("it is given an empty tensor")
    long_axes = [axis for axis, size in enumerate(shape) if size > 1]
    order = sorted((axis for axis in long_axes if strides[axis]), key=lambda axis: -strides[axis])
    is_dense, dense_stride = True, 1
    for axis in reversed(order):
        is_dense = is_dense and strides[axis] == dense_stride
        dense_stride *= shape[axis]
    return Layout(is_dense and order == long_axes, tuple(min(size, 2) for size in shape), tuple(order), is_dense)


class Kind(NamedTuple):
    """Of a call. Its first fields have an entry for each tensor."""

    are_contiguous: list[bool]
    dtypes: list[torch.dtype]
    ranks: list[int]
    types: list[type]
    require_grad: list[bool]
    has_gradients: bool
    default_dtype: torch.dtype
    spec: Spec
    fine_print: list[Any]

    def is_like(self, other: "Kind") -> bool:
        """Whether they differ at most in which tensors are contiguous."""
        return self[1:] == other[1:]


class Arguments(Tree):
    """Calls with equal `kind` may share a program. It is checked once for each value of `layouts`."""

    def __init__(self, args: tuple[Any, ...], kwargs: dict[str, Any], counters: Counters) -> None:
        super().__init__((args, kwargs), counters=counters)
        tensors = self.tensors
        if not all(map(has_memory, tensors)):
            raise NotCaptured("it is given a tensor that is not a plain one")
        self.layouts = tuple(map(_layout, map(_SHAPE, tensors), map(Tensor.stride, tensors)))
        self.kind = Kind(
            [layout.is_contiguous for layout in self.layouts],
            list(map(_DTYPE, tensors)),
            [len(layout.sizes) for layout in self.layouts],
            list(map(type, tensors)),
            list(map(_REQUIRES_GRAD, tensors)),
            torch.is_grad_enabled(),
            torch.get_default_dtype(),
            self.spec,
            self.fine_print,
        )


def run_own_code(module: nn.Module, args: Any, kwargs: Any) -> Any:
    return type(module).forward(module, *args, **kwargs)


@contextmanager
def unfused() -> Iterator[None]:
    """Meanwhile every module that this thread calls runs its own code."""
    token = _UNFUSED.set(True)
    try:
        yield
    finally:
        _UNFUSED.reset(token)


def is_observed() -> bool:
    """Whether something watches, or changes, the operations that a module's own code would run."""
    return is_capturing() or _UNFUSED.get() or torch_private.is_intercepted() or torch.is_autocast_enabled("cpu")


def is_stock_layer(part: nn.Module) -> bool:
    """False if it has been patched, or if another module has been put in a layer's place."""
    if "forward" in vars(part):
        return False
    if isinstance(part, SwappedLayer):
        return type(part).forward.__module__.startswith("autoq.")
    layer = find_layers(part).get("")
    return bool(layer and layer.handler)


def _hooks_inside(module: nn.Module) -> Iterator[tuple[nn.Module, Any]]:
    for part in module.modules():
        tables = [part._forward_pre_hooks, part._forward_hooks]
        if torch.is_grad_enabled():
            tables += [part._backward_pre_hooks, part._backward_hooks]
        if part is not module:
            yield from ((part, hook) for table in tables for hook in table.values())


def _collects_outputs(hook: Any) -> bool:
    is_of_transformers = getattr(hook, "__module__", None) == _COLLECTING
    return is_of_transformers and hasattr(sys.modules[_COLLECTING], "_active_collector")


def has_hooks_inside(module: nn.Module) -> bool:
    """Any that a program would have to call."""
    for part, hook in _hooks_inside(module):
        is_layer = not part._modules  # a layer is one step, with no hooks
        if is_layer or not (hook is zero_padding or _collects_outputs(hook)):
            return True
    return False


def is_being_collected(module: nn.Module) -> bool:
    """Whether a transformers model around it is gathering its parts' outputs, as for `output_hidden_states`."""
    collector = getattr(sys.modules.get(_COLLECTING), "_active_collector", None)
    return bool(collector and collector.get()) and any(_collects_outputs(hook) for _, hook in _hooks_inside(module))
