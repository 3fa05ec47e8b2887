"""Says what a call of a model ran as programs, and why any module ran its own code."""

from collections.abc import Callable
from typing import Any

from torch import nn

from autoq.capture.compiler import facts_of
from autoq.capture.executor import Executor
from autoq.capture.fused import IN_FLOAT, fused_in
from autoq.capture.generation.generate import Generate


def fusion_of(model: nn.Module, call: Callable[[], Any]) -> list[dict[str, Any]]:
    """An entry for each module that `call` reached, outermost first, and for a `generate` that last fell back."""
    forwards = fused_in(model)
    for forward in forwards.values():
        forward.last = None
    call()
    found: list[dict[str, Any]] = []
    for name, forward in forwards.items():
        if isinstance(last := forward.last, Executor):
            found.append({"module": name, "fused": True} | facts_of(last))
        elif last not in (None, IN_FLOAT):
            found.append({"module": name, "fused": False, "reason": last})
        generate = vars(forward.module).get("generate")
        if isinstance(generate, Generate) and generate.fallback:
            found.append({"module": f"{name}.generate".lstrip("."), "fused": False, "reason": generate.fallback})
    return found
