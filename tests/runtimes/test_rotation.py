"""A rotated layer gives the same outputs in each exported form."""

import pytest
import torch
from runtimes.test_engine import assert_same, exported
from runtimes.test_rounding import started
from runtimes.test_runtimes import ONNX
from torch import nn

import autoq
from autoq.models.batches import relative_error
from autoq.models.caller import Caller
from autoq.quant.builder import Builder
from autoq.quant.kernels.engine import engine

pytestmark = [pytest.mark.filterwarnings("ignore"), pytest.mark.usefixtures("untimed")]


@pytest.mark.skipif(engine() is None, reason="no engine")
def test_an_exported_engine_rotates():
    model = autoq.quantize(nn.Sequential(nn.LayerNorm(96), nn.Linear(96, 8)).eval(), autoq.Choice(rotate=True))
    served, _ = exported(model, torch.randn(3, 96), torch.randn(5, 96))
    assert_same(served, model, torch.randn(4, 96))


@torch.no_grad()
def test_onnx_rotates():
    builder, x = Builder(nn.Sequential(nn.Linear(96, 32)).eval(), Caller()), torch.randn(2, 5, 96)
    builder.calibrate([x], [])
    for name in ONNX:
        runtime = started(name, builder, [x])
        for bits in 8, 4:
            plan = builder.expand(autoq.Choice(rotate=True, reduce_range="weights", weight_bits=bits))
            if runtime.offers(builder.layers["0"], plan["0"]):
                assert relative_error(runtime.build(plan)(x), builder.build(plan, fuse=False)(x)) < 0.01, (name, bits)
