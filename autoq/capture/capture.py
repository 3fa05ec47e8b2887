"""Records what a module does on one call, as a graph for any call of the same kind.

The module's own code runs, on a copy of it, so matching goes by operations and never by class names.
"""

import copy
import operator
from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from autoq.capture.assumptions import Assumptions
from autoq.capture.calls import Arguments
from autoq.capture.compiled import Graph, NotCaptured, Tracer, fixed_widths, settled
from autoq.capture.trees import Rebuilder, Spec, Tree, built
from autoq.errors import one_line


@dataclass(frozen=True)
class Capture:
    graph: Graph
    rebuild: Rebuilder  # the module's output and, if it changes them, its arguments after the call
    differentiable: list[bool]


def _stand_in(tracer: Tracer, name: str, layer: nn.Module) -> nn.Module:
    twin = object.__new__(type(layer))
    vars(twin).update(vars(layer), forward=partial(tracer.call_layer, name, layer))
    return twin


def _traced(
    tracer: Tracer, twin: nn.Module, assumptions: Assumptions, spec: Spec, inputs: list[Tensor]
) -> tuple[Tree, list[Tensor]]:
    """Also returns the tensors that the arguments then hold."""
    args, kwargs = passed = built(spec, inputs, {})
    before = Tree(passed)
    with tracer, assumptions.noticing():
        output = type(twin).forward(twin, *args, **kwargs)
    after = Tree(passed, settle=settled)
    changed = after.spec != spec or not all(map(operator.is_, after.tensors, inputs))
    return Tree((output, passed) if changed else (output,), before.containers, settled), after.tensors


def capture(
    module: nn.Module,
    layers: Mapping[str, nn.Module],
    assumptions: Assumptions,
    arguments: Arguments,
) -> tuple[Capture, list[Tensor]]:
    """Also returns what the module's own code gave."""
    tracer = Tracer(assumptions.tensors)
    memo: dict[int, Any] = dict(assumptions.tensors)
    memo |= {id(layer): _stand_in(tracer, name, layer) for name, layer in layers.items()}
    memo |= {id(record): record for record in [vars(module).get("_autoq")]}
    gradients = torch.is_grad_enabled()
    try:
        with torch.inference_mode(False), torch.set_grad_enabled(gradients):
            twin = copy.deepcopy(module, memo)
            untouched = Assumptions(twin)
            given = [x.detach().clone().requires_grad_(gradients and x.requires_grad) for x in arguments.tensors]
            views = tracer.add_inputs(given, fixed_widths(layers))
            result, held = _traced(tracer, twin, assumptions, arguments.spec, given)
            graph = tracer.graph(views, result.tensors, held)
    except Exception as error:
        raise NotCaptured(f"it cannot be traced ({one_line(error)})") from error
    spec, expected = result.spec, [tensor.detach() for tensor in result.tensors]
    differentiable = [gradients and tensor.requires_grad for tensor in result.tensors]
    del result, given, held
    if not (untouched.hold() and assumptions.hold()) or tracer.has_leaked():
        raise NotCaptured("it keeps state between calls")
    return Capture(graph, Rebuilder(spec, arguments.spec), differentiable), expected
