import math

import numpy as np
import pytest
import small
import torch
from small import quantized_layers
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import autoq
from autoq.measure.workload import Timing
from autoq.quant.kernels.engine import engine
from autoq.runtimes.eager import Torch
from autoq.search import bench

pytestmark = pytest.mark.filterwarnings("ignore")
ALL_FOUR = [{"mode": ["skip", "static"], "observer": "minmax", "reduce_range": "weights", "smooth": None}]


def test_a_run_delivers_a_certified_model_and_changes_nothing_else():
    model, threads, state = small.mlp().train(), torch.get_num_threads(), torch.get_rng_state()
    tuner = small.tuner(model, latency=autoq.Latency(threads=threads + 1))
    result = tuner.tune()
    assert model.training and torch.get_num_threads() == threads and torch.equal(torch.get_rng_state(), state)
    assert result.verdict == "certified" and result.drop <= result.drop_bound <= 0.02
    assert result.plan == autoq.plan_of(result.model) and quantized_layers(result.model)
    assert {
        "trial",
        "status",
        "latency_ms",
        "latency_p90_ms",
        "speedup",
        "metric",
        "drop",
        "distortion",
        "size_mb",
    } <= set(result.trials)
    for row in result.front.itertuples():
        assert (
            row.delivered
            or result.trials.query(
                f"size_mb < {row.size_mb} and drop <= {row.drop} and latency_ms <= {row.latency_ms}"
            ).empty
        )
    result.save("saved")
    x = torch.randn(5, 16)
    assert torch.equal(autoq.load("saved", small.mlp(seed=5))(x), result.model(x))
    assert "Certified" in repr(result) and "<table" in result._repr_html_() and result.plot().data


@pytest.mark.skipif(engine() is None, reason="no engine")
def test_the_report_says_what_was_fused_and_why_the_rest_was_not():
    whole = small.tuner().tune()
    assert "Fused: the model, in 1 native call." in repr(whole) and set(whole.layers["fused_in"]) == {"the model"}
    model = nn.Sequential(small.mlp()[:4], small.mlp()[4:])
    model[0].register_forward_hook(lambda *_: None)
    parts = small.tuner(model).tune()
    assert "Not fused as a whole because it has hooks inside: the model." in repr(parts)
    assert list(parts.layers["fused_in"]) == ["0", "0", "1"]


@pytest.mark.skipif(engine() is None, reason="no engine")
def test_the_profile_prices_each_choice_inside_the_program(monkeypatch):
    monkeypatch.setattr("autoq.runtimes.eager.Torch.layer_call", lambda *_: pytest.fail("a layer was timed alone"))
    assert (small.tuner(objective="latency").tune().profile["latency_ms"] > 0).all()


def test_the_profile_predicts_the_harm_of_gptq_on_rows_it_was_not_fitted_to():
    torch.manual_seed(0)
    data = {
        name: [torch.randn(rows, 128)] for name, rows in {"calibration": 16, "validation": 256, "holdout": 64}.items()
    }
    space = [{"mode": "dynamic", "per_token": True, "smooth": None, "weight_bits": 4, "rounding": "gptq"}]
    terms = {"metric": "cosine", "budget": autoq.Budget(absolute=0.5), "space": space, "trials": 3}
    result = small.tuner(nn.Sequential(nn.Linear(128, 64)), **data, **terms).tune()
    assert result.profile["distortion"].max() == pytest.approx(result.trials["distortion"].max(), rel=0.3)


def test_real_timings_fill_every_trial():
    trials = small.tuner(objective="latency").tune().trials
    assert (trials["latency_ms"] > 0).all() and (trials["latency_p90_ms"] >= trials["latency_ms"]).all()
    assert np.allclose(trials["speedup"] * trials["latency_ms"], trials["latency_ms"][0])


def test_a_layer_that_is_slower_in_int8_stays_in_float(clock):
    clock["4"] = 15.0
    result = small.tuner(objective="latency").tune()
    assert quantized_layers(result.model) == {"0", "2"} and result.speedup == pytest.approx(30 / 16)
    assert result.plan.reasons == {"4": "it is faster in float: 10 ms, against 15"}


def test_when_nothing_beats_float_the_float_model_is_delivered(clock):
    clock.update(dict.fromkeys(clock, 11.0))
    result = small.tuner(objective="latency").tune()
    assert result.verdict == "missed" and "Nearest" in repr(result)
    assert torch.equal(result.model(x := torch.randn(3, 16)), small.mlp()(x))


@pytest.mark.parametrize("higher", [True, False])
def test_the_fastest_plan_within_budget_wins_not_the_first(clock, higher):
    def evaluate(model):
        loss = sum({"0": 1.5, "2": 2.0, "4": 0.8}[name] for name in quantized_layers(model))
        return 100 - loss if higher else 100 + loss

    metric = autoq.Metric(evaluate=evaluate, higher_is_better=higher)
    result = small.tuner(
        objective="latency",
        metric=metric,
        budget=autoq.Budget(relative=0.03),
        strategy="grid",
        space=ALL_FOUR,
        trials=8,
    ).tune()
    assert quantized_layers(result.model) == {"2", "4"}
    assert (result.verdict, result.drop, result.drop_bound) == ("observed", pytest.approx(0.028), None)


def test_of_equally_fast_plans_the_smaller_wins(clock):
    clock["0"] = 10.0
    assert "0" in quantized_layers(
        small.tuner(objective="latency", strategy="grid", space=ALL_FOUR, trials=8).tune().model
    )


def test_a_lucky_timing_does_not_win(clock, monkeypatch):
    honest = bench.Bench._race

    def lucky(self, models, seconds, rounds):
        ms, timings = honest(self, models, seconds, rounds)
        flukes = len(models) == 2 and quantized_layers(models[1]) == {"0", "2"}
        return ms, [timings[0], Timing(0.3, 1.0, 0.0, 0.0)] if flukes else timings

    monkeypatch.setattr(bench.Bench, "_race", lucky)
    result = small.tuner(objective="latency", strategy="grid", space=ALL_FOUR, trials=8).tune()
    assert quantized_layers(result.model) == {"0", "2", "4"}


def test_a_small_holdout_is_flagged_first_and_earns_observed():
    with pytest.warns(UserWarning, match="too few to certify"):
        result = small.tuner(holdout=small.labelled(64, 3)).tune()
    assert result.verdict == "observed" and result.to_dict()["rows_to_settle"] > 64
    assert (
        small.tuner(holdout=small.labelled(64, 3), budget=autoq.Budget(absolute=0.02, strict=True)).tune().verdict
        == "missed"
    )


def test_a_plan_that_passes_only_on_validation_is_not_delivered():
    shifted = [(x * 30, small.mlp()(x * 30).detach()) for x, _ in small.labelled(256, 3)]
    result = small.tuner(
        holdout=shifted, metric="cosine", budget=autoq.Budget(absolute=0.001), space=[{"mode": "static"}]
    ).tune()
    assert result.verdict == "missed" and (result.trials["drop"] < 0.001).all()


def test_another_trial_is_delivered_with_at_most_observed():
    result = small.tuner(trials=8).tune()
    looked = {look["trial"] for look in result.to_dict()["finalists"]}
    others = [result.deliver(number) for number in result.trials["trial"][1:] if number not in looked]
    unplanned = [other for other in others if "not planned" in repr(other)]
    assert unplanned and {other.verdict for other in unplanned} == {"observed"}
    assert all(other.plan == result._plans[other.trial] for other in others)
    with pytest.raises(autoq.InputError, match="trial 99"):
        result.deliver(99)


def test_a_hopeless_trial_is_stopped_early():
    model = small.mlp()
    model[0].bias.data[0], model[2].weight.data[:, 0] = 3000, 0
    trials = small.tuner(model, metric="agreement").tune().trials
    stopped = trials[trials["status"] == "stopped"]
    assert len(stopped) and stopped["metric"].isna().all() and (stopped["rows"] < 256).all()


def test_a_failed_trial_is_recorded_and_the_search_goes_on(monkeypatch):
    build = Torch.build
    monkeypatch.setattr(Torch, "build", lambda self, plan: 1 / 0 if plan["0"].per_token else build(self, plan))
    result = small.tuner().tune()
    failed = result.trials.iloc[1]
    assert (failed["status"], failed["error"]) == ("failed", "ZeroDivisionError: division by zero") and math.isnan(
        failed["metric"]
    )
    assert result.verdict == "certified"


def test_shuffling_loaders_and_generators_keep_rows_paired():
    def loader(seed):
        x, y = map(torch.cat, zip(*small.labelled(640, seed), strict=True))
        return DataLoader(TensorDataset(x, y), 32, shuffle=True)

    splits = {"calibration": iter(loader(1)), "validation": loader(2), "holdout": None}
    result = small.tuner(**splits, space=[{"weight_bits": 8}]).tune()
    assert result.verdict == "certified" and result.trials["distortion"].max() < 0.01
    assert result.to_dict()["holdout_rows"] == 320


def test_forward_and_a_per_example_metric():
    batches = {name: [{"x": x, "y": y, "labels": y} for x, y in split] for name, split in small.data().items()}
    metric = autoq.Metric(
        lambda output, target: nn.functional.cross_entropy(output, target, reduction="none"), higher_is_better=False
    )
    result = small.tuner(**batches, metric=metric, forward=lambda model, batch: model(batch["x"])).tune()
    assert result.verdict == "certified" and result.to_dict()["float_metric"] > 0


def test_without_labels_the_metric_is_closeness_to_float():
    result = autoq.Tuner(small.resnet(), **small.pictures(), objective="size", trials=6, tracking_uri=None).tune()
    assert result.to_dict()["metric_name"] == "centred_cosine" and result.verdict == "observed"
    assert result.to_dict()["coverage"]["bytes"] > 0.9


@pytest.mark.parametrize(
    "name",
    [
        "encoder_with_padding",
        "packed_lstm",
        "embedding_bag",
        "detr",
        "gpt2_with_tied_head",
        "convolutions",
        "bf16_weights",
        "multihead_attention",
    ],
)
@pytest.mark.usefixtures("untimed")
def test_every_kind_of_layer_is_searched(name):
    from quant.hard_models import CASES

    model, batch, _ = CASES[name]()
    large = name == "detr"
    splits = [[batch(2 if large else 4) for _ in range(1 if large else 3)] for _ in range(3)]
    space = [{"mode": "static", "reduce_range": False, "observer": "minmax", "smooth": None}] if large else None
    settings = {"objective": "size", "space": space, "trials": 2 if large else 6, "tracking_uri": None}
    if large:
        settings["metric"] = "cosine"  # with random weights, its rows hardly differ
    result = autoq.Tuner(model, *splits, **settings).tune()
    assert result.verdict != "missed" and "failed" not in set(result.trials["status"])


def test_a_timeout_ends_the_search_with_a_result():
    result = small.tuner(strategy="random", trials=10_000, patience=None, timeout=0.01).tune()
    assert len(result.trials) == 2 and result.verdict == "certified"
    assert result.to_dict()["search_ended_because"] == "its time was up"


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"metric": "acuracy"}, 'nearest: "accuracy"'),
        ({"strategy": "knapsac"}, 'nearest: "knapsack"'),
        ({"runtime": "onnx"}, "runtime"),
        ({"trials": 0}, "trials: 0"),
        ({"budget": 0.01}, "autoq.Budget"),
        ({"validation": []}, "validation: there are no batches"),
        ({"metric": "accuracy", "validation": [torch.randn(4, 16)]}, "needs labels"),
        ({"metric": "accuracy", "holdout": [torch.randn(4, 16)]}, "holdout.*needs labels"),
        ({"tracking_uri": "nonsense://x"}, "tracking"),
    ],
)
def test_bad_input_is_refused_before_calibration(settings, message, monkeypatch):
    monkeypatch.setattr(bench.Bench, "__init__", lambda *_: pytest.fail("the long work started"))
    with pytest.raises(autoq.InputError, match=message):
        small.tuner(**settings).tune()
