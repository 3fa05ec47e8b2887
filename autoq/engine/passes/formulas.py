"""Finds activations and norms that are written out, by the structure of their formulas."""

import math
import operator
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any

from autoq.engine.ir.activations import Activate, Activation, ActivationKind
from autoq.engine.ir.dtypes import FLOAT32
from autoq.engine.ir.graph import Graph
from autoq.engine.ir.image_ops import Norm, NormKind, NormParameters
from autoq.engine.ir.nesting import leaves_in
from autoq.engine.ir.ops import Copy, DotProductAttention, Elementwise, Function, Op, Reduce, Softmax, Where
from autoq.engine.ir.sizes import Size
from autoq.engine.ir.views import Buffer, View
from autoq.engine.passes.algebra import Formula, NoNormalForm
from autoq.engine.passes.target import Target

_HUGE = 1e18  # its square is near the largest float32
_MOST_OPS = 12  # the longest formula, GELU by tanh, takes nine

X = Formula.atom("x")
clamp = partial(Formula.atom, "clamp")
erf = partial(Formula.atom, "erf")
exp = partial(Formula.atom, "exp")
mean = partial(Formula.atom, "mean")
sigmoid = partial(Formula.atom, "sigmoid")
tanh = partial(Formula.atom, "tanh")
softplus = partial(Formula.atom, "softplus")  # of a value, beta and a threshold

# Each activation's definition, and then its other usual forms.
_ACTIVATIONS: Mapping[ActivationKind, Sequence[Callable[[Formula], Formula]]] = {
    ActivationKind.RELU: [lambda x: clamp(x, 0, math.inf)],
    ActivationKind.RELU6: [lambda x: clamp(x, 0, 6)],
    ActivationKind.GELU: [lambda x: 0.5 * x * (1 + erf(x / math.sqrt(2)))],
    ActivationKind.GELU_TANH: [lambda x: 0.5 * x * (1 + tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3)))],
    ActivationKind.QUICK_GELU: [lambda x: x * sigmoid(1.702 * x)],
    ActivationKind.SILU: [lambda x: x * sigmoid(x), lambda x: x / (1 + exp(-x))],
    ActivationKind.SIGMOID: [sigmoid, lambda x: 1 / (1 + exp(-x))],
    ActivationKind.TANH: [tanh],
    ActivationKind.HARDSWISH: [lambda x: x * clamp(x + 3, 0, 6) / 6, lambda x: x * clamp(x / 6 + 0.5, 0, 1)],
    ActivationKind.HARDSIGMOID: [lambda x: clamp(x + 3, 0, 6) / 6, lambda x: clamp(x / 6 + 0.5, 0, 1)],
    ActivationKind.MISH: [lambda x: x * tanh(softplus(x, 1, 20))],
}
_ACTIVATION_OF: Mapping[Hashable, ActivationKind] = {
    form(X).key: activation for activation, forms in _ACTIVATIONS.items() for form in forms
}
_FUNCTIONS: Mapping[Function, Callable[..., Formula]] = {
    Function.ADD: operator.add,
    Function.SUBTRACT: operator.sub,
    Function.MULTIPLY: operator.mul,
    Function.DIVIDE: operator.truediv,
    Function.POWER: operator.pow,
    Function.NEGATE: operator.neg,
    Function.SQRT: lambda x: x**0.5,
    Function.RSQRT: lambda x: x**-0.5,
    Function.RECIPROCAL: lambda x: x**-1,
    Function.EXP: exp,
    Function.ERF: erf,
    Function.CLAMP: clamp,
}


def _can_be_part(op: Op) -> bool:
    """Whether it is a function of each row by itself, in float, that formulas have."""
    if isinstance(op, Elementwise):
        has_size = any(isinstance(operand, Size) for operand in op.operands)
        raises_number = op.function is Function.POWER and not isinstance(op.operands[0], View)
        return op.function in _FUNCTIONS and op.out.dtype == FLOAT32 and not has_size and not raises_number
    if isinstance(op, Reduce):
        axis, *others = op.axes
        known_count = op.kind != "sum" or isinstance(op.x.shape[axis], int)
        along_rows = axis == op.x.rank - 1 or op.x.strides[axis] == 1  # as an image's channels are
        return op.out.dtype == FLOAT32 and along_rows and known_count and not others
    return isinstance(op, Activate) and op.out.dtype == FLOAT32


def _chains(last: Op, parts: Mapping[View, Op], place_of: Mapping[Op, int]) -> Iterator[tuple[View, list[Op]]]:
    """Ever longer runs of operations that end in `last` and read a single view, each with that view."""
    chain = [last]
    needed = set(last.reads)
    while len(chain) <= _MOST_OPS:
        if len(needed) == 1:
            yield next(iter(needed)), sorted(chain, key=place_of.__getitem__)
        sources = [parts[view] for view in needed if view in parts]
        if not sources:
            return
        latest = max(sources, key=place_of.__getitem__)
        chain.append(latest)
        needed = (needed - {latest.out}) | set(latest.reads)


def _variance(x: Formula) -> Formula:
    return mean((x - mean(x)) ** 2)


def _applied(op: Any, values: Mapping[View, Formula]) -> Formula:
    if isinstance(op, Elementwise):
        operands = [values[operand] if isinstance(operand, View) else operand for operand in op.operands]
        return _FUNCTIONS[op.function](*operands)
    x = values[op.x]
    if isinstance(op, Activate):
        kind, parameters, _ = op.activation
        return _ACTIVATIONS[kind][0](x) if kind in _ACTIVATIONS else Formula.atom(kind.value, x, *parameters)
    if op.kind == "variance":
        return _variance(x)
    return mean(x) * op.x.shape[op.axes[0]] if op.kind == "sum" else mean(x)


def _as_norm(formula: Formula, parts: Sequence[Formula]) -> tuple[NormKind, float] | None:
    """Its kind and its epsilon, which is the constant term of one of the formula's parts."""
    for eps in {part.constant for part in parts if part.constant >= 0}:
        if formula.key == (X * (mean(X**2) + eps) ** -0.5).key:
            return "rms_norm", eps
        # With no epsilon, a constant row gives whatever its mean's rounding leaves.
        if eps and formula.key == ((X - mean(X)) * (_variance(X) + eps) ** -0.5).key:
            return "layer_norm", eps
    return None


def _replacement(x: View, chain: Sequence[Op]) -> list[Op] | None:
    out = chain[-1].out
    values = {x: X}
    try:
        for op in chain:
            values[op.out] = _applied(op, values)
    except NoNormalForm:
        return None
    reduced = {op.axes[0] for op in chain if isinstance(op, Reduce)}
    if not reduced:
        activation = _ACTIVATION_OF.get(values[out].key)
        return [Activate(activation=Activation(activation), x=x, out=out)] if activation else None
    if len(reduced) > 1 or not (match := _as_norm(values[out], list(values.values()))):
        return None
    kind, eps = match
    axes = sorted(range(x.rank), key=reduced.__contains__)  # with that one last
    x, out = x.permuted(axes), out.permuted(axes)
    norm = partial(Norm, kind=kind, x=x, parameters=NormParameters(eps=eps))
    if out.has_adjacent_columns():
        return [norm(out=out)]
    in_rows = View.new(FLOAT32, out.shape)
    return [norm(out=in_rows), Copy(x=in_rows, out=out)]


def _as_clamp(op: Elementwise) -> Activate | None:
    """So that an epilogue can take it in."""
    x, *operands = op.operands
    bounds = tuple(bound for bound in operands if isinstance(bound, float) and not math.isnan(bound))
    if op.function is not Function.CLAMP or not isinstance(x, View) or len(bounds) != 2:
        return None
    return Activate(activation=Activation(ActivationKind.CLAMP, bounds), x=x, out=op.out)


def _holding_a_masks_fill(graph: Graph) -> set[Buffer]:
    """The buffers that a huge number of the model's can reach. Sums of those overflow in some orders and not others."""
    buffers: set[Buffer] = set()
    for op in graph.ops:
        numbers = leaves_in(op.arguments, float) if isinstance(op, Where | Elementwise) else []
        is_clamp = isinstance(op, Elementwise) and op.function is Function.CLAMP
        adds_one = not is_clamp and any(abs(number) > _HUGE for number in numbers)
        passes_one_on = any(view.buffer in buffers for view in op.reads)
        if (adds_one or passes_one_on) and not isinstance(op, Softmax | DotProductAttention):
            buffers.update(op.writes)
    return buffers


def find_formulas(graph: Graph, target: Target) -> list[Op]:
    """The last operation of the longest formula is replaced. The others go unless something else reads them."""
    place_of = {op: place for place, op in enumerate(graph.ops)}
    parts = {op.out: op for op in graph.ops if _can_be_part(op)}  # by their results
    overflowing = _holding_a_masks_fill(graph)
    parts = {out: op for out, op in parts.items() if not (isinstance(op, Reduce) and out.buffer in overflowing)}
    ops: list[Op] = []
    for last in graph.ops:
        replacement = [last]
        if isinstance(last, Elementwise) and last.out in parts:
            replacement = [_as_clamp(last) or last]
            for x, chain in _chains(last, parts, place_of):
                if x.shape == last.out.shape:
                    replacement = _replacement(x, chain) or replacement
        ops += replacement
    return ops
