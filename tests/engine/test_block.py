"""C works out a program's sizes and guards as Python defines them."""

import itertools

import numpy as np
import pytest

from autoq.engine.ir.sizes import Condition, evaluator, symbol
from autoq.engine.native.library import OtherBranch
from autoq.engine.program.block import block_of
from autoq.engine.program.native_call import native_call
from autoq.engine.program.runner import SIZES, Runner
from autoq.quant.kernels.engine import engine

pytestmark = pytest.mark.skipif(engine() is None, reason="no engine")
A, B = symbol(0, 7), symbol(1, 3)


def bound(sizes=(), guards=()):
    """A function from the symbols to those sizes."""
    declarations = engine().declarations
    block = block_of(native_call([], guards, [], declarations), 2, declarations, sizes)
    runner = Runner(engine().library, block, [])
    return lambda *symbols: tuple(runner.bind(symbols)[SIZES + block.size_numbers[size]] for size in sizes)


def test_sizes_are_pythons_with_quotients_floored():
    sizes = (0, 5, A, 3 * A * B - 2 * B + 1, (A - 5) // 2, (A * A + 1) // (B - 9), (A // B + 1) // 3 * B)
    evaluate = bound(sizes)
    for symbols in itertools.product(range(1, 9), repeat=2):
        assert evaluate(*symbols) == evaluator(sizes)(symbols)


@pytest.mark.parametrize("relation", ["==", "!=", ">=", "<"])
def test_a_guard_fails_where_its_condition_does(relation):
    condition = Condition(A - B, relation)
    for a in 2, 3, 4:
        if condition.holds((a, 3)):
            assert bound([A], [condition])(a, 3) == (a,)
        else:
            with pytest.raises(OtherBranch):
                bound([A], [condition])(a, 3)


def test_a_division_by_zero_is_a_miss_and_an_overflow_an_error():
    with pytest.raises(OtherBranch):
        bound([A // B])(1, 0)
    with pytest.raises(MemoryError):
        bound([A * B])(np.iinfo(np.int64).max, 2)
