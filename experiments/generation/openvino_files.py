"""The float model as a stateful OpenVINO model, and NNCF's compressions of it."""

from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from transformers import DynamicCache

from experiments.generation.on_openvino import inputs_for, openvino

_COMPRESSIONS = {
    "int8": {"mode": "int8_asym"},
    "int4": {"mode": "int4_asym", "group_size": 32, "awq": True, "scale_estimation": True},
}


class _Step(nn.Module):
    def __init__(self, model: Any) -> None:
        super().__init__()
        self.model = model

    def forward(self, ids: Tensor, positions: Tensor, mask: Tensor, kept: Tensor, *past: Tensor) -> tuple[Tensor, ...]:
        cache = DynamicCache(config=self.model.config)
        for layer, keys, values in zip(cache.layers, past[::2], past[1::2], strict=True):
            layer.lazy_initialization(keys, values)
            layer.keys, layer.values = keys, values
        output = self.model(ids, mask, positions, cache, use_cache=True, logits_to_keep=kept)
        return output.logits, *(tensor for layer in cache.layers for tensor in (layer.keys, layer.values))


def _converted(model: Any) -> Any:
    """It takes its cache after four other inputs, and returns it after the logits."""
    config = model.config
    past = [torch.zeros(1, config.num_key_value_heads, 5, config.head_dim) for _ in range(2 * config.num_hidden_layers)]
    example = (*map(torch.tensor, inputs_for([1, 2, 3], 5, every_logit=True)[:4]), *past)
    shapes = [[-1, -1], [-1, -1], [-1, 1, -1, -1], [-1]]
    shapes += [[-1, config.num_key_value_heads, -1, config.head_dim]] * len(past)
    traced = torch.jit.trace(_Step(model).eval(), example, check_trace=False)
    return openvino.convert_model(traced, example_input=example, input=shapes)


def write_float(model: Any, file: Path) -> None:
    """The CPU plugin fuses attention with its cache where each is a variable that is read through a beam index."""
    ops, graph = openvino.opset13, _converted(model)
    inputs, outputs = graph.get_parameters(), graph.get_results()
    beams = ops.parameter([-1], np.int32, "beam_idx")
    sizes = np.array([model.config.num_key_value_heads, 0, model.config.head_dim])
    batch = ops.gather(ops.shape_of(inputs[0]), [0], 0)
    empty_shape = ops.concat([batch, ops.constant(sizes)], 0)
    writes = []
    for number, (past, present) in enumerate(zip(inputs[4:], outputs[1:], strict=True)):
        info = openvino.op.util.VariableInfo()
        info.data_shape, info.data_type, info.variable_id = past.partial_shape, past.element_type, f"cache.{number}"
        variable = openvino.op.util.Variable(info)
        stored = ops.read_value(ops.broadcast(np.float32(0), empty_shape), variable)
        past.output(0).replace(ops.gather(stored, beams, 0).output(0))
        writes.append(ops.assign(present.input_value(0).get_node(), variable))
    openvino.save_model(openvino.Model(outputs[:1], writes, [*inputs[:4], beams]), file, compress_to_fp16=False)


def write_compressed(source: Path, kind: str, windows: np.ndarray, file: Path) -> None:
    import nncf

    graph, settings = openvino.Core().read_model(source), dict(_COMPRESSIONS[kind])
    settings["mode"] = nncf.CompressWeightsMode(settings["mode"])
    if kind == "int4":  # its int8 modes take no data
        names = [port.get_any_name() for port in graph.inputs]
        feeds = [dict(zip(names, inputs_for(ids, 0), strict=True)) for ids in windows.tolist()]
        settings |= {"dataset": nncf.Dataset(feeds), "subset_size": len(feeds)}
    openvino.save_model(nncf.compress_weights(graph, **settings), file, compress_to_fp16=False)
