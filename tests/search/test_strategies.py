"""The contract that every registered strategy keeps, and what some promise beyond it."""

from importlib.metadata import entry_points

import pytest
import small
import torch
from optuna.samplers import NSGAIISampler
from scipy.stats import spearmanr

import autoq
from autoq.models.batches import relative_error

NAMES = sorted(entry_points(group="autoq.strategies").names)
EIGHT_PLANS = [{"mode": ["skip", "static"], "observer": "minmax", "reduce_range": "weights", "smooth": None}]


def plans(result):
    return list(result._plans.values())


@pytest.mark.parametrize("name", NAMES)
def test_a_strategy_keeps_to_the_space_and_never_repeats(name):
    space = [{"mode": ["skip", "dynamic"], "reduce_range": True, "smooth": None}, {"layers": "4", "mode": "skip"}]
    result = small.tuner(strategy=name, space=space, trials=9).tune()
    assert result.verdict == "certified"
    assert result.trials["origin"][0] == "float" and result.trials["origin"][1].startswith("uniform")
    assert len(set(plans(result))) == len(result.trials) <= 10
    assert all(plan["4"].mode == "skip" and plan["0"].reduce_range in (None, True) for plan in plans(result))


@pytest.mark.parametrize("name", sorted(set(NAMES) - {"grid"}))
def test_a_seed_repeats_a_search(name):
    first, second = (small.tuner(strategy=name, trials=7, seed=3).tune() for _ in range(2))
    assert plans(first) == plans(second) and len(first.trials) <= 7


@pytest.mark.parametrize("name", NAMES)
def test_a_strategy_finds_the_one_layer_that_must_stay_in_float(name):
    model = small.mlp()
    model[0].bias.data[0], model[2].weight.data[:, 0] = 3000, 0  # one huge input of layer 2, which it ignores
    result = small.tuner(model, strategy=name, space=EIGHT_PLANS, metric="cosine", trials=8, patience=None).tune()
    assert result.plan["2"].mode == "skip" and result.plan["0"].mode == "static"
    assert result.verdict != "missed"


def test_nsga2_breeds_from_trials_that_it_did_not_propose(monkeypatch):
    select, parents = NSGAIISampler.select_parent, set()

    def noting(*args):
        found = select(*args)
        parents.update(trial.number for trial in found)
        return found

    monkeypatch.setattr(NSGAIISampler, "select_parent", noting)
    small.tuner(strategy="nsga2", trials=7, patience=None).tune()
    assert parents & {0, 1, 2}  # the float model and the recipes


def test_grid_enumerates_or_refuses_with_its_size():
    assert len(small.tuner(strategy="grid", space=EIGHT_PLANS, trials=None).tune().trials) == 8
    with pytest.raises(autoq.InputError, match="the grid has 8 plans"):
        small.tuner(strategy="grid", space=EIGHT_PLANS, trials=5).tune()


def test_the_search_ends_when_the_front_stops_moving():
    result = small.tuner(strategy="random", trials=200, patience=3).tune()
    assert len(result.trials) < 60 and result.to_dict()["search_ended_because"] == "the front stopped moving"


def test_the_profile_counts_the_rounding_of_a_residual():
    block, batches = small.Block(16, 16), [torch.randn(8, 16, 8, 8) for _ in range(8)]
    block.second.weight.data *= 1e-3  # so what `first` computes hardly matters, but its codes do
    model = torch.nn.Sequential(torch.nn.Conv2d(16, 16, 1), block).eval()
    space = [{"mode": "static", "observer": "minmax", "reduce_range": True, "smooth": None}]
    rows = (
        small.tuner(model, calibration=batches[:4], validation=batches[4:], holdout=None, space=space, trials=2)
        .tune()
        .profile
    )
    predicted = rows.set_index("layer")["distortion"]["1.first"]
    plan = dict.fromkeys(rows["layer"], autoq.Choice("static", "minmax", False))
    quantized = autoq.quantize(model, plan | {"1.first": autoq.Choice("static", "minmax", True)}, batches)
    assert 0.5 < predicted / relative_error(quantized(batches[0]), model(batches[0])) ** 2 < 2


def test_the_profile_predicts_each_layers_real_distortion():
    model, data = small.mlp(), small.data()
    rows = (
        small.tuner(
            space=[
                {
                    "mode": "static",
                    "symmetric": [False, True],
                    "observer": "minmax",
                    "smooth": None,
                    "reduce_range": True,
                }
            ],
            trials=2,
        )
        .tune()
        .profile
    )
    x = torch.cat([x for x, _ in data["calibration"]])
    real = [
        relative_error(
            autoq.quantize(model, {row.layer: autoq.Choice("static", "minmax", True, "symmetric" in row.choice)}, [x])(
                x
            ),
            model(x),
        )
        ** 2
        for row in rows.itertuples()
    ]
    assert spearmanr(rows["distortion"], real).statistic > 0.8
    assert ((rows["distortion"] / real).between(0.4, 2.5)).all()
