"""Times calls side by side, so that a machine's drift cancels."""

import gc
import os
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from autoq.errors import InputError

_BURST = 0.002  # quick calls are repeated for this many seconds, so that they run on warm caches
_SETTLE = 0.02


@dataclass(frozen=True)
class Latency:
    """What to time. By default: the first validation batch, on torch's current number of threads."""

    example: Any = None
    threads: int | None = None

    def __post_init__(self) -> None:
        if self.threads is not None and not 1 <= self.threads <= 4 * (os.cpu_count() or 1):
            raise InputError(f"latency.threads: {self.threads} does not suit a machine of {os.cpu_count()} CPUs")


@dataclass(frozen=True)
class Timing:
    """Times as multiples of the baseline's in the same round."""

    median: float
    p90: float
    spread: float  # the interquartile range over the median
    noise: float  # the median's standard error over the median

    @classmethod
    def of(cls, seconds: np.ndarray, baseline: np.ndarray) -> "Timing":
        low, median, high = np.quantile(seconds / baseline, [0.25, 0.5, 0.75])
        spread = float((high - low) / median)
        p90 = median * np.quantile(seconds, 0.9) / np.median(seconds)
        return cls(float(median), float(p90), spread, 0.93 * spread / len(seconds) ** 0.5)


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
