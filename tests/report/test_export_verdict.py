"""An export has the run's verdict only if it is the judged model to the last digit, or has earned it again."""

import json
from dataclasses import replace
from pathlib import Path

import pytest
import small
import torch

import autoq
from autoq.engine.program.folder import opened
from autoq.quant.kernels.engine import engine
from autoq.runtimes.engine.model import EngineModel
from autoq.storage.identity import model_checksum

pytestmark = [pytest.mark.skipif(engine() is None, reason="no engine"), pytest.mark.usefixtures("untimed")]


def with_other_digits(monkeypatch, change):
    forward = EngineModel.forward
    monkeypatch.setattr(EngineModel, "forward", lambda self, *inputs: change(forward(self, *inputs)))


def swap_the_closest_call(logits):
    """One row of a batch gets another answer, at little cost in distance."""
    best = logits.topk(2)
    row = (best.values[:, 0] - best.values[:, 1]).argmin()
    logits[row, best.indices[row]] = best.values[row].mean() + torch.tensor([-1e-4, 1e-4])
    return logits


def change_the_last_layer(model):
    state = model[-1].state_dict()
    model[-1].load_state_dict({name: -value if value.is_floating_point() else value for name, value in state.items()})


@pytest.mark.parametrize("is_reloaded", [False, True])
def test_a_model_that_was_changed_after_its_verdict_is_saved_without_it(is_reloaded):
    result = small.tuner(trials=4).tune()
    result.save("saved")
    model = autoq.load("saved", small.mlp()) if is_reloaded else result.model
    autoq.save(model, "saved")
    assert "Certified" in Path("saved/README.md").read_text()
    assert json.loads(Path("saved/manifest.json").read_text())["evidence"]["finalists"]

    change_the_last_layer(model)
    with pytest.warns(UserWarning, match="changed since it was judged"):
        autoq.save(model, "saved")
    assert not Path("saved/README.md").exists()
    assert json.loads(Path("saved/manifest.json").read_text())["evidence"]["finalists"] is None
    assert model_checksum(autoq.load("saved", small.mlp())) == model_checksum(model)


class Scaled(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.network, self.scale, self.last_row = small.mlp(), torch.ones(4), torch.zeros(16)
        self.register_buffer("shift", torch.zeros(4), persistent=False)

    def forward(self, x):
        self.last_row = x[-1].clone()
        return self.network(x) * self.scale + self.shift


@pytest.mark.parametrize(
    "change",
    [lambda model: model.scale.neg_(), lambda model: model.shift.add_(1), lambda model: model.network.bfloat16()],
    ids=["attribute", "buffer", "type"],
)
def test_a_change_outside_the_state_dict_ends_the_verdict_too_but_a_call_does_not(change):
    result = small.tuner(Scaled().eval(), trials=3).tune()
    result.model(torch.randn(2, 16))
    result.save("saved")
    autoq.save(autoq.load("saved", Scaled()), "again")
    assert Path("again/README.md").exists()

    change(result.model)
    with pytest.warns(UserWarning, match="changed since it was judged"):
        result.save("saved")
    assert not Path("saved/README.md").exists()
    with pytest.raises(autoq.InputError, match="changed since it was judged"):
        result.export("exported")


def test_only_the_same_digits_keep_a_verdict_unscored_and_changed_weights_are_refused(monkeypatch):
    result = small.tuner(trials=4).tune()
    assert result.verdict == "certified" and small.quantized_layers(result.model)

    def export():
        facts = result.export("engine", format="engine")
        assert json.loads(opened(Path("engine")).notes)["verdict"] == facts["verdict"]
        assert f"verdict is `{facts['verdict']}`" in Path("engine/README.md").read_text()
        return facts

    assert export()["verdict"] == "certified" and "very digits" in Path("engine/README.md").read_text()
    with monkeypatch.context() as patch:
        with_other_digits(patch, lambda logits: logits * (1 + 1e-6))
        facts = export()
        assert facts["verdict"] == "certified" and "scored on the holdout" in facts["summary"]
    with monkeypatch.context() as patch:
        patch.setattr("autoq.report.exports._ROUNDING", 1)
        with_other_digits(patch, swap_the_closest_call)
        assert export()["verdict"] == "missed"
        assert "**" not in Path("engine/README.md").read_text()  # the run's headline

    change_the_last_layer(result.model)
    for kind in "engine", "autoq", "torchscript":
        with pytest.raises(autoq.InputError, match="have changed since it was judged"):
            result.export("changed", format=kind)
    assert not Path("changed").exists()
    assert result.deliver(result.trial).export("changed")["verdict"] == "certified"


def test_a_runs_folder_is_exported_only_with_the_weights_that_were_judged():
    small.cli_json("tune", small.write_config(".", search={"trials": 2}))
    facts = json.loads(Path("out/result.json").read_text())
    export = "export", "out", "--format", "engine", "-o", "engine"
    assert "very digits" in small.cli_json(*export)["summary"]

    model = autoq.load("out/model", small.mlp())
    change_the_last_layer(model)
    with pytest.warns(UserWarning, match="changed since it was judged"):
        autoq.save(model, "out/model")
    assert "is not trial" in small.cli_json(*export, status=2)["error"]

    del facts["model_checksum"]  # as in a run of an earlier release
    Path("out/result.json").write_text(json.dumps(facts))
    assert small.cli_json(*export)["verdict"] == "missed"


def test_the_same_tensors_under_another_plan_are_not_the_judged_model():
    choice = autoq.Choice("dynamic", reduce_range=False)
    plan = autoq.Plan(dict.fromkeys("024", choice))
    others = (
        replace(choice, per_token=False),
        replace(choice, symmetric=True),
        replace(plan, options={"int8_cache": True}),
    )
    judged, *changed = (autoq.quantize(small.mlp(), own) for own in (plan, *others))
    autoq.save(judged, "saved")
    assert model_checksum(autoq.load("saved", small.mlp(), fuse=False)) == model_checksum(judged)
    for model in changed:
        torch.testing.assert_close(model.state_dict(), judged.state_dict(), rtol=0, atol=0)
        assert model_checksum(model) != model_checksum(judged)
