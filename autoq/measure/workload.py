"""What gets timed: a sample of real batches, or those given. The profile, the trials and `verify` all use the same."""

import math
import os
import random
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from itertools import islice
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from autoq.errors import InputError, nearest
from autoq.measure.latency import Laps, take_turns
from autoq.measure.noise import Estimate, least_disturbed, ratio, ratio_with_cores, usual_time
from autoq.models.batches import cloned, inputs_of, is_empty, parts_of, rows_of, target_of, tensors_in
from autoq.models.caller import Caller

STATISTICS: dict[str, Callable[[np.ndarray], Any]] = {
    "median": np.median,
    "mean": np.mean,
    "p95": partial(np.quantile, q=0.95),
}
MOST_BATCHES = 1000
SAMPLED_BATCHES = 5  # odd, so that one is the median
_RANKED_BATCHES = 100
MOST_WORKERS = 256
_RESAMPLES = 30  # enough to know a percentile's standard error to about an eighth
_TAIL_CALLS = 8  # for each round, so that a percentile has calls to go by


@dataclass(frozen=True)
class Latency:
    """What to time. By default: the median over a sample of validation batches, on torch's number of threads."""

    example: Any = None
    threads: int | None = None
    examples: Iterable[Any] | None = None
    statistic: str = "median"
    new_tokens: int | None = None  # generating that many is what is timed
    prompt_tokens: int | None = None  # by default, the batch's own
    workers: int = 1  # callers at once, each with `threads`. By default they divide torch's threads between them.

    def __post_init__(self) -> None:
        if not (type(self.workers) is int and 1 <= self.workers <= MOST_WORKERS):
            raise InputError(f"latency.workers: {self.workers!r} is not a whole number from 1 to {MOST_WORKERS}")
        for name in "new_tokens", "prompt_tokens":
            if (count := getattr(self, name)) is not None and not (type(count) is int and count > 0):
                raise InputError(f"latency.{name}: {count!r} is not a positive whole number")
        if self.prompt_tokens and not self.new_tokens:
            raise InputError("latency.prompt_tokens: it goes with new_tokens")
        if self.threads is not None and not 1 <= self.threads <= 4 * (os.cpu_count() or 1):
            raise InputError(f"latency.threads: {self.threads} does not suit a machine of {os.cpu_count()} CPUs")
        if self.statistic not in STATISTICS:
            raise InputError(
                f'latency.statistic: "{self.statistic}" is unknown{nearest(str(self.statistic), STATISTICS)}'
            )
        if self.examples is None:
            return
        if self.example is not None:
            raise InputError("latency: give example or examples, not both")
        if isinstance(self.examples, Tensor | Mapping | str) or not isinstance(self.examples, Iterable):
            raise InputError(f"latency.examples: expected batches, found {type(self.examples).__name__}; try example=")
        batches = [batch for batch in islice(self.examples, MOST_BATCHES + 1) if not is_empty(batch)]
        if not 0 < len(batches) <= MOST_BATCHES:
            raise InputError(f"latency.examples: give from 1 to {MOST_BATCHES} batches")
        object.__setattr__(self, "examples", batches)

    @property
    def threads_each(self) -> int:
        return self.threads or max(1, torch.get_num_threads() // self.workers)

    @property
    def given(self) -> list[Any]:
        """The batches that it names, if any."""
        return list(self.examples or ()) if self.example is None else [self.example]


@dataclass(frozen=True)
class Timing:
    """Times for a batch, in units of the gauge: the mean time of another model in the same rounds."""

    median: float  # of the rounds, for the mean batch
    p90: float
    spread: float  # the rounds' interquartile range over their median
    noise: float  # the standard error of `value`, over that value
    statistic: float | None = None
    mean: float | None = None
    first_token: float | None = None

    @property
    def value(self) -> float:
        return self.statistic or self.median

    @property
    def estimate(self) -> Estimate:
        return Estimate(self.value, self.noise)

    def scaled(self, factor: float) -> "Timing":
        times = {name: getattr(self, name) for name in ("median", "p90", "statistic", "mean", "first_token")}
        return replace(self, **{name: time * factor for name, time in times.items() if time is not None})


def _usual_times(laps: Sequence[Laps]) -> tuple[np.ndarray, np.ndarray]:
    """The time and its noise, for [model, batch].

    Each model is compared with the fastest, whose short calls are the least often interrupted.
    """
    turns = np.array([model.turns for model in laps]).swapaxes(1, 2)  # [model, batch, round]
    waits = np.array([model.waits for model in laps]).swapaxes(1, 2)
    fastest = int(turns.min(2).sum(1).argmin())
    pairs = [
        [
            ratio_with_cores(*batch)
            for batch in zip(turns[model], turns[fastest], waits[model], waits[fastest], strict=True)
        ]
        for model in range(len(laps))
    ]
    ratios, noises = np.moveaxis(np.array(pairs), -1, 0)
    if len(turns) > 1:
        noises[fastest] = np.delete(noises, fastest, 0).min(0)
    usual = [usual_time(batch[least_disturbed(own)]) for batch, own in zip(turns[fastest], waits[fastest], strict=True)]
    return ratios * usual, noises


def _size(batch: Any) -> float:
    """The values in its inputs, less the padding, which the engine skips."""
    total = 0.0
    for part in parts_of(batch):
        values = sum(tensor.numel() for tensor in tensors_in(part)) or len(repr(part))
        mask = part.get("attention_mask") if isinstance(part, Mapping) else None
        total += values * float((mask != 0).float().mean()) if isinstance(mask, Tensor) else values
    return total


def representative(batches: Sequence[Any], count: int = SAMPLED_BATCHES) -> list[Any]:
    """The middle batch of each of `count` equal strata, by size. Of very many, a random few are ranked."""
    places = random.Random(0).sample(range(len(batches)), min(len(batches), _RANKED_BATCHES))
    places.sort(key=lambda place: _size(batches[place]))
    count = min(count, len(places))
    return [batches[places[int((stratum + 0.5) * len(places) / count)]] for stratum in range(count)]


def _prompt(batch: Any, length: int) -> dict[str, Any]:
    """Each row's own tokens, cut or repeated to that length."""
    args, kwargs = inputs_of(batch)
    ids = kwargs.get("input_ids", args[0] if args else None)
    if not isinstance(ids, Tensor) or ids.dim() != 2 or ids.is_floating_point():
        raise InputError("latency.prompt_tokens: the batch to be timed has no input_ids")
    rows = [row[kept != 0] for row, kept in zip(ids, kwargs.get("attention_mask", torch.ones_like(ids)), strict=True)]
    ids = torch.stack([row[torch.arange(length) % len(row)] for row in rows])
    labels = {} if (target := target_of(batch)) is None else {"labels": target}
    return {"input_ids": ids, "attention_mask": torch.ones_like(ids)} | labels


@dataclass(frozen=True)
class Workload:
    batches: Sequence[Any]
    statistic: str
    caller: Caller
    workers: int = 1

    @classmethod
    def of(cls, latency: Latency, given: Iterable[Any], caller: Caller, prepare: Callable[[Any], Any]) -> "Workload":
        batches = [prepare(cloned(batch)) for batch in given]
        if latency.prompt_tokens:
            batches = [_prompt(batch, latency.prompt_tokens) for batch in batches]
        return cls(batches, latency.statistic, replace(caller, new_tokens=latency.new_tokens), latency.workers)

    def cut_to(self, new_tokens: int) -> "Workload":
        """The same, but that it generates no more tokens than that."""
        own = self.caller.new_tokens
        return replace(self, caller=replace(self.caller, new_tokens=own and min(own, new_tokens)))

    def tokens_per_second(self, gauge_ms: float, timing: Timing) -> float:
        """After the first token."""
        later, rest = (self.caller.new_tokens or 1) - 1, timing.median - (timing.first_token or 0)
        return 1e3 * self.rows * later / (gauge_ms * rest) if later and rest > 0 else math.nan

    def _at(self, *shares: float) -> list[Any]:
        ordered = sorted(self.batches, key=_size)
        return [ordered[place] for place in sorted({int(share * len(ordered)) for share in shares})]

    @cached_property
    def example(self) -> Any:
        """The batch of middle size."""
        return self._at(0.5)[0]

    @property
    def typical(self) -> list[Any]:
        """A few batches whose mean time is about the statistic."""
        return self._at(*{"median": [0.5], "p95": [0.95], "mean": [1 / 6, 0.5, 5 / 6]}[self.statistic])

    @property
    def rows(self) -> float:
        """Those that are answered in the time of one call, by all callers together."""
        return self.workers * float(np.mean([rows_of(batch) for batch in self.batches]))

    @property
    def is_one_median(self) -> bool:
        return len(self.batches) == 1 and self.statistic == "median"

    def describe(self) -> dict[str, Any]:
        shapes = [
            list(tensor.shape)
            for tensor in tensors_in(inputs_of(parts_of(self.example)[0]) if not self.caller.forward else self.example)
        ]
        return {
            "batches": len(self.batches),
            "rows": self.rows / self.workers,
            "statistic": self.statistic,
            "shapes": shapes,
            "threads": torch.get_num_threads(),
            "workers": self.workers,
        } | ({"new_tokens": self.caller.new_tokens} if self.caller.new_tokens else {})

    def _timing(self, laps: Laps, usual: np.ndarray, noises: np.ndarray) -> Timing:
        """In seconds, from each batch's usual time. Only a percentile counts the calls that were slower than usual."""
        low, median, high = np.quantile(np.sum(laps.turns, 1), [0.25, 0.5, 0.75])
        calls = np.array(laps.passes)
        calls *= usual / [usual_time(batch) for batch in calls.T]
        statistic, error = STATISTICS[self.statistic], float(np.median(noises))
        value = statistic(usual)
        if self.statistic == "p95":
            value = statistic(calls)
            resamples = np.random.default_rng(0).integers(len(calls), size=(_RESAMPLES, len(calls)))
            error = math.hypot(error, np.std([statistic(calls[own]) for own in resamples]) / value)
        mean, p90 = float(usual.mean()), float(np.quantile(calls, 0.9))
        return Timing(mean, p90, float((high - low) / median), error, float(value), mean)

    def race(
        self,
        gauge: nn.Module,
        models: Sequence[nn.Module],
        seconds: float,
        rounds: tuple[int, int],
        settle: bool = False,
    ) -> tuple[float, list[Timing]]:
        """The gauge's milliseconds, and each model's timing. `gauge` may be the first of them."""
        timed = list(models) if models[0] is gauge else [gauge, *models]
        callers = [self.caller, self.cut_to(1).caller] if self.caller.new_tokens else [self.caller]
        entrants = [[caller.bind(model, batch) for batch in self.batches] for caller in callers for model in timed]
        passes = math.ceil(_TAIL_CALLS / len(self.batches)) if self.statistic == "p95" else 1
        laps = take_turns(entrants, seconds, rounds, settle, self.workers, passes)
        whole, first_tokens = laps[: len(timed)], laps[len(timed) :]
        usual, noises = _usual_times(whole)
        timings = [self._timing(*own) for own in zip(whole, usual, noises, strict=True)]
        for place, first in enumerate(first_tokens):
            share = ratio(np.sum(first.turns, 1), np.sum(whole[place].turns, 1)).value
            timings[place] = replace(timings[place], first_token=share * timings[place].median)
        unit = timings[0].median
        return unit * 1e3, [timing.scaled(1 / unit) for timing in timings[-len(models) :]]
