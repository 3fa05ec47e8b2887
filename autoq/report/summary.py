"""Turns a judged search into a Result: its tables and figures."""

import math
from collections.abc import Callable
from dataclasses import asdict
from functools import partial
from typing import Any

import pandas as pd

from autoq.capture.report import fusion_of
from autoq.measure.grading import Holdout
from autoq.models.arguments import storable
from autoq.models.tensor_forms import bytes_of
from autoq.models.transformers.companions import CARD
from autoq.quant import machine
from autoq.quant.builder import amend, plan_of, record_of
from autoq.quant.choice import INT8_MODES, SKIP, Plan
from autoq.report.card import card
from autoq.report.exports import export_delivered
from autoq.report.result import BEST_FLOAT, Result
from autoq.report.sentences import sentences_for
from autoq.runtimes.onnx.model import OnnxModel
from autoq.search.bench import Bench
from autoq.search.judged_plan import JudgedPlan
from autoq.search.profile.profiler import COLUMNS
from autoq.search.profile.reasons import alternatives, fragility
from autoq.search.trial import Trial, figures
from autoq.search.verdict import Outcome
from autoq.storage.identity import identity_of

_HEADLINE = "verdict", "trial", "runtime", "speedup", "speedup_over_best_float", "drop", "drop_bound"
_GENERATION = "first_token_ms", "tokens_per_second"
_FRAGILE_LAYERS = 3  # in the summary. The table of layers has them all.


def _trial_tables(outcome: Outcome, delivered: int) -> tuple[pd.DataFrame, pd.DataFrame]:
    """Of the trials, and of the best float model alone. It has the float trial's number, by which it is delivered."""
    ranking = outcome.ranking
    failed = [look.trial.number for look in outcome.looks if look.grade.verdict == "missed"]
    front = {trial.number for trial in ranking.front(delivered, failed)}

    def row(trial: Trial) -> dict[str, Any]:
        own = {name: value for name, value in figures(trial).items() if name != "checks"}
        return (
            own
            | {f"drop of {name}": drop for name, drop, _ in trial.checks}
            | {
                "speedup_over_best_float": ranking.best_float_ms / trial.latency_ms,
                "quantized_layers": sum(choice != SKIP for choice in trial.plan.values()),
                "within_budget": trial.status == "complete"
                and all(ranking.may_keep(trial))
                and trial.number not in failed,
                "within_limits": trial.status != "failed" and ranking.within_limits(trial),
                "on_front": trial.number in front,
                "delivered": trial.number == delivered,
            }
        )

    best_float = row(ranking.fastest_float) | {"origin": BEST_FLOAT}
    table = pd.DataFrame([*map(row, ranking.trials), best_float]).rename(columns={"number": "trial"})
    table = table if table["first_token_ms"].notna().any() else table.drop(columns=list(_GENERATION))
    return table[:-1], table[-1:]


def _fused_in(layer: str, fusion: list[dict[str, Any]]) -> str:
    around = [entry["module"] for entry in fusion if entry["fused"]]
    return next((name or "the model" for name in around if layer.startswith(f"{name}." * bool(name))), "")


def _layer_table(bench: Bench, plan: Plan, fusion: list[dict[str, Any]]) -> pd.DataFrame:
    seen: set[int] = set()
    rows = []
    for name, layer in sorted(bench.setup.builder.layers.items(), key=lambda item: plan[item[0]] != SKIP):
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
                "float_mb": sum(map(bytes_of, own)) / 1e6,
                "reason": plan.reasons.get(name, ""),
            }
        )
    order = {name: place for place, name in enumerate(plan)}
    return pd.DataFrame(sorted(rows, key=lambda row: order[str(row["layer"])]))


def _with_fragility(layers: pd.DataFrame, profile: pd.DataFrame) -> tuple[pd.DataFrame, list[dict[str, Any]]]:
    """The table, and the most fragile layers."""
    ranked = fragility(profile)
    worst = ranked[ranked["distortion"] > 0][:_FRAGILE_LAYERS].reset_index()
    named = ranked[["distortion", "cause"]].rename(columns={"distortion": "int8_distortion"})
    table = layers.join(named, on="layer")
    return table.fillna({"cause": ""}), worst.astype(object).where(worst.notna(), None).to_dict("records")


def _float_layers(profile: pd.DataFrame, outcome: Outcome) -> list[dict[str, Any]]:
    """What quantizing each would save and add, the largest saving first."""
    found = alternatives(profile, outcome.delivered, outcome.ranking.resource) if outcome.chosen else {}
    return sorted(({"layer": name} | asdict(own) for name, own in found.items()), key=lambda own: -own["saved"])


def _coverage(layers: pd.DataFrame, float_mb: float) -> dict[str, float]:
    quantized, int8 = layers[layers["mode"] != "skip"], layers[layers["mode"].isin(INT8_MODES)]
    return {
        "time": float(quantized["time_share"].sum()),
        "bytes": float(quantized["float_mb"].sum() / float_mb),
        "int8_work": float(int8["multiplications"].sum() / max(1, layers["multiplications"].sum())),
    }


def _accuracy_facts(holdout: Holdout, outcome: Outcome) -> dict[str, Any]:
    reference, look = holdout.reference, outcome.chosen
    findings = look.grade.findings if look else reference.unchanged
    bounds = look.grade.bounds if look else [0.0] * len(findings)
    main, unchanged = findings[0], "certified" if outcome.picked or outcome.ranking.float_is_best else "missed"
    return {
        "verdict": look.grade.verdict if look else unchanged,
        "metric_name": main.goal.name,
        "higher_is_better": main.goal.scoring.higher_is_better,
        "metric": main.metric,
        "float_metric": main.float_metric,
        "drop": main.drop,
        "drop_bound": bounds[0],
        "rows_to_settle": look.grade.rows_to_settle if look else None,
        "holdout_rows": reference.fresh_rows or reference.rows,
        "budget": asdict(main.goal.budget),
        "checks": [found.to_dict(bound) for found, bound in zip(findings[1:], bounds[1:], strict=True)],
        "finalists": [
            {
                "trial": x.trial.number,
                "verdict": x.grade.verdict,
                "drop": x.grade.drop,
                "drop_bound": x.grade.drop_bound,
            }
            for x in outcome.looks
        ],
    }


def summarize(
    bench: Bench, holdout: Holdout, outcome: Outcome, notes: list[str], ending: str, deliver: Callable[[int], Result]
) -> Result:
    setup, ranking, plan = bench.setup, outcome.ranking, plan_of(outcome.model)
    trial, eager, workload = (
        outcome.delivered,
        ranking.float_trial,
        setup.workload,
    )
    fusion = fusion_of(outcome.model, setup.caller.bind(outcome.model, workload.example))
    trials, best_float = _trial_tables(outcome, trial.number)
    profiles = {name: bench.profile(name) for name in bench.runtimes if bench.has_searched}
    profiles = profiles or {trial.runtime: pd.DataFrame(columns=COLUMNS)}
    own_profile = profiles.get(trial.runtime, next(iter(profiles.values())))
    layers, fragile = _with_fragility(_layer_table(bench, plan, fusion), own_profile)
    facts: dict[str, Any] = _accuracy_facts(holdout, outcome) | {
        "trial": trial.number,
        "runtime": trial.runtime,
        "objective": ranking.objective,
        "speedup": trial.speedup,
        "speedup_over_best_float": ranking.best_float_ms / trial.latency_ms,
        "improves_on_float": ranking.is_worthwhile(trial),
        "latency_ms": trial.latency_ms,
        "rows_per_second": trial.rows_per_second,
        "float_latency_ms": eager.latency_ms,
        "best_float_latency_ms": ranking.best_float_ms,
        "workload": workload.describe(),
        "size_mb": trial.size_mb,
        "float_size_mb": ranking.float_size_mb,
        "limits": ranking.limits.given,
        "broken_limits": ranking.broken_limits(trial),
        "coverage": _coverage(layers, eager.size_mb),
        "float_layers": _float_layers(own_profile, outcome),
        "fragile_layers": fragile,
        "fusion": fusion,
        "shape_bounds": outcome.model.signature.bounds.in_words() if isinstance(outcome.model, OnnxModel) else [],
        "trials": len(trials),
        "search_ended_because": ending,
        "study": bench.study.name,
        "checksums": setup.checksums,
        "machine": machine.describe(),
    }
    profile = pd.concat(profiles.values(), ignore_index=True).drop(columns="cost")
    for name in _GENERATION:
        if not math.isnan(getattr(trial, name)):
            facts |= {name: getattr(trial, name), f"float_{name}": getattr(eager, name)}
    sentences, model = sentences_for(facts, outcome, holdout, plan), setup.handed_over(outcome.model, outcome.evidence)
    identity, record = identity_of(model, outcome.model), record_of(model)
    facts["model_checksum"] = identity["model"]
    files = {**record.files, CARD: card(facts, sentences[:2], storable(record.source, model), record.files)}
    amend(model, files=files, evidence=outcome.evidence | identity)
    return Result(
        model,
        JudgedPlan.of(plan, outcome.evidence),
        **{key: facts[key] for key in _HEADLINE},
        trials=trials,
        front=trials[trials["on_front"]].sort_values(ranking.resource),
        profile=profile.assign(choice=profile["choice"].map(str)),
        layers=layers,
        checks=pd.DataFrame(facts["checks"]),
        notes=notes,
        _best_float=best_float,
        _budget=setup.terms.budget,
        _facts=facts,
        _plans={t.number: t.plan for t in ranking.trials},
        _sentences=sentences,
        _deliver=deliver,
        _export=partial(export_delivered, setup.problem, model, facts | {"summary": sentences}),
    )
