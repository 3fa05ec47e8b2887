"""Installs the committed tree into new environments, tunes the demo there, and serves it from another process."""

import json
import os
import shutil
import subprocess
import sys
import sysconfig
from importlib.metadata import distribution
from pathlib import Path

import pytest
import requests
import servers
from packaging.requirements import Requirement
from small import ROOT

from autoq.quant.kernels.engine import engine

pytestmark = pytest.mark.install


def run(*command, **environment):
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, env=os.environ | environment)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def needed_by(name, extras=(), found=None):
    found = {} if found is None else found
    for own in map(Requirement, distribution(name).requires or ()):
        wanted = not own.marker or any(own.marker.evaluate({"extra": extra}) for extra in ("", *extras))
        if wanted and (own.name, *own.extras) not in found:
            found[own.name, *own.extras] = distribution(own.name)
            needed_by(own.name, own.extras, found)
    return found.values()


def environment():
    """With only what autoq declares. That is linked from this environment, which saves minutes."""
    run(sys.executable, "-m", "venv", "environment")
    site = Path(sysconfig.get_path("purelib", vars={"base": "environment"}))
    programs = Path("environment/bin").absolute()
    for own in needed_by("autoq"):
        for top in {file.parts[0] for file in own.files} - {"..", "__pycache__"}:
            if not (site / top).exists() and own.name != "setuptools":
                (site / top).symlink_to(own.locate_file(top))
        for entry in own.entry_points.select(group="console_scripts"):  # MLflow serves by running `uvicorn`
            code = f"import pkgutil, sys; sys.exit(pkgutil.resolve_name('{entry.module}:{entry.attr}')())"
            (programs / entry.name).write_text(f'#!/bin/sh\nexec "{programs}/python" -c "{code}" "$@"\n')
            (programs / entry.name).chmod(0o755)
    return programs


def engine_in(programs, **settings):
    code = "from autoq.quant.kernels import engine; print(engine.__file__, engine.engine().name)"
    place, name = run(programs / "python", "-c", code, **settings).rsplit(maxsplit=1)
    assert Path(place).is_relative_to(programs.parent)
    return name


def test_a_git_url_installs_even_with_no_compiler():
    programs = environment()
    run(programs / "pip", "install", "-c", ROOT / "constraints.txt", f"git+{ROOT.as_uri()}", CC="false")
    assert "it was not built" in run(programs / "autoq", "doctor")


def test_a_wheel_needs_no_compiler_and_its_logged_model_no_autoq(tmp_path):
    run("git", "clone", ROOT, "clone")
    run(sys.executable, "-m", "build", "--wheel", "--no-isolation", "--outdir", "dist", "clone")
    wheel, programs = next(Path("dist").glob("*.whl")), environment()
    if sys.platform == "linux":
        report = " ".join(run(sys.executable, "-m", "auditwheel", "show", wheel).split())
        assert 'consistent with the following platform tag: "manylinux' in report
    bare = {"PATH": str(programs), "CC": "false"}
    run(programs / "pip", "install", "-c", ROOT / "constraints.txt", wheel, **bare)
    assert engine_in(programs, **bare) == engine().name
    shutil.copytree(ROOT / "experiments/demo", "experiments/demo")
    settings = "--set", "objective=size", "--set", "search.trials=2", "--set", "budget.absolute=0.9", "--json"
    facts = json.loads(run(programs / "autoq", "tune", "experiments/demo/config.yaml", *settings, **bare))
    assert facts["verdict"] != "missed"
    run(programs / "pip", "uninstall", "-y", "autoq")
    shutil.rmtree("experiments")
    store = f"sqlite:///{tmp_path}/mlflow.db"
    with servers.model_server(facts["mlflow"]["model_uri"], store, str(programs / "python")) as (url, _):
        for rows in 1, 5:
            answer = requests.post(f"{url}/invocations", json={"inputs": [[0.5] * 64] * rows})
            assert answer.ok, answer.text
            assert [len(row) for row in answer.json()["predictions"]] == [10] * rows
