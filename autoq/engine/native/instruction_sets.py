"""What the C is compiled for. setup.py and make read this file by itself, so it imports nothing of autoq."""

import hashlib
import platform
import sys
from pathlib import Path
from typing import NamedTuple

SOURCES = Path(__file__).parent / "c"
FLAGS = ["-O3", "-g0", "-fno-strict-aliasing", "-fno-math-errno", "-ffp-contract=off", "-fvisibility=hidden"]
FLAGS += ["-Werror=implicit-function-declaration"]  # such as the check of a job that has none


class InstructionSet(NamedTuple):
    machines: tuple[str, ...]
    features: tuple[str, ...]  # that the CPU must have, by torch's names
    flags: tuple[str, ...]


class Build(NamedTuple):
    source: str  # in SOURCES
    flags: list[str]


_X86, _ARM = ("x86_64", "amd64"), ("aarch64", "arm64")
_AVX2, _AVX2_FLAGS = ("avx2", "fma3"), ("-mavx2", "-mfma")
_AVX512 = (*_AVX2, "avx512_f", "avx512_bw", "avx512_dq", "avx512_vl")
_AVX512_FLAGS = (*_AVX2_FLAGS, "-mavx512f", "-mavx512bw", "-mavx512dq", "-mavx512vl")

# The fastest first. Each has a C file of its name in c/targets.
INSTRUCTION_SETS = {
    "avx512_vnni": InstructionSet(_X86, (*_AVX512, "avx512_vnni"), (*_AVX512_FLAGS, "-mavx512vnni")),
    # GCC has -mavxvnni only from version 11. The one instruction is written in assembly, which needs no such flag.
    "avx_vnni": InstructionSet(_X86, (*_AVX2, "avx_vnni"), (*_AVX2_FLAGS, "-DHAS_AVX_VNNI")),
    "avx512": InstructionSet(_X86, _AVX512, _AVX512_FLAGS),
    "avx2": InstructionSet(_X86, _AVX2, _AVX2_FLAGS),
    "neon_i8mm": InstructionSet(_ARM, ("dot", "i8mm"), ("-march=armv8.2-a+dotprod+i8mm",)),
    "neon_dot": InstructionSet(_ARM, ("dot",), ("-march=armv8.2-a+dotprod",)),
}


def build_flag() -> str:
    """Gives the engine a hash of its sources, since a stored program's jobs and packed weights depend on them."""
    files = sorted(path for path in SOURCES.rglob("*.[ch]") if path.parent != SOURCES / "runtime")
    return f"-DENGINE_BUILD=0x{hashlib.sha256(b''.join(map(Path.read_bytes, files))).hexdigest()[:15]}"


def sets_of(machine: str | None = None) -> list[str]:
    """For that kind of machine or this one. The last runs wherever any does. Microsoft's compiler builds none."""
    if platform.system() == "Windows":
        return []
    machine = machine or platform.machine().lower()
    return [name for name, target in INSTRUCTION_SETS.items() if machine in target.machines]


def buildable(machine: str | None = None) -> dict[str, Build]:
    """The libraries: an engine for each instruction set, a packer for the fastest, and the runtime of an export."""
    if not (names := sets_of(machine)):
        return {}
    flags = [*FLAGS, build_flag()]
    builds = {name: Build(f"targets/{name}.c", [*flags, *INSTRUCTION_SETS[name].flags]) for name in names}
    fastest, base = names[0], names[-1]
    is_x86 = INSTRUCTION_SETS[base].machines == _X86
    # Arm's tiles assemble only with their own flags. Packing is plain C, in which -Og uses none of their instructions.
    packer_flags = [*flags, *INSTRUCTION_SETS[base if is_x86 else fastest].flags, "-Og", "-Wno-psabi"]
    builds[f"{fastest}_packer"] = Build(f"packers/{fastest}_packer.c", packer_flags)
    checksum = "-msse4.2" if is_x86 else "-march=armv8-a+crc"
    builds["runtime"] = Build("runtime/runtime.c", [*FLAGS, checksum, "-O2", "-pthread"])
    return builds


if __name__ == "__main__":
    for build in buildable(*sys.argv[1:]).values():
        print(SOURCES / build.source, *build.flags)
