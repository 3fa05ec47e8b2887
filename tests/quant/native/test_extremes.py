"""Native jobs give torch's answers on the values and sizes at the edges, on every instruction set.

They are run as plain jobs, where nothing can hand a hard input back to torch.
"""

import pytest
import torch
from torch.nn import functional as F

from autoq.engine.native.jobs import Job
from autoq.engine.native.library import NotFinite
from autoq.quant.geometry import Geometry
from autoq.quant.kernels.base import ACTIVATIONS, Epilogue
from autoq.quant.kernels.quantizer import Quantizer
from autoq.quant.kernels.registry import KERNELS

LARGEST, INFINITY, NAN = torch.finfo(torch.float32).max, torch.inf, torch.nan


def run(engine, struct, **fields):
    engine.run_jobs([Job(struct, fields, 0)])


def matrix(x):
    return {"data": x, "stride": x.shape[-1]}


def activated(engine, name, x):
    y, strides = torch.empty_like(x), [0, 0, 0, 0, 1]
    operands = {"a": {"data": x, "stride": strides}, "out": {"data": y}}
    run(
        engine,
        "Map",
        rows={"count": 1},
        size=[1, 1, 1, 1, len(x)],
        operation="copy",
        activation={"kind": name},
        **operands,
    )
    return y


def attended(engine, q, k, v, bias=None, int8=False, blind=0.0):
    """For one head of [tokens, width]."""
    y = torch.empty(len(q), v.shape[1])
    heads = {name: {"data": x, "row": x.shape[1]} for name, x in {"q": q, "k": k, "v": v}.items()}
    sizes = {"queries": len(q), "keys": len(k), "width": q.shape[1], "value_width": v.shape[1]}
    masks = [] if bias is None else [{"data": bias, "masking": "adds", "factor": 1, "row": len(k)}]
    options = {"scale": q.shape[1] ** -0.5, "blind": blind, "int8": int8, "masks": masks}
    run(engine, "Attention", batch=1, heads=1, shared=1, out=matrix(y), **heads, **sizes, **options)
    return y


def normalized(engine, kind, x):
    y = torch.empty_like(x)
    sizes = {"rows": {"count": len(x)}, "width": x.shape[1]}
    run(engine, "Normalize", x=matrix(x), kind=kind, norm={"eps": 1e-5}, out=y, **sizes)
    return y


def assert_same(found, expected, atol=1e-6, rtol=1e-5):
    torch.testing.assert_close(found, expected.float(), atol=atol, rtol=rtol, equal_nan=True)


@pytest.mark.parametrize("name", ACTIVATIONS)
def test_an_activation_is_right_at_every_magnitude(engine, name):
    magnitudes = torch.cat([torch.logspace(-30, 38, 500), torch.linspace(0, 100, 2001)])
    x = torch.cat([magnitudes, -magnitudes])
    assert_same(activated(engine, name, x), ACTIVATIONS[name](x.double()), rtol=1e-6)


@pytest.mark.parametrize("name", ACTIVATIONS)
def test_an_activation_has_exactly_torchs_limits(engine, name):
    x = torch.tensor([-INFINITY, -LARGEST, -1e9, -1e4, -200, 0, 200, 1e9, LARGEST, INFINITY, NAN])
    assert_same(activated(engine, name, x), ACTIVATIONS[name](x.double()), atol=0, rtol=0)


@pytest.mark.parametrize("name", ["tanh", "sigmoid", "silu"])
def test_small_results_keep_their_digits(engine, name):
    x = -torch.logspace(-30, 1.9, 500)
    assert_same(activated(engine, name, x), ACTIVATIONS[name](x.double()), atol=0)


@pytest.mark.parametrize("width", [7, 100, 768])
def test_the_layer_norm_of_a_constant_row_is_zero(engine, width):
    x = torch.tensor([0, 0.1, -1e4, 12345.678, -1e9, 1e20, -LARGEST])[:, None].repeat(1, width)
    assert not normalized(engine, "layer_norm", x).any()


@pytest.mark.parametrize(("kind", "norm"), [("layer_norm", F.layer_norm), ("rms_norm", F.rms_norm)])
def test_a_norm_keeps_nan_and_infinity_to_their_rows(engine, kind, norm):
    x = torch.randn(4, 100)
    x[0, 0], x[1, 99], x[2, 50] = NAN, INFINITY, -INFINITY
    assert_same(normalized(engine, kind, x), norm(x, (100,), eps=1e-5))


def test_a_long_mean_does_not_drift(engine):
    x, y = torch.full((3_000_000,), 0.1), torch.empty(1)
    run(engine, "Sum", x=x, outer=1, count=len(x), stride=1, width=1, averages=True, out=y)
    assert_same(y, x[:1], atol=0, rtol=2e-6)


@pytest.mark.parametrize("int8", [False, True])
@pytest.mark.parametrize("queries", [1, 3])
def test_attention_over_more_keys_than_32_bits_can_add(engine, queries, int8):
    v = torch.tensor([0.1, -0.1]).repeat(150_001, 1)
    found = attended(engine, torch.zeros(queries, 2), torch.randn(len(v), 2), v, int8=int8)
    assert_same(found, v[:queries], atol=0, rtol=1e-4)


@pytest.mark.parametrize("queries", [1, 2, 7])
def test_attention_reads_each_of_many_keys_in_its_place(engine, queries):
    q, k, v = torch.randn(queries, 8), torch.randn(9001, 8), torch.randn(9001, 70)
    assert_same(attended(engine, q, k, v), F.scaled_dot_product_attention(q.double(), k.double(), v.double()))


def test_int8_attention_on_heads_wider_than_32_bits_can_add(engine):
    q, k = torch.ones(2, 140_000), torch.tensor([[1.0], [-1.0]]).repeat(1, 140_000)
    assert_same(attended(engine, q, k, torch.eye(2), int8=True), torch.tensor([[1.0, 0], [1, 0]]))


@pytest.mark.parametrize("queries", [1, 4])
@pytest.mark.parametrize("hidden", [-INFINITY, -LARGEST, -1e30, INFINITY, NAN])
def test_a_row_with_every_key_masked_is_as_in_torch(engine, queries, hidden):
    q, k, v, bias = torch.randn(queries, 8), torch.randn(21, 8), torch.randn(21, 5), torch.zeros(queries, 21)
    bias[0] = hidden
    written_out = (q @ k.T / 8**0.5 + bias).softmax(-1) @ v
    assert_same(attended(engine, q, k, v, bias, blind=NAN), written_out)
    assert_same(attended(engine, q, k, v, bias), F.scaled_dot_product_attention(q, k, v, bias))


def static(**options):
    return Quantizer(255, scale=torch.tensor([0.1]), zero=torch.tensor([90], dtype=torch.int32), **options)


def test_a_masked_value_is_clamped_whatever_its_smoothing_factor(engine):
    quantizer, x = static(factor=torch.full((85,), 4.0)), torch.tensor([[-LARGEST], [LARGEST]]).repeat(1, 85)
    assert quantizer(x).values.equal(quantizer.portable(x).values)


@pytest.mark.parametrize("per_token", [False, True])
@pytest.mark.parametrize(("size", "bias"), [(1.0, NAN), (1.0, INFINITY), (1e38, 0.0)])
def test_an_output_that_is_not_finite_gets_no_code(engine, per_token, size, bias):
    kernel, x = KERNELS[engine.name], Quantizer(255, per_token=per_token)(torch.full((3, 8), size))
    packed = kernel.pack(torch.ones(64, 8, dtype=torch.int8), Geometry(8, 64), 255)
    with pytest.raises(NotFinite):
        kernel.run(packed, x, torch.ones(64), torch.full((64,), bias), Epilogue(quantizer=static()))


def test_a_residual_may_have_a_scale_for_each_row(engine):
    kernel, residual = KERNELS[engine.name], Quantizer(255, per_token=True)(torch.randn(3, 16))
    packed = kernel.pack(torch.zeros(16, 8, dtype=torch.int8), Geometry(8, 16), 255)
    found = kernel.run(packed, static()(torch.ones(3, 8)), torch.ones(16), torch.zeros(16), Epilogue(residual))
    assert_same(found, residual.decode())


@pytest.mark.parametrize(
    "struct",
    [
        "Multiply",
        "FloatMultiply",
        "Depthwise",
        "FloatDepthwise",
        "Attention",
        "Normalize",
        "Fit",
        "Map",
        "Sum",
        "Lookup",
    ],
)
def test_a_job_of_size_zero_does_not_stop_the_next(engine, struct):
    x, y = torch.ones(3), torch.zeros(1)
    total = Job("Sum", {"x": x, "outer": 1, "count": 3, "stride": 1, "width": 1, "out": y}, 0)
    engine.run_jobs([Job(struct, {}, 0), total])
    assert y == 3
