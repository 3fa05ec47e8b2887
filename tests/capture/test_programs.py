"""What a program is made of, and that this changes nothing but the speed."""

import math
from random import Random

import pytest
import small
import torch
from quant.architectures import architecture
from quant.hard_models import CASES
from quant.native.engines import using
from quant.programs import Around, kinds_in, steps_of, unfused
from torch import nn
from torch.nn import functional as F

import autoq
from autoq.capture import native_step
from autoq.capture.executor import Executor
from autoq.engine.ir.graph import Graph
from autoq.engine.ir.native_ops import Codes, Linear
from autoq.engine.program.program import assemble
from autoq.engine.program.schedule import phases
from autoq.models.batches import relative_error
from autoq.models.caller import Caller
from autoq.quant.kernels.engine import engine

pytestmark = [
    pytest.mark.skipif(engine() is None, reason="no engine"),
    pytest.mark.filterwarnings("ignore:.*stay in float"),
]
STATIC, DYNAMIC, SMOOTH = autoq.Choice("static", "minmax"), autoq.Choice("dynamic"), autoq.Choice("weight_only")


@pytest.fixture(autouse=True)
def _scratch_memory_holds_nan(monkeypatch):
    """So that a step which reads a skipped token shows."""
    arena = native_step._arena
    monkeypatch.setattr(native_step, "_arena", lambda *args: arena(*args).fill_(255))
    with torch.no_grad():
        yield


def linears(model):
    return {step.layers[0]: step for step in steps_of(model) if isinstance(step, Linear)}


@pytest.mark.parametrize("name", ["encoder_layer_with_stubs", "encoder_with_padding", "decoder_layer"])
def test_torchs_transformer_layers_run_in_one_call(name):
    model, batch, _ = CASES[name]()
    quantized, inputs = autoq.quantize(model, SMOOTH), batch(4)
    assert relative_error(Caller()(quantized, inputs), unfused(Caller(), quantized, inputs)) < 1e-5
    assert kinds_in(quantized)["Attention"]


class HandWritten(nn.Module):
    def __init__(self):
        super().__init__()
        self.qkv, self.out = nn.Linear(32, 96), nn.Linear(32, 32)
        self.gate, self.up, self.down = nn.Linear(32, 64), nn.Linear(32, 64), nn.Linear(64, 32)
        self.gain, self.shift = nn.Parameter(torch.rand(32) + 0.5), nn.Parameter(torch.randn(32))
        self.register_buffer("causal", torch.ones(1, 1, 64, 64).tril())

    def forward(self, x, mask=None):
        batch, length, width = x.size()
        y = (x - x.mean(-1, keepdim=True)) / torch.sqrt(x.var(-1, unbiased=False, keepdim=True) + 1e-5)
        q, k, v = (
            t.view(batch, length, 4, width // 4).transpose(1, 2)
            for t in self.qkv(y * self.gain + self.shift).split(32, 2)
        )
        scores = (q @ k.transpose(-2, -1)) * (1 / math.sqrt(k.size(-1)))
        scores = scores.masked_fill(self.causal[:, :, :length, :length] == 0, -math.inf)
        x = x + self.out((F.softmax(scores, dim=-1) @ v).transpose(1, 2).contiguous().view(batch, length, width))
        y = x * torch.rsqrt((x * x).mean(-1, keepdim=True) + 1e-6) * self.gain
        gate = self.gate(y)
        return x + self.down(0.5 * gate * (1 + torch.erf(gate / 2**0.5)) * self.up(y))


def test_a_hand_written_block_is_known_by_its_operations():
    model, x = HandWritten(), torch.randn(3, 10, 32)
    smooth, static = (autoq.quantize(model, choice, [x]) for choice in (SMOOTH, STATIC))
    torch.testing.assert_close(smooth(x), unfused(smooth, x))
    assert relative_error(static(x), model(x)) < 0.02
    assert kinds_in(static) == {"layer_norm": 1, "rms_norm": 1, "Evaluate": 1, "Attention": 1, "Linear": 5}
    assert linears(static)["gate"].activation.kind == "gelu" and linears(static)["up"].gates


@pytest.mark.parametrize(
    "function",
    [
        lambda y: y.clamp(0, 1e5),
        lambda y: y * torch.sigmoid(1.7 * y),
        lambda y: (y - y.mean(-1, keepdim=True)) / torch.sqrt(y.var(-1, keepdim=True) + 1e-5),
        lambda y: y / (y.square().mean(-1, keepdim=True).sqrt() + 1e-2),
    ],
)
def test_a_formula_that_is_nearly_a_known_one_is_kept(function):
    model = autoq.quantize(Around(lambda m, x: function(m.fc(x)), fc=nn.Linear(8, 64)), SMOOTH)
    for size in 1e-2, 1, 1e7:
        x = torch.randn(5, 8) * size
        torch.testing.assert_close(model(x), unfused(model, x), atol=1e-5 * max(size, 1), rtol=1e-4)


def test_a_residual_network_stays_in_int8_from_its_stem_to_its_last_block():
    model, batches = small.resnet(), small.pictures()["calibration"]
    quantized = autoq.quantize(model, STATIC, batches)
    assert relative_error(quantized(batches[0]), model(batches[0])) < 0.03
    assert kinds_in(quantized) == {"QuantizePlanes": 1, "Normalize": 1, "Linear": 9, "Resample": 1, "Sum": 1}
    floats = [name for name, step in linears(quantized).items() if not isinstance(step.out, Codes)]
    assert floats == ["4.second", "6.second", "9"]
    exact = autoq.quantize(model, autoq.Plan(autoq.plan_of(quantized), {"int8_residuals": False}), batches)
    assert relative_error(exact(batches[0]), unfused(exact, batches[0])) < 2e-3
    assert not any(isinstance(step.other, Codes) for step in linears(exact).values())


def test_layers_that_read_one_tensor_share_its_codes_and_do_not_wait_for_each_other():
    batch = small.tokens(4, 8)
    quantized = autoq.quantize(small.bert(), DYNAMIC, [batch])
    quantized(**batch)
    own = [linears(quantized)[f"bert.encoder.layer.0.attention.self.{name}"] for name in ("query", "key", "value")]
    assert len({step.x.data for step in own}) == 1
    assert any(set(own) <= set(phase) for phase in phases(steps_of(quantized)))


@pytest.fixture
def rows_run():
    """Runs a model, and counts the rows that each layer worked on."""

    def count(model, **inputs):
        output = model(**inputs)
        executor, chosen = model.forward.last, {name: op.chosen for name, op in linears(model).items() if op.chosen}
        program = executor.program
        ops = [
            op
            for action, _ in program.steps
            if not isinstance(action, tuple)
            for op in getattr(action, "ops", [action])
        ]
        graph = Graph(program.inputs, ops, list(chosen.values()), [None] * program.symbol_count)
        lists = Executor(assemble(graph, engine().declarations), executor.externals, engine())(list(inputs.values()))
        return output, {name: int(rows[0]) for name, rows in zip(chosen, lists, strict=True)}

    return count


@pytest.mark.parametrize("side", ["right", "left"])
def test_a_classifier_skips_padding_and_its_last_blocks_other_tokens(rows_run, side):
    model, batch = architecture("bert")
    quantized, inputs = autoq.quantize(model, SMOOTH), batch(6, 15)
    inputs = {key: x.flip(1) for key, x in inputs.items()} if side == "left" else inputs
    output, rows = rows_run(quantized, **inputs)
    assert relative_error(output, unfused(quantized, **inputs)) < 1e-5
    real = int(inputs["attention_mask"].sum())
    assert rows["bert.encoder.layer.1.output.dense"] == 6 and rows["bert.encoder.layer.1.attention.self.key"] == real
    assert rows["bert.encoder.layer.0.output.dense"] == (real if side == "right" else 6 * 15)


def test_mean_pooling_skips_padding_and_a_model_that_returns_it_does_not(rows_run):
    class Pooled(nn.Module):
        def __init__(self):
            super().__init__()
            self.encoder = small.bert(2).bert

        def forward(self, input_ids, attention_mask):
            tokens = self.encoder(input_ids, attention_mask).last_hidden_state
            mask = attention_mask.unsqueeze(-1).expand(tokens.size()).to(tokens.dtype)
            return (tokens * mask).sum(1) / mask.sum(1).clamp(min=1e-9)

    quantized, inputs = autoq.quantize(Pooled(), SMOOTH), architecture("bert")[1](6, 15)
    output, rows = rows_run(quantized, **inputs)
    torch.testing.assert_close(output, unfused(quantized, **inputs))
    assert len(rows) == 12 and set(rows.values()) == {int(inputs["attention_mask"].sum())}
    assert relative_error(quantized.encoder(**inputs), unfused(quantized.encoder, **inputs)) < 1e-5


def test_a_sequence_that_is_all_padding_gets_what_the_model_gives_it():
    for attention in "sdpa", "eager":
        model, batch = architecture("bert", attn_implementation=attention)
        quantized, inputs = autoq.quantize(model, SMOOTH), batch(3, 8)
        inputs["attention_mask"][1] = 0
        torch.testing.assert_close(quantized(**inputs).logits, unfused(quantized, **inputs).logits)
        assert steps_of(quantized)


def tapering():
    return nn.Sequential(nn.Linear(16, 70), nn.ReLU(), nn.Linear(70, 48), nn.ReLU(), nn.Linear(48, 4)).eval()


def grouped():
    layers = nn.Conv2d(3, 8, 1), nn.Conv2d(8, 8, 3, groups=4), nn.Conv2d(8, 8, 3, 2, 1, groups=8), nn.Conv2d(8, 4, 1)
    return nn.Sequential(*(part for layer in layers for part in (layer, nn.ReLU())), nn.MaxPool2d(1))


MIXED = [STATIC] * 3 + [DYNAMIC, autoq.Choice("static", reduce_range=False, smooth=0.5)]
MIXED += [autoq.Choice("dynamic", per_token=False, symmetric=True)]


@pytest.mark.parametrize("make", [tapering, grouped])
@pytest.mark.parametrize("seed", range(6))
def test_handing_codes_on_changes_no_digit(make, seed):
    model, random = make(), Random(seed)
    batches = [torch.randn(3, *((n, 16) if make is tapering else (3, n, 14 - n))) for n in (8, 5, 8)]
    names = autoq.plan_of(autoq.quantize(model, autoq.Choice("skip")))
    quantized = autoq.quantize(model, {name: random.choice(MIXED) for name in names}, batches)
    for x in batches:
        found, expected = quantized(x), unfused(quantized, x)
        assert quantized.forward.last.program.native_calls and found.is_contiguous() == expected.is_contiguous()
        assert found.equal(expected) if make is tapering else relative_error(found, expected) < 2e-3


@pytest.mark.parametrize("name", ["bert", "llama", "resnet"])
@pytest.mark.parametrize("library", ["engine", "onednn", "none"])
def test_any_mix_of_choices_and_kernels_is_fused(name, library):
    (model, batch), random = architecture(name), Random(0)
    names, inputs = autoq.plan_of(autoq.quantize(model, autoq.Choice("skip"))), batch(8, 9)
    choices = {name: random.choice([*MIXED, autoq.Choice("skip"), autoq.Choice("bf16"), SMOOTH]) for name in names}
    kernels = {name: random.choice(["onednn", "onednn_float", ""]) for name in names if library == "onednn"}
    with using(None if library == "none" else engine().name):
        quantized = autoq.quantize(model, autoq.Plan(choices, kernels=kernels), [inputs])
        found, stepwise, exact = quantized(**inputs), unfused(quantized, **inputs), model(**inputs)
    assert bool(quantized.forward.last.program.native_calls) == (library != "none")
    assert relative_error(found, exact) < 1.5 * relative_error(stepwise, exact)


def test_float_layers_on_the_packed_kernel_compute_the_same():
    model, batches = small.resnet(), small.pictures()["calibration"]
    names = list(autoq.plan_of(autoq.quantize(model, autoq.Choice("skip"))))
    plan = autoq.Plan(dict.fromkeys(names, autoq.Choice("skip")), kernels=dict.fromkeys(names, "onednn_float"))
    packed = autoq.quantize(model, plan, batches)
    assert set(autoq.plan_of(packed).kernels.values()) == {"onednn_float"}
    for found in packed(batches[0]), unfused(packed, batches[0]):
        assert relative_error(found, model(batches[0])) < 1e-5
    autoq.save(packed, "saved")
    assert torch.equal(autoq.load("saved", model)(batches[0]), packed(batches[0]))


def test_a_fused_model_follows_a_loaded_state():
    x = torch.randn(16, 16)
    quantized, other = (autoq.quantize(small.mlp(seed), STATIC, [x]) for seed in (0, 1))
    quantized(x)
    quantized.load_state_dict(other.state_dict())
    assert torch.equal(quantized(x), other(x))
