"""A module that runs an ONNX graph on ONNX Runtime or OpenVINO, called like the model that it came from."""

import sys
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cache
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from autoq.errors import InputError
from autoq.quant import machine
from autoq.quant.builder import Record, Rewrites
from autoq.quant.choice import INT8_MODES, Plan
from autoq.quant.storage.sources import require

Session = Callable[[dict[str, np.ndarray]], list[np.ndarray]]


def _onnxruntime(graph: bytes, threads: int, bf16: bool) -> Session:
    ort = require("onnxruntime", "onnxruntime")
    ort.disable_telemetry_events()
    options = ort.SessionOptions()
    options.intra_op_num_threads = threads
    options.log_severity_level = 3
    # Otherwise idle threads spin on after a call, at the cost of whatever runs next.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    session = ort.InferenceSession(graph, options, providers=["CPUExecutionProvider"])
    names = [entry.name for entry in session.get_inputs()]
    return lambda inputs: session.run(None, {name: inputs[name] for name in names})


def import_openvino() -> Any:
    """Importing OpenVINO reports usage unless its telemetry package is absent, so that is hidden meanwhile."""
    hide = "openvino_telemetry" not in sys.modules
    if hide:
        sys.modules["openvino_telemetry"] = None  # type: ignore[assignment]
    try:
        return require("openvino", "openvino")
    finally:
        if hide:
            del sys.modules["openvino_telemetry"]


def _openvino(graph: bytes, threads: int, bf16: bool) -> Session:
    core = import_openvino().Core()
    settings = {
        "PERFORMANCE_HINT": "LATENCY",
        "INFERENCE_NUM_THREADS": threads,
        "ENABLE_HYPER_THREADING": True,
        "ENABLE_CPU_PINNING": False,
        "INFERENCE_PRECISION_HINT": "bf16" if bf16 else "f32",
    }
    compiled = core.compile_model(core.read_model(graph), "CPU", settings)
    request = compiled.create_infer_request()
    ports = [port.get_names() for port in compiled.inputs]
    return lambda inputs: list(
        request.infer([next(inputs[n] for n in names if n in inputs) for names in ports], share_inputs=True).values()
    )


SESSIONS: dict[str, Callable[[bytes, int, bool], Session]] = {"onnxruntime": _onnxruntime, "openvino": _openvino}


@cache
def saturates() -> bool:
    """These runtimes add pairs of products in 16 bits on x86 without VNNI, and offer no exact path."""
    return machine.has("sse2") and not (machine.has("avx_vnni") or machine.has("avx512_vnni"))


@dataclass(frozen=True)
class Signature:
    inputs: list[str]  # the graph's, in the order of the model's parameters
    outputs: Any  # the model's output, with each tensor replaced by its place among the graph's outputs


class Outputs(dict[str, Any]):
    """Named outputs, readable by key, attribute or position, as those of transformers are."""

    def __getattr__(self, name: str) -> Any:
        if name not in self:
            raise AttributeError(name)
        return self[name]

    def __getitem__(self, key: Any) -> Any:
        return super().__getitem__(key) if isinstance(key, str) else list(self.values())[key]


def _rebuild(layout: Any, tensors: list[Tensor]) -> Any:
    if isinstance(layout, dict):
        return Outputs({key: _rebuild(item, tensors) for key, item in layout.items()})
    if isinstance(layout, list):
        return tuple(_rebuild(item, tensors) for item in layout)
    return None if layout is None else tensors[layout]


class OnnxModel(nn.Module):
    def __init__(self, graph: bytes, runtime: str, signature: Signature, record: Record) -> None:
        super().__init__()
        self.graph, self.runtime, self.signature, self._autoq = graph, runtime, signature, record
        self._session: tuple[int, Session] | None = None
        self.eval()

    @classmethod
    def from_manifest(cls, manifest: Mapping[str, Any], graph: bytes) -> "OnnxModel":
        plan = Plan.from_dict(manifest["plan"])
        full = [name for name, choice in plan.items() if choice.mode in INT8_MODES and not choice.reduce_range]
        if saturates() and (full or plan.options.get("int8_attention")) and manifest["machine"]["cpu"] != machine.cpu():
            raise InputError(
                f"this model uses full-range int8, which {manifest['runtime']} would saturate on a CPU without VNNI; "
                "tune it on this machine, or with reduce_range: weights"
            )
        record = Record(plan, Rewrites(), {}, manifest["source"], manifest.get("evidence"))
        return cls(graph, manifest["runtime"], Signature(**manifest["signature"]), record)

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"_session": None}

    def forward(self, *args: Tensor, **kwargs: Tensor) -> Any:
        given = dict(zip(self.signature.inputs, args, strict=False)) | kwargs
        if given.keys() != set(self.signature.inputs) or len(args) > len(given):
            raise TypeError(f"this model takes exactly {', '.join(self.signature.inputs)}")
        threads = torch.get_num_threads()
        if self._session is None or self._session[0] != threads:
            bf16 = self._autoq.plan.options.get("bf16_rest", False)
            self._session = threads, SESSIONS[self.runtime](self.graph, threads, bf16)
        arrays = self._session[1]({name: tensor.detach().contiguous().numpy() for name, tensor in given.items()})
        return _rebuild(self.signature.outputs, [torch.from_numpy(array) for array in arrays])
