"""What the profile says of single layers: what each float layer would cost and save, and which are fragile."""

import math
from dataclasses import dataclass

import pandas as pd

from autoq.quant.choice import INT8_MODES, SKIP
from autoq.search.ranking import Ranking
from autoq.search.trial import Trial

_UNITS = {"latency_ms": ("ms", "latency"), "size_mb": ("MB", "size")}


@dataclass(frozen=True)
class Alternative:
    """A float layer's best quantized choice: of those that save anything, the one with least distortion for it."""

    choice: str
    saved: float  # of the resource; not positive if no choice saves any
    distortion: float
    float_cost: float


def alternatives(profile: pd.DataFrame, trial: Trial, resource: str) -> dict[str, Alternative]:
    """For the layers that the trial leaves in float, though they need not be."""
    found = {}
    for layer, rows in profile.groupby("layer", sort=False):
        is_float = rows["choice"] == SKIP
        if trial.plan[str(layer)] != SKIP or is_float.all() or not is_float.any():
            continue
        float_cost, others = float(rows[resource][is_float].iloc[0]), rows[~is_float]
        saved = float_cost - others[resource]
        place = (others["distortion"] / saved)[saved > 0].idxmin() if saved.max() > 0 else saved.idxmax()
        choice, distortion = str(others["choice"][place]), float(others["distortion"][place])
        found[str(layer)] = Alternative(choice, float(saved[place]), distortion, float_cost)
    return found


def reason(own: Alternative, trial: Trial, ranking: Ranking) -> str:
    unit, noun = _UNITS[ranking.resource]
    if own.saved <= 0:
        better = "faster" if unit == "ms" else "smaller"
        return f"it is {better} in float: {own.float_cost:.3g} {unit}, against {own.float_cost - own.saved:.3g}"
    limit = ranking.distortion_limit()
    allowed = f", where the budget allows about {limit:.2g}" if math.isfinite(limit) else ""
    return (
        f"{own.choice} would save {own.saved:.2g} {unit} ({own.saved / ranking.cost(trial):.1%} of the {noun}), "
        f"and add {own.distortion:.2g} to a distortion of {trial.distortion:.2g}{allowed}"
    )


def fragility(profile: pd.DataFrame) -> pd.DataFrame:
    """By layer, the most fragile first: its least distortion in int8, and whether weights or activations cause it.

    Their errors are about independent, so the weights are the cause if they alone give half of it.
    """
    in_int8 = [choice.mode in INT8_MODES and not choice.is_low_bit for choice in profile["choice"]]
    rows = profile[pd.Series(in_int8, profile.index, bool)].sort_values("distortion", kind="stable")
    rows = rows.drop_duplicates("layer").set_index("layer")[::-1]
    by_weights = rows["weights_distortion"] >= rows["distortion"] / 2
    cause = by_weights.map({True: "weights", False: "activations"}).where(rows["weights_distortion"].notna(), "")
    return rows[["distortion", "weights_distortion"]].assign(cause=cause)
