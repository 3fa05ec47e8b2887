"""The tracer records what torch does, or refuses."""

import pytest
import torch
from quant.programs import Around
from torch import nn
from torch.nn import functional as F

import autoq
from autoq.capture.report import fusion_of

CHOICE = autoq.Choice("weight_only")


@pytest.fixture(autouse=True)
def _no_gradients():
    with torch.no_grad():
        yield


def both(run):
    model = Around(run, fc=nn.Linear(32, 32)).eval()
    return autoq.quantize(model, CHOICE), autoq.quantize(model, CHOICE, fuse=False)


def compare(run, *calls):
    """Returns what the report says of the last call."""
    fused, plain = both(run)
    for inputs in calls:
        torch.testing.assert_close(fused(*inputs), plain(*inputs), equal_nan=True)
    return fusion_of(fused, lambda: fused(*calls[-1]))[0]


def tokens(batch=2, length=5):
    return torch.randn(batch, length, 32)


@pytest.mark.parametrize("dtype", [torch.bool, torch.int8, torch.uint8, torch.float16, torch.bfloat16])
def test_a_cast_that_changes_values_is_kept(dtype):
    calls = [(tokens(), torch.full((2, 5, 1), value)) for value in (1, 2049 + 128)]
    assert compare(lambda m, x, ids: (m.fc(x), x * ids.to(dtype)), *calls)["fused"]


@pytest.mark.parametrize(
    "count",
    [
        lambda mask: mask.nonzero().numel(),
        lambda mask: (mask.nonzero() + 1).shape[0],
        lambda mask: len(mask[mask != 0]),
        lambda mask: mask.nonzero().squeeze().dim(),
        lambda mask: len(F.pad(mask.nonzero(), (0, 0, 1, 0)).unbind()),
        lambda mask: torch.ones(1, 1).expand_as(mask.nonzero()).sum(),
    ],
)
def test_a_shape_that_only_python_reads_is_checked_on_every_call(count):
    masks = torch.tensor([[1, 0, 0], [1, 1, 0], [0, 0, 0], [1, 1, 1]])
    assert compare(lambda m, x, mask: m.fc(x) * count(mask), *[(tokens(), mask) for mask in masks])["fused"]


def test_axes_that_a_batch_of_one_leaves_open_are_not_confused_later():
    calls = [(torch.randn(batch, 5, 3, 32).transpose(1, 2),) for batch in (1, 4)]
    assert compare(lambda m, x: m.fc(x).relu(), *calls)["fused"]


def through_a_slice(m, x):
    y = m.fc(x)
    y[:, :2].clamp_(-0.1, 0.1)
    return y


def through_what_is_a_view_at_batch_one(m, x):
    y = m.fc(x)
    y.transpose(0, 1).contiguous().zero_()
    return y


@pytest.mark.parametrize("write", [through_a_slice, torch.inference_mode()(through_a_slice)])
def test_a_write_through_a_view_takes_effect(write):
    assert "through a view" in compare(write, (tokens() * 0,), (tokens() * 9,))["reason"]


def test_a_write_through_what_is_only_sometimes_a_view_takes_effect():
    assert not compare(through_what_is_a_view_at_batch_one, (tokens(3),), (tokens(1),))["fused"]


@pytest.mark.parametrize(
    "outputs",
    [
        lambda x, y: (y, y[:, 0].contiguous()),
        lambda x, y: (y, y.transpose(0, 1).reshape(-1, 32)),
        lambda x, y: (y, y.clone()),
        lambda x, y: (y + 1, y + 1),
        lambda x, y: (y, x.clone()),
        lambda x, y: (y, x.clone().diagonal()),
        lambda x, y: (y, x[:, 0].contiguous()),
        lambda x, y: (y, y[:1, :1].expand(-1, 4, -1).clone()),
    ],
)
def test_an_output_with_memory_of_its_own_keeps_it(outputs):
    fused, plain = both(lambda m, x: outputs(x, m.fc(x)))
    fused(tokens(1))
    x = tokens(3)
    kept, (first, second), expected = x.clone(), fused(x), plain(x)
    second.add_(1)
    torch.testing.assert_close((x, first, second - 1), (kept, *expected))
    assert fusion_of(fused, lambda: fused(x))[0]["fused"]


def test_a_view_of_another_output_stays_one():
    fused, _ = both(lambda m, x: (y := m.fc(x), y[:, 1:]))
    whole, part = fused(tokens())
    part.zero_()
    assert whole[:, 0].all() and not whole[:, 1:].any()


@pytest.mark.parametrize(
    "draw",
    [torch.rand_like, F.dropout, lambda y: F.rrelu(y, training=True), lambda y: y.clone().geometric_(0.5)],
)
def test_random_numbers_are_drawn_as_without_fusing(draw):
    x, results = tokens(), []
    for model in both(lambda m, x: draw(m.fc(x))):
        torch.manual_seed(0)
        results.append([model(x), model(x)])
    torch.testing.assert_close(*results)


def test_an_operator_of_another_library_is_not_trusted():
    calls = []

    @torch.library.custom_op("autoq_tests::counted", mutates_args=())
    def counted(y: torch.Tensor) -> torch.Tensor:
        calls.append(1)
        return y + len(calls)

    fused, _ = both(lambda m, x: (counted(y := m.fc(x)), counted(y)))
    first, second = fused(tokens())
    assert len(calls) == 2
    torch.testing.assert_close(second, first + 1)


def test_a_nan_in_a_token_that_a_mask_hides_spreads_as_in_torch():
    mask, spoilt = torch.tensor([[1.0, 1, 1, 0, 0]] * 2), tokens()
    spoilt[0, 4] = torch.nan
    assert compare(lambda m, x, mask: (m.fc(x) * mask[..., None]).sum(1), (tokens(), mask), (spoilt, mask))["fused"]


def test_a_slice_may_be_empty_on_the_first_call():
    def run(m, x):
        y = m.fc(x)
        return y[:, 1:3] * 2, y.mT[..., 1:].contiguous(), torch.cat([y[:, 1:], y[:, :1]], 1)

    for length in 1, 4:
        assert compare(run, (tokens(2, 1),), (tokens(2, length),))["fused"]


def test_a_result_that_is_its_argument_only_at_some_sizes_is_not_taken_for_it():
    def run(m, x, gain):
        return torch.broadcast_tensors(m.fc(x)[:, 0, 0], gain[0])[1].sum()

    compare(run, (tokens(1), torch.ones(2, 1)), (tokens(3), torch.ones(2, 1)))


def test_dropout_that_is_off_draws_nothing_under_inference_mode():
    assert compare(torch.inference_mode()(lambda m, x: F.dropout(m.fc(x), training=False)), (tokens(),))["fused"]


@pytest.mark.parametrize("signs", [(1, -1), (-1, 1)])
def test_an_error_that_the_module_catches_is_caught_on_just_those_calls(signs):
    def run(m, x, matrix):
        try:
            torch.linalg.cholesky(matrix)
        except RuntimeError:
            return -m.fc(x)
        return m.fc(x)

    compare(run, *[(tokens(), sign * torch.eye(3)) for sign in signs])


def test_a_function_of_sizes_alone_follows_them():
    assert compare(lambda m, x: m.fc(x) * torch.sym_max(x.shape[1], 3), (tokens(2, 5),), (tokens(2, 7),))["fused"]


def test_an_index_out_of_range_is_an_error_in_a_token_that_nothing_reads():
    model = Around(lambda m, ids: m.fc(m.table(ids))[:, 0], table=nn.Embedding(50, 32), fc=nn.Linear(32, 32))
    fused = autoq.quantize(model, CHOICE)
    fused(torch.tensor([[1, 2, 3]]))
    with pytest.raises(IndexError):
        fused(torch.tensor([[1, 2, 50]]))


def test_a_refusal_stands_even_if_the_module_swallows_it():
    def run(m, x):
        y = m.fc(x)
        try:
            return y / y.max().item()
        except BaseException:
            return y

    assert not compare(run, (tokens(),))["fused"]


def test_an_output_is_contiguous_where_torchs_is():
    fused, plain = both(lambda m, x: F.max_pool1d(m.fc(x).mT, 2))
    assert fused(tokens()).is_contiguous() == plain(tokens()).is_contiguous()


@pytest.mark.parametrize("captured_first", [False, True])
def test_a_layer_whose_forward_is_replaced_runs_the_new_one(captured_first):
    models, x = both(lambda m, x: m.fc(x) + 1), tokens()
    for model in models:
        if captured_first:
            model(x)
        model.fc.forward = lambda x, stock=model.fc.forward: stock(x).clamp(-9, 9)
        model(x)
    torch.testing.assert_close(*(model(50 * x) for model in models))


def test_a_module_in_a_layers_place_runs_once_for_each_call():
    fused, _ = both(lambda m, x: m.fc(x) + 1)
    fused.fc = Around(lambda m, x: m.seen.append(len(x)) or m.inner(x), inner=fused.fc, seen=[])
    for _ in range(3):
        fused(tokens())
    assert fused.fc.seen == [2, 2, 2]


@pytest.mark.parametrize("keep", [lambda keys: keys, lambda keys: keys[:, :, :2]])
def test_a_write_to_a_cache_does_not_reach_what_was_kept_of_an_earlier_step(keep):
    def step(m, x, cache):
        cache["keys"] = torch.cat([cache["keys"], m.fc(x).view(2, 1, 4, 8).transpose(1, 2)], 2)

    (fused, _), cache, addresses = both(step), {"keys": torch.randn(2, 4, 3, 8)}, []
    for _ in range(4):
        fused(tokens(2, 1), cache)
        addresses.append(cache["keys"].data_ptr())
    assert addresses[-1] == addresses[-2]
    kept = keep(cache["keys"])
    values = kept.clone()
    fused(tokens(2, 1), cache)
    assert keep(cache["keys"][:, :, :7]).equal(values)
    cache["keys"].zero_()
    assert kept.equal(values)


def test_tokens_are_picked_among_as_many_as_only_an_opaque_result_tells():
    def run(m, x):
        return m.fc(F.avg_pool2d(m.fc(x), (2, 1), (2, 1)))[:, 0]

    assert compare(run, (tokens(1, 8),), (tokens(3, 14),))["fused"]
