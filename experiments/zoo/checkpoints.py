"""Image classifiers with their trained weights, and the photos on which they are calibrated and compared."""

import csv
from pathlib import Path

import torch
import transformers
from PIL import Image
from torch import Tensor, nn

from experiments.zoo.models import FirstOutput

# Each has a config of this name in `experiments`. Those of timm take autoq's "timm" extra.
CHECKPOINTS = {
    "resnet50": "microsoft/resnet-50",
    "mobilenetv3_small": "timm/mobilenetv3_small_100.lamb_in1k",
    "mobilenetv3_large": "timm/mobilenetv3_large_100.ra_in1k",
    "efficientnet_b0": "timm/efficientnet_b0.ra_in1k",
}
CALIBRATION, HOLDOUT = slice(0, 64), slice(200, 600)  # as in those configs


def classifier(name: str) -> nn.Module:
    return FirstOutput(transformers.AutoModelForImageClassification.from_pretrained(CHECKPOINTS[name])).eval()


def photos(name: str, folder: Path, rows: slice) -> Tensor:
    processor = transformers.AutoImageProcessor.from_pretrained(CHECKPOINTS[name])
    with open(folder / "labels.csv", encoding="utf-8", newline="") as file:
        paths = [folder / row["image"] for row in csv.DictReader(file)][rows]
    images = (Image.open(path).convert("RGB") for path in paths)
    return torch.cat([processor(images=image, return_tensors="pt")["pixel_values"] for image in images])
