"""The last race before a verdict, and the time that a run keeps for it and for the holdout."""

import statistics
import time
from collections.abc import Collection, Sequence

from autoq.measure import noise
from autoq.measure.grading import Holdout
from autoq.search.bench import Bench
from autoq.search.racing import Race, first_heat, run_race
from autoq.search.ranking import MOST_RIVALS
from autoq.search.trial import Trial

# The last race may take as long as this many passes of eager float over the workload, within these seconds.
_RACE_PASSES, _LEAST_RACE, _LONGEST_RACE = 250, 0.5, 10.0
# Where that leaves a costly doubt, it goes on for up to this many times as long, and these seconds at most.
_OVERTIME_FACTOR, _LONGEST_OVERTIME = 10, 20.0
_EARLIER_RACE = 1 / 3  # of that time gives as many rounds to an earlier plan, whose only rivals are the float models


def _float_seconds(bench: Bench) -> float:
    """For the whole workload."""
    return bench.baseline.eager_ms / 1e3 * bench.baseline.eager["median"] * len(bench.setup.workload.batches)


def race_seconds(bench: Bench) -> float:
    return min(_LONGEST_RACE, _LEAST_RACE + _RACE_PASSES * _float_seconds(bench))


def _most_overtime(bench: Bench) -> float:
    return min(_LONGEST_OVERTIME, _OVERTIME_FACTOR * race_seconds(bench))


def _expected_overtime(bench: Bench, trials: Sequence[Trial]) -> float:
    """It is at most half of what the trials took, so that a short run still has time to search."""
    noises = [trial.latency_noise for trial in trials if trial.status != "failed"]
    if bench.setup.terms.objective != "latency" or not noises or statistics.median(noises) <= noise.COSTLY:
        return 0.0
    return min(_most_overtime(bench), sum(trial.seconds for trial in trials) / 2)


def seconds_needed(bench: Bench, holdout: Holdout, trials: Sequence[Trial]) -> float:
    """For the verdict and the report, once the float model has been through the holdout. It errs on the long side."""
    return _seconds_without_overtime(bench, holdout, trials) + _expected_overtime(bench, trials)


def _seconds_without_overtime(bench: Bench, holdout: Holdout, trials: Sequence[Trial]) -> float:
    speedup = max((t.speedup for t in trials if t.status == "complete"), default=1.0)
    one_round = _float_seconds(bench) * (2 + MOST_RIVALS / speedup)
    # With the speed-up's heat; or a warm-up and the fewest rounds.
    race = max(1.25 * race_seconds(bench), 6 * one_round)
    one_look = holdout.reference.seconds / max(1.0, speedup / 2)  # reading rows and scoring them get no faster
    report = 3 + bench.baseline.size_mb / 25  # saving, loading and logging go at about 25 MB a second
    return race + 2 * one_look + report


def spare_seconds(bench: Bench, holdout: Holdout, trials: Sequence[Trial], deadline: float) -> float:
    """What the verdict can spend on overtime and still end by the deadline."""
    return deadline - time.monotonic() - _seconds_without_overtime(bench, holdout, trials)


def final_race(
    bench: Bench, trials: Sequence[Trial], decides: bool, barred: Collection[int] = (), seconds_left: float = 0.0
) -> Race:
    """If the race `decides` between trials, it goes on until that is settled among those that are not `barred`."""
    bench.listener.phase("Timing the finalists side by side")
    numbers, seconds = [trial.number for trial in trials], race_seconds(bench) if trials else _LEAST_RACE
    if not bench.has_searched:
        seconds *= _EARLIER_RACE
    if decides:
        overtime = min(_most_overtime(bench), seconds_left)
        return run_race(bench.timer(), lambda race: bench.ranking_by(race).without(barred), numbers, seconds, overtime)
    return first_heat(bench.timer(), numbers, seconds)


def joined_race(bench: Bench, race: Race, trials: Sequence[Trial]) -> Race:
    """No trial is delivered on its own short timing."""
    if unraced := [trial for trial in trials if trial.number not in race.trials]:
        heat = final_race(bench, unraced, False)
        bench.keep(race := race.joined_by(heat.gauge_ms, heat.timings))
    return race
