"""What each line writes into and looks up by name, found by following the interpreter's stack through the bytecode."""

import dis
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, replace
from types import CodeType

from autoq.capture.guards.lines import UNKNOWN, Line, Lookup, Operand, Path, Write

# The methods by which the built-in containers and NumPy's arrays change themselves.
MUTATORS = frozenset(
    {"append", "appendleft", "extend", "extendleft", "insert", "remove", "pop", "popleft", "popitem", "clear"}
    | {"add", "discard", "update", "setdefault", "sort", "reverse", "rotate", "move_to_end", "fill", "put", "resize"}
    | {"difference_update", "intersection_update", "symmetric_difference_update", "__setitem__", "__delitem__"}
)
GLOBAL_LOADS = frozenset({"LOAD_GLOBAL", "LOAD_NAME", "LOAD_FROM_DICT_OR_GLOBALS"})
ATTRIBUTE_LOADS = frozenset({"LOAD_ATTR", "LOAD_METHOD"})
ATTRIBUTE_STORES = frozenset({"STORE_ATTR", "DELETE_ATTR"})
IGNORED = frozenset({"EXTENDED_ARG", "NOP", "PRECALL", "KW_NAMES", "NOT_TAKEN"})

BY_NAME_FUNCTIONS = frozenset({"getattr", "hasattr", "setattr", "delattr", "vars"})
_BY_NAME_METHODS = frozenset({"__getattribute__", "__getattr__", "__setattr__", "__delattr__"})
_ITEM_METHODS = frozenset({"get", "setdefault"})
_ITEM_STORES = {"STORE_SUBSCR": 2, "DELETE_SUBSCR": 2, "STORE_SLICE": 3}  # how deep the container is in the stack
_NO_FALL_THROUGH = ("RETURN_VALUE", "RETURN_CONST", "RAISE_", "RERAISE", "JUMP_FORWARD", "JUMP_BACKWARD")


@dataclass(frozen=True, eq=False)
class _Namespace:
    """An object's `__dict__`, or with `is_get` its method `get`. All of it counts as read until a key is seen."""

    lookup: Lookup
    is_get: bool = False


_Slot = Operand | _Namespace


def variables_of(instruction: dis.Instruction) -> tuple[str, ...]:
    """From Python 3.13 on, one instruction may name two."""
    if instruction.opcode not in dis.haslocal and instruction.opcode not in dis.hasfree:
        return ()
    return instruction.argval if isinstance(instruction.argval, tuple) else (instruction.argval,)


class Stack:
    """Knows which of its slots hold a variable, a chain of attributes or a string. All else is UNKNOWN.

    A load that prepares a call fills two slots. Both get the callee, since their order differs between Pythons.
    """

    def __init__(self, code: CodeType) -> None:
        self._self = Path(code.co_varnames[0]) if code.co_argcount else UNKNOWN  # what `super()` stands for
        self._slots: list[_Slot] = []
        self._assigned: set[str] = set()  # by this line so far. The watcher sees variables only as a line starts.
        self._uncalled: list[Line] = []  # where `getattr` or the like is loaded, until its call is seen

    def follow(self, instructions: Iterable[tuple[dis.Instruction, Line]]) -> None:
        """Adds to each line its writes and lookups."""
        jumps: dict[int, list[list[_Slot]]] = defaultdict(list)  # the stacks that arrive at each offset
        falls_through, last_line = True, None
        for instruction, line in instructions:
            if line is not last_line:
                self._assigned, last_line = set(), line
            arrivals = jumps.pop(instruction.offset, [])
            self._slots = _merged([*arrivals, self._slots] if falls_through else arrivals)
            if instruction.opcode in dis.hasjrel:
                effect = dis.stack_effect(instruction.opcode, instruction.arg, jump=True)
                jumps[instruction.argval].append(self._slots[: max(len(self._slots) + effect, 0)] + [UNKNOWN] * effect)
            if instruction.opname not in IGNORED:
                self._note_write(instruction, line)
                self._execute(instruction, line)
            falls_through = not instruction.opname.startswith(_NO_FALL_THROUGH)
        for line in self._uncalled:  # as in `reduce(getattr, names, self)`
            line.lookups.append(Lookup(UNKNOWN))

    def _peek(self, depth: int) -> _Slot:
        return self._slots[-depth] if depth <= len(self._slots) else UNKNOWN

    def _pop(self, count: int) -> list[_Slot]:
        taken = [self._peek(depth) for depth in range(count, 0, -1)]
        del self._slots[max(len(self._slots) - count, 0) :]
        return taken

    def _note_write(self, instruction: dis.Instruction, line: Line) -> None:
        operation = instruction.opname
        if operation in ATTRIBUTE_STORES or (operation in ATTRIBUTE_LOADS and instruction.argval in MUTATORS):
            target = self._peek(1)
        elif operation in _ITEM_STORES:
            target = self._peek(_ITEM_STORES[operation])
        elif operation == "BINARY_OP" and instruction.argrepr.endswith("="):
            target = self._peek(2)
        else:
            return
        if isinstance(target, _Namespace):
            line.writes.append(Write(_path(target.lookup.holder), is_attribute=True))
        else:
            line.writes.append(Write(_path(target), operation in ATTRIBUTE_STORES))

    def _execute(self, instruction: dis.Instruction, line: Line) -> None:
        operation, value, count = instruction.opname, instruction.argval, instruction.arg or 0
        effect = dis.stack_effect(instruction.opcode, instruction.arg, jump=False)
        if operation in GLOBAL_LOADS:
            self._slots += [Path(value, is_global=True)] * effect
            if value in BY_NAME_FUNCTIONS:
                self._uncalled.append(line)
        elif operation in ATTRIBUTE_LOADS or operation == "LOAD_SUPER_ATTR":
            taken = self._pop(1 if operation in ATTRIBUTE_LOADS else 3)
            self._slots += [_attribute(taken[-1], value, line)] * (len(taken) + effect)
        elif operation.startswith(("LOAD_FAST", "LOAD_DEREF")):
            self._slots += [UNKNOWN if name in self._assigned else Path(name) for name in variables_of(instruction)]
        elif operation == "LOAD_CONST":
            self._slots.append(value if isinstance(value, str) else UNKNOWN)
        elif operation == "COPY":
            copied, *above = self._pop(count)
            self._slots += [_operand(copied), *above, _operand(copied)]
        elif operation == "SWAP":
            deepest, *between, top = self._pop(count)
            self._slots += [top, *between, deepest]
        elif operation == "BINARY_SUBSCR" or (operation == "BINARY_OP" and instruction.argrepr == "[]"):
            self._slots.append(_item(*self._pop(2)))
        elif operation == "CONTAINS_OP":
            _item(*reversed(self._pop(2)))
            self._slots.append(UNKNOWN)
        elif operation == "CALL":
            first, second, *arguments = self._pop(count + 2)
            self._slots.append(self._call(second if first == UNKNOWN else first, arguments, line))
        else:
            self._assigned.update(variables_of(instruction) if operation.startswith("STORE_") else ())
            results = _result_count(operation, effect)
            self._pop(results - effect)
            self._slots += [UNKNOWN] * results

    def _call(self, callee: _Slot, slots: list[_Slot], line: Line) -> _Slot:
        """Returns its result."""
        arguments = list(map(_operand, slots))
        if isinstance(callee, _Namespace):
            return _item(callee, arguments[0]) if callee.is_get and arguments else UNKNOWN
        callee = _path(callee)
        if callee.attributes:
            return _call_method(
                replace(callee, attributes=callee.attributes[:-1]), callee.attributes[-1], arguments, line
            )
        if callee.is_global and callee.root == "super":
            return arguments[1] if len(arguments) == 2 else self._self
        if callee.is_global and callee.root in BY_NAME_FUNCTIONS and arguments:
            del self._uncalled[-1:]
            return _call_by_name(str(callee.root), arguments, line)
        return UNKNOWN


def _result_count(operation: str, effect: int) -> int:
    """Of an instruction that is not followed. If it errs, it is by too many, which only loses what was known."""
    if operation.startswith(("POP_", "STORE_", "DELETE_", "JUMP_FORWARD")) and "LOAD" not in operation:
        return 0
    if operation.startswith(("PUSH_NULL", "LOAD_", "BUILD_")) and effect > 0:
        return effect
    return max(effect + 1, 1)


def _call_by_name(function: str, arguments: list[Operand], line: Line) -> _Slot:
    if function == "vars":
        return _namespace(arguments[0], line)
    is_write = function in ("setattr", "delattr")
    line.lookups.append(Lookup(arguments[0], _first(arguments[1:]), is_own=is_write))
    if is_write:
        line.writes.append(Write(_path(arguments[0]), is_attribute=True))
    return UNKNOWN


def _call_method(holder: Path, method: str, arguments: list[Operand], line: Line) -> _Slot:
    if method in _BY_NAME_METHODS:
        is_unbound = len(arguments) == (3 if method == "__setattr__" else 2)  # as in `object.__setattr__(x, name, 1)`
        target, names = (arguments[0], arguments[1:2]) if is_unbound else (holder, arguments[:1])
        if names == ["__dict__"]:
            return _namespace(target, line)
        line.lookups.append(Lookup(target, _first(names), is_own=method in ("__setattr__", "__delattr__")))
    return _item(holder, UNKNOWN) if method in _ITEM_METHODS else UNKNOWN


def _first(arguments: list[Operand]) -> Operand:
    return arguments[0] if arguments else UNKNOWN


def _operand(slot: _Slot) -> Operand:
    return UNKNOWN if isinstance(slot, _Namespace) else slot


def _path(slot: _Slot) -> Path:
    return slot if isinstance(slot, Path) else UNKNOWN


def _namespace(holder: Operand, line: Line) -> _Namespace:
    line.lookups.append(Lookup(holder, is_own=True))
    return _Namespace(line.lookups[-1])


def _attribute(holder: _Slot, name: str, line: Line) -> _Slot:
    if isinstance(holder, _Namespace) and name == "get":
        return _Namespace(holder.lookup, is_get=True)
    if name == "__dict__":
        return _namespace(_operand(holder), line)
    path = _path(holder)
    if path.is_item:
        return Path(None, attributes=(name,)) if name in _BY_NAME_METHODS else path
    return replace(path, attributes=(*path.attributes, name))


def _item(container: _Slot, key: _Slot) -> Path:
    if isinstance(container, _Namespace):
        container.lookup.name = _operand(key)
        return replace(_path(container.lookup.holder), is_item=True)
    return replace(_path(container), is_item=True) if _path(container).root else UNKNOWN


def _merged(stacks: list[list[_Slot]]) -> list[_Slot]:
    """What is known of the stack where several ways through the code meet."""
    if len(stacks) == 1:
        return stacks[0]
    from_top = zip(*map(reversed, stacks), strict=False)
    return [slots[0] if len(set(slots)) == 1 else UNKNOWN for slots in from_top][::-1]
