"""A module that runs an ONNX graph on ONNX Runtime or OpenVINO, called like the model that it came from."""

import os
import re
import sys
import warnings
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import cache
from typing import Any

import numpy as np
import torch
from torch import Tensor

from autoq.errors import InputError, require
from autoq.quant import machine
from autoq.quant.builder import Record, Rewrites
from autoq.quant.choice import INT8_MODES, Plan
from autoq.runtimes.onnx.library_methods import LibraryMethods
from autoq.runtimes.onnx.shape_bounds import ShapeBounds

Session = Callable[[dict[str, np.ndarray]], list[np.ndarray]]

BAD_INDEX = "an index is outside the table"  # how the node is named that fails on one
_ORT_TYPES = {"float": "float32", "double": "float64"}


def _as(array: np.ndarray, dtype: Any, name: str) -> np.ndarray:
    """As torch would take it: in another width, or a mask of 0 and 1 in another type."""
    if array.dtype == dtype:
        return array
    kinds, cast = {array.dtype.kind, np.dtype(dtype).kind}, array.astype(dtype)
    same = kinds <= {"i", "u"} or ("mask" in name and kinds != {"b", "f"})  # a float mask may be one that is added
    if kinds != {"f"} and not (same and np.array_equal(cast, array)):
        raise TypeError(f"{name} must be {np.dtype(dtype)}, not {array.dtype}")
    return cast


def _onnxruntime(graph: bytes, threads: int, bf16: bool) -> Session:
    ort = require("onnxruntime", "onnxruntime")
    ort.disable_telemetry_events()
    options = ort.SessionOptions()
    options.intra_op_num_threads = threads
    options.log_severity_level = 3
    # Otherwise idle threads spin on after a call, at the cost of whatever runs next.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    session = ort.InferenceSession(graph, options, providers=["CPUExecutionProvider"])
    types = {entry.name: entry.type.removeprefix("tensor(").removesuffix(")") for entry in session.get_inputs()}
    dtypes = {name: np.dtype(_ORT_TYPES.get(own, own)) for name, own in types.items()}
    return lambda inputs: session.run(None, {name: _as(inputs[name], dtype, name) for name, dtype in dtypes.items()})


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

    @cache
    def compiled() -> tuple[Any, list[Any]]:
        """With its idle requests. A request holds one call's tensors, so no two calls may share one."""
        if threads > 1:
            model = core.compile_model(core.read_model(graph), "CPU", settings)
            if model.get_property("INFERENCE_NUM_THREADS") > 1:
                return model, []
        # A stream of one thread drops an operator's error, and returns the outputs of the call before. With no
        # stream, the model runs on the caller's thread, and the error is raised.
        return core.compile_model(core.read_model(graph), "CPU", settings | {"NUM_STREAMS": 0}), []

    ports = [(port.get_names(), port.get_element_type().to_dtype()) for port in compiled()[0].inputs]

    def run(inputs: dict[str, np.ndarray]) -> list[np.ndarray]:
        arrays = [next(_as(inputs[n], dtype, n) for n in names if n in inputs) for names, dtype in ports]
        model, idle = compiled()
        try:
            request = idle.pop()
        except IndexError:
            request = model.create_infer_request()
        try:
            outputs = list(request.infer(arrays, share_inputs=True).values())
        except RuntimeError as error:
            # An operator that has failed, such as GatherND, may keep its error, and then fails good inputs too.
            if BAD_INDEX not in str(error):
                compiled.cache_clear()
            raise
        idle.append(request)
        return outputs

    return run


SESSIONS: dict[str, Callable[[bytes, int, bool], Session]] = {"onnxruntime": _onnxruntime, "openvino": _openvino}


@cache
def saturates() -> bool:
    """These runtimes add pairs of products in 16 bits on x86 without VNNI, and offer no exact path."""
    return machine.has("sse2") and not (machine.has("avx_vnni") or machine.has("avx512_vnni"))


@dataclass(frozen=True)
class Signature:
    inputs: list[str]  # the graph's, in the order of the model's parameters
    outputs: Any  # the model's output, with each tensor replaced by its place among the graph's outputs
    bounds: ShapeBounds = field(default_factory=ShapeBounds)
    masks: list[str] = field(default_factory=list)  # the inputs in which infinity has a meaning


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


class OnnxModel(LibraryMethods):
    def __init__(self, graph: bytes, runtime: str, signature: Signature, record: Record) -> None:
        super().__init__()
        self.graph, self.runtime, self.signature, self._autoq = graph, runtime, signature, record
        self._session: tuple[tuple[int, int], Session] | None = None
        self._inherited: list[Any] = []
        self.eval()

    @classmethod
    def from_manifest(
        cls, manifest: Mapping[str, Any], graph: bytes, files: Mapping[str, bytes], trust_code: bool
    ) -> "OnnxModel":
        plan = Plan.from_dict(manifest["plan"])
        full = [name for name, choice in plan.items() if choice.mode in INT8_MODES and not choice.reduce_range]
        if saturates() and (full or plan.options.get("int8_attention")) and manifest["machine"]["cpu"] != machine.cpu():
            raise InputError(
                f"this model uses full-range int8, which {manifest['runtime']} would saturate on a CPU without VNNI; "
                "tune it on this machine, or with reduce_range: weights"
            )
        record = Record(plan, Rewrites(), {}, manifest["source"], manifest.get("evidence"), files)
        if plan.options.get("bf16_rest") and not machine.has_bf16():
            warnings.warn("this CPU has no bf16, so the model's float parts run in float32", stacklevel=3)
        signature = manifest["signature"] | {"bounds": ShapeBounds(**manifest["signature"].get("bounds", {}))}
        model = cls(graph, manifest["runtime"], Signature(**signature), record)
        model.trust_code = trust_code
        return model

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"_session": None, "_inherited": []}

    def _current_session(self) -> Session:
        key, held = (os.getpid(), torch.get_num_threads()), self._session
        if held is None or held[0] != key:
            if held and held[0][0] != key[0]:
                self._inherited.append(held)  # its threads did not survive the fork, and closing it would wait for them
            bf16 = self._autoq.plan.options.get("bf16_rest", False) and machine.has_bf16()
            held = self._session = key, SESSIONS[self.runtime](self.graph, key[1], bf16)
        return held[1]

    def _spoilt(self, arrays: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
        """Where the inputs hold what no int8 code stands for."""
        found = {}
        for name, array in arrays.items():
            if array.dtype.kind == "f" and not np.isfinite(array).all():
                found[name] = np.isnan(array) if "mask" in name or name in self.signature.masks else ~np.isfinite(array)
        return {name: places for name, places in found.items() if places.any()}

    def _by_name(self, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> dict[str, Tensor]:
        """The graph's inputs. It has no optional ones, since what None would skip is a part of it."""
        names = self.signature.inputs
        takes = f"this model was exported to take exactly {', '.join(names)}"
        if any(extra is not None for extra in args[len(names) :]):
            raise TypeError(f"{takes}, but was given {len(args)} arguments")
        given = dict(zip(names, args, strict=False))
        for name, value in self.fitted(kwargs, names).items():
            if name in given or name not in names:
                raise TypeError(f"{takes}, but was given {name}{' twice' if name in given else ''}")
            given[name] = value
        for name in names:
            if not isinstance(value := given.get(name), Tensor):
                found = "is missing or None" if value is None else f"is a {type(value).__name__}, not a tensor"
                raise TypeError(f"{takes}, but {name} {found}")
        return given

    def _run(self, arrays: dict[str, np.ndarray]) -> list[Tensor]:
        try:
            return list(map(torch.from_numpy, self._current_session()(arrays)))
        except Exception as error:
            if named := re.search(rf"{BAD_INDEX} of \d+ rows", str(error)):
                raise IndexError(named[0]) from error
            raise

    def forward(self, *args: Tensor | None, **kwargs: Any) -> Any:
        given = self._by_name(args, kwargs)
        arrays = {name: tensor.detach().contiguous().numpy() for name, tensor in given.items()}
        if why := self.signature.bounds.objection({name: array.shape for name, array in arrays.items()}):
            raise InputError(f"the model was not exported for this input: {why}")
        spoilt = self._spoilt(arrays)
        arrays |= {name: np.where(places, 0, arrays[name]) for name, places in spoilt.items()}
        outputs = self._run(arrays)
        for name, places in spoilt.items():
            if not places.ndim or any(y.shape[:1] != places.shape[:1] or not y.is_floating_point() for y in outputs):
                raise InputError(f"{name} holds NaN or infinity")
            for output in outputs:
                output[torch.from_numpy(places.reshape(len(places), -1).any(1))] = torch.nan
        return _rebuild(self.signature.outputs, outputs)
