"""Drops work on tokens that nothing reads.

A classifier keeps only the first or last token. The operators before that which treat each token by itself, such as the
last block's feed-forward layers, can be given that token alone.
"""

from collections import defaultdict
from collections.abc import Callable

import numpy as np
import onnx
from onnx import helper, numpy_helper

_ELEMENTWISE = {"Add", "Sub", "Mul", "Div", "Relu", "Gelu", "Tanh", "Sigmoid", "Erf", "Identity"}
_ENDS = {0: (0, 1), -1: (-1, 2**62)}  # as slices, which also leave an axis of size 1 to broadcast as before


def _attribute(node: onnx.NodeProto, name: str, default: int) -> int:
    return next((attribute.i for attribute in node.attribute if attribute.name == name), default)


def keep_read_tokens(graph: onnx.GraphProto, is_linear: Callable[[onnx.NodeProto], bool]) -> None:
    """Edits a graph that still has its `value_info`, and whose tokens lie along axis 1 of 3."""
    if any(attribute.HasField("g") for node in graph.node for attribute in node.attribute):
        return  # a subgraph reads tensors without naming them as inputs
    constants = {tensor.name: tensor for tensor in graph.initializer}
    ranks = {value.name: len(value.type.tensor_type.shape.dim) for value in (*graph.input, *graph.value_info)}
    ranks |= {name: len(tensor.dims) for name, tensor in constants.items()}
    nodes = list(graph.node)
    readers: dict[str, set[int]] = defaultdict(set, {output.name: {-1} for output in graph.output})
    for place, node in enumerate(nodes):
        for name in node.input:
            readers[name].add(place)

    def is_tokenwise(node: onnx.NodeProto) -> bool:
        normalizes = node.op_type == "LayerNormalization" and _attribute(node, "axis", -1) in (-1, 2)
        plain = all(ranks.get(name) == 3 or (name in constants and ranks[name] <= 1) for name in node.input)
        kind = node.op_type in _ELEMENTWISE or normalizes or is_linear(node)
        return kind and plain and len(node.output) == 1 and ranks.get(node.output[0]) == 3

    slices: dict[int, list[onnx.NodeProto]] = defaultdict(list)  # to go before each node
    for last, pick in enumerate(nodes):
        if pick.op_type != "Gather" or _attribute(pick, "axis", 0) != 1 or pick.input[1] not in constants:
            continue
        index = numpy_helper.to_array(constants[pick.input[1]])
        if index.ndim or int(index) not in _ENDS:
            continue
        region = {last}
        for place in reversed(range(last)):
            if is_tokenwise(nodes[place]) and (read_by := readers[nodes[place].output[0]]) and read_by <= region:
                region.add(place)
        if not any(is_linear(nodes[place]) for place in region):
            continue
        bounds = {f"autoq_token_{last}_{i}": value for i, value in enumerate((*_ENDS[int(index)], 1))}
        graph.initializer.extend(numpy_helper.from_array(np.array([v], np.int64), name) for name, v in bounds.items())
        cut = {nodes[place].output[0]: nodes[place].output[0] for place in region}
        for place in sorted(region - {last}):
            for slot, name in enumerate(nodes[place].input):
                if ranks[name] == 3:
                    if name not in cut:
                        cut[name] = f"{name}_token_{last}"
                        slices[place].append(helper.make_node("Slice", [name, *bounds], [cut[name]]))
                    nodes[place].input[slot] = cut[name]
    ordered = [node for place, own in enumerate(nodes) for node in (*slices[place], own)]
    del graph.node[:]
    graph.node.extend(ordered)
