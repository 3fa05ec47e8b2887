"""What no input's values reach is computed once, and again when a weight is written."""

import pytest
import torch
from quant.programs import Around, kinds_in, unfused
from torch import nn

import autoq
from autoq.capture import constants
from autoq.capture.native_step import NativeStep
from autoq.quant.kernels.engine import engine

pytestmark = pytest.mark.skipif(engine() is None, reason="no engine")


@pytest.fixture(autouse=True)
def _seeded_without_gradients():
    torch.manual_seed(0)
    with torch.no_grad():
        yield


@pytest.fixture
def native_runs(monkeypatch):
    """The operations of each native call that has run."""
    runs, run = [], NativeStep.__call__
    monkeypatch.setattr(NativeStep, "__call__", lambda step, *args: (runs.append(step._call.ops), run(step, *args)))
    return runs


def assert_right(model, x):
    torch.testing.assert_close(model(x), unfused(model, x), atol=1e-4, rtol=1e-4)


def with_positions():
    def run(self, x):
        return self.project(x) @ self.project(self.norm(self.positions.weight)).mT

    parts = {"project": nn.Linear(32, 32), "norm": nn.LayerNorm(32), "positions": nn.Embedding(64, 32)}
    return autoq.quantize(Around(run, **parts), autoq.Choice("weight_only"))


def with_angles():
    def run(self, x):
        angles = torch.arange(x.shape[1])[:, None] * self.rates
        return self.project(x) * angles.sin().mean(1, keepdim=True)

    model = Around(run, project=nn.Linear(32, 32), rates=nn.Parameter(torch.rand(2000)))
    return autoq.quantize(model, autoq.Choice("weight_only"))


def test_a_layer_on_weights_alone_leaves_the_program():
    model = with_positions()
    assert_right(model, torch.randn(2, 5, 32))
    assert kinds_in(model) == {"Linear": 1, "MatrixProduct": 1}
    assert len(model.forward.last.program.steps) <= 2  # the guards, and the native call


@pytest.mark.parametrize("name", ["norm.bias", "positions.scale", "project.qweight"])
def test_a_write_that_torch_does_not_see_takes_effect(name):
    model, x = with_positions(), torch.randn(2, 5, 32)
    with torch.inference_mode():
        before = model(x)
    program = model.forward.last
    model.state_dict(keep_vars=True)[name].data.numpy()[-1] += 3
    assert_right(model, x)
    assert not torch.allclose(model(x), before)
    assert model.forward.last is program


def test_an_output_of_weights_alone_is_the_callers_to_write():
    model = Around(lambda self, x: (self.project(x), self.gain.exp() * 2), project=nn.Linear(4, 4))
    model.gain = nn.Parameter(torch.randn(4))
    model, x = autoq.quantize(model, autoq.Choice("weight_only")), torch.randn(2, 4)
    model(x)[1].zero_()
    assert_right(model, x)


def test_what_comes_from_sizes_is_kept_for_each_until_a_weight_is_written(native_runs):
    model, short, long = with_angles(), torch.randn(2, 50, 32), torch.randn(3, 60, 32)

    def calls_for(x):
        native_runs.clear()
        found = model(x)
        calls = len(native_runs)
        torch.testing.assert_close(found, unfused(model, x), atol=1e-4, rtol=1e-4)
        return calls

    model(short)
    assert [calls_for(x) for x in (long, short, long, short[:2].repeat(2, 1, 1))] == [2, 1, 1, 1]
    model.rates.data[0] += 1
    assert [calls_for(x) for x in (long, long)] == [2, 1]


@pytest.mark.parametrize(("limit", "value"), [("_MOST_BYTES_BY_SIZES", 300), ("_MOST_SIZES", 1)])
def test_only_the_latest_sizes_are_kept(monkeypatch, native_runs, limit, value):
    monkeypatch.setattr(constants, limit, value)
    model, short, long = with_angles(), torch.randn(2, 50, 32), torch.randn(2, 60, 32)
    model(short)
    model(long)
    native_runs.clear()
    model(long)
    model(short)
    assert len(native_runs) == 3
