"""Describes a program whose outputs are its own next inputs, in the words of c/decoding/decoder.h."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from autoq.engine.ir.dtypes import FLOAT32, INT64
from autoq.engine.ir.graph import Graph
from autoq.engine.ir.native_tensors import Attention
from autoq.engine.ir.ops import Concat
from autoq.engine.ir.sizes import Int, Size, hint
from autoq.engine.ir.views import Buffer, View
from autoq.engine.native.jobs import Declarations
from autoq.engine.program.block import Block, block_of
from autoq.engine.program.native_call import NativeCall
from autoq.engine.program.program import Program

_TOKEN_AXIS = 2  # of a cache, which is [rows, heads, tokens, width]
_MOST_AXES = 8


class NotAStep(Exception):
    """Says why C cannot run a program again and again."""


@dataclass(frozen=True, eq=False)
class StepBlock:
    block: Block
    words: np.ndarray
    serves_beams: bool
    copies_caches: bool  # on each step, since they came in a layout that cannot grow


class _Carry(NamedTuple):
    before: View
    after: View | Int  # a counter has only a length
    extended: View | None  # of a cache: all its old tokens and the new one, where `after` may lack the first

    @property
    def is_unchanged(self) -> bool:
        return isinstance(self.after, View) and self.after.is_same_as(self.before)

    @property
    def grows_in_place(self) -> bool:
        """At the sizes that it was captured with."""
        if self.extended is None:
            return False
        axes = zip(self.before.shape, self.before.strides, self.extended.strides, strict=True)
        return all(hint(size) == 1 or hint(old) == hint(new) for size, old, new in axes)

    @property
    def change(self) -> str:
        if self.extended:
            return "extended"
        return "unchanged" if self.is_unchanged else "replaced"


def _extended(graph: Graph, before: View, after: View | Int) -> View | None:
    op = graph.writer.get(after.buffer) if isinstance(after, View) and after.rank == 4 else None
    if not (isinstance(after, View) and isinstance(op, Concat) and op.axis == _TOKEN_AXIS and len(op.parts) == 2):
        return None
    old, new = op.parts
    if old != before or new.shape[_TOKEN_AXIS] != 1:
        return None
    kept = after.shape[_TOKEN_AXIS]
    last_tokens = op.out.narrowed(_TOKEN_AXIS, op.out.shape[_TOKEN_AXIS] - kept, kept)
    return op.out if last_tokens.is_same_as(after) else None


def _is_all_of(heads: View, whole: View) -> bool:
    """An attention has as numbers the sizes that guards fix, and no stride along an axis that they fix at 1."""
    if (heads.buffer, heads.offset, whole.rank) != (whole.buffer, whole.offset, 4):
        return False
    if heads.shape[_TOKEN_AXIS] != whole.shape[_TOKEN_AXIS] or [*map(hint, heads.shape)] != [*map(hint, whole.shape)]:
        return False
    axes = zip(heads.shape, heads.strides, whole.strides, strict=True)
    return all(stride == wanted or size == 1 or (stride == 0 and hint(size) == 1) for size, stride, wanted in axes)


def _links(call: NativeCall, carries: Sequence[_Carry]) -> Iterator[tuple[int, int, Attention]]:
    """Each attention of one query to keys and values of the state: its job's first word, and its keys' place."""

    def place_of(heads: View) -> int | None:
        for place, carry in enumerate(carries):
            whole = carry.before if carry.is_unchanged else carry.extended
            if whole and _is_all_of(heads, whole):
                return place
        return None

    for op, (struct, word) in zip(call.job_ops, call.job_starts, strict=True):
        if isinstance(op, Attention) and struct == "Attention" and op.q.shape[_TOKEN_AXIS] == 1:
            keys, values = place_of(op.k), place_of(op.v)
            if keys is not None and values is not None and carries[keys].is_unchanged == carries[values].is_unchanged:
                yield word, keys, op


def _serves_beams(call: NativeCall, carries: Sequence[_Carry], linked: Sequence[Attention]) -> bool:
    caches = {carry.before.buffer: carry.extended.buffer for carry in carries if carry.extended}
    extended = set(caches.values())
    after_tokens: set[Buffer] = {carries[0].before.buffer, *caches}
    for op in call.ops:
        read = [view.buffer for view in op.reads]
        if any(buffer in caches and caches[buffer] not in op.writes for buffer in read):
            return False
        as_heads = [op.k.buffer, op.v.buffer] if isinstance(op, Attention) and op in linked else []
        if sum(buffer in extended for buffer in read) > sum(buffer in extended for buffer in as_heads):
            return False
        if not after_tokens.isdisjoint(read):
            after_tokens.update(op.writes)
    replaced = [carry.after for carry in carries if carry.change == "replaced" and isinstance(carry.after, View)]
    return not any(view.buffer in after_tokens for view in replaced)


def _only_call(program: Program) -> NativeCall:
    actions = [step.action for step in program.steps]
    if len(actions) != 1 or not isinstance(actions[0], NativeCall):
        raise NotAStep("a part of it runs in torch")
    return actions[0]


def _check_buffers(call: NativeCall, carries: Sequence[_Carry], logits: View) -> None:
    tokens = carries[0]
    if not (tokens.is_unchanged and tokens.before.dtype == INT64 and tokens.before.rank == 2):
        raise NotAStep("its first input is not the tokens so far")
    if logits.dtype != FLOAT32 or logits.rank != 2 or not logits.has_adjacent_columns():
        raise NotAStep("it gives no row of float32 logits for each sequence")
    written = [logits.buffer]
    for before, after, _ in (carry for carry in carries if not carry.is_unchanged):
        if isinstance(after, View):
            if (after.dtype, after.rank) != (before.dtype, before.rank):
                raise NotAStep("a tensor of its state changes its type or its number of axes")
            written.append(after.buffer)
        elif before.buffer in call.inputs:
            raise NotAStep("it reads the values of a counter")
    if len(written) != len(call.outputs) or set(written) != set(call.outputs):
        raise NotAStep("the tensors of its next state do not each have memory of their own")
    if any(carry.before.rank > _MOST_AXES for carry in carries):
        raise NotAStep(f"a tensor of its state has more than {_MOST_AXES} axes")


def _layout(view: View | Int) -> tuple[Buffer | None, Int, Sequence[Int], Sequence[Int]]:
    if isinstance(view, View):
        return view.buffer, view.offset, view.shape, view.strides
    return None, 0, (1, view), (view, 1)


def step_block(
    program: Program, graph: Graph, next_state: Sequence[View | Int], logits: View, declarations: Declarations
) -> StepBlock:
    """`graph` is the program's before any pass, and `next_state` has an output or a count for each input.

    Raises NotAStep.
    """
    call = _only_call(program)
    pairs = zip(program.inputs, next_state, strict=True)
    carries = [_Carry(before, after, _extended(graph, before, after)) for before, after in pairs]
    _check_buffers(call, carries, logits)
    layouts = map(_layout, [*program.inputs, *next_state, logits])
    sizes = [size for _, offset, shape, strides in layouts for size in (offset, *shape, *strides)]
    block = block_of(call, program.symbol_count, declarations, sizes)

    def fields_of(view: View | Int) -> dict[str, Any]:
        buffer, offset, shape, strides = _layout(view)
        return {
            "region": block.regions.get(buffer, 0),
            "offset": block.size_numbers[offset],
            "shape": [block.size_numbers[size] for size in shape],
            "strides": [block.size_numbers[size] for size in strides],
        }

    links = list(_links(call, carries))
    serves_beams = _serves_beams(call, carries, [op for _, _, op in links])
    counts = {"states": len(carries), "links": len(links), "serves_beams": serves_beams}
    words = declarations.words("Step", counts | {"logits": fields_of(logits)})
    for carry in carries:
        views = {"before": fields_of(carry.before), "after": None if carry.is_unchanged else fields_of(carry.after)}
        kind = {"change": carry.change, "item_bytes": carry.before.dtype.itemsize, "rank": carry.before.rank}
        words += declarations.words("Carry", views | kind)
    sources = {
        min(size.symbols): {"state": place, "axis": axis}
        for place, view in enumerate(program.inputs)
        for axis, size in enumerate(view.shape)
        if isinstance(size, Size)
    }
    for number in range(program.symbol_count):
        if number not in sources:
            raise NotAStep("it has a size that its inputs do not tell")
        words += declarations.words("SymbolSource", sources[number])
    for word, keys, _ in links:
        words += declarations.words("AttentionLink", {"word": word, "keys": keys})

    growing = [carry for carry in carries if carry.extended and isinstance(carry.before.shape[_TOKEN_AXIS], Size)]
    copies_caches = not all(carry.grows_in_place for carry in growing)
    return StepBlock(block, np.array(words, np.int64), serves_beams, copies_caches)
