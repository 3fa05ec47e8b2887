"""Writes model.autoq. docs/engine-file.md has the format, and c/runtime/file.h reads it."""

import ctypes
import hashlib
import re
import struct
from collections.abc import Callable, Mapping, Sequence, Sized
from dataclasses import replace
from typing import Any, BinaryIO, NamedTuple, get_args

import numpy as np

from autoq.engine.ir.dtypes import UINT8
from autoq.engine.ir.sizes import Condition, Int, Size, from_terms, hint
from autoq.engine.ir.views import Buffer, Scalar, View, Weight
from autoq.engine.native.jobs import Declarations
from autoq.engine.native.library import Library, installed_path
from autoq.engine.program import packing
from autoq.engine.program.block import Block, block_of
from autoq.engine.program.chooser import BeamStop, ChoiceSettings, rule_words
from autoq.engine.program.native_call import NativeCall, Relocation
from autoq.engine.program.program import Program, Step
from autoq.engine.program.steps import StepBlock

NO_GENERATION = "its model has no generate"
PROMPT_NAMES = ("input_ids", "attention_mask")

_MAGIC = b"autoq\r\n\0"
_VERSION = 2
_HEADER = struct.Struct("8s5q")  # and then the checksum
_ALIGNMENT = 64
_TYPES = ("float32", "int64", "int32", "bool", "uint8", "int8")  # as in the public header
_MOST_AXES, _MOST_TENSORS, _MOST_BRANCHES = 8, 1024, 64
_FLIPPED = {"==": "==", "!=": "!=", ">=": "<=", "<": ">"}


class NotExportable(Exception):
    """Says what a file cannot hold."""


class Branch(NamedTuple):
    program: Program
    weights: Mapping[str, np.ndarray]  # each as it lies in memory, of any dtype


class StepBranch(NamedTuple):
    program: Program
    weights: Mapping[str, np.ndarray]
    describe: Callable[[Program], StepBlock]  # for a program that differs from this one only in its relocations


class Policy(NamedTuple):
    """How a model generates, apart from its programs. A count of 0 is none, and so is a token of -1."""

    continues_prompts: bool  # an encoder-decoder answers them
    positions: int
    new_tokens: int
    max_length: int
    masked_token: int  # which is padding, where no mask is given
    choice: ChoiceSettings  # its rows, vocabulary and max_length are each call's own
    beam_pad: int
    padding_rule: int | None  # the place among the rules of one that passes over each row's padding


class Generation(NamedTuple):
    """A start takes ids and a mask, and gives logits and the steps' inputs. No job writes a counter among those."""

    starts: Sequence[Branch]
    steps: Sequence[StepBranch]
    policy: Policy
    serves_beams: bool


def _axis_of_each_symbol(program: Program) -> dict[int, tuple[int, int]]:
    axes: dict[int, tuple[int, int]] = {}
    for place, view in enumerate(program.inputs):
        for axis, size in enumerate(view.shape):
            if isinstance(size, Size):
                axes.setdefault(min(size.symbols), (place, axis))
    return axes


def _guard_text(condition: Condition, names: Mapping[int, str]) -> str:
    terms = condition.size.terms.items()
    added = from_terms({factors: count for factors, count in terms if count > 0})
    taken = from_terms({factors: -count for factors, count in terms if count < 0})
    if isinstance(added, Size):
        text = f"{added} {condition.relation} {taken}"
    else:
        text = f"{taken} {_FLIPPED[condition.relation]} {added}"
    return re.sub(r"s(\d+)", lambda symbol: names[int(symbol[1])], text)


def bounds(program: Program, input_names: Sequence[str]) -> list[str]:
    """What it needs of its inputs' shapes, such as `input_ids.shape[1] <= 512`."""
    axes = _axis_of_each_symbol(program).items()
    names = {number: f"{input_names[place]}.shape[{axis}]" for number, (place, axis) in axes}
    return [_guard_text(condition, names) for condition in _only_call(program).guards]


def _only_call(program: Program) -> NativeCall:
    if len(program.steps) != 1 or not program.native_calls:
        raise NotExportable("a program must be one native call, with no operation that is left to torch")
    return program.native_calls[0]


def _fixed_size(size: Int, program: Program) -> int | None:
    """Its value, if it can have no other."""
    if not isinstance(size, Size):
        return size
    equalities = [guard.size for guard in _only_call(program).guards if guard.relation == "=="]
    pinned = {min(each.symbols) for each in equalities if re.fullmatch(r"(-1\*)?s\d+[+-]\d+", repr(each))}
    return size.hint if size.symbols <= pinned else None


def _text(text: str) -> list[int]:
    if "\0" in text:
        raise NotExportable(f"{text[:40]!r} holds a zero byte")
    encoded = text.encode()
    return _list(np.frombuffer(encoded + bytes(8 - len(encoded) % 8), np.int64).tolist())


def _list(words: Sequence[int]) -> list[int]:
    return [len(words), *words]


def _count_of(branches: Sized) -> int:
    if not 1 <= len(branches) <= _MOST_BRANCHES:
        raise NotExportable(f"a file holds from 1 to {_MOST_BRANCHES} programs of a kind, not {len(branches)}")
    return len(branches)


def _tensor_words(names: Sequence[str], programs: Sequence[Program], side: str) -> list[int]:
    """Of the inputs or the outputs."""
    if len(set(names)) != len(names) or len(names) > _MOST_TENSORS:
        raise NotExportable(f"the {side} must have different names, and be at most {_MOST_TENSORS}")
    if any(len(getattr(program, side)) != len(names) for program in programs):
        raise NotExportable(f"each program must have the {len(names)} {side} that are named")
    words = [len(names)]
    for place, name in enumerate(names):
        views: list[View] = [getattr(program, side)[place] for program in programs]
        dtype, rank = views[0].dtype, views[0].rank
        if any((view.dtype, view.rank) != (dtype, rank) for view in views):
            raise NotExportable(f'"{name}" has another type or number of axes in one of the branches')
        if dtype.name not in _TYPES or rank > _MOST_AXES:
            raise NotExportable(
                f'"{name}" is {dtype} with {rank} axes; it must be one of {", ".join(_TYPES)}, with up to {_MOST_AXES}'
            )
        words += [*_text(name), _TYPES.index(dtype.name), rank]
        for axis in range(rank):
            first, *others = (_fixed_size(view.shape[axis], own) for view, own in zip(views, programs, strict=True))
            words.append(-1 if first is None or any(size != first for size in others) else first)
    return words


def _layout_words(view: View, block: Block) -> list[int]:
    return [block.size_numbers[size] for axis in zip(view.shape, view.strides, strict=True) for size in axis]


def _bytes_of(values: np.ndarray) -> np.ndarray:
    return np.ascontiguousarray(values).reshape(-1).view(np.uint8)


def _checksum_function() -> Callable[[int, Any, int], int]:
    function = ctypes.CDLL(str(installed_path("runtime"))).autoq_checksum
    function.argtypes = [ctypes.c_uint32, ctypes.c_void_p, ctypes.c_size_t]
    function.restype = ctypes.c_uint32
    return function


class _StoredCall(NamedTuple):
    call: NativeCall
    matrices: Mapping[int, int]  # by the word of each Packed among its jobs
    parts: Mapping[Buffer, tuple[int, int]]  # for each stand-in weight, its matrix and which of that one's arrays


class _Writer:
    """It writes each array as it comes to it, so that only one matrix at a time is held in other packings."""

    def __init__(self, file: BinaryIO, source: Library, packers: Sequence[Library]) -> None:
        self._file, self._source, self._packers = file, source, packers
        self._declarations = Declarations(source)
        self._checksum = _checksum_function()
        self._array_numbers: dict[bytes, int] = {}  # by the hash of their bytes
        self._array_words: list[int] = []
        self._matrix_numbers: dict[tuple[packing.Matrix, bytes], int] = {}
        self._matrix_words: list[int] = []
        file.write(bytes(_ALIGNMENT))  # for the header

    def _append(self, data: np.ndarray) -> int:
        self._file.write(bytes(-self._file.tell() % _ALIGNMENT))
        start = self._file.tell()
        self._file.write(data.data)
        return start

    def _array(self, values: np.ndarray) -> int:
        data = _bytes_of(values)
        key = hashlib.sha256(data.data).digest()
        if key not in self._array_numbers:
            self._array_numbers[key] = len(self._array_numbers)
            self._array_words += [self._append(data), data.nbytes, self._checksum(0, data.ctypes.data, data.nbytes)]
        return self._array_numbers[key]

    def _matrix(self, use: packing.PackedUse, weights: Mapping[str, np.ndarray]) -> int:
        parts = {
            name: _bytes_of(weights[at[0]])[at[1] :] for name, at in zip(packing.PARTS, use.parts, strict=True) if at
        }
        digest = hashlib.sha256()
        for part in parts.values():
            digest.update(part.data)
        key = use.matrix, digest.digest()
        if key not in self._matrix_numbers:
            self._matrix_numbers[key] = len(self._matrix_numbers)
            self._matrix_words += use.matrix
            rows = packing.unpacked(self._source, use.matrix, parts)
            for packer in self._packers:
                self._matrix_words += map(self._array, packing.packed(packer, use.matrix, rows).values())
        return self._matrix_numbers[key]

    def _stored_call(self, call: NativeCall, weights: Mapping[str, np.ndarray]) -> _StoredCall:
        """Whether packed weights have an excess depends on the instruction set, so each gets all its pointers."""
        uses = list(packing.packed_uses(call, self._source, self._declarations))
        matrices = [self._matrix(use, weights) for use in uses]
        relocations = {relocation.word: relocation for relocation in call.relocations}
        parts: dict[Buffer, tuple[int, int]] = {}
        for use, matrix in zip(uses, matrices, strict=True):
            for part, word in enumerate(use.part_words):
                stand_in = Weight(UINT8, (0,), "")
                parts[stand_in] = matrix, part
                relocations[word] = Relocation(word, 0, stand_in)
        call = replace(call, relocations=tuple(relocations[word] for word in sorted(relocations)))
        return _StoredCall(call, {use.word: matrix for use, matrix in zip(uses, matrices, strict=True)}, parts)

    def _block_words(self, block: Block, stored: _StoredCall, weights: Mapping[str, np.ndarray]) -> list[int]:
        words = [*_list(block.words.tolist()), len(stored.matrices)]
        for word, matrix in stored.matrices.items():
            words += [block.first_job_word + word, matrix]
        words.append(len(block.weights))
        for weight in block.weights:
            words += stored.parts[weight] if weight in stored.parts else (-1, self._array(weights[weight.name]))
        return words

    def _branch_words(self, branch: Branch, input_names: Sequence[str]) -> list[int]:
        program = branch.program
        if any(isinstance(view.buffer, Scalar) for view in program.outputs):
            raise NotExportable("an output is a constant number")
        stored = self._stored_call(_only_call(program), branch.weights)
        call = replace(stored.call, inputs=tuple(view.buffer for view in program.inputs))
        wanted: list[Int | Buffer] = [size for view in (*program.inputs, *program.outputs) for size in view.sizes]
        wanted += [view.buffer for view in program.outputs]
        block = block_of(call, program.symbol_count, self._declarations, wanted)

        words = self._block_words(block, stored, branch.weights)
        for text in bounds(program, input_names):
            words += _text(text)
        axes = _axis_of_each_symbol(program)
        for number in range(program.symbol_count):
            place, axis = axes.get(number, min(axes.values()))  # no job needs one that no input has
            words += [place, axis, hint(program.inputs[place].shape[axis])]
        for view in program.inputs:
            words += _layout_words(view, block)
        for view in program.outputs:
            words += [block.regions.get(view.buffer, 0), block.size_numbers[view.offset], *_layout_words(view, block)]
        return words

    def function_words(
        self, branches: Sequence[Branch], input_names: Sequence[str], output_names: Sequence[str]
    ) -> list[int]:
        count, programs = _count_of(branches), [branch.program for branch in branches]
        words = [*_tensor_words(input_names, programs, "inputs"), *_tensor_words(output_names, programs, "outputs")]
        words.append(count)
        for branch in branches:
            words += self._branch_words(branch, input_names)
        return words

    def _choice_words(self, policy: Policy) -> list[int]:
        choice, padding_word = policy.choice, -1
        if policy.padding_rule is not None:
            padding_word = len(rule_words(choice.rules[: policy.padding_rule], self._declarations))
        words = [*_list(choice.ends), *_list(rule_words(choice.rules, self._declarations).tolist()), padding_word]
        words += [choice.pad, policy.beam_pad, choice.beams, choice.returned, get_args(BeamStop).index(choice.stop)]
        return [*words, *struct.unpack("q", struct.pack("d", choice.length_penalty))]

    def generation_words(self, generation: Generation) -> list[int]:
        step_words = [_count_of(generation.steps)]
        for program, weights, describe in generation.steps:
            stored = self._stored_call(_only_call(program), weights)
            step = describe(replace(program, steps=(Step(stored.call),)))
            step_words += self._block_words(step.block, stored, weights)
            step_words += [step.copies_caches, *_list(step.words.tolist())]
        policy, states = generation.policy, len(generation.steps[0].program.inputs)
        words = [policy.continues_prompts, policy.positions, policy.new_tokens, policy.max_length, policy.masked_token]
        words += [generation.serves_beams, *self._choice_words(policy)]
        output_names = ["logits", *(f"state_{number}" for number in range(states))]
        return [*words, *self.function_words(generation.starts, PROMPT_NAMES, output_names), *step_words]

    def finish(self, notes: str, rest: Sequence[int]) -> None:
        words = [*_text(notes), len(self._array_numbers), *self._array_words, len(self._packers)]
        for packer in self._packers:
            words += _text(packer.name)
        self._file.write(bytes(-self._file.tell() % _ALIGNMENT))
        _end_with(self._file, [*words, len(self._matrix_numbers), *self._matrix_words, *rest], self._source.build)


def _end_with(file: BinaryIO, words: Sequence[int], build: int) -> None:
    """Writes the description where the file stands, and then the header."""
    description, start, crc = np.array(words, np.int64), file.tell(), _checksum_function()
    file.write(description.data)
    header = _HEADER.pack(_MAGIC, _VERSION, build, file.truncate(), start, len(description))
    checksum = crc(crc(0, header, len(header)), description.ctypes.data, description.nbytes)
    file.seek(0)
    file.write(header + struct.pack("q", checksum))


def replace_notes(file: BinaryIO, notes: str) -> None:
    """In a file that was just written, and that nothing has open as a model."""
    _, _, build, _, start, _ = _HEADER.unpack(file.read(_HEADER.size))
    file.seek(start)
    words = np.frombuffer(file.read(), np.int64)
    file.seek(start)
    _end_with(file, [*_text(notes), *words[1 + words[0] :].tolist()], build)


def write_file(
    file: BinaryIO,
    branches: Sequence[Branch],
    input_names: Sequence[str],
    output_names: Sequence[str],
    source: Library,
    packers: Sequence[Library],
    notes: str = "",
    generation: Generation | str = NO_GENERATION,
) -> None:
    """`source` has packed the branches' weights. The file gets each packer's packing; any CPU can unpack the first.

    A text in place of the `generation` says why there is none.
    """
    writer = _Writer(file, source, packers)
    words = writer.function_words(branches, input_names, output_names)
    words += _text(generation) if isinstance(generation, str) else [*_text(""), *writer.generation_words(generation)]
    writer.finish(notes, words)
