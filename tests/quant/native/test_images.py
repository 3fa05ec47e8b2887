"""The jobs on images give what torch does, and writing for several readers changes no number."""

from collections import Counter
from functools import partial

import pytest
import torch
from quant.native.test_jobs import _even_small_jobs_are_shared, in_float, randomized  # noqa: F401
from quant.programs import Around, kinds_in, steps_of, unfused
from torch import nn
from torch.nn import functional as F

import autoq
from autoq.measure.latency import threads

pytestmark = pytest.mark.usefixtures("engine")

RESAMPLINGS = {
    1: [
        partial(F.interpolate, scale_factor=1.7, mode="linear"),
        partial(F.avg_pool1d, kernel_size=4, stride=3, padding=2, ceil_mode=True),
        partial(F.pad, pad=(3, 2), mode="circular"),
    ],
    2: [
        partial(F.interpolate, scale_factor=2),
        partial(F.interpolate, size=(4, 23), mode="nearest-exact"),
        partial(F.interpolate, scale_factor=(1.5, 2.3), mode="bilinear"),
        partial(F.interpolate, size=(1, 20), mode="bilinear", align_corners=True),
        partial(F.interpolate, size=(16, 5), mode="bicubic"),
        partial(F.adaptive_avg_pool2d, output_size=(3, None)),
        partial(F.adaptive_max_pool2d, output_size=4),
        partial(F.avg_pool2d, kernel_size=3, stride=2, padding=1, ceil_mode=True, count_include_pad=False),
        partial(F.avg_pool2d, kernel_size=2, divisor_override=3),
        partial(F.pad, pad=(1, 2, 2, 0), mode="reflect"),
        partial(F.pad, pad=(1, 2, 2, 0), value=3.0),
    ],
    3: [
        partial(F.interpolate, scale_factor=1.5, mode="trilinear"),
        partial(F.max_pool3d, kernel_size=2, stride=1, padding=1, dilation=2),
    ],
}


def image(*shape):
    """Channels last, with a gap after each pixel."""
    torch.manual_seed(0)
    batch, channels, *sizes = shape
    return torch.randn(batch, *sizes, channels + 1).movedim(-1, 1)[:, 1:]


def on_any_threads(model, x):
    with threads(3):
        results = model(x)
    with threads(1):
        torch.testing.assert_close(model(x), results, atol=0, rtol=0, equal_nan=True)
    return results


@pytest.mark.parametrize("shape", [(2, 3, 700), (2, 19, 9, 11), (1, 5, 4, 5, 6)])
def test_resampling_is_torchs(shape):
    x, functions = image(*shape), RESAMPLINGS[len(shape) - 2]
    copy = getattr(F, f"max_pool{len(shape) - 2}d")  # whose result has a known number of channels
    model = in_float(lambda _, x: [function(copy(x, 1)[:, 1:]) for function in functions])
    for found, function in zip(on_any_threads(model, x), functions, strict=True):
        torch.testing.assert_close(found, function(x[:, 1:]), atol=2e-4, rtol=0)
    assert kinds_in(model)["Resample"] == 1 + len(functions)


@pytest.mark.parametrize("value", [torch.nan, torch.inf, -torch.inf, -1e30])
def test_a_pool_passes_an_extreme_to_the_windows_that_hold_it(value):
    x = image(1, 70, 8, 8)
    x[torch.rand(x.shape) < 0.1] = value
    pools = [partial(pool, kernel_size=3, stride=2, padding=1) for pool in (F.max_pool2d, F.avg_pool2d)]
    results = in_float(lambda _, x: [pool(x) for pool in pools])(x)
    for found, pool in zip(results, pools, strict=True):
        torch.testing.assert_close(found, pool(x.double()).float(), equal_nan=True)


def test_a_group_norm_keeps_its_digits_far_from_zero():
    x, weight, bias = image(2, 24, 37, 41), torch.randn(24), torch.randn(24)
    model = in_float(lambda _, x: F.leaky_relu(F.group_norm(x, 3, weight, bias), 0.1))
    model(x)  # the first call is compared with torch's, whose sums lose those digits
    x += 1000
    x[1, :8] = 1234.5
    expected = F.leaky_relu(F.group_norm(x.double(), 3, weight.double(), bias.double()), 0.1)
    torch.testing.assert_close(on_any_threads(model, x), expected.float(), atol=2e-4, rtol=0)
    assert [type(step).__name__ for step in steps_of(model)][:2] == ["GroupStatistics", "Affine"]


def test_a_mean_over_many_pixels_is_shared_among_threads():
    x = image(2, 70, 30, 31) + 5
    found = on_any_threads(in_float(lambda _, x: x.mean((2, 3))), x)
    torch.testing.assert_close(found, x.double().mean((2, 3)).float())


def split_and_joined(m, x):
    first, second = m.stem(x).relu().chunk(2, 1)
    joined = torch.cat([first, second, second + m.inner(second).relu()], 1)
    coarse = F.interpolate(m.down(F.max_pool2d(joined, 2)), scale_factor=2)
    return m.head(torch.cat([coarse, joined], 1)).permute(0, 2, 3, 1).contiguous()


@pytest.mark.parametrize("smooth", [None, 0.5])
def test_splits_joins_and_pools_of_codes_take_no_pass_and_change_no_number(smooth):
    torch.manual_seed(0)
    widths = {"stem": (5, 40), "inner": (20, 20), "down": (60, 17), "head": (77, 9)}
    layers = {name: nn.Conv2d(*each, 3, padding=1) for name, each in widths.items()}
    x = torch.randn(2, 5, 10, 14)
    model = autoq.quantize(Around(split_and_joined, **layers), autoq.Choice("static", "minmax", smooth=smooth), [x])
    assert on_any_threads(model, x).equal(unfused(model, x))
    assert kinds_in(model) == Counter(QuantizePlanes=1, Linear=4, Resample=2)
    assert all(step.x.data.dtype.name == "uint8" for step in steps_of(model)[1:])


def test_a_part_from_before_a_turn_of_torchs_is_copied():
    def run(m, x):
        early = m.first(x)
        late = m.second(early.sort(1).values)
        return m.head(torch.cat([early, late], 1))

    torch.manual_seed(0)
    layers = {"first": nn.Conv2d(8, 20, 1), "second": nn.Conv2d(20, 8, 1), "head": nn.Conv2d(28, 8, 1)}
    x = torch.randn(2, 8, 5, 6)
    model = autoq.quantize(Around(run, **layers), autoq.Choice("static", "minmax"), [x])
    assert model(x).equal(unfused(model, x))
    assert len(model.forward.last.program.native_calls) == 2


def test_a_gate_and_its_residual_are_applied_as_the_codes_are_made():
    def run(m, x):
        y = m.first(x)
        return m.head((y * m.gate(y.mean((2, 3), keepdim=True)).sigmoid() + x).relu())

    x = image(2, 24, 7, 7).contiguous(memory_format=torch.channels_last)
    layers = {name: nn.Conv2d(24, 24, 1) for name in ("first", "gate", "head")}
    model = autoq.quantize(Around(run, **layers), autoq.Choice("static", "minmax"), [x])
    torch.testing.assert_close(model(x), unfused(model, x), atol=0.02, rtol=0)
    (affine,) = (step for step in steps_of(model) if type(step).__name__ == "Affine")
    assert affine.gain and affine.other and affine.activation and affine.out.data.dtype.name == "uint8"


def test_a_dense_block_joins_only_codes():
    def run(m, x):
        x = m.stem(x)
        for norm, layer in (m.first_norm, m.first), (m.second_norm, m.second):
            x = torch.cat([x, layer(norm(x).relu())], 1)
        return m.head(m.last_norm(x).relu())

    torch.manual_seed(0)
    widths = {"stem": (4, 20), "first": (20, 12), "second": (32, 12), "head": (44, 8)}
    layers = {name: nn.Conv2d(*each, 1) for name, each in widths.items()}
    norms = {f"{name}_norm": randomized(nn.BatchNorm2d(n)) for name, n in (("first", 20), ("second", 32), ("last", 44))}
    x = torch.randn(2, 4, 5, 6)
    model = autoq.quantize(Around(run, **layers, **norms).eval(), autoq.Choice("static", "minmax"), [x])
    torch.testing.assert_close(model(x), unfused(model, x), atol=0.02, rtol=0)
    affines = [step for step in steps_of(model) if type(step).__name__ == "Affine"]
    assert [step.out.data.shape[1] for step in affines] == [20, 20, 12, 20, 12, 12]
    assert "Resample" not in kinds_in(model)


def test_a_layer_norm_of_channels_is_found_where_it_is_written_out():
    def run(m, x):
        y = m.conv(x)
        centred = y - y.mean(1, keepdim=True)
        return gain[:, None, None] * (centred / torch.sqrt(centred.pow(2).mean(1, keepdim=True) + 1e-6))

    x, gain = image(2, 4, 5, 6), torch.randn(20)
    model = in_float(run, conv=nn.Conv2d(4, 20, 1))
    torch.testing.assert_close(model(x), unfused(model, x))
    assert [getattr(step, "kind", "layer") for step in steps_of(model)][:2] == ["layer", "layer_norm"]


def test_a_detectors_heads_are_activated_in_their_layers_and_moved_once():
    def run(m, x):
        return torch.cat([m.fine(x).flatten(2), m.coarse(x).flatten(2)], 2).sigmoid().contiguous()

    x = image(2, 4, 6, 6)
    model = in_float(run, fine=nn.Conv2d(4, 9, 1), coarse=nn.Conv2d(4, 9, 2, 2))
    torch.testing.assert_close(model(x), unfused(model, x))
    assert kinds_in(model) == Counter(Linear=2, Move=1)


@pytest.mark.parametrize(("mode", "shortest"), [("reflect", 4), ("circular", 3)])
@pytest.mark.parametrize("is_the_layers", [False, True])
@torch.no_grad()
def test_a_signal_too_short_for_its_padding_is_refused_as_in_torch(mode, shortest, is_the_layers):
    def run(self, x):
        return self.conv(x) if is_the_layers else F.pad(self.conv(x), (3, 0), mode)

    conv = nn.Conv1d(4, 4, 1, padding=3 if is_the_layers else 0, padding_mode=mode)
    model = autoq.quantize(Around(run, conv=conv).eval(), autoq.Choice("weight_only"))
    for length in 9, shortest:
        x = torch.randn(2, 4, length)
        torch.testing.assert_close(model(x), unfused(model, x))
        assert steps_of(model)
    with pytest.raises(RuntimeError, match="Padding"):
        model(torch.randn(2, 4, shortest - 1))
