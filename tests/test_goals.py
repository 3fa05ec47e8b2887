"""Limits, checks and workloads, through whole runs."""

import gc
import weakref

import pytest
import small
import torch
from small import quantized_layers
from torch import nn

import autoq
from autoq.measure.workload import Timing
from autoq.search.bench import Bench

pytestmark = pytest.mark.filterwarnings("ignore")
STATIC = [{"mode": ["skip", "static"], "observer": "minmax", "reduce_range": "weights", "smooth": None}]


@pytest.mark.parametrize("strategy", ["auto", "greedy", "knapsack", "tpe"])
def test_the_most_accurate_model_within_a_size_limit(strategy):
    limits = autoq.Limits(size_mb=0.0115)
    result = small.tuner(objective="accuracy", limits=limits, strategy=strategy, trials=14).tune()
    fitting = result.trials[result.trials["size_mb"] <= limits.size_mb]
    assert result.to_dict()["size_mb"] <= limits.size_mb and result.verdict == "certified"
    assert result.trials["distortion"][result.trial] == fitting["distortion"].min()
    assert list(result.trials["within_limits"]) == list(result.trials["size_mb"] <= limits.size_mb)


def test_the_most_accurate_model_within_a_latency_limit(clock):
    result = small.tuner(objective="accuracy", limits=autoq.Limits(latency_ms=23), space=STATIC, trials=8).tune()
    assert quantized_layers(result.model) == {"2"} and "within the limit of 23 ms" in repr(result)


def test_a_miss_names_the_limit_and_how_near_the_search_came(clock):
    result = small.tuner(objective="latency", limits=autoq.Limits(latency_ms=5, size_mb=1)).tune()
    assert result.verdict == "missed" and "No plan met the limit of 5 ms" in repr(result)
    assert "with 10 ms" in repr(result) and "limit of 1 MB" not in repr(result)


def rare_class():
    """Class 2 is 2% of the rows. It shows in a feature so small that rounding the first layer's input loses it."""
    model = nn.Sequential(nn.Linear(16, 16), nn.ReLU(), nn.Linear(16, 16), nn.ReLU(), nn.Linear(16, 3))
    for layer in model[::2]:
        nn.init.eye_(layer.weight), nn.init.zeros_(layer.bias)
    model[0].weight.data[2, 2] = 2000

    def split(rows):
        labels = torch.multinomial(torch.tensor([0.49, 0.49, 0.02]), rows, replacement=True)
        x = torch.rand(rows, 16) * 0.2
        x[:, 2] = (labels == 2) * 5e-4
        x[torch.arange(rows), labels] += 1.0 * (labels < 2)
        return list(zip(x.split(500), labels.split(500), strict=True))

    return model, {"calibration": split(500), "validation": split(2000), "holdout": split(6000)}


def test_a_check_by_class_changes_a_plan_that_hurts_a_rare_class(clock):
    model, data = rare_class()
    settings = data | {"objective": "latency", "budget": autoq.Budget(absolute=0.04), "space": STATIC, "trials": 8}
    assert quantized_layers(small.tuner(model, **settings).tune().model) == {"0", "2", "4"}
    checks = [autoq.Check("accuracy", autoq.Budget(absolute=0.05), by="label")]
    result = small.tuner(model, checks=checks, **settings).tune()
    assert quantized_layers(result.model) == {"2", "4"} and result.verdict == "certified"
    assert list(result.checks["slice"]) == ["0", "1", "2"] and not result.checks["drop"].any()


def test_a_check_by_a_column_reports_each_slice_and_the_model_never_sees_it():
    data = {
        name: [{"input": x, "labels": y, "site": ["north", "south"] * (len(y) // 2)} for x, y in split]
        for name, split in small.data().items()
    }
    result = small.tuner(**data, checks=[autoq.Check("accuracy", autoq.Budget(absolute=0.03), by="site")]).tune()
    assert result.checks[["slice", "rows"]].values.tolist() == [["north", 320], ["south", 320]]
    with pytest.raises(autoq.InputError, match='no column "sight"; nearest: "site"'):
        small.tuner(**data, checks=[autoq.Check("accuracy", autoq.Budget(absolute=0.03), by="sight")]).tune()


def test_a_workload_is_timed_at_each_batchs_own_size():
    batches = [torch.randn(rows, 16) for rows in [1] * 8 + [3000] * 2]
    found = {
        statistic: small.tuner(latency=autoq.Latency(examples=batches, statistic=statistic), trials=2).tune().to_dict()
        for statistic in ("median", "mean", "p95")
    }
    assert found["median"]["latency_ms"] < found["mean"]["latency_ms"] < found["p95"]["latency_ms"]
    assert found["mean"]["rows_per_second"] == pytest.approx(600.8e3 / found["mean"]["latency_ms"])


def test_a_float_timing_that_flattered_float_at_first_does_not_cause_a_miss(clock, monkeypatch):
    honest, races = Bench._race, []

    def flattering(self, models, seconds, rounds):
        races.append(found := honest(self, models, seconds, rounds))
        return found if len(races) > 1 else (30.0, [found[1][0], Timing(0.2, 1.0, 0.0, 0.0)])

    monkeypatch.setattr(Bench, "_race", flattering)
    result = small.tuner(objective="latency").tune()
    assert result.verdict == "certified" and result.speedup_over_best_float == pytest.approx(3)
    assert result.trial in list(result.front["trial"])


def test_a_result_keeps_no_bench_alive(monkeypatch):
    benches, measure = weakref.WeakSet(), Bench.measure
    monkeypatch.setattr(Bench, "measure", lambda self, trial: benches.add(self) or measure(self, trial))
    result = small.tuner().tune()
    gc.collect()
    assert len(result.trials) > 1 and not benches and result.deliver(1).trial == 1
