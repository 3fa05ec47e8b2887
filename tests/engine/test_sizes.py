"""Sizes and views say what Python and torch would, for every shape that their guards let through."""

import itertools

import torch
from hypothesis import assume, given, settings
from hypothesis import strategies as st

from autoq.capture.rules.reshaping import indexed
from autoq.engine.ir.dtypes import INT64
from autoq.engine.ir.sizes import Guards, evaluator, hint, product, symbol
from autoq.engine.ir.views import View

formulas = st.recursive(
    st.sampled_from(["a", "b", "1", "2", "3", "12"]),
    lambda inner: st.builds(
        str.format,
        st.sampled_from(["({}+{})", "({}-{})", "({}*{})", "({}//({}*0+b+a*2))", "({}*{}//4)", "({}*b//b+{})"]),
        inner,
        inner,
    ),
    max_leaves=8,
)


@settings(max_examples=200)
@given(formulas)
def test_arithmetic(formula):
    size = eval(formula, {"a": symbol(0, 5), "b": symbol(1, 8)})
    assert hint(size) == eval(formula, {"a": 5, "b": 8})
    for a, b in (1, 1), (7, 2), (4, 31):
        assert evaluator(size)([a, b]) == eval(formula, {"a": a, "b": b})


ends = st.none() | st.integers(-5, 5)
slices = st.builds(slice, ends, ends, st.sampled_from([None, 2])) | st.just(slice(None))


@settings(max_examples=200)
@given(
    st.tuples(*[st.integers(1, 4)] * 2),
    st.permutations(range(3)),
    st.tuples(slices, st.none() | slices),
    st.integers(0, 3),
)
def test_views(seen, order, index, cut):
    guards = Guards()
    view = indexed(guards, View.new(INT64, (symbol(0, seen[0]), symbol(1, seen[1]), 6)).permuted(order), index)
    assume(all(guards.at_most(1, size) for size in view.shape))
    merged = view.reshaped((*view.shape[:cut], product(view.shape[cut:])), guards)

    def hold(sizes):
        return all(condition.holds(sizes) for condition in guards.conditions)

    assert hold(seen)
    for sizes in filter(hold, itertools.product(range(1, 8), repeat=2)):
        base = torch.arange(sizes[0] * sizes[1] * 6).view(*sizes, 6)
        expected = base.permute(order)[index]
        for own, wanted in (
            (view, expected),
            (merged, expected.reshape(*expected.shape[:cut], expected.shape[cut:].numel())),
        ):
            assert own is None or base.as_strided(*evaluator((own.shape, own.strides, own.offset))(sizes)).equal(wanted)
