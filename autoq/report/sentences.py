"""The verdict in words."""

import math
from collections import Counter, defaultdict
from collections.abc import Mapping
from typing import Any

from autoq.measure import noise
from autoq.measure.grading import Holdout
from autoq.quant.choice import SKIP, Plan
from autoq.report.misses import UNITS, nearest, passed_over
from autoq.report.text import is_about_size
from autoq.search.loop import TIME_UP
from autoq.search.trial import Trial
from autoq.search.verdict import Look, Outcome

_NAMED_LAYERS = 3  # in one sentence. The table of layers has them all.
_NOISY = 0.1  # a speed-up that is known less well than this is said to be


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
    if workload["workers"] > 1:
        over += f" with {workload['workers']} callers at once"
    own = f"Its {workload['statistic']} latency{over} is {facts['latency_ms']:.3g} ms"
    if "tokens_per_second" in facts:
        own += (
            f": {facts['first_token_ms']:.3g} ms to the first token, and then {facts['tokens_per_second']:,.0f} tokens "
            f"a second (float: {facts['float_first_token_ms']:.3g} ms and {facts['float_tokens_per_second']:,.0f})"
        )
    else:
        own += f", at {facts['rows_per_second']:,.0f} rows a second"
    kept = [
        f"{'over' if name in facts['broken_limits'] else 'within'} the limit of {limits[name]:g} {UNITS[name]}"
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
    found.append(f"best float {ranking.fastest_float.speedup:.2f}×")
    found += [f"delivered {shown(outcome.chosen.trial)}"] if outcome.chosen else []
    return [f"Uniform recipes, on the validation rows: {'; '.join(found)}."] * bool(recipes)


def _coverage_sentences(facts: dict[str, Any], plan: Plan) -> list[str]:
    share = facts["coverage"]
    found = [
        f"Quantized: {sum(c != SKIP for c in plan.values())} of {len(plan)} layers, {share['time']:.0%} of the float "
        f"time and {share['bytes']:.0%} of the bytes; {share['int8_work']:.0%} of their multiplications are in int8."
    ]
    optional = facts["float_layers"]  # those that could be quantized, the largest saving first
    named, rest = optional[:_NAMED_LAYERS], optional[_NAMED_LAYERS:]
    found += [f"In float: {own['layer'] or 'the model'}, because {plan.reasons[own['layer']]}." for own in named]
    unit = "MB" if is_about_size(facts) else "ms"
    if saving := [own for own in rest if own["saved"] > 0]:
        found.append(
            f"In float too: {_listed([own['layer'] for own in saving])}, which together would save "
            f"{sum(own['saved'] for own in saving):.2g} {unit} and add a distortion of "
            f"{sum(own['distortion'] for own in saving):.2g}."
        )
    if losing := [own for own in rest if own["saved"] <= 0]:
        found.append(
            f"In float too: {_listed([own['layer'] for own in losing])}, which together would take "
            f"{-sum(own['saved'] for own in losing):z.2g} {unit} more if quantized."
        )
    explained = {own["layer"] for own in optional}
    return found + _by_reason("In float", {name: why for name, why in plan.reasons.items() if name not in explained})


def _fragility_sentences(facts: dict[str, Any]) -> list[str]:
    found = []
    for own in facts["fragile_layers"]:
        cause = f", from its {own['cause']}" if own["cause"] else ""
        if own["cause"] == "activations":
            cause += f" (its weights alone give {own['weights_distortion']:.2g})"
        found.append(f"{own['layer'] or 'the model'} {own['distortion']:.2g}{cause}")
    if not found:
        return []
    return [f"Most fragile, by the distortion of each layer's best int8 choice: {'; '.join(found)}."]


def _noise_sentences(outcome: Outcome) -> list[str]:
    doubt = noise.SETTLED * math.hypot(outcome.delivered.latency_noise, outcome.ranking.float_trial.latency_noise)
    if not doubt > _NOISY:
        return []
    return [f"The timings were noisy, so the speed-up is known only to within a factor of {math.exp(doubt):.2f}."]


def _listed(names: list[str]) -> str:
    more = f" and {len(names) - _NAMED_LAYERS} more" if len(names) > _NAMED_LAYERS else ""
    return ", ".join(name or "the model" for name in names[:_NAMED_LAYERS]) + more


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
            "To go on, raise the timeout and tune again.",
            *nearest(outcome, holdout.reference.goals, cut_short=True),
        ]
    if facts["broken_limits"]:
        missed = "no plan keeps every budget and limit"
    else:
        missed = "no plan both improves on float and keeps the budget"
    return [f"Missed: {missed}, so the float model is delivered.", *nearest(outcome, holdout.reference.goals)]


def sentences_for(facts: dict[str, Any], outcome: Outcome, holdout: Holdout, plan: Plan) -> list[str]:
    """The first is the verdict."""
    recipes = _fragility_sentences(facts) + _recipe_sentences(outcome, holdout)
    if (look := outcome.chosen) is None:
        return _float_sentences(facts, outcome, holdout) + recipes
    found = [_verdict_sentence(facts, look), _cost_sentence(facts), *_check_sentences(look), *look.grade.reasons]
    if look.grade.verdict == "certified":
        found += holdout.caveats()
    elif best := outcome.ranking.best([own.trial for own in outcome.looks if own.grade.verdict == "certified"]):
        found.append(f"Trial {best.number} is certified, at {best.speedup:.2f}× eager float.")
    if outcome.before_searching:
        found.append("The earlier plan passed, so there was no search.")
    elif not outcome.picked:
        found += passed_over(outcome, holdout.reference.goals)
    found += _noise_sentences(outcome)
    if facts["shape_bounds"]:
        found.append(f"The exported graph takes only inputs with {'; '.join(facts['shape_bounds'])}.")
    return found + _coverage_sentences(facts, plan) + _fusion_sentences(facts["fusion"]) + recipes
