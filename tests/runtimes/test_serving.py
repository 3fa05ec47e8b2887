"""Every runtime is right under load and after a fork, and an exported file is right or refuses."""

import json
from concurrent.futures import ThreadPoolExecutor

import onnx
import onnxruntime
import pytest
import small
import torch
from torch import nn

import autoq
from autoq import runtimes
from autoq.models.batches import relative_error
from autoq.models.caller import Caller
from autoq.quant.builder import Builder

pytestmark = [pytest.mark.filterwarnings("ignore"), pytest.mark.usefixtures("untimed")]


@torch.no_grad()
def served(model, batches, runtime="onnxruntime", mode="static"):
    builder = Builder(model, Caller())
    builder.calibrate(batches, ["minmax"])
    started = runtimes.runtime_class(runtime)(builder)
    started.start(batches, batches[0])
    autoq.save(started.deliver(builder.expand(autoq.Choice(mode, "minmax"))), "saved")
    return autoq.load("saved", model)


@pytest.mark.parametrize("runtime", runtimes.RUNTIMES)
def test_threads_a_fork_and_a_row_of_nan_each_get_their_own_answer(runtime):
    model = served(small.mlp(width=256), [torch.randn(64, 16)], runtime)
    inputs = [torch.randn(20 + thread % 3, 16) for thread in range(8)]
    answers = [model(x) for x in inputs]
    with ThreadPoolExecutor(8) as pool:
        assert all(pool.map(lambda x, y: all(model(x).equal(y) for _ in range(200)), inputs, answers))
    spoilt = inputs[0].clone()
    spoilt[1, 3], spoilt[4, 0] = torch.nan, torch.inf
    found, clean = model(spoilt), spoilt.isfinite().all(1)
    assert not found[~clean].isfinite().any() and torch.allclose(found[clean], answers[0][clean], atol=1e-5)
    code = """
import os, signal, small, torch, autoq
torch.set_num_threads(2)
model, x = autoq.load("saved", small.mlp(width=256)), torch.randn(512, 16)
expected = model(x)
if not os.fork():
    signal.alarm(60)
    torch.set_num_threads(1)
    os._exit(not torch.allclose(model(x), expected, atol=1e-4))
print(os.wait()[1])
"""
    assert small.python(code).strip() == "0"


class Branching(nn.Module):
    def __init__(self, rule="long"):
        super().__init__()
        self.layer, self.rule = nn.Linear(16, 1024), rule

    def forward(self, x):
        length = x.shape[1]
        if length > 16 if self.rule == "long" else length % 2 if self.rule == "odd" else length == 1:
            x = -x
        return self.layer(x).mean(1)


def sequences():
    return {name: list(torch.randn(2, 4, 12, 16)) for name in ("calibration", "validation", "holdout")}


@pytest.mark.parametrize(("rule", "other"), [("long", 17), ("odd", 9), ("one", 1)])
def test_an_onnx_file_refuses_a_length_at_which_the_model_takes_another_branch(rule, other):
    model = Branching(rule)
    exported, good, bad = served(model, sequences()["calibration"]), torch.randn(1, 6, 16), torch.randn(3, other, 16)
    session = onnxruntime.InferenceSession("saved/model.onnx")
    assert relative_error(exported(good), model(good)) < 0.05 and session.run(None, {"x": good.numpy()})
    with pytest.raises(autoq.InputError, match="not exported for this input"):
        exported(bad)
    with pytest.raises(Exception, match="exported only for"):
        session.run(None, {"x": bad.numpy()})
    assert json.loads(session.get_modelmeta().custom_metadata_map["autoq.shape_bounds"])["conditions"]


def test_torchs_formats_refuse_it_too_and_the_report_gives_the_bound():
    factories = {"model": {"factory": f"{__file__}:Branching"}, "data": {"factory": f"{__file__}:sequences"}}
    config = small.write_config(".", **factories, runtime="onnxruntime", search={"trials": 2})
    assert "length <= 16" in small.cli_json("tune", config)["shape_bounds"]
    for kind, opened in (
        ("torchscript", torch.jit.load),
        ("torch.export", lambda file: torch.export.load(file).module()),
    ):
        assert "length <= 16" in small.cli_json("export", "out", "--format", kind, "-o", "file.pt2")["summary"]
        model = opened("file.pt2")
        assert model(torch.randn(3, 5, 16)).shape == (3, 1024)
        with pytest.raises(Exception, match="16"):
            model(torch.randn(3, 17, 16))


def test_an_image_of_another_size_is_taken_and_the_axes_have_names():
    exported, x = served(model := small.resnet(), small.pictures()["calibration"]), torch.randn(1, 3, 20, 15)
    assert relative_error(exported(x), model(x)) < 0.1
    axes = onnx.load("saved/model.onnx").graph.input[0].type.tensor_type.shape.dim
    assert [axis.dim_param or axis.dim_value for axis in axes] == ["batch", 3, "height", "width"]


@pytest.mark.parametrize("runtime", ["onnxruntime", "openvino"])
def test_ids_and_masks_of_other_types_are_taken(runtime):
    model, batch = served(small.bert(), [small.tokens(4, 8)], runtime), small.tokens(2, 5)
    other = {"input_ids": batch["input_ids"].int(), "attention_mask": batch["attention_mask"].bool()}
    assert model(**other).logits.equal(model(**batch).logits)
    with pytest.raises(TypeError, match="input_ids must be int64"):
        model(**batch | {"input_ids": batch["input_ids"] + 0.5})
