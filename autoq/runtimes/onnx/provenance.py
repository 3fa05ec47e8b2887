"""Tells whether an ONNX graph was made from a float model, by its int8 matrices."""

import numpy as np
import onnx
from onnx import numpy_helper
from torch import nn

from autoq.quant.builder import Builder, plan_of
from autoq.quant.calibration.channels import scales_channels
from autoq.quant.choice import INT8_MODES, weight_qmax
from autoq.quant.kernels.quantizer import quantize_weight
from autoq.quant.provenance import NEAREST_STEPS
from autoq.runtimes.onnx.model import OnnxModel


def _matrices(graph: bytes) -> list[np.ndarray]:
    """As signed codes. An unsigned matrix holds them plus 128."""
    kinds = onnx.TensorProto.INT8, onnx.TensorProto.UINT8
    tensors = onnx.load_from_string(graph).graph.initializer
    found = [numpy_helper.to_array(tensor) for tensor in tensors if tensor.data_type in kinds and len(tensor.dims) == 2]
    return [(codes ^ 128).view(np.int8) if codes.dtype == np.uint8 else codes for codes in found]


def _rounds_to(exact: np.ndarray, codes: np.ndarray) -> bool:
    """The first row turns most other matrices away cheaply."""
    if codes.shape != exact.shape:
        return False
    return all(np.abs(codes[:rows] - exact[:rows]).max() <= NEAREST_STEPS for rows in (1, len(codes)))


def graph_could_be_made_from(model: OnnxModel, builder: Builder) -> bool:
    """Only the linear layers in plain int8 are compared. Calibration or a batch norm has changed the others' codes."""
    matrices = _matrices(model.graph)
    for name, choice in plan_of(model).items():
        is_plain = not scales_channels(choice) and choice.rounding != "gptq" and not choice.is_low_bit
        if not (choice.mode in INT8_MODES and is_plain):
            continue
        if name not in builder.layers:
            return False
        if isinstance(source := builder.layers[name].source, nn.Linear):
            weight = source.weight.detach().float()
            scale = quantize_weight(weight, weight_qmax(choice), bool(choice.per_channel))[1]
            exact = (weight.T / scale).numpy()
            if not any(_rounds_to(exact, codes) for codes in matrices):
                return False
    return True
