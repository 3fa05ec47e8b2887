"""What trials are measured with: the calibrated model's runtimes, its profile, and the float baselines."""

import math
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from functools import cache, cached_property
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from torch import nn

from autoq.errors import InputError, one_line
from autoq.measure import noise
from autoq.measure.timing_lock import TimingLock
from autoq.measure.workload import Timing
from autoq.models.transformers.decoding import can_generate
from autoq.quant.builder import plan_of, size_of
from autoq.quant.choice import SKIP, Plan
from autoq.runtimes.base import Runtime
from autoq.runtimes.onnx.library_methods import CANNOT_GENERATE
from autoq.search.listener import Listener
from autoq.search.profile.profiler import Profiler
from autoq.search.racing import BEST_FLOAT, EAGER, Race, Timer
from autoq.search.ranking import Ranking
from autoq.search.setup import Setup
from autoq.search.space import Space
from autoq.search.study import Study
from autoq.search.trial import EARLIER, Trial, rescaled

_LEAST_ROUNDS = 5
_LEAST_LONG_ROUNDS = 3  # where a round is many calls or tokens
# A trial's timing only has to tell whether it belongs in the last race.
_TRIAL_SECONDS, _TRIAL_ROUNDS = 0.3, 18
_BASELINE_SECONDS = 1.0
_UNRANKED_ROUNDS = 6  # if its latency is not what it is ranked by
_TOO_NOISY = 0.05  # such a timing would mislead the strategy, so it is taken again


@dataclass(frozen=True)
class Baseline:
    """Every latency in the study is a measured ratio times `eager_ms`, the gauge's time when the study began."""

    eager_ms: float
    eager: dict[str, Any]  # a Timing
    best: str  # the runtime with the fastest float model
    best_ms: float
    size_mb: float


class _Pacer(NamedTuple):
    """What a trial is timed beside."""

    model: nn.Module
    ms: float
    noise: float

    @property
    def is_sure(self) -> bool:
        """If not, it says less of a trial's time than the clock does, drift and all."""
        return self.noise < noise.DRIFT


def _to_gather(spaces: Mapping[str, Space]) -> set[str]:
    return set().union(*(space.to_gather() for space in spaces.values()))


def _started(setup: Setup, listener: Listener) -> dict[str, Runtime]:
    runtimes = {name: own for name, own in setup.runtimes.items() if own.generates or not setup.generates}
    if not runtimes:
        raise InputError(f"runtime: {CANNOT_GENERATE}, as this workload or metric needs; use runtime: torch")
    for name, runtime in setup.runtimes.items():
        if not runtime.generates and can_generate(setup.problem.model):
            listener.note(f"{'On ' + name if name in runtimes else name + ' is left out'}: {CANNOT_GENERATE}.")
    listener.phase("Calibrating")
    gathered = _to_gather(setup.spaces)
    with setup.quick(setup.builder.prepared):
        setup.builder.calibrate(setup.splits.calibration, gathered)
        if more := _to_gather(setup.spaces_for(runtimes)) - gathered:  # what it saw has added choices
            setup.builder.calibrate(setup.splits.calibration, gathered | more)
    for name, runtime in list(runtimes.items()):
        listener.phase(f"Preparing the {name} runtime")
        try:
            setup.start_runtime(runtime)
        except InputError as error:
            if len(runtimes) == 1:
                raise
            listener.note(f"{name} is left out: {error}")
            del runtimes[name]
    return runtimes


class Bench:
    def __init__(self, setup: Setup, study: Study, timing_lock: TimingLock, listener: Listener) -> None:
        """Calibrates, which is where the long work begins."""
        self.setup, self.study, self.timing_lock, self.listener = setup, study, timing_lock, listener
        self.runtimes = _started(setup, listener)
        self.spaces = setup.spaces_for(self.runtimes)
        terms = setup.terms
        self.profiler = Profiler(
            self.runtimes,
            self.spaces,
            setup.workload,
            setup.validation.batches,
            setup.validation.distortion,
            Ranking.resource_of(terms.objective, terms.limits) == "size_mb",
            self._once,
            listener,
        )
        self._pacers: dict[str, _Pacer] = {}  # for each runtime
        self._float_models: dict[str, nn.Module] = {}  # for each runtime, while only an earlier plan has been judged
        self._is_current = False  # whether the study's timings are of these kernels
        study.refresh({name: space.choices for name, space in self.spaces.items()}, self._measured_again)
        self._is_current = True

    def _once(self, key: str, measure: Callable[[], Any]) -> Any:
        """Measured alone on the host, by the first worker to need it."""
        if self.study.get(key) is None:
            with self.timing_lock.alone():
                if self.study.get(key) is None:
                    self.study.set(key, measure())
        return self.study.get(key)

    @property
    def has_searched(self) -> bool:
        """False while only an earlier plan has been judged, which takes no profile."""
        timed = any(self.study.get(f"times {name}") for name in self.runtimes)
        return timed or any(trial.origin not in ("float", EARLIER) for trial in self.study.trials())

    def time_layers(self) -> None:
        """This comes before the baseline, whose float models take their kernels from it."""
        self._float_models.clear()
        for name in self.runtimes:
            self.profiler.times(name)

    def profile(self, runtime: str) -> pd.DataFrame:
        self.time_layers()
        return self.profiler.table(runtime, self.baseline.best_ms / self.baseline.size_mb)

    def float_plan(self) -> Plan:
        return Plan(dict.fromkeys(self.setup.builder.layers, SKIP))

    def _fast_float_plan(self, runtime: str) -> Plan:
        plan = self.profiler.complete(runtime, self.float_plan()) if self.has_searched else self.float_plan()
        return replace(plan, options={"fused_float": True}) if self.runtimes[runtime].fuses else plan

    def _best_float(self, runtime: str) -> nn.Module:
        if self.has_searched:  # one that was kept would hold a copy of the weights throughout the search
            return self.runtimes[runtime].build(self._fast_float_plan(runtime))
        if runtime not in self._float_models:
            self._float_models[runtime] = self.runtimes[runtime].build(self._fast_float_plan(runtime))
        return self._float_models[runtime]

    def _race(self, models: Sequence[nn.Module], seconds: float, rounds: int) -> tuple[float, list[Timing]]:
        """The first model's milliseconds, and timings in that unit. `rounds` are the most."""
        workload, settle = self.setup.workload, list(self.runtimes) != ["torch"]
        is_long = len(workload.batches) >= _LEAST_ROUNDS or workload.caller.new_tokens
        least = _LEAST_LONG_ROUNDS if is_long else _LEAST_ROUNDS
        return workload.race(models[0], models, seconds, (least, rounds), settle)

    @cached_property
    def baseline(self) -> Baseline:
        if self.has_searched:
            self.time_layers()

        def measure() -> dict[str, Any]:
            eager_model = self.setup.builder.float_model
            models = [eager_model, *map(self._best_float, self.runtimes)]
            # With no search, a race follows at once, and nothing is decided by this timing.
            seconds = _BASELINE_SECONDS if self.has_searched else _TRIAL_SECONDS
            ms, (eager, *floats) = self._race(models, seconds, _TRIAL_ROUNDS)
            least, best = min(zip((timing.value for timing in floats), self.runtimes, strict=True))
            size_mb = max(size_of(eager_model), 1) / 1e6
            return asdict(Baseline(ms, asdict(eager), best, ms * min(eager.value, least), size_mb))

        return Baseline(**self._once("baseline", measure))

    def timed(self, trial: Trial, timing: Timing) -> Trial:
        ms, workload = self.baseline.eager_ms, self.setup.workload
        if timing.first_token:
            rate = workload.tokens_per_second(ms, timing)
            trial = replace(trial, first_token_ms=ms * timing.first_token, tokens_per_second=rate)
        return replace(
            trial,
            latency_ms=ms * timing.value,
            latency_p90_ms=ms * timing.p90,
            latency_spread=timing.spread,
            latency_noise=timing.noise,
            speedup=Timing(**self.baseline.eager).value / timing.value,
            rows_per_second=1e3 * workload.rows / (ms * (timing.mean or timing.median)),
        )

    def _pacer(self, runtime: str) -> _Pacer:
        """The runtime's first quantized trial with a sure timing, or its first of all, or else eager float.

        A model of about the trial's own speed is disturbed alike, and takes far less time than the float one.
        """
        if runtime not in self._pacers and self._is_current:
            for trial in self.study.trials():
                if trial.runtime == runtime and trial.origin != "float" and trial.status != "failed":
                    self._offer_as_pacer(trial, self.runtimes[runtime].build(trial.plan))
                    break
        eager = Timing(**self.baseline.eager)
        eager_ms = self.baseline.eager_ms * eager.value
        return self._pacers.get(runtime, _Pacer(self.setup.builder.float_model, eager_ms, eager.noise))

    def _offer_as_pacer(self, trial: Trial, model: nn.Module) -> None:
        offered, present = _Pacer(model, trial.latency_ms, trial.latency_noise), self._pacers.get(trial.runtime)
        if present is None or (offered.is_sure and not present.is_sure):
            self._pacers[trial.runtime] = offered

    def _paced_timing(self, runtime: str, model: nn.Module) -> Timing:
        pacer = self._pacer(runtime)
        terms = self.setup.terms
        is_ranked = terms.objective == "latency" or terms.limits.latency_ms is not None

        def timing(seconds: float, rounds: int) -> Timing:
            ms, (theirs, own) = self._race([pacer.model, model], seconds, rounds)
            if not pacer.is_sure or theirs.noise >= noise.DRIFT:
                return own.scaled(ms / self.baseline.eager_ms)
            return own.scaled(pacer.ms / self.baseline.eager_ms / theirs.value)

        with self.timing_lock.alone():
            first = timing(_TRIAL_SECONDS, _TRIAL_ROUNDS if is_ranked else _UNRANKED_ROUNDS)
            if not is_ranked or first.noise <= _TOO_NOISY or runtime not in self._pacers:
                return first
            second = timing(2 * _TRIAL_SECONDS, 2 * _TRIAL_ROUNDS)
        both = noise.pooled(first.estimate, second.estimate)
        return replace(second.scaled(both.value / second.value), noise=both.noise)

    def _measured_again(self, trial: Trial) -> Trial:
        if trial.origin == "float":
            return self.measure(trial)
        if trial.status == "failed" or trial.runtime not in self.runtimes:
            return trial
        plan = replace(trial.plan, options={**self.runtimes[trial.runtime].options, **trial.plan.options})
        return self.measure(
            Trial(trial.number, trial.runtime, trial.origin, self.profiler.complete(trial.runtime, plan))
        )

    def measure(self, trial: Trial) -> Trial:
        """Fills in a trial's figures. If anything goes wrong, that is the trial's result."""
        validation = self.setup.validation
        if trial.origin == "float":
            checks = tuple((goal.name, 0.0, 0.0) for goal in validation.goals[1:])
            trial = replace(trial, metric=validation.metric, drop=0.0, drop_error=0.0, distortion=0.0, checks=checks)
            trial = replace(trial, size_mb=self.baseline.size_mb, rows=validation.rows)
            return self.timed(trial, Timing(**self.baseline.eager))
        start, runtime = time.monotonic(), self.runtimes[trial.runtime]
        try:
            model = runtime.build(trial.plan)
            trial = replace(trial, plan=plan_of(model), size_mb=runtime.size(model) / 1e6)
            score = validation.score(model, stop_early=True)
            main, *checks = ((f.goal.name, f.drop, f.paired.error() if f.paired else 0.0) for f in score.worst())  # type: ignore[assignment]
            trial = replace(
                trial,
                status="stopped" if score.stopped else "complete",
                metric=score.metric,
                drop=score.drop,
                drop_error=main[2],
                checks=tuple(checks),
                distortion=score.distortion,
                rows=paired.rows if (paired := score.findings[0].paired) else 0,
            )
            trial = self.timed(trial, self._paced_timing(trial.runtime, model))
            self._offer_as_pacer(trial, model)
        except Exception as error:
            trial = replace(trial, status="failed", metric=np.nan, error=one_line(error))
        return replace(trial, seconds=time.monotonic() - start)

    def ranking(self, trials: Sequence[Trial], best_float_ms: float | None = None) -> Ranking:
        terms, goals = self.setup.terms, self.setup.goals
        budgets = [(goal.budget, goal.scoring.exponent) for goal in goals]
        best, share = best_float_ms or self.baseline.best_ms, self.setup.problem.checkpoint_share
        barred = {
            trial.number
            for trial in trials
            if trial.runtime in self.spaces and self.spaces[trial.runtime].mixes_rows_unasked(trial.plan)
        }
        return Ranking(trials, budgets, terms.objective, terms.limits, best, share, barred=barred)

    def time_ratio(self, model: nn.Module, other: nn.Module, seconds: float) -> float:
        with self.timing_lock.alone():
            _, (own, theirs) = self._race([model, other], seconds, 2 * _TRIAL_ROUNDS)
        return own.value / theirs.value

    def timer(self) -> Timer:
        """For one race, whose entrants it builds once."""
        trials = {trial.number: trial for trial in self.study.trials()}

        @cache
        def model(number: int) -> nn.Module:
            if number == EAGER:
                return self.setup.builder.float_model
            if number == BEST_FLOAT:
                return self._best_float(self.baseline.best)
            trial = trials[number]
            if (pacer := self._pacers.get(trial.runtime)) and plan_of(pacer.model) == trial.plan:
                return pacer.model
            return self.runtimes[trial.runtime].build(trial.plan)

        def timed(numbers: Sequence[int], seconds: float, rounds: int) -> tuple[float, list[Timing]]:
            models = [model(number) for number in numbers]
            with self.timing_lock.alone():
                return self._race(models, seconds, rounds)

        return timed

    def _state(self) -> list[float]:
        """It changes with a new trial, and when the study is measured again."""
        return [len(self.study.trials()), self.baseline.eager_ms]

    def keep(self, race: Race) -> None:
        self.study.set("last race", {"state": self._state(), "race": asdict(race)})

    def kept_race(self) -> Race | None:
        """The one that the last verdict went by, if it still holds. The same study then gives the same figures."""
        kept = self.study.get("last race")
        return Race.from_json(kept["race"]) if kept and kept["state"] == self._state() else None

    def ranking_by(self, race: Race) -> Ranking:
        """The whole study, put on that timing's scale. Trials that did not race move as those did that raced."""
        stored = self.study.trials()
        # Stored times rest on one short timing against eager float, so they may all be off by one factor.
        shifts = [
            math.log(self.timed(trial, race.trials[trial.number]).latency_ms / trial.latency_ms)
            for trial in stored
            if trial.number in race.trials
        ]
        shift = math.exp(np.median(shifts)) if shifts else 1.0

        def on_its_scale(trial: Trial, timing: Timing | None) -> Trial:
            trial = self.timed(trial, timing) if timing else rescaled(trial, shift)
            trial = rescaled(trial, race.gauge_ms / self.baseline.eager_ms)
            return replace(trial, speedup=race.gauge_ms * race.eager.value / trial.latency_ms)

        trials = [
            on_its_scale(trial, race.eager if trial.origin == "float" else race.trials.get(trial.number))
            for trial in stored
        ]
        ranking = self.ranking(trials, race.gauge_ms * min(race.eager.value, race.best_float.value))
        if "torch" in self.runtimes and race.eager.value <= race.best_float.value:
            return replace(ranking, timed_float=replace(ranking.float_trial, plan=self.float_plan()))
        name = self.baseline.best
        size_mb = self.runtimes[name].size(self._best_float(name)) / 1e6
        fast = replace(ranking.float_trial, runtime=name, plan=self._fast_float_plan(name), size_mb=size_mb)
        return replace(ranking, timed_float=on_its_scale(fast, race.best_float))
