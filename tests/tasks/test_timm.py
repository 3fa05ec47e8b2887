"""Checkpoints of timm. All but the first test need it installed (make test-newest)."""

import json
import sys
from pathlib import Path

import numpy as np
import pytest
import small
import torch
from checkpoints import served, task_for, tuned, write_tables
from PIL import Image

import autoq


def test_a_checkpoint_of_timm_names_the_extra_that_it_takes(monkeypatch):
    monkeypatch.setitem(sys.modules, "timm", None)
    Path("float").mkdir()
    Path("float/config.json").write_text(json.dumps({"architecture": "resnet18", "pretrained_cfg": {}}))
    with pytest.raises(autoq.InputError, match='install autoq with its "timm" extra'):
        task_for("image-classification", "a.csv")


def checkpoint(channels):
    """As timm itself saves one. Returns the network, and timm's preprocessing for it."""
    timm = pytest.importorskip("timm")
    network = timm.create_model("test_efficientnet", num_classes=3, in_chans=channels).eval()
    network.pretrained_cfg |= {"input_size": (channels, 32, 32), "mean": [0.4] * channels, "std": [0.3] * channels}
    settings = {"label_names": ["cat", "dog", "eel"]}
    timm.models.save_for_hf(network, "float", settings, {"in_chans": channels}, safe_serialization=True)
    return network, timm.data.create_transform(**timm.data.resolve_data_config(network.pretrained_cfg))


def write_images():
    random = np.random.default_rng(0)

    def row(_):
        name = f"{random.integers(10**9)}.png"
        Image.fromarray(random.integers(256, size=(40, 48, 3), dtype="uint8")).save(f"data/{name}")
        return {"image": name, "label": "dog"}

    return Path("data", write_tables(row, rows=8)["image"][0])


@pytest.mark.filterwarnings("ignore")
@pytest.mark.usefixtures("untimed")
@pytest.mark.parametrize(("channels", "mode"), [(3, "RGB"), (1, "L")])
def test_a_timm_classifier_is_tuned_with_no_code_and_loads_by_itself(channels, mode):
    (network, transform), file = checkpoint(channels), write_images()
    _, loaded = tuned("space=[{mode: weight_only}]", task="image-classification")
    pixels = transform(Image.open(file).convert(mode))[None]
    with torch.no_grad():
        expected, found = network(pixels), loaded(pixel_values=pixels).logits
    assert small.quantized_layers(loaded) and (found - expected).norm() < 0.05 * expected.norm()
    [answer] = served()([file.read_bytes()])
    assert answer["label"] == ["cat", "dog", "eel"][found.argmax()]
    assert answer["score"] == pytest.approx(float(found.softmax(-1).max()), abs=1e-5)
