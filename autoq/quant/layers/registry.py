"""Layer types that are another way of writing layers that autoq knows."""

from collections.abc import Callable
from typing import Any

from torch import Tensor, nn

Convert = Callable[[Any], nn.Module]

CONVERTERS: dict[type | str, Convert] = {}


def register_layer(layer_type: type[nn.Module], convert: Convert) -> None:
    """Makes `layer_type` quantizable. `convert(layer)` returns a module that computes the same.

    That is either a torch layer that autoq knows, such as `nn.Linear`, or a module built from such layers.
    Register the type before loading a saved model that uses it, too.
    """
    CONVERTERS[layer_type] = convert


def linear_of(weight: Tensor, bias: Tensor | None) -> nn.Linear:
    """A linear layer on these very tensors."""
    linear = nn.Linear(weight.shape[1], weight.shape[0], bias=False, device="meta")
    linear.weight = nn.Parameter(weight.detach(), requires_grad=False)
    if bias is not None:
        linear.bias = nn.Parameter(bias.detach(), requires_grad=False)
    return linear.eval()


# By name, since importing transformers takes seconds and it may not be installed.
CONVERTERS["transformers.pytorch_utils.Conv1D"] = lambda layer: linear_of(layer.weight.t(), layer.bias)
