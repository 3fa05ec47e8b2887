"""Builds the engine, once for each instruction set, and its runtime. Where that fails, autoq installs without it."""

import os
import re
import runpy
import sysconfig
from pathlib import Path

from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext

HOME = Path("autoq/engine/native")
buildable = runpy.run_path(str(HOME / "instruction_sets.py"))["buildable"]


def architectures() -> list[str]:
    """Those that macOS's `-arch` flags ask for. A universal2 Python asks for two."""
    flags = os.environ.get("ARCHFLAGS") or f"{sysconfig.get_config_var('CFLAGS')} {os.environ.get('CFLAGS', '')}"
    return sorted(set(re.findall(r"(?<!\S)-arch\s+(\S+)", flags)))


def without_architectures(command: list[str]) -> list[str]:
    kept = list(command)
    while "-arch" in kept:
        place = kept.index("-arch")
        del kept[place : place + 2]
    return kept


class BuildEachForItsArchitecture(build_ext):
    """No instruction set compiles for two architectures, so each library has only its own `-arch`."""

    def build_extensions(self) -> None:
        self.compiler.compiler_so = without_architectures(self.compiler.compiler_so)
        linker = without_architectures(self.compiler.linker_so)
        # An export takes the libraries to other machines, where this Python's folders mean nothing.
        self.compiler.linker_so = [word for word in linker if not re.match(r"-Wl,-rpath[,=]", word)]
        super().build_extensions()


def libraries(architecture: str | None) -> list[Extension]:
    """None stands for this machine's."""
    arch_flags = ["-arch", architecture] if architecture else []
    return [
        Extension(
            f"autoq.engine.native._{name}",
            [str(HOME / "c" / source)],
            depends=sorted(map(str, HOME.glob("c/**/*.h"))),
            extra_compile_args=[*flags, *arch_flags],
            extra_link_args=arch_flags,
            libraries=["dl", "pthread"] if name == "runtime" else ["m"],
            optional=True,
            py_limited_api=True,  # these are plain libraries, which any Python loads through ctypes
        )
        for name, (source, flags) in buildable(architecture).items()
    ]


setup(
    ext_modules=[library for architecture in architectures() or [None] for library in libraries(architecture)],
    cmdclass={"build_ext": BuildEachForItsArchitecture},
    options={"build_ext": {"parallel": 2}, "bdist_wheel": {"py_limited_api": "cp311"}},
)
