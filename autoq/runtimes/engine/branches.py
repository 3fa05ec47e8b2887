"""Finds the programs of an export: one for each branch that the run's data takes, or that other sizes and masks do."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from itertools import product
from typing import Any, NamedTuple

from torch import nn

from autoq.capture.calls import unfused
from autoq.capture.compiler import name_in_report
from autoq.capture.errors import Miss
from autoq.capture.executor import Executor
from autoq.capture.fused import Fused
from autoq.capture.trees import tensors_by_position
from autoq.engine.ir.native_indices import Require
from autoq.engine.ir.ops import Op
from autoq.engine.ir.sizes import Size, evaluator
from autoq.engine.program.program import Program
from autoq.errors import InputError
from autoq.models.copies import copy_of
from autoq.runtimes.engine import probes
from autoq.runtimes.engine.probes import Axes, Inputs
from autoq.runtimes.engine.whole import Whole

MOST_PROGRAMS = 32
_MOST_FOR_PROBES = 24  # the rest are kept for the run's batches, which come later
_MANY = 3  # rows, for a run whose batches all have one
_MOST_FAILURES = 3  # sizes along an axis that the model does not take, after which no more are tried
_MOST_LONE_SIZES = 2  # along an axis, that get a program to themselves, as the length that just fills a window does


class Unexportable(InputError):
    """The model takes an input, but no program without torch can run it."""


class Branch(NamedTuple):
    executor: Executor
    program: Program  # with an output for each name, even where two names have one tensor


def _admits(program: Program, shapes: Sequence[Sequence[int]]) -> bool:
    """Whether its guards on sizes hold."""
    if [len(shape) for shape in shapes] != [view.rank for view in program.inputs]:
        return False
    symbols = [0] * program.symbol_count
    for view, shape in zip(program.inputs, shapes, strict=True):
        for size, value in zip(view.shape, shape, strict=True):
            if isinstance(size, Size):
                symbols[min(size.symbols)] = value
    if evaluator(tuple(view.shape for view in program.inputs))(symbols) != tuple(map(tuple, shapes)):
        return False
    try:
        return all(all(evaluator(call.guards)(symbols)) for call in program.native_calls)
    except ZeroDivisionError:
        return False


def _native_ops(program: Program) -> list[Op]:
    return [op for call in program.native_calls for op in call.ops]


def reads_values(program: Program) -> bool:
    return any(isinstance(op, Require) for op in _native_ops(program))


def _nearest_layer(start: Op, neighbours: dict[Op, list[Op]]) -> str | None:
    ops = [start]
    for op in ops:
        if op.layers:
            return op.layers[0].removeprefix("model.")
        ops += [other for other in neighbours[op] if other not in ops]
    return None


def _place(op: Op, ops: Sequence[Op]) -> str:
    if op.layers:
        return f'for the layer "{op.layers[0].removeprefix("model.")}"'
    writer = {buffer: other for other in ops for buffer in other.writes}
    sources = {other: [writer[view.buffer] for view in other.reads if view.buffer in writer] for other in ops}
    readers: dict[Op, list[Op]] = {other: [] for other in ops}
    for other in ops:
        for source in sources[other]:
            readers[source].append(other)
    before, after = _nearest_layer(op, sources), _nearest_layer(op, readers)
    start = f'the layer "{before}"' if before else "the inputs"
    end = f'the layer "{after}"' if after else "the outputs"
    return f"between {start} and {end}"


def left_to_torch(executor: Executor) -> str | None:
    """The first operation of each kind, by name and place."""
    program = executor.program
    in_torch = [step.action for step in program.steps if isinstance(step.action, Op)]
    first: dict[str, Op] = {}
    for op in in_torch:
        first.setdefault(name_in_report(op, executor.externals.layers), op)
    ops = [*in_torch, *_native_ops(program)]
    return "; ".join(f"{name}, {_place(op, ops)}" for name, op in first.items()) or None


def _shapes(inputs: Inputs) -> list[list[int]]:
    return [list(tensor.shape) for tensor in inputs]


class Branches:
    """`found` has them in the order of their capture, in which those for a batch of one come first."""

    def __init__(self, whole: Whole, names: Sequence[str]) -> None:
        self._whole, self._names, self._settings = whole, names, whole.settings()
        self.found: list[Branch] = []
        self.output_names: list[str] = []
        self.probes: list[Inputs] = []  # the made-up inputs that a program serves
        self.gaps: dict[str, str] = {}  # for each reason why one has no program, the first such input
        self._given_up: set[Axes | None] = set()
        self._lone_sizes: dict[Axes, set[int]] = defaultdict(set)

    def _serving(self, inputs: Inputs) -> Branch | None:
        for branch in self.found:
            dtypes = [view.dtype.name for view in branch.program.inputs]
            if dtypes != [str(x.dtype).removeprefix("torch.") for x in inputs]:
                raise InputError("the run's batches differ in their inputs' types, and an export takes one for each")
            if _admits(branch.program, _shapes(inputs)):
                try:
                    if reads_values(branch.program):
                        branch.executor(inputs)
                except Miss:
                    continue
                return branch
        return None

    def _fresh(self) -> nn.Module:
        """A model may keep something from a call, as Swin keeps the smaller window that a small image needs."""
        return copy_of(self._whole, True)

    def _own_code(self, inputs: Inputs) -> dict[str, Any]:
        with unfused():
            return self._fresh()(*(tensor.clone() for tensor in inputs))

    def _captured(self, inputs: Inputs, output_names: list[str]) -> Branch:
        """Capture checks the program against the model's own code."""
        if not output_names:
            raise Unexportable("it returns no tensor")
        if output_names != (self.output_names or output_names):
            raise Unexportable(f"it returns {', '.join(output_names)}, and elsewhere {', '.join(self.output_names)}")
        if len(self.found) == MOST_PROGRAMS:
            raise Unexportable(f"it takes more than {MOST_PROGRAMS} branches, on its inputs' sizes or values")
        forward = Fused(self._fresh(), "", self._settings)
        forward(*(tensor.clone() for tensor in inputs))
        if not isinstance(executor := forward.last, Executor):
            raise Unexportable(f"it cannot be captured as one program, since {executor}")
        if needed := left_to_torch(executor):
            raise Unexportable(f"it needs torch for {needed}")
        self.output_names = output_names
        outputs: Any = tensors_by_position(forward.variants[0].capture.result, executor.program.outputs)  # type: ignore[arg-type]
        return Branch(executor, replace(executor.program, outputs=tuple(outputs)))

    def cover(self, inputs: Inputs) -> None:
        """For a batch of the run's. Raises Unexportable."""
        if not self._serving(inputs):
            self.found.append(self._captured(inputs, list(self._own_code(inputs))))

    def _probe(self, inputs: Inputs, along: Axes | None = None) -> Branch | None:
        """None if the model does not take these inputs, or no program can."""
        try:
            output_names = list(self._own_code(inputs))
        except Exception:  # each model has its own way to refuse a size
            return None
        try:
            if not (branch := self._serving(inputs)):
                if len(self.found) >= _MOST_FOR_PROBES:
                    raise Unexportable(f"other sizes already take {_MOST_FOR_PROBES} programs")
                branch = self._captured(inputs, output_names)
                if along and _is_for_one_size(branch.program, inputs, along):
                    self._lone_sizes[along].add(probes.size_along(inputs, along))
                    if len(self._lone_sizes[along]) > _MOST_LONE_SIZES:
                        raise Unexportable("each size along that axis needs a program of its own")
                self.found.append(branch)
        except Unexportable as why:
            shapes = ", ".join(f"{name} {shape}" for name, shape in zip(self._names, _shapes(inputs), strict=True))
            self.gaps.setdefault(str(why), shapes)
            self._given_up.add(along)
            return None
        self.probes.append(inputs)
        return branch

    def _explore_axis(self, start: Branch, inputs: Inputs, axes: Axes, padded: Sequence[bool]) -> None:
        """Tries the sizes that no program so far is known to serve with such masks."""
        usual, masks = probes.size_along(inputs, axes), self._masks(inputs)
        missing = probes.sizes_around(usual)
        branch: Branch | None = start
        failures = 0
        while failures < _MOST_FAILURES and axes not in self._given_up:
            if branch:
                program = branch.program
                missing = [size for size in missing if not _admits(program, probes.resized_shapes(inputs, axes, size))]
            if (size := next(probes.sizes_to_try(missing, usual), None)) is None:
                return
            missing.remove(size)
            branch = self._probe(probes.with_padding(probes.resized(inputs, axes, size), masks, padded), axes)
            failures += branch is None

    def _masks(self, inputs: Inputs) -> list[int]:
        return probes.masks_among(self._names, inputs)

    def explore(self, seed: Inputs) -> None:
        """Covers the seed, and then one row and many, with and without padding, at every size along each axis."""
        with unfused():  # a model may set something up on its first call, as Swin does
            self._whole(*(tensor.clone() for tensor in seed))
        all_axes, masks = probes.free_axes(seed), self._masks(seed)
        starts: list[tuple[Branch | None, Inputs, tuple[bool, ...]]] = []
        for rows in (1, _MANY) if all_axes else ():
            for padded in product((False, True), repeat=len(masks)):
                inputs = probes.with_padding(probes.resized(seed, all_axes[0], rows), masks, padded)
                starts.append((self._probe(inputs), inputs, padded))
                self.cover(seed)  # so that a model which needs torch is refused at once
        for (start, inputs, padded), axes in product(starts, all_axes):
            if start and (axes != all_axes[0] or probes.size_along(inputs, axes) > 1):
                self._explore_axis(start, inputs, axes, padded)


def _is_for_one_size(program: Program, inputs: Inputs, axes: Axes) -> bool:
    size = probes.size_along(inputs, axes)
    others = (other for other in probes.sizes_around(size) if other != size)
    return size > 2 and not any(_admits(program, probes.resized_shapes(inputs, axes, other)) for other in others)
