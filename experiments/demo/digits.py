"""A network trained in seconds on scikit-learn's handwritten digits, with the traits that make real models hard.

- Its inputs are raw sensor counts: a small signal on a large offset for each pixel. No 8-bit grid resolves that.
- A few images are overexposed, so that the observer decides between clipping them and coarsening the rest.
- Some hidden channels are far larger than the rest, as in transformers. There, seven bits are too few.
"""

from itertools import pairwise

import torch
from sklearn.datasets import load_digits
from torch import Tensor, nn

TRAINING, VALIDATION = 600, 300  # of 1,797 images; the rest are the holdout
OFFSETS, NOISE, READINGS = torch.linspace(0, 400, 64), 0.3, 8
OUTLIERS = {2: 4.0, 4: 12.0, 6: 1.0}  # for each layer, how much larger a few of its input channels are


def _digits() -> tuple[Tensor, Tensor]:
    pixels, labels = load_digits(return_X_y=True)
    order = torch.randperm(len(labels), generator=torch.Generator().manual_seed(0))
    return torch.tensor(pixels / 16, dtype=torch.float32)[order], torch.tensor(labels)[order]


def model(width: int = 768) -> nn.Module:
    torch.manual_seed(0)
    hidden = [part for a, b in pairwise([64, *[width] * 4]) for part in (nn.Linear(a, b), nn.ReLU())]
    network = nn.Sequential(*hidden, nn.Linear(width, 10))
    for layer in hidden[::2]:
        nn.init.kaiming_normal_(layer.weight)
    pixels, labels = _digits()
    optimizer = torch.optim.Adam(network.parameters(), 5e-4)
    for _ in range(6):
        for rows in torch.randperm(TRAINING).split(100):
            optimizer.zero_grad()
            nn.functional.cross_entropy(network(pixels[rows]), labels[rows]).backward()
            optimizer.step()
    with torch.no_grad():  # none of this changes what it computes
        network[0].bias -= network[0].weight @ OFFSETS
        for place, gain in OUTLIERS.items():
            network[place - 2].weight[:16] *= gain
            network[place - 2].bias[:16] *= gain
            network[place].weight[:, :16] /= gain
    return network.eval()


def data() -> dict[str, list[tuple[Tensor, Tensor]]]:
    """Each image is read with noise. Validation has several readings of each, so that small drops show."""
    pixels, labels = _digits()
    pixels[::300] *= 12
    first, second, third = torch.arange(len(labels)).tensor_split([TRAINING, TRAINING + VALIDATION])
    splits = {"calibration": first, "validation": second.repeat(READINGS), "holdout": third}
    return {
        name: [(pixels[r] + OFFSETS + NOISE * torch.randn(len(r), 64), labels[r]) for r in rows.split(64)]
        for name, rows in splits.items()
    }
