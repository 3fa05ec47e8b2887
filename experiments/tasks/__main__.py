"""Tunes each task's example, checks its float score, and has its folder answer a raw input with no network."""

import json
import os
import subprocess
import sys
import tempfile
import warnings
from pathlib import Path

import torch

from autoq.commands import runs
from autoq.config import Config
from autoq.config_file import read_config
from autoq.tasks.base import Row, task_class
from autoq.tasks.hub import Checkpoint
from autoq.tuner import tune
from experiments import setups
from experiments.tasks.evaluators import EVALUATORS

_ANSWER = """
import json, pathlib, sys, torch, autoq
from autoq.config import Config
from autoq.tasks.base import Row, task_class
from autoq.tasks.hub import Checkpoint
for config, inputs in json.load(sys.stdin):
    config = Config.model_validate(config)
    folder = f"{config.output}/model"
    task = task_class(config.data.task)(config, Checkpoint(folder))
    inputs = [pathlib.Path(own).read_bytes() if own.endswith(".wav") else own for own in inputs]
    with torch.no_grad():
        print(config.data.task, str(task.answer(autoq.load(folder), [Row("", tuple(inputs))]))[:150])
"""


def config_for(name: str, data: Path, cache: Path, *overrides: str) -> Config:
    settings = [f"data.root={data}", "tracking.uri=null", f"output={cache / 'tasks' / name}", *overrides]
    return read_config(Path(__file__).with_name(f"{name}.yaml"), settings)


def holdout_of(config: Config) -> list[Row]:
    return list(task_class(config.data.task)(config, Checkpoint(config.model.huggingface)).rows("holdout"))


def facts_of(config: Config) -> dict:
    if not (file := Path(config.output, "result.json")).exists():
        runs.write(tune(runs.prepare(config)), config, Path(config.output))
    facts = json.loads(file.read_bytes())
    if "evaluator" not in facts:
        with torch.no_grad():
            facts["evaluator"] = EVALUATORS[config.data.task](config, holdout_of(config))
        file.write_text(json.dumps(facts))
    return facts


if __name__ == "__main__":
    parser = setups.arguments(__doc__)
    parser.add_argument("tasks", nargs="*", default=list(EVALUATORS))
    args, requests = parser.parse_args(), []
    warnings.simplefilter("ignore")
    print("| Task | Rows | Metric | Float | Its evaluator | Drop | Verdict | Speed-up | MB |\n" + "|---" * 9 + "|")
    for name in args.tasks:
        own = facts_of(config := config_for(name, args.data, args.cache))
        drop = (own["float_metric"] - own["metric"]) * (1 if own["higher_is_better"] else -1)
        figures = f"{own['float_metric']:.4f} | {own['evaluator']:.4f} | {drop:+.4f}"
        gains = f"{own['speedup']:.1f}× | {own['size_mb']:.0f}, from {own['float_size_mb']:.0f}"
        print(
            f"| `{name}` | {own['holdout_rows']} | `{own['metric_name']}` | {figures} | {own['verdict']} | {gains} |",
            flush=True,
        )
        inputs = [" ".join(item) if isinstance(item, tuple) else str(item) for item in holdout_of(config)[0].inputs]
        requests.append((config.shareable(), inputs))
    with tempfile.TemporaryDirectory() as empty:
        offline = os.environ | {"HF_HUB_OFFLINE": "1", "HF_HOME": empty, "HF_HUB_CACHE": empty}
        subprocess.run([sys.executable, "-c", _ANSWER], input=json.dumps(requests), text=True, env=offline, check=True)
