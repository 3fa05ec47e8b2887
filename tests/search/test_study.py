import json
import os
import shutil
import signal
import subprocess
import sys
from itertools import pairwise
from pathlib import Path

import optuna
import pytest
import servers
import small
from mlflow import MlflowClient
from servers import PASSWORD

import autoq
from autoq.measure.workload import Timing
from autoq.passwords import masked
from autoq.search.bench import Bench
from autoq.search.study import open_storage

pytestmark = pytest.mark.filterwarnings("ignore")

# The model logs when it runs, and whether its process is then taking a timing.
WATCHED = """
import os, sys, time
import small
from autoq.search import bench

timing, race = False, bench.Bench._race

def noting(*args):
    global timing
    timing = True
    try:
        return race(*args)
    finally:
        timing = False

bench.Bench._race = noting

def note(module, args):
    with open("calls.log", "a") as log:
        log.write(f"{os.getpid()} {timing}\\n")

def model():
    network = small.mlp()
    network.register_forward_pre_hook(note)
    return network

def data():
    open(f"ready-{os.getpid()}", "w").close()
    return small.data()
"""


def start(*args):
    environment = os.environ | {"PYTHONPATH": str(small.ROOT / "tests")}
    return subprocess.Popen(
        [sys.executable, "-m", "autoq", *args],
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        env=environment,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.default_int_handler),  # a background job ignores it
    )


def finished(storage):
    opened = open_storage(storage)
    study = optuna.load_study(study_name=opened.get_all_studies()[0].study_name, storage=opened)
    return [trial for trial in study.trials if "trial" in trial.user_attrs]


def read_until(process, text):
    for line in process.stdout:
        if line.startswith(text):
            return
    pytest.fail(f"the run ended before {text}")


def test_a_killed_run_goes_on_with_nothing_lost_or_repeated():
    config = small.write_config(
        ".", search={"trials": 14, "strategy": "random", "patience": None}, tracking={"uri": "sqlite:///mlflow.db"}
    )
    with start("tune", config) as process:
        read_until(process, "Trial 4")
        process.kill()
    before = [trial.user_attrs for trial in finished("out/study.journal")]
    assert 5 <= len(before) < 14
    assert small.cli_json("tune", config)["trials"] == 14
    after = [trial.user_attrs for trial in finished("out/study.journal")]
    assert after[: len(before)] == before and len({attrs["key"] for attrs in after}) == 14
    client = MlflowClient(f"sqlite:///{Path('mlflow.db').resolve()}")
    runs = client.search_runs([client.get_experiment_by_name("autoq").experiment_id])
    assert sum("mlflow.parentRunId" not in run.data.tags for run in runs) == 1
    assert len(runs) == 15 and {run.info.status for run in runs} <= {"FINISHED", "KILLED"}


def test_ctrl_c_delivers_the_best_so_far():
    config = small.write_config(".", search={"trials": 5000, "strategy": "random", "patience": None})
    with start("tune", config) as process:
        read_until(process, "Trial 3")
        process.send_signal(signal.SIGINT)
        printed = process.stdout.read()
    assert process.returncode == 0, printed
    assert json.loads(Path("out/result.json").read_text())["search_ended_because"] == "it was interrupted"


@pytest.mark.parametrize(
    ("change", "named"),
    [
        ({"model": small.mlp(width=32)}, "model"),
        ({"holdout": small.labelled(640, 9)}, "data"),
        ({"space": [{"layers": "0", "mode": "skip"}]}, "space"),
    ],
)
def test_a_change_starts_a_new_study(change, named):
    first, second = (
        small.tuner(storage="s.journal", trials=3, metric="cosine", **settings).tune() for settings in ({}, change)
    )
    assert first.to_dict()["study"] != second.to_dict()["study"] and len(second.trials) == 3
    assert any(note.startswith(f"The {named} changed") for note in second.notes)


def test_another_cpu_is_never_mixed_in(monkeypatch):
    first = small.tuner(storage="s.journal", trials=3).tune()
    monkeypatch.setattr("autoq.quant.machine.cpu", lambda: "another CPU")
    with pytest.raises(autoq.InputError, match="this worker's CPU is another CPU"):
        small.tuner(storage="s.journal").work()
    assert small.tuner(storage="s.journal", trials=3).tune().to_dict()["study"] != first.to_dict()["study"]


def test_a_study_timed_on_other_kernels_keeps_its_trials_and_times_them_again(monkeypatch):
    first = small.tuner(storage="s.journal", trials=4).tune()
    monkeypatch.setattr("autoq.search.setup.kernel_set", lambda: "other kernels")
    with pytest.raises(autoq.InputError, match="this worker's kernels are other kernels"):
        small.tuner(storage="s.journal").work()
    monkeypatch.setattr(Bench, "_race", lambda _, models, *__: (7.0, [Timing(1, 1, 0, 0)] * len(models)))
    for extended in (
        small.tuner(storage="s.journal", trials=5).tune(),
        small.tuner(storage="s.journal", trials=5).tune(),
    ):
        assert extended.to_dict()["study"] == first.to_dict()["study"]
        assert extended.trials["distortion"][:4].equals(first.trials["distortion"])
        assert list(extended.trials["latency_ms"]) == [7] * 5


def test_a_finished_study_gives_the_same_verdict_without_new_trials(monkeypatch):
    first = small.tuner(storage="s.journal", trials=30).tune()
    monkeypatch.setattr(Bench, "measure", lambda *_: pytest.fail("a trial ran"))
    second = small.tuner(storage="s.journal", trials=30).tune()
    assert (second.trial, second.verdict, second.drop_bound) == (first.trial, "certified", first.drop_bound)


def test_a_study_stored_in_format_1_still_opens():
    from autoq.search.trial import from_json

    shutil.copy(small.ROOT / "tests/fixtures/format-1/study.journal", "old.journal")
    trials = [from_json(stored.user_attrs["trial"]) for stored in finished("old.journal")]
    assert [trial.origin for trial in trials] == ["float", "uniform dynamic", "uniform static minmax"]
    assert trials[2].plan["0"].observer == "minmax" and trials[2].metric == 1


@pytest.fixture
def postgresql():
    with servers.postgresql() as uri:
        yield uri


@pytest.mark.parametrize("kind", ["journal", "postgresql"])
@pytest.mark.servers
def test_workers_share_a_study_and_time_alone(kind, request):
    storage = request.getfixturevalue(kind) if kind == "postgresql" else str(Path("shared.journal").resolve())
    Path("watched.py").write_text(WATCHED)
    search = {"trials": 20, "strategy": "random", "patience": None, "storage": storage}
    config = small.write_config(
        ".",
        model={"factory": "watched.py:model"},
        data={"factory": "watched.py:data"},
        search=search,
        tracking={"uri": "sqlite:///mlflow.db"},
    )
    workers = [start("tune", config, "--worker") for _ in range(2)]
    printed = "".join(worker.communicate()[0] for worker in workers)
    assert [worker.returncode for worker in workers] == [0, 0], printed
    trials = finished(storage)
    assert len({trial.user_attrs["key"] for trial in trials}) == len(trials) == 20
    assert {trial.user_attrs["owner"]["pid"] for trial in trials} == {worker.pid for worker in workers}
    calls = [line.split() for line in Path("calls.log").read_text().splitlines()]
    timed_runs = sum(call[1] == "True" and call != before for before, call in pairwise(calls))
    assert timed_runs <= 20  # a timing that another worker's call cut into would count twice
    with start("tune", config) as process:
        printed += process.stdout.read()
    assert process.returncode == 0 and "Certified" in printed
    written = b"".join(p.read_bytes() for p in Path().rglob("*") if p.is_file() and p != Path("config.yaml"))
    assert PASSWORD not in printed and PASSWORD.encode() not in written


def test_a_wrong_password_is_not_echoed(postgresql):
    with pytest.raises(autoq.InputError, match="cannot open") as caught:
        small.tuner(storage=postgresql.replace(PASSWORD, "wrong-pass")).tune()
    assert "wrong-pass" not in str(caught.value)


@pytest.mark.parametrize(
    ("uri", "shown"),
    [
        ("postgresql://me:p%40ss@db/x", "postgresql://me:***@db/x"),
        ("https://me:a@b/c@host", "https://me:***@host"),
        ("postgresql://db/x?user=me&password=pw&ssl=1", "postgresql://db/x?user=me&password=***&ssl=1"),
        ("http://bob@corp:pw@host:5000", "http://bob@corp:***@host:5000"),
        ("postgresql://CORP/bob:two words@db/x", "postgresql://CORP/bob:***@db/x"),
        ("https://a-token@host/x?api_key=k", "https://***@host/x?api_key=***"),
        ("sqlite:////data/a:b@c.db", "sqlite:////data/a:b@c.db"),
        ("http://localhost:5000", "http://localhost:5000"),
    ],
)
def test_passwords_are_masked(uri, shown):
    assert masked(uri, uri) == shown
