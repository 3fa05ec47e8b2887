"""The torch functions whose meaning the compiler relies on. Any other is recorded as an opaque operation."""

from autoq.capture.rules import activations, indices, networks, pointwise, reshaping
from autoq.capture.rules.registry import RULES, Context, Predicted

__all__ = ["RULES", "Context", "Predicted", "activations", "indices", "networks", "pointwise", "reshaping"]
