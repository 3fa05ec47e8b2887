"""Generation by autoq's saved models, llama.cpp and NNCF: speed in one run, and perplexity on the same tokens."""

import json
import logging
import math
import warnings
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

import autoq
from autoq.measure.latency import interleave
from autoq.models.transformers.decoding import generate_exactly
from autoq.quant import machine
from experiments import setups
from experiments.generation import on_llama_cpp, on_openvino

PROMPT, NEW = 64, 49


class OnTorch:
    def __init__(self, model: Any, size: int) -> None:
        self.model, self.bytes = model, size

    def logits(self, ids: Tensor) -> Tensor:
        return self.model(ids[None], use_cache=False).logits[0]

    def generate(self, prompt: Tensor, count: int) -> None:
        generate_exactly(
            self.model, {"input_ids": prompt[None], "attention_mask": torch.ones_like(prompt)[None]}, count
        )


def perplexity(entrant: Any, windows: Tensor, kept: Path | None) -> float:
    if kept and kept.exists():
        return json.loads(kept.read_text())
    found = math.exp(np.mean([F.cross_entropy(entrant.logits(ids)[:-1], ids[1:]).item() for ids in windows]))
    if kept:
        kept.write_text(json.dumps(found))
    return found


def main() -> None:
    parser = setups.arguments(__doc__)
    parser.add_argument("saved", type=Path, nargs="*", help="folders from runs of experiments/smollm2/config.yaml")
    args = parser.parse_args()
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    (folder := args.cache / "generation").mkdir(parents=True, exist_ok=True)
    with setups.setup_for(setups.config("smollm2", args.data)) as setup:
        model, windows = setup.builder.float_model, torch.cat([batch["input_ids"] for batch in setup.splits.holdout])
        entrants: dict[str, Any] = {
            f"llama.cpp {k}": on_llama_cpp.LlamaCpp(model, k, folder) for k in on_llama_cpp.KINDS
        }
        entrants |= {f"NNCF {kind}": on_openvino.Nncf(model, kind, folder) for kind in on_openvino.KINDS}
        scores = {name: perplexity(own, windows, folder / f"{name}.json") for name, own in entrants.items()}
        exact = perplexity(OnTorch(model, 0), windows, folder / "float.json")
        for path in args.saved:
            own = entrants[f"autoq, {path}"] = OnTorch(autoq.load(path), (path / "model.safetensors").stat().st_size)
            scores[f"autoq, {path}"] = perplexity(own, windows, None)
        calls = [partial(own.generate, windows[0, :PROMPT], count) for own in entrants.values() for count in (1, NEW)]
        first, whole = interleave(calls, 40, (7, 31), settle=True).reshape(len(entrants), 2, -1).swapaxes(0, 1)
    print(f"Float perplexity {exact:.2f}, on {machine.cpu()}\n")
    print("| | MB | Perplexity | Prefill, tokens/s | Decoding, tokens/s |")
    print("|---" * 5 + "|")
    # Each is the median ratio to the first entrant in the same round, times that one's median.
    rates = [np.median(own / own[0], 1) * np.median(own[0]) for own in (PROMPT / first, (NEW - 1) / (whole - first))]
    for (name, own), prefill, decoding in zip(entrants.items(), *rates, strict=True):
        print(f"| {name} | {own.bytes / 1e6:.1f} | {scores[name] / exact - 1:+.1%} | {prefill:,.0f} | {decoding:.0f} |")


if __name__ == "__main__":
    main()
