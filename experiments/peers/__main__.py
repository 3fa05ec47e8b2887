"""autoq against other tools. Each contestant is built and scored once and cached; all are then timed in one run."""

import json
import warnings
from pathlib import Path
from typing import Any

import numpy as np
import torch

import autoq
from autoq import runtimes
from autoq.config import Config
from autoq.measure.latency import interleave
from autoq.quant import machine
from autoq.search.bench import Bench
from autoq.tasks.job import tuner_for
from experiments import setups
from experiments.peers.contestants import FLOATS, PEERS

CASES = {"sst2": [(1, 32), (1, 128), (8, 128)], "resnet50": [(1,), (8,)], "vit": [(1,), (8,)], "distilgpt2": [(1, 128)]}


class Scores:
    """Each contestant's holdout drop and size."""

    def __init__(self, folder: Path) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        self.file = folder / "scores.json"
        self.known = json.loads(self.file.read_text()) if self.file.exists() else {}

    def add(self, name: str, drop: float, size: float) -> None:
        self.known[name] = {"drop": drop, "mb": size / 1e6}
        self.file.write_text(json.dumps(self.known, indent=1))


def tune(config: Config, shared: Bench, folder: Path, scores: Scores) -> None:
    """A search on one runtime. If that delivers nothing, its best trial still gets a row."""
    tuner = tuner_for(config, progress=True)
    tuner.__class__, tuner.holdout = setups.Keeping, shared.holdout
    result = tuner.tune()
    print(result)
    if result.verdict == "missed":
        ranking = tuner.bench.ranking(tuner.bench.study.trials())
        own = [t for t in ranking.trials if t.origin != "float" and t.status != "failed"]
        best = ranking.best([t for t in own if ranking.within_budget(t)]) or min(own, key=lambda t: t.distortion)
        result = result.deliver(best.number)
    result.save(folder / f"autoq {config.runtime}")
    scores.add(f"autoq {config.runtime}", result.drop, result.to_dict()["size_mb"] * 1e6)


def entrants(bench: Bench, folder: Path, scores: Scores) -> dict[str, torch.nn.Module]:
    models = {}
    for name, make in (FLOATS | PEERS).items():
        if entry := make(bench, folder):
            models[name] = entry[0]
            if name not in scores.known:
                # Float runtimes in float32 give the float model's answers; bf16 may not.
                exact = name in FLOATS and not (name == "OpenVINO float" and machine.has_bf16())
                scores.add(name, 0.0 if exact else bench.holdout.score(entry[0]).drop, entry[1])
    return models | {name: autoq.load(folder / name) for name in scores.known if name.startswith("autoq")}


def shaped(example: dict[str, Any], shape: tuple[int, ...]) -> dict[str, Any]:
    cut = {name: tensor[:, : shape[1]] if len(shape) > 1 else tensor for name, tensor in example.items()}
    return {name: tensor.expand(shape[0], *tensor.shape[1:]).contiguous() for name, tensor in cut.items()}


def race(name: str, bench: Bench, models: dict[str, torch.nn.Module], scores: Scores) -> list[float]:
    """Prints the model's table. Returns, for each case, autoq's best speed over the fastest qualifying peer's."""
    budget, columns = bench.settings.budget, []
    for shape in CASES[name]:
        calls = [bench.settings.caller.bind(model, shaped(bench.example, shape)) for model in models.values()]
        seconds = interleave(calls, 45, (7, 101), settle=True)
        columns.append(dict(zip(models, np.median(seconds / seconds[0], 1) * np.median(seconds[0]) * 1e3, strict=True)))
    print(f"\n| {name} | {' | '.join('×'.join(map(str, shape)) for shape in CASES[name])} | drop | MB |")
    print("|---" * (len(columns) + 3) + "|")
    kept = [entrant for entrant in models if budget.allows(scores.known[entrant]["drop"])]
    for entrant in models:
        score, cells = scores.known[entrant], " | ".join(f"{column[entrant]:.1f}" for column in columns)
        drop = budget.show(score["drop"]) + ("" if entrant in kept else " (over)")
        print(f"| {entrant} | {cells} | {drop} | {score['mb']:.0f} |")

    def fastest(column: dict[str, float], names: list[str]) -> float:
        return min((column[entrant] for entrant in names), default=np.nan)

    mine, theirs = ([entrant for entrant in kept if entrant.startswith("autoq") == own] for own in (True, False))
    own_int8 = [entrant for entrant in models if entrant.startswith("torch ")]
    over_torch = [fastest(column, own_int8) / column["autoq torch"] for column in columns]
    over_peers = [fastest(column, theirs) / fastest(column, mine) for column in columns]
    for title, ratios in (
        ("autoq torch over torch's own int8", over_torch),
        ("autoq over the fastest qualifying peer", over_peers),
    ):
        print(f"| **{title}** | {' | '.join(f'{ratio:.2f}×' for ratio in ratios)} | | |")
    return over_peers


def main() -> None:
    parser = setups.arguments(__doc__)
    parser.add_argument("models", nargs="*", default=list(CASES))
    parser.add_argument("--set", action="append", default=[], help="a config override for autoq's search")
    parser.add_argument("--runtime", action="append", help="tune autoq on this runtime only")
    parser.add_argument("--build-only", action="store_true", help="build and score, but do not time")
    args = parser.parse_args()
    warnings.simplefilter("ignore")
    ratios = []
    for name in args.models:
        folder = args.cache / f"peers-{name}"
        scores = Scores(folder)
        with setups.bench_for(setups.config(name, args.data)) as bench:
            for runtime in args.runtime or runtimes.installed():
                if f"autoq {runtime}" not in scores.known:
                    overrides = f"runtime={runtime}", f"output={folder / runtime}", *args.set
                    tune(setups.config(name, args.data, *overrides), bench, folder, scores)
            models = entrants(bench, folder, scores)
            ratios += [] if args.build_only else race(name, bench, models, scores)
    if ratios:
        print(f"\nGeometric mean over {len(ratios)} cases: {np.exp(np.log(ratios).mean()):.2f}×, on {machine.cpu()}")


main()
