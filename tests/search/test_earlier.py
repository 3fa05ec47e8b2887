"""`start_from`."""

import json
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import pytest
import small
import torch
from torch import nn

import autoq
from autoq.measure.grading import Holdout
from autoq.search.earlier import read_earlier
from autoq.search.judged_plan import JudgedPlan
from autoq.search.quick_float import linears_on_onednn

pytestmark = [pytest.mark.usefixtures("untimed"), pytest.mark.filterwarnings("ignore::UserWarning")]


def delivered(layers):
    """As by a run on other weights and other rows."""
    plan = autoq.Plan(dict.fromkeys(layers, autoq.Choice("static", "minmax")))
    return JudgedPlan.of(plan, {"weights": "old", "searched": "old", "judged": "old", "finalists": 1})


STATIC = delivered("024")


def retrained():
    model = small.mlp()
    model[2].weight.data += 1e-3 * torch.randn(64, 64)
    return model


@pytest.fixture
def shares(monkeypatch):
    """Into how many the confidence was divided, at each look at the holdout."""
    found, grade = [], Holdout.grade
    monkeypatch.setattr(Holdout, "grade", lambda self, *args: found.append(args[1]) or grade(self, *args))
    return found


def test_an_earlier_plan_that_passes_is_delivered_for_the_new_weights_without_a_search(monkeypatch, shares):
    earlier = small.tuner(trials=3).tune()
    earlier.save("earlier")
    monkeypatch.setattr("autoq.search.profile.profiler.time_layers", None)
    monkeypatch.setattr("autoq.search.profile.profiler.measure_harm", None)
    model = retrained()
    result, again = (small.tuner(model, start_from="earlier", storage="s.journal").tune() for _ in range(2))
    assert (result.verdict, result.plan, shares[-1]) == ("certified", earlier.plan, 3)
    assert list(result.trials["origin"]) == ["float", "earlier plan"] and "there was no search" in repr(result)
    assert not torch.equal(result.model(x := torch.randn(4, 16)), earlier.model(x))
    assert (again.verdict, len(again.trials)) == ("certified", 2)


def test_a_search_after_an_earlier_plan_passed_cannot_replace_it():
    small.tuner(start_from=delivered("0"), storage="s.journal").tune()
    result = small.tuner(storage="s.journal", trials=3).tune()
    assert (result.trial, result.verdict) == (1, "certified") and "Trial 2 looks better" in repr(result)


def test_a_plan_that_fails_on_validation_never_sees_the_holdout_and_the_search_goes_on():
    model = small.mlp()
    model[0].bias.data[0], model[2].weight.data[:, 0] = 3000, 0
    result = small.tuner(model, metric="agreement", start_from=STATIC, space=[{"smooth": None}], trials=8).tune()
    assert result.verdict == "certified" and result.plan["2"].mode in ("skip", "weight_only")
    assert 1 not in [look["trial"] for look in result.to_dict()["finalists"]]
    assert any("earlier plan fails" in note and "a validation drop of" in note for note in result.notes)


def test_a_plan_that_fails_on_the_holdout_leaves_its_successors_their_shares_of_the_confidence(shares):
    louder = [(3 * x, y) for x, y in small.labelled(640, 3)]
    terms = {"metric": "cosine", "budget": autoq.Budget(absolute=0.02), "holdout": louder, "trials": 4}
    result = small.tuner(start_from=STATIC, space=[{"mode": ["static", "dynamic"]}], **terms).tune()
    looks = result.to_dict()["finalists"]
    assert (looks[0]["trial"], looks[0]["verdict"], result.verdict) == (1, "missed", "certified")
    assert set(shares) == {3} and len(looks) <= 3
    assert "Trial 1 was judged first, but it misses the budget of 0.02 for cosine, with a holdout drop" in repr(result)


def test_the_rules_of_the_new_run_hold_for_the_earlier_plan():
    result = small.tuner(start_from=STATIC, space=[{"layers": "4", "mode": "skip"}]).tune()
    assert small.quantized_layers(result.model) == {"0", "2"} and result.plan.reasons == {"4": "space[0] skips it"}
    assert any('"4" was static minmax' in note for note in result.notes)


def test_a_plan_that_is_slower_than_float_here_fails(clock):
    clock.update({"0": 40.0})
    result = small.tuner(objective="latency", start_from=STATIC, trials=6).tune()
    assert small.quantized_layers(result.model) == {"2", "4"}
    assert any("0.652× the best float's speed" in note for note in result.notes)


def test_a_trial_that_was_picked_after_a_look_is_not_certified_by_starting_from_it():
    first = small.tuner(trials=2, storage="s.journal").tune()
    picked = small.tuner(trials=3, storage="s.journal").tune().deliver(2)
    assert (first.verdict, picked.verdict) == ("certified", "observed")
    picked.save("picked")
    assert small.tuner(start_from="picked").tune().verdict == "observed"
    more_rows = small.labelled(640, 3) + small.labelled(8, 4)
    assert small.tuner(retrained(), start_from=picked.plan, holdout=more_rows).tune().verdict == "observed"
    strict = small.tuner(start_from="picked", budget=autoq.Budget(absolute=0.02, strict=True), trials=2).tune()
    assert strict.plan != picked.plan and "picked after a look" in repr(strict)


def test_only_a_plan_whose_run_is_known_can_be_certified():
    plan = small.tuner(trials=2).tune().plan
    Path("plan.json").write_text(json.dumps(plan.to_dict()))
    edited = replace(plan, choices={**plan, "4": autoq.Choice("skip")})
    autoq.save(autoq.quantize(small.mlp(), autoq.Choice("dynamic")), "by hand")
    same_run = SimpleNamespace(origin=plan.evidence)
    assert not any(read_earlier(start).objection(same_run) for start in (plan, "plan.json"))
    assert all(read_earlier(start).objection(same_run) for start in (edited, "by hand"))
    result = small.tuner(start_from=autoq.Plan(dict(plan))).tune()
    assert result.verdict == "observed" and "no run's record says how it was chosen" in repr(result)


def test_rows_that_a_plan_was_tuned_on_do_not_certify_it():
    one, other = small.labelled(640, 2), small.labelled(640, 3)
    earlier = small.tuner(trials=2, validation=one, holdout=other).tune()
    earlier.save("run/model")
    Path("run/plan.json").write_text(json.dumps(earlier.plan.to_dict()))
    result = small.tuner(retrained(), start_from="run/plan.json", validation=other, holdout=one).tune()
    assert result.verdict == "observed" and "the holdout may hold some of those" in repr(result)


def test_a_config_starts_from_a_runs_folder_beside_it(tmp_path, monkeypatch):
    (tmp_path / "project").mkdir()
    small.cli_json("tune", small.write_config("project", search={"trials": 2}, output="old"))
    model = {"factory": f"{small.__file__}:mlp", "args": {"width": 80}}
    config = small.write_config("project", model=model, metric="cosine", search={"start_from": "old"})
    assert small.cli_json("tune", config)["search_ended_because"] == "the earlier plan passed"
    assert "There is no profile" in (tmp_path / "project/out/sensitivity.html").read_text()


@pytest.mark.parametrize(
    ("start", "message"),
    [
        ("nowhere", "nowhere does not exist"),
        (".", "neither a finished run's folder nor a saved model"),
        (small.__file__, "does not hold a plan"),
        (autoq.Plan({"encoder": autoq.Choice("static")}), "it is for another model"),
        (3, "expected a folder or an autoq.Plan"),
    ],
    ids=["missing", "empty", "file", "model", "type"],
)
def test_a_bad_start_is_refused_before_the_long_work(start, message, monkeypatch):
    monkeypatch.setattr("autoq.search.setup.Reference", None)
    with pytest.raises(autoq.InputError, match=f"start_from: .*{message}"):
        small.tuner(start_from=start).tune()


@pytest.mark.parametrize("fixed", [False, True])
@torch.no_grad()
def test_the_quicker_float_passes_give_the_models_own_outputs_and_leave_it_as_it_was(fixed):
    model, x = nn.Sequential(nn.Linear(512, 512), nn.Linear(512, 600, bias=False)), torch.randn(512, 40, 2)
    x = x.permute(2, 1, 0)
    with linears_on_onednn(model, weights_are_fixed=fixed):
        model(x[:1])
        if not fixed:
            model[0].weight.data.neg_()
        found = model(x)
    torch.testing.assert_close(found, model(x))
    assert not any("forward" in vars(layer) for layer in model)
