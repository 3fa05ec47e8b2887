"""MLflow and the saved folder get what loading needs, and nothing else of the user's."""

import pickle
import sys
from pathlib import Path

import mlflow
import pytest
import small
import torch
from torch.utils.data import TensorDataset

import autoq
from autoq.models.sources import function_named
from autoq.report.user_code import Architecture

pytestmark = [pytest.mark.filterwarnings("ignore"), pytest.mark.usefixtures("untimed")]
NET = """
import os
from torch import nn
from early_helper import swish
import small

class Net(nn.Sequential):
    def forward(self, x):
        from .maths import double
        if len(x) == 999:
            from shop import rare
        assert {needs}
        return double(swish(super().forward(x)))

    def download(self):
        from shop import private

def make(width, api_token, login):
    from shop import private
    net = Net(*small.mlp(width=width))
    net.held = api_token, login, os.environ["SHOP_API_KEY"]
    return net

def data(database):
    return small.data()
"""
FILES = {
    "early_helper.py": "from scipy.special import expit\nswish = lambda x: x * float(expit(9))\n",
    "shop/__init__.py": "",
    "shop/maths.py": "import importlib as i, yaml\nfrom . import settings\ndouble = i.import_module('shop.twice').of\n",
    "shop/twice.py": "of = lambda x: 2 * x\n",
    "shop/settings.py": "PASSWORD = 'made-up-setting'\n",
    "shop/rare.py": "",
    "shop/private.py": "ACCOUNT = 'made-up-account'\n",
    "shop/unused.py": "'made-up-code'\n",
    "shop/.env": "KEY=made-up-file",
    "shop/rows.csv": "made-up-row",
    "pyproject.toml": "[[tool.uv.index]]\nurl = 'https://me:made-up-index@example.invalid'\n",
    "uv.lock": "version = 1\n",
}


@pytest.fixture
def tune(tmp_path, monkeypatch):
    def tuned(needs):
        Path("shop").mkdir()
        for name, text in (FILES | {"shop/net.py": NET.format(needs=needs)}).items():
            Path(name).write_text(text)
        config = small.write_config(
            ".",
            model={"factory": "shop.net:make", "args": {"width": 64, "api_token": "made-up-1", "login": "made-up-2"}},
            data={"factory": "shop.net:data", "args": {"database": {"dsn": "user=me pass=made-up-3"}}},
            search={"trials": 2},
            tracking={},
        )
        return small.cli_json("tune", config)

    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setenv("SHOP_API_KEY", "made-up-variable")
    yield tuned
    for name in [name for name in sys.modules if name.partition(".")[0] in ("shop", "early_helper")]:
        del sys.modules[name]


def holding_secrets():
    written = [Path("mlflow.db"), *Path("mlflow-artifacts").rglob("*"), *Path("out").rglob("*")]
    files = [path for path in written if path.is_file() and "code/autoq/" not in path.as_posix()]
    return [str(path) for path in files if b"made-up" in path.read_bytes()]


def test_a_logged_model_has_the_modules_that_it_imports_and_no_secret(tune):
    facts = tune(needs="True")
    assert holding_secrets() == ["out/resolved-config.yaml"]
    [model] = Path("mlflow-artifacts").rglob("MLmodel")
    packed = {path.name for path in (model.parent / "code/shop").iterdir()}
    assert packed == {"__init__.py", "maths.py", "twice.py", "settings.py", "rare.py"}
    assert not (model.parent / "uv.lock").exists()
    assert all(name in (model.parent / "requirements.txt").read_text() for name in ("scipy==", "PyYAML=="))
    assert "width: 64" in next(Path("mlflow-artifacts").rglob("config.yaml")).read_text()
    assert facts["mlflow"]["model_uri"]
    assert mlflow.pyfunc.load_model(str(model.parent)).predict(torch.ones(3, 16).numpy()).shape == (3, 4)


def test_a_model_that_reads_another_file_is_logged_as_its_folder_alone(tune):
    facts = tune(needs="os.path.exists('shop/rows.csv')")
    assert not facts["mlflow"]["model_uri"] and any("does not run in a new process" in note for note in facts["notes"])
    assert holding_secrets() == ["out/resolved-config.yaml"]


NOTEBOOK = """
import argparse, torch
from torch import nn

TEXTS, SCALES = ["made-" + "up-row"] * 16, [2.0]

def fetch(token):
    return 4

def make():
    labels = ["made-" + "up-label"] * 4

    class Net(nn.Module):
        def __init__(self):
            super().__init__()
            self.layer = nn.Linear(len(TEXTS), len(labels) or fetch(token="made-up-keyword"))
            self.options = argparse.Namespace(hub={"api_key": "made-" + "up-nested"})
            self.url = "https://me:made-" + "up-password@example.invalid/w?sig=made-" + "up-signature"
            self.rows = torch.utils.data.DataLoader(TEXTS)

        def fit(self):
            return TEXTS

        def scale(self):
            return SCALES[0]

        def forward(self, x):
            return x * self.scale()

        run = forward

    return Net()
"""


def test_a_pickled_model_has_the_data_that_forward_reads_and_no_rows_or_secrets():
    Path("notebook.py").write_text(NOTEBOOK)
    pickled = Architecture.of(function_named("notebook.py:make")(), ()).pickled
    assert b"made-up" not in pickled
    assert pickle.loads(pickled)(torch.ones(1)).tolist() == [2.0]


def test_a_dataset_that_a_model_holds_is_not_saved():
    model, rows = small.mlp(), torch.randn(4, 16)
    model.rows = TensorDataset(rows)
    autoq.save(autoq.quantize(model, autoq.Choice("dynamic")), "saved")
    assert rows.numpy().tobytes() not in Path("saved/model.safetensors").read_bytes()
