"""The verdict in words."""

from collections import Counter, defaultdict
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from autoq.measure.goals import Goal
from autoq.measure.grading import Holdout
from autoq.quant.choice import SKIP, Plan
from autoq.search.loop import TIME_UP
from autoq.search.ranking import drops_of
from autoq.search.trial import Trial
from autoq.search.verdict import Look, Outcome

_UNITS = {"latency_ms": "ms", "size_mb": "MB"}


def _verdict_sentence(facts: dict[str, Any], look: Look) -> str:
    main, budget = look.grade.findings[0], look.grade.findings[0].goal.budget
    gain = (
        f"trial {facts['trial']} on {facts['runtime']} runs at {facts['speedup']:.2f}× the speed of eager float "
        f"({facts['speedup_over_best_float']:.2f}× the best float) and takes {facts['size_mb']:.3g} MB "
        f"(float: {facts['float_size_mb']:.3g} MB)"
    )
    where = f" on {facts['holdout_rows']} holdout rows" if main.paired else ""
    drop = f"its {main.name} drop{where} is {budget.show(main.drop)}"
    if look.grade.drop_bound is not None:
        drop += f" (at most {budget.show(look.grade.drop_bound)} with {budget.confidence * 100:g}% confidence)"
    return f"{look.grade.verdict.capitalize()}: {gain}; {drop}, against a budget of {budget.show(budget.limit)}."


def _cost_sentence(facts: dict[str, Any]) -> str:
    workload, limits = facts["workload"], facts["limits"]
    over = f" over {workload['batches']} batches" if workload["batches"] > 1 else ""
    own = f"Its {workload['statistic']} latency{over} is {facts['latency_ms']:.3g} ms"
    if "tokens_per_second" in facts:
        own += (
            f": {facts['first_token_ms']:.3g} ms to the first token, and then {facts['tokens_per_second']:,.0f} tokens "
            f"a second (float: {facts['float_first_token_ms']:.3g} ms and {facts['float_tokens_per_second']:,.0f})"
        )
    else:
        own += f", at {facts['rows_per_second']:,.0f} rows a second"
    kept = [
        f"{'over' if name in facts['broken_limits'] else 'within'} the limit of {limits[name]:g} {_UNITS[name]}"
        for name in limits
    ]
    return f"{own}; it is {' and '.join(kept)}." if kept else f"{own}."


def _check_sentences(look: Look) -> list[str]:
    found = []
    for goal in dict.fromkeys(finding.goal for finding in look.grade.findings[1:]):
        own = sorted((f for f in look.grade.findings if f.goal is goal), key=lambda f: -f.drop)
        drops = ", ".join(goal.budget.show(f.drop) + ("" if f.slice is None else f' for "{f.slice}"') for f in own[:5])
        more = f" and less for {len(own) - 5} more" if len(own) > 5 else ""
        found.append(f"Check of {goal.name}: the drop is {drops}{more}, against {goal.budget.show(goal.budget.limit)}.")
    return found


class _Demand(NamedTuple):
    name: str
    met: Callable[[Trial], bool]
    figure: Callable[[Trial], float]  # the lower, the nearer
    show: Callable[[Trial], str]


def _demands(outcome: Outcome, goals: list[Goal]) -> list[_Demand]:
    ranking, looks = outcome.ranking, {look.trial.number: look for look in outcome.looks}

    def of_goal(place: int, goal: Goal) -> _Demand:
        def drop(trial: Trial) -> float:
            if look := looks.get(trial.number):
                return max(found.drop for found in look.grade.findings if found.goal is goal)
            return drops_of(trial)[min(place, len(trial.checks))][0]

        def met(trial: Trial) -> bool:
            kept = ranking.may_keep(trial)
            return goal.budget.allows(drop(trial)) if trial.number in looks else place < len(kept) and kept[place]

        def show(trial: Trial) -> str:
            return f"a {'holdout' if trial.number in looks else 'validation'} drop of {goal.budget.show(drop(trial))}"

        return _Demand(f"the budget of {goal.budget.show(goal.budget.limit)} for {goal.name}", met, drop, show)

    def of_limit(name: str, limit: float) -> _Demand:
        return _Demand(
            f"the limit of {limit:g} {_UNITS[name]}",
            lambda trial: name not in ranking.broken_limits(trial),
            lambda trial: getattr(trial, name),
            lambda trial: (
                f"{getattr(trial, name):.3g} {_UNITS[name]}" + ", too near to rely on" * (getattr(trial, name) <= limit)
            ),
        )

    def gain(trial: Trial) -> str:
        by_size = ranking.resource == "size_mb"
        return (
            f"{trial.size_mb:.3g} MB" if by_size else f"{ranking.best_float_ms / trial.latency_ms:.2f}× the best float"
        )

    found = [
        *(of_limit(*item) for item in ranking.limits.given.items()),
        *(of_goal(*item) for item in enumerate(goals)),
    ]
    beating = _Demand("the need to improve on float", ranking.beats_float, ranking.cost, gain)
    return found + [beating] * ranking.within_limits(ranking.float_trial)


def _nearest(outcome: Outcome, holdout: Holdout) -> list[str]:
    """For each demand that stood in the way, the trial that came nearest to it while meeting the most others."""
    tried = [trial for trial in outcome.ranking.trials if trial.origin != "float"]
    measured, demands = [t for t in tried if t.status != "failed"], _demands(outcome, list(holdout.reference.goals))
    if not measured:
        return [f"Every trial failed; the first with {tried[0].error}" if tried else "No quantized plan was tried."]
    unmet = {trial.number: [demand for demand in demands if not demand.met(trial)] for trial in measured}
    found = [
        f"Trial {x.trial.number} is not certified, which strict asks for. {' '.join(x.grade.reasons)}".strip()
        for x in outcome.looks
        if x.grade.verdict == "observed"
    ]
    for demand in demands:
        others = {number: len([own for own in missed if own is not demand]) for number, missed in unmet.items()}
        never = all(demand in missed for missed in unmet.values())
        trial = min(measured, key=lambda t, d=demand: (0 if never else others[t.number], d.figure(t)))  # type: ignore[misc]
        if demand in unmet[trial.number]:
            aside = "" if never or others[trial.number] else " together with the rest"
            found.append(f"No plan met {demand.name}{aside}. Nearest: trial {trial.number}, with {demand.show(trial)}.")
    return found


def _recipe_sentences(outcome: Outcome, holdout: Holdout) -> list[str]:
    """What was gained by searching."""
    ranking, budget = outcome.ranking, holdout.reference.goals[0].budget
    missed = {look.trial.number for look in outcome.looks if look.grade.verdict == "missed"}

    def shown(trial: Trial) -> str:
        if trial.status == "failed":
            return "failed"
        kept = trial.status == "complete" and all(ranking.may_keep(trial)) and trial.number not in missed
        state = ", over budget" * (not kept) or ", over a limit" * (not ranking.within_limits(trial))
        size = f", {trial.size_mb:.3g} MB" * (ranking.resource == "size_mb")
        return f"{trial.speedup:.2f}×{size} (drop {budget.show(trial.drop)}{state})"

    recipes = [trial for trial in ranking.trials if trial.origin.startswith("uniform")]
    several = len({trial.runtime for trial in recipes}) > 1
    found = [f"{t.origin.removeprefix('uniform ')}{f' on {t.runtime}' * several} {shown(t)}" for t in recipes]
    found += [f"delivered {shown(outcome.chosen.trial)}"] if outcome.chosen else []
    return [f"Uniform recipes, on the validation rows: {'; '.join(found)}."] * bool(recipes)


def _coverage_sentences(facts: dict[str, Any], plan: Plan) -> list[str]:
    share = facts["coverage"]
    found = [
        f"Quantized: {sum(c != SKIP for c in plan.values())} of {len(plan)} layers, {share['time']:.0%} of the float "
        f"time and {share['bytes']:.0%} of the bytes; {share['int8_work']:.0%} of their multiplications are in int8."
    ]
    return found + _by_reason("In float", plan.reasons)


def _listed(names: list[str]) -> str:
    more = f" and {len(names) - 3} more" if len(names) > 3 else ""
    return ", ".join(name or "the model" for name in names[:3]) + more


def _by_reason(state: str, reasons: Mapping[str, str]) -> list[str]:
    names = defaultdict(list)
    for name, reason in reasons.items():
        names[reason].append(name)
    return [f"{state} because {reason}: {_listed(own)}." for reason, own in names.items()]


def _fusion_sentences(fusion: list[dict[str, Any]]) -> list[str]:
    found, fused = [], [entry for entry in fusion if entry["fused"]]
    if fused:
        calls = sum(entry["native_calls"] for entry in fused)
        between = sum((Counter(entry["between_them"]) for entry in fused), Counter[str]())
        split = f", between which torch runs {_listed([name for name, _ in between.most_common()])}" * bool(between)
        found.append(
            f"Fused: {_listed([e['module'] for e in fused])}, in {calls} native call{'s' * (calls != 1)}{split}."
        )
    return found + _by_reason("Not fused as a whole", {e["module"]: e["reason"] for e in fusion if not e["fused"]})


def _float_sentences(facts: dict[str, Any], outcome: Outcome, holdout: Holdout) -> list[str]:
    """Why the float model is delivered."""
    if outcome.picked:
        return [
            f"Certified: trial {facts['trial']}, the float model, was picked, so nothing is quantized.",
            _cost_sentence(facts),
        ]
    if outcome.ranking.float_is_best:
        return ["Certified: the float model is within the limits, so it is delivered as it is.", _cost_sentence(facts)]
    if facts["search_ended_because"] == TIME_UP:
        return [
            f"Missed: time ran out after {facts['trials']} trials, so the float model is delivered. "
            "To go on, raise the timeout and tune again."
        ]
    if facts["broken_limits"]:
        missed = "no plan keeps every budget and limit"
    else:
        missed = "no plan both improves on float and keeps the budget"
    return [f"Missed: {missed}, so the float model is delivered.", *_nearest(outcome, holdout)]


def sentences_for(facts: dict[str, Any], outcome: Outcome, holdout: Holdout, plan: Plan) -> list[str]:
    """The first is the verdict."""
    recipes = _recipe_sentences(outcome, holdout)
    if (look := outcome.chosen) is None:
        return _float_sentences(facts, outcome, holdout) + recipes
    found = [_verdict_sentence(facts, look), _cost_sentence(facts), *_check_sentences(look), *look.grade.reasons]
    if look.grade.verdict == "certified":
        found += holdout.caveats()
    elif best := outcome.ranking.best([own.trial for own in outcome.looks if own.grade.verdict == "certified"]):
        found.append(f"Trial {best.number} is certified, at {best.speedup:.2f}× eager float.")
    if facts["shape_bounds"]:
        found.append(f"The exported graph takes only inputs with {'; '.join(facts['shape_bounds'])}.")
    return found + _coverage_sentences(facts, plan) + _fusion_sentences(facts["fusion"]) + recipes
