"""How long this process's threads have stood ready to run while something else had their cores."""

import os
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

# Linux has a line for each thread: its nanoseconds on a core, its nanoseconds in a run queue, and its time slices.
_THREADS = Path("/proc/self/task")
_RAN, _WAITED = 0, 1
_LINE_BYTES = 64
_MOST_THREADS = 32  # each takes a few microseconds to read, between any two timed calls


def _busiest_threads() -> list[Path]:
    ran = {}
    for file in _THREADS.glob("*/schedstat"):
        with suppress(OSError):  # the thread has ended
            ran[file] = int(file.read_bytes().split()[_RAN])
    return sorted(ran, key=ran.__getitem__, reverse=True)[:_MOST_THREADS]


@contextmanager
def watching_waits() -> Iterator[Callable[[], float]]:
    """Gives a function for the seconds that the present threads have waited in all. It is 0 where none are counted."""
    waited: dict[int, int] = {}  # by file descriptor

    def seconds() -> float:
        for descriptor in waited:
            with suppress(OSError):
                waited[descriptor] = int(os.pread(descriptor, _LINE_BYTES, 0).split()[_WAITED])
        return sum(waited.values()) / 1e9

    with ExitStack() as stack:
        for file in _busiest_threads():
            with suppress(OSError):
                waited[stack.enter_context(file.open("rb", buffering=0)).fileno()] = 0
        yield seconds


def has_cores_for(threads: int) -> bool:
    """If not, the threads wait for one another, which is part of what a call takes."""
    return not hasattr(os, "sched_getaffinity") or threads <= len(os.sched_getaffinity(0))
