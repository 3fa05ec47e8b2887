"""What a saved transformers model costs besides its multiplies: loading, memory, and the time outside native code."""

import argparse
import gc
import json
import time
from pathlib import Path

import numpy as np
import psutil
import torch
import transformers

from autoq.capture.times import TIMES
from autoq.storage.saving import load

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", type=Path, help="a saved text model, such as out/sst2/model")
    folder = parser.parse_args().model
    manifest, process = json.loads((folder / "manifest.json").read_bytes()), psutil.Process()
    getattr(transformers, manifest["source"]["transformers"])  # importing its class is no part of loading
    torch.set_grad_enabled(False)
    torch.set_num_threads(2)
    long, short = (
        {"input_ids": torch.randint(1000, 5000, (1, n)), "attention_mask": torch.ones(1, n, dtype=torch.long)}
        for n in (128, 32)
    )
    resident, start = process.memory_info().rss, time.perf_counter()
    model = load(folder)
    loaded = time.perf_counter()
    model(**long)
    print(f"Loading takes {loaded - start:.2f} s, and the first call {time.perf_counter() - loaded:.2f} s.")
    gc.collect()
    added, size = process.memory_info().rss - resident, manifest["data"]["bytes"]
    print(f"Resident memory grows by {added / 1e6:.0f} MB: {added / size:.2f}× the file.")
    shares = []
    for _ in range(300):
        TIMES.set(times := {})
        start = time.perf_counter()
        model(**short)
        shares.append(1 - sum(times.values()) / (time.perf_counter() - start))
    print(f"At 1×32, {np.median(shares):.0%} of the time is outside the native code.")
