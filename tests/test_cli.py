import json
import sys
from pathlib import Path

import pandas as pd
import pytest
import small
import torch
from quant.native.engines import using

import autoq

pytestmark = [pytest.mark.filterwarnings("ignore"), pytest.mark.usefixtures("untimed")]


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("run")
    done = small.cli("tune", small.write_config(folder, tracking={"uri": "sqlite:///mlflow.db"}))
    assert done.exit_code == 0, done.stderr
    return folder, done


def test_help_and_config_errors_import_nothing_heavy():
    Path("bad.yaml").write_text("modle: {}")
    code = """
import sys
from typer.testing import CliRunner
from autoq.cli import app
print(CliRunner().invoke(app, ["--help"]).exit_code, CliRunner().invoke(app, ["tune", "bad.yaml"]).exit_code)
print(*{"torch", "mlflow", "optuna", "pandas"} & set(sys.modules))
"""
    assert small.python(code).split() == ["0", "2"]


def test_tune_writes_its_report_and_ends_with_the_way_to_the_ui(run):
    folder, done = run
    assert "Certified" in done.stdout and "left" in done.stderr and "\x1b" not in done.stdout + done.stderr
    assert (
        done.stdout.splitlines()[-1].strip()
        == f"{sys.executable} -m mlflow ui --backend-store-uri sqlite:///{folder}/mlflow.db"
    )
    assert "/#/experiments/1/runs/" in done.stdout and "Uniform recipes" in done.stdout
    assert {"verdict", "speedup", "drop", "drop_bound"} <= json.loads((folder / "out/result.json").read_text()).keys()
    assert len(pd.read_csv(folder / "out/trials.csv")) == 5 and (folder / "out/front.html").exists()
    assert autoq.load(folder / "out/model", trust_code=True)(torch.randn(2, 16)).shape == (2, 4)


def test_a_miss_exits_3_with_its_report():
    config = small.write_config(".", metric="cosine", budget={"absolute": 1e-12})
    assert small.cli_json("tune", config, status=3)["verdict"] == "missed" and Path("out/trials.csv").exists()


def test_bad_input_exits_2_before_the_model_loads():
    done = small.cli(
        "tune", small.write_config(".", model={"factory": "absent.py:model"}), "--set", "search.strategy=tep"
    )
    assert (done.exit_code, done.stderr) == (2, 'Error: strategy: "tep" is unknown; nearest: "tpe"\n')


def test_inspect_lists_the_layers():
    config = small.write_config(".", space=[{"layers": 4, "mode": "skip"}])
    layers = small.cli_json("inspect", config)["layers"]
    assert [(x["layer"], x["type"], x["shape"], x["count"] > 1) for x in layers] == [
        ("0", "Linear", [64, 16], True),
        ("2", "Linear", [64, 64], True),
        ("4", "Linear", [4, 64], False),
    ]
    assert 0 < sum(x["time_share"] for x in layers) < 1 and "space[0] skips it" in small.cli("inspect", config).stdout


def test_doctor_reports_this_machine():
    facts = small.cli_json("doctor")
    assert (
        facts["kernels"]["portable"]["missing"] is None and facts["runtimes"]["torch"] and facts["expected_speedup"] > 0
    )
    assert "saturate" in small.cli("doctor").stdout


def test_doctor_says_what_is_lost_without_the_engine():
    with using(None):
        assert small.cli_json("doctor")["engine"]["instruction_set"] is None
        assert "layers run one by one" in small.cli("doctor").stdout


def test_init_writes_a_working_config_for_a_factory_and_never_overwrites():
    assert small.cli("init", f"{small.__file__}:mlp").exit_code == 0
    assert len(small.cli_json("inspect", "config.yaml")["layers"]) == 3
    assert small.cli("init", f"{small.__file__}:mlp").exit_code == 2


def test_deliver_gives_another_trial_its_own_verdict(run):
    facts = small.cli_json("deliver", run[0] / "out", "--trial", 1, "-o", "picked")
    assert facts["trial"] == 1 and facts["trials"] == 5 and facts["mlflow"]["model_uri"]
    assert autoq.plan_of(autoq.load("picked/model", small.mlp()))["0"].mode == "dynamic"
    assert "no trial 77" in small.cli_json("deliver", run[0] / "out", "--trial", 77, status=2)["error"]


def test_verify_passes_and_fails_by_exit_code(run):
    args = "verify", run[0] / "out/model", run[0] / "config.yaml"
    assert small.cli_json(*args)["verdict"] == "certified"
    assert "below 1000×" in small.cli_json(*args, "--min-speedup", 1000, status=3)["summary"]
    assert (
        small.cli_json(*args, "--set", "metric=cosine", "--set", "budget.absolute=1e-9", status=3)["verdict"]
        == "missed"
    )
    assert "over the limit" in small.cli_json(*args, "--set", "limits.latency_ms=1e-6", status=3)["summary"]
    assert "architecture" in small.cli_json(*args, "--set", "model.args.width=8", status=2)["error"]


def used_rows():
    return small.data() | {"holdout": small.data()["holdout"][:-1]}


def test_verify_certifies_nothing_on_rows_that_the_verdict_used(run):
    args = "verify", run[0] / "out/model", run[0] / "config.yaml", "--set", f"data.factory={__file__}:used_rows"
    assert (facts := small.cli_json(*args))["verdict"] == "observed" and "earlier look" in facts["summary"]


@pytest.mark.parametrize("trial", [1, 2])
def test_export_writes_files_that_run_without_autoq(run, trial):
    for kind, name in ("autoq", "folder"), ("onnx", "m.onnx"), ("torch.export", "m.pt2"), ("torchscript", "m.pt"):
        assert (
            small.cli_json("export", run[0] / "out", "--trial", trial, "--format", kind, "-o", name)["difference"]
            < 0.02
        )
    x = torch.randn(9, 16)
    torch.save((x, autoq.load("folder", small.mlp())(x)), "rows.pt")
    code = """
import sys, torch, onnxruntime
x, expected = torch.load("rows.pt")
array = onnxruntime.InferenceSession("m.onnx").run(None, {"input": x.numpy()})[0]
found = torch.export.load("m.pt2").module()(x), torch.jit.load("m.pt")(x), torch.tensor(array)
print(max(float((y - expected).norm() / expected.norm()) for y in found) < 0.02, "autoq" in sys.modules)
"""
    assert small.python(code).split() == ["True", "False"]


def test_export_notices_a_changed_model(run):
    assert (
        "has changed"
        in small.cli_json("export", run[0] / "out", "-o", "x", "--set", "model.args.seed=1", status=2)["error"]
    )
