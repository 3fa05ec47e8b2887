from contextlib import nullcontext

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from quant.native.engines import using
from torch import nn

from autoq.engine.native.instruction_sets import INSTRUCTION_SETS
from autoq.measure.latency import threads
from autoq.quant import low_bit
from autoq.quant.geometry import Geometry
from autoq.quant.kernels.base import Epilogue
from autoq.quant.kernels.quantizer import QuantizedTensor, Quantizer
from autoq.quant.kernels.registry import KERNELS, pick


@pytest.fixture(scope="module", params=KERNELS)
def kernel(request):
    with using(request.param) if request.param in INSTRUCTION_SETS else nullcontext():
        if why := KERNELS[request.param].why_missing():
            pytest.skip(why)
        yield KERNELS[request.param]


def exact(values, zero, weight, geometry):
    """In numpy's int64."""
    centred = values.long() - zero
    taps = geometry.taps(centred.movedim(-1, 1) if geometry.dims else centred)
    windows = np.stack([tap.numpy() for tap in taps], -1)
    grouped = windows.reshape(*windows.shape[:-2], geometry.groups, -1)
    sums = np.einsum("...gk,gok->...go", grouped, geometry.by_group(weight).flatten(2).long().numpy())
    return torch.from_numpy(sums).flatten(-2)


def draw_codes(shape, low, high, extreme, dtype):
    codes = torch.randint(low, high + 1, shape)
    return (torch.where(torch.rand(shape) < extreme, high, low) if extreme is not None else codes).to(dtype)


@given(st.data())
def test_sums_are_exact(kernel, data):
    torch.manual_seed(data.draw(st.integers(0, 999)))
    inputs, outputs = data.draw(st.integers(1, 40)), data.draw(st.integers(1, 140))
    layer = data.draw(
        st.sampled_from(
            [
                nn.Linear(inputs * 9, outputs),
                nn.Conv2d(inputs, outputs, 3, 2, 1),
                nn.Conv1d(inputs, outputs, 3, padding=2, dilation=2),
                nn.Conv2d(2 * inputs, 2 * outputs, 1, groups=2),
                nn.Conv2d(inputs, inputs, 3, padding=1, groups=inputs),
                nn.Conv3d(inputs, outputs, 2, padding=(1, 0, 2)),
            ]
        )
    )
    geometry = Geometry.of(layer)
    if not kernel.supports(geometry):
        geometry = Geometry(inputs + 1, outputs + 1)
    qmax, most = data.draw(st.sampled_from([(255, 127), (255, 63), (127, 127)]))
    extreme = data.draw(st.sampled_from([None, 0.0, 0.5, 1.0]))
    weight = draw_codes(geometry.weight_shape, -most, most, extreme, torch.int8)
    shape = data.draw(st.integers(1, 14)), *[4] * geometry.dims, geometry.inputs
    values = draw_codes(shape, 0, qmax, data.draw(st.sampled_from([None, 0.5, 1.0])), torch.uint8)
    zero = data.draw(st.integers(0, qmax))
    codes, ones = (
        QuantizedTensor(values, torch.ones(1), torch.tensor([zero], dtype=torch.int32)),
        torch.ones(geometry.outputs),
    )
    packed = kernel.pack(weight, geometry, qmax)
    assert torch.equal(kernel.run(packed, codes, ones, 0 * ones), exact(values, zero, weight, geometry).float())
    assert torch.equal(kernel.unpack(packed), weight)


@given(st.data())
def test_sums_of_low_bit_weights_are_exact(kernel, data):
    torch.manual_seed(data.draw(st.integers(0, 999)))
    rows, inputs, outputs = (data.draw(st.integers(1, most)) for most in (14, 300, 140))
    group = low_bit.group_for(inputs, data.draw(st.sampled_from([32, 64, 96, None])))
    bits = data.draw(st.sampled_from(low_bit.WIDTHS))
    geometry = Geometry(inputs, outputs, weight_bits=bits, weight_group=group)
    extremes = st.sampled_from([None, 0.0, 0.5, 1.0])
    if not kernel.supports(geometry):
        kernel = KERNELS[pick(geometry, kernel.name)]
    codes = draw_codes((outputs, inputs), *low_bit.code_range(bits), data.draw(extremes), torch.int8)
    multipliers = draw_codes((outputs, -(-inputs // group)), -127, 127, data.draw(extremes), torch.int8)
    values, zero = draw_codes((rows, inputs), 0, 255, data.draw(extremes), torch.uint8), torch.randint(256, (rows,))
    stored, ones = low_bit.stored(codes, multipliers, bits), torch.ones(outputs)
    packed = kernel.pack(stored, geometry, 255)
    found = kernel.run(packed, QuantizedTensor(values, torch.ones(rows), zero.int()), ones, 0 * ones)
    weight = codes.long() * multipliers.long().repeat_interleave(group, 1)[:, :inputs]
    assert torch.equal(found, ((values.long() - zero[:, None]) @ weight.T).float())
    assert torch.equal(kernel.unpack(packed), stored)


@pytest.mark.parametrize("bits", low_bit.WIDTHS)
@pytest.mark.parametrize("rows", [1, 6])
def test_the_largest_sums_of_low_bit_weights_are_exact(kernel, bits, rows):
    geometry, ones = Geometry(64, 2, weight_bits=bits, weight_group=32), torch.ones(2)
    if not kernel.supports(geometry):
        kernel = KERNELS[pick(geometry, kernel.name)]
    codes = torch.tensor(low_bit.code_range(bits), dtype=torch.int8)[:, None].repeat(1, 64)
    stored = low_bit.stored(codes, torch.full((2, 2), -127, dtype=torch.int8), bits)
    x = QuantizedTensor(torch.full((rows, 64), 255, dtype=torch.uint8), ones[:1], torch.zeros(1, dtype=torch.int32))
    found = kernel.run(kernel.pack(stored, geometry, 255), x, ones, 0 * ones)
    assert torch.equal(found, (-127 * 255 * codes.sum(1)).float().expand(rows, 2))


@settings(max_examples=150)
@given(st.data())
def test_onednn_is_exact_on_every_convolution_that_it_takes(data):
    """Sizes of 1, and few channels, are where its layouts are ambiguous."""
    dims, groups, few = data.draw(st.integers(1, 3)), data.draw(st.integers(1, 3)), st.sampled_from([1, 1, 2, 3, 16])
    size, stride, dilation, padding = ([data.draw(st.integers(1, 3)) for _ in range(dims)] for _ in range(4))
    channels, padding = (groups * data.draw(few), groups * data.draw(few)), tuple(own - 1 for own in padding)
    geometry = Geometry(*channels, tuple(size), tuple(stride), tuple(dilation), padding, padding, "zeros", groups)
    kernel = KERNELS["onednn" if KERNELS["onednn"].supports(geometry) else pick(geometry, "onednn")]
    least = [max(1, d * (k - 1) + 1 - 2 * p) for k, d, p in zip(size, dilation, padding, strict=True)]
    shape = data.draw(st.integers(1, 2)), *(max(own, data.draw(few)) for own in least), geometry.inputs
    values, weight = (
        draw_codes(shape, 0, 255, None, torch.uint8),
        draw_codes(geometry.weight_shape, -63, 63, None, torch.int8),
    )
    codes, ones = QuantizedTensor(values, torch.ones(1), torch.tensor([99], dtype=torch.int32)), torch.ones(channels[1])
    found, expected = (
        k.run(k.pack(weight, geometry, 255), codes, ones, 0 * ones) for k in (kernel, KERNELS["portable"])
    )
    assert torch.equal(found, expected)


@pytest.mark.parametrize("zero", [0, 101, 255])
def test_sums_are_exact_on_both_sides_of_what_16_bits_hold(kernel, zero):
    """Equal inputs and equal weights are where the Cauchy-Schwarz bound is tight."""
    values = torch.arange(256, dtype=torch.uint8).repeat_interleave(6)[:, None].repeat(1, 160)
    codes, ones = QuantizedTensor(values, torch.ones(1), torch.tensor([zero], dtype=torch.int32)), torch.ones(16)
    for size in (*range(1, 18), 31, 32, 33, 63, 64, 65, 127):
        weight = torch.tensor([size, -size] * 8, dtype=torch.int8)[:, None].repeat(1, 160)
        found = kernel.run(kernel.pack(weight, Geometry(160, 16), 255), codes, ones, 0 * ones)
        assert torch.equal(found, (values.float() - zero) @ weight.float().T), size


@pytest.mark.parametrize("count", [1, 3])
@pytest.mark.parametrize("outputs", [60, 150, 1111])
@pytest.mark.parametrize(("bits", "group"), [(8, 0), (4, 64), (5, 32)])
def test_one_row_goes_through_many_panels_at_once(kernel, count, outputs, bits, group):
    torch.manual_seed(0)
    geometry = Geometry(190, outputs, weight_bits=bits, weight_group=group)
    if not kernel.supports(geometry):
        kernel = KERNELS[pick(geometry, kernel.name)]
    stored = weight = draw_codes(
        (outputs, 190), *(low_bit.code_range(bits) if group else (-127, 127)), None, torch.int8
    )
    if group:
        multipliers = draw_codes((outputs, -(-190 // group)), -127, 127, None, torch.int8)
        stored, weight = (
            low_bit.stored(weight, multipliers, bits),
            weight * multipliers.long().repeat_interleave(group, 1)[:, :190],
        )
    values, ones = draw_codes((1, 190), 0, 255, None, torch.uint8), torch.ones(outputs)
    codes = QuantizedTensor(values, torch.ones(1), torch.tensor([101], dtype=torch.int32))
    with threads(count):
        found = kernel.run(kernel.pack(stored, geometry, 255), codes, ones, 0 * ones)
    assert torch.equal(found, ((values.long() - 101) @ weight.long().T).float())


@pytest.mark.parametrize("count", [1, 2, 5, 64])
@pytest.mark.parametrize("shape", [(1, 700, 1000), (37, 1500, 900), (700, 96, 50), (333, 2000, 100)], ids=str)
def test_threads_share_out_rows_with_their_own_zero_points(kernel, count, shape):
    rows, inputs, outputs = shape
    zero, spread = torch.randint(40, 216, (rows, 1), dtype=torch.int32), torch.rand(rows, 1) * 60
    values = (torch.randn(rows, inputs) * spread + zero).clamp(0, 255).to(torch.uint8)
    weight = (torch.randn(outputs, inputs) * torch.linspace(1, 45, outputs)[:, None]).clamp(-127, 127).to(torch.int8)
    packed, ones = kernel.pack(weight, Geometry(inputs, outputs), 255), torch.ones(outputs)
    with threads(count):
        found = kernel.run(packed, QuantizedTensor(values, torch.ones(rows), zero[:, 0]), ones, 0 * ones)
    assert torch.equal(found.double(), (values.double() - zero) @ weight.double().T)


@pytest.mark.parametrize("layer", [nn.Linear(20, 37), nn.Conv2d(20, 80, 3, padding=1)], ids=["linear", "conv"])
@pytest.mark.parametrize("activation", [None, "relu", "gelu", "silu"])
@pytest.mark.parametrize("residual", [None, "float", "codes"])
@pytest.mark.parametrize("encodes", [False, True])
def test_a_fused_epilogue_is_the_same_as_a_separate_one(kernel, layer, activation, residual, encodes):
    geometry = Geometry.of(layer)
    if not kernel.supports(geometry):
        geometry = Geometry(20, geometry.outputs)
    x = Quantizer(255, per_token=not geometry.dims and not encodes)(torch.randn(7, *[5] * geometry.dims, 20))
    packed = kernel.pack(torch.randint(-63, 64, geometry.weight_shape, dtype=torch.int8), geometry, 255)
    scale, bias = torch.rand(geometry.outputs) / 200, torch.randn(geometry.outputs)
    plain = kernel.run(packed, x, scale, bias)
    added = {None: None, "float": torch.randn_like(plain), "codes": Quantizer(255)(torch.randn_like(plain))}[residual]
    quantizer = (
        Quantizer(255, scale=torch.tensor([0.04]), zero=torch.tensor([90], dtype=torch.int32)) if encodes else None
    )
    found, expected = (
        kernel.run(packed, x, scale, bias, Epilogue(added, activation, quantizer)),
        Epilogue(added, activation, quantizer).apply(plain),
    )
    if encodes:
        assert (found.values.int() - expected.values.int()).abs().max() <= 1
        assert (found.values != expected.values).float().mean() < 0.01
    else:
        torch.testing.assert_close(found, expected, atol=2e-5, rtol=1e-5)


@given(st.integers(1, 150), st.booleans(), st.booleans(), st.booleans(), st.sampled_from([127, 255]))
def test_the_one_pass_quantizer_gives_torchs_codes(engine, width, symmetric, per_token, smooth, qmax):
    quantizer, x = (
        Quantizer(qmax, symmetric, per_token, torch.rand(width) if smooth else None),
        torch.randn(9, width) * 5,
    )
    assert all(torch.equal(a, b) for a, b in zip(quantizer(x), quantizer.portable(x), strict=True))


@pytest.mark.parametrize("block", [16, 32, 64, 128, 256])
def test_a_rotating_quantizer_gives_torchs_codes(engine, block):
    x = torch.randn(9, 3 * block)
    for per_token in False, True:
        quantizer = Quantizer(255, False, per_token, torch.randn(3 * block), rotation=block)
        assert all(torch.equal(a, b) for a, b in zip(quantizer(x), quantizer.portable(x), strict=True))


@pytest.mark.parametrize("wrong", ["scale", "width", "dtype", "meta"])
def test_native_code_is_never_given_what_it_would_misread(engine, wrong):
    kernel, x, ones = KERNELS[engine.name], Quantizer(255)(torch.randn(4, 8)), torch.ones(5)
    packed = kernel.pack(torch.ones(5, 8, dtype=torch.int8), Geometry(8, 5), 255)
    x = x._replace(values=x.values[:, :7]) if wrong == "width" else x
    scale = {"scale": ones[:4], "dtype": ones.double(), "meta": ones.to("meta")}.get(wrong, ones)
    with pytest.raises((TypeError, ValueError)):
        kernel.run(packed, x, scale, ones)
