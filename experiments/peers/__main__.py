"""autoq against other tools, all timed in one run.

A peer is scored, and its best recipe within the budget found, only if it might be the fastest. Scores are cached.
"""

import hashlib
import inspect
import json
import logging
import subprocess
import warnings
from collections.abc import Callable
from functools import cache, partial
from importlib.metadata import version
from pathlib import Path
from typing import Any

import numpy as np
from torch import nn

import autoq
from autoq.config import Config
from autoq.measure.latency import interleave
from autoq.quant import machine
from autoq.search.setup import Setup
from autoq.tasks.job import job_for
from autoq.tuner import tune
from experiments import setups
from experiments.peers import on_onnx, on_torch
from experiments.peers.recipes import Peer, best_recipe

PADDED = "32 padded"  # the config's own workload
_CLOSE = 1.15  # a peer that takes up to this many times the best qualifying peer's time is scored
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
    "NNCF, products only": on_onnx.NncfProductsOnly,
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


def tuned(config: Config) -> dict[str, Any]:
    result = tune(job_for(config, progress=True))
    print(result)
    result.save(Path(config.output, "model"))
    return {"drop": result.drop, "mb": result.to_dict()["size_mb"], "verdict": result.verdict}


def batches_of(case: Any, setup: Setup) -> list[dict[str, Any]]:
    if case == PADDED:
        return list(setup.workload.batches)
    cut = {name: tensor[:, : case[1]] if len(case) > 1 else tensor for name, tensor in setup.workload.example.items()}
    return [{name: tensor.expand(case[0], *tensor.shape[1:]).contiguous() for name, tensor in cut.items()}]


def milliseconds(setup: Setup, models: dict[str, nn.Module], case: Any, seconds: float, least: int) -> dict[str, float]:
    """For a batch: the median ratio to the first model in the same round, times that one's median."""
    batches = batches_of(case, setup)
    calls = [[setup.caller.bind(model, batch) for batch in batches] for model in models.values()]
    times = interleave([lambda own=own: [call() for call in own] for own in calls], seconds, (least, 101), settle=True)
    return dict(zip(models, np.median(times / times[0], 1) * np.median(times[0]) * 1e3 / len(batches), strict=True))


def entrants(name: str, setup: Setup, folder: Path) -> tuple[dict[str, nn.Module], dict[str, Any]]:
    """Each peer's model and score. One that is too slow to matter has all its layers quantized, and no drop."""
    tools = [version(tool) for tool in ("torch", "torchao", "onnxruntime", "openvino", "nncf")]
    budget, holdout = setup.terms.budget, cache(setup.holdout)
    peers, models, scores = {}, {}, {}

    def enter(title: str) -> None:
        peer, file = peers[title], peers[title].folder / "score.json"
        peer.folder.mkdir(parents=True, exist_ok=True)
        found = json.loads(file.read_text()) if file.exists() else {"variant": peer.variants[0], "excluded": ()}
        peer.scored = file.exists()
        models[title], size = peer.for_timing(found["variant"], found["excluded"])
        scores[title] = found | {"mb": size / 1e6}

    for title, kind in PEERS.items():
        key = _key(tools, inspect.getsource(inspect.getmodule(kind)), budget, setup.splits.holdout.checksum())
        peer = kind(setup, folder / f"{kind.__name__}-{key}")
        if not (peer.convolutional and kind is on_onnx.NncfProductsOnly):
            peers[title] = peer
            enter(title)
    scores["Eager float"]["drop"], columns, changed = 0.0, [{} for _ in CASES[name]], list(models)
    while True:
        for column, case in zip(columns, CASES[name], strict=True):
            times = milliseconds(setup, {title: models[title] for title in ("Eager float", *changed)}, case, 2, 2)
            column |= {title: ms / times["Eager float"] for title, ms in times.items()}
        kept = [title for title, score in scores.items() if budget.allows(score.get("drop", np.inf))]
        behind = {
            title: min(column[title] / min(map(column.get, kept)) for column in columns)
            for title, score in scores.items()
            if "drop" not in score
        }
        if min(behind.values(), default=np.inf) > _CLOSE:
            return models, scores
        changed = [title := min(behind, key=behind.__getitem__)]
        _cached(peers[title].folder / "score.json", partial(best_recipe, peers[title], holdout()))
        enter(title)


def show(name: str, setup: Setup, columns: list[dict[str, float]], scores: dict[str, Any]) -> list[float]:
    """Prints the model's table. Returns, for each case, autoq's speed over the fastest peer's that may qualify."""
    budget = setup.terms.budget
    titles = [case if case == PADDED else "×".join(map(str, case)) for case in CASES[name]]
    print(f"\n| {name} | {' | '.join(titles)} | drop | MB | recipe |\n" + "|---" * (len(columns) + 4) + "|")
    kept = [entrant for entrant, score in scores.items() if budget.allows(score.get("drop", 0))]
    for entrant, score in scores.items():
        cells = " | ".join(f"{column[entrant]:.1f}" for column in columns)
        drop = budget.show(score["drop"]) + " (over)" * (entrant not in kept) if "drop" in score else "not scored"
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
    args = parser.parse_args()
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    ratios = []
    for name in args.models:
        folder = args.cache / name / f"autoq-{_commit(args.set)}"
        config = setups.config(name, args.data, f"output={folder}", *args.set)
        own = _cached(folder / "score.json", partial(tuned, config))
        with setups.setup_for(config) as setup:
            models, scores = entrants(name, setup, args.cache / name)
            models["autoq"], scores["autoq"] = autoq.load(folder / "model"), own
            columns = [milliseconds(setup, models, case, 30, 7) for case in CASES[name]]
            ratios += show(name, setup, columns, scores)
    print(f"\nGeometric mean over {len(ratios)} cases: {np.exp(np.log(ratios).mean()):.2f}×, on {machine.cpu()}")


if __name__ == "__main__":
    main()
