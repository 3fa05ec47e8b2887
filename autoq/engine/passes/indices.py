"""Lowers what reads or writes integers and booleans: masks, positions, and the branches on their values."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from autoq.engine.ir.dtypes import BOOL, FLOAT32, INT32, INT64, UINT8, DType
from autoq.engine.ir.graph import Graph
from autoq.engine.ir.index_ops import INTEGERS, Expect, Full, Tally
from autoq.engine.ir.native_indices import EVALUATE_AXES, Evaluate, IntegerFunction, Require, Scan
from autoq.engine.ir.nesting import leaves_in, mapped
from autoq.engine.ir.ops import COMPARISONS, Arange, Cast, Elementwise, Function, Op, Operand, Where
from autoq.engine.ir.sizes import Int, Size, product
from autoq.engine.ir.views import Buffer, View, merged_axes, views_in
from autoq.engine.passes.emitter import Emitter, Rule
from autoq.engine.passes.target import Target

_RANGES = {BOOL: (0, 1), UINT8: (0, 255), INT32: (-(2**31), 2**31 - 1), INT64: (-(2**63), 2**63 - 1)}
_SWAPPED = {Function.GREATER: IntegerFunction.LESS, Function.GREATER_EQUAL: IntegerFunction.LESS_EQUAL}
_BY_NAME = {function.value: function for function in IntegerFunction}  # a Function of the same name means the same


def _known(emit: Emitter, operand: Operand) -> Operand:
    """An integer that fills a tensor is given as a number, and so needs no job."""
    source = emit.graph.writer.get(operand.buffer) if isinstance(operand, View) else None
    return source.value if isinstance(source, Full) and source.out.dtype in INTEGERS else operand


def _operand(emit: Emitter, operand: Operand, out: View) -> View | Int:
    operand = View.of_number(operand) if isinstance(operand, float) else _known(emit, operand)
    if isinstance(operand, View):
        return operand.broadcast(out.shape, emit.guards)
    return operand if isinstance(operand, Size) else int(operand)


def _evaluate(emit: Emitter, function: IntegerFunction, given: Sequence[Operand], out: View) -> Evaluate | None:
    if any(view.dtype not in (*INTEGERS, FLOAT32) for view in views_in([given, out])):
        return None
    operands = [_operand(emit, operand, out) for operand in given]
    merged = merged_axes([view.permuted(out.order) for view in (out, *views_in(operands))])
    if merged[0].rank > EVALUATE_AXES:
        return None
    out, *views = (view.with_rank(EVALUATE_AXES) for view in merged)
    arranged = tuple(views.pop(0) if isinstance(operand, View) else operand for operand in operands)
    return Evaluate(function=function, operands=arranged, out=out)


def _with_float_sizes(emit: Emitter, op: Op) -> Any:
    """Native code reads a float from memory, so a size that is used as one is written there first."""

    def in_memory(leaf: Any) -> Any:
        if not isinstance(leaf, Size):
            return leaf
        full = Full(value=leaf, out=View.new(FLOAT32, ()))
        emit.add(_full(emit, full) or full)
        return full.out

    return replace(op, **mapped(op.arguments, in_memory)) if leaves_in(op.arguments, Size) else op


def _fit(emit: Emitter, operands: Sequence[Operand], dtype: DType) -> bool:
    """torch would convert a number to the tensors' type, or raise an error, and native code does neither."""
    least, greatest = _RANGES[dtype]
    for number in (_known(emit, operand) for operand in operands):
        if isinstance(number, float):
            return False
        if isinstance(number, View) or (isinstance(number, Size) and dtype == INT64):
            continue
        if not (emit.guards.at_most(least, number) and emit.guards.at_most(number, greatest)):
            return False
    return True


def _is_never_zero(emit: Emitter, divisor: Operand) -> bool:
    """torch raises an error for a zero, and native code does not."""
    divisor = _known(emit, divisor)
    return isinstance(divisor, int | Size) and not emit.guards.equal(divisor, 0)


def _as_native(function: Function, operands: Sequence[Operand], dtype: DType) -> tuple[IntegerFunction | None, Any]:
    if function in _SWAPPED:
        return _SWAPPED[function], operands[::-1]
    if function is Function.NEGATE:
        return IntegerFunction.SUBTRACT, (0, *operands)
    if function is Function.NOT:
        return IntegerFunction.XOR, (*operands, 1 if dtype == BOOL else -1)
    return _BY_NAME.get(function.value), operands


def _elementwise(emit: Emitter, op: Elementwise) -> Op | None:
    dtype = op.reads[0].dtype
    if dtype == FLOAT32:
        op = _with_float_sizes(emit, op)
        if op.function not in COMPARISONS:
            return op
        op = replace(op, operands=tuple(x if isinstance(x, View) else float(x) for x in op.operands))
    elif dtype not in INTEGERS or not _fit(emit, op.operands, dtype):
        return None
    function, operands = _as_native(op.function, op.operands, dtype)
    if function in (IntegerFunction.FLOOR_DIVIDE, IntegerFunction.REMAINDER) and not _is_never_zero(emit, operands[1]):
        return None
    return _evaluate(emit, function, operands, op.out) if function else None


def _where(emit: Emitter, op: Where) -> Op | None:
    if op.out.dtype == FLOAT32:
        return _with_float_sizes(emit, op)
    operands = op.mask, op.if_true, op.if_false
    if op.out.dtype not in INTEGERS or not _fit(emit, operands, op.out.dtype):
        return None
    return _evaluate(emit, IntegerFunction.CHOOSE, operands, op.out)


def _cast(emit: Emitter, op: Cast) -> Op | None:
    if op.x.dtype in INTEGERS and not _fit(emit, [op.x], op.x.dtype):
        return None
    if (op.x.dtype, op.out.dtype) == (FLOAT32, BOOL):
        return _evaluate(emit, IntegerFunction.NOT_EQUAL, [op.x, 0.0], op.out)
    return _evaluate(emit, IntegerFunction.CONVERT, [op.x], op.out)


def _full(emit: Emitter, op: Full) -> Op | None:
    if op.out.dtype in INTEGERS and not _fit(emit, [op.value], op.out.dtype):
        return None
    return _evaluate(emit, IntegerFunction.CONVERT, [op.value], op.out)


def _arange(emit: Emitter, op: Arange) -> Op | None:
    return _evaluate(emit, IntegerFunction.COUNT, [op.start, op.step], op.out)


def _tally(emit: Emitter, op: Tally) -> Scan | None:
    rows, count = product(op.x.shape[:-1]), op.x.shape[-1]
    out = op.out.reshaped((rows, count if op.kind == "cumulative_sum" else 1))
    if out is None or out.dtype not in (*INTEGERS, FLOAT32):
        return None
    x = op.x.reshaped((rows, count)) or View(emit.copy(op.x).buffer, (rows, count), (count, 1))
    return Scan(kind=op.kind, x=x, out=out)


def _expect(emit: Emitter, op: Expect) -> Require:
    return Require(x=op.args[0], expected=int(op.expected))


RULES: Mapping[type[Op], Rule] = {
    Elementwise: _elementwise,
    Where: _where,
    Cast: _cast,
    Full: _full,
    Arange: _arange,
    Tally: _tally,
    Expect: _expect,
}


def lower_indices(graph: Graph, target: Target) -> Sequence[Op]:
    return Emitter(graph, target).lowered(RULES) if target.native else graph.ops


def guards_first(graph: Graph, target: Target) -> Sequence[Op]:
    """So that a call which is meant for another program ends before it has done any other work."""
    guards: dict[tuple[View, int], Op] = {}
    for op in graph.ops:
        if isinstance(op, Require):
            guards.setdefault((op.x, op.expected), op)
    ops = [op for op in graph.ops if not isinstance(op, Require) or guards[op.x, op.expected] is op]

    needed: set[Buffer] = set()
    first: list[Op] = []
    for op in reversed(ops):
        if isinstance(op, Require) or not needed.isdisjoint(op.writes):
            needed.update(view.buffer for view in op.reads)
            first.insert(0, op)
    found_later = {number for op in ops for number in op.bound_symbols}
    if any(op.symbols & found_later for op in first):
        return ops
    return list(dict.fromkeys([*first, *ops]))
