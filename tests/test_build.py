"""The engine goes into the wheel, and a wheel is built without it where there is no compiler."""

import os
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest
from small import ROOT

from autoq.quant.kernels.engine import engine


@pytest.mark.parametrize("compiler", [True, False])
def test_a_wheel(compiler):
    for name in "autoq", "strategies":
        shutil.copytree(ROOT / name, name, ignore=shutil.ignore_patterns("*.so", "__pycache__"))
    for name in "setup.py", "pyproject.toml", "README.md", "MANIFEST.in":
        shutil.copy(ROOT / name, name)
    Path("autoq/engine/native/c/engine.h").write_text("")  # what is in the libraries is tested elsewhere
    environment = os.environ | ({} if compiler else {"CC": "false"})
    subprocess.run([sys.executable, "-m", "build", "--no-isolation"], check=True, capture_output=True, env=environment)
    names = zipfile.ZipFile(next(Path("dist").glob("*.whl"))).namelist()
    assert {path.relative_to(ROOT).as_posix() for path in ROOT.glob("autoq/**/*.py")} <= set(names)
    assert not engine() or (f"autoq/engine/native/_{engine().name}.abi3.so" in names) == compiler
