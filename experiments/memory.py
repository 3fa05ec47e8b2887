"""The peak memory of a tune, on a random Llama and on one with a single block. The difference grows with the model."""

import argparse
import resource
import subprocess
import sys

import torch
import transformers

import autoq
from autoq.quant.builder import size_of


def tune(blocks: int) -> None:
    sizes = {"hidden_size": 2048, "intermediate_size": 5632, "num_attention_heads": 32, "num_key_value_heads": 4}
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(num_hidden_layers=blocks, **sizes)).eval()
    model.config.use_cache = False
    splits = [[{"input_ids": torch.randint(32000, (1, 16))} for _ in range(2)] for _ in range(3)]
    goal = {"metric": "perplexity", "budget": autoq.Budget(relative=0.5)}
    autoq.Tuner(model, *splits, **goal, trials=5, timeout=None, tracking_uri=None, progress=True).tune()
    print(size_of(model), resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--blocks", type=int, default=20, help="20 make a billion parameters")
    parser.add_argument("--alone", action="store_true", help="print the bytes of the model and of the peak")
    args = parser.parse_args()
    if args.alone:
        tune(args.blocks)
    else:
        commands = [[sys.executable, __file__, "--alone", f"--blocks={blocks}"] for blocks in (1, args.blocks)]
        (small, least), (size, peak) = (map(int, subprocess.check_output(own).split()) for own in commands)
        print(f"The model takes {size / 1e9:.2f} GB, and tuning peaks at {peak / 1e9:.2f} GB: {peak / size:.2f}×.")
        print(f"Each further byte of the model takes {(peak - least) / (size - small):.2f}.")
