import json
from collections import OrderedDict
from pathlib import Path

import checkpoints
import mlflow
import pandas as pd
import pytest
import requests
import servers
import small
import torch
from torch import nn

from autoq.report.files import write_report
from autoq.search.bench import Bench

pytestmark = [pytest.mark.filterwarnings("ignore"), pytest.mark.usefixtures("unchecked", "untimed")]
PARENT = "mlflow.parentRunId"


@pytest.fixture(scope="module")
def uri(tmp_path_factory):
    return f"sqlite:///{tmp_path_factory.mktemp('store')}/mlflow.db"


def runs_of(uri, experiment):
    client = mlflow.MlflowClient(uri)
    return client, client.search_runs([client.get_experiment_by_name(experiment).experiment_id])


def test_two_runs_in_one_experiment_stay_apart(uri):
    results = [small.tuner(tracking_uri=uri, experiment="twice", trials=trials).tune() for trials in (3, 4)]
    client, runs = runs_of(uri, "twice")
    assert len(runs) == 2 + 3 + 4 and {run.info.status for run in runs} == {"FINISHED"}
    for result in results:
        parent = client.get_run(result.to_dict()["mlflow"]["run_id"])
        children = [run for run in runs if run.data.tags.get(PARENT) == parent.info.run_id]
        assert {int(run.data.tags["autoq.trial"]) for run in children if run.data.tags["on_front"] == "true"} == set(
            result.front["trial"]
        )
        assert all(
            {"latency_ms", "metric", "drop"} <= run.data.metrics.keys() and "layer.2" in run.data.params
            for run in children
        )
        assert (
            parent.data.tags["verdict"] == "certified" and "the best float" in parent.data.tags["mlflow.note.content"]
        )
        files = {item.path for item in client.list_artifacts(parent.info.run_id)}
        assert {
            "config.yaml",
            "machine.json",
            "front.csv",
            "front.html",
            "sensitivity.html",
            "plan.json",
            "plan.html",
        } <= files
    assert not list(Path().iterdir()) and mlflow.active_run() is None


def test_the_callers_active_run_is_left_alone(uri):
    mlflow.set_tracking_uri(uri)
    try:
        with mlflow.start_run(experiment_id=mlflow.create_experiment("nested")) as outer:
            result = small.tuner(tracking_uri=uri, experiment="nested", trials=2).tune()
            assert mlflow.active_run().info.run_id == outer.info.run_id
            assert not mlflow.get_run(outer.info.run_id).data.metrics
        assert mlflow.get_run(result.to_dict()["mlflow"]["run_id"]).data.tags[PARENT] == outer.info.run_id
    finally:
        mlflow.set_tracking_uri(None)


def test_a_plan_of_over_a_hundred_layers_is_whole(uri):
    model = nn.Sequential(*[nn.Linear(16, 16) for _ in range(120)])
    space = [{"mode": "dynamic", "smooth": None, "reduce_range": True, "per_token": True}]
    small.tuner(
        model,
        metric="cosine",
        space=space,
        calibration=small.labelled(32, 1),
        tracking_uri=uri,
        experiment="deep",
        trials=2,
    ).tune()
    client, runs = runs_of(uri, "deep")
    child = next(run for run in runs if run.data.tags.get("autoq.trial") == "1")
    assert sum(key.startswith("layer.") for key in child.data.params) == 120
    assert (
        len(json.loads(Path(client.download_artifacts(child.info.run_id, "plan.json", ".")).read_text())["choices"])
        == 120
    )


def test_layer_names_stay_text(uri):
    names = ["<img src=x onerror=alert(1)>", "a", "=cmd|x", "b", "[link](x)"]
    model = nn.Sequential(OrderedDict(zip(names, small.mlp(), strict=True)))
    result = small.tuner(
        model, space=[{"layers": names[4], "mode": "skip"}], tracking_uri=uri, experiment="names"
    ).tune()
    write_report(result, Path("report"))
    assert all(
        "<img src=x" not in page.read_text() and r"\u003cimg src=x" not in page.read_text()
        for page in Path("report").glob("*.html")
    )
    assert "'=cmd|x" in set(pd.read_csv("report/layers.csv")["layer"])
    description = (
        mlflow.MlflowClient(uri).get_run(result.to_dict()["mlflow"]["run_id"]).data.tags["mlflow.note.content"]
    )
    assert r"\[link\](x)" in description


@pytest.mark.servers
def test_the_logged_model_registers_and_serves_any_batch_size(uri, monkeypatch):
    monkeypatch.setenv("MLFLOW_TRACKING_URI", uri)
    splits = {name: [small.tokens(4, 6 + n) for n in range(3)] for name in ("calibration", "validation", "holdout")}
    result = small.tuner(small.bert(), **splits, tracking_uri=uri, experiment="served", trials=2).tune()
    client = mlflow.MlflowClient(uri, uri)
    client.create_registered_model("tiny")
    client.create_model_version("tiny", result.to_dict()["mlflow"]["model_uri"])
    with servers.model_server("models:/tiny/1", uri) as (url, _):
        for batch in small.tokens(1, 5), small.tokens(7, 12):
            answer = requests.post(f"{url}/invocations", json={"inputs": {k: v.tolist() for k, v in batch.items()}})
            assert answer.ok, answer.text
            torch.testing.assert_close(
                torch.tensor(answer.json()["predictions"]["logits"]), result.model(**batch).logits
            )


def test_a_tasks_model_has_a_signature_that_takes_texts_and_tensors(uri):
    tokenizer = checkpoints.with_tokenizer(small.bert(id2label={0: "bad", 1: "good"}))
    checkpoints.write_tables(lambda row: {"text": checkpoints.sentence(), "label": row % 2})
    facts, model = checkpoints.tuned(f"tracking.uri={uri}")
    logged = mlflow.MlflowClient(uri).get_logged_model(facts["mlflow"]["model_uri"].removeprefix("models:/"))
    served = mlflow.pyfunc.load_model(logged.artifact_location)
    assert "text" in served.metadata.signature.inputs.input_names()
    assert served.metadata.signature.outputs.input_names() == ["label", "score"]
    texts = ["w1 w2", "w3 w4"]
    logits = model(**(tensors := tokenizer(texts, return_tensors="pt"))).logits.detach()
    for request in texts, {"text": texts}, pd.DataFrame({"text": texts}):
        assert [own["score"] for own in served.predict(request)] == pytest.approx(logits.softmax(1).amax(1).tolist())
    found = served.predict({name: tensor.numpy() for name, tensor in tensors.items()})
    torch.testing.assert_close(torch.tensor(found["logits"]), logits)


@pytest.mark.servers
def test_a_server_that_goes_away_costs_nothing(tmp_path, monkeypatch):
    with servers.tracking_server(f"sqlite:///{tmp_path}/remote.db") as (url, stop):
        secret, measure = url.replace("://", "://me:hunter2@"), Bench.measure

        def then_stop(bench, trial):
            if trial.number == 2:
                stop()
            return measure(bench, trial)

        monkeypatch.setattr(Bench, "measure", then_stop)
        result = small.tuner(tracking_uri=secret).tune()
    assert result.verdict == "certified" and len(result.trials) == 6
    assert any("The run goes on" in note for note in result.notes) and "hunter2" not in json.dumps(result.to_dict())
    assert len(runs_of(f"sqlite:///{tmp_path}/remote.db", "autoq")[1]) == 1 + 2
