"""The verifier refuses each kind of slip that a pass can make, and names the pass."""

from dataclasses import replace

import pytest
from engine.graphs import WIDTH, Sketch, same_as

from autoq.engine.ir.activations import Activation
from autoq.engine.ir.checker import InvalidGraph
from autoq.engine.ir.dtypes import FLOAT32, INT64
from autoq.engine.ir.image_ops import NormParameters
from autoq.engine.ir.native_ops import Normalize
from autoq.engine.ir.native_tensors import Map, MapOperation
from autoq.engine.ir.ops import Arange, Copy, Foreign, Opaque
from autoq.engine.ir.sizes import symbol
from autoq.engine.ir.verify import verify
from autoq.engine.ir.views import View
from autoq.engine.passes import optimized
from autoq.engine.passes.emitter import in_map_axes
from autoq.engine.passes.target import Target


def read_too_early(sketch):
    out = sketch.activate("tanh", sketch.activate("relu", sketch.x))
    sketch.ops.reverse()
    return out


def written_twice(sketch):
    return sketch.add(Copy(x=sketch.x, out=sketch.activate("relu", sketch.x)))


def written_in_part(sketch):
    return sketch.add(Copy(x=sketch.x.narrowed(2, 0, 4), out=same_as(sketch.x).narrowed(2, 0, 4)))


def never_written(sketch):
    return same_as(sketch.x)


def past_the_end(sketch):
    return sketch.activate("relu", sketch.x.narrowed(1, 1, sketch.tokens))


def past_the_end_in_a_larger_batch(sketch):
    return sketch.activate("relu", replace(sketch.x, strides=(2 * sketch.x.strides[0], WIDTH, 1)))


def a_symbol_used_too_early(sketch):
    count = symbol(2, 3)
    out = sketch.add(Arange(start=0, step=1, out=View.new(INT64, (count,))))
    sketch.add(Opaque(function=Foreign("unique"), args=(sketch.x,), binds=(count,), out=(View.new(FLOAT32, (count,)),)))
    return out


def of_another_type(sketch):
    return sketch.add(Copy(x=sketch.x, out=View.new(INT64, sketch.x.shape)))


def of_a_shape_that_is_equal_only_by_chance(sketch):
    return sketch.add(Copy(x=sketch.x, out=View.new(FLOAT32, (1, sketch.tokens, WIDTH))))


def rows_in_another_order(sketch):
    rows = sketch.x.reshaped((sketch.batch * sketch.tokens, WIDTH))
    out = View.new(FLOAT32, sketch.x.shape, (1, 0, 2))
    return sketch.add(Normalize(kind="rms_norm", x=rows, norm=NormParameters(1e-6), out=out))


def an_activation_in_a_transposing_copy(sketch):
    (x,), out = in_map_axes([sketch.x], View.new(FLOAT32, sketch.x.shape, (0, 2, 1)))
    return sketch.add(Map(operation=MapOperation.COPY, operands=(x,), activation=Activation("relu"), out=out))


@pytest.mark.parametrize(
    ("slip", "message"),
    [
        (read_too_early, "read before it is written, in .* = Activate"),
        (written_twice, "second writer, in .* = Copy"),
        (written_in_part, "written once"),
        (never_written, "read before it is written, in the outputs"),
        (past_the_end, "outside its buffer"),
        (past_the_end_in_a_larger_batch, "outside its buffer"),
        (a_symbol_used_too_early, "used before it is bound"),
        (of_another_type, "x is float32, and must be int64"),
        (of_a_shape_that_is_equal_only_by_chance, r"x has the shape \[s0, s1, 8\], and needs \[1, s1, 8\]"),
        (rows_in_another_order, "its readers take it in another order"),
        (an_activation_in_a_transposing_copy, "it cannot transpose"),
    ],
)
def test_a_slip_is_refused(slip, message):
    sketch = Sketch()
    graph = sketch.graph(slip(sketch))
    with pytest.raises(InvalidGraph, match=message):
        verify(graph)


def test_a_guard_makes_two_sizes_equal():
    sketch = Sketch()
    graph = sketch.graph(of_a_shape_that_is_equal_only_by_chance(sketch))
    graph.guards.fixed(sketch.batch)
    assert [type(op) for op in optimized(graph, Target(), []).ops] == [Copy]


def test_a_failure_names_the_pass():
    def drop_the_first(graph, target):
        return graph.ops[1:]

    sketch = Sketch()
    graph = sketch.graph(sketch.activate("tanh", sketch.activate("relu", sketch.x)))
    with pytest.raises(InvalidGraph, match=r"^after drop_the_first: "):
        optimized(graph, Target(), [drop_the_first])
