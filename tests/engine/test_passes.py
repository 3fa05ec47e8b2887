"""What the passes make of small graphs."""

import math

import pytest
from engine.graphs import Sketch, float_layer, int8_layer

from autoq.engine.ir.activations import Activate
from autoq.engine.ir.image_ops import Norm
from autoq.engine.ir.layers import Quantization
from autoq.engine.ir.native_ops import Linear, Normalize
from autoq.engine.ir.native_tensors import Select, Span
from autoq.engine.ir.text import as_text
from autoq.engine.passes import optimized
from autoq.engine.passes.formulas import find_formulas
from autoq.engine.passes.target import Target


class Written:
    """Adds an operation to a sketch for each Python operator."""

    def __init__(self, sketch, view):
        self.sketch, self.view = sketch, view

    def then(self, function, *others, reflected=False):
        operands = [self.view, *(other.view if isinstance(other, Written) else other for other in others)]
        return Written(self.sketch, self.sketch.apply(function, *(operands[::-1] if reflected else operands)))

    def activate(self, name):
        return Written(self.sketch, self.sketch.activate(name, self.view))

    def mean(self):
        return Written(self.sketch, self.sketch.mean(self.view))


for method, function in {"add": "add", "sub": "subtract", "mul": "multiply", "truediv": "divide"}.items():
    setattr(Written, f"__{method}__", lambda x, other, function=function: x.then(function, other))
    setattr(Written, f"__r{method}__", lambda x, other, function=function: x.then(function, other, reflected=True))


def formula_in(write):
    """What stands for the last operation."""
    sketch = Sketch()
    graph = sketch.graph(write(Written(sketch, sketch.x)).view)
    return optimized(graph, Target(), [find_formulas]).ops[-1]


def standardized(x, eps=1e-5):
    centred = x - x.mean()
    return centred / ((centred * centred).mean() + eps).then("sqrt")


@pytest.mark.parametrize(
    ("name", "write"),
    [
        ("relu", lambda x: x.then("clamp", 0.0, math.inf)),
        ("relu6", lambda x: x.then("clamp", 0.0, 6.0)),
        ("silu", lambda x: x.activate("sigmoid") * x),
        ("silu", lambda x: x / (1 + x.then("negate").then("exp"))),
        ("quick_gelu", lambda x: x * (1.702 * x).activate("sigmoid")),
        ("gelu", lambda x: x * 0.5 * (1.0 + (x / math.sqrt(2)).then("erf"))),
        ("gelu_tanh", lambda x: 0.5 * x * (1 + (x * 0.7978845608 * (1 + 0.044715 * x * x)).activate("tanh"))),
        ("gelu_tanh", lambda x: 0.5 * x * (1 + (0.79788456 * (x + 0.044715 * x.then("power", 3.0))).activate("tanh"))),
        ("hardswish", lambda x: x * (x + 3).activate("relu6") / 6),
        ("hardswish", lambda x: x * x.activate("hardsigmoid")),
    ],
)
def test_an_activation_is_known_however_it_is_ordered(name, write):
    op = formula_in(write)
    assert isinstance(op, Activate) and op.activation.kind == name


@pytest.mark.parametrize(
    ("kind", "eps", "write"),
    [
        ("layer_norm", 1e-5, standardized),
        ("layer_norm", 0.25, lambda x: standardized(x, 0.25)),
        ("rms_norm", 1e-12, lambda x: (x.then("power", 2).mean() + 1e-12).then("rsqrt") * x),
        ("rms_norm", 0, lambda x: x / (x * x).mean().then("power", 0.5)),
    ],
)
def test_a_norm_is_known_with_its_epsilon(kind, eps, write):
    op = formula_in(write)
    assert isinstance(op, Norm) and (op.kind, op.parameters.eps) == (kind, eps)


@pytest.mark.parametrize(
    "write",
    [
        lambda x: x.then("clamp", 1e-30, math.inf),
        lambda x: x.then("clamp", 0.0, 1e30),
        lambda x: x.activate("relu") + 1e-12,
        lambda x: (x.activate("relu") + 1e8) - 1e8,
        lambda x: x.activate("relu") * 1e30 * 1e-30,
        lambda x: x.activate("tanh") * x / x,
        lambda x: x * (1.70201 * x).activate("sigmoid"),
        lambda x: standardized(x).then("clamp", -5.0, 5.0),
        lambda x: standardized(x - 3e38),
        lambda x: x / ((x * x).mean().then("sqrt") + 1e-12),
        lambda x: (x - x.mean()) / ((x * x).mean() - x.mean() * x.mean() + 1e-5).then("sqrt"),
    ],
)
def test_a_formula_that_differs_anywhere_is_kept(write):
    op = formula_in(write)
    assert not isinstance(op, Activate | Norm) or op.activation.kind == "clamp"


def test_a_mean_is_subtracted_as_written_where_no_epsilon_hides_its_rounding():
    assert formula_in(lambda x: standardized(x, 0)).kind == "rms_norm"


def test_a_norm_of_transposed_rows_takes_them_in_memory_order():
    sketch = Sketch()
    (op,) = optimized(sketch.graph(standardized(Written(sketch, sketch.x.permuted((1, 0, 2)))).view), Target()).ops
    assert isinstance(op, Normalize) and op.out.shape == sketch.x.shape and op.x.is_flat()


def test_a_layer_takes_in_its_residual_and_activation():
    sketch = Sketch()
    graph = sketch.graph(sketch.activate("relu", sketch.apply("add", sketch.layer("fc", sketch.x), sketch.x)))
    assert as_text(graph).splitlines() == [
        "input %0: float32[s0, s1, 8]",
        "guard s0-1 >= 0",
        "guard s1-1 >= 0",
        "%1: float32[s0, s1, 8] = ApplyLayer(x=%0)  # fc",
        "%2: float32[s0, s1, 8] = Elementwise(function=add, operands=[%1, %0])",
        "%3: float32[s0, s1, 8] = Activate(activation=relu, x=%2)",
        "output %3",
    ]
    assert as_text(optimized(graph, Target({"fc": float_layer("fc")}))).splitlines()[3:] == [
        "%1: float32[s0, s1, 8] = Linear(x=%0[s0*s1, 8], shape=[s0, s1, 8], other=%0[s0*s1, 8], activation=relu)  # fc",
        "output %1",
    ]


def test_a_result_that_the_caller_gets_too_is_not_folded():
    sketch = Sketch()
    y = sketch.layer("fc", sketch.x)
    linear, activation = optimized(sketch.graph(y, sketch.activate("relu", y)), Target({"fc": float_layer("fc")})).ops
    assert (linear.activation, activation.activation.kind) == (None, "relu")


def test_layers_share_codes_only_where_they_quantize_alike():
    sketch, shared = Sketch(), Quantization(255, per_token=True)
    layers = {"a": int8_layer(shared), "b": int8_layer(shared), "c": int8_layer(Quantization(127, per_token=True))}
    quantizer, a, b, c = optimized(sketch.graph(*(sketch.layer(name, sketch.x) for name in layers)), Target(layers)).ops
    assert quantizer.codes == (a.x, c.x) and b.x == a.x != c.x


def test_a_layer_works_only_on_the_token_that_is_read():
    sketch = Sketch()
    first_token = sketch.layer("fc", sketch.x).narrowed(1, 0, 1)
    select, linear = optimized(sketch.graph(first_token), Target({"fc": float_layer("fc")})).ops
    assert isinstance(select, Select) and select.demands == (Span(0, 1),)
    assert isinstance(linear, Linear) and linear.chosen == select.out
