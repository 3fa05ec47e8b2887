"""Finds the module at which tracing or converting a model failed."""

import traceback
from collections.abc import Iterator
from typing import Any

from torch import fx, nn


def _variables(error: BaseException | None) -> Iterator[dict[str, Any]]:
    """Those of each frame that the error or its causes passed through, the innermost last."""
    while error is not None:
        for frame, _ in traceback.walk_tb(error.__traceback__):
            yield frame.f_locals
        error = error.__cause__


def failing_module(error: BaseException, model: nn.Module) -> str | None:
    """The innermost module that was running, or else the one that made the traced operation which has no ONNX form."""
    names = {id(module): name for name, module in model.named_modules()}
    running = converting = None
    for variables in _variables(error):
        running = names.get(id(variables.get("self"))) or running
        if isinstance(node := variables.get("node"), fx.Node) and node.meta.get("nn_module_stack"):
            path, _ = list(node.meta["nn_module_stack"].values())[-1]
            converting = path.partition(".")[2]  # the first name is the wrapper's for the model
    return running or converting or None
