"""Judges finalists on the holdout."""

import time
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from torch import nn

from autoq.errors import one_line
from autoq.measure.grading import Grade, Holdout
from autoq.measure.rows import packed
from autoq.quant.choice import is_float
from autoq.search.bench import Bench
from autoq.search.ranking import Ranking
from autoq.search.trial import Trial, rescaled

_RETIMING = 15.0


@dataclass(frozen=True)
class Look:
    """One trial's result on the holdout."""

    trial: Trial
    grade: Grade


@dataclass(frozen=True)
class Outcome:
    ranking: Ranking  # on the last timing, by which everything was decided
    looks: list[Look]
    chosen: Look | None  # None if the float model is delivered
    model: nn.Module
    evidence: dict[str, Any] | None = None


def _float_seconds(bench: Bench) -> float:
    """For the whole workload."""
    return bench.baseline.eager_ms / 1e3 * bench.baseline.eager["median"] * len(bench.setup.workload.batches)


def _retiming(bench: Bench) -> float:
    return min(_RETIMING, 0.5 + 100 * _float_seconds(bench))


def seconds_needed(bench: Bench, holdout: Holdout, trials: Sequence[Trial]) -> float:
    """For the verdict and the report, once the float model has been through the holdout."""
    speedup = max((t.speedup for t in trials if t.status == "complete"), default=1.0)
    one_round = _float_seconds(bench) * (2 + 6 / speedup)
    one_look = holdout.reference.seconds / max(1.0, 0.6 * speedup)
    return 2 * one_look + max(_retiming(bench), 7 * one_round) + 3 + bench.baseline.size_mb / 25


def _compiled(bench: Bench, trial: Trial) -> Trial:
    """The trial with torch.compile, if that works and is faster."""
    bench.listener.phase(f"Compiling trial {trial.number}")
    plan, runtime = replace(trial.plan, options={**trial.plan.options, "compile": True}), bench.runtimes["torch"]
    try:
        ratio = bench.time_ratio(runtime.build(plan), runtime.build(trial.plan), _retiming(bench))
    except Exception as error:
        bench.listener.note(f"The model is delivered uncompiled: torch.compile failed ({one_line(error)}).")
        return trial
    if ratio < 1:
        return replace(rescaled(trial, ratio), plan=plan, speedup=trial.speedup / ratio)
    bench.listener.note(f"Trial {trial.number} is not compiled: torch.compile did not make it faster.")
    return trial


def _look(bench: Bench, holdout: Holdout, trial: Trial) -> tuple[Look, nn.Module]:
    """Only the first finalists that a study fixed can be certified, and they share the confidence."""
    if bench.setup.terms.compile and trial.runtime == "torch":
        trial = _compiled(bench, trial)
    model, planned = bench.runtimes[trial.runtime].deliver(trial.plan), bench.study.get("finalists", [])
    bench.listener.phase(f"Scoring trial {trial.number} on the holdout")
    bench.study.note_look(trial.number, bench.setup.splits.holdout.digests() if holdout.reference.rows else set())
    unplanned = "This look at the holdout was not planned before the first, so it cannot certify."
    return Look(
        trial, holdout.grade(model, max(1, len(planned)), None if trial.number in planned else unplanned)
    ), model


def _outcome(
    bench: Bench, holdout: Holdout, ranking: Ranking, looks: list[Look], look: Look, model: nn.Module
) -> Outcome:
    splits, planned = bench.setup.splits, bench.study.get("finalists", [])
    evidence = {
        "used": packed({*splits.searched(), *holdout.looked_at}),
        "looked_at": packed(splits.holdout.digests() if holdout.reference.rows else ()),
        "holdout": splits.holdout.checksum(),
        "finalists": len(planned) if look.trial.number in planned else None,
    }
    trials = [look.trial if trial.number == look.trial.number else trial for trial in ranking.trials]
    return Outcome(replace(ranking, trials=trials), looks, look, model, evidence)


def _float_outcome(bench: Bench, ranking: Ranking, looks: list[Look], reason: str) -> Outcome:
    reasons = dict.fromkeys(bench.setup.builder.layers, reason) | next(iter(bench.spaces.values())).reasons
    return Outcome(ranking, looks, None, bench.setup.builder.build(replace(bench.float_plan(), reasons=reasons)))


def _retimed(bench: Bench, trials: Sequence[Trial]) -> tuple[Ranking, list[Trial]]:
    bench.listener.phase("Timing the finalists side by side")
    ranking = bench.retime(trials, _retiming(bench) if trials else 1.0)
    newer = {trial.number: trial for trial in ranking.trials}
    return ranking, [newer[trial.number] for trial in trials]


def judge(bench: Bench, holdout: Holdout, deadline: float) -> Outcome:
    """Delivers the best finalist within the budgets. Later ones are scored only until one is certified."""
    study, trials, strict = bench.study, bench.study.trials(), bench.setup.terms.strict
    planned = [trial for number in study.get("finalists", []) for trial in trials if trial.number == number]
    repeated = bool(planned) and study.get("trials_when_judged") == len(trials)
    fresh = [] if repeated else [trial for trial in bench.ranking(trials).shortlist() if trial not in planned]
    ranking, again = _retimed(bench, planned + fresh)
    if ranking.float_is_best:
        return _float_outcome(bench, ranking, [], "the float model is within the limits")
    finalists = [] if repeated else ranking.finalists(among=again)
    finalists += [t for t in again[: len(planned)] if ranking.is_worthwhile(t) and t not in finalists]
    finalists = finalists or ranking.finalists()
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
            look, model = _look(bench, holdout, trial)
        except Exception as error:
            bench.listener.note(f"Trial {trial.number} failed on the holdout ({one_line(error)}).")
            continue
        looks.append(look)
        took, verdict = time.monotonic() - start, look.grade.verdict
        if not chosen and (verdict == "certified" or (verdict == "observed" and not strict)):
            chosen = look, model
        if verdict == "certified" or (chosen and holdout.obstacles):
            break
    if chosen is None:
        return _float_outcome(bench, ranking, looks, "no plan that improves on float kept the budget")
    return _outcome(bench, holdout, ranking, looks, *chosen)


def judge_one(bench: Bench, holdout: Holdout, trial: Trial) -> Outcome:
    """Delivers the trial that the user picked, whatever its verdict."""
    if is_float(trial.plan):
        return _float_outcome(bench, bench.ranking(bench.study.trials()), [], "the float model was picked")
    ranking, (trial,) = _retimed(bench, [trial])
    look, model = _look(bench, holdout, trial)
    return _outcome(bench, holdout, ranking, [look], look, model)
