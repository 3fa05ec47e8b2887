"""Reads from an exported program the shapes that it was traced for: a Python branch on a size is frozen into it."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from functools import reduce
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from autoq.runtimes.onnx.shape_bounds import ShapeBounds

_SYMPY = {"Add": "+", "Mul": "*", "FloorDiv": "//", "CleanDiv": "//", "Mod": "%", "PythonMod": "%", "Max": "max"}
_SYMPY |= {"Min": "min", "And": "and", "Or": "or"}
_IMAGE_AXES = {4: ["batch", "channels", "height", "width"], 5: ["batch", "channels", "depth", "height", "width"]}


def _expression(expression: Any, names: Mapping[Any, str]) -> Any:
    if expression.is_Integer or expression.is_Symbol:
        return names[expression] if expression.is_Symbol else int(expression)
    parts = [_expression(part, names) for part in expression.args]
    if expression.is_Pow and isinstance(parts[1], int) and parts[1] > 0:
        return reduce(lambda a, b: ["*", a, b], [parts[0]] * parts[1])
    name = expression.rel_op if expression.is_Relational else _SYMPY[type(expression).__name__]
    return reduce(lambda a, b: [name, a, b], parts)


def _axis_name(name: str, tensor: Tensor, axis: int) -> str:
    if tensor.is_floating_point() and tensor.dim() in _IMAGE_AXES:
        return _IMAGE_AXES[tensor.dim()][axis]
    if axis == 1 and not tensor.is_floating_point():
        return "sequence"
    return "batch" if axis == 0 else "length" if tensor.dim() < 4 else f"{name}_axis_{axis}"


def _own_guards(environment: Any) -> Iterator[Any]:
    """Those from the model's code. torch's own choose among layouts, or show in the sizes' ranges."""
    for guard in environment.guards:
        place = guard.sloc.framework_loc
        if str(Path(torch.__file__).parent) not in str(getattr(place, "filename", place)):
            yield environment.simplify(guard.expr)


def bounds_of(program: Any, inputs: Mapping[str, Tensor]) -> ShapeBounds:
    wanted = program.graph_signature.user_inputs
    shapes = [
        node.meta["val"].shape for node in program.graph.nodes if node.name in wanted and node.op == "placeholder"
    ]
    names: dict[Any, str] = {}
    axes: dict[str, list[Any]] = {name: [] for name in inputs}
    found, examples, environment = [], {}, None
    for (name, tensor), shape in zip(inputs.items(), shapes, strict=True):
        for axis, size in enumerate(shape):
            if isinstance(size, int) or size.node.expr.is_Integer:
                axes[name].append(tensor.shape[axis])
                continue
            own, environment = _axis_name(name, tensor, axis), size.node.shape_env
            own = names.setdefault(size.node.expr, f"{name}_{own}_{axis}" if own in names.values() else own)
            axes[name].append(own)
            examples[own] = tensor.shape[axis]
    for expression, name in names.items():
        if (allowed := program.range_constraints.get(expression)) is not None:
            found += [[">=", name, int(allowed.lower)]] * bool(allowed.lower > 2)  # export takes each size as 2 or more
            found += [["<=", name, int(allowed.upper)]] if allowed.upper.is_Integer and allowed.upper < 2**31 else []
    derived = [(names[own], own) for own in names if not own.is_Symbol]
    for derives, expression in [
        *derived,
        *((None, guard) for guard in (_own_guards(environment) if environment else ())),
    ]:
        if symbols := [symbol for symbol in expression.free_symbols if symbol in environment.var_to_sources]:  # type: ignore[union-attr]
            try:
                found.append(
                    ["==", derives, _expression(expression, names)] if derives else _expression(expression, names)
                )
            except KeyError:  # what cannot be checked is held to the sizes that it was traced with
                held = [own for size, own in names.items() if size.free_symbols.intersection(symbols)]
                found += [["==", own, examples[own]] for own in held]
    return ShapeBounds(axes, list({repr(own): own for own in found}.values()))


def with_size(
    inputs: Mapping[str, Tensor], axes: Mapping[str, Sequence[Any]], which: Collection[str], size: int
) -> list[Tensor]:
    return [
        tensor[tuple(slice(size if own in which else None) for own in axes[name])].contiguous()
        for name, tensor in inputs.items()
    ]
