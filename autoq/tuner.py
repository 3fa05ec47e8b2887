"""One tuning run, top to bottom."""

import math
import os
import time
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from torch import nn

from autoq import runtimes
from autoq.errors import InputError
from autoq.measure.budget import Budget, Limits
from autoq.measure.goals import Check
from autoq.measure.grading import Holdout
from autoq.measure.metrics.custom import Metric
from autoq.measure.metrics.registry import scoring_for
from autoq.measure.timing_lock import TimingLock
from autoq.measure.workload import Latency
from autoq.models.caller import Caller, Forward
from autoq.problem import Problem, Terms
from autoq.quant.choice import Plan
from autoq.quant.kernels.registry import slow_here
from autoq.quant.rules import parse_rules
from autoq.report.misses import shortfalls
from autoq.report.result import Result
from autoq.report.store import AUTO
from autoq.report.summary import summarize
from autoq.report.terminal import listening
from autoq.report.tracking import Tracker, Tracking
from autoq.search.bench import Bench
from autoq.search.earlier import Earlier, read_earlier
from autoq.search.final_race import seconds_needed
from autoq.search.listener import Listeners
from autoq.search.looks import disqualify, is_disqualified, is_open_to
from autoq.search.loop import TIME_UP, Loop
from autoq.search.reload import check_reload
from autoq.search.settings import SearchSettings
from autoq.search.setup import Setup, measuring
from autoq.search.strategy import Strategy, strategy_for
from autoq.search.study import Storage, Study, open_storage, quiet_optuna
from autoq.search.verdict import Look, Outcome, judge, judge_earlier, judge_one


@dataclass(frozen=True)
class Job:
    problem: Problem
    search: SearchSettings
    tracking: Tracking | None
    progress: bool


@dataclass(frozen=True)
class _Run:
    """What is open while a job runs."""

    setup: Setup
    storage: Storage
    study: Study
    timing_lock: TimingLock
    listeners: Listeners
    tracker: Tracker | None

    def holdout(self) -> Holdout:
        self.listeners.phase("Scoring the float model on the holdout")
        looked_at = self.study.rows_looked_at_before(self.setup.splits.holdout.digests())
        holdout = Holdout(
            self.setup.holdout(looked_at), looked_at, [found.name for found in self.setup.validation.unchanged]
        )
        for note in holdout.notes():
            self.listeners.note(note)
        return holdout

    def bench(self) -> Bench:
        return Bench(self.setup, self.study, self.timing_lock, self.listeners)

    def start_tracking(self) -> None:
        """Once nothing is left that could refuse the input."""
        if self.tracker:
            with self.timing_lock.alone():
                self.tracker.open()


@contextmanager
def _opened(
    job: Job, storage: Storage | None = None, worker: bool = False, earlier: Earlier | None = None
) -> Iterator[_Run]:
    """Does everything that can refuse the input, before the long work."""
    problem, search, timing_lock = job.problem, job.search, TimingLock(job.search.storage)
    with (
        measuring(problem),
        quiet_optuna(),
        timing_lock.working(),
        listening(job.progress, problem.terms.budget) as terminal,
    ):
        listeners = Listeners([terminal])
        listeners.phase("Reading the data")
        setup = Setup(problem)
        if earlier:
            earlier.expanded(setup)
        for space in setup.spaces.values():
            search.strategy.count_trials(space.choices, {}, search.trials)
        if "torch" in setup.runtimes and (lack := slow_here()):
            listeners.note(lack + ("" if len(setup.runtimes) > 1 else f" {runtimes.advice()}"))
        listeners.phase("Scoring the float model on the validation rows")
        identity = setup.identity(search.strategy_name)
        with timing_lock.alone():  # workers that start together must not each create the tables
            storage = storage or open_storage(search.storage, worker)
            study = Study(storage, identity, worker, setup.kernels)
            tracker = Tracker(job.tracking, setup, search, study, listeners) if job.tracking else None
        listeners.members += [tracker] if tracker else []
        for note in study.notes:
            listeners.note(note)
        if done := len(study.trials()):
            listeners.phase(f"Going on from {done} stored trials")
        status = "FINISHED"
        try:
            yield _Run(setup, storage, study, timing_lock, listeners, tracker)
        except BaseException as error:
            status = "FAILED" if isinstance(error, Exception) else "KILLED"
            raise
        finally:
            if tracker:
                tracker.close(status)


def _hand_over(job: Job, run: _Run, bench: Bench, holdout: Holdout, outcome: Outcome, ending: str) -> Result:
    run.listeners.phase("Saving and reloading")
    check_reload(run.setup, run.setup.handed_over(outcome.model, outcome.evidence))
    if job.tracking and run.tracker and run.tracker.run_id:  # MLflow may be pointed elsewhere by then
        store = run.tracker.store
        job = replace(job, tracking=replace(job.tracking, uri=store.uri, experiment=store.experiment.name))
    again = partial(deliver, job, storage=None if job.search.storage else run.storage)
    return summarize(bench, holdout, outcome, run.listeners.notes, ending, again)


def _deadline(job: Job, began: float | None) -> float:
    return (began or time.monotonic()) + (job.search.timeout or math.inf)


def _out_of_time(search: SearchSettings, done: int, most: int) -> str:
    how = "Tune again to go on from them, or raise" if search.storage else "Raise"
    return f"Time ran out after {done} of {most} trials. {how} the timeout of {search.timeout:g} s."


def _try_earlier(run: _Run, loop: Loop, holdout: Holdout, earlier: Earlier, looks: list[Look]) -> Outcome | None:
    """None if there has to be a search."""
    bench = loop.bench
    run.listeners.phase("Trying the earlier plan")
    runtime = earlier.runtime if earlier.runtime in bench.runtimes else next(iter(bench.runtimes))
    trial = loop.measure_earlier(str(runtime), earlier.expanded(run.setup))
    if trial is None:
        run.listeners.note("The earlier plan quantizes no layer here, so the search starts afresh.")
        return None
    if objection := earlier.objection(run.setup):
        disqualify(bench, trial)
    certifiable = not (objection or is_disqualified(bench, trial))
    if not certifiable:
        why = objection or "an earlier run of this study found that it may have been chosen on these rows"
        run.listeners.note(f"The earlier plan cannot be certified, since {why}. Leave out start_from to search afresh.")
    if not is_open_to(bench, trial, certifiable):
        return None
    judged = judge_earlier(bench, holdout, trial, looks, certifiable)
    if isinstance(judged, Outcome):
        return judged
    why = "; ".join(shortfalls(judged, looks, holdout.reference.goals, trial.number)) or "it could not be delivered"
    run.listeners.note(f"The earlier plan fails, so the search goes on from it: {why}.")
    return None


def _search(job: Job, run: _Run, loop: Loop) -> None:
    for runtime in loop.bench.runtimes:
        loop.bench.profile(runtime)
    try:
        loop.run()
        loop.wait_for_workers()
    except KeyboardInterrupt:
        loop.ending = "it was interrupted"
        run.listeners.note("Interrupted: delivering the best plan so far. Press Ctrl-C again to quit.")
    if loop.ending == TIME_UP:
        run.listeners.note(_out_of_time(job.search, len(run.study.trials()), loop.most))


def tune(job: Job, began: float | None = None) -> Result:
    """The timeout counts from `began`, on the monotonic clock."""
    deadline = _deadline(job, began)
    earlier = None if job.search.start_from is None else read_earlier(job.search.start_from)
    with _opened(job, earlier=earlier) as run:
        holdout, bench = run.holdout(), run.bench()
        run.start_tracking()
        if earlier is None:
            bench.time_layers()
        loop = Loop(bench, job.search, deadline, partial(seconds_needed, bench, holdout))
        looks: list[Look] = []
        if earlier and (outcome := _try_earlier(run, loop, holdout, earlier, looks)):
            loop.ending = "the earlier plan passed"
        else:
            _search(job, run, loop)
            outcome = judge(bench, holdout, deadline, looks)
        result = _hand_over(job, run, bench, holdout, outcome, loop.ending)
        if time.monotonic() > deadline:
            run.listeners.note("The run took longer than its timeout: calibration and a verdict cannot be cut short.")
        if run.tracker:
            run.listeners.phase("Logging to MLflow")
            run.tracker.finish(result)
    return result


def work(job: Job, began: float | None = None) -> int:
    deadline = _deadline(job, began)
    with _opened(job, worker=True) as run:
        bench = run.bench()
        run.start_tracking()
        bench.time_layers()
        Loop(bench, job.search, deadline).run()
        return len(run.study.trials())


def deliver(job: Job, number: int, storage: Storage | None = None) -> Result:
    """Another trial of the job's study. `storage` is for a study that lives in memory."""
    with _opened(job, storage) as run:
        if not run.study.trials():
            raise InputError("the study has no trials for this model, data and settings; has one of them changed?")
        trial = next((trial for trial in run.study.trials() if trial.number == number), None)
        if trial is None or trial.status == "failed":
            raise InputError(f"trial {number} {'failed' if trial else 'is not in the study'}; see the table of trials")
        holdout, bench = run.holdout(), run.bench()
        trial = next(trial for trial in run.study.trials() if trial.number == number)  # it may have been timed again
        result = _hand_over(job, run, bench, holdout, judge_one(bench, holdout, trial), "a trial was picked by hand")
        if run.tracker:
            run.tracker.delivered(result)
    return result


class Tuner:
    """Searches for the best int8 version of `model` that keeps `budget`. docs/api.md describes each argument."""

    def __init__(
        self,
        model: nn.Module,
        calibration: Iterable[Any],
        validation: Iterable[Any],
        holdout: Iterable[Any] | None = None,
        *,
        metric: str | Metric | None = None,
        budget: Budget | None = None,
        checks: Sequence[Check] = (),
        limits: Limits | None = None,
        group: str | None = None,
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
        tracking_uri: str | None = AUTO,
        experiment: str | None = None,
        progress: bool = False,
        start_from: str | os.PathLike[str] | Plan | None = None,
    ) -> None:
        terms = Terms(
            scoring=None if metric is None else scoring_for(metric),
            budget=Budget() if budget is None else budget,
            checks=() if checks is None else checks,
            limits=Limits() if limits is None else limits,
            objective=objective,
            rules=parse_rules(space),
            latency=latency or Latency(),
            runtimes=runtimes.names_for(runtime),
            compile=compile,
            validation_rows=validation_rows,
            group=group,
            caller=Caller(forward),
        )
        if isinstance(start_from, os.PathLike):
            start_from = os.fspath(start_from)
        if not isinstance(start_from, str | Plan | None):
            raise InputError(f"start_from: expected a folder or an autoq.Plan, found {type(start_from).__name__}")
        place = None if storage is None else os.fspath(storage)
        search = SearchSettings(*strategy_for(strategy), trials, timeout, patience, seed, place, start_from)
        tracking = None if tracking_uri is None else Tracking(tracking_uri, experiment)
        self._job = Job(Problem(model, (calibration, validation, holdout), terms), search, tracking, progress)

    def tune(self) -> Result:
        """Searches, judges the finalists on the holdout, and reports. Ctrl-C ends the search and keeps the rest."""
        return tune(self._job)

    def work(self) -> int:
        """Only adds trials to the study in `storage`, beside other workers. Returns how many the study then has."""
        return work(self._job)
