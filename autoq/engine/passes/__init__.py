"""Rewrites a captured graph into native operations. A pass is a function from a graph to its new operations."""

import logging
from collections.abc import Callable, Sequence
from dataclasses import replace

from autoq.engine.ir.graph import Graph, pruned
from autoq.engine.ir.ops import Op
from autoq.engine.ir.sizes import Guards
from autoq.engine.ir.text import as_text
from autoq.engine.ir.verify import Verifier
from autoq.engine.passes.attention import lower_attention
from autoq.engine.passes.concatenations import concatenate_last
from autoq.engine.passes.early_codes import quantize_early
from autoq.engine.passes.elementwise import lower_activations, lower_elementwise
from autoq.engine.passes.epilogues import fold_epilogues
from autoq.engine.passes.formulas import find_formulas
from autoq.engine.passes.images import lower_channelwise, lower_image_activations
from autoq.engine.passes.indices import guards_first, lower_indices
from autoq.engine.passes.lowering import lower_layers
from autoq.engine.passes.quantization import add_quantizers, merge_quantizers
from autoq.engine.passes.recurrent import lower_recurrent
from autoq.engine.passes.rotations import find_rotations
from autoq.engine.passes.rows import skip_unread_rows
from autoq.engine.passes.stores import hand_results_on, join_late
from autoq.engine.passes.target import Target

Pass = Callable[[Graph, Target], Sequence[Op]]

PASSES: tuple[Pass, ...] = (
    find_formulas,
    find_rotations,
    lower_attention,
    lower_indices,
    lower_recurrent,
    concatenate_last,
    lower_layers,
    fold_epilogues,
    lower_channelwise,
    fold_epilogues,
    lower_elementwise,
    fold_epilogues,
    lower_image_activations,
    lower_activations,
    join_late,
    add_quantizers,
    quantize_early,
    hand_results_on,
    merge_quantizers,
    skip_unread_rows,
    guards_first,
)


def _log(graph: Graph, after: str) -> None:
    logger = logging.getLogger("autoq.engine")
    if logger.isEnabledFor(logging.DEBUG):
        logger.debug("after %s:\n%s", after, as_text(graph))


def optimized(graph: Graph, target: Target, passes: Sequence[Pass] = PASSES) -> Graph:
    """Raises InvalidGraph, with the name of the pass, if one breaks a rule. The given graph stays as it is."""
    graph = replace(graph, ops=pruned(graph.ops, graph.outputs), guards=Guards(graph.guards.conditions))
    verify = Verifier()
    _log(graph, "capture")
    verify(graph, "capture")
    for rewrite in passes:
        ops = rewrite(graph, target)
        if list(ops) != list(graph.ops):
            graph = replace(graph, ops=pruned(ops, graph.outputs))
            _log(graph, rewrite.__name__)
            verify(graph, rewrite.__name__)
    return graph
