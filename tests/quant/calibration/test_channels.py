"""Ranges, smoothing and rounding that go by each input channel."""

import pytest
import torch
from torch import nn
from torch.nn import functional as F

import autoq
from autoq.models.batches import relative_error
from autoq.quant.calibration.headroom import RowExtremes

STATIC = autoq.Choice("static", reduce_range=False)


def uneven(rows, *size):
    """Eight channels whose sizes span a factor of 16, some of them positive and some negative."""
    shape = 8, *[1] * len(size)
    shifts = torch.tensor([0.0, -1.0, -0.5, 0.0, -1.0, -0.2, 0.0, -0.9]).reshape(shape)
    return (torch.rand(rows, 8, *size) + shifts) * torch.logspace(0, 1.2, 8).reshape(shape)


def worst_channel(model, layer, x):
    with torch.no_grad():
        return max(map(relative_error, model(x).unbind(1), layer(x).unbind(1)))


DEPTHWISE = {
    "padded": (lambda: nn.Conv2d(8, 8, 3, padding=1, groups=8, bias=False), (9, 9)),
    "strided": (lambda: nn.Conv2d(8, 8, 5, stride=2, padding=2, groups=8, bias=False), (9, 9)),
    "reflected": (lambda: nn.Conv2d(8, 8, 3, padding=1, groups=8, padding_mode="reflect", bias=False), (9, 9)),
    "multiplied": (lambda: nn.Conv2d(8, 16, 3, padding=1, groups=8, bias=False), (9, 9)),
    "1d": (lambda: nn.Conv1d(8, 8, 7, padding=3, groups=8, bias=False), (40,)),
    "3d": (lambda: nn.Conv3d(8, 8, 3, padding=1, groups=8, bias=False), (4, 4, 4)),
}


@pytest.mark.parametrize("kind", DEPTHWISE)
def test_a_depthwise_layer_has_a_range_for_each_channel_by_default(kind, tmp_path):
    make, size = DEPTHWISE[kind]
    layer, seen, unseen = make(), uneven(16, *size), uneven(4, *size)
    model = autoq.quantize(layer, STATIC, [seen])
    one_range = autoq.quantize(layer, autoq.Choice("static", "minmax", False, per_channel=True), [seen], fuse=False)
    assert autoq.plan_of(model)[""].per_channel == "inputs"
    assert worst_channel(model, layer, unseen) < min(0.012, worst_channel(one_range, layer, unseen) / 3)
    autoq.save(model, tmp_path / "saved")
    assert torch.equal(autoq.load(tmp_path / "saved", make())(unseen), model(unseen))


@pytest.mark.parametrize("reduce_range", [False, True])
def test_each_channel_has_its_own_zero_and_padding_adds_nothing(reduce_range):
    layer, x = DEPTHWISE["padded"][0](), uneven(16, 9, 9)
    model = autoq.quantize(layer, autoq.Choice("static", reduce_range=reduce_range), [x])
    qmax = 127 if reduce_range else 255
    assert model.input_zero[:2].tolist() == [0, qmax]
    factor, zero = model.factor[:, None, None], model.input_zero[:, None, None]
    codes = ((2 * x * factor).round() + zero).clamp(0, qmax)
    sums = F.conv2d(codes - zero, model.qweight.float(), padding=1, groups=8)
    torch.testing.assert_close(model(2 * x), sums * model.scale[:, None, None] + model.offset[:, None, None])


def test_a_stored_choice_with_one_range_keeps_it():
    stored = {"mode": "static", "observer": "histogram", "reduce_range": False, "symmetric": False, "per_channel": True}
    plan = autoq.Plan.from_dict({"choices": {"": stored}})
    model = autoq.quantize(DEPTHWISE["padded"][0](), plan, [uneven(4, 9, 9)], fuse=False)
    assert autoq.plan_of(model) == plan
    assert model.factor is None and model.input_zero.shape == (1,)


def test_a_channel_that_was_silent_in_calibration_still_passes_small_values():
    layer, seen = DEPTHWISE["padded"][0](), uneven(16, 9, 9)
    unseen = seen[:4].clone()
    seen[:, 2], unseen[:, 2] = 0, 0.05 * torch.rand(4, 9, 9)
    assert worst_channel(autoq.quantize(layer, STATIC, [seen], fuse=False), layer, unseen) < 0.05


def ranges_of(x):
    extremes = RowExtremes(x.shape[1])
    for part in x.split(24):
        extremes.update(part.amin(2), part.amax(2))
    return extremes.ranges(x.std((0, 2)), len(x) * x.shape[2])


def test_channels_that_fire_rarely_get_headroom():
    seen, unseen = (torch.randn(2, 64, 32, 1) * 1.2).exp() * torch.rand(2, 64, 32, 49)
    _, high = ranges_of(seen)
    clipped, without = ((unseen - top[:, None]).relu().square().sum() for top in (high, seen.amax((0, 2))))
    assert clipped < without / 3


def test_channels_that_every_row_fills_get_none():
    low, high = ranges_of((8 * torch.randn(100, 32, 400)).clamp(0, 6))
    assert low.eq(0).all() and high.eq(6).all()


@pytest.mark.parametrize("groups", [1, 2, 8])
def test_gptq_lowers_the_error_of_a_convolution_on_smooth_images(groups):
    layer = nn.Conv2d(8, 16, 3, padding=1, groups=groups)
    seen, unseen = F.interpolate(torch.randn(32, 8, 4, 4), size=24, mode="bicubic").split(16)
    nearest, gptq = (
        relative_error(
            autoq.quantize(layer, autoq.Choice("weight_only", rounding=rounding), [seen])(unseen), layer(unseen)
        )
        for rounding in ("nearest", "gptq")
    )
    assert gptq < 0.7 * nearest


def test_smoothing_by_share_is_not_ruled_by_one_huge_token():
    layer, (seen, unseen) = nn.Linear(64, 64), torch.randn(2, 16, 24, 64)
    seen[:, 0, 3] = 1e5
    by_peak, by_share = (
        relative_error(
            autoq.quantize(layer, autoq.Choice("dynamic", smooth=0.5, smooth_by=by), [seen])(unseen), layer(unseen)
        )
        for by in ("peak", "share")
    )
    assert by_share < by_peak / 5


@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning")
def test_ranges_for_each_channel_trace_and_export():
    x = uneven(4, 9, 9)
    model = autoq.quantize(nn.Sequential(nn.Conv2d(8, 8, 1), DEPTHWISE["padded"][0]()), STATIC, [x])
    with torch.no_grad():
        for twin in torch.jit.trace(model, x), torch.export.export(model, (x,)).module():
            assert relative_error(twin(x), model(x)) < 1e-3
