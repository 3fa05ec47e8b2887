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
    """Gives a function for a clock of the present threads' waits, in seconds. It stands still where none are counted.

    From one reading to the next it adds the longest of their waits, since threads may wait at the same time.
    """
    waited: dict[int, int] = {}  # by file descriptor
    total = 0

    def seconds() -> float:
        nonlocal total
        longest = 0
        for descriptor, before in waited.items():
            with suppress(OSError):
                waited[descriptor] = int(os.pread(descriptor, _LINE_BYTES, 0).split()[_WAITED])
                longest = max(longest, waited[descriptor] - before)
        total += longest
        return total / 1e9

    with ExitStack() as stack:
        for file in _busiest_threads():
            with suppress(OSError):
                waited[stack.enter_context(file.open("rb", buffering=0)).fileno()] = 0
        yield seconds


def has_cores_for(threads: int) -> bool:
    """If not, the threads wait for one another, which is part of what a call takes."""
    return not hasattr(os, "sched_getaffinity") or threads <= len(os.sched_getaffinity(0))
