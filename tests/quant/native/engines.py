"""The engine for each instruction set, whatever this CPU has.

Where the CPU lacks one, its source is compiled for AVX2: the same vectors and tiles, with plain C for what is missing.
With CC set, every one is compiled afresh by that compiler, and with SANITIZE, under AddressSanitizer.
NO_STAND_INS leaves out those that the CPU lacks.
"""

import hashlib
import os
import subprocess
from contextlib import contextmanager
from pathlib import Path

import pytest
from filelock import FileLock

from autoq.engine.native import library
from autoq.engine.native.instruction_sets import FLAGS, INSTRUCTION_SETS
from autoq.quant.kernels import engine
from autoq.quant.kernels.registry import KERNELS

ROOT = Path(__file__).parents[3]
SOURCES = Path(library.__file__).with_name("c")
_installed = engine.load
_SANITIZING = ["-g", "-fsanitize=address,undefined", "-fno-sanitize-recover=all"]


def _compiled(name):
    flags = [*FLAGS, *INSTRUCTION_SETS[name if engine.suits(name) else "avx2"].flags, "-Wno-psabi"]
    flags += [] if "CC" in os.environ and engine.suits(name) else ["-O1"]
    flags += _SANITIZING * ("SANITIZE" in os.environ)
    key = hashlib.sha256(
        b"".join(map(Path.read_bytes, sorted(SOURCES.rglob("*.[ch]")))) + repr([flags, os.environ.get("CC")]).encode()
    )
    built = ROOT / "build/engines" / f"{name}-{key.hexdigest()[:12]}.so"
    built.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(built.with_suffix(".lock")):
        if not built.exists():
            source = SOURCES / f"targets/{name}.c"
            command = [os.environ.get("CC", "cc"), *flags, "-shared", "-fPIC", source, "-o", built]
            subprocess.run([*command, "-lm"], check=True, env=os.environ | {"LD_PRELOAD": ""})
    return engine.Engine(library.Library(name, built))


@contextmanager
def using(name):
    """Makes it the only one. None stands for an install without any."""
    if name and not (engine.suits(name) or engine.suits("avx2")):
        pytest.skip("this CPU has neither it nor AVX2")
    if name and "NO_STAND_INS" in os.environ and not engine.suits(name):
        pytest.skip("this CPU lacks it")
    installed = name is None or (engine.suits(name) and not {"SANITIZE", "CC"} & os.environ.keys())
    own = name and (_installed(name) if installed else _compiled(name))
    assert not isinstance(own, str), own
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(engine, "load", lambda asked: own if asked == name else "it was not built")
        engine.engine.cache_clear()
        assert not name or (KERNELS[name].is_fast() and not KERNELS[name].why_missing())
        yield own
    engine.engine.cache_clear()
