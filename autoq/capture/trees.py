"""Takes arguments and results apart into tensors and the rest, and puts them together again.

Unlike torch's pytrees this covers plain objects, such as a key-value cache, and it can update them where they are.
"""

from collections import OrderedDict
from collections.abc import Callable, Iterator, Sequence
from enum import Enum
from functools import cache
from typing import Any

import torch
from torch import Tensor, nn

from autoq.capture.errors import NotCaptured

_FIXED = (bool, int, float, str, type(None), torch.dtype, torch.device, Enum, type)
_BUILT_IN = (object, tuple, list, dict, OrderedDict)
_COMMON = frozenset((bool, int, str, type(None), torch.dtype, torch.device))
_DEEPEST = 8
_KEPT = object()  # for a container of the arguments that stays as it is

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
        if type(value) in _COMMON:
            return type(value), value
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


def _containers_in(spec: Spec) -> Iterator[Spec]:
    if len(spec) > 2:
        yield spec
        for inner in (*spec[3], *spec[4].values()):
            yield from _containers_in(inner)


def _outline(spec: Spec) -> Any:
    """All of a container but which tensors its attributes are, and what is inside the containers that it holds."""

    def part(own: Spec, is_attribute: bool) -> Any:
        if len(own) > 2:
            return own[1] if own[1] is not None else object() if any(_tensors_under(own)) else own
        return own if own[0] is not None else None if is_attribute else object()

    kind, _, keys, items, attributes = spec
    return kind, keys, [part(own, False) for own in items], {name: part(own, True) for name, own in attributes.items()}


def _tensors_under(spec: Spec) -> Iterator[bool]:
    return (len(inner) > 2 or inner[0] is None for inner in (*spec[3], *spec[4].values()))


class Rebuilder:
    """`built` for a call's result. Where a container of its arguments only gets other tensors, it just sets those.

    A key-value cache is such a one, and building it anew would take a twentieth of a small model's time for a token.
    """

    def __init__(self, spec: Spec, arguments: Spec) -> None:
        before = {own[1]: _outline(own) for own in _containers_in(arguments) if own[1] is not None}
        self._assignments: dict[tuple[int, str], int] = {}

        def is_kept(own: Spec) -> bool:
            return all(inner[1] is None or before.get(inner[1]) == _outline(inner) for inner in _containers_in(own))

        def shortened(own: Spec) -> Spec:
            if len(own) == 2:
                return own
            if own[1] is None or not is_kept(own):
                return *own[:3], [*map(shortened, own[3])], {name: shortened(item) for name, item in own[4].items()}
            for _, place, _, _, attributes in _containers_in(own):
                self._assignments |= {(place, name): item[1] for name, item in attributes.items() if item[0] is None}
            return _KEPT, own[1]

        self._spec = shortened(spec)

    def __call__(self, tensors: Sequence[Tensor], containers: Sequence[Any]) -> Any:
        for (place, name), number in self._assignments.items():
            vars(containers[place])[name] = tensors[number]
        return built(self._spec, tensors, dict(enumerate(containers)))


def built(spec: Spec, tensors: Sequence[Tensor], containers: dict[int, Any]) -> Any:
    """The value that `spec` describes. The `containers` given are filled anew, and the rest are made."""
    if len(spec) == 2:
        return tensors[spec[1]] if spec[0] is None else containers[spec[1]] if spec[0] is _KEPT else spec[1]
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
