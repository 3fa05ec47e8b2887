"""Turns jobs into the words that C reads, by the declarations in c/jobs/."""

import math
import re
import struct
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, Protocol

from autoq.engine.ir.layers import Dimensions
from autoq.engine.native.library import Library

_DTYPES = {"float": "float32", "int8_t": "int8", "int32_t": "int32", "int64_t": "int64"}  # a void * takes any
_DOUBLE = struct.Struct("d")
_WORD = struct.Struct("q")
_SPATIAL_AXES = 3
_WIDEST_VECTOR = 16  # outputs, on any instruction set

Fields = Mapping[str, Any]


class Job(NamedTuple):
    """Fields that are left out or None are zero. A nested struct is a mapping, and an enum's member its name."""

    struct: str
    fields: Fields
    work: Any  # it takes about as long as this many int8 multiplications


class Pointer(NamedTuple):
    target: Any  # a tensor, or a view that will have an address when the program runs


class _Field(NamedTuple):
    offset: int  # in words
    type: str
    is_pointer: bool
    length: int | None  # of an array
    words: int  # of one item


class _Struct(NamedTuple):
    fields: Mapping[str, _Field]
    words: int


def dtype_name(values: Any) -> str:
    """Of a tensor or a view."""
    return str(values.dtype).removeprefix("torch.")


class Declarations:
    def __init__(self, library: Library) -> None:
        self._library = library
        self._structs: dict[str, _Struct] = {}
        self._enums: dict[str, list[str]] = {}
        self._kinds = library.text("job_names").split()

    def _is_enum(self, kind: str) -> bool:
        if kind not in self._enums and hasattr(self._library.c, f"enum_{kind}"):
            self._enums[kind] = self._library.enum(kind)
        return kind in self._enums

    def _struct(self, name: str) -> _Struct:
        if name not in self._structs:
            fields = {}
            offset = 0
            for kind, declarators in re.findall(r"(?:const )?(\w+) ([^;]+);", self._library.text(f"struct_{name}")):
                for star, field, length in re.findall(r"(\*?)(\w+)(?:\[(\d+)\])?", declarators):
                    is_struct = kind[0].isupper() and not star and not self._is_enum(kind)
                    words = self._struct(kind).words if is_struct else 1
                    fields[field] = _Field(offset, kind, bool(star), int(length) if length else None, words)
                    offset += words * int(length or 1)
            self._structs[name] = _Struct(fields, offset)
        return self._structs[name]

    def _fill(self, words: list[Any], start: int, name: str, values: Fields) -> None:
        fields = self._struct(name).fields
        for key, given in values.items():
            if given is None:
                continue
            offset, kind, is_pointer, length, item_words = fields[key]
            if length and len(given) > length:
                raise ValueError(f"{name}.{key} has room for {length}, not {len(given)}")
            for index, value in enumerate(given if length else (given,)):
                place = start + offset + index * item_words
                if is_pointer:
                    if kind in _DTYPES and dtype_name(value) != _DTYPES[kind]:
                        raise TypeError(f"{name}.{key} must be {_DTYPES[kind]}, not {value.dtype}")
                    words[place] = Pointer(value)
                elif kind == "int64_t":
                    words[place] = value
                elif kind in self._enums:
                    words[place] = self._enums[kind].index(value)
                elif kind == "double":
                    (words[place],) = _WORD.unpack(_DOUBLE.pack(value))
                else:
                    self._fill(words, place, kind, value)

    def words(self, name: str, values: Fields) -> list[Any]:
        """Of a struct. Each is a number, a size or a Pointer."""
        words = [0] * self._struct(name).words
        self._fill(words, 0, name, values)
        return words

    def places(self, struct: str, part: str) -> list[int]:
        """The offset in words of every struct of the type `part` within `struct`, at any depth."""
        if struct == part:
            return [0]
        places = []
        for field in self._struct(struct).fields.values():
            if field.type in self._structs and not field.is_pointer:
                starts = range(field.offset, field.offset + field.words * (field.length or 1), field.words)
                places += [start + place for start in starts for place in self.places(field.type, part)]
        return places

    def job_words(self, job: Job, waits: bool) -> list[Any]:
        """With `waits`, no thread starts on the next job before all have finished this one."""
        body = self.words(job.struct, job.fields)
        return self.words("Header", {"kind": self._kinds.index(job.struct), "words": len(body), "waits": waits}) + body


class Sliding(Protocol):
    """A convolution's or pool's window."""

    @property
    def size(self) -> tuple[int, ...]: ...
    @property
    def stride(self) -> tuple[int, ...]: ...
    @property
    def dilation(self) -> tuple[int, ...]: ...


def windows(window: Sliding, inputs: Sequence[Any], outputs: Sequence[Any], before: Sequence[Any]) -> Fields:
    """The Windows struct for these spatial sizes and leading zeros."""
    sizes = {"input": inputs, "output": outputs, "kernel": window.size}
    steps = {"stride": window.stride, "dilation": window.dilation}
    missing = _SPATIAL_AXES - len(window.size)
    fields = {name: [1] * missing + [*values] for name, values in (sizes | steps).items()}
    return fields | {"before": [0] * missing + [*before]}


def product_windows(
    dimensions: Dimensions, inputs: Sequence[Any], outputs: Sequence[Any], before: Sequence[Any]
) -> Fields | None:
    """None where each output reads only its own position."""
    single_tap = not dimensions.is_depthwise and {*dimensions.size, *dimensions.stride} == {1}
    if not dimensions.dims or (single_tap and not any(before) and inputs == outputs):
        return None
    return windows(dimensions, inputs, outputs, before)


def measuring(x: Fields, rows: Any, width: Any, codes: Fields, ranges: Any) -> list[Job]:
    """The jobs that find a scale and zero for each group of rows in a Quantization. `ranges` takes two floats a row."""
    to, symmetric = codes["to"], codes["symmetric"]
    noted = {**codes, "to": {"data": ranges, "factor": to["factor"]}, "range": "noted"}
    return [
        Job("Normalize", {"rows": {"count": rows}, "x": x, "width": width, "codes": [noted]}, 8 * rows * width),
        Job("Fit", {"ranges": ranges, "rows": rows, "symmetric": symmetric, "to": to}, 0),
    ]


def product(dimensions: Dimensions, rows: Fields, x: Any, spatial: Any, weights: Fields, then: Fields) -> Job:
    """A linear layer, or with `spatial` windows a convolution.

    `weights` is a Weights struct where it multiplies floats, and else a Packed struct or a depthwise layer's `taps`.
    """
    fields = {"x": x, "windows": spatial, "weights": weights, "then": then}
    work = rows["count"] * dimensions.outputs * (dimensions.depth + 32)
    in_floats = "type" in weights
    if dimensions.is_depthwise:
        fields |= {"images": rows["count"] // math.prod(spatial["output"]), "channels": dimensions.outputs}
        if in_floats:
            return Job("FloatDepthwise", fields, 4 * work)
        multiplier = dimensions.outputs // dimensions.inputs
        return Job("Depthwise", fields | {"weights": weights["taps"], "multiplier": multiplier}, 2 * work)
    groups = dimensions.groups if in_floats else dimensions.groups // merged_groups(dimensions)
    fields |= {"rows": rows, "channels": dimensions.inputs // groups, "groups": groups}
    return Job("FloatMultiply", fields, 4 * work) if in_floats else Job("Multiply", fields, work)


def merged_groups(dimensions: Dimensions) -> int:
    """How many neighbouring groups are multiplied in integers as one, with zeros between them, to fill a vector."""
    groups, outputs = dimensions.groups, dimensions.outputs // dimensions.groups
    return next((n for n in range(1, groups) if groups % n == 0 and n * outputs >= _WIDEST_VECTOR), groups)


def is_supported(dimensions: Dimensions) -> bool:
    """In integers, all layers are but depthwise ones in three dimensions."""
    return not (dimensions.is_depthwise and dimensions.dims == 3)


def is_supported_in_floats(dimensions: Dimensions) -> bool:
    """Groups are not merged in floats, so narrow ones would leave most of each vector empty."""
    if dimensions.is_depthwise:
        return dimensions.outputs == dimensions.inputs and dimensions.dims < 3
    return dimensions.groups == 1 or dimensions.outputs // dimensions.groups >= _WIDEST_VECTOR
