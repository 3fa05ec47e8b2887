"""Runs a model that autoq has exported, with NumPy alone. An export has this file as its package `autoq_runtime`.

    model = autoq_runtime.load(folder, threads=2)
    outputs = model(input_ids=ids, attention_mask=mask)
    tokens = model.generate(ids, max_new_tokens=64)

Any number of threads may call one model at once, and it stays usable in a forked process.
"""

import ctypes
import operator
import os
import weakref
from functools import cache
from typing import Any, NamedTuple

import numpy as np

__all__ = ["Error", "FileError", "InputError", "Model", "Spec", "load"]

_DTYPES = [np.dtype(name) for name in ("float32", "int64", "int32", "bool", "uint8", "int8")]  # as in autoq.h
_MOST_AXES = 8
_COPIED_BYTES = 1 << 16  # a smaller output is copied, so that keeping it does not keep the large ones of its call


class Error(RuntimeError):
    """Of the runtime."""


class FileError(Error):
    """The file cannot be read, is damaged, or is for another runtime."""


class InputError(Error, ValueError):
    """The model does not take an input's name, type, shape or values."""


_ERRORS = {1: FileError, 2: FileError, 3: Error, 4: InputError, 5: InputError, 6: MemoryError}


class Spec(NamedTuple):
    name: str
    dtype: np.dtype
    shape: tuple[int | None, ...]  # None where it varies


_IDS, _MASK = (Spec(name, np.dtype("int64"), (None, None)) for name in ("input_ids", "attention_mask"))


class _Tensor(ctypes.Structure):
    _fields_ = (
        ("name", ctypes.c_char_p),
        ("type", ctypes.c_int),
        ("rank", ctypes.c_int),
        ("shape", ctypes.c_int64 * _MOST_AXES),
        ("data", ctypes.c_void_p),
    )


class _Failure(ctypes.Structure):
    _fields_ = (("status", ctypes.c_int), ("message", ctypes.c_char * 508))

    def exception(self) -> Exception:
        return _ERRORS[self.status](self.message.decode(errors="replace"))


class _Options(ctypes.Structure):
    _fields_ = (("threads", ctypes.c_int), ("memory_limit", ctypes.c_int64), ("instruction_set", ctypes.c_char_p))


class _Info(ctypes.Structure):
    _fields_ = (
        ("input_count", ctypes.c_int),
        ("output_count", ctypes.c_int),
        ("inputs", ctypes.POINTER(_Tensor)),
        ("outputs", ctypes.POINTER(_Tensor)),
        ("instruction_set", ctypes.c_char_p),
        ("shares_weights", ctypes.c_int),
        ("notes", ctypes.c_char_p),
        ("why_no_generation", ctypes.c_char_p),
    )


class _Generation(ctypes.Structure):
    _fields_ = (
        ("max_new_tokens", ctypes.c_int64),
        ("min_new_tokens", ctypes.c_int64),
        ("num_beams", ctypes.c_int),
        ("temperature", ctypes.c_double),
        ("top_k", ctypes.c_int64),
        ("top_p", ctypes.c_double),
        ("seed", ctypes.c_uint64),
    )


@cache
def _library(path: str) -> ctypes.CDLL:
    try:
        library = ctypes.CDLL(path)
    except OSError as error:
        raise Error(f"the runtime does not load; it runs on the platform that it was exported on ({error})") from None
    pointer = ctypes.c_void_p
    library.autoq_open.argtypes = [ctypes.c_char_p, pointer, pointer, pointer]
    library.autoq_run.argtypes = [pointer, pointer, ctypes.c_int, pointer, pointer]
    library.autoq_generate.argtypes = [pointer] * 6
    library.autoq_describe.argtypes = library.autoq_release.argtypes = library.autoq_close.argtypes = [pointer]
    library.autoq_describe.restype = ctypes.POINTER(_Info)
    library.autoq_release.restype = library.autoq_close.restype = None
    return library


class _Owned:
    """A pointer of C's, which is given back when nothing uses it any more."""

    def __init__(self, pointer: Any, give_back: Any) -> None:
        self.pointer = pointer
        weakref.finalize(self, give_back, pointer).atexit = False  # a daemon thread may still be using it


class _OutputMemory:
    def __init__(self, tensor: _Tensor, owner: _Owned) -> None:
        self._owner = owner
        shape, dtype = tuple(tensor.shape[: tensor.rank]), _DTYPES[tensor.type].str
        self.__array_interface__ = {"version": 3, "shape": shape, "typestr": dtype, "data": (tensor.data, False)}


def _specs(tensors: Any, count: int) -> list[Spec]:
    specs = []
    for tensor in tensors[:count]:
        shape = tuple(None if size < 0 else size for size in tensor.shape[: tensor.rank])
        specs.append(Spec(tensor.name.decode(errors="replace"), _DTYPES[tensor.type], shape))
    return specs


def _converted(value: Any, spec: Spec) -> np.ndarray:
    """Floats are rounded to float32. Integers and booleans must keep their values."""
    try:
        given = np.asarray(value)
    except (TypeError, ValueError) as error:
        raise InputError(f'the input "{spec.name}" is not an array ({error})') from None
    if given.ndim != len(spec.shape):
        raise InputError(f'the input "{spec.name}" must have {len(spec.shape)} axes, not {given.ndim}')
    if given.dtype == spec.dtype:
        return given if given.flags.c_contiguous and given.flags.aligned else given.copy()
    # An array of integers for floats is most often an image that has not been scaled.
    kinds = "biu" if spec.dtype.kind != "f" else "f" if isinstance(value, np.ndarray) else "fi"
    if given.size and given.dtype.kind not in kinds:
        raise InputError(f'the input "{spec.name}" must be {spec.dtype}, not {given.dtype}')
    array = given.astype(spec.dtype, order="C")
    if spec.dtype.kind != "f" and not np.array_equal(array, given):
        raise InputError(f'the input "{spec.name}" has values that {spec.dtype} cannot hold')
    return array


def _tensor_for(array: np.ndarray) -> _Tensor:
    tensor = _Tensor(type=_DTYPES.index(array.dtype), rank=array.ndim, data=array.ctypes.data)
    tensor.shape[: array.ndim] = array.shape
    return tensor


def _integer(name: str, value: Any, least: int, bits: int = 31) -> int:
    """To C, 0 is the default."""
    if value is None:
        return 0
    if not hasattr(value, "__index__") or not least <= operator.index(value) < 2**bits:
        raise InputError(f"{name} must be an integer from {least} up to 2^{bits}, not {value!r}")
    return operator.index(value)


def _sampling(temperature: float | None, top_k: int | None, top_p: float | None, seed: int | None) -> dict[str, Any]:
    """C's options for drawing tokens, or none to take the likeliest."""
    if top_p is not None and not 0 < top_p <= 1:
        raise InputError(f"top_p must be above 0 and at most 1, not {top_p!r}")
    count, seed_bits = _integer("top_k", top_k, 0), _integer("seed", seed, 0, bits=64)
    if temperature == 0 or (temperature is None and top_k is None and top_p is None):
        return {}
    return {
        "temperature": 1 if temperature is None else temperature,
        "top_k": count,
        "top_p": top_p or 1,
        "seed": int.from_bytes(os.urandom(8), "little") if seed is None else seed_bits,
    }


class Model:
    """Call it with arrays, by name or position, for a dict of arrays in the model's order."""

    def __init__(self, library: str, file: str, threads: int, memory_limit: int, instruction_set: str | None) -> None:
        self._c = _library(library)
        options = _Options(threads, memory_limit, instruction_set.encode() if instruction_set else None)
        pointer, failure = ctypes.c_void_p(), _Failure()
        if self._c.autoq_open(os.fsencode(file), ctypes.byref(options), ctypes.byref(pointer), ctypes.byref(failure)):
            raise FileError(*failure.exception().args) if failure.status == 5 else failure.exception()
        self._handle: _Owned | None = _Owned(pointer, self._c.autoq_close)
        info = self._c.autoq_describe(pointer).contents
        self.inputs = _specs(info.inputs, info.input_count)
        self.outputs = _specs(info.outputs, info.output_count)
        self.instruction_set: str = info.instruction_set.decode()
        self.shares_weights = bool(info.shares_weights)  # with other processes, since they are the file's own pages
        self.notes: str = info.notes.decode(errors="replace")
        why = info.why_no_generation
        self.why_no_generation: str | None = why.decode(errors="replace") if why else None

    def _open_handle(self) -> _Owned:
        """Holding it keeps the model open."""
        if (handle := self._handle) is None:
            raise Error("the model is closed")
        return handle

    def _in_order(self, by_position: tuple[Any, ...], by_name: dict[str, Any]) -> list[Any]:
        names = [spec.name for spec in self.inputs]
        if len(by_position) > len(names):
            raise InputError(f"the model takes {len(names)} inputs, and was given {len(by_position)}")
        rest = names[len(by_position) :]
        for name in by_name:
            if name not in rest:
                fault = "is given twice" if name in names else f"is not one of the model's: {', '.join(names)}"
                raise InputError(f'the input "{name}" {fault}')
        for name in rest:
            if name not in by_name:
                raise InputError(f'the input "{name}" is missing')
        return [*by_position, *(by_name[name] for name in rest)]

    def __call__(self, /, *by_position: Any, **by_name: Any) -> dict[str, np.ndarray]:
        handle = self._open_handle()
        arrays = list(map(_converted, self._in_order(by_position, by_name), self.inputs))
        tensors = (_Tensor * len(arrays))(*map(_tensor_for, arrays))
        results, failure = ctypes.POINTER(_Tensor)(), _Failure()
        if self._c.autoq_run(handle.pointer, tensors, len(arrays), ctypes.byref(results), ctypes.byref(failure)):
            raise failure.exception()
        owner = _Owned(results, self._c.autoq_release)
        outputs = {}
        for place, spec in enumerate(self.outputs):
            array = np.asarray(_OutputMemory(results[place], owner))
            outputs[spec.name] = array.copy() if array.nbytes < _COPIED_BYTES else array
        return outputs

    def generate(
        self,
        input_ids: Any,
        attention_mask: Any = None,
        *,
        max_new_tokens: int | None = None,
        min_new_tokens: int | None = None,
        num_beams: int | None = None,
        temperature: float | None = None,
        top_k: int | None = None,
        top_p: float | None = None,
        seed: int | None = None,
    ) -> np.ndarray:
        """For prompts of the shape [rows, tokens], gives rows of tokens as transformers' `generate` does.

        It takes the likeliest tokens, under the model's generation config. With a `temperature` above 0, a `top_k` or a
        `top_p` it draws them, and the same `seed` draws the same. Prompts that are continued are padded on the left.
        """
        handle = self._open_handle()
        options = _Generation(
            max_new_tokens=_integer("max_new_tokens", max_new_tokens, 1),
            min_new_tokens=_integer("min_new_tokens", min_new_tokens, 0),
            num_beams=_integer("num_beams", num_beams, 1),
            **_sampling(temperature, top_k, top_p, seed),
        )
        ids = _converted(input_ids, _IDS)
        mask = None if attention_mask is None else _converted(attention_mask, _MASK)
        prompts = [None if array is None else ctypes.byref(_tensor_for(array)) for array in (ids, mask)]
        tokens, failure = ctypes.POINTER(_Tensor)(), _Failure()
        if self._c.autoq_generate(handle.pointer, *prompts, *map(ctypes.byref, (options, tokens, failure))):
            raise failure.exception()
        return np.asarray(_OutputMemory(tokens[0], _Owned(tokens, self._c.autoq_release)))

    def close(self) -> None:
        """Calls that are in progress end first, and outputs stay valid."""
        self._handle = None

    def __enter__(self) -> "Model":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __reduce__(self) -> Any:
        raise TypeError("a model cannot be pickled or copied; load it in each process, and they share its weights")


def load(
    folder: str | os.PathLike[str],
    threads: int | None = None,
    *,
    memory_limit: int | None = None,
    instruction_set: str | None = None,
    library: str | os.PathLike[str] | None = None,
) -> Model:
    """Opens the export in a folder, or a file by its own name. It runs no code from there.

    `threads` is for each call: at most, and by default, the CPUs that affinity and a container's quota allow.
    `memory_limit` is the bytes that one call's results, final and intermediate, may take; by default 16 GiB.
    `library` is the runtime's C library, by default the one in this package.
    """
    if threads is not None and not 1 <= threads < 2**31:
        raise ValueError(f"threads must be at least 1, not {threads}")
    if memory_limit is not None and not 1 <= memory_limit < 2**63:
        raise ValueError(f"memory_limit must be a positive number of bytes, not {memory_limit}")
    file = os.path.join(folder, "model.autoq") if os.path.isdir(folder) else os.fspath(folder)
    library = library or os.path.join(os.path.dirname(os.path.abspath(__file__)), "libautoq.so")
    return Model(os.fspath(library), file, threads or 0, memory_limit or 0, instruction_set)
