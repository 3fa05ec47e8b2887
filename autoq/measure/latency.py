"""Times calls side by side, so that a machine's drift cancels."""

import gc
import math
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch

Call = Callable[[], Any]

_BURST = 0.002  # quick calls are repeated for this many seconds, so that they run on warm caches
_SHARED_BURST = 0.02  # the same for several callers, who take a tenth of a millisecond to wake
_MOST_REPEATS = 200
_FITS_CACHES = 0.01  # a model that takes fewer seconds may find its weights still in the caches, if it runs twice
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


def _turns(entrants: int, seconds: float, rounds: tuple[int, int], settle: bool) -> Iterator[int]:
    """Whose turn it is. Goes on for `seconds`, within the least and most `rounds`, and each round has another first.

    Idle worker threads spin for a while. With `settle`, those of one library get time to stop before the next runs.
    """
    done, end = 0, time.perf_counter() + seconds
    while done < rounds[0] or (done < rounds[1] and time.perf_counter() < end):
        for entrant in np.roll(np.arange(entrants), done).tolist():
            if settle:
                time.sleep(_SETTLE)
            yield entrant
        done += 1


@contextmanager
def _without_collection() -> Iterator[None]:
    collecting = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if collecting:
            gc.enable()


@torch.no_grad()
def interleave(
    calls: Sequence[Call], seconds: float, rounds: tuple[int, int] = (5, 25), settle: bool = False
) -> np.ndarray:
    """Seconds for [call, round], after a warm-up."""
    for call in calls:
        call()
    repeats = [int(min(_MOST_REPEATS, _BURST / max(_timed(call), 1e-9))) + 1 for call in calls]
    found: list[list[float]] = [[] for _ in calls]
    with _without_collection():
        for index in _turns(len(calls), seconds, rounds, settle):
            if repeats[index] > 1:
                calls[index]()
            found[index].append(_timed(calls[index], repeats[index]))
    return np.array(found)


@dataclass
class Laps:
    """One entrant's seconds. A pass is one call on each batch, and a turn is a pass or several."""

    turns: list[np.ndarray] = field(default_factory=list)  # for each round: each batch's time
    passes: list[np.ndarray] = field(default_factory=list)  # every single call's time


def _passes(calls: Sequence[Call], count: int) -> np.ndarray:
    return np.array([[max(_timed(call), 1e-9) for call in calls] for _ in range(count)])


def _turn_alone(calls: Sequence[Call], count: int, laps: Laps) -> None:
    found = _passes(calls, count | 1)  # an odd number, so that the median is never half of an interruption
    laps.passes.extend(found)
    laps.turns.append(np.median(found, 0))


def _turn_together(calls: Sequence[Call], count: int, laps: Laps, pool: ThreadPoolExecutor, workers: int) -> None:
    """Callers that take turns at a lock or a core may each be quick, so their time is taken from first to last."""
    barrier, each = threading.Barrier(workers), torch.get_num_threads()

    @torch.no_grad()
    def work() -> tuple[float, np.ndarray, float]:
        torch.set_num_threads(each)  # OpenMP keeps a count for each thread
        barrier.wait()
        return time.perf_counter(), _passes(calls, count), time.perf_counter()

    try:
        futures = [pool.submit(work) for _ in range(workers)]
        starts, passes, ends = zip(*(future.result() for future in futures), strict=True)
    finally:
        barrier.abort()  # so that none waits for a caller who will not come
    found = np.concatenate(passes)
    found *= (max(ends) - min(starts)) * workers / found.sum()
    laps.passes.extend(found)
    laps.turns.append(found.mean(0))


@torch.no_grad()
def take_turns(
    entrants: Sequence[Sequence[Call]],
    seconds: float,
    rounds: tuple[int, int],
    settle: bool = False,
    workers: int = 1,
    least_passes: int = 1,
) -> list[Laps]:
    """Times every call, after a warm-up. An entrant has a call for each batch, which `workers` make at once."""
    fastest = [float(_passes(calls, 1).sum()) for calls in entrants]
    found, burst = [Laps() for _ in entrants], _BURST if workers == 1 else _SHARED_BURST
    with _without_collection(), ThreadPoolExecutor(workers) as pool:
        for index in _turns(len(entrants), seconds, rounds, settle):
            # All are warmed or none is, since plans on either side of a threshold would not be compared fairly.
            if min(fastest) < _FITS_CACHES:
                _passes(entrants[index], 1)
            count = max(least_passes, min(_MOST_REPEATS, math.floor(burst / fastest[index])))
            if workers == 1:
                _turn_alone(entrants[index], count, found[index])
            else:
                _turn_together(entrants[index], count, found[index], pool, workers)
            fastest[index] = min(fastest[index], float(found[index].turns[-1].sum()))
    return found
