"""The exported float graph, indexed for editing, with batch norms taken into the layers before them."""

import math
from collections import defaultdict
from dataclasses import dataclass, replace

import numpy as np
import onnx
from onnx import helper, numpy_helper

from autoq.runtimes.onnx.export import DOMAIN, layer_at

_UNBOUNDED = (-math.inf, math.inf)


@dataclass(frozen=True)
class Site:
    """One call of a layer: `output = layer(input) * gain + shift`."""

    layer: str
    input: str
    output: str
    rank: int = 2  # the input's
    gain: np.ndarray | None = None
    shift: np.ndarray | None = None
    writes_int8: bool = False  # its output is rounded, after any ReLU


class Graph:
    def __init__(self, model: onnx.ModelProto, convolutions: set[str]) -> None:
        self.model, self.convolutions = model, convolutions
        self.outputs = {output.name for output in model.graph.output}
        self.readers: dict[str, list[onnx.NodeProto]] = defaultdict(list)
        for node in model.graph.node:
            for name in node.input:
                self.readers[name].append(node)
        self._constants = {tensor.name: tensor for tensor in model.graph.initializer}
        self.steps: list[Site | onnx.NodeProto] = []
        self.residual_adds: list[onnx.NodeProto] = []
        self.attention_products: list[onnx.NodeProto] = []
        folded: set[str] = set()
        maps: set[str] = set()  # what convolutions make, and what is pooled or summed from that
        for node in model.graph.node:
            if node.domain == DOMAIN:
                site = self._site(node, convolutions)
                folded.add(site.output)
                maps.update([site.output] * (site.layer in convolutions))
                self.steps.append(site)
            elif node.output[0] not in folded:
                self.steps.append(node)
                if node.op_type in ("Relu", "MaxPool", "Add") and maps.issuperset(node.input):
                    maps.add(node.output[0])
                    self.residual_adds += [node] * (node.op_type == "Add")
                if node.op_type == "MatMul" and not self._constants.keys() & set(node.input):
                    self.attention_products.append(node)
        self.sites = [step for step in self.steps if isinstance(step, Site)]

    def _has_one_index(self, gather: onnx.NodeProto) -> bool:
        """OpenVINO checks a GatherND's indices, unless it has one for each item and so becomes a Gather."""
        stacked = next((node for node in self.model.graph.node if gather.input[1] in node.output), None)
        if stacked is None or any(attribute.name == "batch_dims" and attribute.i for attribute in gather.attribute):
            return False
        return stacked.op_type == "Unsqueeze" or (stacked.op_type == "Concat" and len(stacked.input) == 1)

    def index_limits(self, node: onnx.NodeProto) -> tuple[int, int] | None:
        """For a look-up in a constant table that is no layer's: its rows, and the lowest index that torch takes."""
        if node.op_type not in ("Gather", "GatherND") or node.input[0] not in self._constants:
            return None
        if node.input[1] in self._constants or (node.op_type == "GatherND" and not self._has_one_index(node)):
            return None
        axis = next((attribute.i for attribute in node.attribute if attribute.name == "axis"), 0)
        rows = self._constants[node.input[0]].dims[axis]
        # The exporter names a node after torch's operator.
        return rows, 0 if node.name.startswith(("node_embedding", "node_index_select")) else -rows

    def only_reader(self, name: str, op_type: str) -> onnx.NodeProto | None:
        readers = self.readers[name]
        return readers[0] if len(readers) == 1 and readers[0].op_type == op_type and name not in self.outputs else None

    def after_relu(self, name: str) -> str:
        """A runtime fuses a ReLU into the operator before it, so that is where the result is quantized."""
        return name if self.clamp_after(name) == _UNBOUNDED else self.readers[name][0].output[0]

    def clamp_after(self, name: str) -> tuple[float, float]:
        """The bounds of a ReLU or ReLU6 that alone reads this tensor."""
        if self.only_reader(name, "Relu"):
            return 0.0, math.inf
        clip = self.only_reader(name, "Clip")
        if clip and len(clip.input) == 3 and self._constants.keys() >= set(clip.input[1:]):
            low, high = (numpy_helper.to_array(self._constants[bound]).item() for bound in clip.input[1:])
            if low == 0 < high:
                return low, high
        return _UNBOUNDED

    def distinguished(self, name: str) -> tuple[float, float]:
        """The range outside which the tensor's only reader gives the same result as at its ends."""
        if self.only_reader(name, "HardSwish"):
            return -3.0, math.inf
        if gate := self.only_reader(name, "HardSigmoid"):
            settings = {"alpha": 0.2, "beta": 0.5} | {attribute.name: attribute.f for attribute in gate.attribute}
            if settings["alpha"] > 0:
                return -settings["beta"] / settings["alpha"], (1 - settings["beta"]) / settings["alpha"]
        return _UNBOUNDED

    def _site(self, node: onnx.NodeProto, convolutions: set[str]) -> Site:
        layer = layer_at(node)
        site = Site(layer, node.input[0], node.output[0], helper.get_node_attr_value(node, "rank"))
        norm = self.only_reader(node.output[0], "BatchNormalization")
        if layer not in convolutions or norm is None or not self._constants.keys() >= set(norm.input[1:]):
            return site
        weight, bias, mean, variance = (numpy_helper.to_array(self._constants[name]) for name in norm.input[1:])
        gain = weight / np.sqrt(variance + next((a.f for a in norm.attribute if a.name == "epsilon"), 1e-5))
        return replace(site, output=norm.output[0], gain=gain, shift=bias - mean * gain)
