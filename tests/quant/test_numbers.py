import pytest
import small
import torch
from hypothesis import assume, given
from hypothesis import strategies as st
from torch import nn

import autoq
from autoq.models.batches import relative_error, tensors_in
from autoq.models.caller import Caller
from autoq.quant import machine
from autoq.quant.builder import Builder

choices = st.builds(
    autoq.Choice,
    mode=st.sampled_from(["static", "dynamic"]),
    observer=st.sampled_from(["minmax", "moving_average", "histogram", "percentile"]),
    reduce_range=st.sampled_from([False, True, "weights"]),
    symmetric=st.booleans(),
    per_channel=st.booleans(),
    per_token=st.booleans(),
    smooth=st.sampled_from([None, 0.0, 0.5, 1.0]),
)


@st.composite
def layers(draw):
    torch.manual_seed(draw(st.integers(0, 99)))
    dims, groups = draw(st.integers(0, 3)), draw(st.sampled_from([1, 1, 2, 3]))
    inputs, outputs = groups * draw(st.integers(1, 12)), groups * draw(st.integers(1, 12))
    if not dims:
        return nn.Linear(inputs, outputs, bias=draw(st.booleans())), torch.randn(3, inputs, 5).transpose(1, 2)

    def each(low, high):
        return tuple(draw(st.integers(low, high)) for _ in range(dims))

    mode = draw(st.sampled_from(["zeros", "zeros", "reflect", "circular", "replicate"]))
    layer = (nn.Conv1d, nn.Conv2d, nn.Conv3d)[dims - 1](
        inputs, outputs, each(1, 3), each(1, 2), each(0, 2), each(1, 2), groups, padding_mode=mode
    )
    return layer, torch.randn(2, inputs, *each(5, 7))


@given(layers(), choices)
def test_a_layer_is_the_float_operation_on_dequantized_values(made, choice):
    layer, x = made
    quantized = autoq.quantize(layer, choice, [x])
    assume(autoq.plan_of(quantized)[""].mode != "skip")  # as a layer too narrow to gain is
    geometry = quantized.geometry
    padded = x if geometry.pads_plainly else geometry.pad(x)
    parts = padded.split(1) if geometry.dims and quantized.choice.per_token else [padded]
    last = [part.movedim(1, -1) if geometry.dims else part for part in parts]
    decoded = torch.cat([quantized.quantizer.portable(part).decode() for part in last])
    decoded = decoded if quantized.factor is None else decoded / quantized.factor
    expected = geometry.apply(
        decoded.movedim(-1, 1) if geometry.dims else decoded, quantized.float_weight(), quantized.offset
    )
    torch.testing.assert_close(quantized(x), expected, atol=1e-4, rtol=1e-4)
    assert relative_error(quantized(x), layer(x)) < 0.15


@pytest.mark.parametrize("mode", ["weight_only", "bf16"])
def test_the_float_modes_stay_close(mode):
    model, x = small.resnet(), torch.randn(4, 3, 12, 12)
    assert 0 < relative_error(autoq.quantize(model, autoq.Choice(mode))(x), model(x)) < 0.03


@pytest.mark.parametrize("value", [0.0, 3.0])
@pytest.mark.parametrize(
    "choice",
    [autoq.Choice("static", name, smooth=s) for name in ("minmax", "histogram", "percentile") for s in (None, 0.5)]
    + [autoq.Choice("dynamic")],
)
def test_constant_inputs_and_zero_weights_keep_the_bias(value, choice):
    layer, x = nn.Linear(8, 4), torch.full((5, 8), value)
    layer.weight.data[0] = 0
    torch.testing.assert_close(autoq.quantize(layer, choice, [x])(x), layer(x), atol=0.02, rtol=0)


def test_a_huge_value_takes_no_more_memory():
    x = torch.randn(64, 8)
    x[0, 0] = 1e30
    quantized = autoq.quantize(nn.Linear(8, 4), autoq.Choice("static", "histogram"), [torch.randn(64, 8), x])
    assert all(tensor.isfinite().all() for tensor in quantized.state_dict().values())


@pytest.mark.parametrize("value", [torch.nan, torch.inf])
def test_a_non_finite_value_names_the_layer_and_batch(value):
    bad = torch.randn(4, 16)
    bad[1, 2] = value
    with pytest.raises(autoq.InputError, match='layer "0", calibration batch 1'):
        autoq.quantize(small.mlp(), autoq.Choice("static"), [torch.randn(4, 16), bad])


@pytest.mark.parametrize("mode", ["static", "dynamic"])
def test_empty_and_uneven_batches_work(mode):
    batches = [torch.randn(0, 5, 16), torch.randn(2, 5, 16), torch.randn(3, 9, 16)]
    assert autoq.quantize(small.mlp(), autoq.Choice(mode), batches)(batches[0]).shape == (0, 5, 4)
    assert autoq.quantize(small.resnet(), autoq.Choice(mode), [torch.randn(2, 3, 8, 8)])(
        torch.randn(0, 3, 8, 8)
    ).shape == (0, 5)


def test_tiny_weights_with_a_large_bias():
    layer, x = nn.Linear(8, 4), torch.randn(16, 8) * 1e-3
    layer.weight.data *= 1e-9
    layer.bias.data.fill_(1e4)
    torch.testing.assert_close(autoq.quantize(layer, autoq.Choice("static"), [x])(x), layer(x))


def test_sums_past_32_bits_are_still_right():
    layer, x = nn.Linear(70_000, 2), torch.ones(2, 70_000)
    layer.weight.data.fill_(1.0)
    quantized = autoq.quantize(layer, autoq.Choice("dynamic", reduce_range=False))
    torch.testing.assert_close(quantized(x), layer(x), rtol=1e-4, atol=0)


@pytest.mark.parametrize("choice", [autoq.Choice("static"), autoq.Choice("dynamic", per_token=True)])
@pytest.mark.parametrize(("layer", "shape"), [(nn.Linear(16, 8), (16,)), (nn.Conv2d(3, 4, 3, padding=1), (3, 5, 5))])
def test_a_row_does_not_depend_on_its_batch(choice, layer, shape):
    x = torch.randn(4, *shape)
    quantized = autoq.quantize(layer, choice, [x])
    x[1] *= 1000
    torch.testing.assert_close(quantized(x)[:1], quantized(x[:1]), atol=1e-5, rtol=1e-5)


def test_bias_correction_cancels_the_mean_error():
    layer, x = nn.Linear(64, 32), torch.rand(4000, 64) + 2
    choice = autoq.Choice("dynamic", reduce_range="weights")
    plain, corrected = ((autoq.quantize(layer, choice, data)(x) - layer(x)).mean(0).norm() for data in (None, [x]))
    assert corrected < plain / 10


def test_smoothing_rescues_an_outlier_channel():
    layer, x = nn.Linear(32, 32), torch.randn(256, 32)
    x[:, 0] *= 200
    layer.weight.data[:, 0] /= 200
    plain, smooth = (
        relative_error(autoq.quantize(layer, autoq.Choice("static", "minmax", smooth=s), [x])(x), layer(x))
        for s in (None, 0.5)
    )
    assert smooth < plain / 10


def test_calibration_memory_is_flat():
    def kept(batches):
        builder = Builder(small.mlp(), Caller())
        builder.calibrate((torch.randn(512, 16) for _ in range(batches)), ["histogram", "minmax"])
        held = [(s, [o.state_dict() for o in s.observers.values()]) for s in builder.calibration.statistics.values()]
        return sum(tensor.untyped_storage().nbytes() for tensor in tensors_in(held))

    assert kept(40) == kept(4) > 0


def test_bad_plans_are_refused():
    with pytest.raises(autoq.InputError, match="needs calibration"):
        autoq.quantize(small.mlp(), autoq.Choice("static"))
    with pytest.raises(autoq.InputError, match=r'"5.frist" is not a layer.*nearest: "5.first"'):
        autoq.quantize(small.resnet(), {"5.frist": autoq.Choice("dynamic")})
    with pytest.raises(autoq.InputError, match="reduce_range"):
        autoq.Choice(reduce_range="yes")
    with pytest.raises(autoq.InputError, match=r"\(\(a, b\), target\)"):
        autoq.quantize(nn.Bilinear(2, 2, 2), autoq.Choice(), [(torch.ones(1, 2), torch.ones(1, 2))])


@pytest.mark.parametrize("built", [True, False], ids=["engine", "no-engine"])
def test_a_full_range_model_gives_the_same_answers_without_vnni(built):
    layer, x = nn.Linear(256, 32), torch.rand(8, 256) + 5
    layer.weight.data = torch.rand(32, 256) + 5  # every pair of products overflows 16 bits
    quantized = autoq.quantize(
        layer, autoq.Plan({"": autoq.Choice("static", reduce_range=False)}, kernels={"": "onednn"}), [x]
    )
    autoq.save(quantized, "saved")
    torch.save((x, layer(x).detach(), quantized(x)), "rows.pt")
    code = f"""
import torch, autoq
from autoq.quant.kernels import engine
if not {built}: engine.load = lambda name: "it was not built"
x, exact, expected = torch.load("rows.pt")
torch.testing.assert_close(autoq.load("saved", torch.nn.Linear(256, 32))(x), expected)
torch.testing.assert_close(expected, exact, rtol=0.01, atol=0)
print(autoq.plan_of(autoq.quantize(torch.nn.Linear(4, 4), autoq.Choice("dynamic")))[""].reduce_range)
"""
    printed = small.python(code, ONEDNN_MAX_CPU_ISA="AVX2")
    assert printed.strip() == ("weights" if machine.has("avx2") else "False")
