"""Keeps what a graph computes from weights alone, or from weights and sizes, between its calls.

A write to a tensor leaves no trace if it goes through `.data` or NumPy. So each call compares the weights that the kept
values came from with a copy of their bytes, and values are kept only where that is cheaper than computing them.
"""

import ctypes
import hashlib
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from autoq.capture.executor import Executor
from autoq.capture.values import Externals
from autoq.engine.ir.dtypes import UINT8
from autoq.engine.ir.graph import Graph
from autoq.engine.ir.native_ops import Linear
from autoq.engine.ir.native_tensors import Select
from autoq.engine.ir.ops import Op, Opaque
from autoq.engine.ir.sizes import Guards, Size, hint, symbols_in
from autoq.engine.ir.views import Buffer, View, Weight, axis_of_each_size, views_in
from autoq.engine.native.jobs import Job
from autoq.engine.program.constants import Split, pinned_symbols, reading_weights, split_constants, whole
from autoq.engine.program.jobs import jobs_of
from autoq.engine.program.memory import bytes_of
from autoq.engine.program.program import Program, assemble
from autoq.engine.program.schedule import runs_natively
from autoq.quant.kernels.engine import Engine
from autoq.quant.kernels.memory import span_of
from autoq.quant.layers.embedding import QuantEmbedding

# Work is counted as a job's is, in int8 multiplications.
_WORK_TO_COMPARE_A_BYTE = 2
_WORK_TO_START_A_JOB = 50_000
_LEAST_WORK_BY_SIZES = 1_000_000  # sizes that are new cost a second native call

_MOST_BYTES_OF_AN_OPERATION = 8 << 20  # of its results and of the weights to compare
_MOST_BYTES = 128 << 20  # of those of all operations
_MOST_BYTES_BY_SIZES = 32 << 20
_MOST_SIZES = 1024  # a counter is new on every call, and each new size costs a pass over those that are kept


def _jobs(op: Op) -> list[Job]:
    return jobs_of(op) if runs_natively(op) else []


def _work(op: Op) -> int:
    return sum(hint(job.work) + _WORK_TO_START_A_JOB for job in _jobs(op))


def _memory(tensor: Tensor) -> Any:
    """From its first value to its last. It does not keep the tensor alive."""
    size = span_of(tensor) * tensor.element_size() if tensor.numel() else 0
    return (ctypes.c_char * size).from_address(tensor.data_ptr())


def _sources(op: Op, externals: Externals) -> list[Tensor] | None:
    """The model's tensors that it reads, or None where torch's code may read others."""
    views = op.reads
    if jobs := _jobs(op):
        views = views_in([job.fields for job in jobs])
        if isinstance(op, Linear) and op.layer.quantization:  # packed weights are replaced, and never written
            packed = views_in(op.layer.weights)
            views = [view for view in views if view not in packed]
    elif op.layers:
        return None
    elif isinstance(op, Opaque) and op.function and not (op.args or op.kwargs):  # it decodes a layer's weight
        layer = getattr(externals.foreign[op.function], "__self__", None)
        return list(layer.buffers()) if isinstance(layer, QuantEmbedding) else None
    names = [view.buffer.name for view in views if isinstance(view.buffer, Weight)]
    return [externals.weights[name] for name in dict.fromkeys(names)]


class _Chooser:
    """Says which operations' results are worth keeping."""

    def __init__(self, externals: Externals) -> None:
        self._externals = externals
        self._bytes = 0

    def __call__(self, op: Op) -> bool:
        sources = _sources(op, self._externals)
        if sources is None or (op.is_guard and not isinstance(op, Opaque)):
            return False
        if isinstance(op, Select):  # a file's checks trust only the lists of rows that its own jobs make
            return False
        compared = sum(len(_memory(tensor)) for tensor in sources)
        results = [hint(bytes_of(buffer)) for buffer in op.writes]
        needed = compared + sum(results)
        if 0 in results or needed > _MOST_BYTES_OF_AN_OPERATION or self._bytes + needed > _MOST_BYTES:
            return False
        if runs_natively(op) and _WORK_TO_COMPARE_A_BYTE * compared > _work(op):
            return False
        self._bytes += needed
        return True


class _Snapshot:
    """Tells whether any of some tensors has been written since it was made."""

    def __init__(self, tensors: Iterable[Tensor]) -> None:
        self.tensors = [tensor.detach() for tensor in {id(tensor): tensor for tensor in tensors}.values()]
        self._memory = list(map(_memory, self.tensors))
        self._copies = list(map(bytearray, self._memory))

    def is_current(self) -> bool:
        return self._copies == self._memory


def _assembled(graph: Graph, engine: Engine | None) -> Program:
    return assemble(graph, engine.declarations if engine else None)


def _early_part(
    graph: Graph, split: Split, symbols: Sequence[Size], guards: Guards, externals: Externals, engine: Engine | None
) -> Callable[[Sequence[int]], list[Tensor]]:
    """A function from the values of these symbols to the split's results. Its program's inputs only tell the sizes."""
    inputs = [View.new(UINT8, (symbol,)) for symbol in symbols]
    early = Graph(inputs, split.early, list(map(whole, split.results)), graph.symbols, guards)
    run = Executor(_assembled(early, engine), externals, engine)

    def results(sizes: Sequence[int]) -> list[Tensor]:
        with torch.no_grad():
            return run([torch.empty(size, dtype=torch.uint8, device="cpu") for size in sizes])

    return results


class _BySizes:
    """Runs a graph, with the results of its early part for each of the latest sizes kept."""

    def __init__(self, graph: Graph, split: Split, externals: Externals, engine: Engine | None) -> None:
        axis_of = axis_of_each_size(graph.inputs)
        symbols = [graph.symbols[number] for number in sorted(set().union(*(op.symbols for op in split.early)))]
        self._axes = [axis_of[symbol] for symbol in symbols]
        # The early part may rely on any guard, and so is told every size.
        self._all_axes = list(axis_of.values())
        self._compute = _early_part(graph, split, list(axis_of), graph.guards, externals, engine)
        starts = [View(buffer, (), ()) for buffer in split.results]  # a tensor need only start where its buffer does
        rest = replace(graph, inputs=[*graph.inputs, *starts], ops=split.rest)
        self._run = Executor(_assembled(rest, engine), externals, engine)
        self._kept: dict[tuple[int, ...], tuple[list[Tensor], int]] = {}  # with their bytes

    def forget(self) -> None:
        self._kept = {}

    def __call__(self, inputs: Sequence[Tensor]) -> list[Tensor]:
        key = tuple(inputs[place].shape[axis] for place, axis in self._axes)
        known = self._kept
        if (entry := known.get(key)) is None:
            results = self._compute([inputs[place].shape[axis] for place, axis in self._all_axes])
            entry = [result.as_strided((), ()) for result in results], sum(result.nbytes for result in results)
            kept = known | {key: entry}  # a new one, since other threads may be reading
            while len(kept) > _MOST_SIZES or sum(size for _, size in kept.values()) > _MOST_BYTES_BY_SIZES:
                del kept[next(iter(kept))]
            if self._kept is known:  # or else a weight may have changed meanwhile
                self._kept = kept
        return self._run([*inputs, *entry[0]])


class KeepingExecutor(Executor):
    """Its `program` stands alone: it names what comes from weights alone as weights, and computes the rest."""

    def __init__(self, graph: Graph, split: Split, externals: Externals, engine: Engine | None) -> None:
        sources = [tensor for op in split.early for tensor in _sources(op, externals) or ()]
        pinned = [graph.symbols[number] for number in sorted(pinned_symbols(graph))]
        self._hints = list(map(hint, pinned))
        self._compute = _early_part(graph, split, pinned, Guards(), externals, engine)
        self._values = [value.clone() for value in self._compute(self._hints)]
        weights = dict(map(_as_weight, range(len(self._values)), split.results, self._values))
        named = {weight.name: value for weight, value in zip(weights.values(), self._values, strict=True)}
        externals = replace(externals, weights={**externals.weights, **named})
        graph = replace(graph, ops=reading_weights(split.rest, weights))
        super().__init__(_assembled(graph, engine), externals, engine)

        self._by_sizes = None
        if by_sizes := _split_by_sizes(graph, externals):
            self._by_sizes = _BySizes(graph, by_sizes, externals, engine)
            kept_ids = set(map(id, self._values))
            sources += [x for op in by_sizes.early for x in _sources(op, externals) or () if id(x) not in kept_ids]
        self._snapshot = _Snapshot(sources)

    def _compute_again(self) -> None:
        snapshot = _Snapshot(self._snapshot.tensors)
        values = self._compute(self._hints)
        with torch.inference_mode():  # in which they may have been made
            for kept, value in zip(self._values, values, strict=True):
                kept.copy_(value)
        if self._by_sizes:
            self._by_sizes.forget()
        self._snapshot = snapshot

    def refresh(self) -> None:
        if not self._snapshot.is_current():
            self._compute_again()

    def __call__(self, inputs: Sequence[Tensor]) -> list[Tensor]:
        self.refresh()
        return self._by_sizes(inputs) if self._by_sizes else super().__call__(inputs)


def _as_weight(number: int, buffer: Buffer, value: Tensor) -> tuple[Buffer, Weight]:
    """It is named by its values, since the programs of an export share their weights by name."""
    digest = hashlib.sha256(_memory(value)).hexdigest()[:16]
    return buffer, Weight(buffer.dtype, (len(value),), f"<constant {number} {buffer.dtype} {digest}>")


def _split_by_sizes(graph: Graph, externals: Externals) -> Split | None:
    """None where it would save little, and in decoding, whose sizes are new on each call."""
    if graph.caches:
        return None
    chooser = _Chooser(externals)
    given = symbols_in(size for view in graph.inputs for size in view.shape)
    split = split_constants(graph, given, lambda op: runs_natively(op) and chooser(op))
    return split if sum(map(_work, split.early)) >= _LEAST_WORK_BY_SIZES else None


def executor_for(graph: Graph, externals: Externals, engine: Engine | None) -> Executor:
    """For an optimized graph."""
    split = split_constants(graph, pinned_symbols(graph), _Chooser(externals))
    if split.early or _split_by_sizes(graph, externals):
        return KeepingExecutor(graph, split, externals, engine)
    return Executor(_assembled(graph, engine), externals, engine)
