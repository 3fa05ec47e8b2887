"""A program runs only while it computes what the module's own code would."""

import copy
import gc
import pickle
import random
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace

import numpy as np
import pytest
import small
import torch
from quant.architectures import architecture
from quant.programs import Around, steps_of, unfused, variants_of
from torch import nn

import autoq
from autoq.capture import fused
from autoq.capture.report import fusion_of
from autoq.engine.ir.activations import Activation
from autoq.models.batches import relative_error
from autoq.models.caller import Caller
from autoq.quant.builder import Builder

SMOOTH = autoq.Choice("weight_only")  # it rounds no input, so a fused model must be very near the unfused one
SETTINGS = {"gain": 1.0}
SHIFT = 0.0
SEEN = []


@pytest.fixture(autouse=True)
def _no_gradients():
    with torch.no_grad():
        yield


def around(function, **parts):
    parts = {"fc": nn.Linear(8, 8), "inner": nn.Sequential(nn.Linear(8, 8), nn.ReLU())} | parts
    return autoq.quantize(Around(function, **parts), SMOOTH)


def same(model, *inputs, **named):
    torch.testing.assert_close(model(*inputs, **named), unfused(model, *inputs, **named), equal_nan=True)


@pytest.mark.parametrize(
    "function",
    [
        lambda m, x: m.fc(x[:, -6:] if x.shape[1] > 6 else x),
        lambda m, x: sum(m.fc(x[:, i]) for i in range(x.size(1) // 2 + 1)),
        lambda m, x: m.fc(x) / len(x) * x.shape[1] ** 0.5,
        lambda m, x: m.fc(x) * x.shape[1] + torch.arange(x.numel() // 8).view(-1, x.shape[1], 1),
        lambda m, x: m.fc(x).squeeze().chunk(2)[-1],
        lambda m, x: m.fc(x)[:, 2:9:3].flatten(1),
        lambda m, x: m.fc(x) * {1: 5}.get(x.shape[0], 7) * (2 if isinstance(x.shape[1], int) else 3),
        lambda m, x: m.fc(torch.nn.functional.interpolate(m.fc(x).mT, scale_factor=1.5).mT).cumsum(1),
        lambda m, x: m.fc(x[x[..., 0] > 0]),
        lambda m, x: m.fc(x) if (x[0, 0, 0] > 0).item() else m.inner(x),
        lambda m, x: {"rows": x.shape[0], "parts": list(m.fc(x).unbind(1))},
    ],
)
def test_code_that_depends_on_shapes_or_values_is_right_for_each(function):
    model = around(function)
    for shape in (3, 5), (1, 8), (8, 8), (2, 1), (1, 1), (4, 12), (3, 5), (2, 7):
        same(model, torch.randn(*shape, 8))
    assert variants_of(model) >= 1


@pytest.mark.parametrize("name", ["bert", "gpt2", "llama", "resnet"])
def test_one_capture_serves_any_batch_and_length(name):
    model, batch = architecture(name)
    quantized = autoq.quantize(model, SMOOTH)
    for shape in (1, 7), (5, 9), (2, 14), (12, 12), (4, 48):
        inputs = batch(*shape)
        inputs.get("attention_mask", torch.ones(1, 1))[0, -1] = 0
        assert relative_error(quantized(**inputs), unfused(quantized, **inputs)) < 1e-4
    assert variants_of(quantized) == 1


@dataclass
class Options:
    gain: float = 1.0


def _configurable(m, x):
    return m.norm(m.inner(m.fc(x))) * m.gain * m.options.gain * m.gains[0] * SETTINGS["gain"] + SHIFT + m.plain


@pytest.mark.parametrize(
    "change",
    [
        lambda m, patch: setattr(m, "gain", 2),
        lambda m, patch: setattr(m.options, "gain", 2),
        lambda m, patch: m.gains.insert(0, 3),
        lambda m, patch: patch.setitem(SETTINGS, "gain", 2),
        lambda m, patch: patch.setitem(globals(), "SHIFT", 2),
        lambda m, patch: patch.setattr(nn.ReLU, "forward", lambda _, x: x.tanh()),
        lambda m, patch: m.inner.append(nn.Tanh()),
        lambda m, patch: setattr(m.norm, "eps", 3),
        lambda m, patch: m.norm.weight.data.mul_(2),
        lambda m, patch: m.norm.running_var.data.add_(2),
        lambda m, patch: setattr(m.norm.bias, "data", torch.ones(8)),
        lambda m, patch: setattr(m, "plain", torch.ones(8)),
        lambda m, patch: m.norm.train(),
        lambda m, patch: m.inner[0].register_forward_hook(lambda _, args, y: y + 1),
        lambda m, patch: m.inner.register_forward_pre_hook(lambda _, args: -args[0]),
        lambda m, patch: m.fc.load_state_dict(m.inner[0].state_dict()),
    ],
)
def test_a_change_to_the_model_takes_effect(change, monkeypatch):
    own = {"gain": 1, "options": Options(), "gains": [1], "norm": nn.BatchNorm1d(8), "plain": torch.zeros(8)}
    model, x = around(_configurable, **own), torch.randn(5, 8)
    before = [model(x) for _ in range(3)][-1]
    assert steps_of(model)
    change(model, monkeypatch)
    same(model, x)
    assert relative_error(model(x), before) > 0.01


def test_tensors_that_move_in_memory_are_followed():
    model, x = autoq.quantize(small.mlp(), autoq.Choice("dynamic")), torch.randn(4, 16)
    before = model(x)
    for tensor in model.buffers():
        tensor.share_memory_()
    litter = [torch.full((64,), torch.nan) for _ in range(100)]
    assert model(x).equal(before) and litter


def _counting(m, x):
    m.calls += 1
    return m.inner(x) * m.calls


def _through_a_view(m, x):
    y = m.inner(x)
    y[:, :2].zero_()
    return y


@pytest.mark.parametrize(
    ("function", "reason"),
    [
        (_counting, "keeps state"),
        (lambda m, x: SEEN.append(y := m.inner(x)) or y, "keeps state"),
        (lambda m, x: m.inner(x) * m.count.add_(1), "writes into"),
        (lambda m, x: m.inner(x.mul_(2)), "writes into"),
        (_through_a_view, "through a view"),
        (lambda m, x: m.inner(x) + torch.randn(8), "random"),
        (lambda m, x: m.inner(x) + random.random(), "random"),
        (lambda m, x: m.inner(x) + np.random.rand(), "random"),
        (lambda m, x: print(end="") or m.inner(x), "print"),
        (lambda m, x: torch.from_numpy(np.sin(m.inner(x).numpy())), "numpy"),
        (lambda m, x: m.inner(x) / x.max().item(), "takes a float"),
        (lambda m, x: m.fc(x) if m.inner(x).sum() > 3 else x, "branches on values"),
    ],
)
def test_what_a_graph_would_get_wrong_runs_as_written_around_fused_parts(function, reason):
    model = around(function, calls=0, count=torch.zeros(()))
    twin, x = copy.deepcopy(model), torch.randn(5, 8)

    def seeded(call):
        torch.manual_seed(1), random.seed(1), np.random.seed(1)
        return call(x.clone())

    for _ in range(8):
        found, expected = seeded(model), seeded(lambda x: unfused(twin, x))
        torch.testing.assert_close(found, expected)
    outer, inner, *_ = fusion_of(model, lambda: model(x.clone()))
    assert reason in outer["reason"] and inner["fused"]


def test_in_place_operations_on_its_own_tensors_are_captured():
    def run(m, x):
        y = x * 2
        kept = y
        y += m.fc(x)
        y[:, 0] = 1
        return y.relu_() + kept

    same(model := around(run), torch.randn(5, 8))
    assert variants_of(model) == 1


def test_the_caller_owns_its_outputs():
    model, x = (
        around(lambda m, x: (y := m.fc(x), y.clone(), x.clone(), m.table.clone()), table=torch.ones(8)),
        torch.randn(5, 8),
    )
    first, expected = model(x), [y.clone() for y in model(x)]
    for y in first[1:]:
        y.zero_()
    model(torch.randn(5, 8))
    assert first[0].equal(expected[0]) and all(map(torch.equal, model(x), expected)) and variants_of(model) == 1


def test_arguments_that_the_module_changes_are_changed():
    def run(m, features):
        features["y"] = m.fc(features.pop("x"))
        features["log"].append(len(features["log"]))
        return features

    model = around(run)
    for _ in range(2):
        features = {"x": (x := torch.randn(3, 8)), "log": (log := [])}
        assert model(features) is features and list(features) == ["log", "y"] and features["log"] is log and log == [0]
        torch.testing.assert_close(features["y"], model.fc(x))
    assert steps_of(model)


@pytest.mark.parametrize("name", ["gpt2", "llama"])
@pytest.mark.parametrize("options", [{}, {"num_beams": 2}])
def test_generation_runs_fused_with_its_cache(name, options):
    model, batch = architecture(name)
    quantized, prompt = autoq.quantize(model, SMOOTH), {key: x.flip(1) for key, x in batch(3, 6).items()}
    found = quantized.generate(**prompt, max_new_tokens=12, min_new_tokens=12, **options)
    assert steps_of(quantized) and variants_of(quantized) <= 4
    assert found.equal(unfused(quantized.generate, **prompt, max_new_tokens=12, min_new_tokens=12, **options))


def test_hidden_states_are_returned_on_request_and_the_model_stays_fused():
    model, batch = architecture("bert")
    quantized, inputs = autoq.quantize(model, SMOOTH), batch(3, 7)
    for asked in True, False, True, False:
        found, expected = (
            run(quantized, **inputs, output_hidden_states=asked) for run in (nn.Module.__call__, unfused)
        )
        assert relative_error(found, expected) < 1e-4 and len(found.hidden_states or ()) == 3 * asked
    assert steps_of(quantized)


def test_a_float_head_can_still_be_trained():
    model = autoq.quantize(nn.Sequential(nn.Linear(8, 8), nn.Linear(8, 2)), {"0": autoq.Choice("dynamic")})
    x = torch.randn(5, 8)
    with torch.enable_grad():
        model(x).square().sum().backward()
        assert steps_of(model)
        expected = torch.autograd.grad(model[1](model[0](x)).square().sum(), model[1].weight)
        torch.testing.assert_close(model[1].weight.grad, expected[0])
        assert not model.requires_grad_(False)(x).requires_grad


def test_a_wrong_call_raises_the_models_own_error_and_is_not_held_against_it():
    model = autoq.quantize(small.mlp(), autoq.Choice("dynamic"))
    with pytest.raises(RuntimeError, match="expected 16 input channels"):
        model(torch.randn(4, 15))
    assert model(torch.empty(0, 16)).shape == (0, 4)
    model(torch.randn(4, 16))
    assert steps_of(model)


def test_a_program_that_changes_the_output_is_not_used(monkeypatch):
    monkeypatch.setattr(
        "autoq.engine.passes.epilogues._merged",
        lambda _, host, __, op: (
            hasattr(op, "activation") and not op.layers and replace(host, activation=Activation("tanh"))
        ),
    )
    model, x = autoq.quantize(small.mlp(), autoq.Choice("dynamic")), torch.randn(32, 16)
    with pytest.warns(UserWarning, match="runs unfused"):
        assert model(x).equal(unfused(model, x))


def test_a_layer_may_be_fed_a_quantized_table():
    model = Around(lambda m, x: x @ m.fc(m.table.weight).T, table=nn.Embedding(50, 8), fc=nn.Linear(8, 8))
    quantized, x = autoq.quantize(model, autoq.Choice("dynamic")), torch.randn(4, 8)
    assert relative_error(unfused(quantized, x), model(x)) < 0.03
    same(quantized, x)


def test_copies_and_threads_that_arrive_together_get_the_same_digits():
    model, batch = architecture("bert")
    quantized, inputs = autoq.quantize(model, autoq.Choice("dynamic")), batch(4, 9)
    expected = quantized(**inputs).logits
    for twin in copy.deepcopy(quantized), pickle.loads(pickle.dumps(quantized)):
        with ThreadPoolExecutor(4) as pool:
            assert all(pool.map(lambda _, twin=twin: twin(**inputs).logits.equal(expected), range(8)))
        assert steps_of(twin) and variants_of(twin) == 1


def test_trials_share_one_capture(monkeypatch):
    captures, capture = [], fused.capture
    monkeypatch.setattr(fused, "capture", lambda *args: captures.append(args) or capture(*args))
    builder, x = Builder(small.resnet(), Caller()), torch.randn(4, 3, 12, 12)
    for choice in autoq.Choice("dynamic"), SMOOTH, autoq.Choice("skip"):
        trial = builder.build(builder.expand(choice), trial=True)
        assert relative_error(trial(x), unfused(trial, x)) < 0.01 and steps_of(trial)
    assert len(captures) == 1


def test_converting_one_model_leaves_those_that_share_its_memory():
    builder = Builder(small.resnet(), Caller())
    builder.build(builder.expand(autoq.Choice("skip"))).half()
    assert {parameter.dtype for parameter in builder.float_model.parameters()} == {torch.float32}


def test_what_the_garbage_collector_runs_meanwhile_is_not_taken_for_the_modules_code():
    model = around(lambda m, x: m.fc(x) * len([[] for _ in range(10_000)]))
    gc.callbacks.append(lambda *_: time.perf_counter())
    try:
        same(model, torch.randn(2, 8))
    finally:
        gc.callbacks.pop()
    assert variants_of(model) == 1
    assert gc.isenabled()


def test_without_fusion_only_the_layers_are_swapped():
    model, x = small.mlp(), torch.randn(4, 16)
    plain, whole = (autoq.quantize(model, autoq.Choice("dynamic"), fuse=fuse) for fuse in (False, True))
    assert not fused.fused_in(plain)
    assert plain(x).equal(unfused(whole, x))
