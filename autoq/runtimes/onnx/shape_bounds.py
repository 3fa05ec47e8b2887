"""The input shapes for which an exported graph computes what the model does."""

import operator
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

# An expression is a number, an axis's name, or a list of an operator and its two operands.
OPERATORS: dict[str, Callable[[Any, Any], Any]] = {
    "+": operator.add,
    "-": operator.sub,
    "*": operator.mul,
    "//": operator.floordiv,
    "%": operator.mod,
    "max": lambda a, b: (a + b + abs(a - b)) // 2,
    "min": lambda a, b: (a + b - abs(a - b)) // 2,
    "==": operator.eq,
    "!=": operator.ne,
    "<": operator.lt,
    "<=": operator.le,
    ">": operator.gt,
    ">=": operator.ge,
    "and": operator.and_,
    "or": operator.or_,
}


def evaluate(expression: Any, leaf: Callable[[Any], Any], apply: Callable[[str, Any, Any], Any] | None = None) -> Any:
    if not isinstance(expression, list):
        return leaf(expression)
    name, a, b = expression[0], *(evaluate(part, leaf, apply) for part in expression[1:])
    return apply(name, a, b) if apply else OPERATORS[name](a, b)


def _words(expression: Any) -> str:
    text = evaluate(expression, str, lambda op, a, b: f"{op}({a}, {b})" if op in ("min", "max") else f"({a} {op} {b})")
    return text[1:-1] if text.startswith("(") else text


@dataclass(frozen=True)
class ShapeBounds:
    axes: dict[str, list[Any]] = field(default_factory=dict)  # for each input, each axis's name or its fixed size
    conditions: list[Any] = field(default_factory=list)
    frozen: list[str] = field(default_factory=list)  # the axes that the model leaves free, but the export does not

    def sizes(self, shapes: Mapping[str, Sequence[Any]]) -> dict[str, Any]:
        pairs = [pair for name, own in self.axes.items() for pair in zip(own, shapes[name], strict=False)]
        return {axis: size for axis, size in reversed(pairs) if isinstance(axis, str)}

    def objection(self, shapes: Mapping[str, Sequence[int]]) -> str | None:
        sizes = self.sizes(shapes)
        for name, own in self.axes.items():
            if [sizes.get(axis, axis) for axis in own] != list(shapes[name]):
                return f"{name} has the shape {list(shapes[name])}, not [{', '.join(map(str, own))}]"
        for condition in self.conditions:
            if not evaluate(condition, lambda leaf: sizes.get(leaf, leaf)):
                return f"it needs {_words(condition)}, and the sizes are {sizes}"
        return None

    def in_words(self) -> list[str]:
        return [*map(_words, self.conditions), *self.frozen]
