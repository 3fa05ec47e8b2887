"""Collects the operations, symbols and guards of the graph that is being captured."""

from collections.abc import Sequence

from autoq.capture.simplify import simplified
from autoq.engine.ir.dtypes import DType
from autoq.engine.ir.graph import Cache, Graph, pruned
from autoq.engine.ir.ops import Cast, Concat, Copy, Op
from autoq.engine.ir.sizes import Guards, Size, symbol
from autoq.engine.ir.views import Buffer, View


class GraphBuilder:
    def __init__(self) -> None:
        self.guards = Guards()
        self.writer: dict[Buffer, Op] = {}
        self._ops: list[Op] = []
        self._symbols: list[Size] = []
        self._after_inputs: set[Buffer] = set()  # what depends on an input's values
        self._after_layers: set[Buffer] = set()

    def symbol(self, hint: int) -> Size:
        """A new one, for a size of at least 1."""
        size = symbol(len(self._symbols), hint)
        self._symbols.append(size)
        self.guards.at_most(1, size)
        return size

    def add_input(self, view: View) -> None:
        self._after_inputs.add(view.buffer)

    def add(self, op: Op) -> View:
        """Returns its `out`, or a view of the same values that takes less work."""
        self._ops.append(op)
        self.writer.update(dict.fromkeys(op.writes, op))
        if op.layers or self.is_after_layers(op.reads):
            self._after_layers.update(op.writes)
        if self.is_after_inputs(op.reads):
            self._after_inputs.update(op.writes)
        return simplified(self, op) or op.out

    def is_after_inputs(self, views: Sequence[View]) -> bool:
        return any(view.buffer in self._after_inputs for view in views)

    def is_after_layers(self, views: Sequence[View]) -> bool:
        return any(view.buffer in self._after_layers for view in views)

    def copy(self, x: View) -> View:
        """A contiguous one."""
        return self.add(Copy(x=x, out=View.new(x.dtype, x.shape)))

    def cast(self, x: View, dtype: DType) -> View:
        """What is only repeated along an axis is converted once."""
        if x.dtype == dtype:
            return x
        distinct = x.unbroadcast()
        out = self.add(Cast(x=distinct, out=View.new(dtype, distinct.shape, distinct.order)))
        return out.broadcast(x.shape, self.guards)

    def caches(self, held: Sequence[View], inputs: Sequence[View]) -> dict[Buffer, Cache]:
        """Those of the `held` views that have taken the place of an input of [batch, heads, tokens, width].

        A sliding window's has only the last of its buffer's tokens.
        """
        caches = {}
        for view in held:
            op = self.writer.get(view.buffer)
            if isinstance(op, Concat) and (len(op.parts), view.rank, op.out.rank, op.axis) == (2, 4, 4, 2):
                old = op.parts[0]
                if old in inputs and old not in held and view.strides == op.out.strides:
                    caches[view.buffer] = Cache(view, old.buffer, is_window=view != op.out)
        return caches

    def graph(self, inputs: Sequence[View], outputs: Sequence[View], caches: dict[Buffer, Cache]) -> Graph:
        ops = pruned(self._ops, outputs)
        return Graph(inputs, ops, outputs, self._symbols, self.guards, caches)
