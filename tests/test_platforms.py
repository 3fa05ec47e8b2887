"""Machines and consoles that lack something."""

import os
import subprocess
import sys

import pytest
import small
import torch
from quant.native.engines import using

from autoq.engine.native.instruction_sets import INSTRUCTION_SETS
from autoq.quant import machine


@pytest.mark.skipif(not hasattr(torch.cpu, "get_capabilities"), reason="this torch has nothing to compare with")
def test_the_cpus_features_are_known_without_torch():
    names = {*machine._FEATURES, *(name for own in INSTRUCTION_SETS.values() for name in own.features)}
    assert {name for name in names if machine.found_without_torch().get(name)} == set(filter(machine.has, names))


@pytest.mark.filterwarnings("ignore")
def test_a_machine_with_no_fast_kernel_is_told_what_would_do():
    with using(None), torch.backends.mkldnn.flags(enabled=False):
        notes = small.tuner(trials=2).tune().notes
    assert "no fast int8 kernel" in notes[0] and "runtime: onnxruntime" in notes[0]


def test_output_survives_a_console_that_is_not_utf8():
    command = [sys.executable, "-m", "autoq", "tune", small.write_config(".", search={"trials": 2})]
    done = subprocess.run(
        command, capture_output=True, env=os.environ | {"PYTHONIOENCODING": "ascii", "FORCE_COLOR": "1"}
    )
    assert done.returncode == 0 and b"the speed of eager float" in done.stdout, done.stderr
