"""The operations for an LSTM or a GRU: the one that capture records, and the native one."""

from dataclasses import dataclass
from typing import ClassVar, Literal

from autoq.engine.ir.checker import Checker
from autoq.engine.ir.dtypes import FLOAT32
from autoq.engine.ir.layers import Product
from autoq.engine.ir.native_ops import NativeOp
from autoq.engine.ir.ops import Op
from autoq.engine.ir.views import View

Cell = Literal["lstm", "gru"]


@dataclass(frozen=True, eq=False, kw_only=True)
class Recur(Op):
    """A whole recurrent layer, whatever its choice. It gives the sequence, the hidden state and an LSTM's cell.

    Each state is [depth * directions, sequences, width].
    """

    out: tuple[View, ...]
    kind: Cell
    x: View
    state: tuple[View, ...]  # empty if it starts from zero
    batch_first: bool
    directions: int

    def check(self, checker: Checker) -> None:
        sequence, *last = self.out
        checker.require(len(self.layers) == 1, "it must name one layer")
        checker.require(len(last) == (2 if self.kind == "lstm" else 1), "it must give each part of the state")
        checker.shape(sequence.shape, (*self.x.shape[:2], self.directions * last[0].shape[2]), "the sequence")
        for first, end in zip(self.state, last, strict=bool(self.state)):
            checker.like(first, end, "the first state")


@dataclass(frozen=True, eq=False, kw_only=True)
class Recurrence(NativeOp):
    """One direction of one depth. `gates` is the input's share of the gates, and has the first two axes of `out`."""

    written: ClassVar[tuple[str, ...]] = ("out", "last_state")

    out: View
    last_state: tuple[View, ...]  # each [sequences, width]: the hidden state, and an LSTM's cell
    kind: Cell
    gates: View
    first_state: tuple[View, ...]
    recurrent: Product
    projection: Product | None
    batch_first: bool
    reverse: bool

    def check(self, checker: Checker) -> None:
        sequences = self.out.shape[0 if self.batch_first else 1]
        hidden_width, gates_width = self.recurrent.dimensions.inputs, self.recurrent.dimensions.outputs
        widths = [hidden_width, gates_width // 4] if self.kind == "lstm" else [hidden_width]
        checker.shape(self.out.shape[2:], [hidden_width], "out's width")
        checker.shape(self.gates.shape, (*self.out.shape[:2], gates_width), "the gates")
        for state in filter(None, (self.first_state, self.last_state)):
            checker.require(len(state) == len(widths), "a state must have each of its parts")
            for part, width in zip(state, widths, strict=True):
                checker.shape(part.shape, (sequences, width), "a state")
        for view in self.out, self.gates, *self.first_state, *self.last_state:
            checker.dtype(view, FLOAT32, "each operand")
            checker.require(view.is_contiguous(), "each operand must be contiguous")
