"""What every kind of quantized layer has in common."""

from abc import ABC, abstractmethod
from collections.abc import Collection
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from autoq.models.swapped import SwappedLayer
from autoq.quant.calibration.statistics import Statistics
from autoq.quant.choice import Choice

MODULE_STATE = frozenset(vars(nn.Module()))
ANCHOR = "dtype_anchor"
REVISION = "_revision"  # counts the changes to a layer's attributes, so that a guard need not read them all
_HOOK_TABLES = [name for name in MODULE_STATE if name.startswith("_forward")]


@dataclass(frozen=True, eq=False)
class Layer:
    """A place in a model that takes a Choice."""

    name: str
    module: nn.Module  # as the user wrote it
    source: Any  # the torch layer that computes the same; usually `module` itself
    handler: "LayerHandler | None"  # None if it must stay in float, for `reason`
    reason: str | None = None

    @property
    def type(self) -> str:
        return type(self.module).__name__

    @property
    def is_convolution(self) -> bool:
        return isinstance(self.source, nn.Conv1d | nn.Conv2d | nn.Conv3d)

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(max(self.source.parameters(), key=Tensor.dim).shape)


def inherit(new: nn.Module, old: nn.Module, replaced: Collection[str]) -> None:
    """Gives `new` the hooks and attributes of `old`, which the surrounding model may rely on."""
    for table in _HOOK_TABLES:
        getattr(new, table).update(getattr(old, table))
    custom = [cls for cls in type(old).__mro__[-2::-1] if not cls.__module__.startswith("torch.")]
    attributes = {name: value for cls in custom for name, value in vars(cls).items() if not hasattr(value, "__get__")}
    for name, value in (attributes | vars(old) | old._parameters | old._modules).items():
        taken = name in replaced or name in MODULE_STATE or name.startswith("__") or hasattr(type(new), name)
        if not taken and not hasattr(new, name):
            setattr(new, name, value)
    for name, buffer in old._buffers.items():
        if name not in replaced:
            new.register_buffer(name, buffer, persistent=name not in old._non_persistent_buffers_set)
    new.training = old.training


class QuantLayer(SwappedLayer):
    """Stands in for a float layer: floats in, floats out. All it knows is in its state dict."""

    rounds_input = False

    def __init__(self, choice: Choice, kernel: str, dtype: torch.dtype) -> None:
        super().__init__()
        self.choice = choice
        self.kernel = kernel
        self.present_as(dtype)
        self.derived: dict[Any, Any] = {}  # packed weights and the like, rebuilt on demand

    def __setattr__(self, name: str, value: Any) -> None:
        is_unchanged = name in vars(self) and vars(self)[name] is value  # as after each `eval()`
        super().__setattr__(name, value)
        vars(self)[REVISION] = vars(self).get(REVISION, 0) + (not is_unchanged)

    def __delattr__(self, name: str) -> None:
        super().__delattr__(name)
        vars(self)[REVISION] += 1

    def add_module(self, name: str, module: nn.Module | None) -> None:
        super().add_module(name, module)
        vars(self)[REVISION] += 1

    def register_buffer(self, name: str, tensor: Tensor | None, persistent: bool = True) -> None:
        super().register_buffer(name, tensor, persistent)
        vars(self)[REVISION] += 1

    def register_parameter(self, name: str, param: nn.Parameter | None) -> None:
        super().register_parameter(name, param)
        vars(self)[REVISION] += 1

    def input_step(self, x: Tensor) -> Tensor:
        """With `rounds_input`, about how far apart the values are to which it rounds this input."""
        raise NotImplementedError

    def present_as(self, dtype: torch.dtype) -> None:
        """The empty parameter is for code that asks a module's first one for its dtype or device."""
        self.float_dtype = dtype
        self._parameters[ANCHOR] = nn.Parameter(torch.empty(0, dtype=dtype, device="cpu"), requires_grad=False)

    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        destination.pop(prefix + ANCHOR, None)

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"derived": {}}

    def _load_from_state_dict(self, *args: Any, **kwargs: Any) -> None:
        # Models built in one search share tensors, and loading writes in place.
        self._buffers.update({name: t.clone() for name, t in self._buffers.items() if t is not None})
        self._parameters.pop(ANCHOR, None)
        super()._load_from_state_dict(*args, **kwargs)
        self.present_as(self.float_dtype)
        self.derived = {}

    def _apply(self, fn: Any, recurse: bool = True) -> Any:
        # `.half()` and the like change what the layer presents itself as. Kernels need the scales as they are.
        probe = fn(torch.empty(0, dtype=self.float_dtype))
        if probe.device.type != "cpu":
            raise RuntimeError(f"autoq's layers run on the CPU, and cannot move to {probe.device}")
        self.present_as(probe.dtype)
        for child in self.children():
            child._apply(fn)
        return self

    def extra_repr(self) -> str:
        return f"{self.choice}, kernel={self.kernel}"


class LayerHandler(ABC):
    """How one kind of layer is quantized."""

    types: tuple[type[nn.Module], ...]
    modes: tuple[str, ...]

    def refusal(self, source: Any) -> str | None:
        """Why this one must stay in float."""
        return None

    def statistics(self, layer: Layer, observers: Collection[str]) -> Statistics | None:
        return None

    def kernels(self, layer: Layer, choice: Choice) -> list[str]:
        """Those worth timing."""
        return ["torch"]

    @abstractmethod
    def resolve(self, layer: Layer, choice: Choice) -> Choice:
        """The nearest choice that this layer has, with every field that applies set and no other."""

    @abstractmethod
    def blank(self, layer: Layer, choice: Choice, kernel: str | None) -> nn.Module:
        """The quantized layer with its tensors not yet filled."""

    @abstractmethod
    def fill(self, built: Any, layer: Layer, statistics: Statistics | None, cache: dict[Any, Any]) -> None:
        """Computes the tensors. `cache` lasts between builds of this layer."""

    def estimate(self, layer: Layer, choice: Choice, statistics: Statistics | None, cache: dict[Any, Any]) -> float:
        """A cheap figure that ranks this layer's choices by their own output error."""
        return float(choice.reduce_range not in (None, False)) + (choice.per_channel is False) + bool(choice.symmetric)
