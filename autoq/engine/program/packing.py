"""Finds the packed weights in a native call, and packs them anew for other instruction sets."""

import math
import re
from array import array
from collections.abc import Iterator, Mapping
from typing import NamedTuple

import numpy as np

from autoq.engine.ir.sizes import hint
from autoq.engine.ir.views import Weight
from autoq.engine.native.jobs import Declarations
from autoq.engine.native.library import Library
from autoq.engine.program.native_call import NativeCall

PARTS = ("data", "first_excess", "excess", "excess_input")  # the arrays of C's Packed struct


class Matrix(NamedTuple):
    """What its packings have in common."""

    outputs: int
    inputs: int
    group: int
    bits: int
    qmax: int


class PackedUse(NamedTuple):
    """A Packed struct among a call's words."""

    word: int
    matrix: Matrix
    part_words: tuple[int, ...]
    parts: tuple[tuple[str, int] | None, ...]  # each one's weight, and its offset there in bytes


def _fields(library: Library) -> list[str]:
    """Of Packed, each of which is one word."""
    return re.findall(r"(\w+)[,;]", library.text("struct_Packed"))


def packed_uses(call: NativeCall, library: Library, declarations: Declarations) -> Iterator[PackedUse]:
    fields = _fields(library)
    pointers = {
        word: (buffer.name, hint(offset)) for word, offset, buffer in call.relocations if isinstance(buffer, Weight)
    }
    for struct, start in call.job_starts:
        for place in declarations.places(struct, "Packed"):
            word = start + place
            part_words = tuple(word + fields.index(part) for part in PARTS)
            if part_words[0] in pointers:  # else the job does without it
                matrix = Matrix(*(int(call.words[word + fields.index(name)]) for name in Matrix._fields))
                yield PackedUse(word, matrix, part_words, tuple(map(pointers.get, part_words)))


def _struct(library: Library, matrix: Matrix, parts: Mapping[str, np.ndarray]) -> "array[int]":
    depth = library.c.packed_depth(matrix.inputs, matrix.bits)
    values = matrix._asdict() | {"depth": depth, "bytes": library.c.panel_bytes(depth, matrix.group, matrix.bits)}
    values |= {name: part.ctypes.data for name, part in parts.items() if part.size}
    return array("q", [values.get(field, 0) for field in _fields(library)])


def unpacked(library: Library, matrix: Matrix, parts: Mapping[str, np.ndarray]) -> np.ndarray:
    """Its rows, followed by some bytes that mean nothing."""
    rows = np.empty(parts["data"].nbytes, np.int8)  # packing makes nothing smaller
    struct = _struct(library, matrix, parts)
    library.c.unpack(struct.buffer_info()[0], rows.ctypes.data, matrix.inputs)
    return rows


def packed(library: Library, matrix: Matrix, rows: np.ndarray) -> dict[str, np.ndarray]:
    columns = library.c.panel_outputs(matrix.bits)
    panels = math.ceil(matrix.outputs / columns)
    depth = library.c.packed_depth(matrix.inputs, matrix.bits)
    panel_bytes = library.c.panel_bytes(depth, matrix.group, matrix.bits)
    parts: dict[str, np.ndarray] = {
        "data": np.empty(panels * panel_bytes, np.int8),
        "first_excess": np.empty(panels + 1, np.int64),
        "excess": np.empty(0, np.int8),
        "excess_input": np.empty(0, np.int32),
    }

    def fill() -> int:
        struct = _struct(library, matrix, parts)
        return library.c.pack(struct.buffer_info()[0], rows.ctypes.data, matrix.inputs, matrix.qmax)

    if steps := fill():
        parts["excess"], parts["excess_input"] = np.empty(steps * 4 * columns, np.int8), np.empty(steps, np.int32)
        fill()
    return parts
