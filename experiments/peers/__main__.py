"""autoq against other tools. Each contestant is built and scored once and cached; all are then timed in one run."""

import hashlib
import inspect
import json
import logging
import random
import subprocess
import warnings
from collections.abc import Callable
from functools import partial
from importlib.metadata import version
from pathlib import Path
from typing import Any

import numpy as np
from torch import nn

import autoq
from autoq.config import Config
from autoq.measure.latency import interleave
from autoq.quant import machine
from autoq.search.bench import Bench
from autoq.tasks.job import tuner_for
from autoq.tasks.text import FeatureExtraction
from experiments import setups
from experiments.peers import on_onnx, on_torch
from experiments.peers.recipes import Peer, best_recipe

PADDED = "32 padded"
CASES: dict[str, list[Any]] = {
    "sst2": [(1, 32), (1, 128), (8, 128)],
    "minilm": [PADDED],
    "resnet50": [(1,), (8,)],
    "vit": [(1,), (8,)],
    "distilgpt2": [(1, 128)],
}
PEERS: dict[str, type[Peer]] = {
    "Eager float": on_torch.EagerFloat,
    "ONNX Runtime float": on_onnx.OnnxRuntimeFloat,
    "OpenVINO float": on_onnx.OpenVinoFloat,
    "torch's own int8": on_torch.TorchInt8,
    "ONNX Runtime int8": on_onnx.OnnxRuntimeInt8,
    "NNCF on OpenVINO": on_onnx.Nncf,
    "torchao, compiled": on_torch.TorchAo,
}


def _key(*parts: Any) -> str:
    return hashlib.sha256(repr((machine.cpu(), *parts)).encode()).hexdigest()[:8]


def _commit(overrides: list[str]) -> str:
    """The last commit that changed the product or a config, and a key for what was changed since."""
    paths = ["--", "autoq", "strategies", "experiments/*/config.yaml"]
    last, changes = (
        subprocess.check_output(["git", *command, *paths], cwd=setups.HERE.parent, text=True)
        for command in (["log", "-1", "--format=%h"], ["diff", "HEAD"])
    )
    return f"{last.strip()}-{_key(changes, overrides)}"


def _cached(file: Path, make: Callable[[], dict[str, Any]]) -> dict[str, Any]:
    if not file.exists():
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_text(json.dumps(make(), indent=1))
    return json.loads(file.read_text())


def tune(config: Config, shared: Bench) -> dict[str, Any]:
    tuner = tuner_for(config, progress=True)
    tuner.__class__, tuner.holdout = setups.Keeping, shared.holdout
    result = tuner.tune()
    print(result)
    result.save(Path(config.output, "model"))
    return {"drop": result.drop, "mb": result.to_dict()["size_mb"], "verdict": result.verdict}


def batches_of(case: Any, config: Config, bench: Bench) -> list[dict[str, Any]]:
    if case == PADDED:  # real sentences in the order that they might come in, each batch padded to its longest
        task = FeatureExtraction(config)
        rows = random.Random(0).sample(task._rows("holdout"), 4 * 32)
        return [task._encode(rows[start::4], padding=True, return_tensors="pt") for start in range(4)]
    cut = {name: tensor[:, : case[1]] if len(case) > 1 else tensor for name, tensor in bench.example.items()}
    return [{name: tensor.expand(case[0], *tensor.shape[1:]).contiguous() for name, tensor in cut.items()}]


def milliseconds(bench: Bench, models: dict[str, nn.Module], batches: list[Any]) -> dict[str, float]:
    """For a batch: the median ratio to eager float in the same round, times eager float's median."""
    calls = [[bench.settings.caller.bind(model, batch) for batch in batches] for model in models.values()]
    seconds = interleave([lambda own=own: [call() for call in own] for own in calls], 60, (9, 101), settle=True)
    return dict(
        zip(models, np.median(seconds / seconds[0], 1) * np.median(seconds[0]) * 1e3 / len(batches), strict=True)
    )


def show(name: str, bench: Bench, columns: list[dict[str, float]], scores: dict[str, Any]) -> list[float]:
    """Prints the model's table. Returns, for each case, autoq's speed over the fastest qualifying peer's."""
    budget = bench.settings.budget
    titles = [case if case == PADDED else "×".join(map(str, case)) for case in CASES[name]]
    print(f"\n| {name} | {' | '.join(titles)} | drop | MB | recipe |\n" + "|---" * (len(columns) + 4) + "|")
    kept = [entrant for entrant, score in scores.items() if budget.allows(score["drop"])]
    for entrant, score in scores.items():
        cells = " | ".join(f"{column[entrant]:.1f}" for column in columns)
        drop = budget.show(score["drop"]) + ("" if entrant in kept else " (over)")
        words = (
            score.get("verdict"),
            score.get("variant"),
            score.get("excluded") and f"{len(score['excluded'])} excluded",
        )
        print(f"| {entrant} | {cells} | {drop} | {score['mb']:.0f} | {', '.join(filter(None, words))} |")
    ratios = [min(column[peer] for peer in kept if peer in PEERS) / column["autoq"] for column in columns]
    print(f"| **autoq over the fastest qualifying peer** | {' | '.join(f'{ratio:.2f}×' for ratio in ratios)} | | | |")
    return ratios


def main() -> None:
    parser = setups.arguments(__doc__)
    parser.add_argument("models", nargs="*", default=list(CASES))
    parser.add_argument("--set", action="append", default=[], help="a config override for autoq's search")
    parser.add_argument("--build", action="append", choices=[*PEERS, "autoq"], help="only build and score this one")
    args = parser.parse_args()
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    ratios, tools = [], [version(name) for name in ("torch", "torchao", "onnxruntime", "openvino", "nncf")]
    for name in args.models:
        config, scores, makers = setups.config(name, args.data), {}, {}
        with setups.bench_for(config) as bench:
            for title, kind in PEERS.items():
                if title in (args.build or PEERS):
                    key = _key(tools, inspect.getsource(kind), bench.settings.budget, bench.splits.holdout.checksum())
                    peer = kind(bench, args.cache / name / f"{kind.__name__}-{key}")
                    scores[title] = found = _cached(peer.folder / "score.json", partial(best_recipe, peer))
                    makers[title] = partial(peer.for_timing, found["variant"], found["excluded"])
            if "autoq" in (args.build or ["autoq"]):
                folder = args.cache / name / f"autoq-{_commit(args.set)}"
                own = setups.config(name, args.data, f"output={folder}", *args.set)
                scores["autoq"] = _cached(folder / "score.json", partial(tune, own, bench))
                makers["autoq"] = partial(autoq.load, folder / "model")
            if not args.build:
                models = {title: make() for title, make in makers.items()}
                columns = [milliseconds(bench, models, batches_of(case, config, bench)) for case in CASES[name]]
                ratios += show(name, bench, columns, scores)
    if ratios:
        print(f"\nGeometric mean over {len(ratios)} cases: {np.exp(np.log(ratios).mean()):.2f}×, on {machine.cpu()}")


if __name__ == "__main__":
    main()
