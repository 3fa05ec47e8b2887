"""What the user's code gets for a tensor's size while it is captured."""

import operator
from collections.abc import Callable
from typing import Any

import torch

from autoq.engine.ir.sizes import Guards, Int, Size, hint


class SymbolicInt(torch.SymInt):
    """Acts as the number that it stands for. Arithmetic stays symbolic, and any other use adds a guard.

    A subclass of int would not do, since `range` and the like read an int without asking it.
    """

    def __init__(self, size: Size, guards: Guards) -> None:
        self.size, self.guards = size, guards

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return int

    def __index__(self) -> int:
        return self.guards.fixed(self.size)

    __int__ = __round__ = __trunc__ = __floor__ = __ceil__ = __index__  # type: ignore[assignment]

    def __float__(self) -> float:
        return float(self.__index__())

    def __bool__(self) -> bool:
        return not self.guards.equal(self.size, 0)

    def __hash__(self) -> int:
        return hash(self.__index__())

    def __repr__(self) -> str:
        return repr(self.__index__())

    def __format__(self, spec: str) -> str:
        return format(self.__index__(), spec)

    def __deepcopy__(self, memo: Any) -> Any:
        return self

    def __neg__(self) -> Any:
        return wrapped(-self.size, self.guards)

    def __pos__(self) -> Any:
        return self

    def __abs__(self) -> Any:
        return self if self >= 0 else -self

    def __getattr__(self, name: str) -> Any:
        return getattr(self.__index__() if hasattr(int, name) else 0, name)


def wrapped(size: Int, guards: Guards) -> Any:
    return SymbolicInt(size, guards) if isinstance(size, Size) else size


def size_of(value: Any) -> Any:
    return value.size if type(value) is SymbolicInt else value


def settled(value: Any) -> Any:
    """A size as a plain number, which later calls must then have too."""
    return value.__index__() if type(value) is SymbolicInt else value


def concrete(value: Any) -> Any:
    return hint(value.size) if type(value) is SymbolicInt else value


def _method(name: str, symbolic: Callable[[Guards, Any, Any], Any] | None, reflected: bool) -> Callable[..., Any]:
    def method(self: SymbolicInt, other: Any) -> Any:
        if isinstance(other, torch.Tensor):
            return NotImplemented
        order = -1 if reflected else 1
        if symbolic is None or type(other) not in (int, SymbolicInt):
            plain = self.__index__(), other.__index__() if type(other) is SymbolicInt else other
            return getattr(operator, f"__{name}__")(*plain[::order])
        return wrapped(symbolic(self.guards, *(self.size, size_of(other))[::order]), self.guards)

    return method


_ARITHMETIC: dict[str, Callable[[Guards, Any, Any], Any] | None] = {
    "add": lambda _, a, b: a + b,
    "sub": lambda _, a, b: a - b,
    "mul": lambda _, a, b: a * b,
    "floordiv": lambda _, a, b: a // b,
    "mod": lambda _, a, b: a - a // b * b,
    **dict.fromkeys(("truediv", "pow", "and", "or", "xor", "lshift", "rshift")),
}
_COMPARISONS: dict[str, Callable[[Guards, Any, Any], Any]] = {
    "eq": Guards.equal,
    "ne": lambda guards, a, b: not guards.equal(a, b),
    "le": Guards.at_most,
    "gt": lambda guards, a, b: not guards.at_most(a, b),
    "ge": lambda guards, a, b: guards.at_most(b, a),
    "lt": lambda guards, a, b: not guards.at_most(b, a),
}
for _name, _symbolic in (_ARITHMETIC | _COMPARISONS).items():
    setattr(SymbolicInt, f"__{_name}__", _method(_name, _symbolic, False))
    if _name in _ARITHMETIC:
        setattr(SymbolicInt, f"__r{_name}__", _method(_name, _symbolic, True))
