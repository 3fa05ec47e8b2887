"""Splits off the part of an optimized graph that no input's values reach, so that it need not run on every call."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from autoq.engine.ir.graph import Graph, pruned
from autoq.engine.ir.nesting import mapped
from autoq.engine.ir.ops import Op
from autoq.engine.ir.views import CONSTANTS, Buffer, View, Weight


class Split(NamedTuple):
    early: list[Op]
    results: list[Buffer]  # of the early operations, that the others read
    rest: list[Op]


def pinned_symbols(graph: Graph) -> set[int]:
    """Those that a guard holds to their hints: it says that a multiple of the symbol equals a number."""
    pinned: set[int] = set()
    for condition in graph.guards.conditions:
        size = condition.size
        if condition.relation == "==" and len(size.symbols) == 1:
            (number,) = size.symbols
            if all(factors in graph.symbols[number].terms for factors in size.terms if factors):
                pinned.add(number)
    return pinned


def split_constants(graph: Graph, symbols: Collection[int], admits: Callable[[Op], bool]) -> Split:
    """The early operations depend only on weights and on these symbols. Outputs stay: a caller may write to them."""
    outputs = {view.buffer for view in graph.outputs}
    known: set[Buffer] = set()
    early, rest = [], []
    for op in graph.ops:
        is_constant = all(isinstance(view.buffer, CONSTANTS) or view.buffer in known for view in op.reads)
        is_constant = is_constant and op.symbols.issubset(symbols) and not op.bound_symbols
        if is_constant and op.writes and outputs.isdisjoint(op.writes) and admits(op):
            early.append(op)
            known.update(op.writes)
        else:
            rest.append(op)
    results = list(dict.fromkeys(view.buffer for op in rest for view in op.reads if view.buffer in known))
    return Split(pruned(early, [whole(buffer) for buffer in results]), results, rest)


def whole(buffer: Buffer) -> View:
    return View(buffer, (buffer.size,), (1,))


def reading_weights(ops: Sequence[Op], weights: Mapping[Buffer, Weight]) -> list[Op]:
    """With each of these buffers replaced by its weight."""

    def swapped(leaf: Any) -> Any:
        return replace(leaf, buffer=weights[leaf.buffer]) if isinstance(leaf, View) and leaf.buffer in weights else leaf

    return [
        replace(op, **mapped(op.arguments, swapped)) if any(view.buffer in weights for view in op.reads) else op
        for op in ops
    ]
