import json
from pathlib import Path

import pytest
import small

import autoq
from autoq import yaml_text
from autoq.config_file import read_config
from autoq.models.values import decoded, encoded
from autoq.report.store import uri_for

BASE = "model: {factory: 'm.py:f'}\ndata: {factory: 'm.py:g'}\n"


def read(text, *overrides):
    Path("project").mkdir(exist_ok=True)
    Path("project/c.yaml").write_text(text)
    return read_config(Path("project/c.yaml"), overrides)


def test_paths_in_the_file_follow_the_file_and_typed_ones_the_shell():
    config = read(BASE + "output: results\n", "data.root=rows", "space[0].mode=skip", "budget.absolute=1e-2")
    assert (config.output, config.data.root) == (str(Path("project/results").resolve()), str(Path("rows").resolve()))
    assert uri_for(config.tracking.uri, config.tracking._folder) == f"sqlite:///{Path('project/mlflow.db').resolve()}"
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


def test_scalars_mean_what_their_writer_meant():
    Path("c.yaml").write_text(
        "model: {factory: 'f.py:f', args: {eps: 1e-5, cap: .inf, at: 12:30, n: 010, names: {0: '1e3'}}}\n"
        "data: {factory: 'f.py:f', label: no, text: 007}\nspace: [{layers: [1.10]}]\ntracking: null\n"
    )
    config = read_config(Path("c.yaml"), ["space.1.layers=2.20"])
    assert config.model.args == {"eps": 1e-5, "cap": float("inf"), "at": "12:30", "n": 10, "names": {0: "1e3"}}
    assert [rule.layers for rule in config.space] == [["1.10"], "2.20"] and config.tracking.uri is None
    assert (config.data.label, config.data.text) == ("no", "007")
    Path("again.yaml").write_text(yaml_text.dumped(config.shareable()))
    assert read_config(Path("again.yaml")) == config
    assert decoded(json.loads(json.dumps(encoded(config.model.args, "", {}), allow_nan=False)), {}) == config.model.args
