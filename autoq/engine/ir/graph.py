"""A captured module: a list of operations, each after those whose results it reads."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple, TypeVar

from autoq.engine.ir.ops import Op
from autoq.engine.ir.sizes import Guards, Size
from autoq.engine.ir.views import Buffer, View

OpType = TypeVar("OpType", bound=Op)


class Cache(NamedTuple):
    """An output that is an input with more tokens, and so may grow in that input's memory."""

    new: View
    old: Buffer
    is_window: bool = False  # `new` may lack some tokens of its buffer, and then only a decoder grows it in place


@dataclass(frozen=True, eq=False)
class Graph:
    inputs: Sequence[View]
    ops: Sequence[Op]
    outputs: Sequence[View]
    symbols: Sequence[Size] = ()  # by number
    guards: Guards = field(default_factory=Guards)
    caches: Mapping[Buffer, Cache] = field(default_factory=dict)  # by the new one's buffer

    @cached_property
    def writer(self) -> dict[Buffer, Op]:
        return {buffer: op for op in self.ops for buffer in op.writes}

    @cached_property
    def readers(self) -> dict[Buffer, list[Op | None]]:
        """None stands for the caller."""
        readers: dict[Buffer, list[Op | None]] = defaultdict(list)
        for op in self.ops:
            for buffer in dict.fromkeys(view.buffer for view in op.reads):
                readers[buffer].append(op)
        for view in self.outputs:
            readers[view.buffer].append(None)
        return readers

    @cached_property
    def after_layers(self) -> set[Buffer]:
        """The buffers that depend on a layer's result. The others hold such things as masks and positions."""
        buffers: set[Buffer] = set()
        for op in self.ops:
            if op.layers or any(view.buffer in buffers for view in op.reads):
                buffers.update(op.writes)
        return buffers

    def private_source(self, value: object, kind: type[OpType]) -> OpType | None:
        """The operation of this kind whose result is this very view, if it has one reader, which can so absorb it."""
        op = self.writer.get(value.buffer) if isinstance(value, View) else None
        if isinstance(op, kind) and op.out == value and len(self.readers[op.out.buffer]) == 1:
            return op
        return None


def pruned(ops: Sequence[Op], outputs: Sequence[View]) -> list[Op]:
    """Without the operations that neither an output nor a guard needs."""
    needed = {view.buffer for view in outputs}
    kept = []
    for op in reversed(ops):
        if op.is_guard or not needed.isdisjoint(op.writes):
            needed.update(view.buffer for view in op.reads)
            kept.append(op)
    return kept[::-1]
