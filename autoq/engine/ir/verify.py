"""Checks a graph against the rules of the IR, as is done after capture and after each pass."""

from autoq.engine.ir.checker import Checker, InvalidGraph, samples_within
from autoq.engine.ir.graph import Graph
from autoq.engine.ir.ops import Op
from autoq.engine.ir.sizes import product
from autoq.engine.ir.text import Printer
from autoq.engine.ir.views import CONSTANTS, Buffer, Shape, View


class Verifier:
    """For the successive forms of one graph. Operations are frozen and guards only grow, so each is checked once."""

    def __init__(self) -> None:
        self._checked_ops: set[Op] = set()
        self._checked_layouts: set[tuple[Shape, ...]] = set()
        self._guard_count = -1
        self._checker = Checker([])

    def __call__(self, graph: Graph, after: str) -> None:
        """Raises InvalidGraph, which names the operation and what it comes `after`."""
        if len(graph.guards.conditions) != self._guard_count:
            self._guard_count = len(graph.guards.conditions)
            self._checker = Checker(samples_within(graph.guards.conditions, [size.hint for size in graph.symbols]))
        written = {view.buffer for view in graph.inputs}
        unbound = {number for op in graph.ops for number in op.bound_symbols}
        for op in graph.ops:
            try:
                if unbound and not unbound.isdisjoint(op.symbols):
                    raise InvalidGraph("a symbol is used before it is bound")
                unbound -= op.bound_symbols
                self._check_flow(op, written)
                if op not in self._checked_ops:
                    self._check_op(op)
                    self._checked_ops.add(op)
            except InvalidGraph as fault:
                raise InvalidGraph(f"after {after}: {fault}, in {Printer().op(op)}") from None
        try:
            for view in graph.outputs:
                _check_written(view, written)
                self._check_bounds(view)
        except InvalidGraph as fault:
            raise InvalidGraph(f"after {after}: {fault}, in the outputs") from None

    def _check_flow(self, op: Op, written: set[Buffer]) -> None:
        for view in op.reads:
            _check_written(view, written)
        for buffer in op.writes:
            if buffer in written or isinstance(buffer, CONSTANTS):
                raise InvalidGraph("a buffer has a second writer")
            written.add(buffer)

    def _check_op(self, op: Op) -> None:
        checker = self._checker
        for view in (*op.reads, *op.results):
            self._check_bounds(view)
        for buffer in op.writes:
            views = [view for view in op.results if view.buffer is buffer]
            count = sum(product(view.shape) for view in views)
            overlaps = count != 0 and any(view.is_broadcast() for view in views)
            checker.require(
                checker.equal(count, buffer.size) and not overlaps, "each value of a buffer must be written once"
            )
        op.check(checker)

    def _check_bounds(self, view: View) -> None:
        layout = view.shape, view.strides, (view.offset,), view.buffer.shape
        if layout in self._checked_layouts:
            return
        checker = self._checker
        checker.require(len(view.shape) == len(view.strides), "a view needs a stride for each axis")
        if min(checker.values(product(view.shape))) > 0:
            forwards = all(checker.at_most(0, size) for size in (view.offset, *view.strides))
            within = checker.at_most(view.last_index + 1, view.buffer.size)
            checker.require(forwards and within, "a view reaches outside its buffer")
        self._checked_layouts.add(layout)


def _check_written(view: View, written: set[Buffer]) -> None:
    if view.buffer not in written and not isinstance(view.buffer, CONSTANTS):
        raise InvalidGraph("a buffer is read before it is written")


def verify(graph: Graph, after: str = "capture") -> None:
    Verifier()(graph, after)
