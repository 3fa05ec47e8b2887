"""Times calls side by side, so that a machine's drift cancels."""

import gc
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch

_BURST = 0.002  # quick calls are repeated for this many seconds, so that they run on warm caches
_SETTLE = 0.02


@contextmanager
def threads(count: int | None) -> Iterator[None]:
    before = torch.get_num_threads()
    torch.set_num_threads(count or before)
    try:
        yield
    finally:
        torch.set_num_threads(before)


def _timed(call: Callable[[], Any], repeats: int = 1) -> float:
    start = time.perf_counter()
    for _ in range(repeats):
        call()
    return (time.perf_counter() - start) / repeats


@torch.no_grad()
def interleave(
    calls: Sequence[Callable[[], Any]], seconds: float, rounds: tuple[int, int] = (5, 25), settle: bool = False
) -> np.ndarray:
    """Seconds for [call, round], after a warm-up. Goes on for `seconds`, within the least and most `rounds`.

    Idle worker threads spin for a while. With `settle`, those of one library get time to stop before the next runs.
    """
    for call in calls:
        call()
    repeats = [int(min(200, _BURST / max(_timed(call), 1e-9))) + 1 for call in calls]
    found: list[np.ndarray] = []
    collecting, end = gc.isenabled(), time.perf_counter() + seconds
    gc.disable()
    try:
        while len(found) < rounds[0] or (len(found) < rounds[1] and time.perf_counter() < end):
            found.append(np.empty(len(calls)))
            for index in np.roll(np.arange(len(calls)), len(found)).tolist():
                if settle:
                    time.sleep(_SETTLE)
                if repeats[index] > 1:
                    calls[index]()
                found[-1][index] = _timed(calls[index], repeats[index])
    finally:
        if collecting:
            gc.enable()
    return np.stack(found, 1)
