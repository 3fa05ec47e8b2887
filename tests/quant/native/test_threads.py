"""The engine has no threads of its own."""

import sys
from pathlib import Path

import pytest
import small
import torch

from autoq.measure.latency import threads
from autoq.quant.kernels import engine

COUNT_NEW_THREADS = """
import os, torch
from autoq.quant.kernels import engine
from autoq.quant.kernels.quantizer import Quantizer
torch.set_num_threads(2)
x = torch.randn(512, 512).exp()  # which starts torch's pool
before = len(os.listdir("/proc/self/task"))
Quantizer(255)(x)
print(engine.shares_threads(), len(os.listdir("/proc/self/task")) - before)
"""

pytestmark = pytest.mark.skipif(sys.platform != "linux" or not engine.engine(), reason="needs the engine on Linux")


def test_it_follows_torch_to_a_preloaded_openmp_runtime(tmp_path):
    """A copy of torch's own runtime under another name stands for Intel's."""
    mapped = {Path(line.split()[-1]) for line in Path("/proc/self/maps").read_text().splitlines() if "libgomp" in line}
    home = Path(torch.__file__).resolve().parent
    if not (linked := next((path for path in mapped if path.is_relative_to(home)), None)):
        pytest.skip("this torch does not bring GNU's runtime")
    name = linked.name.encode()
    other = tmp_path / "other.so"
    other.write_bytes(linked.read_bytes().replace(name, name.replace(b"gomp", b"comp")))
    assert small.python(COUNT_NEW_THREADS, LD_PRELOAD=str(other), OMP_NUM_THREADS="2").split() == ["True", "0"]


def test_finding_the_runtime_leaves_torchs_thread_count_alone():
    with threads(3):
        assert engine.openmp.__wrapped__() == engine.openmp()
        assert torch.get_num_threads() == 3
