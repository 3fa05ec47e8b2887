"""Assumes the present state of all that code can reach from some values, given the attribute names that it uses.

Nothing here runs the user's code: attributes are taken from namespaces, and never through a property.
"""

import copyreg
import datetime
import decimal
import functools
import gc
import inspect
import itertools
import operator
import re
import threading
import types
import warnings
import weakref
from collections import OrderedDict, defaultdict, deque
from collections.abc import Callable, Collection, Iterable, Mapping
from contextvars import ContextVar
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from autoq import torch_private
from autoq.capture.assumptions import MISSING, PLAIN, Assumptions
from autoq.capture.errors import NotCaptured
from autoq.capture.guards import allowed
from autoq.capture.guards.lines import Import
from autoq.capture.guards.operands import MUTATORS
from autoq.quant.kernels.memory import has_memory
from autoq.quant.layers.base import ANCHOR, MODULE_STATE, REVISION, QuantLayer

MOST_ITEMS = 4096  # of one container. Checking more before each call would cost what fusing saves.
MOST_BYTES = 1 << 18  # of one array, likewise
MACHINERY = ("autoq.capture.", "autoq.engine.")
CONTAINERS = (dict, list, set, deque, bytearray, np.ndarray)  # that can be changed

_MEMOIZED: Any = type(functools.cache(len))
_VALUES = (
    *(*PLAIN, bytes, complex, range, type(...), type(NotImplemented), re.Pattern, np.generic, np.dtype, np.ufunc),
    *(torch.dtype, torch.device, torch.layout, torch.memory_format, torch.qscheme, torch.finfo, torch.iinfo),
    *(types.CodeType, types.UnionType, types.GenericAlias, types.MemberDescriptorType, types.GetSetDescriptorType),
    *(datetime.date, datetime.time, datetime.timedelta, decimal.Decimal, operator.itemgetter),
    type(np.concatenate),  # NumPy's functions
    type(Import.module),  # a named tuple's field
)
# What a class is given for good when it is defined.
_DECLARATIONS = frozenset({"__dataclass_fields__", "__annotations__", "__dict__"})
_PLAIN_BASES = (object, types.SimpleNamespace, types.ModuleType)  # all their state is in attributes
_WRAPPERS: dict[type, tuple[str, ...]] = {  # with the attributes that hold what they wrap, for good
    types.MethodType: ("__func__", "__self__"),
    types.MethodWrapperType: ("__self__",),
    types.MethodDescriptorType: ("__objclass__",),
    types.ClassMethodDescriptorType: ("__objclass__",),
    types.WrapperDescriptorType: ("__objclass__",),
    staticmethod: ("__func__",),
    classmethod: ("__func__",),
    property: ("fget", "fset", "fdel"),
    partial: ("func", "args", "keywords"),
    slice: ("start", "stop", "step"),
}


class Opening(NamedTuple):
    """Names namespaces in a way that holds for every copy of a module."""

    owner: Any  # a class or a Python module
    of_instances: bool = False  # those of the class's instances, and not its own


def _opening_of(holder: Any) -> Opening:
    is_shared = issubclass(type(holder), type | types.ModuleType)
    return Opening(holder) if is_shared else Opening(type(holder), of_instances=True)


@dataclass
class Reads:
    """What the code that has run so far may read."""

    names: set[str] = field(default_factory=set)  # attributes, of anything
    opened: set[Opening] = field(default_factory=set)  # the namespaces of which it may read any attribute
    # By the id of each code object that ran: it, and the variables of its closure that it used.
    functions: dict[int, tuple[types.CodeType, set[str]]] = field(default_factory=dict)


class Reach:
    """An object is reached once. What `reads` gains later is applied to those reached before.

    Raises NotCaptured on reaching anything that is not known to be guardable.
    """

    def __init__(
        self,
        reads: Reads,
        copies: Mapping[int, Any] | None = None,
        *,
        tensors: dict[int, Tensor] | None = None,
        known: Collection[int] = (),
        is_final: bool = False,
    ) -> None:
        """`copies` are the parts of a module's twin, by the ids of the originals. `tensors` gets those reached.

        The objects with `known` ids are guarded elsewhere. With `is_final`, `reads` will gain nothing.
        """
        self.reads = reads
        self.assumptions = Assumptions(reads.names)
        self.about_copies = Assumptions(reads.names)
        self.reached: dict[int, Any] = {}
        self._tensors = {} if tensors is None else tensors
        self.memoized: set[int] = set()  # the ids of the code that fills functools' caches
        self._originals = set(copies or ())
        self._copies = set(map(id, (copies or {}).values()))
        self._known, self._is_final = known, is_final
        self._queue: deque[Any] = deque()
        # Each of these assumes a value, and returns it. One that is given the name serves a whole namespace.
        self._unread: dict[str, list[Callable[[str], Any]]] = defaultdict(list)
        self._not_run: dict[int, list[Callable[[], Any]]] = defaultdict(list)  # by the id of a code object
        self._functions: dict[int, list[types.FunctionType]] = defaultdict(list)  # by the id of their code
        self._unopened: dict[Opening, list[tuple[Any, Mapping[str, Any]]]] = defaultdict(list)  # with their owners
        self._with_attributes: set[int] = set()  # the ids of the functions whose attributes are guarded
        self._with_instances: set[int] = set()  # the ids of the classes of which an instance was reached
        self._late: list[Callable[[], None]] = []

    def add(self, *values: Any) -> None:
        self._queue.extend(values)
        while self._queue:
            value = self._queue.popleft()
            is_new = id(value) not in self.reached and id(value) not in self._known
            if is_new and type(value) not in PLAIN and value is not MISSING:
                self.reached[id(value)] = value
                self._enter(value)

    def use_names(self, names: Iterable[str]) -> None:
        for name in names:
            if name not in self.reads.names:
                self.reads.names.add(name)
                self.add(*[assume(name) for assume in self._unread.pop(name, ())])

    def open(self, holder: Any, with_classes: bool) -> None:
        """Code may read any attribute of it."""
        classes = (holder if isinstance(holder, type) else type(holder)).__mro__
        for opening in _opening_of(holder), *map(Opening, classes if with_classes else ()):
            if opening not in self.reads.opened:
                self.reads.opened.add(opening)
                self.use_names(name for cls in classes for name in _slots_of(cls))
                for owner, space in self._unopened.pop(opening, ()):
                    self._open_space(owner, space)
        self.add()

    def add_attributes_of(self, function: types.FunctionType) -> None:
        """Hundreds of functions are reached, so the attributes of one are guarded only once code may read them."""
        if id(function) not in self._with_attributes:
            self._with_attributes.add(id(function))
            self._enter_space(function, vars(function))

    def run(self, code: types.CodeType) -> None:
        if id(code) not in self.reads.functions:
            self.reads.functions[id(code)] = code, set()
            self.add(*[assume() for assume in self._not_run.pop(id(code), ())])

    def use_cells(self, code: types.CodeType, names: set[str]) -> None:
        used = self.reads.functions[id(code)][1]
        new = names - used
        used |= new
        for function in list(self._functions[id(code)]):
            self._enter_cells(function, new)
        self.add()

    def has_function(self, code: types.CodeType) -> bool:
        """Whether a function with this code was there before the call."""
        return bool(self._functions.get(id(code)))

    def is_outside(self, value: Any) -> bool:
        """Whether it was there before the call, and is not the twin's own."""
        return id(value) in self.reached and id(value) not in self._copies

    def add_layer(self, layer: nn.Module) -> None:
        """A program does a float layer's work itself, from settings that no watched code reads."""
        for part in layer.modules():
            if not isinstance(part, QuantLayer):
                space = vars(part)
                self.assumptions.keys(space, every_name=True)
                self.add(*[self.assumptions.entry(space, name) for name in space if name not in MODULE_STATE])

    def finish(self) -> None:
        """Assumes what can be told only outside a call, such as torch's settings."""
        while self._late:
            self._late.pop()()
            self.add()

    def _assumptions_for(self, value: Any) -> Assumptions:
        return self.about_copies if id(value) in self._copies else self.assumptions

    def _enter(self, value: Any) -> None:
        cls = type(value)
        # That table says how to copy the native types of every library that is imported. Their instances are refused.
        if cls.__module__.startswith(MACHINERY) or value is copyreg.dispatch_table:
            return
        if issubclass(cls, type):
            self._enter_class(value)
            return
        if cls is object and id(value) in self._originals:
            raise NotCaptured("it compares a marker of its own with one outside")  # the twin's is a copy
        if cls is inspect.Signature:  # it cannot be changed, and decorators keep one with dozens of parts
            self._queue.extend(parameter.default for parameter in value.parameters.values())
            return
        base = allowed.native_base(cls)
        self._enter_native_part(value, base)
        if cls is not base and id(cls) not in self._with_instances:
            self._with_instances.add(id(cls))
            self._assumptions_for(cls).field(cls, "__mro__")
            self._queue.append(cls)
        if issubclass(cls, QuantLayer):
            self._enter_quantized(value)
        elif cls is not base or base in (types.SimpleNamespace, types.ModuleType):
            self._enter_attributes(value)

    def _enter_native_part(self, value: Any, base: type) -> None:
        assumed = self._assumptions_for(value)
        if base in _PLAIN_BASES or issubclass(base, _VALUES):
            return
        if base in _WRAPPERS:
            self._queue.extend(getattr(base, name).__get__(value) for name in _WRAPPERS[base])
        elif issubclass(base, tuple):
            self._queue.extend(tuple.__iter__(value))
        elif base is frozenset:
            self._queue.extend(frozenset.__iter__(value))
        elif issubclass(base, dict) or base is types.MappingProxyType:
            self._enter_mapping(value, base)
        elif base in (list, set, deque, bytearray):
            self._enter_collection(value, value)
        elif base is torch_private.TensorBase:
            self._enter_tensor(value)
        elif base is np.ndarray:
            self._enter_array(value)
        elif base is types.FunctionType:
            self._enter_function(value)
        elif base is types.BuiltinFunctionType:
            self._enter_builtin(value)
        elif base is ContextVar:
            assumed.result(partial(_value_of, value), present := _value_of(value))
            self._queue.append(present)
        elif base is weakref.ref:
            assumed.result(value, referent := value())
            self._refuse_originals(value, [referent])
            self._queue.append(referent)
        elif base is threading.local:
            self._enter_thread_local(value)
        elif base is _MEMOIZED:
            self._enter_memoized(value)
        else:
            raise NotCaptured(allowed.refusal_for(value))

    def _enter_class(self, cls: type) -> None:
        base = allowed.native_base(cls)
        if not allowed.is_allowed_class(base):
            raise NotCaptured(allowed.refusal_for(base))
        if cls is base:
            return
        assumed = self._assumptions_for(cls)
        [space] = gc.get_referents(vars(cls))  # the dictionary behind the proxy, which is quicker to read
        self._queue.extend(other for other in (type(cls), *cls.__bases__) if not allowed.is_native(other))
        self._enter_space(cls, space)
        for name, member in space.items():  # syntax calls special methods without naming them
            if _is_special_method(name, member):
                self._queue.append(member)
                self._once_run(member.__code__, partial(assumed.entry, space, name))
            elif name.startswith("__") and (
                callable(member) or isinstance(member, classmethod | functools.partialmethod)
            ):
                self._queue.append(assumed.entry(space, name))

    def _enter_attributes(self, value: Any) -> None:
        cls, assumed = type(value), self._assumptions_for(value)
        if not isinstance(value, Tensor):
            assumed.class_of(value)
        if cls.__dictoffset__ and not isinstance(value, threading.local):
            space = namespace_of(value)
            if not isinstance(value, nn.Module | types.ModuleType | Tensor):
                assumed.result(partial(_has_namespace, value, space), True)
            self._enter_space(value, space)
        for base in cls.__mro__:
            if slots := _slots_of(base):
                self._once_used(slots, partial(self._assume_slot, value, slots))

    def _assume_slot(self, holder: Any, slots: Mapping[str, types.MemberDescriptorType], name: str) -> Any:
        slot = slots[name]
        value = _slot_value(holder, slot)
        self._assumptions_for(holder).result(partial(_slot_value, holder, slot), value)
        return value

    def _enter_space(self, owner: Any, space: Mapping[str, Any]) -> None:
        assumed = self._assumptions_for(owner)
        assumed.keys(space)
        names = [name for name in self._worth_noting(space) if name not in _DECLARATIONS]
        if isinstance(owner, type):
            names = [name for name in names if not _is_special_method(name, space[name])]
        self._once_used(names, partial(assumed.entry, space))
        # Comparing or printing a SimpleNamespace reads all its attributes, in C.
        if _opening_of(owner) in self.reads.opened or type(owner) is types.SimpleNamespace:
            self._open_space(owner, space)
        elif not self._is_final:
            self._unopened[_opening_of(owner)].append((owner, space))

    def _open_space(self, owner: Any, space: Mapping[str, Any]) -> None:
        assumed = self._assumptions_for(owner)
        assumed.keys(space, every_name=True)
        for name, value in list(space.items()):
            if isinstance(owner, type) and isinstance(value, types.FunctionType):
                self._queue.append(value)
                self._once_run(value.__code__, partial(assumed.entry, space, name))
            elif not name.startswith(("__", "_abc_")):
                self._queue.append(assumed.entry(space, name))

    def _enter_quantized(self, layer: QuantLayer) -> None:
        """Setting any of its attributes changes its revision, so only what they hold needs guards."""
        assumed, space = self._assumptions_for(layer), vars(layer)
        assumed.entry(space, REVISION)
        guarded_otherwise = "_buffers", "_parameters", "_modules", "derived", "packed"
        self._once_used([name for name in self._worth_noting(space) if name not in guarded_otherwise], space.get)
        if layer._modules:
            self._queue.append(layer._modules)
        has_parameters = layer._parameters.keys() != {ANCHOR}
        for table in (layer._buffers, layer._parameters) if has_parameters else (layer._buffers,):
            for tensor in [assumed.entry(table, name) for name in table]:
                if tensor is not None and has_memory(tensor) and tensor.numel():
                    self._tensors[id(tensor)] = tensor
                    (assumed.tensor if tensor.requires_grad else assumed.address)(tensor)

    def _worth_noting(self, names: Iterable[str]) -> list[str]:
        return [name for name in names if name in self.reads.names] if self._is_final else list(names)

    def _once_used(self, names: Iterable[str], assume: Callable[[str], Any]) -> None:
        for name in names:
            if name in self.reads.names:
                self._queue.append(assume(name))
            else:
                self._unread[name].append(assume)

    def _once_run(self, code: types.CodeType, assume: Callable[[], Any]) -> None:
        if id(code) in self.reads.functions:
            self._queue.append(assume())
        else:
            self._not_run[id(code)].append(assume)

    def _enter_collection(self, owner: Any, collection: Collection[Any]) -> None:
        if len(collection) > MOST_ITEMS:
            raise NotCaptured(f"it reads a {type(owner).__name__} of {len(collection):,} items, too many to guard")
        items = self._assumptions_for(owner).items(collection)
        self._refuse_originals(owner, items)
        self._queue.extend(items)

    def _refuse_originals(self, owner: Any, items: list[Any]) -> None:
        """The code runs on a twin of the module, which a table of the original's parts would not know."""
        is_shared = self.is_outside(owner) and id(owner) not in self._originals
        for item in items if self._originals else ():
            is_part = is_shared and id(item) in self._originals and issubclass(type(item), nn.Module)
            if is_part or (type(item) is int and item in self._originals):
                raise NotCaptured(f"it finds its own parts in a {type(owner).__name__}, by their identity")

    def _enter_mapping(self, mapping: Any, base: Any) -> None:
        self._enter_collection(mapping, mapping if type(mapping) is base else base.keys(mapping))
        if any(issubclass(type(key), Tensor) for key in base.keys(mapping)):
            raise NotCaptured("it reads a table whose keys are tensors")  # the traced call is given copies
        if base.__len__(mapping):
            # An OrderedDict's keys have told its order, and its own view of the values is slow.
            self._enter_collection(mapping, dict.values(mapping) if base is OrderedDict else base.values(mapping))
        if base is defaultdict:
            self._queue.append(mapping.default_factory)

    def _enter_tensor(self, tensor: Tensor) -> None:
        if has_memory(tensor):  # the tracer refuses any other that is used
            self._tensors[id(tensor)] = tensor
            self._assumptions_for(tensor).tensor(tensor)

    def _enter_array(self, array: np.ndarray) -> None:
        if array.dtype.hasobject:
            raise NotCaptured("it reads an array of objects")
        if array.nbytes > MOST_BYTES:
            raise NotCaptured(f"it reads an array of {array.nbytes:,} bytes, too many to guard")
        self._assumptions_for(array).result(partial(_contents, array), _contents(array))

    def _enter_thread_local(self, local: threading.local) -> None:
        present = dict(vars(local))
        names, assumed = self.reads.names, self._assumptions_for(local)
        self._once_used(present, present.get)

        def used(space: Mapping[str, Any]) -> dict[str, Any]:
            is_opened = _opening_of(local) in self.reads.opened
            return {name: space[name] for name in sorted(space) if is_opened or name in names}

        self._late.append(lambda: assumed.result(lambda: used(vars(local)), used(present)))

    def _enter_function(self, function: types.FunctionType) -> None:
        code = function.__code__
        self._functions[id(code)].append(function)
        self._once_run(code, partial(self._assume_function, function))
        if id(code) in self.reads.functions:
            self._enter_cells(function, self.reads.functions[id(code)][1])
        for name in self._worth_noting(vars(function)):
            if name.startswith("__"):  # such as `__wrapped__`, which a decorator sets for good
                self._once_used([name], vars(function).get)
            else:
                self._once_used([name], lambda _: self.add_attributes_of(function))

    def _assume_function(self, function: types.FunctionType) -> tuple[Any, ...]:
        """Returns its defaults. Reloading a notebook's cell or a file may replace a function's code in place."""
        assumed = self._assumptions_for(function)
        assumed.field(function, "__code__")
        return tuple(
            assumed.field(function, name) for name in ("__defaults__", "__kwdefaults__") if getattr(function, name)
        )

    def _enter_cells(self, function: types.FunctionType, names: Collection[str]) -> None:
        for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
            if name in names:
                self._queue.append(self._assumptions_for(function).field(cell, "cell_contents"))

    def _enter_builtin(self, function: types.BuiltinFunctionType) -> None:
        owner, assumed = function.__self__, self._assumptions_for(function)
        if function is warnings.warn:
            self._enter_warnings()
        elif allowed.is_pure(function):
            return
        elif allowed.is_torch_setting(function):
            self._late.append(lambda: assumed.result(function, function()))
        elif owner is None or isinstance(owner, types.ModuleType) or function.__module__:
            raise NotCaptured(allowed.refusal_for(function))
        elif isinstance(owner, CONTAINERS) and function.__name__ in MUTATORS:
            raise NotCaptured(f"it keeps state in a {type(owner).__name__} outside itself")
        else:
            self._queue.append(owner)

    def _enter_warnings(self) -> None:
        """Python shows a warning once for each place, which the captured call does. A filter can ask for more."""
        for action, _, category, _, _ in warnings.filters:
            if action == "always" and category not in (DeprecationWarning, PendingDeprecationWarning):
                raise NotCaptured("it issues a warning")
        self.assumptions.result(lambda: list(warnings.filters), list(warnings.filters))

    def _enter_memoized(self, function: Any) -> None:
        """Later calls would get what its cache holds, so that is guarded, and its own code is not watched."""
        if function.cache_parameters()["maxsize"] != 0 and hasattr(function.__wrapped__, "__code__"):
            self.memoized.add(id(function.__wrapped__.__code__))
            self._queue.extend(_cached_by(function))
            self._late.append(partial(self._assume_cache, function))
        else:
            self._queue.append(function.__wrapped__)

    def _assume_cache(self, function: Any) -> None:
        cached = _cached_by(function)
        if len(cached) > MOST_ITEMS:
            raise NotCaptured(f"the cache of {function.__name__}() has too many entries to guard")
        self._queue.extend(cached)
        self._assumptions_for(function).result(partial(_still_caches, function, cached), True)


def _is_special_method(name: str, member: Any) -> bool:
    return name.startswith("__") and isinstance(member, types.FunctionType)


def _slots_of(cls: type) -> dict[str, types.MemberDescriptorType]:
    members = vars(cls) if "__slots__" in vars(cls) else {}
    return {name: member for name, member in members.items() if isinstance(member, types.MemberDescriptorType)}


def namespace_of(value: Any) -> dict[str, Any]:
    """`vars`, but without a `__getattribute__` of its class."""
    return object.__getattribute__(value, "__dict__")


def _has_namespace(value: Any, space: dict[str, Any]) -> bool:
    return namespace_of(value) is space


def _value_of(variable: ContextVar[Any]) -> Any:
    try:
        return variable.get()
    except LookupError:
        return MISSING


def _slot_value(holder: Any, slot: types.MemberDescriptorType) -> Any:
    try:
        return slot.__get__(holder)
    except AttributeError:
        return MISSING


def _contents(array: np.ndarray) -> tuple[Any, ...]:
    return array.shape, array.dtype.str, np.ndarray.tobytes(array)


def _cached_by(function: Any) -> list[Any]:
    """What its cache holds. Only the collector can list that: the entries of a bounded cache, then the table."""
    held = gc.get_referents(function)
    *entries, table = itertools.takewhile(lambda item: item is not function.__wrapped__, held)
    if function.cache_parameters()["maxsize"] is None:
        return list(table.values())
    return [item for item in entries if not (isinstance(item, type) and item.__module__ == "functools")]


def _still_caches(function: Any, cached: list[Any]) -> bool:
    return set(map(id, _cached_by(function))).issuperset(map(id, cached))
