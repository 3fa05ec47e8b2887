"""Builds the engine, once for each instruction set. Where that fails, autoq installs without it."""

import os
import platform
import runpy
from pathlib import Path

from setuptools import Extension, setup

HOME = Path("autoq/quant/kernels/native")
SETS = runpy.run_path(str(HOME / "instruction_sets.py"))

setup(
    ext_modules=[
        Extension(
            f"autoq.quant.kernels.native._{name}",
            [str(HOME / "c" / f"{name}.c")],
            depends=sorted(map(str, HOME.glob("c/*.h"))),
            extra_compile_args=[*SETS["FLAGS"], *own.flags],
            libraries=["m"],
            optional="-Werror" not in os.environ.get("CFLAGS", ""),
            py_limited_api=True,  # these are plain libraries, which any Python loads through ctypes
        )
        for name, own in SETS["INSTRUCTION_SETS"].items()
        if platform.machine().lower() in own.machines and platform.system() != "Windows"
    ],
    options={"bdist_wheel": {"py_limited_api": "cp311"}},
)
