"""Masks, positions and the branches on them run natively, and give exactly what torch does."""

import pytest
import torch
from quant.programs import Around, steps_of, variants_of
from torch import nn
from torch.nn import functional as F

import autoq
from autoq.engine.ir.native_indices import Evaluate, Require
from autoq.engine.ir.native_tensors import Attention
from autoq.engine.ir.ops import Op
from autoq.quant.kernels.engine import engine

pytestmark = pytest.mark.skipif(engine() is None, reason="no engine")


@pytest.fixture(autouse=True)
def _no_gradients():
    with torch.no_grad():
        yield


def quantized(run):
    return autoq.quantize(Around(run, fc=nn.Linear(8, 8)).eval(), autoq.Choice("weight_only"))


def left_to_torch(model):
    return [step.action for step in model.forward.last.program.steps if isinstance(step.action, Op)]


def positions(ids):
    return torch.arange(ids.shape[1])


def arithmetic(ids):
    wrapped = ids.int() * 2**30
    divided = ids // 3, ids // -3, ids % 3, ids % -3, ids % ids.shape[1]
    return ids + positions(ids), 2 - ids, wrapped, *divided, ids.abs(), ids.sign(), ids.clamp(-2, 3), ~ids, ids ^ 5


def logic(ids):
    kept = ids > 0
    compared = ids <= positions(ids), ids != 1, ids > 0.5, ids / 2 >= 1, ids.int() == ids
    return *compared, ~kept, kept & (ids < 4), kept | (ids < -4), kept + kept, torch.where(kept, ids, -1)


def casts(ids):
    halves = ids / 2
    return ids.bool(), ids.to(torch.uint8), ids.int(), ids.float(), halves.long(), halves.int(), halves.bool()


def tallies(ids):
    kept = ids > -5
    whole = kept.all(), kept.any(), kept.sum(), ids.max(), ids.min(), *ids.max(1)
    return ids.cumsum(1), kept.cumsum(0), kept.all(1), ids.any(0, keepdim=True), ids.sum(0), ids.argmax(-1), *whole


def ranges_and_fills(ids):
    length = ids.shape[1]
    ranges = torch.arange(2, 3 * length, 3), torch.arange(length, 0, -1), torch.arange(length, dtype=torch.float32)
    fills = torch.full((), length), ids + torch.ones_like(ids), torch.tensor(length, dtype=torch.float32) / 4
    return *ranges, *fills, torch.ones(length, length, dtype=torch.bool).tril(1), ids.triu(), ids.float() * length


def indexing(ids):
    rows = torch.arange(ids.shape[0])[:, None]
    return ids[rows, positions(ids)[1:] - 1], ids[:, [-1, 0]], F.pad(ids, (1, 2), value=7)


def assignments(ids):
    shifted, hidden = torch.zeros_like(ids), ids.float()
    shifted[:, 1:] = ids[:, :-1]
    shifted[..., 0] = 9
    hidden[ids < 0] = -torch.inf
    return shifted, hidden


@pytest.mark.parametrize("compute", [arithmetic, logic, casts, tallies, ranges_and_fills, indexing, assignments])
def test_integers_and_booleans_need_no_torch_and_are_exact_at_any_size(compute):
    model = quantized(lambda m, x, ids: (m.fc(x), *compute(ids)))
    for shape in (3, 7), (1, 2), (11, 700):
        ids = torch.randint(-6, 7, shape)
        _, *found = model(torch.randn(2, 2, 8)[0, 0], ids)
        torch.testing.assert_close(found, list(compute(ids)), rtol=0, atol=0)
        assert left_to_torch(model) == [] and variants_of(model) == 1


def test_a_size_that_outgrows_a_narrow_type_is_treated_as_in_torch():
    def compared(ids):
        return ids.int() < ids.shape[0] * 2**22

    model = quantized(lambda m, x, ids: (m.fc(x), compared(ids)))
    for length in 11, 700:
        assert model(torch.randn(8), ids := torch.arange(length))[1].equal(compared(ids))


def test_a_division_by_zero_is_still_an_error():
    model = quantized(lambda m, x, ids: (m.fc(x), 6 // ids, ids % ids))
    model(torch.randn(8), torch.tensor([1, 2]))
    with pytest.raises(RuntimeError, match="ZeroDivision"):
        model(torch.randn(8), torch.tensor([1, 0]))


@pytest.mark.parametrize(
    "is_whole",
    [
        lambda mask: mask.all(),
        lambda mask: mask.sum() == mask.numel(),
        lambda mask: 0 not in mask,
        lambda mask: torch.equal(mask, torch.ones_like(mask)),
        lambda mask: (mask.min() > 0).item(),
    ],
)
def test_a_branch_on_values_picks_its_program_before_any_layer_runs(is_whole):
    model = quantized(lambda m, x, mask: (m.fc(x), mask + 10 if is_whole(mask) else mask - 10))
    for mask, shift in ([1, 1], 10), ([1, 0, 1], -10), ([1, 1, 1, 1], 10), ([0, 0], -10):
        assert model(torch.randn(8), torch.tensor(mask))[1].tolist() == [value + shift for value in mask]
        kinds = [type(op).__name__ for op in steps_of(model)]
        assert left_to_torch(model) == [] and kinds.index("Require") < kinds.index("Linear")
    assert variants_of(model) == 2


def attending(m, x, padding):
    """As transformers makes a mask."""
    batch, tokens = (torch.arange(size) + 0 for size in padding.shape)
    sees = tokens.new_ones((), dtype=torch.bool) & (tokens[None, None, :, None] >= 0)
    sees = sees & padding.bool()[batch[:, None, None, None], tokens[None, None, None, :]]
    heads = m.fc(x)[:, None]
    return F.scaled_dot_product_attention(heads, heads, heads, None if padding.all() else sees)


def test_a_padding_mask_is_never_widened_to_every_query():
    model = quantized(attending)
    model(torch.randn(2, 5, 8), torch.tensor([[1, 1, 1, 0, 0], [1, 1, 1, 1, 1]]))
    ops = steps_of(model)
    (attention,) = (op for op in ops if isinstance(op, Attention))
    (mask,) = attention.masks
    assert mask.values.strides[2] == 0 and mask.values.buffer.size.hint == 10
    assert sum(isinstance(op, Evaluate | Require) for op in ops) <= 3
