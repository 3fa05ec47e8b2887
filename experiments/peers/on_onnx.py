"""ONNX Runtime, OpenVINO and NNCF."""

import math
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import torch
from torch import Tensor, nn

from autoq.models.batches import inputs_of
from autoq.runtimes.onnx.model import SESSIONS, import_openvino, saturates
from autoq.runtimes.tracing import Flat
from experiments.peers.recipes import Entry, Peer


def arrays(batch: Any) -> dict[str, np.ndarray]:
    return {name: tensor.numpy() for name, tensor in inputs_of(batch)[1].items()}


class OnOnnxRuntime(nn.Module):
    def __init__(self, file: Path) -> None:
        super().__init__()
        self.session = SESSIONS["onnxruntime"](file.read_bytes(), torch.get_num_threads(), False)

    def forward(self, **inputs: Tensor) -> list[Tensor]:
        return list(map(torch.from_numpy, self.session(arrays(inputs))))


class OnOpenVino(nn.Module):
    """With OpenVINO's own choice of precision, which is bf16 where the CPU has it, unless given a `precision`."""

    def __init__(self, model: Any, precision: str | None = None) -> None:
        super().__init__()
        settings = {
            "PERFORMANCE_HINT": "LATENCY",
            "INFERENCE_NUM_THREADS": torch.get_num_threads(),
            "ENABLE_HYPER_THREADING": True,
        }
        if precision:
            settings["INFERENCE_PRECISION_HINT"] = precision
        self.request = import_openvino().Core().compile_model(model, "CPU", settings).create_infer_request()

    def forward(self, **inputs: Tensor) -> list[Tensor]:
        return list(map(torch.from_numpy, self.request.infer(arrays(inputs), share_inputs=True).values()))


def _with_mask(model: nn.Module, args: tuple, kwargs: dict[str, Tensor]) -> tuple[tuple, dict[str, Tensor]]:
    """Without one, transformers looks for packed sequences, which the TorchScript exporter cannot follow."""
    return args, ({"attention_mask": torch.ones_like(kwargs["input_ids"])} if "input_ids" in kwargs else {}) | kwargs


def exported(peer: Peer) -> Path:
    file, setup = peer.folder / "float.onnx", peer.setup
    if not file.exists():
        flat = Flat(peer.with_linears(), setup.caller, setup.workload.example)
        inputs, shapes = flat.example([setup.workload.example, setup.splits.first])
        settings = {"opset_version": 20, "external_data": False, "verbose": False}
        torch.onnx.export(flat, inputs, file, input_names=flat.names, dynamic_shapes=shapes, **settings)
    return file


def _optimized(peer: Peer) -> Path:
    """ONNX Runtime's optimizer finds attention only as the TorchScript exporter writes its eager form."""
    from onnxruntime.quantization import quant_pre_process
    from onnxruntime.transformers.optimizer import optimize_model

    file, setup = peer.folder / "optimized.onnx", peer.setup
    if file.exists():
        return file
    if peer.convolutional:
        quant_pre_process(exported(peer), file, skip_symbolic_shape=True)
        return file
    model = peer.with_linears()
    model.set_attn_implementation("eager")
    model.register_forward_pre_hook(_with_mask, with_kwargs=True)
    flat, config = Flat(model, setup.caller, setup.workload.example), model.config
    inputs, (shapes,) = flat.example([setup.workload.example, setup.splits.first])
    axes = {name: {axis: f"axis_{axis}" for axis in free} for name, free in zip(flat.names, shapes, strict=True)}
    torch.onnx.export(flat, inputs, file, input_names=flat.names, dynamic_axes=axes, opset_version=17, dynamo=False)
    kind = config.model_type if config.model_type in ("gpt2", "vit") else "bert"
    optimized = optimize_model(str(file), kind, config.num_attention_heads, config.hidden_size, opt_level=0)
    del optimized.model.graph.value_info[:]
    optimized.save_model_to_file(str(file))
    return file


class OnnxRuntimeFloat(Peer):
    def build(self, variant: Any, excluded: Collection[str]) -> Entry:
        return Entry(OnOnnxRuntime(exported(self)), exported(self).stat().st_size)


class OpenVinoFloat(Peer):
    def build(self, variant: Any, excluded: Collection[str]) -> Entry:
        return Entry(OnOpenVino(exported(self)), exported(self).stat().st_size)


class OnnxRuntimeInt8(Peer):
    """Static for convolutional networks; for transformers, its transformer optimizer and then dynamic."""

    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        self.variants = ("MinMax", "Percentile") if self.convolutional else (None,)

    def work(self) -> dict[str, float]:
        graph = onnx.shape_inference.infer_shapes(onnx.load(_optimized(self))).graph
        weights = {tensor.name: math.prod(tensor.dims) for tensor in graph.initializer}
        sizes = {value.name: [d.dim_value for d in value.type.tensor_type.shape.dim] for value in graph.value_info}
        return {
            node.name: weights[node.input[1]] * (math.prod(sizes[node.output[0]][2:]) if node.op_type == "Conv" else 1)
            for node in graph.node
            if node.op_type in ("Conv", "Gemm", "MatMul", "Attention") and node.input[1] in weights
        }

    def build(self, variant: Any, excluded: Collection[str]) -> Entry:
        from onnxruntime import quantization as q

        class Reader(q.CalibrationDataReader):
            batches: Iterator[Any] = map(arrays, self.calibration(excluded))

            def get_next(self) -> Any:
                return next(self.batches, None)

        file, ranges = self.folder / "onnxruntime.onnx", self.folder / f"ranges-{variant}.json"
        common = {"per_channel": True, "reduce_range": saturates(), "weight_type": q.QuantType.QInt8}
        common["nodes_to_exclude"] = list(excluded)
        if self.convolutional:
            common |= {"calibrate_method": q.CalibrationMethod[variant], "calibration_cache_path": ranges}
            q.quantize_static(_optimized(self), file, Reader(), activation_type=q.QuantType.QUInt8, **common)
        else:
            common["op_types_to_quantize"] = ["MatMul", "Attention", "Gather", "EmbedLayerNormalization"]
            q.quantize_dynamic(_optimized(self), file, extra_options={"DefaultTensorType": 1}, **common)
        return Entry(OnOnnxRuntime(file), file.stat().st_size)


def converted(file: Path) -> Any:
    """The ONNX graph as NNCF should get it. The converter fuses patterns such as SiLU, and `read_model` does not.

    NNCF would round the tensors within those, which costs it time and accuracy. The file keeps the nodes' names fixed.
    """
    openvino, kept = import_openvino(), file.with_name(f"{file.stem}-converted.xml")
    if not kept.exists():
        openvino.save_model(openvino.convert_model(file), kept, compress_to_fp16=False)
    return openvino.Core().read_model(kept)


def nncf_settings_for_this_cpu() -> Any:
    """7-bit weights where OpenVINO's sums can saturate, and nowhere else. NNCF's default is in the first layer."""
    import nncf

    fix = nncf.OverflowFix.ENABLE if saturates() else nncf.OverflowFix.DISABLE
    return nncf.AdvancedQuantizationParameters(overflow_fix=fix)


class Nncf(Peer):
    """Its defaults; then with the overflow fix that suits the CPU; then with asymmetric activations too."""

    variants = ("defaults", "overflow fix", "mixed")

    ignored_kinds: tuple[str, ...] = ()

    def _products(self) -> tuple[Any, dict[str, float]]:
        model, work = converted(exported(self)), {}
        for node in model.get_ops():
            if (
                node.get_type_name() in ("MatMul", "Convolution")
                and (weight := node.input(1).get_partial_shape()).is_static
            ):
                pixels = [size.get_min_length() for size in node.output(0).get_partial_shape()][2:]
                work[node.get_friendly_name()] = math.prod([*weight.to_shape(), *pixels * (len(weight) > 2)])
        return model, work

    def work(self) -> dict[str, float]:
        return self._products()[1]

    def build(self, variant: Any, excluded: Collection[str]) -> Entry:
        openvino = import_openvino()
        import nncf

        model, work = self._products()
        others = {node.get_friendly_name() for node in model.get_ops() if node.get_type_name() in self.ignored_kinds}
        ignored = [*excluded, *others - work.keys()]
        quantized = nncf.quantize(
            model,
            nncf.Dataset(self.calibration(excluded), arrays),
            preset=nncf.QuantizationPreset.MIXED if variant == "mixed" else None,
            model_type=None if self.convolutional else nncf.ModelType.TRANSFORMER,
            ignored_scope=nncf.IgnoredScope(names=ignored, validate=False),
            advanced_parameters=None if variant == "defaults" else nncf_settings_for_this_cpu(),
        )
        openvino.save_model(quantized, file := self.folder / "nncf.xml", compress_to_fp16=False)
        return Entry(OnOpenVino(quantized), file.with_suffix(".bin").stat().st_size)


class NncfProductsOnly(Nncf):
    """With an ignored scope of all but the weights' products."""

    ignored_kinds = "MatMul", "Multiply", "Add", "Power"
