"""Rules for activation functions."""

from functools import partial

from autoq.capture.rules.pointwise import elementwise_result
from autoq.capture.rules.registry import Context, Predicted, rule
from autoq.engine.ir.activations import Activate, Activation, ActivationKind
from autoq.engine.ir.dtypes import FLOAT32
from autoq.engine.ir.views import View

rule("leaky_relu", "elu", "mish", "softplus")(elementwise_result)


def _activate(kind: ActivationKind, context: Context, x: View, /, inplace: bool = False) -> View | Predicted:
    predicted = elementwise_result(context, x)
    if x.dtype != FLOAT32:
        return predicted
    return context.graph.add(Activate(activation=Activation(kind), x=x, out=View.new(FLOAT32, *predicted)))


for _name in "relu", "relu6", "silu", "sigmoid", "tanh", "hardswish", "hardsigmoid":
    rule(_name)(partial(_activate, ActivationKind(_name)))


@rule("gelu")
def _gelu(context: Context, x: View, approximate: str = "none") -> View | Predicted:
    return _activate(ActivationKind.GELU_TANH if approximate == "tanh" else ActivationKind.GELU, context, x)
