"""What each release stored still opens. fixtures/releases/record.py made the archives, by running those releases."""

import json
import sqlite3
import tarfile
from contextlib import closing
from pathlib import Path

import mlflow
import pandas as pd
import pytest
import small
import torch
from fixtures.releases import project
from fixtures.releases.record import HERE, PLACE, RUNS

import autoq
from autoq.models.batches import relative_error
from autoq.runtimes.onnx.model import saturates
from autoq.search.bench import Bench
from autoq.storage import migrations, serving

pytestmark = pytest.mark.filterwarnings("ignore")
RELEASES = "0425996", "d46c866"
STORED = [(release, run) for release in RELEASES for run in RUNS if (release, run) != ("0425996", "accuracy")]


def read(path):
    return json.loads(Path(path).read_text())


@pytest.fixture
def unpacked(release, monkeypatch, untimed):
    """In the working directory, on what passes for the CPU that it was tuned on."""
    with tarfile.open(HERE / f"{release}.tar.xz") as archive:
        archive.extractall(filter="data")
    for path in [
        *Path().glob("*/resolved-config.yaml"),
        *Path().glob("*/model/manifest.json"),
        Path("size/study.journal"),
    ]:
        path.write_text(path.read_text().replace(str(PLACE), str(Path.cwd())))
    cpu = read("size/result.json")["machine"]["cpu"]
    monkeypatch.setattr("autoq.quant.machine.cpu", lambda: cpu)


def choices_in(run):
    return {number: plan["choices"] for number, plan in read(f"{run}/plans.json")["plans"].items()}


@pytest.mark.parametrize(("release", "run"), STORED)
def test_a_stored_run_is_loaded_verified_exported_delivered_and_continued(unpacked, run):
    if run == "onnx" and saturates():
        pytest.skip("it was tuned with VNNI, and its full-range layers are refused without")
    facts, choices, outputs = read(f"{run}/result.json"), choices_in(run), torch.tensor(read(f"{run}/outputs.json"))
    quiet = "--set", "tracking.uri=null"
    torch.testing.assert_close(autoq.load(f"{run}/model", trust_code=True)(project.rows()), outputs, atol=1e-4, rtol=0)

    verified = small.cli_json("verify", f"{run}/model", f"{run}.yaml", "--min-speedup", 0, "--set", "metric=cosine")
    assert verified["drop"] == pytest.approx(facts["drop"], abs=1e-5)

    assert small.cli_json("export", run, "-o", "exported")["trial"] == facts["trial"]
    assert read("exported/manifest.json")["plan"]["choices"] == read(f"{run}/model/manifest.json")["plan"]["choices"]
    assert relative_error(autoq.load("exported", project.model())(project.rows()), outputs) < 0.02

    small.cli("deliver", run, "--trial", 1, *quiet)
    assert read(f"{run}/trial-1/plan.json")["choices"] == choices["1"]

    small.cli("tune", f"{run}.yaml", "--set", "search.trials=6", *quiet)
    assert read(f"{run}/result.json")["study"] == facts["study"] and choices.items() <= choices_in(run).items()
    assert "failed" not in set(pd.read_csv(f"{run}/trials.csv")["status"])


@pytest.mark.parametrize("release", RELEASES)
def test_a_stored_study_is_upgraded_once_and_keeps_its_mlflow_run(unpacked, unchecked, monkeypatch):
    with closing(sqlite3.connect("mlflow.db")) as database, database:
        for table, column in ("experiments", "artifact_location"), ("runs", "artifact_uri"):
            database.execute(f"UPDATE {table} SET {column} = replace({column}, ?, ?)", (str(PLACE), str(Path.cwd())))
    before, command = read("size/result.json")["mlflow"], ("tune", "size.yaml", "--set", "metric=cosine")
    facts = small.cli_json(*command)
    assert any("An earlier autoq" in note for note in facts["notes"]) and facts["mlflow"]["run_id"] == before["run_id"]
    client = mlflow.MlflowClient(f"sqlite:///{Path('mlflow.db').resolve()}")
    run = client.get_run(before["run_id"])
    assert run.info.run_name.startswith(facts["verdict"]) and run.data.tags["mlflow.note.content"].count("**") == 2
    assert client.get_logged_model(before["model_uri"].removeprefix("models:/")).tags["standing"] == "superseded"

    monkeypatch.setattr(Bench, "measure", lambda *_: pytest.fail("a trial was measured again"))
    assert not any(
        "An earlier autoq" in note for note in small.cli_json(*command, "--set", "tracking.uri=null")["notes"]
    )


@pytest.mark.parametrize("release", RELEASES)
def test_a_logged_model_is_served_by_this_release(unpacked):
    [description] = Path("mlflow-artifacts").rglob("MLmodel")
    (description.parent / "code").mkdir()  # its own copy of autoq, which an imported autoq takes precedence over
    found = mlflow.pyfunc.load_model(str(description.parent)).predict(project.rows().numpy())
    torch.testing.assert_close(torch.tensor(found), torch.tensor(read("size/outputs.json")), atol=1e-4, rtol=0)


def test_a_task_that_was_logged_in_format_1_has_no_conventions():
    Path("call.json").write_text(json.dumps({"positional": [], "dtypes": {}, "task": {"data": {}, "latency": {}}}))
    assert serving.read_call(".")["task"] == {"conventions": {}, "data": {}, "latency": {}}


@pytest.mark.parametrize("release", ["d46c866"])
def test_saving_an_old_model_again_leaves_out_its_hashes_of_rows(unpacked):
    old = read("size/model/manifest.json")
    autoq.save(autoq.load("size/model", project.model()), "again")
    new = read("again/manifest.json")
    assert (old["format_version"], new["format_version"]) == (1, migrations.MANIFEST.version)
    assert len(json.dumps(new["evidence"])) < 250 < len(old["evidence"]["used"])
