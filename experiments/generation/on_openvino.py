"""NNCF's weight compression, on OpenVINO. The graph takes and returns its key-value cache, without copies."""

from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from transformers import DynamicCache

from autoq.runtimes.onnx.model import import_openvino

KINDS = {"int8": {"mode": "INT8_ASYM"}, "int4": {"mode": "INT4_ASYM", "group_size": 32}}


class _Step(nn.Module):
    def __init__(self, model: Any) -> None:
        super().__init__()
        self.model = model

    def forward(self, ids: Tensor, positions: Tensor, mask: Tensor, kept: Tensor, *past: Tensor) -> tuple[Tensor, ...]:
        cache = DynamicCache(zip(past[::2], past[1::2], strict=True))
        output = self.model(ids, mask, positions, cache, use_cache=True, logits_to_keep=kept)
        return output.logits, *(own for layer in cache.layers for own in (layer.keys, layer.values))


def _inputs(ids: list[int], start: int, every: bool) -> list[np.ndarray]:
    positions = np.arange(start, start + len(ids))
    mask = np.where(positions[:, None] >= np.arange(positions[-1] + 1), 0, -np.inf).astype(np.float32)
    return [np.array([ids]), positions[None], mask[None, None], np.arange(len(ids))[0 if every else -1 :]]


class Nncf:
    def __init__(self, model: Any, kind: str, folder: Path) -> None:
        openvino, config, file = import_openvino(), model.config, folder / f"nncf-{kind}.xml"
        empty = np.zeros((1, config.num_key_value_heads, 0, config.head_dim), np.float32)
        self._empty = [empty] * (2 * config.num_hidden_layers)
        if not (source := folder / "float.xml").exists():
            past = [torch.zeros(*empty.shape[:2], 5, config.head_dim) for _ in self._empty]
            example = (*map(torch.tensor, _inputs([1, 2, 3], 5, True)), *past)
            shapes = [[1, -1], [1, -1], [1, 1, -1, -1], [-1], *[[*empty.shape[:2], -1, config.head_dim]] * len(past)]
            traced = torch.jit.trace(_Step(model).eval(), example, check_trace=False)
            openvino.save_model(openvino.convert_model(traced, example_input=example, input=shapes), source, False)
        if not file.exists():
            import nncf

            settings = KINDS[kind] | {"mode": nncf.CompressWeightsMode[KINDS[kind]["mode"]]}
            openvino.save_model(nncf.compress_weights(openvino.Core().read_model(source), **settings), file, False)
        settings = {"INFERENCE_NUM_THREADS": torch.get_num_threads(), "ENABLE_HYPER_THREADING": True}
        compiled = openvino.Core().compile_model(file, "CPU", settings | {"PERFORMANCE_HINT": "LATENCY"})
        self.bytes, self._requests = (
            file.with_suffix(".bin").stat().st_size,
            [compiled.create_infer_request() for _ in range(2)],
        )

    def _run(self, turn: int, inputs: list[np.ndarray], past: list[np.ndarray]) -> list[np.ndarray]:
        """Two requests take turns, each reading the other's outputs where they lie."""
        return list(self._requests[turn % 2].infer([*inputs, *past], share_inputs=True, share_outputs=True).values())

    def logits(self, ids: Tensor) -> Tensor:
        return torch.tensor(self._run(0, _inputs(ids.tolist(), 0, True), self._empty)[0][0])

    def generate(self, prompt: Tensor, count: int) -> None:
        logits, *past = self._run(0, _inputs(prompt.tolist(), 0, False), self._empty)
        for turn in range(1, count):
            logits, *past = self._run(turn, _inputs([int(logits.argmax())], len(prompt) + turn - 1, False), past)
