"""Writes a result's report: the same files go to the output folder and to MLflow."""

import json
import math
from pathlib import Path
from typing import Any

from autoq.report.pages import page
from autoq.report.plots import sensitivity_figure
from autoq.report.result import Result
from autoq.report.text import choice_in_words, write_csv
from autoq.storage import migrations

_STYLE = (
    "<style>body{font:13px sans-serif;background:#fff}table{border-collapse:collapse}"
    "td,th{border:0;border-bottom:1px solid #ddd;padding:4px 10px;text-align:left;vertical-align:top}"
    "td:first-child,td:nth-child(7){overflow-wrap:anywhere;min-width:12em}td:nth-child(3){min-width:14em}</style>"
)


def write_json(value: Any, path: Path) -> None:
    path.write_text(json.dumps(value, indent=1), encoding="utf-8")


def write_report(result: Result, folder: Path) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    write_json(result.to_dict(), folder / "result.json")
    write_json(result.plan.to_dict(), folder / "plan.json")
    plans = {number: plan.to_dict() for number, plan in result._plans.items()}
    runtimes = dict(zip(result.trials["trial"].tolist(), result.trials["runtime"], strict=True))
    write_json(
        {"format_version": migrations.PLANS.version, "plans": plans, "runtimes": runtimes}, folder / "plans.json"
    )
    for name in "trials", "profile", "layers", *["checks"] * bool(len(result.checks)):
        write_csv(getattr(result, name), folder / f"{name}.csv")
    write_csv(result._with_best_float(result.front), folder / "front.csv")
    heat_map = sensitivity_figure(result.profile[result.profile["runtime"] == _profiled(result)])
    for name, figure in ("front", result.plot()), ("sensitivity", heat_map):
        (folder / f"{name}.html").write_text(page(figure), encoding="utf-8")
    shown = result.layers[["layer", "choice", "reason", "type", "shape", "kernel", "fused_in", "time_share"]]
    fragility = zip(result.layers["int8_distortion"], result.layers["cause"], strict=True)
    shown = shown.assign(fragility=["" if math.isnan(value) else f"{value:.2g} {cause}" for value, cause in fragility])
    shown = shown.assign(choice=shown["choice"].map(choice_in_words))
    table = shown.rename(
        columns={
            "fused_in": "fused in",
            "time_share": "share of float time",
            "reason": "in float because",
            "fragility": "least distortion in int8, and its cause",
        }
    ).to_html(index=False, float_format="{:.1%}".format, border=0)
    (folder / "plan.html").write_text(f'<!doctype html><meta charset="utf-8">{_STYLE}{table}', encoding="utf-8")


def _profiled(result: Result) -> str:
    """The delivered model's runtime, unless that is the float model's and was not searched."""
    searched = list(result.profile["runtime"].unique())
    return result.runtime if result.runtime in searched or not searched else searched[0]
