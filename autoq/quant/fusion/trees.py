"""Takes arguments and results apart into tensors and the rest, and puts them together again.

Unlike torch's pytrees this covers plain objects, such as a key-value cache, and it can update them where they are.
"""

from collections import OrderedDict
from collections.abc import Callable, Sequence
from enum import Enum
from functools import cache
from typing import Any

import torch
from torch import Tensor, nn

from autoq.quant.fusion.graph import NotCaptured

_FIXED = (bool, int, float, str, type(None), torch.dtype, torch.device, Enum, type)
_BUILT_IN = (object, tuple, list, dict, OrderedDict)
_DEEPEST = 8

Spec = tuple[
    Any, ...
]  # (None, a tensor's place), (a type, a fixed value) or (a type, a place, keys, items, attributes)


@cache
def _base(kind: type) -> type | None:
    """The built-in type that holds its items, if it has no state but those and its attributes."""
    own = [cls for cls in kind.__mro__ if cls not in _BUILT_IN]
    hidden = any(vars(cls).get("__slots__") or not cls.__flags__ & 1 << 9 or cls.__flags__ & 1 << 8 for cls in own)
    return None if hidden or issubclass(kind, nn.Module) else next(cls for cls in kind.__mro__ if cls in _BUILT_IN)


class Tree:
    """`containers` are those that can be changed. Any that an `earlier` tree has too keep their places."""

    def __init__(self, value: Any, earlier: Sequence[Any] = (), settle: Callable[[Any], Any] | None = None) -> None:
        self.tensors: list[Tensor] = []
        self.containers: list[Any] = list(earlier)
        self._places = {id(container): place for place, container in enumerate(earlier)}
        self._settle = settle
        self.spec = self._spec(value, _DEEPEST)

    def _place(self, value: Any, found: list[Any]) -> int:
        if (place := self._places.get(id(value))) is None:
            place = self._places[id(value)] = len(found)
            found.append(value)
        return place

    def _spec(self, value: Any, depth: int) -> Spec:
        if isinstance(value, Tensor):
            return None, self._place(value, self.tensors)
        if isinstance(value, _FIXED):
            value = self._settle(value) if self._settle else value
            return type(value), value
        kind: Any = type(value)
        base = tuple if kind is torch.Size or hasattr(kind, "n_sequence_fields") else _base(kind)
        if base is None or not depth:
            raise NotCaptured(f"it takes or returns a {kind.__name__}")
        keys, items = (
            (tuple(value), base.values(value)) if issubclass(base, dict) else (None, () if base is object else value)
        )
        place = None if base is tuple else self._place(value, self.containers)
        own = getattr(value, "__dict__", None) or {}
        inner = [self._spec(item, depth - 1) for item in items]
        return kind, place, keys, inner, {name: self._spec(item, depth - 1) for name, item in own.items()}


def built(spec: Spec, tensors: Sequence[Tensor], containers: dict[int, Any]) -> Any:
    """The value that `spec` describes. The `containers` given are filled anew, and the rest are made."""
    if len(spec) == 2:
        return tensors[spec[1]] if spec[0] is None else spec[1]
    kind, place, keys, items, attributes = spec
    items = [built(item, tensors, containers) for item in items]
    if place is None:
        return kind._make(items) if hasattr(kind, "_make") else kind(items)
    base: Any = _base(kind)
    value = containers[place] = containers[place] if place in containers else base.__new__(kind)
    if base is list:
        list.__setitem__(value, slice(None), items)
    elif keys is not None:
        base.clear(value)
        for key, item in zip(keys, items, strict=True):
            base.__setitem__(value, key, item)
    if kind is not base:
        vars(value).clear()
        vars(value).update({name: built(item, tensors, containers) for name, item in attributes.items()})
    return value
