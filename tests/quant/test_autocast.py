"""A caller's autocast is for the model's own operations, and changes nothing in how its weights are rounded."""

import pytest
import torch
from torch import nn

import autoq


@pytest.mark.parametrize("settings", [{"rotate": True}, {"weight_bits": 5, "rounding": "gptq"}])
@torch.no_grad()
def test_a_layer_has_the_same_weight_under_autocast(settings):
    layer, choice, batches = nn.Linear(64, 16), autoq.Choice("dynamic", **settings), [torch.randn(256, 64)]
    expected = autoq.quantize(layer, choice, batches, fuse=False).float_weight()
    with torch.autocast("cpu"):
        found = autoq.quantize(layer, choice, batches, fuse=False).float_weight()
    assert found.equal(expected)
