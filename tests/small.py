"""Small models and data that many tests use. Configs name the functions here as factories."""

import json
import os
import subprocess
import sys
from pathlib import Path

import torch
import yaml
from torch import nn
from typer.testing import CliRunner

import autoq
from autoq.cli import app
from autoq.quant.layers.base import QuantLayer

ROOT = Path(__file__).parent.parent


def mlp(seed=0, width=64):
    with torch.random.fork_rng():
        torch.manual_seed(seed)
        layers = [nn.Linear(16, width), nn.ReLU(), nn.Linear(width, width), nn.ReLU(), nn.Linear(width, 4)]
        for layer in layers[::2]:
            nn.init.kaiming_normal_(layer.weight)
    return nn.Sequential(*layers).eval()


def labelled(rows, seed, size=32):
    """Rows that `mlp()` classifies correctly and by a clear margin."""
    x = torch.randn(4 * rows, 16, generator=torch.Generator().manual_seed(seed))
    top = mlp()(x).detach().topk(2)
    clear = (top.values[:, 0] - top.values[:, 1] > 0.3).nonzero()[:rows, 0]
    return list(zip(x[clear].split(size), top.indices[clear, 0].split(size), strict=True))


def data(holdout=640):
    return {"calibration": labelled(128, 1), "validation": labelled(256, 2), "holdout": labelled(holdout, 3)}


def tuner(model=None, **settings):
    """Minimises size by default, so that no outcome depends on a timing."""
    defaults = {"objective": "size", "budget": autoq.Budget(absolute=0.02), "trials": 6, "tracking_uri": None}
    return autoq.Tuner(mlp() if model is None else model, **data() | defaults | settings)


def quantized_layers(model):
    layers = {name: module for name, module in model.named_modules() if isinstance(module, QuantLayer)}
    return {name for name, layer in layers.items() if layer.choice.mode != "skip"}


def write_config(folder, **changes):
    settings = {
        "model": {"factory": f"{__file__}:mlp"},
        "data": {"factory": f"{__file__}:data"},
        "budget": {"absolute": 0.03},
        "objective": "size",
        "search": {"trials": 5},
        "tracking": {"uri": None},
    }
    path = Path(folder, "config.yaml")
    path.write_text(yaml.safe_dump(settings | changes))
    return str(path)


def cli(*args):
    return CliRunner().invoke(app, list(map(str, args)), catch_exceptions=False)


def cli_json(*args, status=0):
    done = cli(*args, "--json")
    assert done.exit_code == status, done.stderr
    return json.loads(done.stdout)


def python(code, **environment):
    paths = os.pathsep.join([str(ROOT / "tests"), str(ROOT / "tests/quant")])
    done = subprocess.run(
        [sys.executable, "-c", code],
        capture_output=True,
        text=True,
        env=os.environ | {"PYTHONPATH": paths} | environment,
    )
    assert done.returncode == 0, done.stderr
    return done.stdout


class Block(nn.Module):
    def __init__(self, inputs, outputs):
        super().__init__()
        self.first, self.norm1 = nn.Conv2d(inputs, outputs, 3, padding=1, bias=False), nn.BatchNorm2d(outputs)
        self.second, self.norm2 = nn.Conv2d(outputs, outputs, 3, padding=1, bias=False), nn.BatchNorm2d(outputs)
        self.shortcut = nn.Identity() if inputs == outputs else nn.Conv2d(inputs, outputs, 1)
        self.relu = nn.ReLU(inplace=True)

    def forward(self, x):
        y = self.norm2(self.second(self.relu(self.norm1(self.first(x)))))
        y += self.shortcut(x)
        return self.relu(y)


def resnet():
    torch.manual_seed(0)
    model = nn.Sequential(
        nn.Conv2d(3, 8, 3, padding=1), nn.BatchNorm2d(8), nn.ReLU(), nn.MaxPool2d(2), Block(8, 24), Block(24, 24),
        Block(24, 24), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(24, 5),
    )  # fmt: skip
    for module in model.modules():
        if isinstance(module, nn.BatchNorm2d):
            nn.init.normal_(module.weight, 0.5, 0.6)
            nn.init.normal_(module.bias, 0, 0.2)
            module.momentum = None
    model(torch.randn(16, 3, 12, 12))
    return model.eval()


def pictures():
    random = torch.Generator().manual_seed(0)
    return {
        name: [torch.randn(8, 3, 12, 12, generator=random) for _ in range(3)]
        for name in ("calibration", "validation", "holdout")
    }


def bert(layers=1, **settings):
    from transformers import BertConfig, BertForSequenceClassification

    sizes = {"vocab_size": 100, "hidden_size": 32, "intermediate_size": 64, "num_attention_heads": 4}
    return BertForSequenceClassification(BertConfig(num_hidden_layers=layers, **sizes | settings)).eval()


def tokens(rows, length):
    mask = torch.ones(rows, length, dtype=torch.long)
    mask[0, -2:] = 0
    return {"input_ids": torch.randint(3, 100, (rows, length)), "attention_mask": mask}
