"""Takes the steps of one generation in C, for as long as a program that has been captured and checked fits them."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor

from autoq.capture import caches, counters
from autoq.capture.calls import Arguments
from autoq.capture.errors import NotCaptured
from autoq.capture.fused import Fused, Variant
from autoq.capture.generation.step_programs import step_block_of
from autoq.capture.trees import built, count_places
from autoq.engine.ir.sizes import hint
from autoq.engine.native.library import NotFinite, OtherBranch
from autoq.engine.program.chooser import Chooser
from autoq.engine.program.decoder import Decoder, StateTensor, StepProgram
from autoq.engine.program.runner import Runner
from autoq.engine.program.steps import NotAStep, StepBlock
from autoq.quant.kernels.engine import Engine, openmp, threads_for
from autoq.quant.kernels.memory import address, span_of

Result = TypeVar("Result")

_STEPS_IN_A_CALL = 32  # Python sees an interrupt between two calls
_FIRST_STEPS_END = 2  # tokens. Until then a cache may hold one, and a program is checked for one and for many apart.


class _Loop:
    """A variant as a step. Any number of threads may use one."""

    def __init__(self, variant: Variant, engine: Engine) -> None:
        executor = variant.program
        self.step: StepBlock = step_block_of(variant.kind.spec, variant.capture, executor.program, engine.declarations)
        self.work = hint(executor.program.native_calls[0].work)
        self._engine = engine
        # Their memory must outlive a change to the model.
        self._weights = [executor.externals.weights[weight.name].detach() for weight in self.step.block.weights]
        self.idle_runners: list[Runner] = []

    def take_runner(self) -> Runner:
        try:
            return self.idle_runners.pop()
        except IndexError:
            return Runner(self._engine.library, self.step.block, list(map(address, self._weights)))


def loop_of(variant: Variant, engine: Engine) -> _Loop | str:
    """Or why C cannot run it as a step."""
    if variant.as_step is None:
        try:
            variant.as_step = _Loop(variant, engine)
        except NotAStep as why:
            variant.as_step = str(why)
    return variant.as_step


def _state_tensor(tensor: Tensor) -> StateTensor:
    item_bytes, room = tensor.element_size(), caches.claim_room(tensor)
    size = span_of(tensor) * item_bytes + room
    return StateTensor(tensor.data_ptr(), size, item_bytes, tensor.shape, tensor.stride(), may_grow=room > 0)


def _size_classes(shapes: Iterator[Sequence[int]]) -> list[tuple[int, ...]]:
    return [tuple(min(size, 2) for size in shape) for shape in shapes]


class NativeSteps:
    """While it is open, C holds the state, and `model_kwargs` is out of date."""

    def __init__(self, forward: Fused, engine: Engine, arguments: Arguments, has_beams: bool) -> None:
        self._forward, self._engine, self._arguments, self._has_beams = forward, engine, arguments, has_beams
        self._given = list(map(_state_tensor, arguments.tensors))
        self._decoder = Decoder(engine.library, self._given)
        self._programs: dict[Variant, StepProgram] = {}
        self._runners: list[tuple[_Loop, Runner]] = []
        self._current: Variant | None = None

    @classmethod
    def of(
        cls, forward: Fused, engine: Engine, input_ids: Tensor, model_kwargs: dict[str, Any], has_beams: bool
    ) -> "NativeSteps | None":
        if not forward.may_run_unchecked():
            return None
        try:
            arguments = forward.arguments(input_ids, model_kwargs)
        except NotCaptured:
            return None
        if not any(variant.kind.is_like(arguments.kind) for variant in forward.variants):
            return None
        return cls(forward, engine, arguments, has_beams)

    def _holds(self, variant: Variant) -> bool:
        if not variant.guards.hold() or variant.guards.covers_any(self._arguments):
            return False
        variant.program.refresh()
        return True

    def _candidates(self, tokens_shape: Sequence[int]) -> Iterator[Variant]:
        """Layouts do not matter to a program whose module never asks for one, since C copies the state into its own."""
        shapes = [tokens_shape, *(tensor.shape for tensor in self._decoder.state()[1:])]
        classes = _size_classes(iter(shapes))
        for variant in self._forward.variants:
            if not variant.kind.is_like(self._arguments.kind) or variant.capture.reads_layouts:
                continue
            if not any([layout.sizes for layout in layouts] == classes for layouts in tuple(variant.checked)):
                continue
            loop = loop_of(variant, self._engine)
            if isinstance(loop, str) or loop.step.copies_caches or (self._has_beams and not loop.step.serves_beams):
                continue
            if variant.capture.takes(self._arguments) and self._holds(variant):
                yield variant

    def _program(self, variant: Variant) -> StepProgram:
        if variant not in self._programs:
            loop = loop_of(variant, self._engine)
            assert isinstance(loop, _Loop)
            self._runners.append((loop, runner := loop.take_runner()))
            self._programs[variant] = StepProgram(loop.step, runner, threads_for(loop.work), openmp())
        return self._programs[variant]

    def _by_a_program(self, run: Callable[[StepProgram], Result], tokens_shape: Sequence[int]) -> Result | None:
        """None if none fits, or if the model's own code must say what is wrong."""

        def in_turn() -> Iterator[Variant]:
            if tried := self._current:
                yield tried
            yield from (variant for variant in self._candidates(tokens_shape) if variant is not tried)

        for variant in in_turn():
            try:
                result = run(self._program(variant))
            except OtherBranch:
                continue
            except (NotFinite, IndexError):
                break
            self._current = variant if tokens_shape[1] > _FIRST_STEPS_END else None
            self._forward.note_served(variant)
            return result
        self._current = None
        return None

    def decode(self, chooser: Chooser) -> bool:
        """Takes some steps. Returns False if it can take none."""
        rows, length = chooser.settings.rows, chooser.length

        def run(program: StepProgram) -> bool:
            try:
                self._decoder.decode(program, chooser, _STEPS_IN_A_CALL if length > _FIRST_STEPS_END else 1)
            except (OtherBranch, NotFinite, IndexError):
                if chooser.length == length:
                    raise
            return True

        return bool(self._by_a_program(run, (rows, length)))

    def decode_step(self, input_ids: Tensor) -> Tensor | None:
        """Its logits. The caller's own code has run since the last step, and may have changed the model."""
        if self._current and not self._holds(self._current):
            self._current = None
        tokens = input_ids.numpy()
        logits = self._by_a_program(lambda program: self._decoder.decode_step(program, tokens), tokens.shape)
        return None if logits is None else torch.from_numpy(logits)

    def update_model_kwargs(self) -> None:
        arguments = self._arguments
        tensors, counts = list(arguments.tensors), count_places(arguments.spec)
        for place, (given, held) in enumerate(zip(self._given, self._decoder.state(), strict=True)):
            moved_by = held.address - given.address
            if place in counts:
                tensors[place] = counters.tensor_for(held.shape[1])
            elif not place or (not moved_by and tuple(held.shape) == given.shape):
                continue
            elif 0 <= moved_by < given.bytes and not self._has_beams:  # it has grown in its own memory
                offset = tensors[place].storage_offset() + moved_by // held.item_bytes
                tensors[place] = tensors[place].as_strided(held.shape, held.strides, offset)
            else:
                tensors[place] = torch.empty_strided(held.shape, held.strides, dtype=tensors[place].dtype, device="cpu")
                self._decoder.read_state(place, tensors[place].data_ptr())
        built(arguments.spec, tensors, dict(enumerate(arguments.containers)))

    def close(self) -> None:
        self._decoder.close()
        for loop, runner in self._runners:
            loop.idle_runners.append(runner)
