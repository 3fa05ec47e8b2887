"""Judges finalists on the holdout, and checks the model that is handed over."""

import math
import tempfile
import time
from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
from torch import nn

from autoq.errors import one_line
from autoq.measure.budget import Budget
from autoq.measure.reference import Score
from autoq.quant.batches import tensors_in
from autoq.quant.choice import is_float
from autoq.quant.storage.saving import load, save
from autoq.search.bench import Bench
from autoq.search.ranking import MOST_FINALISTS, Ranking
from autoq.search.trial import Trial

_RETIMING = 15.0


@dataclass(frozen=True)
class Look:
    """One trial's result on the holdout."""

    trial: Trial
    verdict: str  # "missed" here means over the budget
    metric: float
    drop: float
    drop_bound: float | None
    rows_to_settle: int | None
    planned: bool


@dataclass(frozen=True)
class Outcome:
    ranking: Ranking
    best_float_ms: float
    looks: list[Look]
    chosen: Look | None  # None if the float model is delivered
    model: nn.Module


def seconds_needed(bench: Bench, trials: Sequence[Trial]) -> float:
    """For the verdict and the report, once the float model has been through the holdout."""
    speedup = max((t.speedup for t in trials if t.status == "complete"), default=1.0)
    one_look = bench.holdout.seconds / max(1.0, 0.6 * speedup) + (
        bench.validation.seconds if bench.scoring.evaluate else 0
    )
    retiming = max(_retiming(bench), 7 * bench.baseline["eager_ms"] / 1e3 * (2 + 6 / speedup))
    return 2 * one_look + retiming + 3 + bench.baseline["size_mb"] / 25


def _retiming(bench: Bench) -> float:
    return min(_RETIMING, 0.5 + bench.baseline["eager_ms"] / 10)


def too_small(bench: Bench) -> str | None:
    """Says so if even a plan that changed no row could not be certified."""
    budget = bench.settings.budget
    if bench.scoring.evaluate:
        return None
    unchanged, risk = bench.holdout.unchanged(), (1 - budget.confidence) / MOST_FINALISTS
    if budget.allows(unchanged.upper(risk)):
        return None
    needed = unchanged.rows_to_settle(risk)
    advice = f"that takes at least {needed} rows" if needed else "no number of rows can certify this budget"
    return f"The holdout's {unchanged.size} rows are too few to certify any plan: {advice}."


def grade(score: Score, budget: Budget, risk: float) -> tuple[str, float | None, int | None]:
    """The verdict, the drop's upper bound, and the rows that would settle an observed drop."""
    bound = score.paired.upper(risk) if score.paired else None
    if not budget.allows(score.drop):
        return "missed", bound, None
    if bound is not None and budget.allows(bound):
        return "certified", bound, None
    return "observed", bound, score.paired.rows_to_settle(risk) if score.paired else None


def _look(bench: Bench, trial: Trial, model: nn.Module) -> Look:
    """Only the first finalists that a study fixed can be certified, and they share the confidence."""
    budget, planned = bench.settings.budget, bench.study.get("finalists", [])
    bench.listener.phase(f"Scoring trial {trial.number} on the holdout")
    bench.study.set("looks", [*bench.study.get("looks", []), trial.number])
    score = bench.holdout.score(model)
    verdict, bound, needed = grade(score, budget, (1 - budget.confidence) / max(1, len(planned)))
    if verdict == "certified" and trial.number not in planned:
        verdict = "observed"
    return Look(trial, verdict, score.metric, score.drop, bound, needed, trial.number in planned)


def _compiled(bench: Bench, trial: Trial) -> Trial:
    """The trial with torch.compile, if that works and is faster."""
    bench.listener.phase(f"Compiling trial {trial.number}")
    twin = replace(trial, plan=replace(trial.plan, options={**trial.plan.options, "compile": True}))
    try:
        (plain, twin), _ = bench.retime([trial, twin], _retiming(bench))
    except Exception as error:
        bench.listener.note(f"The model is delivered uncompiled: torch.compile failed ({one_line(error)}).")
        return trial
    if twin.latency_ms < plain.latency_ms:
        return twin
    bench.listener.note(f"Trial {trial.number} is not compiled: torch.compile did not make it faster.")
    return trial


def _shipped(bench: Bench, trial: Trial) -> tuple[Trial, nn.Module]:
    if bench.settings.compile and trial.runtime == "torch":
        trial = _compiled(bench, trial)
    return trial, bench.runtimes[trial.runtime].deliver(trial.plan)


def _float_outcome(bench: Bench, ranking: Ranking, best_float_ms: float, looks: list[Look]) -> Outcome:
    reasons = dict.fromkeys(bench.builder.layers, "no plan that improves on float kept the budget")
    reasons |= next(iter(bench.spaces.values())).reasons
    return Outcome(
        ranking, best_float_ms, looks, None, bench.builder.build(replace(bench.float_plan(), reasons=reasons))
    )


def _retimed(bench: Bench, trials: Sequence[Trial]) -> tuple[Ranking, list[Trial], float]:
    """The standings with `trials` timed again, those trials, and the best float's milliseconds."""
    bench.listener.phase("Timing the finalists side by side")
    again, best_float_ms = bench.retime(trials, _retiming(bench)) if trials else ([], bench.baseline["best_ms"])
    newer = {trial.number: trial for trial in again}
    return bench.ranking([newer.get(t.number, t) for t in bench.study.trials()], best_float_ms), again, best_float_ms


def judge(bench: Bench, deadline: float) -> Outcome:
    """Delivers the best finalist within the budget. Later ones are scored only until one is certified."""
    study, trials = bench.study, bench.study.trials()
    planned = [trial for number in study.get("finalists", []) for trial in trials if trial.number == number]
    repeated = bool(planned) and study.get("trials_when_judged") == len(trials)
    fresh = [] if repeated else [trial for trial in bench.ranking(trials).shortlist() if trial not in planned]
    ranking, again, best_float_ms = _retimed(bench, planned + fresh)
    finalists = [] if repeated else ranking.finalists(among=again)
    finalists += [t for t in again[: len(planned)] if ranking.beats_float(t) and t not in finalists]
    if finalists and not planned:
        study.set("finalists", [trial.number for trial in finalists])
        study.set("trials_when_judged", len(trials))
    looks: list[Look] = []
    chosen, took = None, 0.0
    for trial in finalists:
        if chosen and time.monotonic() + took > deadline:
            bench.listener.note("There was no time to score the more cautious finalists on the holdout.")
            break
        start = time.monotonic()
        try:
            trial, model = _shipped(bench, trial)
            looks.append(_look(bench, trial, model))
        except Exception as error:
            bench.listener.note(f"Trial {trial.number} failed on the holdout ({one_line(error)}).")
            continue
        took, verdict = time.monotonic() - start, looks[-1].verdict
        if not chosen and (verdict == "certified" or (verdict == "observed" and not bench.settings.budget.strict)):
            chosen = looks[-1], model
        if verdict == "certified" or (chosen and (bench.scoring.evaluate or too_small(bench))):
            break
    if chosen is None:
        return _float_outcome(bench, ranking, best_float_ms, looks)
    return Outcome(ranking, best_float_ms, looks, *chosen)


def judge_one(bench: Bench, trial: Trial) -> Outcome:
    """Delivers the trial that the user picked, whatever its verdict."""
    if is_float(trial.plan):
        return _float_outcome(bench, bench.ranking(bench.study.trials()), bench.baseline["best_ms"], [])
    ranking, (trial,), best_float_ms = _retimed(bench, [trial])
    trial, model = _shipped(bench, trial)
    look = _look(bench, trial, model)
    return Outcome(ranking, best_float_ms, [look], look, model)


@torch.no_grad()
def check_reload(bench: Bench, model: nn.Module) -> None:
    bench.listener.phase("Saving and reloading")
    with tempfile.TemporaryDirectory() as folder:
        save(model, folder)
        loaded = load(folder, bench.builder.float_model)
    for batch in bench.example, bench.splits.first:
        outputs = []
        for candidate in model, loaded:
            torch.default_generator.manual_seed(0)  # some models sample even in eval mode
            outputs.append(list(tensors_in(bench.settings.caller(candidate, batch))))
        for a, b in zip(*outputs, strict=True):
            if a.shape != b.shape or not a.nan_to_num(math.pi).equal(b.nan_to_num(math.pi)):
                raise RuntimeError("the saved model does not give the tuned model's outputs; please report this")
