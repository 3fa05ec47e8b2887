"""Each native job gives what torch does, on every instruction set and for any number of threads."""

import pytest
import torch
from hypothesis import assume, given, settings
from hypothesis import strategies as st
from quant.programs import Around, kinds_in, steps_of, unfused
from torch import nn
from torch.nn import functional as F

import autoq
from autoq.capture.fused import Settings, fuse
from autoq.measure.latency import threads
from autoq.models.batches import relative_error
from autoq.quant.kernels.base import ACTIVATIONS

few = settings(max_examples=settings().max_examples * 5 // 8)
THREADS = st.sampled_from([1, 1, 2, 3, 64])


@pytest.fixture(autouse=True, scope="module")
def _even_small_jobs_are_shared():
    with pytest.MonkeyPatch.context() as patch, torch.no_grad():
        patch.setattr("autoq.quant.kernels.engine._SHARED_WORK", -1)
        patch.setattr("autoq.capture.native_step._MOST_KEPT", 0)  # scratch memory then ends where a sanitizer sees it
        yield


def in_float(function, int8_attention=False, **parts):
    model = Around(function, **parts).eval()
    layers = [name for name, part in parts.items() if "Norm" not in type(part).__name__]
    fuse(model, Settings(frozenset(layers), int8_attention=int8_attention, floats=True))
    return model


def check(model, inputs, kind, count=1, atol=2e-5):
    with threads(count):
        found = model(*inputs)
    assert kind in kinds_in(model)
    torch.testing.assert_close(found, unfused(model, *inputs), atol=atol, rtol=1e-4, equal_nan=True)
    with threads(1):
        assert found.nan_to_num().equal(model(*inputs).nan_to_num())
    return found


def sizes(data, *ranges):
    torch.manual_seed(data.draw(st.integers(0, 999)))
    return [data.draw(st.integers(*ends)) for ends in ranges]


@pytest.mark.parametrize("name", ACTIVATIONS)
def test_activations(engine, name):
    x = torch.cat([torch.linspace(-12, 12, 1001), torch.tensor([-1e30, -300, 1e-30, 300, 1e30, torch.nan])])
    model = in_float(lambda _, x: ACTIVATIONS[name](x))
    check(model, [x], "Map", atol=2e-6)
    assert [step.activation.kind for step in steps_of(model)] == [name]


def attention_inputs(data):
    batch, own_heads, group, queries, keys, width, values = sizes(
        data, (1, 3), (1, 2), (1, 3), (1, 30), (2, 150), (1, 70), (1, 70)
    )
    queries = data.draw(st.sampled_from([1, queries, queries]))
    shapes = (queries, own_heads * group, width), (keys, own_heads, width), (keys, own_heads, values)
    q, k, v = (torch.randn(batch, *shape).transpose(1, 2) for shape in shapes)
    keep = (
        torch.rand(data.draw(st.sampled_from([(queries, keys), (batch, 1, 1, keys), (q.shape[1], queries, keys)])))
        < 0.6
    )
    keep[..., : data.draw(st.integers(0, keys))] = False
    masks = [keep, torch.randn(keep.shape).masked_fill(~keep, -torch.inf), ~keep * torch.finfo(torch.float32).min]
    mask = data.draw(st.sampled_from([[], *([mask] for mask in masks)]))
    options = {} if mask else data.draw(st.sampled_from([{}, {"is_causal": True}, {"scale": 0.2}]))
    return [q, k, v, *mask], lambda _, *inputs: F.scaled_dot_product_attention(*inputs, **options, enable_gqa=True)


@given(st.data())
def test_attention(engine, data):
    inputs, attend = attention_inputs(data)
    check(in_float(attend), inputs, "Attention", data.draw(THREADS))


@few
@given(st.data())
def test_attention_in_int8_is_near_and_ignores_masked_keys(engine, data):
    inputs, attend = attention_inputs(data)
    model = in_float(attend, int8_attention=True)
    with threads(data.draw(THREADS)):
        found = model(*inputs)
    assert any(getattr(step, "int8", False) for step in steps_of(model))
    assert relative_error(found, unfused(model, *inputs)) < 0.06
    if len(inputs) == 4 and inputs[3].dtype is torch.bool and inputs[3].dim() == 4:
        hidden = ~inputs[3].transpose(2, 3)
        assert found.equal(model(inputs[0], *(x + 100 * hidden for x in inputs[1:3]), inputs[3]))


@pytest.mark.parametrize("fill", [-torch.inf, -1e9, -3.0])
def test_attention_written_out(engine, fill):
    def attend(_, q, k, v, bias, hidden):
        scores = torch.einsum("bid,bjd->bij", q * 0.5, k) / 3 + bias
        return scores.masked_fill(hidden, fill).softmax(-1) @ v

    hidden = torch.rand(3, 7, 11) < 0.5
    hidden[0, 2], hidden[1, :, 6:] = True, True
    inputs = [torch.randn(3, 7, 20), torch.randn(3, 11, 20), torch.randn(3, 11, 9), torch.randn(7, 11), hidden]
    assert bool(check(in_float(attend), inputs, "Attention")[0, 2].isnan().all()) == (fill == -torch.inf)


def randomized(module):
    for tensor in module.state_dict().values():
        tensor.copy_(torch.rand(tensor.shape) + 0.5)
    return module


@few
@given(st.data())
def test_norms(engine, data):
    rows, width = sizes(data, (1, 300), (2, 200))
    kind, norm = data.draw(
        st.sampled_from(
            [
                ("layer_norm", nn.LayerNorm(width)),
                ("layer_norm", nn.LayerNorm(width, elementwise_affine=False)),
                ("rms_norm", nn.RMSNorm(width)),
                ("Affine", nn.BatchNorm1d(width)),
            ]
        )
    )
    then = data.draw(st.sampled_from([F.silu, torch.clone]))
    model = in_float(lambda m, x: then(m.norm(x[:, 1:])), norm=randomized(norm))
    check(model, [torch.randn(rows, width + 1) * 3 + 2], kind, data.draw(THREADS), atol=2e-4)


def any_product(data):
    dims, inputs, outputs, batch = sizes(data, (0, 3), (1, 40), (1, 90), (1, 3))
    if not dims:
        return nn.Linear(9 * inputs, outputs), torch.randn(batch, data.draw(st.integers(1, 100)), 9 * inputs)
    kernel, stride, padding, dilation = (
        tuple(sizes(data, *[ends] * dims)) for ends in ((1, 3), (1, 2), (0, 2), (1, 2))
    )
    groups = outputs if dims < 3 and data.draw(st.booleans()) else 1
    inputs = groups if groups > 1 else inputs
    layer = (nn.Conv1d, nn.Conv2d, nn.Conv3d)[dims - 1](inputs, outputs, kernel, stride, padding, dilation, groups)
    return layer, torch.randn(batch, inputs, *sizes(data, *[(5, 9)] * dims))


@given(st.data())
def test_layers_in_float(engine, data):
    layer, x = any_product(data)
    if isinstance(layer, nn.Linear) and data.draw(st.booleans()):
        layer.weight = nn.Parameter(layer.weight.T.contiguous().T)
    check(
        in_float(lambda m, x, y: F.gelu(m.layer(x) + y), layer=layer),
        [x, torch.randn_like(layer(x))],
        "Linear",
        data.draw(THREADS),
    )


CHOICES = [
    autoq.Choice("static", "minmax"),
    autoq.Choice("static", "minmax", reduce_range=True, smooth=0.5),
    autoq.Choice("dynamic", per_token=True, reduce_range=False),
    autoq.Choice("dynamic", per_token=False, symmetric=True, smooth=0.5),
    autoq.Choice("weight_only"),
    autoq.Choice("dynamic", per_token=True, weight_bits=4, group_size=32, smooth=0.5),
    autoq.Choice("weight_only", weight_bits=4, group_size=64),
    autoq.Choice("dynamic", per_token=True, weight_bits=5, group_size=32),
    autoq.Choice("weight_only", weight_bits=5, group_size=32),
]


@given(st.data())
def test_a_quantized_layer_in_a_program_is_that_layer_alone(engine, data):
    (layer, x), choice = any_product(data), data.draw(st.sampled_from(CHOICES))
    margins = () if isinstance(layer, nn.Linear) else data.draw(st.sampled_from([(), (0, 1), (2, 1)]))
    model = autoq.quantize(Around(lambda m, x: m.layer(F.pad(x, margins)), layer=layer), choice, [x])
    assume(type(model.layer) is not type(layer))  # a very narrow one stays in float
    found = check(model, [x], "Linear", data.draw(THREADS))
    assert choice.mode == "weight_only" or found.equal(unfused(model, x))


def test_bf16_weights(engine, monkeypatch):
    monkeypatch.setattr("autoq.quant.machine.has_bf16", lambda: False)
    model = autoq.quantize(nn.Sequential(nn.Linear(70, 33)), autoq.Choice("bf16"))
    check(model, [torch.randn(9, 70)], "Linear", atol=0.02)


@few
@given(st.data())
def test_pools(engine, data):
    batch, channels, height, width, size, stride = sizes(data, (1, 3), (1, 80), (6, 30), (6, 30), (2, 3), (1, 3))
    kind, pool = data.draw(
        st.sampled_from(
            [
                ("Resample", nn.MaxPool2d(size, stride, 1)),
                ("Resample", nn.MaxPool2d((size, 2), stride, dilation=2, ceil_mode=True)),
                ("Resample", lambda x: F.max_pool1d(x[:, :, 0], size, stride)),
                ("Resample", nn.AvgPool2d(size, stride, 1)),
                ("Sum", nn.AdaptiveAvgPool2d(1)),
            ]
        )
    )
    x = torch.randn(batch, height, width, channels + 1).permute(0, 3, 1, 2)
    check(in_float(lambda _, x: pool(x)), [x], kind, data.draw(THREADS))


def rotated(x, cos, sin):
    half = x.shape[-1] // 2
    return x * cos + torch.cat((-x[..., half:], x[..., :half]), -1) * sin


@few
@given(st.data())
def test_elementwise_steps(engine, data):
    batch, heads, tokens, half = sizes(data, (1, 3), (1, 4), (1, 40), (1, 300))
    x, y = torch.randn(batch, tokens, heads, 2 * half).transpose(1, 2), torch.randn(tokens, 2 * half)
    kind, function = data.draw(
        st.sampled_from(
            [
                ("Map", lambda x, y: (x - y) / (y * y + 1)),
                ("Map", lambda x, y: x * y[:, :1].bool()),
                ("Map", lambda x, y: torch.where(y > 0, x, 2.0).masked_fill(y[:1] > 1, -1)),
                ("Map", lambda x, y: F.gelu(x) * y),
                ("Map", lambda x, y: rotated(x, y, y * 2)),
                ("Move", lambda x, y: torch.cat([x[:, :, -1:], y.expand_as(x), x], 2)),
                ("Sum", lambda x, y: x.sum(2)),
            ]
        )
    )
    model = in_float(lambda _, x, y: function(x + y, y))
    check(model, [x, y], "Map" if kind == "Sum" and tokens * heads == 1 else kind, data.draw(THREADS))


@pytest.mark.parametrize("dtype", [torch.int32, torch.int64])
@pytest.mark.parametrize(
    "mode", [{"mode": "skip"}, {"mode": "weight_only"}, {"weight_bits": 4}, {"weight_bits": 5, "group_size": 32}]
)
def test_lookups_check_their_indices(engine, dtype, mode):
    model = nn.Sequential(nn.Embedding(50, 37), nn.Linear(37, 5))
    model, ids = (
        autoq.quantize(model, {"0": autoq.Choice(**mode), "1": autoq.Choice("dynamic")}),
        torch.randint(50, (4, 9)),
    )
    assert check(model, [ids.to(dtype)], "Lookup", 3).equal(unfused(model, ids))
    for wrong in -1, 50:
        with pytest.raises(IndexError):
            model(ids.to(dtype).index_fill(1, torch.tensor(4), wrong))
