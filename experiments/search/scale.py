"""The tuner's time at 40 and at 400 layers, counted in forward passes of the model being tuned."""

import argparse
import time
from functools import partial

import numpy as np
import torch
from torch import Tensor, nn

import autoq
from autoq.measure.latency import interleave

WIDTH, ROWS, TRIALS = 256, 64, 12


class Block(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.norm, self.first, self.second = nn.LayerNorm(WIDTH), nn.Linear(WIDTH, WIDTH), nn.Linear(WIDTH, WIDTH)

    def forward(self, x: Tensor) -> Tensor:
        return x + self.second(self.first(self.norm(x)).relu())


def passes(layers: int) -> float:
    torch.manual_seed(0)
    model = nn.Sequential(*(Block() for _ in range(layers // 2))).eval()
    splits = [list(torch.randn(4, ROWS, WIDTH)) for _ in range(3)]
    forward = partial(interleave, [partial(model, splits[0][0])], 1.0, (20, 200))
    before, start = forward(), time.perf_counter()
    result = autoq.Tuner(model, *splits, trials=TRIALS, patience=None, tracking_uri=None).tune()
    seconds = time.perf_counter() - start
    count = seconds / np.median(np.hstack([before, forward()]))
    print(
        f"{layers} layers, {len(result.trials)} trials, {result.verdict}: {seconds:.0f} s, {count:.0f} forward passes"
    )
    return float(count)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--layers", type=int, nargs=2, default=[40, 400])
    few, many = parser.parse_args().layers
    small = passes(few)
    print(f"{many} layers take {passes(many) / small:.2f} times the passes of {few}")
