"""Times calls side by side, so that a machine's drift cancels."""

import gc
import math
import statistics
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch

from autoq.measure.noise import DISTURBED, LEAST_QUIET, SUBTRACTED
from autoq.measure.run_queue import has_cores_for, watching_waits

Call = Callable[[], Any]

_BURST = 0.002  # quick calls are repeated for this many seconds, so that they run on warm caches
_SHARED_BURST = 0.02  # the same for several callers, who take a tenth of a millisecond to wake
_MOST_REPEATS = 200
_FITS_CACHES = 0.01  # a model that takes fewer seconds may find its weights still in the caches, if it runs twice
_SETTLE = 0.02
# A timing waits out a disturbance for this many times its own length, up to this many seconds.
_PATIENCE, _MOST_PATIENCE = 8, 3.0
# A wait delays a call by its own length, unless threads wait for one another. A neighbour on one core takes
# half of the time, so with several threads a larger share is not subtracted.
_SUBTRACTS_ALONE, _SUBTRACTS_TOGETHER = 0.95, 0.6
_TURN_PATIENCE = 0.05  # seconds, or a dozen time slices. After that the entrants' times would no longer share a drift.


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


def _turns(
    entrants: int, seconds: float, rounds: tuple[int, int], settle: bool, needs_more: Callable[[], bool] = lambda: False
) -> Iterator[int]:
    """Whose turn it is. Goes on for `seconds`, within the least and most `rounds`, and then while it `needs_more`.
    Each round has another first.

    Idle worker threads spin for a while. With `settle`, those of one library get time to stop before the next runs.
    """
    done, end = 0, time.perf_counter() + seconds
    while done < rounds[0] or (done < rounds[1] and time.perf_counter() < end) or needs_more():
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
    waits: list[np.ndarray] = field(default_factory=list)  # and the share of that time which may be waiting for cores
    passes: list[np.ndarray] = field(default_factory=list)  # every single call's time


def _passes(calls: Sequence[Call], count: int) -> np.ndarray:
    return np.array([[max(_timed(call), 1e-9) for call in calls] for _ in range(count)])


class _Turn:
    """The calls of one turn, each with its time and with the share of that for which a thread had no core."""

    def __init__(self, calls: Sequence[Call], waited: Callable[[], float], warms_up: bool) -> None:
        self._calls, self._waited, self._warms_up = calls, waited, warms_up
        self._seconds: list[float] = []
        self._waits: list[float] = []
        if warms_up:
            self.add_pass()

    def add_pass(self) -> None:
        before = self._waited()
        for call in self._calls:
            seconds = max(_timed(call), 1e-9)
            after = self._waited()
            self._seconds.append(seconds)
            self._waits.append(min(1.0, (after - before) / seconds))
            before = after

    def _by_pass(self, values: Sequence[float] | np.ndarray) -> np.ndarray:
        return np.reshape(values, (-1, len(self._calls)))[int(self._warms_up) :]

    @property
    def seconds(self) -> np.ndarray:
        """For [pass, batch]."""
        return self._by_pass(self._seconds)

    @property
    def waits(self) -> np.ndarray:
        """Where caches matter, the call after a disturbed one is disturbed too: it finds them cold."""
        if self._warms_up:
            return self._by_pass(np.maximum(self._waits, np.roll(self._waits, 1)))
        return self._by_pass(self._waits)

    @property
    def is_disturbed(self) -> bool:
        return bool((self.waits.min(0) > DISTURBED).any())

    def _time(self, batch: int) -> tuple[float, float]:
        seconds, waits = self.seconds[:, batch], self.waits[:, batch]
        if len(undisturbed := seconds[waits <= DISTURBED]):
            # The lower median is never half of an interruption that the system did not count.
            return statistics.median_low(undisturbed.tolist()), float(waits.min())
        shares = self._by_pass(self._waits)[:, batch]
        subtracts = shares <= (_SUBTRACTS_ALONE if torch.get_num_threads() == 1 else _SUBTRACTS_TOGETHER)
        if subtracts.any():
            return float(np.median((seconds * (1 - shares))[subtracts])), min(SUBTRACTED, float(waits.min()))
        return float(seconds.min()), float(shares.min())

    def times(self) -> np.ndarray:
        """Each batch's time, and the share of each that may be waiting.

        That is the median of its undisturbed calls; or else of its calls less their waits; or else its quickest call.
        """
        return np.array([self._time(batch) for batch in range(len(self._calls))]).T


def _turn_alone(turn: _Turn, count: int, laps: Laps, patient_until: float) -> None:
    for _ in range(count):
        turn.add_pass()
    laps.passes.extend(turn.seconds)
    end = min(patient_until, time.perf_counter() + _TURN_PATIENCE)
    while turn.is_disturbed and time.perf_counter() < end:
        turn.add_pass()
    seconds, waits = turn.times()
    laps.turns.append(seconds)
    laps.waits.append(waits)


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
    laps.waits.append(np.zeros(len(calls)))  # theirs for one another cannot be told from those for a neighbour


@torch.no_grad()
def take_turns(
    entrants: Sequence[Sequence[Call]],
    seconds: float,
    rounds: tuple[int, int],
    settle: bool = False,
    workers: int = 1,
    least_passes: int = 1,
) -> list[Laps]:
    """Times every call, after a warm-up. An entrant has a call for each batch, which `workers` make at once.

    While other processes hold the cores it goes on past `seconds` and `rounds`, until it has enough undisturbed turns.
    """
    fastest = [float(_passes(calls, 1).sum()) for calls in entrants]
    found, burst = [Laps() for _ in entrants], _BURST if workers == 1 else _SHARED_BURST
    patient_until = time.perf_counter() + seconds + min(_PATIENCE * seconds, _MOST_PATIENCE)

    def needs_more() -> bool:
        undisturbed = min((np.array(laps.waits) <= DISTURBED).sum(0).min() for laps in found)
        return undisturbed < min(LEAST_QUIET, rounds[0]) and time.perf_counter() < patient_until

    waits = watching_waits() if workers == 1 and has_cores_for(torch.get_num_threads()) else nullcontext(lambda: 0.0)
    with _without_collection(), ThreadPoolExecutor(workers) as pool, waits as waited:
        for index in _turns(len(entrants), seconds, rounds, settle, needs_more):
            # All are warmed or none is, since plans on either side of a threshold would not be compared fairly.
            turn = _Turn(entrants[index], waited, warms_up=min(fastest) < _FITS_CACHES)
            count = max(least_passes, min(_MOST_REPEATS, math.floor(burst / fastest[index])))
            if workers == 1:
                _turn_alone(turn, count | 1, found[index], patient_until)
            else:
                _turn_together(entrants[index], count, found[index], pool, workers)
            fastest[index] = min(fastest[index], float(found[index].turns[-1].sum()))
    return found
