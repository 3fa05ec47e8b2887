"""torch's steps in a program get their tensors in a layout that they take."""

import torch
from quant.programs import Around, unfused
from torch import nn

import autoq
from autoq.capture.executor import Executor


@torch.no_grad()
def test_a_kernel_that_refuses_channels_last_still_runs_after_a_convolution():
    layers = nn.Sequential(nn.Linear(6, 6), nn.Conv3d(1, 16, 1))
    module = Around(lambda m, x: nn.functional.pixel_unshuffle(m.layers(x), 2), layers=layers)
    model, x = autoq.quantize(module, autoq.Choice("weight_only")), torch.randn(1, 1, 3, 4, 6)
    torch.testing.assert_close(model(x), unfused(model, x))
    assert isinstance(model.forward.last, Executor)
