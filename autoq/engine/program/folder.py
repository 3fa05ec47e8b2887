"""The folder of an export: the file, and a runtime for it in Python and in C. Nothing is compiled to make it."""

import shutil
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from autoq.engine.native import autoq_runtime
from autoq.engine.native.instruction_sets import SOURCES, sets_of
from autoq.engine.native.library import Library, Unavailable, installed_path
from autoq.engine.program.file import NO_GENERATION, Branch, Generation, NotExportable, write_file

__all__ = ["FILE", "Branch", "NotExportable", "opened", "write_folder"]

FILE = "model.autoq"


def _installed(name: str) -> Path:
    try:
        return installed_path(name)
    except Unavailable as why:
        raise NotExportable(f"an export needs autoq's library {name}, but {why}") from None


def _built_sets() -> list[str]:
    """A compiler that does not know a set leaves it out, and the next best then runs."""
    return [name for name in sets_of() if SOURCES.with_name(f"_{name}.abi3.so").exists()]


def _packers(source: Library) -> list[Library]:
    """For the set that every CPU of the platform has, the fastest one, and that of this machine."""
    fastest, *_, base = sets_of()
    packers = {base: Library(base, _installed(base)), source.name: source}
    if fastest not in packers and fastest in _built_sets():
        packers[fastest] = Library(fastest, _installed(f"{fastest}_packer"), packing_only=True)
    if any(packer.build != source.build for packer in packers.values()):
        raise NotExportable("autoq's libraries were built from different sources; install autoq again")
    return list(packers.values())


def write_folder(
    folder: Path,
    branches: Sequence[Branch],
    input_names: Sequence[str],
    output_names: Sequence[str],
    packed_by: str,
    notes: str = "",
    generation: Generation | str = NO_GENERATION,
) -> None:
    """Into an empty folder. The branches are tried in turn, and their weights are packed for the set `packed_by`."""
    libraries = {"libautoq.so": _installed("runtime")}
    libraries |= {f"libautoq_{name}.so": _installed(name) for name in _built_sets()}
    source = Library(packed_by, _installed(packed_by))
    with open(folder / FILE, "xb") as file:
        write_file(file, branches, input_names, output_names, source, _packers(source), notes, generation)
    try:
        opened(folder).close()
    except autoq_runtime.Error as error:
        raise NotExportable(f"the runtime refuses its programs ({error})") from None

    for name in "autoq_runtime", "lib", "include":
        (folder / name).mkdir()
    shutil.copyfile(autoq_runtime.__file__, folder / "autoq_runtime/__init__.py")
    shutil.copyfile(SOURCES / "runtime/autoq.h", folder / "include/autoq.h")
    for name, path in libraries.items():
        shutil.copy(path, folder / "autoq_runtime" / name)  # so that either can be shipped without the other
        shutil.copy(path, folder / "lib" / name)


def opened(folder: Path, threads: int | None = None, **options: Any) -> autoq_runtime.Model:
    """On the libraries that are installed with autoq, so that no code from the folder runs."""
    return autoq_runtime.load(folder, threads, library=_installed("runtime"), **options)
