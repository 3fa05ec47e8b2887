"""A program is plain data, and the engine needs no torch."""

import pickle
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from engine.graphs import WIDTH, Sketch, float_layer
from small import ROOT

from autoq.engine.passes import optimized
from autoq.engine.passes.target import Target
from autoq.engine.program.program import assemble
from autoq.quant.kernels.engine import engine

pytestmark = pytest.mark.skipif(engine() is None, reason="no engine")

# autoq's own __init__ imports torch, so the package is set up without it.
WITH_NUMPY_ALONE = """
import pickle, sys, types
import numpy as np
sys.modules["torch"] = None
sys.modules["autoq"] = types.ModuleType("autoq")
sys.modules["autoq"].__path__ = [sys.argv[1]]
import autoq.engine.passes
from autoq.engine.native.jobs import Declarations
from autoq.engine.native.library import Library
from autoq.engine.program.block import block_of
from autoq.engine.program.runner import ARENA_BYTES, Runner

with open("stored", "rb") as file:
    program, weights, x = pickle.load(file)
library = Library.installed(sys.argv[2])
block = block_of(*program.native_calls, program.symbol_count, Declarations(library))
runner = Runner(library, block, [weights[weight.name].ctypes.data for weight in block.weights])
arena, y = np.empty(runner.bind(x.shape[:2])[ARENA_BYTES], np.uint8), np.empty_like(x)
runner.run([arena.ctypes.data, x.ctypes.data, y.ctypes.data])
np.save("y", y)
"""


def chain(count):
    sketch, names = Sketch(), [f"fc{number}" for number in range(count)]
    y = sketch.x
    for name in names:
        y = sketch.activate("tanh", sketch.apply("multiply", sketch.layer(name, y), 0.5))
    graph = optimized(sketch.graph(y), Target({name: float_layer(name) for name in names}))
    return assemble(graph, engine().declarations), names


def test_a_stored_program_runs_in_a_process_without_torch():
    (program, names), random = chain(2), np.random.default_rng(0)
    x = expected = random.standard_normal((3, 7, WIDTH), np.float32)
    weights = {}
    for name in names:
        weights[f"{name}.weight"] = random.standard_normal((WIDTH, WIDTH), np.float32)
        weights[f"{name}.bias"] = random.standard_normal(WIDTH, np.float32)
        expected = np.tanh(0.5 * (expected @ weights[f"{name}.weight"].T + weights[f"{name}.bias"]))
    Path("stored").write_bytes(pickle.dumps((program, weights, x)))
    subprocess.run([sys.executable, "-c", WITH_NUMPY_ALONE, str(ROOT / "autoq"), engine().name], check=True)
    np.testing.assert_allclose(np.load("y.npy"), expected, atol=1e-5)


def test_a_chain_of_any_length_needs_two_slots():
    (call,) = chain(6)[0].native_calls
    assert len(call.ops) == 12 and len(call.slots) == 2
