"""Builds the engine, once for each instruction set. Where that fails, autoq installs without it."""

import runpy
from pathlib import Path

from setuptools import Extension, setup

HOME = Path("autoq/engine/native")
SETS = runpy.run_path(str(HOME / "instruction_sets.py"))

setup(
    ext_modules=[
        Extension(
            f"autoq.engine.native._{name}",
            [str(HOME / "c/targets" / f"{name}.c")],
            depends=sorted(map(str, HOME.glob("c/**/*.h"))),
            extra_compile_args=flags,
            libraries=["m"],
            optional=True,
            py_limited_api=True,  # these are plain libraries, which any Python loads through ctypes
        )
        for name, flags in SETS["buildable"]().items()
    ],
    options={"build_ext": {"parallel": 2}, "bdist_wheel": {"py_limited_api": "cp311"}},
)
