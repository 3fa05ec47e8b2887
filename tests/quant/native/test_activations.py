"""The activations that have parameters are torch's, alone and in epilogues."""

from functools import partial

import pytest
import torch
from quant.native.test_jobs import check, in_float
from quant.programs import steps_of
from torch import nn
from torch.nn import functional as F

pytestmark = pytest.mark.usefixtures("engine")

LARGEST = torch.finfo(torch.float32).max
FUNCTIONS = [
    ("leaky_relu", partial(F.leaky_relu, negative_slope=0.1)),
    ("clamp", F.hardtanh),
    ("clamp", partial(torch.clamp, min=1e-9)),
    ("elu", partial(F.elu, alpha=0.5)),
    ("celu", partial(F.celu, alpha=2.0)),
    ("selu", F.selu),
    ("softplus", partial(F.softplus, beta=2.0, threshold=5.0)),
    ("softplus", F.logsigmoid),
    ("mish", F.mish),
    ("mish", lambda x: x * F.softplus(x).tanh()),
]


@torch.no_grad()
def test_each_is_right_at_every_magnitude():
    magnitudes = torch.cat([torch.logspace(-30, 38, 300), torch.linspace(0, 100, 1001), torch.tensor([torch.inf])])
    x = torch.cat([magnitudes, -magnitudes, torch.tensor([torch.nan, -LARGEST])])
    model = in_float(lambda _, x: [function(x) for _, function in FUNCTIONS])
    results = model(x)
    assert [step.activation.kind for step in steps_of(model)] == [kind for kind, _ in FUNCTIONS]
    for found, (_, function) in zip(results, FUNCTIONS, strict=True):
        expected = function(x.double()).float()
        torch.testing.assert_close(found, expected, atol=1e-6, rtol=1e-6, equal_nan=True)
        torch.testing.assert_close(found, expected, atol=1e-30, rtol=2e-5, equal_nan=True)


@torch.no_grad()
@pytest.mark.parametrize("slopes", [1, 150])
def test_a_layer_applies_each_channels_slope(slopes):
    torch.manual_seed(0)
    weight = nn.Parameter(torch.randn(slopes))
    model = in_float(lambda m, x: F.prelu(m.conv(x), weight), conv=nn.Conv1d(4, 150, 1))
    check(model, [torch.randn(2, 9, 4).mT], "Linear")
    assert [step.activation.kind for step in steps_of(model) if type(step).__name__ == "Linear"] == ["prelu"]
