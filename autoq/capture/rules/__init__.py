"""The torch functions whose meaning the compiler relies on. Any other is recorded as an opaque operation."""

from autoq.capture.rules import (  # noqa: F401  (each registers its rules)
    activations,
    assignments,
    copies,
    indices,
    networks,
    pointwise,
    products,
    reductions,
    reshaping,
)
from autoq.capture.rules.registry import RULES, UNFIT, Context, Predicted

__all__ = ["RULES", "UNFIT", "Context", "Predicted"]
