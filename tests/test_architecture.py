"""Imports point one way, and strategies use the public API alone."""

import ast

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
    ["quant", "capture", "engine"],
    ["models"],
    ["errors", "passwords", "yaml_text"],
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


@pytest.mark.parametrize("part", LEVELS)
def test_imports_point_one_way(part):
    files = [*ROOT.glob(f"autoq/{part}.py"), *ROOT.glob(f"autoq/{part}/**/*.py")]
    assert files
    for path in set(files) - STORED_NAMES:
        for name in imports(path):
            package, *inner = name.split(".")
            assert part in ONLY_IN.get(package, {part}), f"{path} imports {name}"
            if package == "autoq" and inner and inner[0] not in (part, "__version__"):
                in_engine = {part, inner[0]} <= {"quant", "capture", "engine"}
                assert in_engine or LEVELS[inner[0]] > LEVELS[part], f"{path} imports {name}"


def test_every_part_has_a_place_in_the_order():
    assert {path.stem for path in (ROOT / "autoq").iterdir()} - {"__init__", "__pycache__", "py"} == set(LEVELS)


def test_strategies_use_only_public_names():
    used = {name for path in ROOT.glob("strategies/*.py") for name in imports(path) if name.startswith("autoq.")}
    assert used and used <= {f"autoq.{name}" for name in autoq.__all__}
    assert all(getattr(autoq, name) for name in autoq.__all__)
