"""The native library as torch uses it: on tensors, and on torch's threads. Everything works without it, more slowly."""

import ctypes
import os
from collections.abc import Sequence
from functools import cache

import torch

from autoq import torch_private
from autoq.engine.native.instruction_sets import INSTRUCTION_SETS
from autoq.engine.native.jobs import Declarations, Job
from autoq.engine.native.library import NO_OPENMP, Library, OpenMP, Unavailable
from autoq.quant import machine
from autoq.quant.kernels.memory import address, resolved

_REVISION = 2  # raised when the engine's speed changes so much that stored timings mislead
_CPU = torch.device("cpu")
_HUGE = 4 << 20  # the bytes from which a tensor asks for huge pages
_SHARED_WORK = 200_000  # below this many multiplications, waking other threads costs more than it saves


def _runs_torch(runtime: ctypes.CDLL) -> bool:
    """Whether torch sees a change to this OpenMP runtime's thread count, which is then put back."""
    changed = torch.get_num_threads() + 1
    before = runtime.omp_get_max_threads()
    runtime.omp_set_num_threads(changed)
    try:
        return torch.get_num_threads() == changed
    finally:
        runtime.omp_set_num_threads(before)


@cache
def openmp() -> OpenMP:
    """The OpenMP runtime that torch runs on, so that there is one pool of threads.

    That is the one that torch was linked with, unless the process has put another ahead of it, as LD_PRELOAD does.
    """
    linked, whole_process = ctypes.CDLL(torch_private.EXTENSION_FILE), ctypes.CDLL(None)
    for runtime in linked, whole_process:
        if hasattr(runtime, "GOMP_parallel") and _runs_torch(runtime):
            return OpenMP.of(runtime)
    return NO_OPENMP


def shares_threads() -> bool:
    return openmp() != NO_OPENMP


def threads_for(work: int) -> int:
    """How many threads should share a call that takes as long as `work` int8 multiplications."""
    return torch.get_num_threads() if work > _SHARED_WORK else 1


class Engine:
    def __init__(self, library: Library) -> None:
        self.library = library
        self.name = library.name
        self.declarations = Declarations(library)

    def empty(self, shape: Sequence[int], dtype: torch.dtype) -> torch.Tensor:
        tensor = torch.empty(shape, dtype=dtype, device=_CPU)
        if tensor.nbytes >= _HUGE:
            self.library.prefer_huge_pages(address(tensor), tensor.nbytes)
        return tensor

    def run_jobs(self, jobs: Sequence[Job]) -> None:
        """For jobs on tensors, each of which waits for those before it."""
        words = resolved([word for job in jobs for word in self.declarations.job_words(job, True)])
        self.library.run(*words.buffer_info(), threads_for(sum(job.work for job in jobs)), openmp())


def suits(name: str) -> bool:
    """oneDNN's limit holds here too, so that one setting makes a machine behave as one without VNNI."""
    if os.environ.get("ONEDNN_MAX_CPU_ISA", "").upper() == "AVX2" and name != "avx2":
        return False
    return all(map(machine.has, INSTRUCTION_SETS[name].features))


@cache
def load(name: str) -> Engine | str:
    """The engine for one instruction set, or why there is none."""
    if not suits(name):
        return "this CPU lacks its instructions"
    try:
        return Engine(Library.installed(name))
    except Unavailable as reason:
        return str(reason)


@cache
def engine() -> Engine | None:
    """The fastest one that runs here."""
    return next((loaded for loaded in map(load, INSTRUCTION_SETS) if isinstance(loaded, Engine)), None)


def why_slower() -> str | None:
    """Why the engine that is best for this CPU is not in use."""
    best = next(map(load, filter(suits, INSTRUCTION_SETS)), "autoq has no native code for this CPU")
    return best if isinstance(best, str) else None


def kernel_set() -> str:
    """What a timing of the torch runtime depends on, besides the CPU."""
    fastest = engine()
    return f"engine {_REVISION} on {fastest.name}" if fastest else "torch's own"
