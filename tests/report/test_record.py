"""The MLflow record stays true through all that a team does with it."""

import math
from contextlib import contextmanager
from pathlib import Path

import mlflow
import pandas as pd
import pytest
import requests
import servers
import small
import torch
from torch import nn

import autoq
from autoq.report.files import write_report
from autoq.report.plots import sensitivity_figure
from autoq.search.bench import Bench

pytestmark = pytest.mark.filterwarnings("ignore")
NOTE = "mlflow.note.content"


@pytest.fixture(scope="module")
def team_server(tmp_path_factory):
    """It needs a sign-in, keeps its runs in PostgreSQL, and takes the artifacts itself."""
    folder = tmp_path_factory.mktemp("server")
    with (
        servers.postgresql() as database,
        servers.sign_in_server(database, folder, "--artifacts-destination", str(folder / "proxied")) as (url, _),
    ):
        yield url, folder


@contextmanager
def signed_in():
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("MLFLOW_TRACKING_USERNAME", "admin")
        patch.setenv("MLFLOW_TRACKING_PASSWORD", servers.ADMIN_PASSWORD)
        yield


@pytest.mark.servers
def test_a_server_that_refuses_the_user_stops_the_run_before_its_search(team_server, monkeypatch):
    url, _ = team_server
    with signed_in():
        mlflow.MlflowClient(url).create_experiment("read only")
    reader = {"username": "reader", "password": "made-up-reader-pass"}
    assert requests.post(f"{url}/api/2.0/mlflow/users/create", json=reader, auth=("admin", servers.ADMIN_PASSWORD)).ok
    monkeypatch.setattr(Bench, "measure", lambda *_: pytest.fail("a trial ran"))
    for user in "", "admin:made-up-wrong@", "reader:made-up-reader-pass@":
        with pytest.raises(autoq.InputError, match="needs to sign in") as refusal:
            small.tuner(tracking_uri=url.replace("://", f"://{user}"), experiment="read only").tune()
        assert "made-up" not in str(refusal.value)


@pytest.mark.servers
def test_a_teams_server_keeps_a_true_record_through_repeats(unchecked, untimed, team_server, monkeypatch):
    url, folder = team_server
    with signed_in():
        monkeypatch.setenv("MLFLOW_TRACKING_URI", url)
        monkeypatch.setenv("MLFLOW_EXPERIMENT_NAME", "team")
        client, config = mlflow.MlflowClient(url), small.write_config(".", tracking={}, metric="cosine")
        first = small.cli_json("tune", config, "--set", "search.trials=2")["mlflow"]
        run_id, experiment = first["run_id"], [client.get_experiment_by_name("team").experiment_id]
        assert first["link"] == f"{url}/#/experiments/{experiment[0]}/runs/{run_id}" and not Path("mlflow.db").exists()
        client.update_run(run_id, name="mine")
        client.set_tag(run_id, NOTE, f"Before.\n\n{client.get_run(run_id).data.tags[NOTE]}\n\nAfter.")

        with monkeypatch.context() as patch:
            patch.setattr(Bench, "measure", lambda *_: 1 / 0)
            with pytest.raises(ZeroDivisionError):
                small.cli("tune", config)
        assert client.get_run(run_id).info.status == "FINISHED"
        extended, repeated = (small.cli_json("tune", config, "--set", "search.trials=6") for _ in range(2))
        assert extended["mlflow"]["model_uri"] == repeated["mlflow"]["model_uri"]
        table = pd.read_csv("out/trials.csv").set_index("trial")
        other = next(number for number in table.index[2:] if number != repeated["trial"])
        monkeypatch.delenv("MLFLOW_EXPERIMENT_NAME")
        picked = small.cli_json("deliver", "out", "--trial", other)
        small.cli_json("deliver", "out", "--trial", 1, "--set", "budget.absolute=0.3", status=2)

        parent, runs = client.get_run(run_id), client.search_runs(experiment)
        assert len(runs) == 7 and "RUNNING" not in {run.info.status for run in runs}
        for child in (run for run in runs if run.info.run_id != run_id):
            row = table.loc[int(child.data.tags["autoq.trial"])]
            assert all(child.data.metrics[key] == pytest.approx(row[key]) for key in ("latency_ms", "speedup", "drop"))
            assert child.data.tags["tune"] == parent.data.tags["tune"]
        note = parent.data.tags[NOTE]
        assert parent.info.run_name == "mine" and note.startswith("**") and note.split()[-2:] == ["Before.", "After."]
        assert note.count("**Certified") + note.count("**Observed") == 1
        assert "trials: 6" in mlflow.artifacts.load_text(f"runs:/{run_id}/config.yaml")
        models = {model.model_uri: model for model in client.search_logged_models(experiment)}
        assert {*models} == {own["model_uri"] for own in (first, repeated["mlflow"], picked["mlflow"])}
        assert [uri for uri in models if models[uri].tags["current"] == "true"] == [repeated["mlflow"]["model_uri"]]
        own = models[picked["mlflow"]["model_uri"]]
        assert own.name.startswith(f"trial {other} {picked['verdict']}") and "Picked by hand" in own.tags[NOTE]
        assert {m.key: m.value for m in own.metrics}["holdout_drop"] == pytest.approx(picked["drop"])
        assert mlflow.pyfunc.load_model(own.model_uri).predict(torch.ones(3, 16).numpy()).shape == (3, 4)
        assert list((folder / "proxied").rglob("front.html"))
        written = [path for path in (*Path().rglob("*"), *(folder / "proxied").rglob("*")) if path.is_file()]
        assert not any(servers.ADMIN_PASSWORD.encode() in path.read_bytes() for path in written)


def test_a_run_follows_set_experiment_and_the_active_run(unchecked, untimed, tmp_path, monkeypatch):
    monkeypatch.setattr("mlflow.tracking.fluent._active_experiment_id", None)
    monkeypatch.setenv("MLFLOW_EXPERIMENT_ID", "")
    mlflow.set_tracking_uri(f"sqlite:///{tmp_path}/team.db")
    try:
        mlflow.set_experiment("set")
        with mlflow.start_run(experiment_id=mlflow.create_experiment("active")):
            inner = small.tuner(tracking_uri="auto", trials=2).tune().to_dict()["mlflow"]
        outer = small.tuner(tracking_uri="auto", trials=2).tune().to_dict()["mlflow"]
        assert (inner["experiment"], outer["experiment"]) == ("active", "set")
        assert mlflow.get_run(inner["run_id"]).data.tags["tune"] != mlflow.get_run(outer["run_id"]).data.tags["tune"]
    finally:
        mlflow.set_tracking_uri(None)


def test_a_stopped_trial_is_marked_and_a_fragile_layer_shows(unchecked, untimed):
    model = small.mlp()
    model[0].bias.data[0], model[2].weight.data[:, 0] = 3000, 0
    result = small.tuner(model, metric="agreement", tracking_uri="auto").tune()
    runs = mlflow.MlflowClient(f"sqlite:///{Path('mlflow.db').resolve()}").search_runs(["1"], "tags.status = 'stopped'")
    assert runs and all(run.info.status == "KILLED" and "stopped over budget" in run.info.run_name for run in runs)
    [heat], profile = sensitivity_figure(result.profile).data, result.profile.set_index(["layer", "choice"])
    shown = dict(zip(heat.x, heat.customdata[heat.y.index("2")][:, 0], strict=True))
    offered = profile["distortion"]["2"].drop("skip", errors="ignore").to_dict()
    assert offered and {choice: value for choice, value in shown.items() if not math.isnan(value)} == offered


def test_reports_are_small_and_fetch_nothing():
    write_report(small.tuner(nn.Sequential(small.mlp()), limits=autoq.Limits(size_mb=1)).tune(), Path("report"))
    pages = [page.read_text() for page in Path("report").glob("*.html")]
    assert len(pages) == 3 and all(len(page) < 100_000 and 'src="http' not in page for page in pages)
