"""`autoq verify`."""

from pathlib import Path
from typing import Any

from autoq.config import Config
from autoq.measure.latency import Timing, interleave
from autoq.quant import machine
from autoq.quant.storage import folder
from autoq.quant.storage.saving import load
from autoq.search.verdict import grade
from autoq.tasks.job import tuner_for


def check(saved: Path, config: Config, min_speedup: float | None) -> dict[str, Any]:
    if min_speedup is None:
        min_speedup = 1.0 if config.objective == "latency" else 0.0
    manifest, _ = folder.read(saved)
    tuner = tuner_for(config.model_copy(update={"runtime": "torch"}), progress=True)
    with tuner._session() as listeners:
        bench = tuner._bench(listeners)
        model, budget = load(saved, bench.builder.float_model), bench.settings.budget
        listeners.phase("Scoring both models on the holdout")
        score = bench.holdout.score(model)
        listeners.phase("Timing them side by side")
        calls = [bench.settings.caller.bind(m, bench.example) for m in (bench.builder.float_model, model)]
        seconds = interleave(calls, 4.0, (7, 101), settle=manifest["runtime"] != "torch")
    timing = Timing.of(seconds[1], seconds[0])
    verdict, bound, needed = grade(score, budget, 1 - budget.confidence)
    accurate = verdict == "certified" or (verdict == "observed" and not budget.strict)
    fast = 1 / timing.median >= min_speedup
    problems = ["it does not keep the budget"] * (not accurate) + [f"it is below {min_speedup:g}× float"] * (not fast)
    at_most = "" if bound is None else f" (at most {budget.show(bound)})"
    outcome = "Failed: " + " and ".join(problems) if problems else "Passed"
    summary = (
        f"{outcome}. The model runs at {1 / timing.median:.2f}× the "
        f"speed of eager float on {machine.cpu()}; its {bench.scoring.name} drop is {budget.show(score.drop)}{at_most} "
        f"against a budget of {budget.show(budget.limit)}: {verdict}."
    )
    return {
        "passed": not problems,
        "verdict": verdict,
        "drop": score.drop,
        "drop_bound": bound,
        "rows_to_settle": needed,
        "metric": score.metric,
        "float_metric": bench.holdout.metric,
        "speedup": 1 / timing.median,
        "machine": machine.describe(),
        "tuned_on": manifest["machine"],
        "summary": summary,
    }
