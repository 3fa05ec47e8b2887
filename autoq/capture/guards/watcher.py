"""Runs a module's twin line by line, and assumes what each line can read before that line runs."""

import builtins
import gc
import importlib
import importlib.util
import inspect
import sys
from collections.abc import Callable
from contextvars import ContextVar
from types import CodeType, FrameType, FunctionType, MemberDescriptorType, ModuleType
from typing import Any

import torch
from torch import nn
from torch.overrides import handle_torch_function

from autoq import torch_private
from autoq.capture.assumptions import MISSING
from autoq.capture.calls import run_own_code
from autoq.capture.errors import NotCaptured
from autoq.capture.guards.bytecode import lines_of
from autoq.capture.guards.lines import Import, Line, Lookup, Operand, Path, Write
from autoq.capture.guards.operands import BY_NAME_FUNCTIONS, MUTATORS
from autoq.capture.guards.reach import CONTAINERS, MACHINERY, Reach
from autoq.capture.symbolic import SymbolicInt
from autoq.engine.ir.nesting import leaves_in

KEEPS_STATE = "it keeps state between calls"
REGISTRIES = ("_parameters", "_buffers", "_modules")
MODULE_NAMES = (*REGISTRIES, "forward", "_forward_hooks", "_forward_pre_hooks")  # every call of a module uses these
BACKWARD_HOOKS = frozenset({"_backward_hooks", "_backward_pre_hooks"})

_WHOLE_STATE = frozenset({"__dict__", "__reduce_ex__", "__reduce__", "__getstate__"})
# After any `torch.compile`, the last one notes each new module in a table that only the compiler reads.
_UNWATCHED_MODULES = (*MACHINERY, "warnings", "_py_warnings", "importlib._bootstrap", "torch._dynamo.mutation_guard")
_KNOWN_FUNCTIONS = (
    nn.Module.__getattr__,  # reads nothing but the registries
    handle_torch_function,  # hands a call to the tracer
    inspect.signature,  # reads only how a function is declared, and would take a hundred guards
)
_KNOWN_CODE = frozenset(id(function.__code__) for function in _KNOWN_FUNCTIONS)
_EXACT_TYPE_TEST = frozenset({Path("type", is_global=True), Path("int", is_global=True)})
_SIZE_NAMES = frozenset({"shape", "size", "numel", "nelement"})

Trace = Callable[[FrameType, str, Any], Any]


class Watcher:
    """It refuses a line before it runs if the line can reach what cannot be guarded, or writes outside the twin.

    The effect then happens once, when the module's own code runs after all. A write that only native code makes is
    found afterwards, by `refuse_changes`.
    """

    def __init__(self, reach: Reach) -> None:
        self.reach = reach
        self.filled_a_cache = False
        self.caches_by_tensor = False  # by one that no later call will have, so that each fills the cache again
        self._idle_names = frozenset() if torch.is_grad_enabled() else BACKWARD_HOOKS
        self._lines: dict[int, dict[int, Line]] = {}  # by the id of their code
        self._seen: set[tuple[int, int, int]] = set()
        self._refusal: NotCaptured | None = None
        self._on_event: Trace = self._event  # one object, by which watched frames are known

    def run(self, twin: nn.Module, args: Any, kwargs: Any) -> Any:
        tracing, collects, on_call = sys.gettrace(), gc.isenabled(), self._on_call
        gc.disable()  # a collection runs other code's finalizers and callbacks, which would pass for the module's
        profiles = sys.getprofile() is None  # a profiler that is running could not be put back
        if profiles:
            sys.setprofile(self._on_profile)
        sys.settrace(on_call)
        try:
            output = run_own_code(twin, args, kwargs)
            was_watched = sys.gettrace() is on_call
        finally:
            sys.settrace(tracing)  # a debugger's or coverage's
            if profiles:
                sys.setprofile(None)
            if collects:
                gc.enable()
        if self._refusal or not was_watched:  # the module's code caught it
            raise self._refusal or NotCaptured("its code could not be watched")
        return output

    def refuse_changes(self) -> None:
        """Refuses a call that changed what it read."""
        if not (self.reach.about_copies.hold() and self.reach.assumptions.hold()):
            raise NotCaptured(KEEPS_STATE)

    def _on_call(self, frame: FrameType, event: str, argument: Any) -> Trace | None:
        code, caller = frame.f_code, frame.f_back
        if id(code) in _KNOWN_CODE or caller is None:
            return None
        if not self._is_called_by_module(code, caller):
            return None
        if id(code) in self.reach.memoized:
            self._guarded(self._refuse_keys, frame)
            return self._on_memoized
        return self._watch(frame)

    def _watch(self, frame: FrameType) -> Trace | None:
        code = frame.f_code
        if id(code) not in self._lines:
            if str(frame.f_globals.get("__name__")).startswith(_UNWATCHED_MODULES):
                return None
            self._lines[id(code)] = lines_of(code)
            self._guarded(self.reach.run, code)
        return self._on_event

    def _on_profile(self, frame: FrameType, event: str, callee: Any) -> None:
        """Sees the calls of native methods, whatever names their container.

        It also outlives a refusal, which ends tracing, and so keeps cleanup from undoing what was never done.
        """
        if event == "c_call" and callee.__name__ in MUTATORS and id(frame.f_code) in self._lines:
            if isinstance(target := callee.__self__, CONTAINERS) and self.reach.is_outside(target):
                self._refusal = self._refusal or NotCaptured(f"it keeps state in a {type(target).__name__}")
                raise self._refusal
        elif event == "call" and self._refusal and sys.gettrace() is None and frame.f_code.co_name == "__exit__":
            frame.f_trace = self._watch(frame)
            sys.settrace(self._on_call)

    def _refuse_keys(self, frame: FrameType) -> None:
        """A symbol or a traced tensor would stay in the cache. The module's own code now fills it with the real one."""
        keys = leaves_in(list(frame.f_locals.values()))
        self.caches_by_tensor |= any(
            isinstance(key, torch.Tensor) and id(key) not in self.reach.reached for key in keys
        )
        if self.caches_by_tensor or any(type(key) is SymbolicInt for key in keys):
            self.filled_a_cache = True
            raise NotCaptured(f"it keeps state in the cache of {frame.f_code.co_name}()")

    def _is_called_by_module(self, code: CodeType, caller: FrameType) -> bool:
        if caller.f_code is handle_torch_function.__code__ and code.co_name == "__torch_function__":
            caller = caller.f_back or caller  # a mode that the module's code has entered
        return caller.f_trace is self._on_event or caller.f_code is run_own_code.__code__

    def _on_memoized(self, frame: FrameType, event: str, result: Any) -> Trace:
        if event == "return":
            self.filled_a_cache = True
            self._guarded(self.reach.add, result)
        return self._on_memoized

    def _event(self, frame: FrameType, event: str, argument: Any) -> Trace:
        if event == "line" and (line := self._lines[id(frame.f_code)].get(frame.f_lineno)):
            place = id(frame.f_code), frame.f_lineno, id(frame.f_globals)
            if place not in self._seen:
                self._seen.add(place)
                self._guarded(self._assume_reads, frame, line)
            if line.lookups or line.writes:
                self._guarded(self._follow_variables, frame, line)
            if _EXACT_TYPE_TEST.issubset(line.globals):
                self._guarded(_refuse_type_of_size, frame, line)
        elif event == "exception" and isinstance(argument[1], NotCaptured):  # the tracer's: a bare `except` can hide it
            self._refusal = self._refusal or argument[1]
        elif event == "return" and self.reach.is_outside(argument):
            self._guarded(self._check_returned, frame.f_back, argument)
        return self._on_event

    def _guarded(self, action: Callable[..., None], *arguments: Any) -> None:
        try:
            with torch_private.without_torch_function():  # the tracer must not take the guards' reads for the module's
                action(*arguments)
        except NotCaptured as refusal:
            self._refusal = self._refusal or refusal
            raise

    def _assume_reads(self, frame: FrameType, line: Line) -> None:
        if line.refusal:
            raise NotCaptured(line.refusal)
        if line.assigns_cell and self.reach.has_function(frame.f_code):
            raise NotCaptured("it keeps state in a closure")
        for path in line.globals:
            value = self._assume_global(frame, path)
            # Under any other name, `getattr` and the like are not followed, and so are not allowed.
            if path.root not in BY_NAME_FUNCTIONS or value is not getattr(builtins, path.root):
                self._assume_chain(value, path.attributes)
        for path in line.searched:
            value = self._assume_global(frame, path)
            if type(value) is set and not path.attributes and all(isinstance(item, type) for item in value):
                self.reach.assumptions.items(value)  # a registry: the line cannot get at its classes
            else:
                self._assume_chain(value, path.attributes)
        for statement in line.imports:
            self._assume_import(frame, statement)
        self.reach.use_names(line.names - self._idle_names)
        self.reach.use_cells(frame.f_code, line.cells)

    def _assume_global(self, frame: FrameType, path: Path) -> Any:
        value = self.reach.assumptions.entry(frame.f_globals, str(path.root))
        return self.reach.assumptions.entry(frame.f_builtins, str(path.root)) if value is MISSING else value

    def _assume_chain(self, value: Any, attributes: tuple[str, ...]) -> None:
        """Of a Python module that the chain only passes through, nothing else can be read."""
        while attributes and _is_plain_member(value, attributes[0]):
            value, attributes = self.reach.assumptions.entry(vars(value), attributes[0]), attributes[1:]
        self.reach.add(value)
        self.reach.use_names((*attributes, "__getattr__") if isinstance(value, ModuleType) else attributes)

    def _assume_import(self, frame: FrameType, statement: Import) -> None:
        """The import is done here, where it is not watched. The line then finds it done."""
        try:
            name = importlib.util.resolve_name(statement.module, frame.f_globals.get("__package__"))
            module = importlib.__import__(name, fromlist=statement.names)
        except ImportError:  # an optional package
            self.reach.assumptions.entry(sys.modules, statement.module)
            return
        self.reach.assumptions.entry(sys.modules, name)
        if not statement.names:
            self._assume_chain(module, ())
        for member in statement.names:
            self._assume_chain(module, (member,))

    def _follow_variables(self, frame: FrameType, line: Line) -> None:
        """What a line looks up by name, and what it writes into, depends on its variables' values each time."""
        for lookup in line.lookups:
            self._assume_lookup(lookup, frame)
        for write in line.writes:
            self._check_write(write, _value_of(write.target, frame, whole=False))

    def _assume_lookup(self, lookup: Lookup, frame: FrameType) -> None:
        name, holder = _value_of(lookup.name, frame), _value_of(lookup.holder, frame)
        was_there = id(holder) in self.reach.reached
        if lookup.is_own and holder is not MISSING and not was_there:
            return  # the call has made it
        if isinstance(holder, FunctionType) and was_there and not str(name).startswith("__"):
            self.reach.add_attributes_of(holder)
            self.reach.add()
        # A `__getattribute__` only passes on what its caller asks for, and that line has been looked at.
        if isinstance(name, str) and (name not in _WHOLE_STATE or frame.f_code.co_name == "__getattribute__"):
            self.reach.use_names([name])
        elif holder is not MISSING:
            self.reach.open(holder, with_classes=not (lookup.is_own or isinstance(name, str)))
        else:
            raise NotCaptured("it looks up attributes by names that it computes")

    def _check_write(self, write: Write, target: Any) -> None:
        # As a decorator, autocast notes in itself the settings that it puts back.
        if not self.reach.is_outside(target) or isinstance(target, torch.autocast):
            return
        is_held = write.target.is_item and isinstance(target, ContextVar)
        if isinstance(target, CONTAINERS) or is_held or write.is_attribute:
            raise NotCaptured(f"it keeps state in {write.target}")

    def _check_returned(self, caller: FrameType | None, result: Any) -> None:
        """As in `get_log().append(x)`, where no variable tells what is written into."""
        line = self._lines.get(id(caller.f_code), {}).get(caller.f_lineno) if caller else None
        for write in line.writes if line else ():
            if write.target.root is None and (write.is_attribute or isinstance(result, CONTAINERS)):
                raise NotCaptured(f"it keeps state in a {type(result).__name__} outside itself")


def _refuse_type_of_size(frame: FrameType, line: Line) -> None:
    """A symbol passes for an integer everywhere but in `type(n) is int`."""
    variables = leaves_in(list(frame.f_locals.values()))
    attributes = [_attribute(variable, name) for variable in variables for name in line.names]
    if line.names & _SIZE_NAMES or any(type(value) is SymbolicInt for value in (*variables, *attributes)):
        raise NotCaptured("it asks for the exact type of a size")


def _is_plain_member(value: Any, name: str) -> bool:
    return isinstance(value, ModuleType) and name in vars(value) and not hasattr(type(value), name)


def _value_of(operand: Operand, frame: FrameType, whole: bool = True) -> Any:
    """MISSING if only running code could tell. Without `whole`, an item's container stands for it."""
    if isinstance(operand, str):
        return operand
    if operand.root is None or (operand.is_item and whole):
        return MISSING
    value = (frame.f_globals if operand.is_global else frame.f_locals).get(operand.root, MISSING)
    for name in operand.attributes:
        value = MISSING if value is MISSING else _attribute(value, name)
    return value


def _attribute(holder: Any, name: str) -> Any:
    if isinstance(holder, nn.Module):
        for registry in REGISTRIES:
            if name in vars(holder).get(registry, ()):
                return vars(holder)[registry][name]
    value = inspect.getattr_static(holder, name, MISSING)
    if isinstance(value, MemberDescriptorType) and not isinstance(holder, type):
        return getattr(holder, name, MISSING)
    return MISSING if inspect.isdatadescriptor(value) else value
