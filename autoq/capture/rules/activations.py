"""Rules for activation functions."""

from functools import partial
from typing import Any

from torch.nn import functional as F

from autoq.capture.rules.pointwise import elementwise_result
from autoq.capture.rules.registry import Context, Predicted, rule
from autoq.engine.ir.activations import Activate, Activation, ActivationKind, PRelu
from autoq.engine.ir.dtypes import FLOAT32
from autoq.engine.ir.views import View

_LARGEST_EXPONENT = 80  # past this, torch's softplus overflows on the way
_ORDINARY = 1e-30, 1e30  # sizes whose inverses are ordinary floats too


def _activate(
    kind: ActivationKind, context: Context, x: View, /, inplace: bool = False, parameters: tuple[Any, ...] = ()
) -> View | Predicted:
    predicted = elementwise_result(context, x)
    if x.dtype != FLOAT32 or not all(isinstance(parameter, int | float) for parameter in parameters):
        return predicted
    activation = Activation(kind, tuple(map(float, parameters)))
    return context.graph.add(Activate(activation=activation, x=x, out=View.new(FLOAT32, *predicted)))


for _name in "relu", "relu6", "silu", "sigmoid", "tanh", "hardswish", "hardsigmoid", "selu", "mish":
    rule(_name)(partial(_activate, ActivationKind(_name)))


@rule("gelu")
def _gelu(context: Context, x: View, approximate: str = "none") -> View | Predicted:
    return _activate(ActivationKind.GELU_TANH if approximate == "tanh" else ActivationKind.GELU, context, x)


@rule("leaky_relu")
def _leaky_relu(context: Context, x: View, negative_slope: Any = 0.01, inplace: bool = False) -> View | Predicted:
    return _activate(ActivationKind.LEAKY_RELU, context, x, parameters=(negative_slope,))


@rule(F.elu)
def _elu(context: Context, x: View, alpha: Any = 1.0, inplace: bool = False) -> View | Predicted:
    return _activate(ActivationKind.ELU, context, x, parameters=(alpha,))


def _is_ordinary(number: Any) -> bool:
    return isinstance(number, int | float) and _ORDINARY[0] < abs(number) < _ORDINARY[1]


@rule("celu")
def _celu(context: Context, x: View, alpha: Any = 1.0, inplace: bool = False) -> View | Predicted:
    if not (_is_ordinary(alpha) and alpha > 0):
        return elementwise_result(context, x)
    return _activate(ActivationKind.CELU, context, x, parameters=(alpha,))


@rule("softplus")
def _softplus(context: Context, x: View, beta: Any = 1.0, threshold: Any = 20.0) -> View | Predicted:
    if not (_is_ordinary(beta) and isinstance(threshold, int | float) and threshold <= _LARGEST_EXPONENT):
        return elementwise_result(context, x)
    return _activate(ActivationKind.SOFTPLUS, context, x, parameters=(beta, threshold))


@rule(F.logsigmoid)
def _log_sigmoid(context: Context, x: View) -> View | Predicted:
    return _softplus(context, x, beta=-1.0)


@rule("prelu")
def _prelu(context: Context, x: View, weight: View) -> View | None:
    """Its slopes are for the second axis. A single one is taken to be for whichever axis is innermost."""
    if x.dtype != FLOAT32 or not x.rank or weight.rank > 1:
        return None
    is_shared = all(context.guards.equal(size, 1) for size in weight.shape)
    if not (is_shared or (weight.strides == (1,) and context.guards.match(weight.shape, x.shape[1:2]))):
        return None
    channels = x.order[-1] if is_shared else 1
    axes = [*(axis for axis in x.order if axis != channels), channels]
    slopes = View(weight.buffer, (x.shape[channels],), (0 if is_shared else 1,), weight.offset)
    x = x.permuted(axes)
    out = context.graph.add(PRelu(x=x, slopes=slopes, out=View.new(FLOAT32, x.shape)))
    return out.permuted([*map(axes.index, range(x.rank))])
