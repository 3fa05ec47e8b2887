"""Weights of 4 and 5 bits, and GPTQ."""

from pathlib import Path

import pytest
import small
import torch
import transformers as hf
from torch import nn

import autoq
from autoq.models.batches import relative_error
from autoq.models.caller import Caller
from autoq.quant import low_bit
from autoq.quant.builder import Builder, size_of
from autoq.quant.calibration import rounding
from autoq.quant.choice import to_gather

FOUR = {"weight_bits": 4, "group_size": 32}
FIVE = {"weight_bits": 5, "group_size": 32}


def correlated(rows, width=96):
    mixing = torch.randn(12, width, generator=torch.Generator().manual_seed(1))
    return torch.randn(rows, 12) @ mixing + 0.3 * torch.randn(rows, width)


@pytest.mark.parametrize("mode", ["dynamic", "static", "weight_only"])
@pytest.mark.parametrize("group", [32, 64, None])
@torch.no_grad()
def test_a_layer_takes_just_over_half_a_byte_a_weight_and_reloads(mode, group):
    layer, x = nn.Linear(250, 200), torch.randn(9, 250)
    model = autoq.quantize(layer, autoq.Choice(mode, weight_bits=4, group_size=group), [x])
    assert 0.02 < relative_error(model(x), layer(x)) < 0.1 and relative_error(model.weight.clone(), layer.weight) < 0.1
    autoq.save(model, "saved")
    assert size_of(model) < Path("saved/model.safetensors").stat().st_size < 0.6 * 250 * 200
    assert autoq.load("saved", nn.Linear(250, 200))(x).equal(model(x))


@pytest.mark.parametrize("mode", ["dynamic", "weight_only"])
@torch.no_grad()
def test_a_fifth_bit_halves_the_error_for_an_eighth_of_a_byte(mode):
    layer, x = nn.Linear(250, 200), torch.randn(9, 250)
    four, five = (autoq.quantize(layer, autoq.Choice(mode, **bits), [x]) for bits in (FOUR, FIVE))
    errors = [relative_error(model.weight.clone(), layer.weight) for model in (four, five)]
    assert errors[1] / errors[0] == pytest.approx(0.5, abs=0.03)
    assert size_of(five) - size_of(four) == 200 * 256 // 8
    assert relative_error(five(x), layer(x)) < 0.04
    autoq.save(five, "saved")
    assert autoq.load("saved", nn.Linear(250, 200))(x).equal(five(x))


def test_five_bit_levels_are_stored_as_the_format_says():
    codes = torch.randint(-16, 16, (1, 32), dtype=torch.int8, generator=torch.Generator().manual_seed(0))
    row, levels = low_bit.stored(codes, torch.tensor([[-3]], dtype=torch.int8), 5)[0].tolist(), (codes[0] + 16).tolist()
    assert [byte % 32 for byte in row[:20]] == levels[:20] and row[20:] == [256 - 3]
    for place in range(4):
        number = sum(row[4 * word + place] >> 5 << 3 * word for word in range(5))
        assert [number >> 5 * quad & 31 for quad in range(3)] == levels[20 + place :: 4]


@pytest.mark.parametrize("bits", [FOUR, FIVE, {"reduce_range": "weights"}])
@pytest.mark.parametrize("rows", [100, 900])
@torch.no_grad()
def test_gptq_makes_up_for_rounding_errors(bits, rows):
    layer, x, batches = nn.Linear(96, 80), correlated(300), correlated(rows).split(50)
    errors = [
        relative_error(
            autoq.quantize(layer, autoq.Choice("dynamic", rounding=own, **bits), batches).weight @ x.T,
            layer.weight @ x.T,
        )
        for own in ("nearest", "gptq")
    ]
    assert errors[1] < 0.6 * errors[0]


def test_gptq_gives_the_codes_of_its_published_form():
    torch.manual_seed(0)
    x, weight = correlated(400, 70).double() * torch.linspace(3, 1, 70), torch.randn(9, 70, dtype=torch.float64)
    x = x[:, x.square().sum(0).argsort(descending=True)]
    covariance, steps = x.T @ x, torch.rand(9, 3, dtype=torch.float64) + 0.1
    damped = covariance + 0.01 * covariance.diagonal().mean() * torch.eye(70)
    upper, left, expected = torch.linalg.cholesky(damped.inverse(), upper=True), weight.clone(), torch.empty(9, 70)
    for i in range(70):
        expected[:, i] = (left[:, i] / steps[:, i // 32]).round().clamp(-8, 7)
        left -= torch.outer(left[:, i] - expected[:, i] * steps[:, i // 32], upper[i] / upper[i, i])
    assert rounding.gptq(weight[None], covariance[None], steps[None], 32, -8, 7)[0].equal(expected.to(torch.int8))


def test_a_very_long_row_of_five_bits_keeps_a_fast_kernel():
    layer = nn.Linear(30_000, 2)
    nn.init.normal_(layer.weight)
    long, short = (autoq.quantize(own, autoq.Choice("dynamic", **FIVE)) for own in (layer, nn.Linear(64, 2)))
    assert long.kernel == short.kernel
    assert relative_error(long.weight.clone(), layer.weight) < 0.05


def test_gptq_runs_once_for_a_layer_and_needs_calibration(monkeypatch):
    calls, gptq = [], rounding.gptq
    monkeypatch.setattr("autoq.quant.layers.weights.gptq", lambda *given: calls.append(1) or gptq(*given))
    choices = [autoq.Choice(mode, rounding="gptq", **FOUR) for mode in ("dynamic", "static", "weight_only")]
    choices[1:1] = [autoq.Choice("dynamic", smooth=own) for own in (0.2, 0.4, 0.6)]
    builder = Builder(nn.Sequential(nn.Linear(96, 8)), Caller())
    builder.calibrate([correlated(64)], to_gather(choices) | {"histogram"})
    for choice in choices:
        builder.build(builder.expand(choice))
    assert len(calls) == 1
    with pytest.raises(autoq.InputError, match="needs calibration"):
        autoq.quantize(nn.Linear(96, 8), choices[0])


@pytest.mark.parametrize("settings", [{"weight_bits": 3}, {"group_size": 32}, {"weight_bits": 4, "group_size": 48}])
def test_a_format_that_does_not_exist_is_refused(settings):
    with pytest.raises(autoq.InputError, match=list(settings)[-1]):
        autoq.Choice("dynamic", **settings)


@pytest.mark.parametrize(("bits", "share"), [(FOUR, 0.19), (FIVE, 0.22)])
@torch.no_grad()
def test_a_tied_table_is_stored_once(bits, share):
    sizes = {"vocab_size": 2000, "n_embd": 64, "n_layer": 1, "n_head": 2, "n_positions": 16}
    model, ids = hf.GPT2LMHeadModel(hf.GPT2Config(**sizes)).eval(), torch.randint(2000, (4, 9))
    quantized = autoq.quantize(model, autoq.Choice("dynamic", rounding="gptq", **bits), [{"input_ids": ids}])
    autoq.save(quantized, "saved")
    assert Path("saved/model.safetensors").stat().st_size < share * size_of(model)
    assert autoq.load("saved")(ids).logits.equal(quantized(ids).logits)
    assert relative_error(quantized(ids).logits, model(ids).logits) < 0.3


@pytest.mark.parametrize("runtime", ["torch", "onnxruntime"])
@pytest.mark.filterwarnings("ignore")
@pytest.mark.usefixtures("untimed")
def test_the_search_meets_a_size_that_int8_cannot(runtime):
    model = small.mlp(width=384)
    limit = 0.2 * size_of(model) / 1e6
    goal = {"objective": "accuracy", "limits": autoq.Limits(size_mb=limit), "budget": autoq.Budget(absolute=0.1)}
    result = small.tuner(model, metric="cosine", runtime=runtime, **goal).tune()
    assert result.verdict == "certified" and result.to_dict()["size_mb"] <= limit
    assert result.plan["2"].is_low_bit and result.drop < 0.01
    assert runtime == "torch" or 5 not in {choice.weight_bits for choice in result.plan.values()}
