"""A tile is one file: nothing else in the engine knows its shape or its packing."""

import os
import subprocess
from pathlib import Path

import torch
from quant.native.engines import SOURCES

from autoq.engine.native.instruction_sets import FLAGS
from autoq.engine.native.library import Library
from autoq.measure.latency import threads
from autoq.quant.geometry import Geometry
from autoq.quant.kernels import engine
from autoq.quant.kernels.native import Native
from autoq.quant.kernels.portable import Portable
from autoq.quant.kernels.quantizer import QuantizedTensor

CASES = [
    (Geometry(70, 100), (1, 70)),
    (Geometry(128, 300), (53, 128)),
    (Geometry(5, 50, (3, 3), (1, 1), (1, 1), (1, 1), (1, 1)), (2, 9, 9, 5)),
    (Geometry(64, 100, weight_bits=4, weight_group=32), (21, 64)),
    (Geometry(64, 100, weight_bits=5, weight_group=32), (21, 64)),
]


def test_a_tile_of_another_shape_gives_the_same_sums(monkeypatch, tmp_path):
    source, built = Path(__file__).with_name("plain_target.c"), tmp_path / "plain.so"
    command = ["cc", *FLAGS, "-O0", "-shared", "-fPIC", "-I", SOURCES, source, "-o", built, "-lm"]
    subprocess.run(command, check=True, env=os.environ | {"LD_PRELOAD": ""})
    plain = engine.Engine(Library("plain", built))
    monkeypatch.setattr(engine, "load", lambda name: plain)
    kernel, reference = Native("plain"), Portable()
    for geometry, shape in CASES:
        weight = torch.randint(-127, 128, geometry.stored_shape).to(geometry.stored_dtype)
        groups, ones = 1 if geometry.dims else shape[0], torch.ones(geometry.outputs)
        zero = torch.randint(256, (groups,), dtype=torch.int32)
        x = QuantizedTensor(torch.randint(256, shape, dtype=torch.uint8), torch.ones(groups), zero)
        packed = kernel.pack(weight, geometry, 255)
        with threads(3):
            found = kernel.run(packed, x, ones, 0 * ones)
        assert found.equal(reference.run(reference.pack(weight, geometry, 255), x, ones, 0 * ones))
        assert kernel.unpack(packed).equal(weight)
