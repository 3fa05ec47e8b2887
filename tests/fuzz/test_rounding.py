"""The comparison lets rounding pass, and nothing else."""

import math

import pytest
import torch
from torch import nn

import autoq
from tests.fuzz.float64 import in_float64
from tests.fuzz.rounding import Differences, first_difference, noisy
from tests.fuzz.verdict import rounding_decides_a_branch


class Gated(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(16, 16)

    def forward(self, x):
        y = self.layer(x * 1.1)
        return [y * 1e6, y.softmax(-1) * 1e-6, y.clamp(min=1e-9)]


@pytest.fixture
def model():
    with torch.no_grad():
        yield autoq.quantize(Gated(), autoq.Choice("static", "minmax"), [torch.randn(64, 16)], fuse=False)


def difference(found, model, x):
    def rerun(seed):
        with noisy(model, seed):
            return model(x)

    return first_difference(found, model(x), rerun)


def astride_a_code(model):
    """Two inputs that differ in the last digit of one value in row 0, which gets different codes in them."""
    low = torch.randn(4, 16)
    low[0, 0] = 0.1
    high = low.clone()
    high[0, 0] = 0.5
    while high[0, 0] > low[0, 0].nextafter(high[0, 0]):
        middle = (low + high) / 2
        low, high = (middle, high) if model(middle)[0].equal(model(low)[0]) else (low, middle)
    return low, high


def test_a_code_that_rounding_flips_is_no_difference_but_excuses_only_its_own_row(model):
    low, high = astride_a_code(model)
    found = model(high)
    assert not torch.allclose(found[0], model(low)[0], rtol=1e-3)
    assert difference(found, model, low) is None
    found[0][1] *= 1.001
    assert "output 0 differs in 16 of 64 values" in difference(found, model, low)


@pytest.mark.parametrize(
    ("place", "spoil"),
    [
        (1, lambda y: y * 1.001),
        (2, lambda y: y.masked_fill(y == 1e-9, 0)),
        (0, lambda y: y.index_put((torch.tensor(2), torch.tensor(3)), torch.tensor(math.nan))),
        (0, lambda y: y.index_put((torch.tensor(2), torch.tensor(3)), torch.tensor(math.inf))),
    ],
    ids=["a small output beside a large one", "a lost epsilon", "one NaN", "one infinity"],
)
def test_a_slight_error_is_a_difference(model, place, spoil):
    x = torch.randn(4, 16)
    found = model(x)
    found[place] = spoil(found[place])
    assert f"output {place} differs" in difference(found, model, x)


def test_a_number_in_place_of_nan_is_a_difference(model):
    x = torch.randn(4, 16)
    x[1, 0] = math.nan
    assert difference(model(x), model, x) is None
    assert "not nan" in difference([y.nan_to_num() for y in model(x)], model, x)


class Spreading(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(16, 16)

    def forward(self, x):
        y = self.layer(x)[None, None]
        attended = nn.functional.scaled_dot_product_attention(y, y, y, is_causal=True)
        return [(y * y.square().mean(-1, keepdim=True).rsqrt())[0, 0], attended[0, 0]]


@pytest.mark.parametrize(
    ("place", "last_row", "doubtful", "sure"),
    [(0, 1e25, 3, 0), (1, math.nan, 0, 3)],
    ids=["squares that overflow", "a hidden key that is NaN"],
)
@torch.no_grad()
def test_float64_excuses_only_the_rows_that_torch_gets_wrong(place, last_row, doubtful, sure):
    model, x = autoq.quantize(Spreading(), autoq.Choice("weight_only"), fuse=False), torch.randn(4, 16)
    x[3] *= last_row

    def is_excused(row):
        found = model(x)
        found[place][row] = math.inf
        differences = Differences(found, model(x))
        differences.allow(in_float64(model, [x]))
        return not differences

    assert is_excused(doubtful)
    assert not is_excused(sure)


class Varied(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer, self.recurrent = nn.Linear(16, 16), nn.GRU(16, 16)
        self.attention = nn.MultiheadAttention(16, 2, batch_first=True)

    def forward(self, x):
        y = (self.layer(x) + x @ self.layer.weight).float()
        y[:, 0] *= 2 if x.is_contiguous() else 3
        attended, _ = self.attention(y, y, y, torch.arange(5).expand(2, 5) > 2, need_weights=False)
        return [y, attended, self.recurrent(x)[0]]


@pytest.mark.parametrize("mode", ["weight_only", "dynamic"])
@torch.no_grad()
def test_on_ordinary_values_float64_gives_the_same_and_so_excuses_nothing(mode):
    model, x = autoq.quantize(Varied(), autoq.Choice(mode), fuse=False), torch.randn(2, 5, 32)[..., ::2]
    torch.testing.assert_close(in_float64(model, [x]), [y.double() for y in (*model(x), x)], rtol=1e-4, atol=1e-4)


class Branching(nn.Module):
    def forward(self, x):
        return x if x.sum() > 0 else -x


def test_rounding_decides_a_branch_on_a_sum_only_if_it_cancels():
    model = autoq.quantize(
        nn.Sequential(Branching(), nn.Linear(2, 2)), autoq.Plan({"1": autoq.Choice("weight_only")}), fuse=False
    )
    assert rounding_decides_a_branch(model, lambda: [torch.tensor([[0.3, -0.3]])])
    assert not rounding_decides_a_branch(model, lambda: [torch.tensor([[0.3, -0.2]])])
