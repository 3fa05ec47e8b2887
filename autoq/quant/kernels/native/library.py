"""Builds and loads the AVX2 code in the folder `c`, given a C compiler. Everything works without one, more slowly."""

import ctypes
import hashlib
import os
import shlex
import subprocess
import tempfile
from functools import cache
from pathlib import Path

from torch import Tensor

from autoq.errors import one_line
from autoq.quant import machine

_SOURCES = Path(__file__).with_name("c")
_FLAGS = ["-O3", "-mavx2", "-mfma", "-fopenmp", "-fno-strict-aliasing", "-fno-math-errno", "-shared", "-fPIC"]


def address(tensor: Tensor | None) -> int:
    return 0 if tensor is None else tensor.data_ptr()


def _build() -> Path:
    command = [*shlex.split(os.environ.get("CC") or "cc"), *_FLAGS]
    files = sorted(_SOURCES.glob("*.[ch]"))
    key = hashlib.sha256(b"".join(map(Path.read_bytes, files)) + repr(command).encode()).hexdigest()[:16]
    folder = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "autoq"
    built = folder / f"avx2-{key}.so"
    if not built.exists():
        folder.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=folder) as scratch:
            draft = Path(scratch, built.name)
            units = [str(file) for file in files if file.suffix == ".c"]
            done = subprocess.run([*command, *units, "-o", str(draft), "-lm"], capture_output=True, text=True)
            if done.returncode:
                raise OSError(f"{command[0]} failed: {done.stderr.strip() or f'exit status {done.returncode}'}")
            draft.replace(built)
    return built


@cache
def _load() -> tuple[ctypes.CDLL | None, str | None]:
    if not (machine.has("avx2") and machine.has("fma3")):
        return None, "this CPU has no AVX2"
    try:
        loaded = ctypes.CDLL(str(_build()))
    except OSError as error:
        return None, f"it needs a C compiler with OpenMP ({one_line(error)})"
    pointer, count, flag = ctypes.c_void_p, ctypes.c_int64, ctypes.c_int
    loaded.pack.argtypes = [ctypes.c_char_p, pointer, flag]
    loaded.multiply.argtypes = [ctypes.c_char_p, ctypes.c_char_p]
    loaded.quantize.argtypes = [pointer, pointer, count, count, pointer, pointer, pointer, flag, flag, flag, flag]
    loaded.rescale.argtypes = [pointer, count, count, pointer, pointer, pointer, pointer, flag]
    loaded.pad.argtypes = [pointer, pointer, count, ctypes.c_char_p, ctypes.c_char_p, pointer, flag]
    loaded.attend.argtypes = [ctypes.c_char_p, pointer]
    loaded.run_chain.argtypes = [pointer, count, pointer]
    return loaded, None


def library() -> ctypes.CDLL | None:
    return _load()[0]


def why_missing() -> str | None:
    return _load()[1]
