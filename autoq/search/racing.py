"""Times the leading trials side by side, in heats, until their order is settled or too close to matter."""

import math
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from autoq.measure import noise
from autoq.measure.workload import Timing
from autoq.search.ranking import MOST_RIVALS, Ranking

EAGER, BEST_FLOAT = -2, -1  # the entrants that are not trials. A trial enters by its number.

# The most rounds of each heat. Doubling them keeps the time that is spent within twice what was needed.
_HEATS = 24, 36, 72, 144
_FIRST_HEAT = 1 / 4  # of the race's seconds: it has every entrant, and the slow float models
_OVERTIME_HEATS = 4  # each drops the rivals that it settles, so that the others get more rounds in the next
_SPEEDUP_DOUBT = 0.05  # a speed-up that is known less well than this gets a heat of its own

# Times entrants for some seconds and at most some rounds. Gives the first's milliseconds, and timings in that unit.
Timer = Callable[[Sequence[int], float, int], tuple[float, list[Timing]]]


@dataclass(frozen=True)
class Race:
    """The leading trials, timed side by side with the float models."""

    gauge_ms: float
    eager: Timing
    best_float: Timing
    trials: dict[int, Timing]

    @classmethod
    def from_json(cls, data: dict[str, Any]) -> "Race":
        trials = {int(number): Timing(**timing) for number, timing in data["trials"].items()}
        return cls(data["gauge_ms"], Timing(**data["eager"]), Timing(**data["best_float"]), trials)

    @classmethod
    def of(cls, gauge_ms: float, timings: Mapping[int, Timing]) -> "Race":
        trials = {number: timing for number, timing in timings.items() if number not in (EAGER, BEST_FLOAT)}
        return cls(gauge_ms, timings[EAGER], timings[BEST_FLOAT], trials)

    @property
    def timings(self) -> dict[int, Timing]:
        return {EAGER: self.eager, BEST_FLOAT: self.best_float, **self.trials}

    def joined_by(self, heat_ms: float, heat: Mapping[int, Timing]) -> "Race":
        """The entrants that both have in common put the heat on this race's scale.

        If none of them had its cores before and one has now, the heat also says what that scale is in milliseconds.
        """
        timings = self.timings
        common = [(timings[number], heat[number]) for number in heat if number in timings]
        scale = noise.median_of([noise.Estimate(a.value / b.value, math.hypot(a.noise, b.noise)) for a, b in common])
        is_first_sure = min(new.noise for _, new in common) <= noise.DRIFT < min(old.noise for old, _ in common)
        for number, timing in heat.items():
            estimate = timing.scaled(scale).estimate
            if number in timings:
                estimate = noise.pooled(timings[number].estimate, estimate)
            timings[number] = replace(timing.scaled(estimate.value / timing.value), noise=estimate.noise)
        return Race.of(heat_ms / scale if is_first_sure else self.gauge_ms, timings)


def _is_unsettled(rival: noise.Estimate, leader: noise.Estimate) -> bool:
    return not noise.is_settled(rival, leader)


def _contenders(race: Race, ranking: Ranking, in_doubt: Callable[[noise.Estimate, noise.Estimate], bool]) -> list[int]:
    """The leaders, with each rival that has not raced or whose time is `in_doubt` against one of theirs."""
    found = []
    timings, leaders = race.timings, ranking.leaders()
    fastest_float = min(EAGER, BEST_FLOAT, key=lambda number: timings[number].value)
    for leader in leaders:
        own = ranking.estimate(leader)
        rivals = [
            rival.number
            for rival in ranking.rivals(leader)
            if rival.number not in timings or in_doubt(ranking.estimate(rival), own)
        ]
        if in_doubt(noise.Estimate(ranking.best_float_ms, timings[fastest_float].noise), own):
            rivals.insert(0, fastest_float)
        if rivals or leader.number not in timings:
            found += [leader.number, *rivals]
    found = list(dict.fromkeys(found))[:MOST_RIVALS]
    if found and timings.keys().isdisjoint(found):
        found.append(min(timings, key=lambda number: timings[number].value))  # to carry the scale over
    return found


def first_heat(timer: Timer, numbers: Sequence[int], seconds: float) -> Race:
    """`seconds` are for the whole race."""
    entrants = [EAGER, BEST_FLOAT, *numbers]
    gauge_ms, timings = timer(entrants, _FIRST_HEAT * seconds, _HEATS[0])
    return Race.of(gauge_ms, dict(zip(entrants, timings, strict=True)))


def _with_known_speedup(timer: Timer, race: Race, seconds: float) -> Race:
    """Eager float is too slow to stay in the race, and the first heat has few rounds for so many entrants."""
    fastest = min(race.trials, key=lambda number: race.trials[number].value, default=None)
    if fastest is None or noise.SETTLED * race.eager.noise <= _SPEEDUP_DOUBT:
        return race
    return _after_heat(timer, race, [EAGER, fastest], seconds, _HEATS[2])


def _after_heat(timer: Timer, race: Race, entrants: Sequence[int], seconds: float, rounds: int) -> Race:
    ms, timings = timer(entrants, seconds, rounds)
    return race.joined_by(ms, dict(zip(entrants, timings, strict=True)))


def run_race(
    timer: Timer, ranking_by: Callable[[Race], Ranking], numbers: Sequence[int], seconds: float, overtime: float = 0.0
) -> Race:
    """After the first heat, any trial enters whose place is in doubt.

    The seconds of `overtime` are used only while a wrong choice could be costly, as on a busy machine.
    """
    heat_start = time.monotonic()
    race = first_heat(timer, numbers, seconds)
    if not ranking_by(race).minimises_latency:
        return race
    end = time.monotonic() + (1 - _FIRST_HEAT) * seconds
    for done, rounds in enumerate(_HEATS[1:]):
        left = end - time.monotonic()
        if left <= 0 or not (entrants := _contenders(race, ranking_by(race), _is_unsettled)):
            break
        heat_start = time.monotonic()
        race = _after_heat(timer, race, entrants, left / (len(_HEATS) - 1 - done), rounds)
    end = time.monotonic() + overtime
    for _ in range(_OVERTIME_HEATS):
        # A heat has a least number of rounds, so it starts only if there is time for another like the last.
        now = time.monotonic()
        fits = now - heat_start < end - now
        if not fits or not (entrants := _contenders(race, ranking_by(race), noise.is_costly_doubt)):
            break
        heat_start = now
        race = _after_heat(timer, race, entrants, min(end - now, overtime / _OVERTIME_HEATS), _HEATS[-1])
    return _with_known_speedup(timer, race, _FIRST_HEAT * seconds)
