"""What the C is compiled for. setup.py and make read this file by itself, so it imports nothing of autoq."""

import platform
import sys
from pathlib import Path
from typing import NamedTuple

FLAGS = ["-O3", "-g0", "-fno-strict-aliasing", "-fno-math-errno", "-ffp-contract=off", "-fvisibility=hidden"]


class InstructionSet(NamedTuple):
    machines: tuple[str, ...]
    features: dict[str, str]  # by torch's name for each, the compiler's

    @property
    def flags(self) -> list[str]:
        if self.machines == _ARM:
            return ["+".join(["-march=armv8.2-a", *self.features.values()])]
        return [f"-m{name}" for name in self.features.values()]


_X86, _ARM = ("x86_64", "amd64"), ("aarch64", "arm64")
_AVX2 = {"avx2": "avx2", "fma3": "fma"}
_AVX512 = _AVX2 | {f"avx512_{part}": f"avx512{part}" for part in ("f", "bw", "dq", "vl")}

# The fastest first. Each has a C file of its name.
INSTRUCTION_SETS = {
    "avx512_vnni": InstructionSet(_X86, _AVX512 | {"avx512_vnni": "avx512vnni"}),
    "avx_vnni": InstructionSet(_X86, _AVX2 | {"avx_vnni": "avxvnni"}),
    "avx512": InstructionSet(_X86, _AVX512),
    "avx2": InstructionSet(_X86, _AVX2),
    "neon_i8mm": InstructionSet(_ARM, {"dot": "dotprod", "i8mm": "i8mm"}),
    "neon_dot": InstructionSet(_ARM, {"dot": "dotprod"}),
}


def buildable(machine: str | None = None) -> dict[str, list[str]]:
    """For that kind of machine or this one, each with the compiler's flags. Microsoft's has no vector types."""
    here = machine or (platform.machine().lower() if platform.system() != "Windows" else None)
    return {name: [*FLAGS, *own.flags] for name, own in INSTRUCTION_SETS.items() if here in own.machines}


if __name__ == "__main__":
    for name, flags in buildable(*sys.argv[1:]).items():
        print(Path(__file__).parent / "c" / f"{name}.c", *flags)
