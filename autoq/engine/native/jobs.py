"""Turns jobs into the words that C reads, by the declarations in c/jobs.h. Every pointer passes through here."""

import ctypes
import math
import re
import struct
from array import array
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from autoq.quant import nibbles
from autoq.quant.geometry import Geometry

_DTYPES = {"float": torch.float32, "int8_t": torch.int8, "int32_t": torch.int32, "int64_t": torch.int64, "void": None}
_ENUMS = ("Kind", "Activation", "Type", "Reduction", "Masking", "Norm", "Range", "Operation")
_DOUBLE, _WORD = struct.Struct("d"), struct.Struct("q")


class Job(NamedTuple):
    """Fields that are left out or None are zero. A nested struct is a mapping, and an enum's member its name."""

    struct: str
    fields: Mapping[str, Any]
    work: Any  # about as long as this many int8 multiplications take


class Pointer(NamedTuple):
    target: Any  # a tensor, or what will be one


class _Field(NamedTuple):
    place: int
    type: str
    points: bool
    length: int | None  # of an array
    words: int  # of one item


class Declarations:
    def __init__(self, library: ctypes.CDLL) -> None:
        self._library = library
        self._structs: dict[str, tuple[dict[str, _Field], int]] = {}
        self._members = {member: value for name in _ENUMS for value, member in enumerate(self.enum(name))}

    def _text(self, symbol: str) -> str:
        return ctypes.string_at(ctypes.addressof(ctypes.c_char.in_dll(self._library, symbol))).decode()

    def enum(self, name: str) -> list[str]:
        return self._text(f"enum_{name}").lower().split(", ")

    def _struct(self, name: str) -> tuple[dict[str, _Field], int]:
        if name not in self._structs:
            fields, place = {}, 0
            for kind, names in re.findall(r"(?:const )?(\w+) ([^;]+);", self._text(f"struct_{name}")):
                for star, field, count in re.findall(r"(\*?)(\w+)(?:\[(\d+)\])?", names):
                    words = self._struct(kind)[1] if kind[0].isupper() else 1
                    fields[field] = _Field(place, kind, bool(star), int(count) if count else None, words)
                    place += words * int(count or 1)
            self._structs[name] = fields, place
        return self._structs[name]

    def _fill(self, words: list[Any], start: int, name: str, values: Mapping[str, Any]) -> None:
        fields = self._struct(name)[0]
        for key, given in values.items():
            if given is None:
                continue
            place, kind, points, count, size = fields[key]
            if count and len(given) > count:
                raise ValueError(f"{name}.{key} has room for {count}, not {len(given)}")
            for at, value in enumerate(given if count else (given,)):
                at = start + place + at * size
                if points:
                    if _DTYPES[kind] not in (None, value.dtype):
                        raise TypeError(f"{name}.{key} must be {_DTYPES[kind]}, not {value.dtype}")
                    words[at] = Pointer(value)
                elif kind == "int64_t":
                    words[at] = self._members[value] if type(value) is str else value
                elif kind == "double":
                    words[at] = _WORD.unpack(_DOUBLE.pack(value))[0]
                else:
                    self._fill(words, at, kind, value)

    def words(self, name: str, values: Mapping[str, Any]) -> list[Any]:
        words = [0] * self._struct(name)[1]
        self._fill(words, 0, name, values)
        return words

    def job_words(self, job: Job, waits: bool) -> list[Any]:
        body, kind = self.words(job.struct, job.fields), re.sub(r"\B([A-Z])", r"_\1", job.struct).lower()
        return self.words("Header", {"kind": kind, "words": len(body), "waits": waits}) + body


def has_memory(tensor: Any) -> bool:
    """Subclasses, and tensors that are sparse, nested or elsewhere, may have no values behind their address."""
    return (
        type(tensor) in (Tensor, nn.Parameter)
        and tensor.is_cpu
        and tensor.layout is torch.strided
        and not (tensor.is_nested or tensor.is_neg())
        and torch._C._has_storage(tensor)
    )


def address(tensor: Tensor) -> int:
    if not has_memory(tensor) or not tensor.data_ptr():
        raise TypeError(f"autoq's native code cannot read a {type(tensor).__name__} with no values in the CPU's memory")
    return tensor.data_ptr()


def resolved(words: Sequence[Any]) -> "array[int]":
    """For words whose pointers are all to tensors, which the caller keeps alive."""
    return array("q", [address(word.target) if type(word) is Pointer else word for word in words])


def vector(tensor: Tensor | None, length: int) -> Tensor | None:
    """The tensor, once it is known to be that many values in a row."""
    if tensor is not None and (tensor.numel() != length or not tensor.is_contiguous()):
        raise ValueError(f"expected {length} contiguous values, found shape {list(tensor.shape)}")
    return tensor


def windows(g: Geometry, inputs: Sequence[Any], outputs: Sequence[Any], before: Sequence[Any]) -> dict[str, Any] | None:
    """For these spatial sizes and leading zeros. None where each output reads only its own position."""
    if not g.dims or (g.groups == 1 and {*g.size, *g.stride} == {1} and not any(before) and inputs == outputs):
        return None
    axes = {"input": inputs, "output": outputs, "kernel": g.size, "stride": g.stride, "dilation": g.dilation}
    missing = 3 - g.dims
    return {key: [1] * missing + [*own] for key, own in axes.items()} | {"before": [0] * missing + [*before]}


def measuring(
    x: Mapping[str, Any], rows: Any, width: int, to: Mapping[str, Any], symmetric: bool, ranges: Any
) -> list[Job]:
    """The jobs that find a scale and zero for each group of rows in `to`, by way of `ranges`: two floats a row."""
    noted = {"to": {"data": ranges, "factor": to["factor"]}, "range": "noted"}
    return [
        Job("Normalize", {"rows": {"count": rows}, "x": x, "width": width, "codes": [noted]}, 8 * rows * width),
        Job("Fit", {"ranges": ranges, "rows": rows, "symmetric": symmetric, "to": to}, 0),
    ]


def product(g: Geometry, rows: Mapping[str, Any], x: Any, spatial: Any, weights: Any, then: Mapping[str, Any]) -> Job:
    """A linear layer, or with `spatial` windows a convolution. `weights` is a Packed or a Weights struct."""
    fields = {"x": x, "channels": g.inputs, "windows": spatial, "weights": weights, "then": then}
    work = rows["count"] * g.outputs * (g.depth + 32)
    if g.groups > 1:
        return Job(
            "Window",
            fields | {"images": rows["count"] // math.prod(spatial["output"]), "reduction": "weighted"},
            4 * work,
        )
    floats = "type" in weights
    return Job("FloatMultiply" if floats else "Multiply", fields | {"rows": rows}, work * (4 if floats else 1))


def weights(weight: Tensor, g: Geometry) -> dict[str, Any]:
    """The Weights struct of a layer's or a table's, where they lie."""
    if weight.shape != g.stored_shape or (g.weight_group and weight.dtype is not torch.uint8):
        raise ValueError(f"expected weights {list(g.stored_shape)}, found {weight.dtype} {list(weight.shape)}")
    strides = {"output_stride": weight.stride(0), "input_stride": 1 if g.dims else weight.stride(1)}
    four_bits = {"group": g.weight_group, "multipliers": nibbles.padded(g.inputs) // 2}
    return (
        {"data": weight, "type": str(weight.dtype).removeprefix("torch."), "outputs": g.outputs} | strides | four_bits
    )


def is_supported(g: Geometry) -> bool:
    """A depthwise layer's sums are exact in float up to 2 ** 24."""
    return g.groups == 1 or (g.groups == g.inputs == g.outputs and g.dims < 3 and g.depth * 255 * 128 < 2**24)
