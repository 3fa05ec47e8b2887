"""A quantized linear layer, float in and float out, against the bare int8 multiply, at 1024×768×3072."""

from functools import partial

import numpy as np
import torch
from torch import nn

import autoq
from autoq.measure.latency import interleave, threads
from autoq.quant import machine
from autoq.quant.geometry import Geometry
from autoq.quant.kernels import registry as kernels

if __name__ == "__main__":
    torch.manual_seed(0)
    layer, x = nn.Linear(768, 3072).eval(), torch.randn(1024, 768)
    nn.init.normal_(layer.weight, std=0.02)
    calls = {}
    for kernel in kernels.candidates(Geometry.of(layer)):
        for mode in "static", "dynamic":
            built = autoq.quantize(layer, autoq.Plan({"": autoq.Choice(mode)}, kernels={"": kernel}), [x])
            if mode == "static":
                calls[f"{kernel}, bare multiply"] = partial(built.run, built.encode(x))
            calls[f"{kernel}, {mode} layer"] = partial(built, x)
    with threads(2):
        seconds = dict(zip(calls, interleave(list(calls.values()), 0, (101, 101)), strict=True))
    bare = min((name for name in calls if "bare" in name), key=lambda name: np.median(seconds[name]))
    print(machine.cpu())
    for name, found in seconds.items():
        print(
            f"{name}: {np.median(found) * 1e3:.1f} ms, {np.median(seconds[bare] / found):.0%} of the fastest bare rate"
        )
