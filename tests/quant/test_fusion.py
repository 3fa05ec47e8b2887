import copy
from random import Random

import pytest
import small
import torch
from torch import nn

import autoq
from autoq.quant.batches import Caller, relative_error
from autoq.quant.builder import Builder
from autoq.quant.fusion.chain import Chain
from autoq.quant.kernels.avx2 import Avx2
from autoq.quant.kernels.native import library as native
from autoq.quant.layers.int8 import Int8Linear

STATIC = autoq.Choice("static", "minmax")


@pytest.fixture
def encodings(monkeypatch):
    """The shapes of the float tensors that layers encoded for themselves, going step by step."""
    seen, encode = [], Int8Linear.encode

    def counting(layer, x):
        waiting = layer.inbox.letter
        codes = encode(layer, x)
        if waiting is None or codes is not waiting[2]:
            seen.append(x.shape)
        return codes

    monkeypatch.setattr(Int8Linear, "encode", counting)
    monkeypatch.setattr(Chain, "run", lambda *_: False)
    return seen


def test_a_residual_network_stays_in_int8_between_layers(encodings, monkeypatch):
    model, batches = small.resnet(), small.pictures()["calibration"]
    quantized, expected = autoq.quantize(model, STATIC, batches), model(batches[0])
    encodings.clear()
    monkeypatch.setattr(nn.BatchNorm2d, "forward", lambda *_: pytest.fail("a batch norm ran"))
    assert relative_error(quantized(batches[0]), expected) < 0.03
    assert [tuple(shape[1:]) for shape in encodings] == [
        (3, 12, 12),
        (8, 6, 6),
        (24,),
    ]  # the input, and after each pool


def test_layers_that_read_one_tensor_encode_it_once(encodings):
    batch = small.tokens(4, 8)
    quantized = autoq.quantize(small.bert(), autoq.Choice("dynamic"), [batch])
    encodings.clear()
    quantized(**batch)
    assert len(encodings) == 8 - 2


def test_shared_codes_are_dropped_when_the_tensor_changes():
    batch = small.tokens(4, 8)
    attention = autoq.quantize(small.bert(), autoq.Choice("dynamic"), [batch]).bert.encoder.layer[0].attention.self
    x = torch.randn(4, 32)
    attention.query(x)
    x += 1
    assert torch.equal(attention.key(x), attention.key(x.clone()))


class Switched(nn.Module):
    def __init__(self):
        super().__init__()
        self.fc, self.doubles = nn.Linear(8, 8), False

    def forward(self, x):
        return self.fc(x).relu() * (2 if self.doubles else 1)


class Counting(Switched):
    calls = 0

    def forward(self, x):
        self.calls += 1
        return self.fc(x).relu()


class Aliased(Switched):
    def forward(self, x):
        y = x * 2
        kept = y
        y += self.fc(x)
        return y.relu() + kept


def test_a_flag_set_after_quantizing_is_obeyed():
    x = torch.randn(16, 8)
    quantized = autoq.quantize(Switched(), STATIC, [x])
    assert "forward" in vars(quantized)
    before, quantized.doubles = quantized(x), True
    torch.testing.assert_close(quantized(x), 2 * before)


@pytest.mark.parametrize("cls", [Counting, Aliased])
def test_what_a_graph_would_get_wrong_is_not_captured(cls):
    model, x = cls(), torch.randn(16, 8)
    quantized = autoq.quantize(model, STATIC, [x])
    assert "forward" not in vars(quantized)
    assert relative_error(quantized(x), model(x)) < 0.02


def test_a_fusion_that_changes_the_output_is_undone(monkeypatch):
    monkeypatch.setattr("autoq.quant.layers.int8.fold", lambda norm, bias: (torch.ones_like(bias) * 9, bias))
    model, batches = small.resnet(), small.pictures()["calibration"]
    with pytest.warns(UserWarning, match="runs unfused"):
        quantized = autoq.quantize(model, STATIC, batches)
    assert relative_error(quantized(batches[0]), model(batches[0])) < 0.03


def test_float_layers_on_the_packed_kernel_compute_the_same():
    model, batches = small.resnet(), small.pictures()["calibration"]
    names = list(autoq.plan_of(autoq.quantize(model, autoq.Choice("skip"))))
    plan = autoq.Plan(dict.fromkeys(names, autoq.Choice("skip")), kernels=dict.fromkeys(names, "onednn_float"))
    packed = autoq.quantize(model, plan, batches)
    assert set(autoq.plan_of(packed).kernels.values()) == {"onednn_float"}
    assert relative_error(packed(batches[0]), model(batches[0])) < 1e-5
    autoq.save(packed, "saved")
    assert torch.equal(autoq.load("saved", model)(batches[0]), packed(batches[0]))


def tapering():
    return nn.Sequential(nn.Linear(16, 70), nn.GELU(), nn.Linear(70, 33), nn.ReLU(), nn.Linear(33, 4)).eval()


def grouped():
    layers = nn.Conv2d(3, 8, 1), nn.Conv2d(8, 8, 3, groups=4), nn.Conv2d(8, 8, 3, 2, 1), nn.Conv2d(8, 4, 1)
    return nn.Sequential(*(part for layer in layers for part in (layer, nn.ReLU())))


@pytest.mark.skipif(native.library() is None, reason="no native library")
@pytest.mark.parametrize("make", [small.resnet, tapering, grouped])
@pytest.mark.parametrize("seed", range(6))
def test_steps_run_in_one_call_give_exactly_what_they_give_one_by_one(monkeypatch, make, seed):
    monkeypatch.setattr(Avx2, "is_fast", lambda _: True)
    model, random = make(), Random(seed)
    batches = [torch.randn(3, *((n, 16) if make is tapering else (3, n, 14 - n))) for n in (8, 5, 8)]
    choices = [STATIC] * 3 + [autoq.Choice("dynamic"), autoq.Choice("static", reduce_range=False, smooth=0.5)]
    choices += [autoq.Choice("skip"), autoq.Choice("dynamic", per_token=False, symmetric=True)]
    names = autoq.plan_of(autoq.quantize(model, autoq.Choice("skip")))
    quantized = autoq.quantize(model, {name: random.choice(choices) for name in names}, batches)
    calls, run = [], native.library().run_chain
    monkeypatch.setattr(native.library(), "run_chain", lambda *args: calls.append(args) or run(*args))
    found = [copy.deepcopy(quantized)(x) for x in batches]
    assert calls
    monkeypatch.setattr(Chain, "run", lambda *_: False)
    for x, y in zip(batches, found, strict=True):
        assert torch.equal(quantized(x), y) and quantized(x).stride() == y.stride()


def test_a_fused_model_follows_a_loaded_state():
    x = torch.randn(16, 16)
    quantized, other = (autoq.quantize(small.mlp(seed), STATIC, [x]) for seed in (0, 1))
    quantized(x)
    quantized.load_state_dict(other.state_dict())
    assert torch.equal(quantized(x), other(x))


def test_converting_one_model_leaves_those_that_share_its_memory():
    builder = Builder(small.resnet(), Caller())
    builder.build(builder.expand(autoq.Choice("skip"))).half()
    assert {parameter.dtype for parameter in builder.float_model.parameters()} == {torch.float32}
