"""Turns a judged search into a Result: tables, figures and the verdict in words."""

from collections import Counter, defaultdict
from collections.abc import Callable, Mapping
from dataclasses import asdict
from typing import Any

import pandas as pd

from autoq.measure.budget import Budget
from autoq.quant import machine
from autoq.quant.builder import plan_of
from autoq.quant.choice import INT8_MODES, SKIP, Plan
from autoq.quant.fusion.report import fusion_of
from autoq.report.result import Result
from autoq.search.bench import Bench
from autoq.search.trial import Trial, figures
from autoq.search.verdict import Look, Outcome


def quantized_layers(trial: Trial) -> int:
    return sum(choice != SKIP for choice in trial.plan.values())


def _trial_table(outcome: Outcome, delivered: int) -> pd.DataFrame:
    ranking = outcome.ranking
    front = {trial.number for trial in ranking.front()}
    rows = [
        figures(trial)
        | {
            "quantized_layers": quantized_layers(trial),
            "on_front": trial.number in front,
            "delivered": trial.number == delivered,
        }
        for trial in ranking.trials
    ]
    return pd.DataFrame(rows).rename(columns={"number": "trial"})


def _fused_in(layer: str, fusion: list[dict[str, Any]]) -> str:
    around = [entry["module"] for entry in fusion if entry["fused"]]
    return next((name or "the model" for name in around if layer.startswith(f"{name}." * bool(name))), "")


def _layer_table(bench: Bench, plan: Plan, fusion: list[dict[str, Any]]) -> pd.DataFrame:
    seen: set[int] = set()
    rows = []
    for name, layer in sorted(bench.builder.layers.items(), key=lambda item: plan[item[0]] != SKIP):
        # A tied weight counts once, and as float if any layer keeps it so.
        own = [p for p in layer.module.parameters() if id(p) not in seen]
        seen.update(map(id, own))
        share, shape = bench.profiler.shares[name], "x".join(map(str, layer.shape))
        rows.append(
            {
                "layer": name,
                "type": layer.type,
                "shape": shape,
                "mode": plan[name].mode,
                "choice": str(plan[name]),
                "kernel": plan.kernels.get(name, ""),
                "fused_in": _fused_in(name, fusion),
                "time_share": share.time,
                "multiplications": share.work,
                "float_mb": sum(p.nbytes for p in own) / 1e6,
                "reason": plan.reasons.get(name, ""),
            }
        )
    order = {name: place for place, name in enumerate(plan)}
    return pd.DataFrame(sorted(rows, key=lambda row: order[str(row["layer"])]))


def _coverage(layers: pd.DataFrame, float_mb: float) -> dict[str, float]:
    quantized, int8 = layers[layers["mode"] != "skip"], layers[layers["mode"].isin(INT8_MODES)]
    return {
        "time": float(quantized["time_share"].sum()),
        "bytes": float(quantized["float_mb"].sum() / float_mb),
        "int8_work": float(int8["multiplications"].sum() / max(1, layers["multiplications"].sum())),
    }


def _verdict_sentence(facts: dict[str, Any], look: Look, budget: Budget, black_box: bool) -> str:
    gain = (
        f"trial {facts['trial']} on {facts['runtime']} runs at {facts['speedup']:.2f}× the speed of eager float "
        f"({facts['speedup_over_best_float']:.2f}× the best float) and takes {facts['size_mb']:.3g} MB "
        f"(float: {facts['float_size_mb']:.3g} MB)"
    )
    where = "" if black_box else f" on {facts['holdout_rows']} holdout rows"
    drop = f"its {facts['metric_name']} drop{where} is {budget.show(look.drop)}"
    if look.drop_bound is not None:
        drop += f" (at most {budget.show(look.drop_bound)} with {budget.confidence * 100:g}% confidence)"
    return f"{look.verdict.capitalize()}: {gain}; {drop}, against a budget of {budget.show(budget.limit)}."


def _why_observed(look: Look, looks: list[Look]) -> list[str]:
    found = []
    if look.drop_bound is None:
        found.append("The metric is a black box, so its drop has no bound.")
    elif not look.planned:
        found.append("This look at the holdout was not planned before the first, so it cannot certify.")
    elif look.rows_to_settle:
        found.append(f"About {look.rows_to_settle} holdout rows would settle it.")
    else:
        found.append("The drop is too close to the budget for more rows to settle it.")
    sure = [other.trial for other in looks if other.verdict == "certified"]
    return found + [f"Trial {trial.number} is certified, at {trial.speedup:.2f}× eager float." for trial in sure]


def _nearest(outcome: Outcome, budget: Budget) -> list[str]:
    ranking, looked = outcome.ranking, {look.trial.number: look for look in outcome.looks}
    tried = [t for t in ranking.trials if t.origin != "float"]
    measured = [t for t in tried if t.status != "failed"]
    if not measured:
        return [f"Every trial failed; the first with {tried[0].error}" if tried else "No quantized plan was tried."]

    def rank(trial: Trial) -> tuple[bool, bool, float]:
        faster = ranking.beats_float(trial)
        return trial.number not in looked, not faster, trial.distortion if faster else ranking.cost(trial)

    def describe(trial: Trial) -> str:
        look = looked.get(trial.number)
        drop = f"holdout drop {budget.show(look.drop)}" if look else f"validation drop {budget.show(trial.drop)}"
        if look and look.verdict == "observed":
            drop += f", not certified{f' short of about {look.rows_to_settle} rows' if look.rows_to_settle else ''}"
        return f"trial {trial.number} ({outcome.best_float_ms / trial.latency_ms:.2f}× the best float, {drop})"

    return [f"Nearest: {'; '.join(map(describe, sorted(measured, key=rank)[:3]))}."]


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


def summarize(
    bench: Bench, outcome: Outcome, notes: list[str], ending: str, deliver: Callable[[int], Result]
) -> Result:
    settings, look, plan = bench.settings, outcome.chosen, plan_of(outcome.model)
    budget, ranking = settings.budget, outcome.ranking
    trial = look.trial if look else next(t for t in ranking.trials if t.origin == "float")
    fusion = fusion_of(outcome.model, settings.caller.bind(outcome.model, bench.example))
    trials, layers = _trial_table(outcome, trial.number), _layer_table(bench, plan, fusion)
    facts: dict[str, Any] = {
        "verdict": look.verdict if look else "missed",
        "trial": trial.number,
        "runtime": trial.runtime,
        "objective": settings.objective,
        "speedup": trial.speedup,
        "speedup_over_best_float": outcome.best_float_ms / trial.latency_ms,
        "improves_on_float": ranking.beats_float(trial),
        "latency_ms": trial.latency_ms,
        "float_latency_ms": bench.baseline["eager_ms"],
        "best_float_latency_ms": outcome.best_float_ms,
        "metric_name": bench.scoring.name,
        "higher_is_better": bench.scoring.higher_is_better,
        "metric": look.metric if look else bench.holdout.metric,
        "float_metric": bench.holdout.metric,
        "drop": look.drop if look else 0.0,
        "drop_bound": look.drop_bound if look else 0.0,
        "rows_to_settle": look.rows_to_settle if look else None,
        "holdout_rows": bench.splits.holdout.rows,
        "budget": asdict(budget),
        "size_mb": trial.size_mb,
        "float_size_mb": bench.baseline["size_mb"],
        "coverage": _coverage(layers, bench.baseline["size_mb"]),
        "fusion": fusion,
        "finalists": [
            {"trial": x.trial.number, "verdict": x.verdict, "drop": x.drop, "drop_bound": x.drop_bound}
            for x in outcome.looks
        ],
        "trials": len(trials),
        "search_ended_because": ending,
        "study": bench.study.name,
        "checksums": bench.checksums,
        "machine": machine.describe(),
    }
    if look:
        sentences = [_verdict_sentence(facts, look, budget, bool(bench.scoring.evaluate))]
        sentences += _why_observed(look, outcome.looks) if look.verdict == "observed" else []
        sentences += _coverage_sentences(facts, plan) + _fusion_sentences(fusion)
    else:
        sentences = ["Missed: no plan both improves on float and keeps the budget, so the float model is delivered."]
        sentences += _nearest(outcome, budget)
    profile = pd.concat([bench.profile(name) for name in bench.runtimes], ignore_index=True).drop(columns="cost")
    front = trials[trials["on_front"]].sort_values("size_mb" if settings.objective == "size" else "latency_ms")
    headline = {
        key: facts[key]
        for key in ("verdict", "trial", "runtime", "speedup", "speedup_over_best_float", "drop", "drop_bound")
    }
    return Result(
        outcome.model,
        plan,
        **headline,
        trials=trials,
        front=front,
        profile=profile.assign(choice=profile["choice"].map(str)),
        layers=layers,
        notes=notes,
        _budget=budget,
        _facts=facts,
        _plans={t.number: t.plan for t in ranking.trials},
        _sentences=sentences,
        _deliver=deliver,
    )
