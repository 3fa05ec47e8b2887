"""Which model a run hands over: after a miss, a timeout or an extension, and for batches of any size."""

from dataclasses import replace

import pytest
import small
import torch
from torch import nn

import autoq
from autoq import runtimes
from autoq.capture.report import fusion_of
from autoq.measure.workload import Timing
from autoq.models.caller import Caller
from autoq.quant.builder import Builder, size_of
from autoq.quant.rules import parse_rules
from autoq.search.bench import Bench
from autoq.search.space import Space

pytestmark = pytest.mark.usefixtures("untimed")
UNREACHABLE = {"metric": "cosine", "budget": autoq.Budget(absolute=1e-14), "trials": 2, "progress": True}


class Listed(autoq.Strategy):
    """Quantizes more layers in each plan."""

    def propose(self, search):
        for names in ["0"], ["0", "4"], ["0", "2", "4"]:
            yield dict.fromkeys(names, autoq.Choice("dynamic"))


@pytest.fixture
def eager_is_slow(monkeypatch):
    def race(self, models, seconds, rounds):
        return 1.0, [Timing(1.0 if model is self.setup.builder.float_model else 0.25, 1.0, 0, 0) for model in models]

    monkeypatch.setattr("autoq.search.bench.Bench._race", race)


def test_a_model_whose_programs_differ_from_its_code_is_not_delivered(monkeypatch, eager_is_slow):
    monkeypatch.setattr("autoq.search.verdict.check_programs", lambda model, run: ["encoder"])
    result = small.tuner(trials=2, progress=True).tune()
    assert (result.verdict, result.speedup, result.to_dict()["fusion"]) == ("missed", 1, [])
    assert "trial 1 cannot be delivered: fusing encoder changed its output" in repr(result)


def test_a_miss_delivers_the_fused_float_model_that_plans_had_to_beat(eager_is_slow):
    result = small.tuner(**UNREACHABLE).tune()
    assert (result.verdict, result.speedup, result.speedup_over_best_float) == ("missed", 4, 1)
    result.save("saved")
    loaded, x = autoq.load("saved", small.mlp()), torch.randn(5, 16)
    assert [entry["fused"] for entry in fusion_of(loaded, lambda: loaded(x))] == [True]
    torch.testing.assert_close(loaded(x), small.mlp()(x))


def test_a_miss_stays_on_the_runtime_that_was_asked_for(tmp_path):
    result = small.tuner(runtime="onnxruntime", **UNREACHABLE).tune()
    result.save("saved")
    assert (result.verdict, result.runtime) == ("missed", "onnxruntime") and (tmp_path / "saved/model.onnx").exists()
    x = torch.randn(5, 16)
    torch.testing.assert_close(autoq.load("saved")(x), small.mlp()(x))


def test_an_extended_run_keeps_its_certified_trial_and_names_the_later_one(monkeypatch):
    monkeypatch.setattr("autoq.search.loop._recipes", lambda search: [])
    first, second = (
        small.tuner(strategy=Listed(), storage="s.journal", trials=trials, progress=True).tune() for trials in (3, 4)
    )
    assert (first.trial, first.verdict) == (second.trial, second.verdict) == (2, "certified")
    assert any(note.startswith("Trial 3 looks better") for note in second.notes)
    assert second.deliver(3).verdict == "observed"


@pytest.fixture
def lucky_then_rough(monkeypatch, clock):
    """Trial 1 is the fastest and seems the gentlest, but the holdout's inputs are larger than its fixed ranges."""
    static, dynamic = autoq.Choice("static", "minmax"), autoq.Choice("dynamic")
    plans = [dict.fromkeys("024", static), dict.fromkeys("02", dynamic)]
    plans += [dict.fromkeys("024", static) | {name: dynamic} for name in "24"]

    class Fixed(autoq.Strategy):
        def propose(self, search):
            return plans

    def measure(bench, trial, measure=Bench.measure):
        return replace(measure(bench, trial), distortion=[0, 2e-4, 3e-4, 5e-5, 1e-5][trial.number])

    monkeypatch.setattr(Bench, "measure", measure)
    monkeypatch.setattr("autoq.search.loop._recipes", lambda search: [])
    holdout = [30 * torch.randn(2000, 16)]
    return {"strategy": Fixed(), "holdout": holdout, "metric": "cosine", "objective": "latency"}


@pytest.mark.parametrize(("strict", "trial", "verdict"), [(False, 2, "observed"), (True, 0, "missed")])
def test_when_every_finalist_fails_a_reserve_gets_a_look_that_cannot_certify(lucky_then_rough, strict, trial, verdict):
    result = small.tuner(budget=autoq.Budget(absolute=0.01, strict=strict), trials=3, **lucky_then_rough).tune()
    assert (result.trial, result.verdict) == (trial, verdict)


def test_an_extended_run_keeps_its_reserve_when_the_later_trials_fail_too(lucky_then_rough):
    for trials in 3, 5:
        tuner = small.tuner(budget=autoq.Budget(absolute=0.01), trials=trials, storage="s.journal", **lucky_then_rough)
        result = tuner.tune()
        assert (len(result.trials), result.trial, result.verdict) == (trials, 2, "observed")


def test_after_a_timeout_the_same_run_goes_on_and_once_finished_gives_the_same_figures():
    def tune(timeout):
        return small.tuner(storage="s.journal", trials=3, timeout=timeout, progress=True).tune()

    cut = tune(1e-3)
    assert "Time ran out after 2 of 3 trials. Tune again to go on from them, or raise the timeout" in repr(cut)
    finished, again = tune(600), tune(600)
    assert len(finished.trials) == 3 and "ran out" not in repr(finished)
    assert again.speedup == finished.speedup


def test_a_stored_trial_with_one_range_for_a_batch_is_delivered_only_by_its_number(monkeypatch):
    defaults = autoq.search.space._defaults
    with monkeypatch.context() as earlier:
        earlier.setattr("autoq.search.space._defaults", lambda *args: defaults(*args) | {"per_token": [False]})
        assert small.tuner(storage="s.journal", trials=2).tune().plan["0"].per_token is False
    result = small.tuner(storage="s.journal", trials=6, progress=True).tune()
    assert result.trial > 1 and not any(choice.per_token is False for choice in result.plan.values())
    assert any("are not finalists" in note and "others: 1." in note for note in result.notes)
    assert result.deliver(1).plan["0"].per_token is False


@pytest.mark.parametrize("runtime", runtimes.RUNTIMES)
def test_only_a_rule_offers_one_range_for_a_whole_batch(runtime):
    builder = Builder(nn.Sequential(nn.Conv1d(8, 8, 3), nn.Linear(8, 8), nn.LSTM(8, 8)), Caller())
    space = Space.of(runtimes.runtime_class(runtime)(builder), [], sized=True)
    assert {choice.per_token for choices in space.choices.values() for choice in choices} == {None, True}
    mixing = builder.expand(autoq.Choice("dynamic", per_token=False))
    assert space.mixes_rows_unasked(mixing)
    ruled = Space.of(runtimes.runtime_class("torch")(builder), parse_rules([{"per_token": False}]))
    assert not ruled.mixes_rows_unasked(mixing)


@pytest.mark.parametrize("layer", [nn.Conv1d(8, 8, 3), nn.Conv2d(8, 8, 3), nn.Linear(8, 8)])
def test_a_quiet_row_gets_the_same_answer_beside_a_loud_one(layer):
    model = autoq.quantize(nn.Sequential(layer, nn.ReLU()), autoq.Choice("dynamic"))
    quiet = torch.randn(1, 8, *[8] * max(1, layer.weight.dim() - 2))
    assert torch.equal(model(torch.cat([quiet, 1000 * quiet]))[:1], model(quiet))


@pytest.mark.parametrize("width", [1, 2, 3, 5, 40])
@pytest.mark.parametrize(
    "choice",
    [autoq.Choice("static", smooth=0.5), autoq.Choice("dynamic", weight_bits=4, group_size=32), autoq.Choice("bf16")],
    ids=str,
)
def test_no_choice_makes_a_layer_bigger(width, choice):
    for layer, x in [
        (nn.Embedding(100, width), torch.arange(4)),
        (nn.Linear(width, 100, bias=False), torch.randn(4, width)),
        (nn.Conv1d(16, 16, width, groups=16), torch.randn(2, 16, 40)),
    ]:
        quantized = autoq.quantize(layer, choice, [x])
        plan = autoq.plan_of(quantized)
        assert size_of(quantized) <= size_of(layer)
        assert plan[""].mode != "skip" or (width < 40 and plan.reasons[""] == "quantizing would make it bigger")


def test_a_model_that_samples_several_sequences_is_judged_on_one_greedy_answer_a_row():
    from transformers import T5Config, T5ForConditionalGeneration

    config = T5Config(vocab_size=32, d_model=8, d_ff=8, d_kv=4, num_heads=2, num_layers=1, decoder_start_token_id=0)
    model, batch = T5ForConditionalGeneration(config).eval(), {"input_ids": torch.randint(2, 32, (4, 5))}
    model.generation_config.update(max_new_tokens=3)
    greedy = Caller().for_model(model).decoder.answers(model, batch)
    model.generation_config.update(do_sample=True, num_return_sequences=3)
    assert Caller().for_model(model).decoder.answers(model, batch) == greedy and len(greedy) == 4
