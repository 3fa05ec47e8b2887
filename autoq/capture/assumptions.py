"""What a capture takes for granted, and a quick check that it is still so.

The check runs before every call, with the CPU's caches cold. So like things are kept in flat lists, and each list is
checked by one loop in C. What a dictionary holds is looked at only when its version has changed, as TorchDynamo does.
"""

import gc
import operator
import sys
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from contextlib import contextmanager
from functools import lru_cache, partial
from itertools import chain
from types import MappingProxyType, MethodType
from typing import Any

from torch import Tensor

from autoq import torch_private

PLAIN = (bool, int, float, str, type(None))
MISSING: Any = object()  # the value of what is not there

_getter = lru_cache(operator.itemgetter)  # like modules share one, which then stays in the CPU's cache
_DICTIONARY_VIEWS: Any = (MappingProxyType, type({}.keys()), type({}.values()))
_REQUIRES_GRAD = operator.attrgetter("requires_grad")


def is_same(found: Any, expected: Any) -> bool:
    """The very object, or an equal one that code cannot tell from it. 1, 1.0 and True all differ."""
    if found is expected:
        return True
    if type(found) is not type(expected):
        return False
    if type(found) is float:
        return found.hex() == expected.hex()
    if type(found) in (tuple, list):
        return len(found) == len(expected) and all(map(is_same, found, expected))
    if type(found) is dict:
        return is_same(list(found.items()), list(expected.items()))
    return type(found) in (*PLAIN, bytes) and found == expected


class Assumptions:
    """Each is about the present state of what a method is given.

    A namespace is the dictionary behind an object, a class or a Python module. Tensors' values are not assumed, since
    programs read those where they are.
    """

    def __init__(self, names: Collection[str]) -> None:
        """`names` are the attributes that the code may use. They can grow until the last assumption is added."""
        self.tensors: dict[int, Tensor] = {}
        self._names = names
        self._entries: dict[int, tuple[Mapping[str, Any], dict[str, Any]]] = {}  # by namespace
        self._absent: dict[tuple[int, str], Mapping[str, Any]] = {}
        self._keyed: list[tuple[Mapping[str, Any], frozenset[str], bool]] = []
        self._fields: list[tuple[Any, str, Any]] = []
        self._classes: list[tuple[Any, type]] = []
        self._collections: list[tuple[Collection[Any], list[Any]]] = []
        self._probes: list[tuple[Callable[[], Any], Any]] = []
        self._addresses: list[int] = []
        self._aliases: list[Tensor] = []  # also keep the memory, so that no other values can take its address
        self._shaped: dict[int, tuple[Tensor, Tensor, bool]] = {}
        self._check: _Check | None = None

    def entry(self, space: Mapping[str, Any], name: str) -> Any:
        """The namespace has this value under this name, or goes on lacking it. Returns the value, or MISSING."""
        value = space.get(name, MISSING)
        if value is MISSING:
            self._absent[id(space), name] = space
        else:
            self._entries.setdefault(id(space), (space, {}))[1].setdefault(name, value)
        return value

    def keys(self, space: Mapping[str, Any], every_name: bool = False) -> None:
        """The namespace gains no name that the code may use."""
        self._keyed.append((space, frozenset(space), every_name))

    def field(self, holder: Any, name: str) -> Any:
        """For an attribute that is in no namespace, such as a function's defaults. Returns its value."""
        value = getattr(holder, name)
        self._fields.append((holder, name, value))
        return value

    def class_of(self, value: Any) -> None:
        self._classes.append((value, type(value)))

    def items(self, collection: Collection[Any]) -> list[Any]:
        """It has these items, in this order. Returns them."""
        items = list(collection)
        self._collections.append((collection, items))
        return items

    def result(self, probe: Callable[[], Any], expected: Any) -> None:
        self._probes.append((probe, expected))

    def address(self, tensor: Tensor) -> None:
        if id(tensor) not in self.tensors:
            self.tensors[id(tensor)] = tensor
            self._addresses.append(tensor.data_ptr())
            self._aliases.append(tensor.detach())

    def tensor(self, tensor: Tensor) -> None:
        """Its address, its shape and strides, and whether it requires a gradient."""
        self.address(tensor)
        self._shaped.setdefault(id(tensor), (tensor, tensor.detach(), tensor.requires_grad))

    def keeps_only(self, addresses: set[int]) -> bool:
        """Whether all the tensors' memory that it keeps alive is at these addresses."""
        return addresses.issuperset(self._addresses)

    def hold(self) -> bool:
        """Nothing can be added after the first call."""
        if self._check is None:
            self._check = _Check(self)
        try:
            return self._check.passes()
        except (LookupError, AttributeError, ValueError, RuntimeError):  # it is gone, or another thread is changing it
            return False


def _dictionary_behind(holder: Any) -> dict[Any, Any] | None:
    """The dictionary whose version tells whether a namespace or collection has changed, if there is one."""
    if isinstance(holder, _DICTIONARY_VIEWS):
        (holder,) = gc.get_referents(holder)
    # An OrderedDict can be reordered without a new version.
    return holder if type(holder) is dict else None


class _Contents:
    """Looks at what namespaces and collections hold."""

    def __init__(self, assumed: Assumptions, includes: Callable[[Any], bool]) -> None:
        entries = [(space, values) for space, values in assumed._entries.values() if includes(space)]
        absent = [(space, name) for (_, name), space in assumed._absent.items() if includes(space)]
        filled = [(collection, items) for collection, items in assumed._collections if items and includes(collection)]
        self._spaces = [space for space, _ in entries]
        # With one name an itemgetter would return no tuple.
        names = [[*values] if len(values) > 1 else [*values, *values] for _, values in entries]
        self._getters = [_getter(*group) for group in names]
        self._filled = [collection for collection, _ in filled]
        self._lengths = [len(items) for _, items in filled]
        self._values = [
            *(values[name] for (_, values), group in zip(entries, names, strict=True) for name in group),
            *(item for _, items in filled for item in items),
        ]
        self._lacking = [space for space, _ in absent]
        self._absent = [name for _, name in absent]
        self._names = assumed._names
        self._keyed = [(space, keys, every_name) for space, keys, every_name in assumed._keyed if includes(space)]
        self.holders = [*self._spaces, *self._filled, *self._lacking, *(space for space, _, _ in self._keyed)]

    def are_unchanged(self) -> bool:
        return (
            list(map(len, self._filled)) == self._lengths
            and _are_same(self._present_values, self._values)
            and not any(map(operator.contains, self._lacking, self._absent))
            and self._has_no_new_names()
        )

    def _present_values(self) -> Iterator[Any]:
        entries = chain.from_iterable(map(operator.call, self._getters, self._spaces))
        return chain(entries, chain.from_iterable(self._filled))

    def _has_no_new_names(self) -> bool:
        for space, keys, every_name in self._keyed:
            for name in space.keys() - keys:
                is_special_method = name.startswith("__") and callable(space[name])
                if name in self._names or is_special_method or (every_name and not name.startswith("__")):
                    return False
        return True


def _are_same(present: Callable[[], Iterable[Any]], assumed: list[Any]) -> bool:
    if all(map(operator.is_, present(), assumed)):
        return True
    changed = [(new, old) for new, old in zip(present(), assumed, strict=True) if new is not old]
    # An equal list is not the one whose items are assumed.
    return all(type(new) in (*PLAIN, bytes) and is_same(new, old) for new, old in changed)


class _Check:
    def __init__(self, assumed: Assumptions) -> None:
        self._versioned = _Contents(assumed, lambda holder: _dictionary_behind(holder) is not None)
        self._unversioned = _Contents(assumed, lambda holder: _dictionary_behind(holder) is None)
        dictionaries: dict[int, Any] = {
            id(dictionary): dictionary for dictionary in map(_dictionary_behind, self._versioned.holders)
        }
        self._dictionaries = [dictionaries[address] for address in sorted(dictionaries)]
        self._versions: list[int] | None = None  # at which their contents were last found unchanged
        self._empty = sorted((collection for collection, items in assumed._collections if not items), key=id)
        self._holders = [holder for holder, _, _ in assumed._fields]
        self._fields = [name for _, name, _ in assumed._fields]
        self._field_values = [value for _, _, value in assumed._fields]
        self._instances = [instance for instance, _ in assumed._classes]
        self._classes = [cls for _, cls in assumed._classes]
        self._probes = [probe for probe, _ in assumed._probes]
        self._results = [expected for _, expected in assumed._probes]
        self._tensors, self._addresses = list(assumed.tensors.values()), assumed._addresses
        self._shaped = [tensor for tensor, _, _ in assumed._shaped.values()]
        self._aliases = [alias for _, alias, _ in assumed._shaped.values()]
        self._gradients = [requires_grad for _, _, requires_grad in assumed._shaped.values()]
        self._layout_guard: Callable[..., bool] | None = None  # made when the layouts were last found unchanged
        self._touched = [*self._dictionaries, *self._empty, *self._holders, *self._instances, *self._tensors]

    def passes(self) -> bool:
        # Copying a list touches each item in a loop so tight that the cache misses overlap. Below they would not.
        self._touched.copy()
        return (
            all(map(is_same, map(operator.call, self._probes), self._results))
            and not any(self._empty)
            and self._has_same_dictionaries()
            and self._unversioned.are_unchanged()
            and _are_same(partial(map, getattr, self._holders, self._fields), self._field_values)
            and all(map(operator.is_, map(type, self._instances), self._classes))
            and list(map(Tensor.data_ptr, self._tensors)) == self._addresses
            and self._has_same_layouts()
        )

    def _has_same_layouts(self) -> bool:
        if self._layout_guard and self._layout_guard(*self._shaped):
            return True
        if not all(map(Tensor.is_set_to, self._shaped, self._aliases)):
            return False
        if list(map(_REQUIRES_GRAD, self._shaped)) != self._gradients:
            return False
        self._layout_guard = torch_private.layout_guard(self._shaped)
        return True

    def _has_same_dictionaries(self) -> bool:
        versions = list(map(torch_private.dict_version, self._dictionaries))
        if versions != self._versions:
            if not self._versioned.are_unchanged():
                return False
            self._versions = versions
        return True


@contextmanager
def unnoticed() -> Iterator[None]:
    """For the tracer's own work within a watched call, which would be several times as slow."""
    watching, profile = sys.gettrace(), sys.getprofile()
    is_watchers = isinstance(profile, MethodType) and profile.__self__ is getattr(watching, "__self__", None)
    sys.settrace(None)
    if is_watchers:
        sys.setprofile(None)
    try:
        yield
    finally:
        if is_watchers:
            sys.setprofile(profile)
        sys.settrace(watching)
