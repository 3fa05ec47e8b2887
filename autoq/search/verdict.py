"""Judges finalists on the holdout."""

import math
import statistics
import time
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from typing import Any

from torch import nn

from autoq.capture.fused import check_programs
from autoq.errors import InputError, one_line
from autoq.measure import noise
from autoq.measure.goals import MOST_FINALISTS
from autoq.measure.grading import Grade, Holdout
from autoq.measure.workload import SAMPLED_BATCHES
from autoq.quant.choice import is_float
from autoq.search.bench import Bench
from autoq.search.profile.reasons import alternatives, reason
from autoq.search.racing import Race, first_heat, run_race
from autoq.search.ranking import MOST_RIVALS, Ranking
from autoq.search.trial import EARLIER, Trial, rescaled

# The last race may take as long as this many passes of eager float over the workload, within these seconds.
_RACE_PASSES, _LEAST_RACE, _LONGEST_RACE = 250, 0.5, 10.0
# Where that leaves a costly doubt, it goes on for up to this many times as long, and these seconds at most.
_OVERTIME_FACTOR, _LONGEST_OVERTIME = 10, 20.0
_EARLIER_RACE = 1 / 3  # of that time gives as many rounds to an earlier plan, whose only rivals are the float models
_FIRST_LOOK = "first look"  # the study's record of the earlier plan's trial, if that was judged before any search
_DISQUALIFIED = "disqualified"  # and of the earlier plans' trials that may have been chosen on the holdout's rows
_RESERVES = "reserves"  # and of the trials that got the looks which failed finalists had left over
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


def _float_seconds(bench: Bench) -> float:
    """For the whole workload."""
    return bench.baseline.eager_ms / 1e3 * bench.baseline.eager["median"] * len(bench.setup.workload.batches)


def _retiming(bench: Bench) -> float:
    return min(_LONGEST_RACE, _LEAST_RACE + _RACE_PASSES * _float_seconds(bench))


def _most_overtime(bench: Bench) -> float:
    return min(_LONGEST_OVERTIME, _OVERTIME_FACTOR * _retiming(bench))


def _expected_overtime(bench: Bench, trials: Sequence[Trial]) -> float:
    """It is at most half of what the trials took, so that a short run still has time to search."""
    noises = [trial.latency_noise for trial in trials if trial.status != "failed"]
    if bench.setup.terms.objective != "latency" or not noises or statistics.median(noises) <= noise.COSTLY:
        return 0.0
    return min(_most_overtime(bench), sum(trial.seconds for trial in trials) / 2)


def seconds_needed(bench: Bench, holdout: Holdout, trials: Sequence[Trial]) -> float:
    """For the verdict and the report, once the float model has been through the holdout. It errs on the long side."""
    return _seconds_without_overtime(bench, holdout, trials) + _expected_overtime(bench, trials)


def _seconds_without_overtime(bench: Bench, holdout: Holdout, trials: Sequence[Trial]) -> float:
    speedup = max((t.speedup for t in trials if t.status == "complete"), default=1.0)
    one_round = _float_seconds(bench) * (2 + MOST_RIVALS / speedup)
    race = max(1.25 * _retiming(bench), 6 * one_round)  # with the speed-up's heat; or a warm-up and the fewest rounds
    one_look = holdout.reference.seconds / max(1.0, speedup / 2)  # reading rows and scoring them get no faster
    report = 3 + bench.baseline.size_mb / 25  # saving, loading and logging go at about 25 MB a second
    return race + 2 * one_look + report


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


def _planned(bench: Bench) -> tuple[list[int], int]:
    """The trials that can be certified, and into how many shares the confidence is divided for them.

    An earlier plan takes one of the most that there can be, and leaves the others to any search that follows.
    """
    finalists, first = bench.study.get("finalists", []), bench.study.get(_FIRST_LOOK)
    planned, shares = (finalists, max(1, len(finalists))) if first is None else ([first, *finalists], MOST_FINALISTS)
    return [number for number in planned if number not in bench.study.get(_DISQUALIFIED, [])], shares


def disqualify(bench: Bench, trial: Trial) -> None:
    """No later verdict of the study certifies it, unless the study had found or planned it by itself."""
    if trial.origin == EARLIER and trial.number not in _planned(bench)[0]:
        bench.study.set(_DISQUALIFIED, sorted({*bench.study.get(_DISQUALIFIED, []), trial.number}))


def is_disqualified(bench: Bench, trial: Trial) -> bool:
    return trial.number in bench.study.get(_DISQUALIFIED, [])


def _fix_finalists(bench: Bench, finalists: Sequence[Trial]) -> None:
    bench.study.set("finalists", [trial.number for trial in finalists])
    bench.study.set("trials_when_judged", len(bench.study.trials()))


def _too_rough(bench: Bench) -> set[int]:
    """The trials with as much distortion as an earlier plan that failed on the holdout."""
    trials, first = bench.study.trials(), bench.study.get(_FIRST_LOOK)
    if first is None or bench.study.get("finalists") == [first]:
        return set()
    ceiling = next(trial.distortion for trial in trials if trial.number == first)
    return {trial.number for trial in trials if trial.distortion >= ceiling}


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
    model, (planned, shares) = bench.runtimes[trial.runtime].deliver(trial.plan), _planned(bench)
    if why := _wrongly_fused(bench, trial.runtime, model):  # a saved copy would be fused again
        raise InputError(f"trial {trial.number} cannot be delivered: {why}")
    bench.listener.phase(f"Scoring trial {trial.number} on the holdout")
    bench.study.note_look(trial.number, bench.setup.splits.holdout.digests() if holdout.reference.rows else set())
    unplanned = "This look at the holdout was not planned before the first, so it cannot certify."
    return Look(trial, holdout.grade(model, shares, None if trial.number in planned else unplanned)), model


def _outcome(
    bench: Bench, holdout: Holdout, ranking: Ranking, looks: list[Look], look: Look, model: nn.Module
) -> Outcome:
    planned, shares = _planned(bench)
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


def _raced(
    bench: Bench, trials: Sequence[Trial], decides: bool, barred: Collection[int] = (), spare_seconds: float = 0.0
) -> Race:
    """If the race `decides` between trials, it goes on until that is settled among those that are not `barred`."""
    bench.listener.phase("Timing the finalists side by side")
    numbers, seconds = [trial.number for trial in trials], _retiming(bench) if trials else _LEAST_RACE
    if not bench.has_searched:
        seconds *= _EARLIER_RACE
    if decides:
        overtime = min(_most_overtime(bench), spare_seconds)
        return run_race(bench.timer(), lambda race: bench.ranking_by(race).without(barred), numbers, seconds, overtime)
    return first_heat(bench.timer(), numbers, seconds)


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


def _reserves(bench: Bench, ranking: Ranking, looks: Sequence[Look]) -> list[Trial]:
    """They are fixed when they are first needed, so that an extended study keeps the one that it delivered."""
    if not looks or bench.setup.terms.strict:
        return []
    if bench.study.get(_RESERVES) is None:
        planned, spare_looks = _planned(bench)[0], max(0, MOST_FINALISTS - len(looks))
        found = ranking.without(planned).reserves([look.trial for look in looks])
        bench.study.set(_RESERVES, [trial.number for trial in found[:spare_looks]])
    by_number, failed = {trial.number: trial for trial in ranking.complete}, {look.trial.number for look in looks}
    return [by_number[n] for n in bench.study.get(_RESERVES) if n in by_number and n not in failed]


def _joined_by(bench: Bench, race: Race, trials: Sequence[Trial]) -> Race:
    """No trial is delivered on its own short timing."""
    if unraced := [trial for trial in trials if trial.number not in race.trials]:
        heat = _raced(bench, unraced, False)
        bench.keep(race := race.joined_by(heat.gauge_ms, heat.timings))
    return race


def _note_barred(bench: Bench, ranking: Ranking) -> None:
    if ranking.barred:
        bench.listener.note(
            "Stored trials that take one range for a whole batch are not finalists, since a row's answer depends on "
            f"the others: {', '.join(map(str, sorted(ranking.barred)))}. To have one anyway, deliver it by its number."
        )


def is_open_to(bench: Bench, trial: Trial, certifiable: bool) -> bool:
    """Whether an earlier plan's trial would be the study's first look at the holdout, or would repeat that."""
    first, finalists = bench.study.get(_FIRST_LOOK), bench.study.get("finalists")
    if finalists:
        return finalists == [first] == [trial.number] and bench.study.get("trials_when_judged") == len(
            bench.study.trials()
        )
    return first == trial.number or (first is None and not (certifiable and bench.study.get("looks")))


def judge_earlier(
    bench: Bench, holdout: Holdout, trial: Trial, looks: list[Look], certifiable: bool
) -> Outcome | Ranking:
    """Delivers the earlier plan if it passes. If not, gives the ranking by which it failed, and adds to `looks`."""
    ranking = bench.ranking(bench.study.trials())
    if not ranking.is_hopeful(trial):
        return ranking
    race = bench.kept_race()
    if race is None or trial.number not in race.trials:
        race = _raced(bench, [trial], True)
    ranking = bench.ranking_by(race)
    [trial] = _as_ranked(ranking, [trial])
    if ranking.float_is_best:
        outcome = _float_outcome(bench, ranking, [], "the float model is within the limits")
    elif not ranking.is_worthwhile(trial):
        return ranking
    else:
        if certifiable:
            bench.study.set(_FIRST_LOOK, trial.number)
        chosen = _first_within_budget(bench, holdout, ranking, [trial], math.inf, looks, False)
        if chosen is None:
            return ranking
        if certifiable:  # a search that is run later extends a finished study
            _fix_finalists(bench, [trial])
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
    too_rough = _too_rough(bench)
    _note_barred(bench, stored)
    numbers = study.get("finalists", [])
    earlier = [t for number in numbers for t in trials if t.number == number and number not in stored.barred]
    repeated = bool(earlier) and study.get("trials_when_judged") == len(trials)
    rivals = [] if repeated else [trial for trial in stored.without(too_rough).shortlist() if trial not in earlier]
    if (race := bench.kept_race()) is None:
        spare_seconds = deadline - time.monotonic() - _seconds_without_overtime(bench, holdout, trials)
        bench.keep(race := _raced(bench, earlier + rivals, not repeated, too_rough, spare_seconds))
    ranking = bench.ranking_by(race)
    if ranking.float_is_best:
        return _float_outcome(bench, ranking, [], "the float model is within the limits")

    planned = [trial for trial in _as_ranked(ranking, earlier) if ranking.is_worthwhile(trial)]
    candidates = [trial for trial in ranking.complete if trial.number not in too_rough]
    most = MOST_FINALISTS if study.get(_FIRST_LOOK) is None else MOST_FINALISTS - 1
    leaders = [] if repeated else ranking.finalists([t for t in candidates if t.number in race.trials], most)
    if not (planned or leaders):
        leaders = ranking.finalists(candidates, most)
    if leaders and not numbers:
        planned = leaders
        _fix_finalists(bench, planned)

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
    if chosen is None and (reserves := _reserves(bench, ranking, looks)):
        ranking = bench.ranking_by(_joined_by(bench, race, reserves))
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
        race = _raced(bench, quantized, False)
    ranking = bench.ranking_by(race)
    if not quantized:
        outcome = _float_outcome(bench, ranking, [], "the float model was picked")
    else:
        look, model = _look(bench, holdout, ranking, _as_ranked(ranking, quantized)[0])
        outcome = _outcome(bench, holdout, ranking, [look], look, model)
    return replace(outcome, picked=True)
