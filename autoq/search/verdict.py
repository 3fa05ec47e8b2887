"""Judges finalists on the holdout."""

import math
import time
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from torch import nn

from autoq.capture.fused import check_programs
from autoq.errors import InputError, one_line
from autoq.measure.grading import Grade, Holdout
from autoq.measure.workload import SAMPLED_BATCHES
from autoq.quant.choice import is_float
from autoq.search.bench import Bench
from autoq.search.final_race import final_race, joined_race, race_seconds, spare_seconds
from autoq.search.looks import (
    fix_finalists,
    fix_first_look,
    fixed_reserves,
    most_finalists,
    planned_looks,
    too_rough_trials,
)
from autoq.search.profile.reasons import alternatives, reason
from autoq.search.ranking import Ranking
from autoq.search.trial import Trial, rescaled

_CHECKED_TOKENS = 4  # of a workload that generates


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
    evidence: dict[str, Any]  # what the saved model keeps for `verify`
    picked: bool = False  # by the user, and not by the search
    before_searching: bool = False  # the earlier plan passed, so there was no search

    @property
    def delivered(self) -> Trial:
        return self.chosen.trial if self.chosen else self.ranking.fastest_float


def _compiled(bench: Bench, trial: Trial) -> Trial:
    """The trial with torch.compile, if that works and is faster."""
    bench.listener.phase(f"Compiling trial {trial.number}")
    plan, runtime = replace(trial.plan, options={**trial.plan.options, "compile": True}), bench.runtimes["torch"]
    try:
        ratio = bench.time_ratio(runtime.build(plan), runtime.build(trial.plan), race_seconds(bench))
    except Exception as error:
        bench.listener.note(f"The model is delivered uncompiled: torch.compile failed ({one_line(error)}).")
        return trial
    if ratio < 1:
        return replace(rescaled(trial, ratio), plan=plan, speedup=trial.speedup / ratio)
    bench.listener.note(f"Trial {trial.number} is not compiled: torch.compile did not make it faster.")
    return trial


def _wrongly_fused(bench: Bench, runtime: str, model: nn.Module) -> str | None:
    """Compares the model's programs with its own code, on the workload and on a validation batch."""
    if not bench.runtimes[runtime].fuses:
        return None
    setup, workload = bench.setup, bench.setup.workload.cut_to(_CHECKED_TOKENS)

    def run() -> None:
        for batch in workload.batches[:SAMPLED_BATCHES]:
            workload.caller(model, batch)
        setup.caller(model, setup.splits.first)

    failed = check_programs(model, run)
    return f"fusing {', '.join(name or 'the model' for name in failed)} changed its output" if failed else None


def _explained(bench: Bench, ranking: Ranking, trial: Trial) -> Trial:
    """With figures for each layer that it leaves in float."""
    if not bench.has_searched:
        return trial
    found = alternatives(bench.profile(trial.runtime), trial, ranking.resource)
    reasons = {name: reason(own, trial, ranking) for name, own in found.items()}
    return replace(trial, plan=replace(trial.plan, reasons={**trial.plan.reasons, **reasons}))


def _look(bench: Bench, holdout: Holdout, ranking: Ranking, trial: Trial) -> tuple[Look, nn.Module]:
    """Only the first finalists that a study fixed can be certified, and they share the confidence."""
    trial = _explained(bench, ranking, trial)
    if bench.setup.terms.compile and trial.runtime == "torch":
        trial = _compiled(bench, trial)
    model, (planned, shares) = bench.runtimes[trial.runtime].deliver(trial.plan), planned_looks(bench)
    if why := _wrongly_fused(bench, trial.runtime, model):  # a saved copy would be fused again
        raise InputError(f"trial {trial.number} cannot be delivered: {why}")
    bench.listener.phase(f"Scoring trial {trial.number} on the holdout")
    bench.study.note_look(trial.number, bench.setup.splits.holdout.digests() if holdout.reference.rows else set())
    unplanned = "This look at the holdout was not planned before the first, so it cannot certify."
    return Look(trial, holdout.grade(model, shares, None if trial.number in planned else unplanned)), model


def _outcome(
    bench: Bench, holdout: Holdout, ranking: Ranking, looks: list[Look], look: Look, model: nn.Module
) -> Outcome:
    planned, shares = planned_looks(bench)
    # The saved model does not say which rows were left out, so with them it must not earn more than it did without.
    repeatable = look.trial.number in planned and (look.grade.verdict == "certified" or not holdout.looked_at)
    evidence = bench.setup.origin | {"finalists": shares if repeatable else None}
    trials = [look.trial if trial.number == look.trial.number else trial for trial in ranking.trials]
    return Outcome(replace(ranking, trials=trials), looks, look, model, evidence)


def _float_outcome(bench: Bench, ranking: Ranking, looks: list[Look], reason: str) -> Outcome:
    """Delivers the float model that the plans had to beat."""
    trial = ranking.fastest_float
    reasons = dict.fromkeys(bench.setup.builder.layers, reason) | bench.spaces[trial.runtime].reasons
    model = bench.runtimes[trial.runtime].deliver(replace(trial.plan, reasons=reasons))
    if trial.plan.options.get("fused_float") and (why := _wrongly_fused(bench, trial.runtime, model)):
        bench.listener.note(f"The float model is delivered unfused: {why}.")
        eager = replace(ranking.float_trial, plan=bench.float_plan())
        return _float_outcome(bench, replace(ranking, timed_float=eager), looks, reason)
    return Outcome(ranking, looks, None, model, bench.setup.origin | {"finalists": 1})


def _as_ranked(ranking: Ranking, trials: Sequence[Trial]) -> list[Trial]:
    by_number = {trial.number: trial for trial in ranking.trials}
    return [by_number[trial.number] for trial in trials]


def _ranked_looks(ranking: Ranking, looks: Sequence[Look]) -> list[Look]:
    return [replace(look, trial=_as_ranked(ranking, [look.trial])[0]) for look in looks]


def _first_within_budget(
    bench: Bench,
    holdout: Holdout,
    ranking: Ranking,
    finalists: Sequence[Trial],
    deadline: float,
    looks: list[Look],
    seek_certified: bool,
) -> tuple[Look, nn.Module] | None:
    """Adds to `looks`. With `seek_certified`, later finalists are scored too, until one is certified."""
    chosen, took = None, 0.0
    for trial in finalists:
        if chosen and time.monotonic() + took > deadline:
            bench.listener.note("There was no time to score the more cautious finalists on the holdout.")
            break
        start = time.monotonic()
        try:
            look, model = _look(bench, holdout, ranking, trial)
        except Exception as error:
            bench.listener.note(f"Trial {trial.number} failed on the holdout ({one_line(error)}).")
            continue
        looks.append(look)
        took, verdict = time.monotonic() - start, look.grade.verdict
        if not chosen and (verdict == "certified" or (verdict == "observed" and not bench.setup.terms.strict)):
            chosen = look, model
        if verdict == "certified" or (chosen and not seek_certified):
            break
    return chosen


def _note_barred(bench: Bench, ranking: Ranking) -> None:
    if ranking.barred:
        bench.listener.note(
            "Stored trials that take one range for a whole batch are not finalists, since a row's answer depends on "
            f"the others: {', '.join(map(str, sorted(ranking.barred)))}. To have one anyway, deliver it by its number."
        )


def judge_earlier(
    bench: Bench, holdout: Holdout, trial: Trial, looks: list[Look], certifiable: bool
) -> Outcome | Ranking:
    """Delivers the earlier plan if it passes. If not, gives the ranking by which it failed, and adds to `looks`."""
    ranking = bench.ranking(bench.study.trials())
    if not ranking.is_hopeful(trial):
        return ranking
    race = bench.kept_race()
    if race is None or trial.number not in race.trials:
        race = final_race(bench, [trial], True)
    ranking = bench.ranking_by(race)
    [trial] = _as_ranked(ranking, [trial])
    if ranking.float_is_best:
        outcome = _float_outcome(bench, ranking, [], "the float model is within the limits")
    elif not ranking.is_worthwhile(trial):
        return ranking
    else:
        if certifiable:
            fix_first_look(bench, trial)
        chosen = _first_within_budget(bench, holdout, ranking, [trial], math.inf, looks, False)
        if chosen is None:
            return ranking
        if certifiable:  # a search that is run later extends a finished study
            fix_finalists(bench, [trial])
        outcome = _outcome(bench, holdout, ranking, looks, *chosen)
    bench.keep(race)
    return replace(outcome, before_searching=True)


def judge(bench: Bench, holdout: Holdout, deadline: float, failed: Sequence[Look] = ()) -> Outcome:
    """Delivers the best finalist within the budgets. `failed` is any look at an earlier plan.

    The finalists are planned before the holdout is first scored, and only they can be certified. A trial that an
    extended search finds later can take the place of one that is observed, but not of one that is certified.
    """
    study, trials = bench.study, bench.study.trials()
    stored = bench.ranking(trials)
    too_rough = too_rough_trials(bench)
    _note_barred(bench, stored)
    numbers = study.get("finalists", [])
    earlier = [t for number in numbers for t in trials if t.number == number and number not in stored.barred]
    repeated = bool(earlier) and study.get("trials_when_judged") == len(trials)
    rivals = [] if repeated else [trial for trial in stored.without(too_rough).shortlist() if trial not in earlier]
    if (race := bench.kept_race()) is None:
        overtime = spare_seconds(bench, holdout, trials, deadline)
        bench.keep(race := final_race(bench, earlier + rivals, not repeated, too_rough, overtime))
    ranking = bench.ranking_by(race)
    if ranking.float_is_best:
        return _float_outcome(bench, ranking, [], "the float model is within the limits")

    planned = [trial for trial in _as_ranked(ranking, earlier) if ranking.is_worthwhile(trial)]
    candidates = [trial for trial in ranking.complete if trial.number not in too_rough]
    most = most_finalists(bench)
    leaders = [] if repeated else ranking.finalists([t for t in candidates if t.number in race.trials], most)
    if not (planned or leaders):
        leaders = ranking.finalists(candidates, most)
    if leaders and not numbers:
        planned = leaders
        fix_finalists(bench, planned)

    looks = _ranked_looks(ranking, failed)
    chosen = _first_within_budget(bench, holdout, ranking, planned, deadline, looks, not holdout.obstacles)
    latecomers = [trial for trial in leaders if trial not in planned]
    if chosen:
        latecomers = [trial for trial in latecomers if ranking.best([chosen[0].trial, trial]) is trial]
    if latecomers and (bench.setup.terms.strict or (chosen and chosen[0].grade.verdict == "certified")):
        bench.listener.note(
            f"Trial {latecomers[0].number} looks better, at {latecomers[0].speedup:.2f}× eager float and "
            f"{latecomers[0].size_mb:.3g} MB, but it came after the holdout was scored, and so cannot be certified "
            "on it. To have it, deliver it by its number, and verify it on fresh rows."
        )
    else:
        chosen = _first_within_budget(bench, holdout, ranking, latecomers, deadline, looks, False) or chosen
    if chosen is None and (reserves := fixed_reserves(bench, ranking, [look.trial for look in looks])):
        ranking = bench.ranking_by(joined_race(bench, race, reserves))
        looks = _ranked_looks(ranking, looks)
        reserves = [trial for trial in _as_ranked(ranking, reserves) if ranking.is_worthwhile(trial)]
        chosen = _first_within_budget(bench, holdout, ranking, reserves, deadline, looks, False)
    if chosen is None:
        return _float_outcome(bench, ranking, looks, "no plan that improves on float kept the budget")
    return _outcome(bench, holdout, ranking, looks, *chosen)


def judge_one(bench: Bench, holdout: Holdout, trial: Trial) -> Outcome:
    """Delivers the trial that the user picked, whatever its verdict."""
    quantized = [] if is_float(trial.plan) else [trial]
    race = bench.kept_race()
    if race is None or (quantized and trial.number not in race.trials):
        race = final_race(bench, quantized, False)
    ranking = bench.ranking_by(race)
    if not quantized:
        outcome = _float_outcome(bench, ranking, [], "the float model was picked")
    else:
        look, model = _look(bench, holdout, ranking, _as_ranked(ranking, quantized)[0])
        outcome = _outcome(bench, holdout, ranking, [look], look, model)
    return replace(outcome, picked=True)
