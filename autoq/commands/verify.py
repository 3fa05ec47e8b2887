"""`autoq verify`."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from torch import nn

from autoq.config import Config
from autoq.measure.grading import Grade, Holdout
from autoq.measure.rows import unpacked
from autoq.quant import machine
from autoq.quant.builder import size_of
from autoq.report.terminal import listening
from autoq.search.setup import Setup, measuring
from autoq.storage import folder
from autoq.storage.saving import load
from autoq.tasks.job import problem_for

_LEAST_NOISE = 0.05  # by which a latency may be over its limit


def _graded(setup: Setup, model: nn.Module, saved: Path, evidence: Mapping[str, Any] | None) -> tuple[Holdout, Grade]:
    """Rows that the model's search or its verdict used certify nothing new. Its own verdict can be repeated."""
    used, finalists, objection = set[bytes](), 1, None
    if evidence:
        repeats = evidence["finalists"] and evidence["holdout"] == setup.splits.holdout.checksum()
        used = unpacked(evidence["used"]) | (set() if repeats else unpacked(evidence["looked_at"]))
        finalists = evidence["finalists"] if repeats else 1
    elif (report := saved.parent / "result.json").is_file():  # from before a model recorded its rows
        facts = json.loads(report.read_bytes())
        if facts.get("verdict") != "certified" and facts.get("holdout_rows") == setup.splits.holdout.rows:
            objection = "Its run seems to have used these rows without certifying it, so they cannot now."
    holdout = Holdout(setup.holdout(used), used)
    return holdout, holdout.grade(model, finalists, objection)


def check(saved: Path, config: Config, min_speedup: float | None) -> dict[str, Any]:
    manifest, _ = folder.read(saved)
    problem = problem_for(config.model_copy(update={"runtime": "torch"}))
    terms, on_torch = problem.terms, manifest["runtime"] == "torch"
    if min_speedup is None:
        min_speedup = 1.0 if terms.objective == "latency" and not terms.limits.given else 0.0
    with measuring(problem), listening(True, terms.budget) as listener:
        setup = Setup(problem)
        model = load(saved, eager := setup.builder.float_model)
        listener.phase("Scoring both models on the holdout")
        holdout, grade = _graded(setup, model, saved, manifest.get("evidence"))
        listener.phase("Timing them side by side")
        ms, (floats, timing) = setup.workload.race(eager, [eager, model], 6.0, (7, 101), settle=not on_torch)
    main, budget, speedup = grade.findings[0], terms.budget, floats.value / timing.value
    costs = {
        "latency_ms": ms * timing.value,
        "size_mb": (size_of(model) if on_torch else manifest["data"]["bytes"]) / 1e6,
    }
    leeway = {"latency_ms": 1 + max(_LEAST_NOISE, 2 * timing.noise), "size_mb": 1}
    accurate = grade.verdict == "certified" or (grade.verdict == "observed" and not terms.strict)
    problems = ["it does not keep the budget"] * (not accurate) + [f"it is below {min_speedup:g}× float"] * (
        speedup < min_speedup
    )
    problems += [
        f"its {name} is {costs[name]:.3g}, over the limit of {limit:g}"
        for name, limit in terms.limits.given.items()
        if costs[name] > limit * leeway[name]
    ]
    at_most = "" if grade.drop_bound is None else f" (at most {budget.show(grade.drop_bound)})"
    outcome = "Failed: " + " and ".join(problems) if problems else "Passed"
    summary = (
        f"{outcome}. The model runs at {speedup:.2f}× the speed of eager float on {machine.cpu()}, with a "
        f"{setup.workload.statistic} latency of {costs['latency_ms']:.3g} ms; its {main.name} drop is "
        f"{budget.show(main.drop)}{at_most} against a budget of {budget.show(budget.limit)}: {grade.verdict}."
    )
    return costs | {
        "passed": not problems,
        "verdict": grade.verdict,
        "drop": main.drop,
        "drop_bound": grade.drop_bound,
        "rows_to_settle": grade.rows_to_settle,
        "metric": main.metric,
        "float_metric": main.float_metric,
        "checks": [found.to_dict(bound) for found, bound in zip(grade.findings[1:], grade.bounds[1:], strict=True)],
        "speedup": speedup,
        "rows_per_second": 1e3 * setup.workload.rows / (ms * (timing.mean or timing.median)),
        "machine": machine.describe(),
        "tuned_on": manifest["machine"],
        "summary": " ".join(
            [summary, *grade.reasons, *holdout.notes(), *holdout.caveats() * (grade.verdict == "certified")]
        ),
    }
