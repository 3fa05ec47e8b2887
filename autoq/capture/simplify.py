"""Simplifies each elementwise operation as it is recorded, so that a mask is no larger than what it says.

transformers builds `True & (queries >= 0) & padding` over [batch, 1, queries, keys]. Here that becomes a view of
`padding`. Every rewrite is exact.
"""

from dataclasses import replace
from typing import TYPE_CHECKING, Any, NamedTuple

import torch

from autoq.capture import torch_index_calls  # noqa: F401  (it registers its calls)
from autoq.capture.dtypes import torch_dtype
from autoq.capture.torch_calls import torch_call
from autoq.capture.values import Externals
from autoq.engine.ir.dtypes import BOOL, FLOAT32, INT64, DType
from autoq.engine.ir.index_ops import INTEGERS, Full, Number
from autoq.engine.ir.nesting import mapped
from autoq.engine.ir.ops import COMPARISONS, Arange, Cast, Elementwise, Function, Op, Operand, Where
from autoq.engine.ir.sizes import Int, Size, hint
from autoq.engine.ir.views import Shape, View

if TYPE_CHECKING:
    from autoq.capture.graph_builder import GraphBuilder

_ARITHMETIC = frozenset([Function.ADD, Function.SUBTRACT, Function.MULTIPLY, Function.DIVIDE])
# These round alike in torch and in native code. A logarithm may not, and log(x) / log(x) must stay 1.
_FOLDED = _ARITHMETIC | COMPARISONS | {Function.NEGATE, Function.SQRT, Function.NOT, Function.AND, Function.OR}


class Span(NamedTuple):
    """The least and the greatest of some integers."""

    least: Int
    greatest: Int


def full(graph: "GraphBuilder", value: Number, dtype: DType, shape: Shape = ()) -> View:
    if not isinstance(value, Size):
        exact = torch.tensor(value, dtype=torch.float64 if isinstance(value, float) else None, device="cpu")
        value = exact.to(torch_dtype(dtype)).item()
    return graph.add(Full(value=value, out=View.new(dtype, ()))).broadcast(shape, graph.guards)


def constant_of(graph: "GraphBuilder", operand: Operand) -> Number | None:
    """The number that it is, or is filled with."""
    if not isinstance(operand, View):
        return operand
    source = graph.writer.get(operand.buffer)
    return source.value if isinstance(source, Full) else None


def span_of(graph: "GraphBuilder", operand: Operand) -> Span | None:
    """Of an integer, or of any view of a range."""
    if type(operand) is int or isinstance(operand, Size):
        return Span(operand, operand)
    source = graph.writer.get(operand.buffer) if isinstance(operand, View) else None
    if not isinstance(source, Arange):
        return None
    assert isinstance(operand, View)
    return Span(source.start + source.step * operand.offset, source.start + source.step * operand.last_index)


def _as_result(graph: "GraphBuilder", operand: Operand, out: View) -> View:
    if isinstance(operand, View):
        return operand.broadcast(out.shape, graph.guards)
    return full(graph, operand, out.dtype, out.shape)


def _folded(graph: "GraphBuilder", op: Elementwise | Cast) -> View | None:
    """Where every operand is a number."""
    constants = [constant_of(graph, view) for view in op.reads]
    if None in constants or (isinstance(op, Elementwise) and op.function not in _FOLDED):
        return None
    if isinstance(op, Cast) and isinstance(constants[0], Size) and op.x.dtype == INT64 and op.out.dtype == FLOAT32:
        return full(graph, constants[0], FLOAT32, op.out.shape)
    if op.out.dtype not in (*INTEGERS, FLOAT32):
        return None
    operands = op.operands if isinstance(op, Elementwise) else [op.x]
    if any(isinstance(constant_of(graph, operand), Size) for operand in operands):
        return None

    def as_tensor(leaf: Any) -> Any:
        if not isinstance(leaf, View):
            return leaf
        return torch.tensor(constant_of(graph, leaf), dtype=torch_dtype(leaf.dtype), device="cpu")

    function, args, _ = torch_call(op, Externals({}, {}, {}))
    return full(graph, function(*mapped(args, as_tensor)).item(), op.out.dtype, op.out.shape)


def _changes_nothing(function: Function, number: Number | None, is_second: bool, dtype: DType) -> bool:
    if function is Function.MULTIPLY or (function is Function.DIVIDE and is_second):
        return number == 1
    if function is Function.ADD or (function is Function.SUBTRACT and is_second):
        return number == 0 and dtype in INTEGERS  # adding 0.0 changes -0.0
    if function is Function.AND:
        return number == 1 and dtype == BOOL
    return function is Function.OR and number == 0


def _without_identity(graph: "GraphBuilder", op: Elementwise) -> View | None:
    for place, operand in enumerate(op.operands):
        other = op.operands[1 - place] if len(op.operands) == 2 else None
        number = constant_of(graph, operand)
        if isinstance(other, View) and _changes_nothing(op.function, number, place == 1, op.out.dtype):
            return _as_result(graph, other, op.out)
    return None


def _shifted_range(graph: "GraphBuilder", op: Elementwise) -> View | None:
    """A range plus a number is a range."""
    if op.function not in (Function.ADD, Function.SUBTRACT):
        return None
    x, shift = op.operands
    if not (isinstance(x, View) and isinstance(shift, int | Size)):
        return None
    if not isinstance(source := graph.writer.get(x.buffer), Arange):
        return None
    start = source.start + shift if op.function is Function.ADD else source.start - shift
    shifted = graph.add(Arange(start=start, step=source.step, out=View.new(INT64, source.out.shape)))
    return _as_result(graph, replace(x, buffer=shifted.buffer), op.out)


def _always_true(graph: "GraphBuilder", op: Elementwise) -> View | None:
    """A comparison of ranges, such as that of a newest token's position with those of the cached ones."""
    if op.function not in (Function.LESS_EQUAL, Function.GREATER_EQUAL):
        return None
    lower, upper = (span_of(graph, x) for x in op.operands[:: 1 if op.function is Function.LESS_EQUAL else -1])
    if lower is None or upper is None or hint(lower.greatest) > hint(upper.least):
        return None
    # Any guard but "it is not negative" might hold by chance, and then cost a capture for other sizes.
    if isinstance(upper.least - lower.greatest, Size) and lower.greatest != 0:
        return None
    graph.guards.at_most(lower.greatest, upper.least)
    return full(graph, True, BOOL, op.out.shape)


def _with_numbers(graph: "GraphBuilder", op: Elementwise | Where) -> View | None:
    """Passes know a scale or a fill by its being a number."""

    def as_number(leaf: Any) -> Any:
        is_float = isinstance(leaf, View) and leaf.dtype == FLOAT32
        return number if is_float and isinstance(number := constant_of(graph, leaf), float) else leaf

    if isinstance(op, Elementwise) and op.function not in _ARITHMETIC | COMPARISONS:
        return None
    rewritten = replace(op, **mapped(op.arguments, as_number))
    return _recorded(graph, rewritten) if 0 < len(rewritten.reads) < len(op.reads) else None


def _recorded(graph: "GraphBuilder", op: Elementwise | Where) -> View:
    """Records it with a result that has size 1 along each axis on which all its operands repeat themselves."""
    views = [view.broadcast(op.out.shape, graph.guards) for view in op.reads]
    shape = [size if any(view.strides[axis] != 0 for view in views) else 1 for axis, size in enumerate(op.out.shape)]

    def distinct(leaf: Any) -> Any:
        return leaf.unbroadcast() if isinstance(leaf, View) else leaf

    out = View.new(op.out.dtype, shape, op.out.order)
    return _as_result(graph, graph.add(replace(op, **mapped(op.arguments, distinct), out=out)), op.out)


def _unexpanded(graph: "GraphBuilder", op: Elementwise | Where) -> View | None:
    if graph.is_after_layers(op.reads) or not any(view.is_broadcast() for view in op.reads):
        return None
    return _recorded(graph, op)


def _chosen(graph: "GraphBuilder", op: Where) -> View | None:
    mask = constant_of(graph, op.mask)
    return None if mask is None else _as_result(graph, op.if_true if mask else op.if_false, op.out)


def simplified(graph: "GraphBuilder", op: Op) -> View | None:
    """A view with the values of the operation's result, if those can be had with less work."""
    if isinstance(op, Cast):
        return _folded(graph, op)
    if isinstance(op, Where):
        return _chosen(graph, op) or _with_numbers(graph, op) or _unexpanded(graph, op)
    if isinstance(op, Elementwise):
        for rewrite in _folded, _without_identity, _shifted_range, _always_true, _with_numbers, _unexpanded:
            if view := rewrite(graph, op):
                return view
    return None
