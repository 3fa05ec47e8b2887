"""Loads the C that was built when autoq was installed. The caller brings the memory and the threads."""

import ctypes
import platform
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

_POINTER, _COUNT = ctypes.c_void_p, ctypes.c_int64
_PACKING_FUNCTIONS = {
    "panel_outputs": [_COUNT],
    "packed_depth": [_COUNT, _COUNT],
    "panel_bytes": [_COUNT, _COUNT, _COUNT],
    "pack": [_POINTER, _POINTER, _COUNT, _COUNT],
    "unpack": [_POINTER, _POINTER, _COUNT],
}
_FUNCTIONS = {
    **_PACKING_FUNCTIONS,
    "prefer_huge_pages": [_POINTER, _COUNT],
    "run": [_POINTER, _COUNT, _COUNT, _POINTER, _POINTER, _POINTER],
    "new_instance": [_POINTER, _COUNT, _POINTER, _COUNT, _POINTER, _POINTER],
    "free_instance": [_POINTER],
    "bind_sizes": [_POINTER, _POINTER],
    "check_instance": [_POINTER, _POINTER, _POINTER, _POINTER],
    "new_decoder": [_POINTER, _COUNT, _POINTER, _POINTER],
    "free_decoder": [_POINTER],
    "decode_step": [_POINTER, _POINTER, _POINTER, _COUNT, _COUNT, _POINTER, _POINTER],
    "decode": [_POINTER, _POINTER, _POINTER, _COUNT, _POINTER],
    "describe_state": [_POINTER, _POINTER],
    "read_state": [_POINTER, _COUNT, _POINTER],
    "run_instance": [_POINTER, _POINTER, _POINTER, _COUNT, _POINTER, _POINTER, _POINTER],
    "new_chooser": [_POINTER, _POINTER, _COUNT, _POINTER, _POINTER],
    "free_chooser": [_POINTER],
    "chooser_progress": [_POINTER],
    "choose_tokens": [_POINTER, _POINTER, _COUNT],
    "chosen_length": [_POINTER],
    "read_chosen": [_POINTER, _POINTER, _POINTER, _POINTER],
}


class NotFinite(FloatingPointError):
    """No code stands for NaN or infinity."""


class OtherBranch(Exception):
    """A guard has failed, so the program is not the one for these inputs."""


class InvalidProgram(Exception):
    """Says which of its parts or jobs cannot be run safely."""


class Unavailable(Exception):
    """Says why a library cannot be used here."""


_FAILURES: dict[str, Callable[[str], Exception]] = {
    "no_memory": lambda _: MemoryError(),
    "not_finite": lambda _: NotFinite("a tensor to be quantized holds NaN or infinity, or a variance overflows"),
    "bad_index": lambda _: IndexError("index out of range in self"),
    "other_branch": lambda _: OtherBranch(),
    "too_large": lambda reason: MemoryError(reason or "the sizes are too large"),
    "invalid": InvalidProgram,
}


class OpenMP(NamedTuple):
    """The addresses of an OpenMP runtime's `GOMP_parallel` and `omp_get_thread_num`."""

    parallel: int | None
    thread_number: int | None

    @classmethod
    def of(cls, runtime: ctypes.CDLL) -> "OpenMP":
        """Raises AttributeError if it lacks either."""
        functions = runtime.GOMP_parallel, runtime.omp_get_thread_num
        return cls(*(ctypes.cast(function, _POINTER).value for function in functions))


NO_OPENMP = OpenMP(None, None)  # every job then runs on the calling thread


def installed_path(name: str) -> Path:
    """Of one of the libraries that `buildable` lists."""
    if platform.system() == "Windows":
        raise Unavailable("it is not built for Windows")
    path = Path(__file__).with_name(f"_{name}.abi3.so")
    if not path.exists():
        raise Unavailable("it was not built when autoq was installed; install again with GCC or Clang at hand")
    return path


class Library:
    """The engine's C, compiled for the instruction set `name`. c/autoq.h declares what it exports."""

    def __init__(self, name: str, path: Path, packing_only: bool = False) -> None:
        self.name = name
        self.c = ctypes.CDLL(str(path))
        for symbol, arguments in (_PACKING_FUNCTIONS if packing_only else _FUNCTIONS).items():
            function = getattr(self.c, symbol)
            function.argtypes = arguments
            function.restype = _COUNT

    @classmethod
    def installed(cls, name: str) -> "Library":
        """The one that was built with autoq. The caller knows that this CPU has its instructions."""
        path = installed_path(name)
        try:
            return cls(name, path)
        except (OSError, AttributeError) as error:
            raise Unavailable(f"it does not load ({' '.join(str(error).split())}); install autoq again") from error

    def text(self, symbol: str) -> str:
        """An exported string, such as `struct_Matrix`, which lists that struct's fields."""
        return ctypes.string_at(ctypes.addressof(ctypes.c_char.in_dll(self.c, symbol))).decode()

    def enum(self, name: str) -> list[str]:
        """Its members in order, in lower case."""
        return self.text(f"enum_{name}").lower().split(", ")

    @property
    def build(self) -> int:
        """A hash of its sources."""
        return _COUNT.in_dll(self.c, "engine_build").value

    def failure(self, status: int, reason: str = "") -> Exception:
        return _FAILURES[self.enum("Status")[status]](reason)

    def prefer_huge_pages(self, address: int, size: int) -> None:
        self.c.prefer_huge_pages(address, size)

    def run(
        self, words: int, count: int, threads: int = 1, openmp: OpenMP = NO_OPENMP, seconds: int | None = None
    ) -> None:
        """Runs the jobs in the `count` words at the address `words`.

        `seconds` is the address of a float64 for each job, which receives its time.
        """
        if status := self.c.run(words, count, threads, *openmp, seconds):
            raise self.failure(status)
