"""An exported encoder against bare ONNX Runtime on an int8 file: size, cold start, and the memory of four workers."""

import re
import statistics
import subprocess
import sys
import time
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from autoq.models.caller import Caller
from autoq.runtimes.tracing import Flat

_WORKERS = 4
_INPUTS = """
import sys
import numpy as np
inputs = {"input_ids": np.arange(1000, 1128)[None], "attention_mask": np.ones((1, 128), np.int64)}
"""
_ENGINE = """
sys.path.insert(0, {folder!r})
import autoq_runtime
model = autoq_runtime.load({folder!r}, threads={threads})
model(**inputs)
"""
_ONNX_RUNTIME = """
import onnxruntime
onnxruntime.disable_telemetry_events()
options = onnxruntime.SessionOptions()
options.intra_op_num_threads = {threads}
model = onnxruntime.InferenceSession({file!r}, options, providers=["CPUExecutionProvider"])
model.run(None, inputs)
"""
_WAITING = "print(flush=True)\nsys.stdin.read()\n"


def _int8_file(model: Any, batch: Mapping[str, Tensor], file: Path) -> Path:
    """By ONNX Runtime's own recipe for transformers. Its optimizer finds attention only in the eager form."""
    from onnxruntime.quantization import quantize_dynamic
    from onnxruntime.transformers.optimizer import optimize_model

    model.set_attn_implementation("eager")
    flat, floats = Flat(model, Caller(), batch), str(file.with_suffix(".float.onnx"))
    axes = {name: {0: "batch", 1: "sequence"} for name in flat.names}
    settings = {"input_names": flat.names, "dynamic_axes": axes, "opset_version": 17}
    torch.onnx.export(flat, flat.tensors(batch), floats, dynamo=False, **settings)
    optimized = optimize_model(floats, "bert", model.config.num_attention_heads, model.config.hidden_size, opt_level=0)
    del optimized.model.graph.value_info[:]
    optimized.save_model_to_file(floats)
    quantize_dynamic(floats, file, extra_options={"DefaultTensorType": 1})
    return file


@contextmanager
def _answered(code: str) -> Iterator[int]:
    """The id of a process that has given its first answer, and waits."""
    command = [sys.executable, "-I", "-c", _INPUTS + code + _WAITING]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as worker:
        if not (worker.stdout and worker.stdout.readline()):
            raise RuntimeError("a worker failed")
        yield worker.pid


def _megabytes(process: int, file: str, key: str) -> float:
    (kilobytes,) = re.findall(rf"^{key}: *\t* *(\d+) kB", Path(f"/proc/{process}/{file}").read_text(), re.MULTILINE)
    return int(kilobytes) * 1024 / 1e6


def _cold_start(code: str) -> tuple[float, float]:
    """Its seconds, and its peak resident megabytes."""
    start = time.perf_counter()
    with _answered(code) as process:
        return time.perf_counter() - start, _megabytes(process, "status", "VmHWM")


def _memory_of(code: str, workers: int) -> float:
    """The proportional set size, in which a page that several processes share counts once in all."""
    with ExitStack() as stack:
        processes = [stack.enter_context(_answered(code)) for _ in range(workers)]
        return sum(_megabytes(process, "smaps_rollup", "Pss") for process in processes)


def table(model: Any, batch: Mapping[str, Tensor], folder: Path, threads: int, starts: int) -> list[str]:
    """No other process may have the folder's model open, or it would take a share of its pages."""
    file = _int8_file(model, batch, folder.with_suffix(".onnx"))
    codes = {
        "Exported engine": _ENGINE.format(folder=str(folder), threads=threads),
        "ONNX Runtime": _ONNX_RUNTIME.format(file=str(file), threads=threads),
    }
    rounds = [{title: _cold_start(code) for title, code in codes.items()} for _ in range(1 + starts)][1:]
    interpreters = {workers: _memory_of("", workers) for workers in (1, _WORKERS)}
    lines = ["| | First answer, s | Peak, MB | One worker, MB | Four, MB | Four over one |", "|---" * 6 + "|"]
    for title, code in codes.items():
        seconds, peak = map(statistics.median, zip(*(found[title] for found in rounds), strict=True))
        one, four = (_memory_of(code, workers) - bare for workers, bare in interpreters.items())
        lines.append(f"| {title} | {seconds:.3f} | {peak:.0f} | {one:.0f} | {four:.0f} | {four / one:.2f} |")
    parts = [path for part in ("autoq_runtime", "include", "lib") for path in (folder / part).rglob("*")]
    size = sum(path.stat().st_size for path in parts if path.is_file()) / 1e6
    return [*lines, "", f"The workers' memory is less that of bare interpreters. The runtime takes {size:.1f} MB."]
