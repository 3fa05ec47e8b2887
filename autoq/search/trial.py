"""One measured plan."""

import math
from dataclasses import dataclass, fields, replace
from typing import Any

from autoq.quant.choice import Plan

EARLIER = "earlier plan"  # the origin of the trial that `start_from` names


@dataclass(frozen=True)
class Trial:
    """`status` is "complete", "stopped" (surely over budget, so its metric is NaN) or "failed" (see `error`)."""

    number: int
    runtime: str
    origin: str  # "float", a uniform recipe, EARLIER, or the strategy's name
    plan: Plan
    status: str = "complete"
    latency_ms: float = math.nan
    latency_p90_ms: float = math.nan
    latency_spread: float = math.nan  # the interquartile range over the median
    latency_noise: float = math.nan  # the median's standard error over the median
    speedup: float = math.nan
    metric: float = math.nan
    drop: float = math.nan
    drop_error: float = math.nan  # the drop's standard error
    distortion: float = math.nan
    size_mb: float = math.nan
    rows: int = 0
    seconds: float = 0.0
    error: str = ""
    rows_per_second: float = math.nan
    checks: tuple[tuple[str, float, float], ...] = ()  # each check's name, worst drop and its standard error
    first_token_ms: float = math.nan  # these two are for a workload that generates
    tokens_per_second: float = math.nan  # after the first


def figures(trial: Trial) -> dict[str, Any]:
    return {f.name: getattr(trial, f.name) for f in fields(trial) if f.name != "plan"}


def to_json(trial: Trial) -> dict[str, Any]:
    """Leaves out NaN, which JSON cannot hold."""
    return {name: value for name, value in figures(trial).items() if value == value} | {"plan": trial.plan.to_dict()}


def from_json(data: dict[str, Any]) -> Trial:
    values: dict[str, Any] = data | {
        "plan": Plan.from_dict(data["plan"]),
        "checks": tuple(map(tuple, data.get("checks", ()))),
    }
    return Trial(**values)


def rescaled(trial: Trial, factor: float) -> Trial:
    """On a machine that is that many times as slow."""
    times: dict[str, Any] = {
        name: getattr(trial, name) * factor for name in ("latency_ms", "latency_p90_ms", "first_token_ms")
    }
    rates = {name: getattr(trial, name) / factor for name in ("rows_per_second", "tokens_per_second")}
    return replace(trial, **times | rates)
