"""Convolutions of every kind give exact sums, at any stride in memory, and their epilogues give torch's codes."""

import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from autoq.engine.native import jobs
from autoq.measure.latency import threads
from autoq.quant.geometry import Geometry
from autoq.quant.kernels.base import ACTIVATIONS
from autoq.quant.kernels.quantizer import QuantizedTensor, Quantizer
from autoq.quant.kernels.registry import KERNELS

UNTOUCHED = 77


@pytest.fixture(autouse=True, scope="module")
def _even_small_jobs_are_shared():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("autoq.quant.kernels.engine._SHARED_WORK", -1)
        yield


def in_wider_rows(values, margin):
    """The same matrix as the last columns of a wider one, so that it ends where its memory does."""
    rows = values.reshape(-1, values.shape[-1])
    wide = rows.new_full((len(rows), margin + rows.shape[1]), UNTOUCHED)
    wide[:, margin:] = rows
    return wide, {"data": wide[:, margin:], "stride": wide.shape[1]}


def pick(*options):
    return options[int(torch.randint(len(options), ()))]


def any_window(dims, channels, groups):
    size = tuple(pick(1, 2, 3, 3, 5, 7, 9) if dims < 3 else pick(1, 2, 3) for _ in range(dims))
    stride, dilation = (tuple(pick(1, 1, 2, 3) for _ in range(dims)) for _ in range(2))
    padding = tuple(pick(0, 1, k // 2, k + 1) for k in size)
    geometry = Geometry(*channels, size, stride, dilation, padding, padding, "zeros", groups)
    least = [max(1, d * (k - 1) + 1 - 2 * p) for k, d, p in zip(size, dilation, padding, strict=True)]
    spare = [pick(0, 3, 8) for _ in range(dims - 1)] + [pick(0, 5, 14, 70 if dims < 3 else 2)]
    return geometry, (pick(1, 2), *(n + more for n, more in zip(least, spare, strict=True)), geometry.inputs)


def check_sums(engine, geometry, shape, zeros):
    """`zeros` is "one", "image" or "channel": what has a zero of its own."""
    kernel, images = KERNELS[engine.name], shape[0]
    weight = torch.randint(-128, 128, geometry.weight_shape, dtype=torch.int8)
    values = torch.randint(256, shape, dtype=torch.uint8)
    zero = torch.randint(256, ({"one": 1, "image": images, "channel": geometry.inputs}[zeros],), dtype=torch.int32)
    scale = 2.0 ** torch.arange(images if zeros == "image" else 1)
    by_image = (-1, *[1] * (geometry.dims + 1))
    centred = values.double() - (zero if zeros == "channel" else zero.reshape(by_image))
    expected = geometry.apply(centred.movedim(-1, 1), weight.double()).movedim(1, -1) * scale.reshape(by_image)

    packed, margin = kernel.pack(weight, geometry, 255), pick(0, 0, 3, 16)
    _, x = in_wider_rows(values, pick(0, 0, 5, 16))
    x |= {"scale": scale, "zero": zero, "column_zeros": zeros == "channel"}
    x["group"] = math.prod(shape[1:-1]) if zeros == "image" else 0
    wide, out = in_wider_rows(torch.zeros(expected.shape), margin)
    windows = jobs.product_windows(geometry, shape[1:-1], expected.shape[1:-1], geometry.padding)
    with threads(pick(1, 2, 5)):
        engine.run_jobs([jobs.product(geometry, {"count": len(wide)}, x, windows, packed.fields, {"out": out})])
    assert out["data"].equal(expected.float().flatten(0, -2)), (geometry, shape)
    assert (wide[:, :margin] == UNTOUCHED).all()
    assert kernel.unpack(packed).equal(weight)


SEEDS = st.integers(0, 10**6)


@given(SEEDS)
def test_depthwise_sums_are_exact(engine, seed):
    torch.manual_seed(seed)
    inputs, multiplier = pick((2, 1), (16, 1), (24, 1), (40, 1), (64, 1), (83, 1), (3, 5), (35, 2))
    geometry, shape = any_window(pick(1, 2, 2), (inputs, inputs * multiplier), inputs)
    check_sums(engine, geometry, shape, pick("one", "image", "channel"))


@given(SEEDS)
def test_narrow_and_grouped_sums_are_exact(engine, seed):
    torch.manual_seed(seed)
    groups = pick(1, 1, 1, 2, 6)
    inputs = pick(1, 3, 16, 24) if groups == 1 else pick(2, 4, 12)
    geometry, shape = any_window(pick(1, 2, 2, 3), (groups * inputs, groups * pick(1, 4, 16, 24, 48, 80)), groups)
    check_sums(engine, geometry, shape, pick("one", "image"))


@pytest.mark.parametrize("name", ["portable", "onednn"])
def test_other_kernels_take_a_zero_for_each_channel(name):
    torch.manual_seed(0)
    geometry = Geometry(5, 10, (3,), (2,), (1,), (1,), (1,), "zeros", 5)
    weight, ones = torch.randint(-127, 128, geometry.weight_shape, dtype=torch.int8), torch.ones(10)
    x = QuantizedTensor(torch.randint(256, (2, 9, 5)).byte(), torch.ones(1), torch.randint(256, (5,)).int())
    expected = geometry.apply((x.values.float() - x.zero).movedim(-1, 1), weight.float()).movedim(1, -1)
    assert KERNELS[name].run(KERNELS[name].pack(weight, geometry, 255), x, ones, 0 * ones).equal(expected)


def any_quantizer(width):
    """Its multipliers are powers of two, so that decoding is exact however they are grouped."""
    qmax = pick(127, 255)
    zero = torch.randint(qmax + 1, (pick(1, width),), dtype=torch.int32)
    factor = pick(None, 2.0 ** torch.randint(-2, 3, (width,)))
    return Quantizer(qmax, factor=factor, scale=torch.tensor([pick(1.0, 1 / 16, 2.0**-30)]), zero=zero)


def place_for(values, quantizer):
    """A Matrix that holds the values, as floats or as codes."""
    if quantizer is None:
        return in_wider_rows(values, 3)
    wide, matrix = in_wider_rows(quantizer.portable(values).values, 3)
    return wide, quantizer.matrix(None, quantizer.scale, quantizer.zero, values.shape[1], 0) | matrix


@given(SEEDS)
def test_an_epilogue_of_any_width_gives_torchs_results(engine, seed):
    torch.manual_seed(seed)
    for activation in None, "relu", "relu6", "hardswish", "silu", "tanh":
        rows, width = pick(1, 7, 26), pick(3, 16, 24, 61, 64, 150, 300)
        kernel, geometry = KERNELS[engine.name], Geometry(8, width)
        weight, values = torch.randint(-9, 10, (width, 8), dtype=torch.int8), torch.randint(9, (rows, 8)).byte()
        x = {"data": values, "stride": 8, "scale": torch.tensor([1 / 32]), "zero": torch.tensor([4]).int()}
        bias, gain = torch.randint(-4, 5, (width,)).float(), pick(None, 2.0 ** torch.randint(-1, 2, (width,)))
        y = ((values.float() - 4) @ weight.float().T / 32 + bias) * (1 if gain is None else gain)
        then = {"scale": torch.ones(width), "bias": bias, "norm": {"weight": gain}, "activation": {"kind": activation}}

        added, read_as = torch.zeros(rows, width), pick(None, any_quantizer(width))
        if pick(False, True):
            added = torch.randint(-64, 64, (rows, width)) / 16
            then |= {"other": place_for(added, read_as)[1], "adds_last": pick(False, True)}
            if read_as:
                added = read_as.portable(added).decode() / (1 if read_as.factor is None else read_as.factor)
        activated = ACTIVATIONS.get(activation, torch.clone)
        y = activated(y) + added if then.get("adds_last") else activated(y + added)

        first = pick(0, 0, width // 2)  # of the columns that go to a second place
        results = [(y, pick(None, any_quantizer(width), any_quantizer(width)))]
        results += [(y[:, first:], pick(None, any_quantizer(width - first)))] if first else []
        places = [place_for(torch.zeros_like(expected), quantizer) for expected, quantizer in results]
        then["out"] = places[0][1]
        then["also"] = [{"to": to, "first": first, "count": width - first} for _, to in places[1:]]
        weights = kernel.pack(weight, geometry, 255).fields
        engine.run_jobs([jobs.product(geometry, {"count": rows}, x, None, weights, then)])

        is_exact = activation in (None, "relu", "relu6")
        for (expected, quantizer), (wide, place) in zip(results, places, strict=True):
            assert (wide[:, :3] == UNTOUCHED).all()
            if quantizer is None:
                torch.testing.assert_close(place["data"], expected, atol=1e-5, rtol=1e-5)
            else:
                low, high = (
                    quantizer.portable(expected + (0 if is_exact else error)).values for error in (-1e-4, 1e-4)
                )
                assert ((low <= place["data"]) & (place["data"] <= high)).all(), (activation, width)
