"""The other tools' recipes for a model of one input. Their graphs have a fixed shape, which is their fastest form."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from autoq.runtimes.onnx.model import import_openvino, saturates
from experiments.peers.on_onnx import OnOnnxRuntime, OnOpenVino, converted, nncf_settings_for_this_cpu

Entrant = Callable[[Tensor], Tensor]


class Peers:
    """Each file is made once, and kept in `folder`."""

    def __init__(self, model: nn.Module, calibration: Sequence[Tensor], is_convolutional: bool, folder: Path) -> None:
        self._model, self._calibration = model, calibration
        self._is_convolutional = is_convolutional
        self._folder = folder
        folder.mkdir(parents=True, exist_ok=True)

    def entrants(self) -> dict[str, Entrant]:
        makers = {
            "ONNX Runtime float": self._exported,
            "ONNX Runtime static": partial(self._file, "static.onnx", self._quantize_static),
            "OpenVINO": self._exported,
            "NNCF": partial(self._file, "nncf.xml", self._quantize_with_nncf),
        }
        if self._is_convolutional:
            makers["NNCF mixed"] = partial(self._file, "nncf-mixed.xml", self._quantize_with_nncf_mixed)
        else:
            makers |= {
                "ONNX Runtime dynamic": partial(self._file, "dynamic.onnx", self._quantize_dynamic),
                "NNCF transformer": partial(self._file, "nncf-transformer.xml", self._quantize_with_nncf_transformer),
            }
        entrants = {}
        for title, make in makers.items():
            runner = OnOnnxRuntime(make()) if title.startswith("ONNX") else OnOpenVino(make())
            entrants[title] = lambda x, runner=runner: runner(x=x)[0]
        return entrants

    def _file(self, name: str, write: Callable[[Path], None]) -> Path:
        file = self._folder / name
        if not file.exists():
            write(file)
        return file

    def _feeds(self) -> list[dict[str, Any]]:
        return [{"x": x.numpy()} for x in self._calibration]

    def _exported(self) -> Path:
        """The TorchScript exporter keeps an LSTM whole, and writes the forms that both tools' optimizers look for."""
        options = {"input_names": ["x"], "opset_version": 17, "dynamo": False}
        return self._file("float.onnx", partial(torch.onnx.export, self._model, (self._calibration[0],), **options))

    def _prepared(self) -> Path:
        return self._file("prepared.onnx", self._prepare)

    def _prepare(self, file: Path) -> None:
        from onnxruntime.quantization import quant_pre_process

        quant_pre_process(self._exported(), file, skip_symbolic_shape=True)

    def _quantize_static(self, file: Path) -> None:
        from onnxruntime import quantization

        class Reader(quantization.CalibrationDataReader):
            feeds: Iterator[Any] = iter(self._feeds())

            def get_next(self) -> Any:
                return next(self.feeds, None)

        types = {"activation_type": quantization.QuantType.QUInt8, "weight_type": quantization.QuantType.QInt8}
        # In a transformer, masks and norms have no useful range in 8 bits.
        operators = None if self._is_convolutional else ["Conv", "Gemm", "MatMul"]
        options = {"per_channel": True, "reduce_range": saturates(), "op_types_to_quantize": operators}
        quantization.quantize_static(self._prepared(), file, Reader(), **types, **options)

    def _quantize_dynamic(self, file: Path) -> None:
        """After its transformer optimizer. Its dynamic convolutions are slower than its float ones."""
        from onnxruntime import quantization
        from onnxruntime.transformers.optimizer import optimize_model

        optimized = optimize_model(str(self._prepared()), "bert", opt_level=0).model
        operators = ["MatMul", "Attention", "Gather", "EmbedLayerNormalization", "LSTM"]
        options = {"per_channel": True, "reduce_range": saturates(), "extra_options": {"DefaultTensorType": 1}}
        # Its kernel takes no constant that is a batch of matrices, as DeBERTa's projected positions are.
        batches = {weight.name for weight in optimized.graph.initializer if len(weight.dims) > 2}
        left = [node.name for node in optimized.graph.node if node.op_type == "MatMul" and node.input[1] in batches]
        quantization.quantize_dynamic(optimized, file, operators, nodes_to_exclude=left, **options)

    def _quantize_with_nncf(self, file: Path, **settings: Any) -> None:
        openvino = import_openvino()
        import nncf

        quantized = nncf.quantize(converted(self._exported()), nncf.Dataset(self._feeds()), **settings)
        openvino.save_model(quantized, file, compress_to_fp16=False)

    def _quantize_with_nncf_mixed(self, file: Path) -> None:
        """Asymmetric activations, which hard-swish and SiLU need."""
        import nncf

        advanced = nncf_settings_for_this_cpu()
        self._quantize_with_nncf(file, preset=nncf.QuantizationPreset.MIXED, advanced_parameters=advanced)

    def _quantize_with_nncf_transformer(self, file: Path) -> None:
        import nncf

        self._quantize_with_nncf(file, model_type=nncf.ModelType.TRANSFORMER)
