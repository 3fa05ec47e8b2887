"""Small graphs, built by hand."""

from autoq.engine.ir.activations import Activate, Activation
from autoq.engine.ir.dtypes import FLOAT32
from autoq.engine.ir.graph import Graph
from autoq.engine.ir.layers import Dimensions, Product, Quantization
from autoq.engine.ir.ops import ApplyLayer, Elementwise, Function, Reduce
from autoq.engine.ir.sizes import Guards, symbol
from autoq.engine.ir.views import View

WIDTH = 8


class Sketch:
    """Its input `x` is [batch, tokens, WIDTH], and was seen with a batch of one."""

    def __init__(self):
        self.batch, self.tokens = symbol(0, 1), symbol(1, 5)
        self.x = View.new(FLOAT32, (self.batch, self.tokens, WIDTH))
        self.ops = []

    def add(self, op):
        self.ops.append(op)
        return op.out

    def apply(self, function, *operands):
        like = max((each for each in operands if isinstance(each, View)), key=lambda view: view.shape[-1] != 1)
        return self.add(Elementwise(function=Function(function), operands=operands, out=same_as(like)))

    def activate(self, name, x):
        return self.add(Activate(activation=Activation(name), x=x, out=same_as(x)))

    def mean(self, x):
        out = View.new(FLOAT32, (*x.shape[:-1], 1), x.order)
        return self.add(Reduce(kind="mean", x=x, axes=(x.rank - 1,), out=out))

    def layer(self, name, x):
        return self.add(ApplyLayer(x=x, layers=(name,), out=View.new(FLOAT32, x.shape)))

    def graph(self, *outputs):
        guards = Guards()
        for size in self.batch, self.tokens:
            guards.at_most(1, size)
        return Graph([self.x], self.ops, outputs, [self.batch, self.tokens], guards)


def same_as(view):
    return View.new(view.dtype, view.shape, view.order)


def float_layer(name):
    weights = {"data": View.of_weight(f"{name}.weight", FLOAT32, (WIDTH, WIDTH)), "type": "float32", "outputs": WIDTH}
    weights |= {"output_stride": WIDTH, "input_stride": 1}
    return Product(Dimensions(WIDTH, WIDTH), weights, bias=View.of_weight(f"{name}.bias", FLOAT32, (WIDTH,)))


def int8_layer(quantization=None):
    return Product(Dimensions(WIDTH, WIDTH), {}, quantization=quantization or Quantization(255, per_token=True))
