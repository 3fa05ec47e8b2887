"""Saves fused models and their answers on one machine, and checks them on another: `moved.py save|check FOLDER`."""

import sys
import warnings
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file
from torch import nn

import autoq
from autoq.models.batches import relative_error
from autoq.quant.kernels.engine import engine
from autoq.quant.kernels.quantizer import QuantizedTensor
from autoq.quant.kernels.registry import KERNELS


def encoder():
    return nn.Sequential(*(nn.TransformerEncoderLayer(96, 4, 160, batch_first=True) for _ in range(2))).eval()


def network():
    layers = [
        nn.Conv2d(3, 24, 3, 2, 1),
        nn.BatchNorm2d(24),
        nn.ReLU(),
        nn.Conv2d(24, 24, 3, groups=24),
        nn.MaxPool2d(2),
    ]
    return nn.Sequential(*layers, nn.Conv2d(24, 40, 3), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(40, 9)).eval()


CASES = {
    "static": (encoder, (3, 21, 96), autoq.Choice("static", reduce_range=False)),
    "4-bit": (encoder, (3, 21, 96), autoq.Choice("dynamic", weight_bits=4, group_size=32)),
    "convolutions": (network, (2, 3, 22, 22), autoq.Choice("static")),
}


def integer_sums(model, codes):
    """Of its last layer, whose scales are left out."""
    layer = [part for part in model.modules() if hasattr(part, "packed")][-1]
    x = QuantizedTensor(codes[:, : layer.geometry.inputs].contiguous(), torch.ones(1), torch.tensor([77]).int())
    assert layer.kernel == engine().name
    return KERNELS[layer.kernel].run(layer.packed, x, torch.ones_like(layer.scale), torch.zeros_like(layer.scale))


def save(folder):
    for name, (make, shape, choice) in CASES.items():
        x, codes = torch.randn(shape), torch.randint(256, (13, 160), dtype=torch.uint8)
        autoq.save(model := autoq.quantize(make(), choice, [x]), folder / name)
        save_file({"x": x, "y": model(x), "codes": codes, "sums": integer_sums(model, codes)}, folder / name / "known")


def check(folder):
    for name, (make, _, _) in CASES.items():
        known = load_file(folder / name / "known")
        with warnings.catch_warnings(action="ignore"):
            model = autoq.load(folder / name, make())
        error = relative_error(model(known["x"]), known["y"])
        assert len(model.forward.last.program.native_calls) == 1 and error < 2e-3, error
        assert integer_sums(model, known["codes"]).equal(known["sums"])
        print(f"{name} on {engine().name}: one native call, the same integer sums, and outputs within {error:.1g}")


if __name__ == "__main__":
    torch.manual_seed(0)
    torch.set_grad_enabled(False)
    {"save": save, "check": check}[sys.argv[1]](Path(sys.argv[2]))
