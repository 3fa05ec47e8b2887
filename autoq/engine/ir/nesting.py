"""Walks nested arguments: tuples, lists, dicts and, unlike torch's pytrees, slices."""

from collections.abc import Callable
from typing import Any


def mapped(value: Any, function: Callable[[Any], Any]) -> Any:
    """The same nesting, with `function` applied to each leaf."""
    if isinstance(value, list):
        return [mapped(item, function) for item in value]
    if isinstance(value, tuple):
        make = getattr(value, "_make", tuple)  # a named tuple keeps its type
        return make([mapped(item, function) for item in value])
    if isinstance(value, dict):
        return {key: mapped(item, function) for key, item in value.items()}
    if isinstance(value, slice):
        return slice(*mapped((value.start, value.stop, value.step), function))
    return function(value)


def leaves_in(value: Any, kind: Any = object) -> list[Any]:
    """The leaves of one type, in order."""
    leaves: list[Any] = []
    _collect((value,), kind, leaves)
    return leaves


def _collect(items: Any, kind: Any, leaves: list[Any]) -> None:
    for item in items:
        if isinstance(item, (tuple, list)):
            _collect(item, kind, leaves)
        elif isinstance(item, dict):
            _collect(item.values(), kind, leaves)
        elif isinstance(item, slice):
            _collect((item.start, item.stop, item.step), kind, leaves)
        elif isinstance(item, kind):
            leaves.append(item)
