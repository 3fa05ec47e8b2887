"""Rules are found by the function itself, and never by its name.

A rule has its function's signature, after a Context, and is given views and sizes for tensors and their sizes. It adds
operations and returns their result, or returns None for a call that it does not cover. The tracer compares the result's
types and shapes with what torch gave, and records the call as opaque if they differ.
"""

from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor
from torch.nn import functional as F

from autoq.capture.graph_builder import GraphBuilder
from autoq.capture.tensors import Sharing
from autoq.engine.ir.dtypes import DType
from autoq.engine.ir.sizes import Guards
from autoq.engine.ir.views import Shape

RuleFunction = TypeVar("RuleFunction", bound=Callable[..., Any])

UNFIT = (TypeError, ValueError, IndexError, AttributeError, ZeroDivisionError)  # a rule met arguments of another kind


class Context(NamedTuple):
    graph: GraphBuilder
    guards: Guards
    dtype: DType  # of what torch gave


class Predicted(NamedTuple):
    """A rule's answer for a call that stays opaque, but whose result is known to have this shape."""

    shape: Shape
    order: Sequence[int] | None = None


class Rule(NamedTuple):
    general: Callable[..., Any] | None
    sharing: Sharing
    is_pure: bool  # with any arguments, it draws no random number and writes to no tensor but an in-place form's first
    first: Callable[..., Any] | None = None  # for some kinds of arguments. It leaves the others to the general one.

    def apply(self, context: Context, /, *args: Any, **kwargs: Any) -> Any:
        with suppress(*UNFIT):
            if self.first and (answer := self.first(context, *args, **kwargs)) is not None:
                return answer
        return self.general and self.general(context, *args, **kwargs)


RULES: dict[Any, Rule] = {}


def _functions(name: str) -> list[Any]:
    """Those of this name in `torch`, `Tensor` and `torch.nn.functional`, with their in-place forms."""
    names = [name] if name.startswith("__") else [name, f"{name}_"]
    found = [getattr(namespace, each, None) for namespace in (torch, Tensor, F) for each in names]
    functions = [function for function in found if callable(function)]
    if not functions:
        raise AttributeError(f"torch has no function {name}")
    return functions


def rule(
    *functions: Any, sharing: Sharing = Sharing.AS_SEEN, is_pure: bool = True, first: bool = False
) -> Callable[[RuleFunction], RuleFunction]:
    """Each of the functions is an object, or a name that means the same wherever torch has it.

    A function has one general rule, and may have one that is tried `first`.
    """

    def register(apply: RuleFunction) -> RuleFunction:
        for given in functions:
            for function in _functions(given) if isinstance(given, str) else [given]:
                known = RULES.get(function, Rule(None, sharing, is_pure))
                RULES[function] = known._replace(first=apply) if first else Rule(apply, sharing, is_pure, known.first)
        return apply

    return register
