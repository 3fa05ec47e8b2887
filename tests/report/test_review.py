"""What a reviewer reads in MLflow, after each thing that can happen to a study."""

import os
import signal
from types import SimpleNamespace

import mlflow
import pytest
import small
from torch import nn

import autoq
from autoq.measure.workload import Timing
from autoq.report import databricks
from autoq.search.bench import Bench
from autoq.search.loop import Loop

pytestmark = [pytest.mark.filterwarnings("ignore"), pytest.mark.usefixtures("unchecked", "untimed")]
NOTE = "mlflow.note.content"


@pytest.fixture(scope="module")
def uri(tmp_path_factory):
    return f"sqlite:///{tmp_path_factory.mktemp('store')}/mlflow.db"


@pytest.fixture
def record(uri, request):
    """Tunes into an experiment of the test's own, and reads that back."""
    client = mlflow.MlflowClient(uri)

    def experiment():
        return [client.get_experiment_by_name(request.node.name).experiment_id]

    def tune(model=None, **settings):
        given = {"tracking_uri": uri, "experiment": request.node.name, "storage": "s.journal", "trials": 2}
        return small.tuner(model, **given | settings).tune()

    def parent():
        [run] = [run for run in client.search_runs(experiment()) if "autoq.study" in run.data.tags]
        return run

    def children():
        runs = client.search_runs(experiment())
        return {int(run.data.tags["autoq.trial"]): run for run in runs if "autoq.trial" in run.data.tags}

    def models():
        return {model.model_uri: model for model in client.search_logged_models(experiment())}

    return SimpleNamespace(client=client, tune=tune, parent=parent, children=children, models=models)


def uri_of(result):
    return result.to_dict()["mlflow"]["model_uri"]


def test_tuning_again_leaves_one_figure_and_the_users_words(record, monkeypatch):
    def run_at(speedup, **settings):
        def race(bench, models, *_):
            return 30.0, [Timing(1 / speedup if small.quantized_layers(m) else 1.0, 1, 0, 0) for m in models]

        monkeypatch.setattr(Bench, "_race", race)
        return record.tune(**settings)

    run_at(6.1)
    run_id = record.parent().info.run_id
    record.client.set_tag(run_id, NOTE, record.parent().data.tags[NOTE].replace("\n- ", "\nShip it.\n- ", 1))
    for trials, count in (2, 1), (3, 2):
        result = run_at(2.28, trials=trials)
        model, figure = record.models()[uri_of(result)], f"{result.speedup:.2f}"
        assert len(record.models()) == count and f"{figure.replace('.', '_')}x" in model.name
        assert f"{figure}× the speed" in model.tags[NOTE]
        assert [metric.value for metric in model.metrics if metric.key == "model_speedup"] == [result.speedup]
        assert len(record.client.get_metric_history(run_id, "speedup")) <= 2
    note = record.parent().data.tags[NOTE]
    assert note.startswith("**Certified") and "2.28×" in note.splitlines()[0] and note.endswith("\n\nShip it.")
    assert note.count("**Certified") == 1


def test_a_search_that_runs_out_of_time_says_so_and_how_to_go_on(record, monkeypatch):
    monkeypatch.setattr(Loop, "_seconds_left", lambda loop: 0)
    result = record.tune(trials=14, metric="cosine", budget=autoq.Budget(absolute=1e-12))
    note = record.parent().data.tags[NOTE]
    assert result.verdict == "missed" and note.startswith("**Missed: time ran out after 2 trials")
    assert "raise the timeout" in note.splitlines()[0] and "2 of 14" in note and "o plan" not in note


def test_an_extended_search_names_the_best_certified_trial(record):
    first = record.tune(trials=3)
    extended = record.tune(trials=8)
    assert first.verdict == "certified" and extended.trials["size_mb"].min() < extended.trials["size_mb"][first.trial]
    assert record.parent().data.tags[NOTE].startswith(f"**Certified: trial {first.trial} ")


def test_a_picked_float_model_is_no_miss_and_each_list_marks_the_current_model(record):
    result = record.tune()
    picked = result.deliver(0)
    model = record.models()[uri_of(picked)]
    assert "the float model, was picked" in model.tags[NOTE] and "Missed" not in model.tags[NOTE] + repr(picked)
    sources = {uri: model.tags["mlflow.source.name"] for uri, model in record.models().items()}
    assert sources == {uri_of(result): "current, by autoq", uri_of(picked): "picked, by autoq"}
    share = result.to_dict()["size_mb"] / result.to_dict()["float_size_mb"]
    assert record.parent().info.run_name.startswith(f"certified {share:.0%} size, trial 1: Sequential")
    assert [run.info.run_name[:16] for _, run in sorted(record.children().items())] == [
        "trial 0: float [",
        "current: trial 1",
    ]


def test_checks_and_limits_have_columns_of_their_own(record):
    checks = [autoq.Check("cosine", autoq.Budget(absolute=0.1)), autoq.Check("accuracy", autoq.Budget(0.5), by="label")]
    result = record.tune(checks=checks, limits=autoq.Limits(size_mb=0.02))
    parent, child = record.parent().data, record.children()[1].data
    assert parent.params["limit_size_mb"] == "0.02" and parent.params["budget of cosine"] == "0.1"
    assert not parent.params.keys() & parent.metrics.keys()
    for name in "cosine", "accuracy by label":
        assert child.metrics[f"drop of {name}"] == result.trials[f"drop of {name}"][1]
        assert parent.metrics[f"drop of {name}"] == result.checks.set_index("check")["drop"][[name]].max()


def test_a_terminated_run_is_killed_and_keeps_its_trials(record, monkeypatch):
    measure = Bench.measure

    def terminated(bench, trial):
        if trial.number == 2:
            assert signal.getsignal(signal.SIGTERM) != signal.SIG_DFL
            os.kill(os.getpid(), signal.SIGTERM)
        return measure(bench, trial)

    with monkeypatch.context() as patch, pytest.raises(SystemExit, match="143"):
        patch.setattr(Bench, "measure", terminated)
        record.tune(trials=3)
    assert record.parent().info.status == "KILLED" and signal.getsignal(signal.SIGTERM) == signal.SIG_DFL
    assert [run.info.status for run in record.children().values()] == ["FINISHED"] * 2
    assert len(record.tune(trials=3).trials) == 3 and record.parent().info.status == "FINISHED"


def test_layers_whose_names_mlflow_would_confuse_each_have_a_column(record):
    model = nn.Sequential()
    for name, layer in zip(["CD4+", "a", "CD4*", "b", "cd4_"], small.mlp(), strict=True):
        model.add_module(name, layer)
    record.tune(model)
    assert len({key.casefold() for key in record.children()[1].data.params if key.startswith("layer.")}) == 3


def test_the_callers_active_model_gains_nothing(record, uri, monkeypatch):
    monkeypatch.setenv("MLFLOW_TRACKING_URI", uri)
    named, active = (record.client.create_logged_model("0", name).model_id for name in ("named", "active"))
    monkeypatch.setenv("MLFLOW_ACTIVE_MODEL_ID", named)
    try:
        mlflow.set_active_model(model_id=active)
        record.tune()
        assert (mlflow.get_active_model_id(), os.environ["MLFLOW_ACTIVE_MODEL_ID"]) == (active, named)
    finally:
        mlflow.clear_active_model()
    assert not any(record.client.get_logged_model(own).metrics for own in (named, active))


def test_a_database_that_does_not_open_is_refused_without_waiting(monkeypatch):
    os.mkdir("folder.db")
    monkeypatch.setattr("time.sleep", lambda seconds: pytest.fail("it waited"))
    with pytest.raises(autoq.InputError, match="unable to open database"):
        small.tuner(tracking_uri="sqlite:///folder.db").tune()


def test_databricks_is_a_server_whose_experiments_are_paths(record, monkeypatch):
    """A local store stands in for the workspace."""
    answer = SimpleNamespace(status_code=200, json=lambda: {"userName": "someone"})
    monkeypatch.setattr(
        databricks, "get_databricks_host_creds", lambda uri: SimpleNamespace(host="https://host.invalid")
    )
    monkeypatch.setattr(databricks, "http_request", lambda *_: answer)
    monkeypatch.setattr(mlflow, "MlflowClient", lambda uri: record.client)
    logged = small.tuner(tracking_uri="databricks", trials=2).tune().to_dict()["mlflow"]
    assert logged["experiment"] == "/Users/someone/autoq" and logged["ui"] == "https://host.invalid"
    assert logged["link"].startswith("https://host.invalid/ml/experiments/")

    answer.status_code = 403
    with pytest.raises(autoq.InputError, match="give the experiment as a path"):
        small.tuner(tracking_uri="databricks://team", experiment="plain").tune()
    monkeypatch.setattr(record.client, "get_experiment_by_name", lambda name: 1 / 0)
    result = small.tuner(tracking_uri="databricks", experiment="/Shared/team", trials=2).tune()
    assert any("The run goes on without it" in note for note in result.notes)
