"""Imports point one way, and strategies use the public API alone."""

import ast
import sys

import pytest
from small import ROOT

import autoq

# A module may import from its own part, and from any part on a later line.
ORDER = [
    ["__main__"],
    ["cli"],
    ["commands"],
    ["tasks", "config_file"],
    ["config", "tuner"],
    ["report"],
    ["search"],
    ["problem"],
    ["measure", "storage"],
    ["runtimes"],
    ["quant.provenance", "quant.rules"],
    ["quant.builder"],  # it fuses the model that it has built
    ["capture"],
    ["quant.calibrator", "quant.discovery", "quant.ties"],
    ["quant.layers"],
    ["quant.calibration", "quant.kernels"],
    ["quant.geometry"],
    ["quant.rotation"],
    ["quant.choice"],
    ["quant.low_bit", "quant.machine", "quant.ranges"],
    ["models"],
    ["engine.passes", "engine.program"],
    ["engine.native"],
    ["engine.ir"],
    ["errors", "passwords", "torch_private", "yaml_text"],
]
LEVELS = {part: level for level, parts in enumerate(ORDER) for part in parts}
ONLY_IN = {
    "mlflow": {"report"},
    "plotly": {"report"},
    "rich": {"report", "commands"},
    "optuna": {"search"},
    "typer": {"cli"},
}
STORED_NAMES = {ROOT / "autoq/quant/serving.py"}  # logged models name them, so they stay where they are


def imports(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert not node.level, f"{path} has a relative import"
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


def part_of(name):
    return next((part for part in LEVELS if f"{name}.".startswith(f"autoq.{part}.")), None)


def files_of(part):
    path = ROOT.joinpath("autoq", *part.split("."))
    return [*path.glob("**/*.py")] if path.is_dir() else [path.with_suffix(".py")]


@pytest.mark.parametrize("part", LEVELS)
def test_imports_point_one_way(part):
    for path in files_of(part):
        for name in imports(path):
            package = name.partition(".")[0]
            assert part in ONLY_IN.get(package, {part}), f"{path} imports {name}"
            if package == "autoq" and name not in ("autoq", "autoq.__version__") and part_of(name) != part:
                assert LEVELS[part_of(name)] > LEVELS[part], f"{path} imports {name}"


def test_the_engine_needs_only_numpy():
    names = {name for path in ROOT.glob("autoq/engine/**/*.py") for name in imports(path)}
    packages = {name.partition(".")[0] for name in names if not name.startswith("autoq.engine.")}
    assert packages - sys.stdlib_module_names == {"numpy"}


def test_every_file_has_a_place_in_the_order():
    placed = {path for part in LEVELS for path in files_of(part)}
    assert {path for path in ROOT.glob("autoq/**/*.py") if path.name != "__init__.py"} - placed == STORED_NAMES


def test_strategies_use_only_public_names():
    used = {name for path in ROOT.glob("strategies/*.py") for name in imports(path) if name.startswith("autoq.")}
    assert used and used <= {f"autoq.{name}" for name in autoq.__all__}
    assert all(getattr(autoq, name) for name in autoq.__all__)
