"""One tuning run, top to bottom."""

import math
import os
import time
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn

from autoq import runtimes
from autoq.errors import InputError
from autoq.measure.budget import Budget
from autoq.measure.latency import Latency, threads
from autoq.measure.metrics import Metric, scoring_for
from autoq.measure.splits import Splits
from autoq.measure.timing_lock import TimingLock
from autoq.quant.batches import Caller, Forward
from autoq.quant.builder import amend
from autoq.quant.kernels.native import library as native
from autoq.report.result import Result
from autoq.report.summary import summarize
from autoq.report.terminal import listening
from autoq.report.tracking import Tracker
from autoq.search.bench import Bench
from autoq.search.listener import Listeners
from autoq.search.loop import Loop
from autoq.search.settings import Settings
from autoq.search.space import parse_rules
from autoq.search.strategy import Strategy, strategy_for
from autoq.search.study import Study, open_storage, quiet_optuna
from autoq.search.verdict import Outcome, check_reload, judge, judge_one, too_small


class Tuner:
    """Searches for the fastest int8 version of `model` that keeps `budget`. docs/api.md describes each argument."""

    def __init__(
        self,
        model: nn.Module,
        calibration: Iterable[Any],
        validation: Iterable[Any],
        holdout: Iterable[Any] | None = None,
        *,
        metric: str | Metric | None = None,
        budget: Budget | None = None,
        space: Sequence[Mapping[str, Any]] | None = None,
        latency: Latency | None = None,
        forward: Forward | None = None,
        strategy: str | Strategy = "auto",
        runtime: str = "torch",
        objective: str = "latency",
        compile: bool = False,
        trials: int | None = None,
        timeout: float | None = 600,
        patience: int | None = 8,
        validation_rows: int = 256,
        seed: int = 0,
        storage: str | os.PathLike[str] | None = None,
        tracking_uri: str | None = "sqlite:///mlflow.db",
        experiment: str = "autoq",
        progress: bool = False,
    ) -> None:
        self._settings = Settings(
            None if metric is None else scoring_for(metric),
            Budget() if budget is None else budget,
            parse_rules(space),
            latency or Latency(),
            *strategy_for(strategy),
            runtimes.names_for(runtime),
            objective,
            trials,
            timeout,
            patience,
            validation_rows,
            seed,
            compile,
            Caller(forward),
        )
        self._model, self._data = model, (calibration, validation, holdout)
        self._storage = None if storage is None else os.fspath(storage)
        self._tracking_uri, self._experiment, self._progress = tracking_uri, experiment, progress
        self._timing_lock = TimingLock(self._storage)
        self._splits: Splits | None = None
        # Set for a run from a config: the config, how to make the architecture again, and when the command began.
        self._config: dict[str, Any] | None = None
        self._source: dict[str, Any] | None = None
        self._began: float | None = None

    def tune(self) -> Result:
        """Searches, judges the finalists on the holdout, and reports. Ctrl-C ends the search and keeps the rest."""
        deadline = self._deadline()
        with self._session() as listeners:
            bench, tracker = self._open(listeners)
            try:
                listeners.phase("Scoring the float model on the holdout")
                if warning := too_small(bench):
                    listeners.note(warning)
                bench.start()
                for runtime in bench.runtimes:
                    bench.profile(runtime)
                loop = Loop(bench, deadline, keeps_time_for_verdict=True)
                try:
                    loop.run()
                    loop.wait_for_workers()
                except KeyboardInterrupt:
                    loop.ending = "it was interrupted"
                    listeners.note("Interrupted: delivering the best plan so far. Press Ctrl-C again to quit.")
                result = self._hand_over(bench, judge(bench, deadline), listeners, loop.ending, tracker)
            except BaseException:
                if tracker:
                    tracker.abandon()
                raise
            if time.monotonic() > deadline:
                listeners.note("The run took longer than its timeout: calibration and a verdict cannot be cut short.")
            if tracker:
                listeners.phase("Logging to MLflow")
                tracker.finish(result)
        return result

    def work(self) -> int:
        """Only adds trials to the study in `storage`, beside other workers. Returns how many the study then has."""
        deadline = self._deadline()
        with self._session() as listeners:
            bench, _ = self._open(listeners, worker=True)
            bench.start()
            Loop(bench, deadline, keeps_time_for_verdict=False).run()
            return len(bench.study.trials())

    def _deadline(self) -> float:
        return (self._began or time.monotonic()) + (self._settings.timeout or math.inf)

    @contextmanager
    def _session(self) -> Iterator[Listeners]:
        """Nothing set here outlives the call."""
        settings = self._settings
        with (
            threads(settings.latency.threads),
            torch.random.fork_rng(devices=[]),
            torch.inference_mode(False),
            torch.no_grad(),
            quiet_optuna(),
            self._timing_lock.working(),
            listening(self._progress, settings.budget) as listener,
        ):
            torch.default_generator.manual_seed(0)  # a shuffling loader gives the same rows on resuming
            yield Listeners([listener])

    def _bench(self, listeners: Listeners) -> Bench:
        listeners.phase("Reading the data")
        self._splits = self._splits or Splits.read(*self._data)
        return Bench(self._model, self._splits, self._settings, self._timing_lock, listeners)

    def _open(self, listeners: Listeners, worker: bool = False) -> tuple[Bench, Tracker | None]:
        """Everything that can refuse the input, before the long work."""
        settings, tracker = self._settings, None
        bench = self._bench(listeners)
        for space in bench.spaces.values():
            settings.strategy.count_trials(space.choices, {}, settings.trials)
        for leak in bench.splits.leaks():
            listeners.note(leak)
        if "torch" in settings.runtimes and (why := native.why_slower()):
            listeners.note(f"autoq's engine for this CPU is not in use, so models will be slower: {why}.")
        listeners.phase("Scoring the float model on the validation rows")
        identity = bench.identity(torch.get_num_threads())
        with (
            self._timing_lock.alone()
        ):  # workers that start together must not each create the tables and the parent run
            bench.study = Study(open_storage(self._storage, worker), identity, worker, bench.kernels)
            if self._tracking_uri is not None:
                tracker = Tracker(self._tracking_uri, self._experiment, listeners, self._config)
                tracker.begin(bench)
                listeners.members.append(tracker)
        for note in bench.study.notes:
            listeners.note(note)
        if done := len(bench.study.trials()):
            listeners.phase(f"Going on from {done} stored trials")
        return bench, tracker

    def _hand_over(
        self, bench: Bench, outcome: Outcome, listeners: Listeners, ending: str, tracker: Tracker | None
    ) -> Result:
        amend(outcome.model, source=self._source)
        check_reload(bench, outcome.model)
        return summarize(bench, outcome, listeners.notes, ending, lambda number: self._deliver(number, bench, tracker))

    def _deliver(self, number: int, bench: Bench | None = None, tracker: Tracker | None = None) -> Result:
        """Without a `bench`, from the stored study."""
        with self._session() as listeners:
            fresh = bench is None
            if bench is None:
                bench, tracker = self._open(listeners)
            trial = next((t for t in bench.study.trials() if t.number == number), None)
            if trial is None or trial.status == "failed":
                raise InputError(
                    f"trial {number} {'failed' if trial else 'is not in the study'}; see the table of trials"
                )
            bench.listener = listeners
            if fresh:
                bench.start()
            result = self._hand_over(bench, judge_one(bench, trial), listeners, "a trial was picked by hand", tracker)
            if tracker:
                tracker.listeners = listeners
                tracker.delivered(result)
        return result
