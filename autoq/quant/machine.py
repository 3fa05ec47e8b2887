"""What this CPU is and has."""

import ctypes
import platform
from functools import cache
from typing import Any

import torch

_FEATURES = (
    "avx2",
    "avx512_f",
    "avx_vnni",
    "avx512_vnni",
    "avx512_bf16",
    "amx_int8",
    "amx_bf16",
    "dot",
    "i8mm",
    "bf16",
)


def has(feature: str) -> bool:
    return bool(torch.cpu.get_capabilities().get(feature))


def has_bf16() -> bool:
    """Without hardware for it, bf16 is several times slower than float."""
    return has("avx512_bf16") or has("amx_bf16") or has("bf16")


@cache
def cpu() -> str:
    """The CPU's name and the features that decide which kernels are fast."""
    name = torch.cpu.get_capabilities().get("cpu_name") or platform.machine()
    return f"{name} ({', '.join(filter(has, _FEATURES)) or platform.machine()})"


def release_free_memory() -> None:
    """glibc keeps what is freed, unless it is asked to give that back."""
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)


def describe() -> dict[str, Any]:
    return {
        "cpu": cpu(),
        "system": platform.system(),
        "python": platform.python_version(),
        "torch": str(torch.__version__),
    }
