"""Takes arguments and results apart into tensors and the rest, and puts them together again.

Unlike torch's pytrees this covers plain objects, such as a key-value cache, and it can update them where they are.
"""

from collections import OrderedDict
from collections.abc import Callable, Iterator, Sequence
from enum import Enum
from functools import cache
from itertools import zip_longest
from types import MappingProxyType
from typing import Any

import torch
from torch import Tensor, nn

from autoq.capture import counters
from autoq.capture.counters import Count, Counters
from autoq.capture.errors import NotCaptured
from autoq.capture.guards.allowed import is_native

_FIXED = (bool, int, float, str, type(None), torch.dtype, torch.device, Enum, type)
_BUILT_IN = (object, tuple, list, dict, OrderedDict)
_COMMON = frozenset((bool, int, str, type(None), torch.dtype, torch.device))
_DEEPEST = 8
_KEPT = object()  # for a container of the arguments that stays as it is

_COUNTED = object()  # for an attribute whose value follows from the sizes of the call's inputs

# One of (None, a tensor's place), (a type, a fixed value), (_COUNTED, a count)
# and (a type, a place, keys, items, attributes).
Spec = tuple[Any, ...]


@cache
def _base(kind: type) -> type | None:
    """The built-in type that holds its items, if it has no state but those and its attributes."""
    if issubclass(kind, nn.Module) or hasattr(kind, "__del__"):  # a copy's finalizer would act for the original
        return None
    for cls in kind.__mro__:
        if cls not in _BUILT_IN and (is_native(cls) or vars(cls).get("__slots__")):
            return None
    return next(cls for cls in kind.__mro__ if cls in _BUILT_IN)


@cache
def _holder(kind: type) -> type | None:
    """Like `_base`, but torch's own tuples count too."""
    return tuple if kind is torch.Size or hasattr(kind, "n_sequence_fields") else _base(kind)


class Tree:
    """`containers` are those that can be changed. Any that an `earlier` tree has too keep their places.

    Each value of the `counters` is held as a tensor. In a capture, `settle` makes a size a number, and `count_of` gives
    an attribute's size as a count, or None.
    """

    def __init__(
        self,
        value: Any,
        earlier: Sequence[Any] = (),
        settle: Callable[[Any], Any] | None = None,
        count_of: Callable[[Any], Any] | None = None,
        counters: Counters = MappingProxyType({}),
    ) -> None:
        self._count_of, self._counters = count_of, counters
        self._counts: dict[int, Spec] = {}
        self.tensors: list[Tensor] = []
        self.containers: list[Any] = list(earlier)
        self._places = {id(container): place for place, container in enumerate(earlier)}
        self._settle = settle
        self.fine_print: list[Any] = []  # what tells apart values whose specs compare equal
        self.spec = self._spec(value, _DEEPEST)

    def _place(self, value: Any, found: list[Any]) -> int:
        if (place := self._places.get(id(value))) is None:
            place = self._places[id(value)] = len(found)
            found.append(value)
        return place

    def _count(self, number: int) -> Spec:
        if number not in self._counts:
            self._counts[number] = _COUNTED, Count(self._place(counters.tensor_for(number), self.tensors))
        return self._counts[number]

    def _spec(self, value: Any, depth: int) -> Spec:
        kind: Any = type(value)
        if kind in _COMMON:
            return kind, value
        if kind is Tensor or issubclass(kind, Tensor):
            return None, self._place(value, self.tensors)
        if kind is object or isinstance(value, _FIXED):  # a bare object is a marker, known by its identity
            value = self._settle(value) if self._settle else value
            if isinstance(value, float):
                self.fine_print.append(value.hex())
            return type(value), value
        base: Any = _holder(kind)
        if base is None or not depth:
            raise NotCaptured(f"it takes or returns a {kind.__name__}")
        place = None if base is tuple else self._place(value, self.containers)
        keys, items = None, []
        if base is not object:
            is_mapping = issubclass(base, dict)
            if is_mapping:
                keys = tuple(map(self._settle, value) if self._settle else value)
                self.fine_print += map(type, keys)
            items = [self._spec(item, depth - 1) for item in (base.values(value) if is_mapping else value)]
        attributes: dict[str, Spec] = {}
        for name, item in vars(value).items() if kind.__dictoffset__ else ():
            # A key-value cache has hundreds of these, so the common ones are spared a call.
            if type(item) in _COMMON:
                attributes[name] = type(item), item
            elif self._count_of and (count := self._count_of(item)):
                attributes[name] = _COUNTED, count
            else:
                attributes[name] = self._spec(item, depth - 1)
        for name in self._counters.get(kind, ()):
            if type(number := vars(value).get(name)) is int and 0 < number <= counters.LARGEST:
                attributes[name] = self._count(number)
        if attributes and base is tuple:
            raise NotCaptured(f"it takes or returns a {kind.__name__} with attributes")
        self.fine_print += attributes
        return kind, place, keys, items, attributes


def _varies(spec: Spec) -> bool:
    """Whether it is a tensor or a count, and so differs between the calls of one program."""
    return spec[0] is None or spec[0] is _COUNTED


def _nodes_in(spec: Spec) -> Iterator[Spec]:
    yield spec
    if len(spec) > 2:
        for inner in (*spec[3], *spec[4].values()):
            yield from _nodes_in(inner)


def tensors_by_position(spec: Spec, tensors: Sequence[Tensor]) -> list[Tensor]:
    """One for each position that holds a tensor, even where several hold the same one."""
    return [tensors[node[1]] for node in _nodes_in(spec) if node[0] is None]


def fixed_parts(spec: Spec) -> Iterator[Any]:
    """The classes of its containers, their keys, and its fixed values."""
    for node in _nodes_in(spec):
        if len(node) > 2:
            yield from (node[0], *(node[2] or ()))
        elif not _varies(node):
            yield node[1]


def _containers_in(spec: Spec) -> Iterator[Spec]:
    return (node for node in _nodes_in(spec) if len(node) > 2)


def counters_in(before: Spec, after: Spec) -> Counters:
    """The integer attributes that a call has changed, given its arguments before it and its result."""
    earlier = {place: attributes for _, place, _, _, attributes in _containers_in(before) if place is not None}
    names: dict[type, frozenset[str]] = {}
    for kind, place, _, _, attributes in _containers_in(after):
        for name, old in earlier.get(place, {}).items():
            new = attributes.get(name, old)
            if old[0] is int and new[0] in (int, _COUNTED) and new != old:
                names[kind] = names.get(kind, frozenset()) | {name}
    return names


def count_places(spec: Spec) -> set[int]:
    """Of the tensors that stand for counters, in a call's arguments."""
    return {node[1].place for node in _nodes_in(spec) if node[0] is _COUNTED}


def successors(before: Spec, after: Spec) -> dict[int, Spec] | None:
    """For each tensor and counter of a call's arguments, by its place, what stands in its position after the call.

    None if anything else has changed, or if one that stood in several positions is now several.
    """
    found: dict[int, Spec] = {}
    missing: Spec = object, None
    for old, new in zip_longest(_nodes_in(before), _nodes_in(after), fillvalue=missing):
        if old[0] is None or old[0] is _COUNTED:
            fits = new[0] is None if old[0] is None else new[0] in (_COUNTED, int)
            place = old[1] if old[0] is None else old[1].place
            if not fits or found.setdefault(place, new) != new:
                return None
        elif old[:3] != new[:3] or (len(old) > 2 and (len(old[3]), [*old[4]]) != (len(new[3]), [*new[4]])):
            return None
    return found


def _outline(spec: Spec) -> Any:
    """All of a container but its attributes' tensors and counts, and what is inside the containers that it holds."""
    kind, _, keys, items, attributes = spec
    outlined_attributes = {name: None if _varies(item) else _outline_item(item) for name, item in attributes.items()}
    return kind, keys, list(map(_outline_item, items)), outlined_attributes


def _outline_item(spec: Spec) -> Any:
    if len(spec) > 2 and spec[1] is not None:
        return spec[1]  # the place of a container that can be changed
    inner = list(_nodes_in(spec))
    if any(node[0] is None or len(node) > 2 for node in inner[1:]) or spec[0] is None:
        return object()  # equal to nothing: a tensor that is no attribute cannot be set, so its holder is built anew
    return spec


class Rebuilder:
    """`built` for a call's result. Where a container of its arguments only gets other tensors, it just sets those.

    A key-value cache is such a one, and building it anew would take a twentieth of a small model's time for a token.
    """

    def __init__(self, spec: Spec, arguments: Spec) -> None:
        before = {own[1]: _outline(own) for own in _containers_in(arguments) if own[1] is not None}
        self._assignments: dict[tuple[int, str], int] = {}
        self._counts: dict[tuple[int, str], Any] = {}

        def is_kept(own: Spec) -> bool:
            return all(inner[1] is None or before.get(inner[1]) == _outline(inner) for inner in _containers_in(own))

        def shortened(own: Spec) -> Spec:
            if len(own) == 2:
                return own
            if own[1] is None or not is_kept(own):
                return *own[:3], [*map(shortened, own[3])], {name: shortened(item) for name, item in own[4].items()}
            for _, place, _, _, attributes in _containers_in(own):
                self._assignments |= {(place, name): item[1] for name, item in attributes.items() if item[0] is None}
                self._counts |= {(place, name): item[1] for name, item in attributes.items() if item[0] is _COUNTED}
            return _KEPT, own[1]

        self._spec = shortened(spec)

    def __call__(self, tensors: Sequence[Tensor], containers: Sequence[Any], inputs: Sequence[Tensor]) -> Any:
        numbers = {count: count.of(inputs) for count in set(self._counts.values())}
        for (place, name), count in self._counts.items():
            vars(containers[place])[name] = numbers[count]
        for (place, name), number in self._assignments.items():
            vars(containers[place])[name] = tensors[number]
        return built(self._spec, tensors, dict(enumerate(containers)), inputs)


def built(spec: Spec, tensors: Sequence[Tensor], containers: dict[int, Any], inputs: Sequence[Tensor] = ()) -> Any:
    """The value that `spec` describes. The `containers` given are filled anew, and the rest are made.

    `inputs` are the call's, where they are not the `tensors`.
    """
    if spec[0] is _COUNTED:
        return spec[1].of(inputs or tensors)
    if len(spec) == 2:
        return tensors[spec[1]] if spec[0] is None else containers[spec[1]] if spec[0] is _KEPT else spec[1]
    kind, place, keys, items, attributes = spec
    items = [built(item, tensors, containers, inputs) for item in items]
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
        vars(value).update({name: built(item, tensors, containers, inputs) for name, item in attributes.items()})
    return value
