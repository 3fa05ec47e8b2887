"""Installs the committed tree into empty environments, tunes the demo there, and serves it from another process."""

import json
import shutil
import subprocess
import sys

import pytest
import requests
import servers
from small import ROOT

pytestmark = pytest.mark.install


def run(*command):
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_an_installed_autoq_tunes_the_demo_and_serves_it(source, tmp_path):
    target = f"git+{ROOT.as_uri()}"
    if source == "wheel":
        run("git", "clone", ROOT, "clone")
        run(sys.executable, "-m", "build", "--wheel", "--outdir", "dist", "clone")
        target = next((tmp_path / "dist").glob("*.whl"))
    run(sys.executable, "-m", "venv", "environment")
    programs = tmp_path / "environment/bin"
    run(programs / "pip", "install", "--no-compile", "-c", ROOT / "constraints.txt", target)
    shutil.copytree(ROOT / "experiments/demo", "experiments/demo")
    facts = json.loads(
        run(programs / "autoq", "tune", "experiments/demo/config.yaml", "--set", "objective=size", "--json")
    )
    assert facts["verdict"] != "missed"
    # The logged model carries its own code.
    run(programs / "pip", "uninstall", "-y", "autoq")
    shutil.rmtree("experiments")
    with servers.model_server(
        facts["mlflow"]["model_uri"], f"sqlite:///{tmp_path}/mlflow.db", str(programs / "python")
    ) as (url, _):
        for rows in 1, 5:
            answer = requests.post(f"{url}/invocations", json={"inputs": [[0.5] * 64] * rows})
            assert answer.ok, answer.text
            assert [len(row) for row in answer.json()["predictions"]] == [10] * rows
