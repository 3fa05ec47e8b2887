"""Gives each strategy five minutes, then times all their fronts together and compares hypervolumes."""

import json
from pathlib import Path

import numpy as np

from autoq.measure.latency import interleave
from autoq.quant.ranges import OBSERVERS
from autoq.search.ranking import pareto
from autoq.search.study import open_storage
from autoq.search.trial import Trial, from_json
from autoq.tasks.job import job_for
from autoq.tuner import work
from experiments import setups

STRATEGIES = ("auto", "greedy", "tpe", "random")


def searched(name: str, strategy: str, data: Path, cache: Path) -> list[Trial]:
    journal = cache / f"fronts-{name}-{strategy}.journal"
    # The blind strategies get no patience limit, so that they use all of their time.
    limits = [] if strategy == "auto" else ["search.patience=null", "search.trials=100"]
    if not journal.with_suffix(".done").exists():
        overrides = f"search.strategy={strategy}", "search.timeout=300", f"search.storage={journal}", *limits
        work(job_for(setups.config(name, data, *overrides), progress=True))
        journal.with_suffix(".done").touch()
    storage = open_storage(str(journal))
    stored = storage.get_all_trials(storage.get_all_studies()[-1]._study_id)
    return [from_json(t.user_attrs["trial"]) for t in stored if "trial" in t.user_attrs]


def hypervolume(points: list[tuple[float, float]], corner: float) -> float:
    """The share of the box from (0, 0) to (1, corner) that the points dominate."""
    area, roof = 0.0, corner
    for latency, distortion in sorted(points):
        if latency < 1 and distortion < roof:
            area, roof = area + (1 - latency) * (roof - distortion), distortion
    return area / corner


def compare(name: str, data: Path, cache: Path) -> dict[str, dict[str, float]]:
    trials = {strategy: searched(name, strategy, data, cache) for strategy in STRATEGIES}
    fronts = {}
    for strategy, found in trials.items():
        measured = [t for t in found if t.status != "failed" and t.origin != "float"]
        recipes = [t for t in measured if t.origin.startswith("uniform")]
        fronts[strategy] = recipes + pareto(measured, lambda t: t.latency_ms, lambda t: t.distortion)
    plans = {trial.plan: trial for front in fronts.values() for trial in front}
    with setups.setup_for(setups.config(name, data)) as setup:
        setup.builder.calibrate(setup.splits.calibration, OBSERVERS)
        models = {plan: setup.builder.build(plan) for plan in plans}
        distortion = {
            plan: trial.distortion if trial.status == "complete" else setup.validation.score(models[plan]).distortion
            for plan, trial in plans.items()
        }
        calls = [setup.caller.bind(m, setup.workload.example) for m in (setup.builder.float_model, *models.values())]
        seconds = interleave(calls, 0, (15, 15))
    latency = dict(zip(plans, np.median(seconds[1:] / seconds[0], 1), strict=True))
    corner = next(distortion[plan] for plan, trial in plans.items() if trial.origin == "uniform static minmax")
    return {
        strategy: {
            "trials": len(trials[strategy]),
            "hypervolume": round(hypervolume([(latency[t.plan], distortion[t.plan]) for t in front], corner), 4),
        }
        for strategy, front in fronts.items()
    }


if __name__ == "__main__":
    parser = setups.arguments(__doc__)
    parser.add_argument("models", nargs="*", default=["sst2", "distilgpt2"])
    args = parser.parse_args()
    for model in args.models:
        print(model, json.dumps(compare(model, args.data, args.cache)))
