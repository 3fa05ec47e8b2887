"""Everything that a run measures with: the calibrated model, its runtimes, and the float baselines."""

import hashlib
import time
from collections.abc import Callable, Sequence
from dataclasses import asdict, replace
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd
from torch import nn

from autoq.errors import InputError, one_line
from autoq.measure.latency import Timing, interleave
from autoq.measure.metrics import default_scoring
from autoq.measure.reference import Reference
from autoq.measure.splits import Splits, raw_bytes
from autoq.measure.timing_lock import TimingLock
from autoq.quant.batches import cloned, tensors_in
from autoq.quant.builder import Builder, plan_of, size_of
from autoq.quant.choice import SKIP, Plan
from autoq.quant.discovery import state_of
from autoq.quant.kernels.native.library import kernel_set
from autoq.runtimes import runtime_class
from autoq.search.listener import Listener
from autoq.search.profile.profiler import Profiler
from autoq.search.ranking import Ranking
from autoq.search.settings import Settings
from autoq.search.space import Space
from autoq.search.study import Study
from autoq.search.trial import Trial


class Bench:
    """Cheap to make, and refuses bad input. `start` does the long work."""

    study: Study  # set before `start`; its name depends on `identity`

    def __init__(
        self, model: nn.Module, splits: Splits, settings: Settings, timing_lock: TimingLock, listener: Listener
    ) -> None:
        self.splits, self.settings, self.timing_lock, self.listener = splits, settings, timing_lock, listener
        self.builder = Builder(model, settings.caller)
        self.scoring = settings.scoring or default_scoring(splits.first)
        self.example = splits.first if settings.latency.example is None else cloned(settings.latency.example)
        settings.caller.check(self.builder.float_model, self.example)
        self.runtimes = {name: runtime_class(name)(self.builder) for name in settings.runtimes}
        self.spaces = self._spaces()
        if not self.builder.layers:
            raise InputError(f"model: {type(model).__name__} has no layers with weights to quantize")

    def _spaces(self) -> dict[str, Space]:
        return {name: Space.of(r, self.settings.rules, self.settings.objective) for name, r in self.runtimes.items()}

    @cached_property
    def checksums(self) -> dict[str, str]:
        """Of all that building a plan depends on."""
        weights = hashlib.sha256()
        for tensor in state_of(self.builder.float_model):
            weights.update(raw_bytes(tensor))
        return {"weights": weights.hexdigest(), "calibration": self.splits.calibration.checksum()}

    def identity(self, threads: int) -> dict[str, Any]:
        """All that a stored trial's figures depend on."""
        s = self.settings
        return {
            "model": [self.checksums["weights"], self.builder.architecture],
            "data": [b.checksum() for b in (self.splits.calibration, self.splits.validation, self.splits.holdout)],
            "space": [[rule.globs, rule.types, rule.values] for rule in s.rules],
            "metric": [
                self.scoring.name,
                self.scoring.higher_is_better,
                s.validation_rows,
                f"{self.validation.metric:.4g}",
            ],
            "budget": asdict(s.budget),
            "latency setting": [[list(t.shape) for t in tensors_in(self.example)], threads],
            "runtime": s.runtimes,
            "objective": s.objective,
            "strategy": s.strategy_name,
        }

    @property
    def kernels(self) -> str | None:
        return kernel_set() if "torch" in self.settings.runtimes else None

    @cached_property
    def validation(self) -> Reference:
        s = self.settings
        sample, _ = self.splits.validation.sample(s.validation_rows)
        return Reference("validation", self.builder.float_model, sample, s.caller, self.scoring, s.budget)

    @cached_property
    def holdout(self) -> Reference:
        s, known = self.settings, self.validation.metric if self.scoring.evaluate else None
        return Reference(
            "holdout", self.builder.float_model, self.splits.holdout, s.caller, self.scoring, s.budget, known
        )

    def start(self) -> None:
        self.listener.phase("Calibrating")
        self.builder.calibrate(self.splits.calibration, set().union(*(s.observers() for s in self.spaces.values())))
        for name, runtime in list(self.runtimes.items()):
            self.listener.phase(f"Preparing the {name} runtime")
            try:
                runtime.start(self.splits.calibration, self.example)
            except InputError as error:
                if len(self.runtimes) == 1:
                    raise
                self.listener.note(f"{name} is left out: {error}")
                del self.runtimes[name]
        self.spaces = self._spaces()
        batches, _ = self.splits.calibration.sample(self.splits.calibration.rows)
        self.profiler = Profiler(
            self.runtimes,
            self.spaces,
            self.example,
            batches,
            self.validation.distortion,
            self.settings.objective,
            self._once,
            self.listener,
        )
        self.study.retime(self._timed_again)

    def _timed_again(self, trial: Trial) -> Trial:
        if trial.origin == "float":
            return self.measure(trial)
        if trial.status == "failed" or trial.runtime not in self.runtimes:
            return trial
        runtime = self.runtimes[trial.runtime]
        plan = self.profiler.complete(
            trial.runtime, replace(trial.plan, options={**runtime.options, **trial.plan.options})
        )
        model, _ = runtime.build(plan), self.baseline
        with self.timing_lock.alone():
            return self.timed(replace(trial, plan=plan_of(model)), self._steady_timing(model, (5, 15)))

    def _once(self, key: str, measure: Callable[[], Any]) -> Any:
        """Measured alone on the host, by the first worker to need it."""
        if self.study.get(key) is None:
            with self.timing_lock.alone():
                if self.study.get(key) is None:
                    self.study.set(key, measure())
        return self.study.get(key)

    def profile(self, runtime: str) -> pd.DataFrame:
        return self.profiler.table(runtime, self.baseline["best_ms"] / self.baseline["size_mb"])

    def float_plan(self) -> Plan:
        return Plan(dict.fromkeys(self.builder.layers, SKIP))

    def _best_floats(self) -> dict[str, nn.Module]:
        return {
            name: runtime.build(self.profiler.complete(name, self.float_plan()))
            for name, runtime in self.runtimes.items()
        }

    def _race(self, models: Sequence[nn.Module], seconds: float, rounds: tuple[int, int]) -> tuple[float, list[Timing]]:
        """The eager float model's milliseconds, and every model's timing against it."""
        calls = [self.settings.caller.bind(model, self.example) for model in (self.builder.float_model, *models)]
        found = interleave(calls, seconds, rounds, settle=list(self.runtimes) != ["torch"])
        own = Timing.of(found[0], np.median(found[0], keepdims=True))
        return float(np.median(found[0])) * 1e3, [own, *(Timing.of(row, found[0]) for row in found[1:])]

    @cached_property
    def baseline(self) -> dict[str, Any]:
        """Every latency in the study is a measured ratio times `eager_ms`."""
        for name in self.runtimes:
            self.profiler.times(name)

        def measure() -> dict[str, Any]:
            floats = self._best_floats()
            ms, timings = self._race(list(floats.values()), 1.0, (5, 25))
            ratios = {name: timing.median for name, timing in zip(floats, timings[1:], strict=True)}
            best = min(ratios, key=ratios.__getitem__)
            size_mb = max(size_of(self.builder.float_model), 1) / 1e6
            return {
                "eager_ms": ms,
                "eager": asdict(timings[0]),
                "best": best,
                "best_ms": ms * min(1, ratios[best]),
                "size_mb": size_mb,
            }

        return self._once("baseline", measure)

    def timed(self, trial: Trial, timing: Timing) -> Trial:
        ms = self.baseline["eager_ms"]
        return replace(
            trial,
            latency_ms=ms * timing.median,
            latency_p90_ms=ms * timing.p90,
            latency_spread=timing.spread,
            latency_noise=timing.noise,
            speedup=1 / timing.median,
        )

    def _steady_timing(self, model: nn.Module, rounds: tuple[int, int]) -> Timing:
        """A disturbance that slows the float model alone flatters the trial, so such a timing is taken again."""
        ms, timings = self._race([model], 0.5, rounds)
        if ms > 1.5 * self.baseline["eager_ms"]:
            ms, timings = min((ms, timings), self._race([model], 0.5, rounds), key=lambda race: race[0])
        return timings[1]

    def measure(self, trial: Trial) -> Trial:
        """Fills in a trial's figures. If anything goes wrong, that is the trial's result."""
        if trial.origin == "float":
            trial = replace(trial, metric=self.validation.metric, drop=0.0, drop_error=0.0, distortion=0.0)
            trial = replace(trial, size_mb=self.baseline["size_mb"], rows=self.validation.batches.rows)
            return self.timed(trial, Timing(**self.baseline["eager"]))
        start, runtime = time.monotonic(), self.runtimes[trial.runtime]
        try:
            model = runtime.build(trial.plan)
            trial = replace(trial, plan=plan_of(model), size_mb=runtime.size(model) / 1e6)
            score = self.validation.score(model, stop_early=True)
            trial = replace(
                trial,
                status="stopped" if score.stopped else "complete",
                metric=score.metric,
                drop=score.drop,
                drop_error=score.paired.error() if score.paired else 0.0,
                distortion=score.distortion,
                rows=score.paired.size if score.paired else 0,
            )
            with self.timing_lock.alone():
                trial = self.timed(trial, self._steady_timing(model, (3, 3) if score.stopped else (5, 15)))
        except Exception as error:
            trial = replace(trial, status="failed", metric=np.nan, error=one_line(error))
        return replace(trial, seconds=time.monotonic() - start)

    def retime(self, trials: Sequence[Trial], seconds: float) -> tuple[list[Trial], float]:
        """Times trials side by side, with the best float. Returns them, and the best float's milliseconds."""
        best = self.baseline["best"]
        models = [self.runtimes[best].build(self.profiler.complete(best, self.float_plan()))]
        models += [self.runtimes[trial.runtime].build(trial.plan) for trial in trials]
        with self.timing_lock.alone():
            _, (_, floats, *timings) = self._race(models, seconds, (5, 41))
        retimed = [self.timed(trial, timing) for trial, timing in zip(trials, timings, strict=True)]
        return retimed, self.baseline["eager_ms"] * min(1, floats.median)

    def ranking(self, trials: Sequence[Trial], best_float_ms: float | None = None) -> Ranking:
        s = self.settings
        best = self.baseline["size_mb"] if s.objective == "size" else best_float_ms or self.baseline["best_ms"]
        return Ranking(trials, s.budget, s.objective, self.scoring.exponent, best)
