"""A rotated layer computes the same product as a plain one, with less error where a few channels are huge."""

from dataclasses import replace

import pytest
import torch
from quant.programs import Around, steps_of, unfused
from scipy.linalg import hadamard
from torch import nn

import autoq
from autoq.engine.ir.native_ops import Normalize
from autoq.models.batches import relative_error
from autoq.quant import rotation
from autoq.quant.geometry import Geometry
from autoq.quant.kernels.engine import engine
from autoq.quant.kernels.registry import candidates

PLAIN = autoq.Choice("dynamic", reduce_range=False)
ROTATED = replace(PLAIN, rotate=True)


def spiky(rows, width=256):
    """Each token has a huge value in a channel of its own, which no smoothing can undo."""
    x = torch.randn(rows, width)
    x[torch.arange(rows), torch.randint(width, (rows,))] = 300
    return x


def input_error(layer, choice, x):
    """What rounding the input adds, beside rounding the weights."""
    quantized = autoq.quantize(layer, choice, fuse=False)
    return relative_error(quantized(x), x @ quantized.weight.T + quantized.bias)


@pytest.mark.parametrize("block", [16, 256])
def test_each_block_is_multiplied_by_sylvesters_matrix(block):
    x, matrix = torch.randint(-99, 99, (5, 2 * block)).float(), torch.from_numpy(hadamard(block)).float()
    expected = x @ torch.block_diag(matrix, matrix)
    assert rotation.butterflies(x, block).equal(expected)
    assert rotation.rotated(x, block).equal(expected)
    assert rotation.rotated_back(expected, block).equal(x)


def test_a_block_is_the_largest_power_of_two_that_divides_the_inputs():
    assert [rotation.block_for(inputs) for inputs in (48, 576, 768, 1152, 4096, 72)] == [16, 64, 256, 128, 256, 0]


def test_huge_values_are_spread_over_their_block():
    layer, x = nn.Linear(256, 32), spiky(64)
    assert input_error(layer, ROTATED, x) < input_error(layer, PLAIN, x) / 4


def test_a_mean_that_all_channels_share_does_not_gather_in_one():
    layer, x = nn.Linear(256, 32), torch.randn(64, 256) + 10
    assert input_error(layer, ROTATED, x) < 0.01  # without signs, the first channel's range makes it 0.02


@pytest.mark.parametrize("kernel", sorted({*candidates(Geometry(96, 24)), "portable"}))
def test_every_kernel_gives_the_float_product(kernel):
    layer, x = nn.Linear(96, 24), torch.randn(2, 5, 96)
    quantized = autoq.quantize(layer, autoq.Plan({"": replace(ROTATED, reduce_range=None)}, kernels={"": kernel}))
    assert quantized.kernel == kernel
    assert relative_error(quantized(x), layer(x)) < 0.02


@pytest.mark.parametrize("bits", [8, 4])
def test_smoothing_and_gptq_each_lower_the_error_in_the_rotated_basis(bits):
    layer, mixing = nn.Linear(64, 64), torch.randn(8, 64)
    seen, unseen = ((torch.randn(512, 8) @ mixing + torch.randn(512, 64) / 4) * torch.logspace(-1, 1, 64) for _ in "ab")
    layer.weight.data /= torch.logspace(-1, 1, 64)
    rotated = replace(ROTATED, weight_bits=bits)
    smoothed = replace(rotated, smooth=0.5, smooth_by="share")
    errors = [
        relative_error(autoq.quantize(layer, choice, [seen], fuse=False)(unseen), layer(unseen))
        for choice in (rotated, smoothed, replace(smoothed, rounding="gptq"))
    ]
    assert errors[1] < errors[0] / 4
    assert errors[2] < errors[1] * 0.9


def test_the_gradient_is_the_float_layers():
    layer, x, upstream = nn.Linear(64, 16), torch.randn(4, 64, requires_grad=True), torch.randn(4, 16)
    (found,) = torch.autograd.grad(autoq.quantize(layer, ROTATED)(x), x, upstream)
    assert relative_error(found, upstream @ layer.weight) < 0.01


def test_nan_spoils_only_its_token_and_the_largest_floats_do_not_overflow():
    quantized, x = autoq.quantize(nn.Linear(64, 16), ROTATED, fuse=False), torch.randn(3, 64)
    x[0, 5], x[1] = torch.nan, 3e37 * quantized.factor.sign()
    assert quantized(x).isfinite().all(1).tolist() == [False, True, True]


def test_what_cannot_rotate_takes_the_nearest_choice():
    model = nn.ModuleList([nn.Linear(72, 16), nn.Conv1d(64, 64, 1), nn.LSTM(64, 64), nn.Linear(64, 16)])
    plan = autoq.plan_of(autoq.quantize(model, ROTATED, fuse=False))
    assert [choice.rotate for choice in plan.values()] == [None, None, None, True]
    with pytest.raises(autoq.InputError, match="rotate: it goes with mode: dynamic"):
        autoq.Choice("static", rotate=True)


def test_a_table_does_not_take_a_rotated_layers_codes():
    model, ids = nn.Sequential(nn.Embedding(40, 32), nn.Linear(32, 40)), torch.arange(40)
    model[1].weight = model[0].weight
    assert relative_error(autoq.quantize(model, ROTATED, fuse=False)(ids), model(ids)) < 0.02


def branches():
    def run(self, x):
        normed = self.norm(x)
        return self.down(self.gate(normed).relu() * self.up(normed)) + self.plain(normed)

    sizes = {"gate": (96, 64), "up": (96, 64), "down": (64, 8), "plain": (96, 8)}
    return Around(run, norm=nn.LayerNorm(96), **{name: nn.Linear(*size) for name, size in sizes.items()}).eval()


@pytest.mark.skipif(engine() is None, reason="no engine")
@pytest.mark.parametrize("per_token", [True, False])
@torch.no_grad()
def test_layers_that_read_one_tensor_share_its_rotation_within_one_native_call(per_token):
    plan = dict.fromkeys(["gate", "up", "down"], replace(ROTATED, per_token=per_token)) | {"plain": PLAIN}
    model, x = autoq.quantize(branches(), plan), torch.randn(2, 7, 96)
    assert relative_error(model(x), unfused(model, x)) < 1e-3
    codes = [codes for step in steps_of(model) if isinstance(step, Normalize) for codes in step.codes]
    assert sorted(each.quantization.rotation for each in codes) == [0, 32, 64]


@torch.no_grad()
def test_a_saved_model_gives_the_same_digits():
    x = torch.randn(7, 96)
    model = autoq.quantize(branches(), replace(ROTATED, smooth=0.5), [x], fuse=False)
    autoq.save(model, "saved")
    loaded = autoq.load("saved", branches(), fuse=False)
    assert autoq.plan_of(loaded)["down"].rotate
    assert loaded(x).equal(model(x))
