"""Dilated transposed convolutions."""

import pytest
import torch
from torch import nn

import autoq
from autoq.models.batches import relative_error
from autoq.quant.discovery import prepare
from autoq.quant.layers.transposed import Transposed

STATIC = autoq.Choice("static", "minmax")


@pytest.mark.parametrize("stride", [1, 2, 3])
@pytest.mark.parametrize("dilation", [2, 3, 4])
def test_a_dilated_one_is_rewritten_exactly(stride, dilation):
    torch.manual_seed(0)
    x = torch.randn(2, 4, 5, 6)
    for size in 1, 2, 3:
        for extra in range(max(stride, dilation)):
            layer = nn.ConvTranspose2d(4, 6, (size, 2), (stride, 2), (1, 0), (extra, 1), 2, True, (dilation, 1))
            rewritten = prepare(layer)
            assert isinstance(rewritten, Transposed) and rewritten.weight.equal(layer.weight)
            torch.testing.assert_close(rewritten(x), layer(x))


def network():
    torch.manual_seed(0)
    return nn.Sequential(nn.Conv1d(16, 16, 3), nn.ConvTranspose1d(16, 16, 3, 2, dilation=2)).eval()


def test_a_dilated_one_is_quantized_saved_and_loaded(tmp_path):
    x = torch.randn(2, 16, 9)
    quantized = autoq.quantize(network(), STATIC, [x])
    assert autoq.plan_of(quantized)["1.conv"].mode == "static"
    assert relative_error(quantized(x), network()(x)) < 0.05
    autoq.save(quantized, tmp_path / "model")
    assert autoq.load(tmp_path / "model", network())(x).equal(quantized(x))


def test_one_that_was_saved_whole_is_loaded_whole(tmp_path, monkeypatch):
    x = torch.randn(2, 16, 9)
    with monkeypatch.context() as patch:
        patch.setattr(Transposed, "fits", lambda module: False)
        with pytest.warns(UserWarning, match="stay in float"):
            quantized = autoq.quantize(network(), STATIC, [x])
        autoq.save(quantized, tmp_path / "model")
    loaded = autoq.load(tmp_path / "model", network())
    assert type(loaded[1]) is nn.ConvTranspose1d and loaded(x).equal(quantized(x))
