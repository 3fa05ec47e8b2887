"""A quantized model is all that its plan says, and all of it is saved."""

import copy
import json
import pickle
from functools import partial
from pathlib import Path

import pytest
import small
import torch
import transformers as hf
from hypothesis import given
from hypothesis import strategies as st
from quant.architectures import NAMES, architecture
from torch import nn
from torch.nn import functional as F

import autoq
from autoq.models.batches import named_tensors, relative_error
from autoq.models.copies import hollow
from autoq.quant.builder import size_of
from autoq.quant.discovery import prepare
from autoq.quant.layers.base import QuantLayer

pytestmark = pytest.mark.filterwarnings("ignore")
DYNAMIC, X = autoq.Choice("dynamic"), torch.linspace(-2, 2, 8 * 64).reshape(8, 64).sin()


@pytest.fixture(autouse=True)
def _no_gradients():
    with torch.no_grad():
        yield


def reloaded(model, into):
    autoq.save(model, "saved")
    return autoq.load("saved", into)


# With random weights, MobileNet's fifty layers magnify any rounding beyond comparison.
@pytest.mark.parametrize("name", [name for name in NAMES if name != "mobilenet_v2"])
def test_an_architecture_quantizes_reloads_and_accounts_for_its_floats(name):
    model, batch = architecture(name)
    quantized, inputs = autoq.quantize(model, DYNAMIC), batch(3, 7)
    found, expected = (list(named_tensors(own(**inputs)).values())[:1] for own in (quantized, model))
    assert relative_error(found, expected) < 0.12
    scrambled = copy.deepcopy(model)
    for tensor in scrambled.state_dict().values():
        tensor.copy_(torch.randint(1, 9, tensor.shape))
    assert torch.equal(next(iter(named_tensors(reloaded(quantized, scrambled)(**inputs)).values())), found[0])
    reasons = tuple(autoq.plan_of(quantized).reasons)
    left = sum(p.nbytes for n, p in quantized.named_parameters() if not n.startswith(reasons))
    assert left < 0.1 * size_of(model)
    if name in ("falcon", "gemma", "bart", "mixtral", "opt"):
        assert sum(p.nbytes for p in quantized.parameters()) < 0.05 * size_of(model)


class Holder:
    def __init__(self, layer):
        self.layer = layer

    def __call__(self, x):
        return self.layer(x)


class Indirect(nn.Module):
    def __init__(self, way):
        super().__init__()
        self.first, self.second = (first := nn.Linear(64, 64)), nn.Linear(64, 64)
        self.steps = (
            {
                "list": first,
                "method": first.forward,
                "call": first.__call__,
                "lambda": lambda x: self.first(x),
                "closure": lambda x: first(x),
                "default": lambda x, layer=first: layer(x),
                "partial": partial(lambda layer, x: layer(x), first),
                "object": Holder(first),
            }[way],
        )

    def forward(self, x):
        return self.second(self.steps[0](x))


@pytest.mark.parametrize("way", ["list", "method", "call", "lambda", "closure", "default", "partial", "object"])
def test_a_layer_is_quantized_however_it_is_reached(way):
    model = Indirect(way)
    quantized, expected = autoq.quantize(model, DYNAMIC), model(X)
    model.first.weight.zero_()
    assert torch.allclose(quantized(X), quantized.second(quantized.first(X)), atol=1e-5)
    assert relative_error(quantized(X), expected) < 0.05
    assert torch.equal(reloaded(quantized, Indirect(way))(X), quantized(X))


def test_a_layer_reached_through_a_global_is_refused():
    names = {"model": (model := Indirect("list"))}
    model.steps = [eval("lambda x: model.first(x)", names)]
    with pytest.raises(autoq.InputError, match='the global "model"'):
        autoq.quantize(model, DYNAMIC)


class Loose(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer, self.hidden, self.mean = nn.Linear(64, 64), [nn.Linear(64, 64)], torch.randn(64)
        self.gain = nn.Parameter(torch.randn(64))
        self.gains, self.table = [self.gain], {"shift": float(torch.randn(())), 3: (torch.randn(64).numpy(),)}

    def get_extra_state(self):
        return self.table

    def set_extra_state(self, state):
        self.table = state

    def forward(self, x):
        x = self.hidden[0](x - self.mean) * self.gains[0] + self.table["shift"]
        return self.layer(x + torch.from_numpy(self.table[3][0]))


def test_unregistered_tensors_and_extra_state_are_saved_and_reported():
    quantized, other = autoq.quantize(Loose(), DYNAMIC), Loose()
    before = other(X)
    assert torch.equal(reloaded(quantized, other)(X), quantized(X)) and torch.equal(other(X), before)
    assert "not registered" in autoq.plan_of(quantized).reasons["hidden.0.weight"]


def test_extra_state_that_needs_pickle_is_refused_before_the_search():
    model = Loose()
    model.table["other"] = object()
    with pytest.raises(autoq.InputError, match=r"extra state.*object"):
        autoq.Tuner(model, [X], [X], [X], tracking_uri=None).tune()


class Growing(nn.Module):
    def __init__(self, length=4):
        super().__init__()
        self.layer = nn.Linear(64, 64)
        self.register_buffer("calls", torch.zeros(()))
        self.extend(length)

    def extend(self, length):
        self.length = length
        self.register_buffer("table", torch.arange(length * 64.0).reshape(length, 64).sin(), persistent=False)

    def forward(self, x):
        self.calls += 1
        if len(x) > self.length:
            self.extend(len(x))
        return self.layer(x + self.table[: len(x)])


def test_a_run_leaves_no_state_behind_and_a_grown_buffer_reloads():
    model = autoq.Tuner(Growing(), [X], [X + 1], [X + 2], objective="size", trials=2, tracking_uri=None).tune().model
    assert (model.length, model.calls.item(), autoq.quantize(Growing(), DYNAMIC, [X]).calls.item()) == (4, 0, 0)
    assert torch.equal(reloaded(model, Growing(30))(X), expected := model(X))
    assert torch.equal(reloaded(model, Growing())(X), expected)


def test_the_runs_reload_check_can_fail(monkeypatch):
    monkeypatch.setattr("autoq.storage.state.loose_replacements", lambda *_: {})
    with pytest.raises(autoq.InputError, match="does not give the tuned model's outputs"):
        autoq.Tuner(Loose(), [X], [X + 1], [X + 2], objective="size", trials=2, tracking_uri=None).tune()


@pytest.mark.parametrize(
    "write",
    [
        lambda w: w.data.add_(1),
        lambda w: w.detach()[0].zero_(),
        lambda w: w.T.mul_(2),
        lambda w: w.__setitem__(0, 1),
        lambda w: setattr(w, "data", torch.zeros(w.shape)),
        lambda w: torch.add(w, 1, out=w),
        lambda w: nn.init.zeros_(w),
        lambda w: w.detach().numpy().fill(0),
    ],
)
def test_a_write_to_a_quantized_weight_raises(write):
    quantized = autoq.quantize(
        nn.ModuleList([nn.Linear(8, 8), nn.Embedding(8, 8), nn.MultiheadAttention(8, 2)]), DYNAMIC
    )
    for weight in quantized[0].weight, quantized[1].weight, quantized[2].in_proj_weight:
        with pytest.raises((RuntimeError, ValueError), match=r"cannot be written|read-only"):
            write(weight)
        assert weight.T[0].tolist() == weight.detach().numpy()[:, 0].tolist()


def test_the_first_parameter_tells_the_dtype_and_is_in_no_state_dict():
    quantized = autoq.quantize(nn.Sequential(nn.Linear(8, 8, bias=False)), DYNAMIC)
    assert next(quantized.parameters()).dtype is torch.float32
    quantized.load_state_dict(state := quantized.state_dict())
    assert next(quantized.half().parameters()).dtype is torch.float16 and all(t.numel() for t in state.values())


class Scaled(nn.Linear):
    def forward(self, x):
        return super().forward(x * 2) + 1


class Masked(nn.Linear):
    def forward(self, x):
        return F.linear(x, self.weight.tril(), self.bias)


def test_a_subclass_that_wraps_the_plain_operation_is_quantized_and_stays_itself():
    model = nn.Sequential(Scaled(64, 64), Masked(64, 64))
    quantized = pickle.loads(pickle.dumps(autoq.quantize(model, autoq.Choice("static", "minmax"), [X])))
    assert isinstance(quantized[0], Scaled) and isinstance(quantized[0].plain, QuantLayer)
    assert 0 < relative_error(quantized(X), model(X)) < 0.03 and "own forward" in autoq.plan_of(quantized).reasons["1"]


@given(st.data())
def test_a_transposed_convolution_is_rewritten_exactly(data):
    dims, groups = data.draw(st.integers(1, 3)), data.draw(st.integers(1, 2))
    size, stride, padding = ([data.draw(st.integers(a, b)) for _ in range(dims)] for a, b in ((1, 5), (1, 3), (0, 1)))
    extra = [data.draw(st.integers(0, own - 1)) for own in stride]
    cls = nn.ConvTranspose1d, nn.ConvTranspose2d, nn.ConvTranspose3d
    layer = cls[dims - 1](8, 6, size, stride, padding, extra, groups, data.draw(st.booleans()))
    x, rewritten = torch.randn(2, 8, *[4] * dims), prepare(layer)
    torch.testing.assert_close(rewritten(x), layer(x))
    assert torch.equal(rewritten.weight, layer.weight)
    assert 0 < relative_error(autoq.quantize(layer, autoq.Choice("static", "minmax"), [x])(x), layer(x)) < 0.05


def test_a_tied_table_is_stored_once():
    config = hf.T5Config(vocab_size=4000, d_model=64, d_ff=32, d_kv=8, num_layers=1, num_heads=2)
    model, ids = hf.T5ForConditionalGeneration(config).eval(), torch.randint(4000, (2, 6))
    autoq.save(quantized := autoq.quantize(model, DYNAMIC), "saved")
    assert Path("saved/model.safetensors").stat().st_size == pytest.approx(size_of(quantized), rel=0.05)
    assert size_of(quantized) < 0.4 * size_of(model)
    assert torch.equal(*(own(ids, decoder_input_ids=ids).logits for own in (quantized, autoq.load("saved"))))


def test_a_transformers_model_keeps_its_settings_for_generation():
    model, _ = architecture("gpt2")
    model.generation_config.eos_token_id, model.generation_config.max_new_tokens = [2, 7], 5
    for into in None, architecture("gpt2")[0]:
        loaded = reloaded(autoq.quantize(torch.compile(model, backend="eager"), DYNAMIC), into)
        assert loaded.config.use_cache and loaded.generation_config.to_dict() == model.generation_config.to_dict()


def test_no_part_writes_a_checkpoint_that_would_reload_as_noise():
    with pytest.raises(autoq.InputError, match="save_pretrained"):
        autoq.quantize(nn.Sequential(small.bert()), DYNAMIC)[0].bert.save_pretrained("part")


def test_a_folder_that_does_not_open_names_the_transformers_that_wrote_it():
    autoq.save(autoq.quantize(small.bert(), DYNAMIC), "saved")
    manifest = json.loads((path := Path("saved/manifest.json")).read_text())
    manifest["source"]["config"] |= {"transformers_version": "5.0.0", "num_hidden_layers": 2}
    path.write_text(json.dumps(manifest))
    with pytest.raises(autoq.InputError, match=r"saved with transformers 5\.0\.0"):
        autoq.load("saved")


@pytest.mark.parametrize("key", ["plan", "data", "rewrites", "dtypes", "architecture", "state"])
@pytest.mark.parametrize("value", [None, [1], {"0": 3}])
def test_a_damaged_manifest_is_a_clear_error(key, value):
    autoq.save(autoq.quantize(small.mlp(), DYNAMIC), "saved")
    path = Path("saved/manifest.json")
    path.write_text(json.dumps(json.loads(path.read_text()) | {key: value}))
    with pytest.raises(autoq.InputError, match=r"damaged|wrong architecture"):
        autoq.load("saved", hollow(small.mlp()))
