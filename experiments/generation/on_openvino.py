"""A worker for OpenVINO's stateful model."""

import sys

import numpy as np

from experiments.generation.sessions import Sessions, SteppedSession, Variant

sys.modules["openvino_telemetry"] = None  # importing OpenVINO reports usage unless this package is absent

import openvino  # noqa: E402


def inputs_for(ids: list[int], start: int, every_logit: bool = False) -> list[np.ndarray]:
    """Ids, positions, the causal mask, the positions whose logits are wanted, and the beam index."""
    positions = np.arange(start, start + len(ids))
    is_seen = positions[:, None] >= np.arange(positions[-1] + 1)
    mask = np.where(is_seen, np.float32(0), np.float32(-np.inf))
    kept = np.arange(0 if every_logit else len(ids) - 1, len(ids))
    return [np.array([ids]), positions[None], mask[None, None], kept, np.zeros(1, np.int32)]


def _check_fused(compiled: openvino.CompiledModel, caches: int) -> None:
    """A state that the plugin has not fused into attention is copied for every token."""
    fused = 0
    for node in compiled.get_runtime_model().get_ops():
        if node.get_rt_info()["layerType"].astype(str) == "ScaledDotProductAttention":
            fused += node.get_output_size() - 1  # its further outputs are the keys and values that it keeps
    if fused != caches:
        raise RuntimeError(f"OpenVINO fused only {fused} of the model's {caches} caches into attention")


class OnOpenVino(SteppedSession):
    def __init__(self, variant: Variant) -> None:
        settings = {
            "PERFORMANCE_HINT": "LATENCY",
            "INFERENCE_NUM_THREADS": variant.threads,
            "ENABLE_HYPER_THREADING": True,
        }
        compiled = openvino.Core().compile_model(variant.file, "CPU", settings | dict(variant.settings))
        self._request = compiled.create_infer_request()
        self._saved: list[openvino.Tensor] = []  # the prompt's keys and values
        _check_fused(compiled, len(self._request.query_state()))

    def run(self, ids: list[int], start: int, every_logit: bool = False) -> np.ndarray:
        if not start:
            self._request.reset_state()
            self._saved = []
        return self._request.infer(inputs_for(ids, start, every_logit), share_inputs=True, share_outputs=True)[0][0]

    def rewind(self, prompt: list[int]) -> None:
        """A state that was set has no room to grow. The prompt's last token is run again, to make that room."""
        states, last = self._request.query_state(), len(prompt) - 1
        if not self._saved:
            self._saved = [openvino.Tensor(state.state.data[:, :, :last].copy()) for state in states]
        for state, saved in zip(states, self._saved, strict=True):
            state.state = saved
        self.run(prompt[last:], last)


def describe() -> str:
    capabilities = openvino.Core().get_property("CPU", "OPTIMIZATION_CAPABILITIES")
    return f"OpenVINO {openvino.__version__.split('-')[0]} ({', '.join(capabilities)})"


sessions = Sessions(OnOpenVino)
