"""Keeps the data out of a model's pickle that only methods such as `__init__` and `fit` read.

A pickled function takes along every global and every variable of an enclosing function that it names.
"""

from collections import Counter, defaultdict
from collections.abc import Iterator
from types import CellType, CodeType, FunctionType, ModuleType
from typing import Any

from torch import nn

_NO_DATA = (ModuleType, type, int, float, type(None))


def names_in(code: CodeType) -> Iterator[str]:
    """Those by which it may reach a method."""
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from names_in(constant)
        elif isinstance(constant, str):
            yield constant


def optional_methods(model: nn.Module) -> dict[FunctionType, set[str]]:
    """The methods of its classes, with their names, but for those that Python or a base class may call unasked."""
    found, called = defaultdict[FunctionType, set[str]](set), set[str]()
    for cls in {type(part) for part in model.modules()}:
        definitions = [(name, value) for base in cls.__mro__ for name, value in vars(base).items()]
        counts = Counter(name for name, _ in definitions)
        called |= {name for name, count in counts.items() if count > 1 or name.startswith("__")}
        for name, value in definitions:
            if isinstance(value, FunctionType):
                found[value].add(name)
    return {method: names for method, names in found.items() if names.isdisjoint(called - {"__init__"})}


def _emptied(cell: CellType) -> CellType:
    try:
        return cell if isinstance(cell.cell_contents, _NO_DATA) else CellType()
    except ValueError:  # it is empty
        return cell


def without_data(method: FunctionType) -> FunctionType:
    """The same code with only the modules, classes and numbers that it names. For anything else it raises NameError."""
    kept: dict[str, Any] = {
        name: value
        for name, value in method.__globals__.items()
        if isinstance(value, _NO_DATA) or name in ("__name__", "__package__")
    }
    cells = tuple(map(_emptied, method.__closure__ or ()))
    twin = FunctionType(method.__code__, kept, method.__name__, method.__defaults__, cells)
    twin.__kwdefaults__ = method.__kwdefaults__
    return twin
