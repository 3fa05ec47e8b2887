"""Where a plan runs."""

import importlib
from importlib.util import find_spec

from autoq.errors import InputError, nearest
from autoq.runtimes.base import Runtime

# Each runtime's module and class, and the packages that must be there before the module is imported.
RUNTIMES = {
    "torch": ("eager", "Torch", ()),
    "onnxruntime": ("onnx.runtimes", "OnnxRuntime", ("onnx", "onnxscript", "onnxruntime")),
    "openvino": ("onnx.runtimes", "OpenVino", ("onnx", "onnxscript", "openvino")),
}


def installed() -> list[str]:
    return [name for name, (_, _, packages) in RUNTIMES.items() if all(map(find_spec, packages))]


def advice() -> str:
    """For a machine on which the torch runtime is slow."""
    how = "" if "onnxruntime" in installed() else ', with autoq\'s "onnxruntime" extra'
    return f"runtime: onnxruntime has its own int8 kernels for x86 and Arm{how}."


def names_for(setting: str) -> list[str]:
    if setting == "auto":
        return installed()
    if setting not in RUNTIMES:
        raise InputError(f'runtime: "{setting}" is unknown{nearest(setting, [*RUNTIMES, "auto"])}')
    if setting not in installed():
        raise InputError(f'runtime: {setting} is not installed; install autoq with its "{setting}" extra')
    return [setting]


def runtime_class(name: str) -> type[Runtime]:
    module, cls, _ = RUNTIMES[name]
    return getattr(importlib.import_module(f"{__name__}.{module}"), cls)
