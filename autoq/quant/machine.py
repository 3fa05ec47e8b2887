"""What this CPU is and has."""

import ctypes
import importlib
import platform
import re
import subprocess
from collections.abc import Mapping
from functools import cache
from pathlib import Path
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
_LINUX_NAMES = ("avx_vnni", "avx512_bf16", "amx_int8", "amx_bf16")
_NUMPY_NAMES = {"sse2": "SSE2", "avx2": "AVX2", "fma3": "FMA3", "avx512_vnni": "AVX512VNNI", "dot": "ASIMDDP"}
_NUMPY_NAMES |= {f"avx512_{part}": f"AVX512{part.upper()}" for part in ("f", "bw", "dq", "vl")}
_HWCAP2 = 26


def _sysctl(name: str) -> str:
    return subprocess.run(["/usr/sbin/sysctl", "-n", name], capture_output=True, text=True).stdout.strip()


def found_without_torch() -> dict[str, Any]:
    """The older versions of torch do not tell."""
    known = importlib.import_module("numpy._core._multiarray_umath").__cpu_features__
    found: dict[str, Any] = {name: known.get(own, False) for name, own in _NUMPY_NAMES.items()}
    if platform.system() == "Darwin":
        found |= {name: _sysctl(f"hw.optional.arm.FEAT_{name.upper()}") == "1" for name in ("i8mm", "bf16")}
        found["cpu_name"] = _sysctl("machdep.cpu.brand_string")
    elif platform.system() == "Linux" and platform.machine() == "aarch64":
        bits = ctypes.CDLL(None).getauxval(_HWCAP2)
        found |= {"i8mm": bits >> 13 & 1, "bf16": bits >> 14 & 1}
    elif platform.system() == "Linux":
        lines = dict(re.findall(r"^(flags|model name)\s*: (.*)", Path("/proc/cpuinfo").read_text(), re.MULTILINE))
        found |= {name: name in lines.get("flags", "").split() for name in _LINUX_NAMES}
        found["cpu_name"] = lines.get("model name")
    return found


@cache
def _capabilities() -> Mapping[str, Any]:
    return getattr(torch.cpu, "get_capabilities", found_without_torch)()


def has(feature: str) -> bool:
    return bool(_capabilities().get(feature))


def has_bf16() -> bool:
    """Without hardware for it, bf16 is several times slower than float."""
    return has("avx512_bf16") or has("amx_bf16") or has("bf16")


@cache
def cpu() -> str:
    """The CPU's name and the features that decide which kernels are fast."""
    name = _capabilities().get("cpu_name") or platform.machine()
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
