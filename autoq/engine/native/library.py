"""Loads the libraries that were built when autoq was installed. Everything works without them, more slowly."""

import ctypes
import os
import platform
from collections.abc import Callable, Sequence
from functools import cache
from pathlib import Path

import torch

from autoq.engine.native.instruction_sets import INSTRUCTION_SETS
from autoq.engine.native.jobs import Declarations, Job, address, resolved
from autoq.errors import one_line
from autoq.quant import machine

_POINTER, _COUNT = ctypes.c_void_p, ctypes.c_int64
_FUNCTIONS = {
    "panel_bytes": [_COUNT],
    "pack": [_POINTER, _POINTER, _COUNT, _COUNT],
    "unpack": [_POINTER, _POINTER, _COUNT],
    "prefer_huge_pages": [_POINTER, _COUNT],
    "run": [_POINTER, _COUNT, _COUNT, _POINTER, _POINTER, _POINTER],
}
_REVISION = 1  # raised when the engine's speed changes so much that stored timings mislead
_CPU = torch.device("cpu")
_HUGE = 4 << 20
_SHARED_WORK = 200_000  # below this many multiplications, waking other threads costs more than it saves


class NotFinite(FloatingPointError):
    """No code stands for NaN or infinity."""


_FAILURES: dict[str, Callable[[], Exception]] = {
    "no_memory": MemoryError,
    "not_finite": lambda: NotFinite("a tensor to be quantized holds NaN or infinity"),
    "bad_index": lambda: IndexError("index out of range in self"),
}


@cache
def _openmp() -> tuple[int | None, int | None]:
    """The entry points of the OpenMP runtime that torch itself uses, so that there is one pool of threads."""
    own = ctypes.CDLL(torch._C.__file__)
    found = (getattr(own, name, None) for name in ("GOMP_parallel", "omp_get_thread_num"))
    parallel, number = (function and ctypes.cast(function, _POINTER).value for function in found)
    return (parallel, number) if parallel and number else (None, None)


def shares_threads() -> bool:
    return all(_openmp())


class Library:
    def __init__(self, name: str, path: Path) -> None:
        self.name, self.c = name, ctypes.CDLL(str(path))
        for function, arguments in _FUNCTIONS.items():
            getattr(self.c, function).argtypes, getattr(self.c, function).restype = arguments, _COUNT
        self.declarations = Declarations(self.c)

    def constant(self, name: str) -> int:
        return _COUNT.in_dll(self.c, name).value

    def empty(self, shape: Sequence[int], dtype: torch.dtype) -> torch.Tensor:
        tensor = torch.empty(shape, dtype=dtype, device=_CPU)
        if tensor.nbytes >= _HUGE:
            self.c.prefer_huge_pages(address(tensor), tensor.nbytes)
        return tensor

    def run(self, words: int, count: int, work: int, seconds: int | None = None) -> None:
        """Runs the jobs in the `count` words at an address."""
        threads = torch.get_num_threads() if work > _SHARED_WORK else 1
        if status := self.c.run(words, count, threads, *_openmp(), seconds):
            raise _FAILURES[self.declarations.enum("Status")[status]]()

    def run_jobs(self, jobs: Sequence[Job]) -> None:
        """For jobs on tensors, each of which waits for those before it."""
        words = resolved([word for job in jobs for word in self.declarations.job_words(job, True)])
        self.run(*words.buffer_info(), sum(job.work for job in jobs))


def suits(name: str) -> bool:
    """oneDNN's limit holds here too, so that one setting makes a machine behave as one without VNNI."""
    capped = os.environ.get("ONEDNN_MAX_CPU_ISA", "").upper() == "AVX2"
    return all(map(machine.has, INSTRUCTION_SETS[name].features)) and not (capped and name != "avx2")


@cache
def load(name: str) -> Library | str:
    """Or why there is none."""
    if not suits(name):
        return "this CPU lacks its instructions"
    if platform.system() == "Windows":
        return "it is not built for Windows"
    path = Path(__file__).with_name(f"_{name}.abi3.so")
    if not path.exists():
        return "it was not built when autoq was installed; install again with GCC or Clang at hand"
    try:
        return Library(name, path)
    except (OSError, AttributeError) as error:
        return f"it does not load ({one_line(error)}); install autoq again"


@cache
def engine() -> Library | None:
    """The fastest library that runs here."""
    return next((found for found in map(load, INSTRUCTION_SETS) if isinstance(found, Library)), None)


def why_slower() -> str | None:
    """Why the library that is best for this CPU is not in use."""
    best = next(map(load, filter(suits, INSTRUCTION_SETS)), "autoq has no native code for this CPU")
    return best if isinstance(best, str) else None


def kernel_set() -> str:
    """What a timing of the torch runtime depends on, besides the CPU."""
    library = engine()
    return f"engine {_REVISION} on {library.name}" if library else "torch's own"
