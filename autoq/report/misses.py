"""Why a trial was not delivered: which of its figures failed, and by how much."""

from collections.abc import Sequence
from typing import NamedTuple

from autoq.measure import noise
from autoq.measure.goals import Goal
from autoq.search.ranking import Ranking, drops_of
from autoq.search.trial import Trial
from autoq.search.verdict import Look, Outcome

UNITS = {"latency_ms": "ms", "size_mb": "MB"}
_NEAREST = 3  # trials that a miss describes


class _Shortfall(NamedTuple):
    demand: str
    figure: str  # the trial's own, and how far that is from the demand
    excess: float  # as a share of what was allowed


def _of_limit(trial: Trial, name: str, limit: float) -> _Shortfall:
    value, unit = getattr(trial, name), UNITS[name]
    gap = f"{value - limit:.2g} {unit} over" if value > limit else f"within {noise.NEGLIGIBLE:.1%}, too near to rely on"
    return _Shortfall(f"the limit of {limit:g} {unit}", f"{value:.3g} {unit} ({gap})", value / limit - 1)


def _of_budget(goal: Goal, name: str, rows: str, drop: float) -> _Shortfall:
    show, limit = goal.budget.show, goal.budget.limit
    figure = f"a {rows} drop of {show(drop)}{'' if name == goal.name else f' in {name}'} ({show(drop - limit)} over)"
    return _Shortfall(f"the budget of {show(limit)} for {goal.name}", figure, drop / (limit or 1e-30) - 1)


def _of_float(ranking: Ranking, trial: Trial) -> _Shortfall:
    if ranking.resource == "size_mb":
        figure, excess = f"{trial.size_mb:.3g} MB", trial.size_mb / ranking.float_size_mb - 1
        return _Shortfall("the need to improve on float", f"{figure} (float: {ranking.float_size_mb:.3g} MB)", excess)
    gain, needed = ranking.best_float_ms / trial.latency_ms, 1 + noise.NEGLIGIBLE
    figure = f"{gain:.3f}× the best float's speed ({needed:g}× is the least that counts)"
    return _Shortfall("the need to improve on float", figure, needed / gain - 1)


def _shortfalls(ranking: Ranking, looks: Sequence[Look], goals: Sequence[Goal], trial: Trial) -> list[_Shortfall]:
    found = [_of_limit(trial, name, ranking.limits.given[name]) for name in ranking.broken_limits(trial)]
    look = next((look for look in looks if look.trial.number == trial.number), None)
    if look:
        for goal in goals:
            worst = max((own for own in look.grade.findings if own.goal is goal), key=lambda own: own.drop)
            if not goal.budget.allows(worst.drop):
                found.append(_of_budget(goal, worst.name, "holdout", worst.drop))
        if look.grade.verdict == "observed":
            bound, show = look.grade.drop_bound, goals[0].budget.show
            figure = "no bound on its drop" if bound is None else f"a drop of at most {show(bound)}"
            reasons = "".join(f"; {reason[0].lower()}{reason[1:].rstrip('.')}" for reason in look.grade.reasons)
            found.append(_Shortfall("the need to be certified, which strict asks for", figure + reasons, 0.0))
    else:
        for goal, kept, (drop, _) in zip(goals, ranking.may_keep(trial), drops_of(trial), strict=False):
            if not goal.budget.allows(drop) and (trial.status == "stopped" or not kept):
                found.append(_of_budget(goal, goal.name, "validation", drop))
    if ranking.within_limits(ranking.fastest_float) and not ranking.beats_float(trial):
        found.append(_of_float(ranking, trial))
    return found


def shortfalls(ranking: Ranking, looks: Sequence[Look], goals: Sequence[Goal], number: int) -> list[str]:
    """Each demand that a trial does not meet, with its figure."""
    trial = next(trial for trial in ranking.trials if trial.number == number)
    if trial.status == "failed":
        return [f"it failed with {trial.error}"]
    return [f"it misses {own.demand}, with {own.figure}" for own in _shortfalls(ranking, looks, goals, trial)]


def nearest(outcome: Outcome, goals: Sequence[Goal], cut_short: bool = False) -> list[str]:
    """Each demand that no trial met, unless the search was cut short; and the trials that came nearest to all."""
    ranking = outcome.ranking
    tried = [trial for trial in ranking.trials if trial.origin != "float"]
    unmet = {t.number: _shortfalls(ranking, outcome.looks, goals, t) for t in tried if t.status != "failed"}
    if not unmet:
        return [f"Every trial failed; the first with {tried[0].error}" if tried else "No quantized plan was tried."]
    found = []
    for demand in dict.fromkeys(own.demand for missed in unmet.values() for own in missed):
        failures = [(own, number) for number, missed in unmet.items() for own in missed if own.demand == demand]
        if len(failures) == len(unmet) and not cut_short:
            own, number = min(failures, key=lambda failure: failure[0].excess)
            found.append(f"No plan met {demand}. Nearest: trial {number}, with {own.figure}.")
    looked_at = {look.trial.number for look in outcome.looks}
    failing = [number for number in unmet if unmet[number]]
    failing.sort(key=lambda number: (number not in looked_at, sum(max(own.excess, 0) for own in unmet[number])))
    for number in failing[:_NEAREST]:
        found.append(
            f"Nearest overall: trial {number}; {'; '.join(shortfalls(ranking, outcome.looks, goals, number))}."
        )
    if untried := [str(number) for number in unmet if not unmet[number] and number not in looked_at]:
        found.append(
            f"These trials may keep the budget, but have no result on the holdout: {', '.join(untried)}. "
            "To judge one, deliver it by its number."
        )
    return found


def passed_over(outcome: Outcome, goals: Sequence[Goal]) -> list[str]:
    """Why the trials that look better than the delivered one were not delivered."""
    ranking, delivered = outcome.ranking, outcome.delivered
    looked_at = [look.trial.number for look in outcome.looks]
    found = [
        f"Trial {number} was judged first, but {'; '.join(shortfalls(ranking, outcome.looks, goals, number))}."
        for number in looked_at[: looked_at.index(delivered.number)]
        if shortfalls(ranking, outcome.looks, goals, number)
    ]
    others = [t for t in ranking.complete if t.number not in looked_at and ranking.is_hopeful(t)]
    best = min(filter(ranking.is_worthwhile, others), key=ranking.cost, default=None)
    if ranking.objective == "accuracy" or best is None or ranking.cost(best) >= ranking.cost(delivered):
        return found
    gain = 1 - ranking.cost(best) / ranking.cost(delivered)
    why = "which is too little to matter" if gain <= noise.NEGLIGIBLE else "but it was not among the finalists"
    found.append(
        f"Trial {best.number} takes {gain:.1%} less {'space' if ranking.resource == 'size_mb' else 'time'}, {why}. "
        f"It has {best.size_mb:.3g} MB and a distortion of {best.distortion:.2g}, "
        f"against {delivered.size_mb:.3g} MB and {delivered.distortion:.2g}."
    )
    return found
