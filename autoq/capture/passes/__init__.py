"""Turns a captured graph into native steps. Each pass is a function from a graph to its new steps."""

from collections.abc import Callable
from dataclasses import replace

from autoq.capture.graph import Graph, Step, pruned
from autoq.capture.passes.attention import find_attention
from autoq.capture.passes.epilogues import fold_epilogues
from autoq.capture.passes.formulas import find_formulas, find_rotations
from autoq.capture.passes.lowering import leave_preludes, lower_elementwise, lower_layers
from autoq.capture.passes.quantization import add_quantizers, hand_codes_on, merge_quantizers
from autoq.capture.passes.rows import skip_unread_rows
from autoq.capture.passes.target import Target
from autoq.capture.sizes import Guards

PASSES: list[Callable[[Graph, Target], list[Step]]] = [
    find_formulas,
    find_rotations,
    find_attention,
    leave_preludes,
    lower_layers,
    fold_epilogues,
    lower_elementwise,
    fold_epilogues,
    add_quantizers,
    hand_codes_on,
    merge_quantizers,
    skip_unread_rows,
]


def optimized(graph: Graph, target: Target) -> Graph:
    graph = replace(graph, guards=Guards(graph.guards.conditions), constants=dict(graph.constants))
    for one_pass in PASSES:
        graph = replace(graph, steps=pruned(one_pass(graph, target), graph.outputs))
    return graph
