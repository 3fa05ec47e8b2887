"""What the C is compiled for. setup.py and make read this file by itself, so it imports nothing of autoq."""

import platform
from pathlib import Path
from typing import NamedTuple

FLAGS = ["-O3", "-g0", "-fno-strict-aliasing", "-fno-math-errno", "-ffp-contract=off", "-fvisibility=hidden"]


class InstructionSet(NamedTuple):
    machines: tuple[str, ...]
    features: dict[str, str]  # by torch's name for each, the compiler's flag

    @property
    def flags(self) -> list[str]:
        return list(self.features.values())


_X86 = ("x86_64", "amd64")
_AVX2 = {"avx2": "-mavx2", "fma3": "-mfma"}
_AVX512 = _AVX2 | {f"avx512_{part}": f"-mavx512{part}" for part in ("f", "bw", "dq", "vl")}

# The fastest first. Each has a C file of its name.
INSTRUCTION_SETS = {
    "avx512_vnni": InstructionSet(_X86, _AVX512 | {"avx512_vnni": "-mavx512vnni"}),
    "avx_vnni": InstructionSet(_X86, _AVX2 | {"avx_vnni": "-mavxvnni"}),
    "avx512": InstructionSet(_X86, _AVX512),
    "avx2": InstructionSet(_X86, _AVX2),
}


def buildable() -> dict[str, list[str]]:
    """On this machine, each with the compiler's flags."""
    here = platform.machine().lower() if platform.system() != "Windows" else None
    return {name: [*FLAGS, *own.flags] for name, own in INSTRUCTION_SETS.items() if here in own.machines}


if __name__ == "__main__":
    for name, flags in buildable().items():
        print(Path(__file__).parent / "c" / f"{name}.c", *flags)
