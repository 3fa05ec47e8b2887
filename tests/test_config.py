import json
from pathlib import Path

import pytest
import small

import autoq
from autoq.config_file import read_config

BASE = "model: {factory: 'm.py:f'}\ndata: {factory: 'm.py:g'}\n"


def read(text, *overrides):
    Path("project").mkdir(exist_ok=True)
    Path("project/c.yaml").write_text(text)
    return read_config(Path("project/c.yaml"), overrides)


def test_paths_in_the_file_follow_the_file_and_typed_ones_the_shell():
    config = read(BASE + "output: results\n", "data.root=rows", "space[0].mode=skip", "budget.absolute=1e-2")
    assert (config.output, config.data.root) == (str(Path("project/results").resolve()), str(Path("rows").resolve()))
    assert config.tracking.uri == f"sqlite:///{Path('project/mlflow.db').resolve()}"
    assert (config.space[0].mode, config.budget.absolute) == ("skip", 0.01)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (BASE + "buget: {}", 'buget: unknown key; nearest: "budget"'),
        (BASE + "search: {trails: 3}", 'search.trails: unknown key; nearest: "trials"'),
        (BASE + "space: [{layer: x}]", r'space\[0\].layer: unknown key; nearest: "layers"'),
        (BASE + "metric: {evaluat: x}", 'metric.evaluat: unknown key; nearest: "evaluate"'),
        (BASE + "search: {trials: -1}", "search.trials: found -1"),
        (BASE + "output: a\noutput: b", 'line 4: the key "output" appears twice'),
        (BASE + "output: [", "not valid YAML"),
        ("data: {factory: 'm.py:g'}", "model: Field required"),
        ("", "expected a mapping"),
        ("a: " + "[" * 5000, "20 levels"),
        ("a: " + "x" * 300_000, "256 KiB"),
        ("a0: &a0 [1, 1]\n" + "".join(f"a{n + 1}: &a{n + 1} [*a{n}, *a{n}]\n" for n in range(60)), "50000 values"),
        ("a: &a [*a]", "50000 values"),
    ],
    ids=lambda value: value[-25:],
)
def test_a_bad_config_names_its_cause(text, message):
    with pytest.raises(autoq.InputError, match=message):
        read(text)


@pytest.mark.parametrize(
    "path", sorted(small.ROOT.glob("experiments/*/config.yaml")), ids=lambda path: path.parent.name
)
def test_the_experiments_configs_are_valid(path):
    assert read_config(path).output == str(small.ROOT / "out" / path.parent.name)


def test_the_schema_describes_the_keys():
    schema = json.loads(small.cli("schema").stdout)
    assert (
        schema["required"] == ["model", "data"] and "description" in schema["$defs"]["Search"]["properties"]["timeout"]
    )
