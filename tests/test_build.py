"""The engine goes into the wheel, and a wheel is built without it where there is no compiler."""

import os
import re
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest
from small import ROOT

from autoq.engine.native.instruction_sets import INSTRUCTION_SETS, buildable


@pytest.fixture
def sources():
    for name in "autoq", "strategies":
        shutil.copytree(ROOT / name, name, ignore=shutil.ignore_patterns("*.so", "__pycache__"))
    for name in "setup.py", "pyproject.toml", "README.md", "MANIFEST.in":
        shutil.copy(ROOT / name, name)
    for source in Path("autoq/engine/native/c").rglob("*.c"):
        source.write_text("")  # what is in the libraries is tested elsewhere


@pytest.mark.parametrize("compiler", [True, False])
def test_a_wheel(sources, compiler):
    """It is built from the source distribution, which must therefore hold the same files."""
    environment = os.environ | ({} if compiler else {"CC": "false"})
    subprocess.run([sys.executable, "-m", "build", "--no-isolation"], check=True, capture_output=True, env=environment)
    names = zipfile.ZipFile(next(Path("dist").glob("*.whl"))).namelist()
    files = [*ROOT.glob("autoq/**/*.py"), *ROOT.glob("autoq/**/*.[ch]")]
    assert {path.relative_to(ROOT).as_posix() for path in files} <= set(names)
    assert all((f"autoq/engine/native/_{name}.abi3.so" in names) == compiler for name in buildable())


def test_with_a_universal_pythons_flags_each_library_is_built_for_its_own_architecture(sources):
    compiler = Path("compiler").absolute()
    compiler.write_text(f'#!/bin/sh\necho "$@" >> {compiler}.log\n')
    compiler.chmod(0o755)
    both = "-arch arm64 -arch x86_64"
    environment = os.environ | {"CC": str(compiler), "LDSHARED": f"{compiler} {both}", "CFLAGS": both}
    subprocess.run([sys.executable, "setup.py", "build_ext"], check=True, capture_output=True, env=environment)
    commands = Path("compiler.log").read_text().splitlines()
    for name in INSTRUCTION_SETS:
        compile_and_link = [command for command in commands if f"/{name}.o" in command]
        architecture = "arm64" if name.startswith("neon") else "x86_64"
        assert [re.findall(r"-arch (\S+)", command) for command in compile_and_link] == [[architecture]] * 2
