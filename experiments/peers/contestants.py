"""Other tools, each with the settings that its documentation recommends for the model and the CPU.

A contestant takes the bench and a cache folder, and returns a module and its bytes, or None if it does not apply.
"""

import copy
import io
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from autoq.quant.batches import inputs_of
from autoq.quant.builder import size_of
from autoq.quant.discovery import swap
from autoq.quant.layers.registry import linear_of
from autoq.quant.storage.onnx_model import SESSIONS, import_openvino, saturates
from autoq.runtimes.tracing import Flat
from autoq.search.bench import Bench

Entry = tuple[nn.Module, int] | None


def arrays(batch: Any) -> dict[str, np.ndarray]:
    return {name: tensor.numpy() for name, tensor in inputs_of(batch)[1].items()}


class OnOnnxRuntime(nn.Module):
    def __init__(self, file: Path) -> None:
        super().__init__()
        self.session = SESSIONS["onnxruntime"](file.read_bytes(), torch.get_num_threads(), False)

    def forward(self, **inputs: Tensor) -> dict[str, Tensor]:
        return {"logits": torch.from_numpy(self.session(arrays(inputs))[0])}


class OnOpenVino(nn.Module):
    """With OpenVINO's own choice of precision, which is bf16 where the CPU has it."""

    def __init__(self, file: Path) -> None:
        super().__init__()
        settings = {
            "PERFORMANCE_HINT": "LATENCY",
            "INFERENCE_NUM_THREADS": torch.get_num_threads(),
            "ENABLE_HYPER_THREADING": True,
        }
        self.request = import_openvino().Core().compile_model(file, "CPU", settings).create_infer_request()

    def forward(self, **inputs: Tensor) -> dict[str, Tensor]:
        return {"logits": torch.from_numpy(self.request.infer(arrays(inputs), share_inputs=True)[0])}


def _is_convolutional(bench: Bench) -> bool:
    return sum(layer.is_convolution for layer in bench.builder.layers.values()) > len(bench.builder.layers) / 2


def _with_linears(bench: Bench) -> nn.Module:
    """GPT-2's Conv1D as Linear, as its users are told to do, since torch's quantizer would pass it over."""
    model = copy.deepcopy(bench.builder.float_model)
    return swap(
        model, {m: linear_of(m.weight.T.contiguous(), m.bias) for m in model.modules() if type(m).__name__ == "Conv1D"}
    )


def export_float(bench: Bench, folder: Path) -> Path:
    file = folder / "float.onnx"
    if not file.exists():
        flat = Flat(_with_linears(bench), bench.settings.caller, bench.example)
        inputs, shapes = flat.example([bench.example, bench.splits.first])
        torch.onnx.export(
            flat,
            inputs,
            file,
            input_names=flat.names,
            dynamic_shapes=shapes,
            opset_version=20,
            external_data=False,
            verbose=False,
        )
    return file


def _with_mask(model: nn.Module, args: tuple, kwargs: dict[str, Tensor]) -> tuple[tuple, dict[str, Tensor]]:
    """Without one, transformers looks for packed sequences, which the TorchScript exporter cannot follow."""
    return args, ({"attention_mask": torch.ones_like(kwargs["input_ids"])} if "input_ids" in kwargs else {}) | kwargs


def _fused_transformer(bench: Bench, file: Path) -> None:
    """ONNX Runtime's optimizer finds attention only as the TorchScript exporter writes its eager form."""
    from onnxruntime.transformers.optimizer import optimize_model

    model = _with_linears(bench)
    model.set_attn_implementation("eager")
    model.register_forward_pre_hook(_with_mask, with_kwargs=True)
    flat, config = Flat(model, bench.settings.caller, bench.example), model.config
    inputs, (shapes,) = flat.example([bench.example, bench.splits.first])
    axes = {name: {axis: f"axis_{axis}" for axis in free} for name, free in zip(flat.names, shapes, strict=True)}
    torch.onnx.export(flat, inputs, file, input_names=flat.names, dynamic_axes=axes, opset_version=17, dynamo=False)
    kind = config.model_type if config.model_type in ("gpt2", "vit") else "bert"
    optimized = optimize_model(str(file), kind, config.num_attention_heads, config.hidden_size, opt_level=0)
    del optimized.model.graph.value_info[:]
    optimized.save_model_to_file(str(file))


def _saved_size(model: nn.Module) -> int:
    stream = io.BytesIO()
    torch.save(model.state_dict(), stream)
    return stream.tell()


def eager_float(bench: Bench, folder: Path) -> Entry:
    return bench.builder.float_model, size_of(bench.builder.float_model)


def onnxruntime_float(bench: Bench, folder: Path) -> Entry:
    file = export_float(bench, folder)
    return OnOnnxRuntime(file), file.stat().st_size


def openvino_float(bench: Bench, folder: Path) -> Entry:
    file = export_float(bench, folder)
    return OnOpenVino(file), file.stat().st_size


def torch_dynamic(bench: Bench, folder: Path) -> Entry:
    from torch.ao.quantization import per_channel_dynamic_qconfig, quantize_dynamic

    if _is_convolutional(bench):
        return None  # it quantizes no convolution
    model = quantize_dynamic(_with_linears(bench), {nn.Linear: per_channel_dynamic_qconfig})
    return model, _saved_size(model)


class _ChannelsLast(nn.Module):
    def __init__(self, inner: nn.Module) -> None:
        super().__init__()
        self.inner = inner

    def forward(self, pixel_values: Tensor) -> dict[str, Tensor]:
        return {"logits": self.inner(pixel_values.contiguous(memory_format=torch.channels_last))}


def torch_fx_static(bench: Bench, folder: Path) -> Entry:
    from torch.ao.quantization import get_default_qconfig_mapping
    from torch.ao.quantization.quantize_fx import convert_fx, prepare_fx

    if not _is_convolutional(bench):
        return None  # it cannot trace the transformers
    # Nor can it trace this model's own forward, so it is given the same parts in a row.
    model = copy.deepcopy(bench.builder.float_model)
    stem, body = model.resnet.embedder, model.resnet
    parts = nn.Sequential(stem.embedder, stem.pooler, *body.encoder.stages, body.pooler, model.classifier).eval()
    observed = prepare_fx(parts, get_default_qconfig_mapping("x86"), (bench.example["pixel_values"],))
    if not (state := folder / "fx-observed.pt").exists():
        for batch in bench.splits.calibration:
            observed(batch["pixel_values"])
        torch.save(observed.state_dict(), state)
    observed.load_state_dict(torch.load(state))
    converted = convert_fx(observed)
    return _ChannelsLast(converted), _saved_size(converted)


def onnxruntime_int8(bench: Bench, folder: Path) -> Entry:
    """Static for convolutional networks; for transformers, its transformer optimizer and then dynamic."""
    from onnxruntime import quantization as q

    class Reader(q.CalibrationDataReader):
        batches: Iterator[Any] = map(arrays, bench.splits.calibration)

        def get_next(self) -> Any:
            return next(self.batches, None)

    file, ready = folder / "onnxruntime.onnx", folder / "prepared.onnx"
    if not file.exists():
        common = {"per_channel": True, "reduce_range": saturates(), "weight_type": q.QuantType.QInt8}
        if _is_convolutional(bench):
            q.quant_pre_process(export_float(bench, folder), ready, skip_symbolic_shape=True)
            q.quantize_static(ready, file, Reader(), activation_type=q.QuantType.QUInt8, **common)
        else:
            _fused_transformer(bench, ready)
            kinds = ["MatMul", "Attention", "Gather", "EmbedLayerNormalization"]
            q.quantize_dynamic(
                ready, file, op_types_to_quantize=kinds, extra_options={"DefaultTensorType": 1}, **common
            )
        ready.unlink()
    return OnOnnxRuntime(file), file.stat().st_size


def nncf_openvino(bench: Bench, folder: Path) -> Entry:
    file = folder / "nncf.xml"
    if not file.exists():
        import nncf

        openvino = import_openvino()
        model = openvino.Core().read_model(export_float(bench, folder))
        kind = None if _is_convolutional(bench) else nncf.ModelType.TRANSFORMER
        quantized = nncf.quantize(model, nncf.Dataset(list(bench.splits.calibration), arrays), model_type=kind)
        openvino.save_model(quantized, file, compress_to_fp16=False)
    return OnOpenVino(file), file.with_suffix(".bin").stat().st_size


FLOATS = {"eager float": eager_float, "ONNX Runtime float": onnxruntime_float, "OpenVINO float": openvino_float}
PEERS = {
    "torch quantize_dynamic": torch_dynamic,
    "torch FX static": torch_fx_static,
    "ONNX Runtime int8": onnxruntime_int8,
    "NNCF on OpenVINO": nncf_openvino,
}
