"""`autoq inspect`."""

import math
from collections.abc import Sequence
from typing import Any

from rich import box
from rich.table import Column, Table

from autoq.config import Config
from autoq.quant.choice import FIELDS, Choice
from autoq.report.terminal import console
from autoq.search.profile.layer_times import shares
from autoq.search.setup import Setup, measuring
from autoq.tasks.job import problem_for


def _values(choices: Sequence[Choice]) -> dict[str, list[Any]]:
    found = {field: list(dict.fromkeys(getattr(choice, field) for choice in choices)) for field in FIELDS}
    kept = {
        field: [
            8 if (field, v) == ("weight_bits", None) else v
            for v in values
            if v is not None or field == "smooth" or (field == "weight_bits" and any(values))
        ]
        for field, values in found.items()
    }
    return {field: values for field, values in kept.items() if values not in ([], [None])}


def describe(config: Config) -> dict[str, Any]:
    with measuring(problem := problem_for(config)):
        setup = Setup(problem)
        found = shares(setup.builder, setup.workload)
    runtime, space = next(iter(setup.spaces.items()))
    layers = [
        {
            "layer": name,
            "type": layer.type,
            "shape": list(layer.shape),
            "time_share": found[name].time,
            "count": len(space.choices[name]),
            "choices": _values(space.choices[name]),
            "reason": space.reasons.get(name),
        }
        for name, layer in setup.builder.layers.items()
    ]
    return {
        "runtime": runtime,
        "layers": layers,
        "log10_plans": sum(math.log10(len(c)) for c in space.choices.values()),
    }


def show(facts: dict[str, Any]) -> None:
    table = Table(Column("layer", overflow="fold"), "type", "shape", "time", "choices", box=box.SIMPLE_HEAD)
    sets: dict[str, int] = {}
    for layer in facts["layers"]:
        text = "; ".join(
            f"{field}: {', '.join(map(str, values)).lower()}" for field, values in layer["choices"].items()
        )
        choices = (
            f"skip: {layer['reason']}"
            if layer["reason"]
            else f"{layer['count']}, set {sets.setdefault(text, len(sets) + 1)}"
        )
        table.add_row(
            layer["layer"], layer["type"], "x".join(map(str, layer["shape"])), f"{layer['time_share']:.1%}", choices
        )
    out = console()
    out.print(table)
    for text, number in sets.items():
        out.print(f"Set {number}: {text}")
    total = sum(layer["time_share"] for layer in facts["layers"])
    plans = f"10^{facts['log10_plans']:.1f} plans on {facts['runtime']}"
    out.print(f"These layers take {total:.0%} of the float time, and make {plans}.")
