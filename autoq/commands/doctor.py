"""`autoq doctor`."""

from functools import partial
from typing import Any

import numpy as np
import torch
from torch import nn

from autoq import runtimes
from autoq.measure.latency import interleave
from autoq.quant import machine
from autoq.quant.builder import quantize
from autoq.quant.choice import Choice, Plan
from autoq.quant.geometry import Geometry
from autoq.quant.kernels import onednn
from autoq.quant.kernels import registry as kernels
from autoq.quant.kernels.engine import engine, why_slower


def examine() -> dict[str, Any]:
    layer, x = nn.Linear(768, 3072).eval(), torch.randn(128, 768)
    nn.init.normal_(layer.weight, std=0.02)  # trained weights are bell-shaped, and one kernel's speed depends on it
    fast = kernels.candidates(Geometry.of(layer))
    models = [quantize(layer, Plan({"": Choice("static")}, kernels={"": name}), [x]) for name in fast]
    seconds = interleave([partial(model, x) for model in (layer, *models)], 1.0)
    speedups = dict(zip(fast, np.median(seconds[0] / seconds[1:], 1).tolist(), strict=True))
    fastest = engine()
    return machine.describe() | {
        "threads": torch.get_num_threads(),
        "saturates": onednn.saturates(),
        "default_reduce_range": kernels.safe_range(),
        "bf16": machine.has_bf16(),
        "engine": {"instruction_set": fastest and fastest.name, "slower_because": why_slower()},
        "kernels": {n: {"missing": k.why_missing(), "speedup": speedups.get(n)} for n, k in kernels.KERNELS.items()},
        "runtimes": {name: name in runtimes.installed() for name in runtimes.RUNTIMES},
        "advice": (lack := kernels.slow_here()) and f"{lack} {runtimes.advice()}",
        "expected_speedup": max(speedups.values()),
    }


def show(facts: dict[str, Any]) -> None:
    print(f"CPU: {facts['cpu']}, {facts['threads']} threads; torch {facts['torch']}")
    if facts["saturates"]:
        print("Full-range int8 saturates here in the usual kernels, so the default is reduce_range: weights.")
    else:
        print("Full-range int8 does not saturate here.")
    print(f"bf16: {'in hardware' if facts['bf16'] else 'no hardware for it, so it is not searched'}")
    own, why = facts["engine"].values()
    if own:
        print(f"Engine: {own}" + (f". The one for this CPU would be faster, but {why}." if why else ""))
    else:
        print(f"Engine: none, since {why}.")
        print("  Without it, layers run one by one on torch's kernels, and unread tokens and padding are not skipped.")
    print("Kernels, on a 128x768x3072 linear layer:")
    for name, found in facts["kernels"].items():
        state = f"{found['speedup']:.1f}× eager float" if found["speedup"] else "exact, but not for speed on this CPU"
        print(f"  {name:<12} {'unavailable: ' + found['missing'] if found['missing'] else state}")
    print("Runtimes:")
    for name, there in facts["runtimes"].items():
        print(f"  {name:<12} {'installed' if there else f'not installed; it is the {name} extra'}")
    if facts["advice"]:
        print(facts["advice"])
    print(f"Expect a speed-up of up to {facts['expected_speedup']:.1f}× from a model made mostly of large layers.")
