"""Gives each strategy the time that `auto` took, judges each one's finalists, and times all their plans together.

The time counts the profile of distortion, which only `auto` needs. It leaves out the verdict, and what is done once for
all: the float model's scores, calibration, and the layers' times, by which each gets its kernels.
"""

import copy
import time
from dataclasses import dataclass

from autoq.measure.grading import Holdout
from autoq.measure.timing_lock import TimingLock
from autoq.search.bench import Bench
from autoq.search.listener import Listener
from autoq.search.loop import Loop
from autoq.search.ranking import pareto
from autoq.search.settings import SearchSettings
from autoq.search.setup import Setup
from autoq.search.strategy import strategy_for
from autoq.search.study import Study, open_storage, quiet_optuna
from autoq.search.trial import Trial
from autoq.search.verdict import Outcome, judge
from experiments import setups
from experiments.search.arguments import arguments

BOX = 2  # the box that fronts are compared in reaches this many times the distortion that the budget allows


@dataclass(frozen=True)
class Searched:
    bench: Bench
    seconds: float
    outcome: Outcome

    @property
    def front(self) -> list[Trial]:
        quantized = [trial for trial in self.outcome.ranking.complete if trial.origin != "float"]
        return pareto(quantized, lambda t: t.latency_ms, lambda t: t.distortion)


def study_for(setup: Setup, strategy: str) -> Study:
    return Study(open_storage(None), setup.identity(strategy), False, setup.kernels)


def searched(bench: Bench, holdout: Holdout, strategy: str, seconds: float) -> Searched:
    # The blind strategies get no limit but the time, so that they use all of it.
    trials, patience = (None, 8) if strategy == "auto" else (10_000, None)
    settings = SearchSettings(*strategy_for(strategy), trials, None, patience, 0, None)
    start = time.monotonic()
    Loop(bench, settings, start + seconds).run()
    took = time.monotonic() - start
    # With its deadline past, the verdict scores no further finalist once it has one to deliver.
    return Searched(bench, took, judge(bench, holdout, start))


def all_searched(setup: Setup, rivals: list[str], most_seconds: float) -> dict[str, Searched]:
    holdout = Holdout(setup.holdout())
    bench = Bench(setup, study_for(setup, "auto"), TimingLock(None), Listener())
    bench.time_layers()
    print(f"Eager float takes {bench.baseline.eager_ms:.3g} ms", flush=True)
    # auto goes first, so that the others find its rounded weights cached.
    runs = {"auto": searched(bench, holdout, "auto", most_seconds)}
    # A search starts no trial that might end past its deadline, so the others get the time for one more.
    seconds = runs["auto"].seconds + max(trial.seconds for trial in bench.study.trials()[-5:])
    for strategy in rivals:
        rival = copy.copy(bench)
        rival.study = study_for(setup, strategy)
        runs[strategy] = searched(rival, holdout, strategy, seconds)
    return runs


def hypervolume(points: list[tuple[float, float]], corner: float) -> float:
    """The share of the box from (0, 0) to (1, corner) that the points dominate."""
    area, roof = 0.0, corner
    for latency, distortion in sorted(points):
        if latency < 1 and distortion < roof:
            area, roof = area + (1 - latency) * (roof - distortion), distortion
    return area / corner


def compare(setup: Setup, rivals: list[str], most_seconds: float) -> None:
    runs = all_searched(setup, rivals, most_seconds)
    every = [trial for run in runs.values() for trial in run.outcome.ranking.trials]
    pooled = runs["auto"].bench.ranking(every)
    corner = min(BOX * pooled.distortion_limit(), BOX * max(trial.distortion for trial in pooled.complete)) or 1.0
    fronts = {name: [trial for trial in run.front if trial.distortion < corner] for name, run in runs.items()}
    timed = [run.outcome.delivered for run in runs.values()] + [trial for own in fronts.values() for trial in own]
    models = {trial.plan: setup.builder.build(trial.plan, trial=True) for trial in timed}
    eager_model = setup.builder.float_model
    _, (eager, *timings) = setup.workload.race(eager_model, [eager_model, *models.values()], 10, (5, 40))
    latency = {plan: timing.value / eager.value for plan, timing in zip(models, timings, strict=True)}
    print(
        "| Strategy | Seconds | Trials | Verdict | Holdout drop | Over eager float | Hypervolume |\n" + "|---" * 7 + "|"
    )
    for name, run in runs.items():
        look, trials = run.outcome.chosen, len(run.outcome.ranking.trials)
        verdict = f"{look.grade.verdict} | {look.grade.drop:.4f}" if look else "missed | "
        volume = hypervolume([(latency[trial.plan], trial.distortion) for trial in fronts[name]], corner)
        speedup = 1 / latency[run.outcome.delivered.plan]
        print(f"| {name} | {run.seconds:.0f} | {trials} | {verdict} | {speedup:.2f}× | {volume:.3f} |", flush=True)


if __name__ == "__main__":
    parser = arguments(__doc__)
    parser.add_argument("models", nargs="*", default=["sst2", "mobilenetv3_small"], help="or another config's folder")
    parser.add_argument("--against", nargs="+", default=["tpe", "random"])
    parser.add_argument("--seconds", type=float, default=60, help="the most that auto may take")
    args = parser.parse_args()
    for model in args.models:
        print(model, flush=True)
        with setups.setup_for(setups.config(model, args.data, *args.overrides)) as setup, quiet_optuna():
            compare(setup, args.against, args.seconds)
