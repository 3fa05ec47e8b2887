"""A program gives the module's answer where only the engine's own arithmetic could overflow or lose an exact value."""

import pytest
import torch
from quant.programs import Around, steps_of, unfused
from torch import nn
from torch.nn import functional as F

import autoq
from autoq.quant.kernels.engine import engine

pytestmark = pytest.mark.skipif(engine() is None, reason="no engine")


@pytest.fixture(autouse=True)
def _no_gradients():
    with torch.no_grad():
        yield


def beside_a_layer(function, x):
    """Fused, and already checked on `x`, so that the next call returns whatever the program gives."""
    module = Around(lambda m, x: (function(x), m.layer(x.tanh())), layer=nn.Linear(x.shape[-1], 8))
    model = autoq.quantize(module, autoq.Choice("weight_only"))
    model(x)
    assert steps_of(model)
    return model


@pytest.mark.parametrize("bits", [8, 4])
@pytest.mark.parametrize(
    "make",
    [lambda: nn.Linear(32, 70), lambda: nn.Conv2d(32, 70, 3), lambda: nn.Conv2d(32, 32, 3, groups=32)],
    ids=["linear", "convolution", "depthwise"],
)
def test_integer_weights_take_inputs_as_large_as_float_weights_do(make, bits):
    model = autoq.quantize(nn.Sequential(make(), nn.ReLU()), autoq.Choice("weight_only", weight_bits=bits))
    x = torch.randn(2, 32, 5, 32)
    ordinary = model(x)
    x[0] *= 1e37
    found, expected = model(x), unfused(model, x)
    assert steps_of(model)
    torch.testing.assert_close(found[0], expected[0], rtol=1e-4, atol=1e32)
    assert found[1].equal(ordinary[1])


def written_out_norm(x):
    return (x - x.mean(-1, keepdim=True)) / (x.var(-1, unbiased=False, keepdim=True) + 1e-5).sqrt()


@pytest.mark.parametrize("scale", [8e18, 1e30])
@pytest.mark.parametrize(
    "function",
    [lambda x: x.std(-1), lambda x: x.var(1), written_out_norm, lambda x: F.group_norm(x, 2)],
    ids=["std", "var", "layer norm", "group norm"],
)
def test_squares_that_overflow_give_what_torch_gives(function, scale):
    x = torch.randn(2, 24, 70)
    model = beside_a_layer(function, x)
    torch.testing.assert_close(model(x * scale)[0], function(x * scale), equal_nan=True)
    model(x)
    assert steps_of(model)


@pytest.mark.parametrize("axis", [1, 2])
def test_equal_values_have_no_variance(axis):
    x = torch.randn(5, 37, 70)
    model = beside_a_layer(lambda x: x.var(axis), x)
    assert not model(x.narrow(axis, 0, 1).expand_as(x).contiguous())[0].any()
    assert steps_of(model)


@pytest.mark.parametrize("first_rows", [1, 3])
def test_the_norm_of_one_value_is_not_squared(first_rows):
    model, x = beside_a_layer(lambda x: x.norm(dim=0), torch.randn(first_rows, 8)), torch.randn(1, 8)
    model(x)
    assert model(x * 1e25)[0].equal((x[0] * 1e25).abs())
    assert steps_of(model)


def test_tanh_is_odd_to_the_last_digit():
    x = torch.linspace(0, 12, 4096).view(-1, 8)
    model = beside_a_layer(torch.tanh, x)
    assert model(-x)[0].equal(-model(x)[0])
    assert steps_of(model)
