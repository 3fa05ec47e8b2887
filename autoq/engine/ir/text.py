"""Prints a graph, with a line for each operation."""

from collections.abc import Mapping
from dataclasses import MISSING, fields
from enum import Enum
from typing import Any

from autoq.engine.ir.activations import Activation
from autoq.engine.ir.graph import Graph
from autoq.engine.ir.layers import Product, Quantization, Table
from autoq.engine.ir.native_ops import Codes
from autoq.engine.ir.ops import Op
from autoq.engine.ir.views import Buffer, Scalar, View, Weight


class Printer:
    """Numbers the buffers as it meets them."""

    def __init__(self) -> None:
        self._numbers: dict[Buffer, int] = {}
        self._declared: dict[Buffer, View] = {}

    def _name(self, buffer: Buffer) -> str:
        if isinstance(buffer, Weight):
            return f"@{buffer.name}"
        if isinstance(buffer, Scalar):
            return repr(buffer.value)
        return f"%{self._numbers.setdefault(buffer, len(self._numbers))}"

    def _layout(self, view: View) -> str:
        text = self.value(list(view.shape))
        if not view.is_contiguous():
            text += "{" + ", ".join(map(str, view.strides)) + "}"
        return text if view.offset == 0 else f"{text}+{view.offset}"

    def declaration(self, view: View) -> str:
        self._declared[view.buffer] = view
        return f"{self._name(view.buffer)}: {view.dtype}{self._layout(view)}"

    def _view(self, view: View) -> str:
        """A view that is not the one declared shows its shape, and its strides and offset unless they are plain."""
        is_plain = self._declared.get(view.buffer) == view or (isinstance(view.buffer, Weight) and view.is_flat())
        if is_plain or isinstance(view.buffer, Scalar):
            return self._name(view.buffer)
        return self._name(view.buffer) + self._layout(view)

    def _named(self, values: Mapping[str, Any]) -> str:
        return ", ".join(f"{name}={self.value(value)}" for name, value in values.items() if value is not None)

    def value(self, value: Any) -> str:
        if isinstance(value, View):
            return self._view(value)
        if isinstance(value, Codes):
            return f"codes({self.value(value.data)}, {self.value(value.scale)}, {self.value(value.zero)})"
        if isinstance(value, Activation) and value == Activation(value.kind):
            return value.kind
        if hasattr(value, "_asdict"):
            return f"({self._named(value._asdict())})"
        if isinstance(value, Mapping):
            return "{" + self._named(value) + "}"
        if isinstance(value, tuple | list):
            return "[" + ", ".join(map(self.value, value)) + "]"
        return str(value) if isinstance(value, str | Enum) else repr(value)

    def op(self, op: Op) -> str:
        defaults = {field.name: field.default for field in fields(op)}
        shown = {
            name: value
            for name, value in op.arguments.items()
            if name != "layers"
            and not isinstance(value, Product | Table | Quantization)
            and (defaults[name] is MISSING or value != defaults[name])
            and value != {}
        }
        call = f"{type(op).__name__}({self._named(shown)})"
        results = ", ".join(map(self.declaration, op.results))
        line = f"{results} = {call}" if results else call
        return f"{line}  # {', '.join(op.layers)}" if op.layers else line


def as_text(graph: Graph) -> str:
    printer = Printer()
    lines = [f"input {printer.declaration(view)}" for view in graph.inputs]
    lines += [f"guard {condition}" for condition in graph.guards.conditions]
    lines += map(printer.op, graph.ops)
    lines += [f"output {printer.value(view)}" for view in graph.outputs]
    return "\n".join(lines)
