"""Makes the ONNX file itself fail on a shape that it was not traced for."""

import json
from dataclasses import asdict
from typing import Any

import numpy as np
import onnx
from onnx import helper

from autoq.runtimes.onnx.shape_bounds import ShapeBounds, evaluate
from autoq.runtimes.onnx.writer import Writer

_OPERATORS = {"+": "Add", "-": "Sub", "*": "Mul", "%": "Mod", "max": "Max", "min": "Min", "==": "Equal", "<": "Less"}
_OPERATORS |= {"<=": "LessOrEqual", ">": "Greater", ">=": "GreaterOrEqual", "and": "And", "or": "Or"}


def describe(model: onnx.ModelProto, bounds: ShapeBounds) -> None:
    helper.set_model_props(model, {"autoq.shape_bounds": json.dumps(asdict(bounds) | {"in_words": bounds.in_words()})})


def guard(writer: Writer, bounds: ShapeBounds) -> None:
    """Where a condition is false, an input is reshaped to a size that it does not have, in a node named for that."""
    if not bounds.conditions:
        return
    body, writer.nodes = writer.nodes, []
    places = bounds.sizes({name: [(name, axis) for axis in range(len(own))] for name, own in bounds.axes.items()})

    def op(kind: str, *inputs: str, **attributes: Any) -> str:
        return writer.op(kind, *inputs, output=f"autoq_guard_{len(writer.nodes)}", **attributes)

    def leaf(own: Any) -> str:
        if isinstance(own, int):
            return writer.constant([own], np.int64)
        return op("Gather", op("Shape", places[own][0]), writer.constant([places[own][1]], np.int64))

    def apply(name: str, a: str, b: str) -> str:
        if name == "//":
            return op("Div", op("Sub", a, op("Mod", a, b)), b)
        return op("Not", op("Equal", a, b)) if name == "!=" else op(_OPERATORS[name], a, b)

    read = {name for node in body for name in node.input}
    first = next((name for name, axes in bounds.axes.items() if name in read and axes), None)
    if first is not None:
        shape = op("Shape", first)
        for condition in bounds.conditions:
            shape = op("Add", shape, op("Cast", op("Not", evaluate(condition, leaf, apply)), to=onnx.TensorProto.INT64))
        checked = op("Reshape", first, shape)
        for node in writer.nodes:
            node.name = node.output[0]
        writer.nodes[-1].name = f"the model was exported only for {'; '.join(bounds.in_words())}"
        for node in body:
            node.input[:] = [checked if name == first else name for name in node.input]
    writer.nodes += body
