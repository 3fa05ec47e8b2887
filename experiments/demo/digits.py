"""A wide network trained in seconds on scikit-learn's handwritten digits."""

from itertools import pairwise

import torch
from sklearn.datasets import load_digits
from torch import Tensor, nn

TRAINING, VALIDATION = 600, 300  # of 1,797 images; the rest are the holdout


def _digits() -> tuple[Tensor, Tensor]:
    pixels, labels = load_digits(return_X_y=True)
    order = torch.randperm(len(labels), generator=torch.Generator().manual_seed(0))
    return torch.tensor(pixels / 16, dtype=torch.float32)[order], torch.tensor(labels)[order]


def model(width: int = 1024) -> nn.Module:
    torch.manual_seed(0)
    sizes = [64, width, width, width, width]
    hidden = [part for a, b in pairwise(sizes) for part in (nn.Linear(a, b), nn.ReLU())]
    network = nn.Sequential(*hidden, nn.Linear(width, 10))
    for layer in hidden[::2]:
        nn.init.kaiming_normal_(layer.weight)
    pixels, labels = _digits()
    optimizer = torch.optim.Adam(network.parameters(), 3e-4)
    for _ in range(10):
        for rows in torch.randperm(TRAINING).split(100):
            optimizer.zero_grad()
            nn.functional.cross_entropy(network(pixels[rows]), labels[rows]).backward()
            optimizer.step()
    return network.eval()


def data() -> dict[str, list[tuple[Tensor, Tensor]]]:
    pixels, labels = _digits()
    rows = torch.arange(len(labels)).tensor_split([TRAINING, TRAINING + VALIDATION])
    names = "calibration", "validation", "holdout"
    return {name: [(pixels[r], labels[r]) for r in split.split(64)] for name, split in zip(names, rows, strict=True)}
