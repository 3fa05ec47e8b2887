"""A plan is as accurate in ONNX as on torch, and an export that fails says where."""

from pathlib import Path

import pytest
import torch
from runtimes.test_runtimes import ONNX, operators
from torch import nn

import autoq
from autoq import runtimes
from autoq.models.batches import relative_error
from autoq.models.caller import Caller
from autoq.problem import Problem, Terms
from autoq.quant.builder import Builder
from autoq.report.exports import Export, write_export
from autoq.search.setup import Setup

pytestmark = pytest.mark.filterwarnings("ignore")
STATIC = autoq.Choice("static", "minmax", reduce_range="weights", per_channel=True)
BY_CHANNEL = autoq.Choice("static", "minmax", reduce_range="weights", per_channel="inputs")


def uneven_block():
    """A 1×1 and a 3×3 convolution with channels a thousand times apart, which a depthwise layer then evens out."""
    torch.manual_seed(0)
    layers, scale = [], torch.logspace(-1, 2, 16).view(-1, 1, 1, 1)
    for size, stride, activation in (1, 2, nn.LeakyReLU()), (3, 1, nn.ReLU()):
        wide, depthwise = nn.Conv2d(16, 16, size, stride, bias=False), nn.Conv2d(16, 16, 3, padding=1, groups=16)
        wide.weight.data *= scale
        depthwise.weight.data /= scale
        layers += [wide, activation, depthwise]
    return nn.Sequential(*layers, nn.ReLU6(), nn.Conv2d(16, 8, 1)).eval()


def started(runtime, builder, batches):
    found = runtimes.runtime_class(runtime)(builder)
    with torch.no_grad():
        found.start(batches, batches[0])
    return found


@pytest.fixture(scope="module")
def block():
    builder, batches = Builder(uneven_block(), Caller()), [torch.randn(8, 16, 12, 12) for _ in range(2)]
    builder.calibrate(batches, ["minmax"])
    return builder, {name: started(name, builder, batches) for name in ONNX}, batches[0]


def plan_with(builder, depthwise, **options):
    return autoq.Plan(builder.expand({"": STATIC, "2": depthwise, "5": depthwise}), options)


@torch.no_grad()
@pytest.mark.parametrize("runtime", ONNX)
@pytest.mark.parametrize("depthwise", [autoq.Choice("skip"), BY_CHANNEL], ids=["float", "by channel"])
def test_uneven_channels_are_not_rounded_on_one_grid(block, runtime, depthwise):
    builder, started, x = block
    plan, exact = plan_with(builder, depthwise), builder.float_model(x)
    on_torch = builder.build(plan, fuse=False)(x)
    assert relative_error(started[runtime].build(plan)(x), on_torch) < relative_error(on_torch, exact) < 0.02


@torch.no_grad()
def test_rounding_every_output_is_a_switch(block):
    builder, started, x = block
    plan, found = plan_with(builder, autoq.Choice("skip"), int8_outputs=True), started["onnxruntime"]
    assert found.options["int8_outputs"] is False
    assert relative_error(found.build(plan)(x), builder.float_model(x)) > 0.05


@pytest.mark.parametrize(("runtime", "in_integers"), [("onnxruntime", 4), ("openvino", 5)])
def test_only_a_wide_kernel_that_must_write_float_leaves_the_integer_kernels(block, runtime, in_integers):
    builder, started, _ = block
    kinds = operators(runtime, started[runtime].build(plan_with(builder, BY_CHANNEL)).graph)
    assert kinds.count(True) == in_integers


def test_a_float_layer_between_int8_ones_keeps_its_float_weights(block):
    builder, started, _ = block
    plan = autoq.Plan(builder.expand({"": STATIC, "3": autoq.Choice("skip")}), {"int8_outputs": True})
    assert operators("onnxruntime", started["onnxruntime"].build(plan).graph) == [True, True, False, True, True]


@torch.no_grad()
def test_an_export_that_differs_from_the_plan_is_not_kept_and_names_the_layer(block, monkeypatch):
    builder, _, x = block
    setup = Setup(Problem(builder.untouched, ([x], [x], [x]), Terms()))
    setup.builder = builder  # whose float graph is exported already
    monkeypatch.setattr("autoq.runtimes.onnx.encoding._EXTRA_NOISE", 1e9)
    model = builder.build(plan_with(builder, autoq.Choice("skip")), fuse=False)
    with pytest.raises(autoq.InputError, match=r'nothing was kept. On the same input, layer "[03]"'):
        write_export(setup, Export(model, 1, None, "onnx", Path("model.onnx")))
    assert not Path("model.onnx").exists()


class Branching(nn.Module):
    def forward(self, x):
        return x if x.sum() > 0 else -x


class Unconvertible(nn.Module):
    def forward(self, x):
        return torch.special.bessel_j0(x)


class OtherWhenExported(nn.Module):
    def forward(self, x):
        return 2 * x if torch.compiler.is_exporting() else x


@pytest.mark.parametrize(
    ("odd", "message"),
    [(Branching, 'at "1.0"'), (Unconvertible, 'at "1.0"'), (OtherWhenExported, 'first in the input of layer "2"')],
)
def test_a_failed_export_names_the_module(odd, message):
    model = nn.Sequential(nn.Linear(4, 4), nn.Sequential(odd()), nn.Linear(4, 4)).eval()
    builder, batches = Builder(model, Caller()), [torch.randn(3, 4)]
    builder.calibrate(batches, [])
    with pytest.raises(autoq.InputError, match=message):
        started("onnxruntime", builder, batches)
