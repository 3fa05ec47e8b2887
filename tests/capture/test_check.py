"""A program that gives a wrong output is not used, and a right one is."""

import pytest
import torch
from quant.programs import Around, unfused, variants_of
from torch import nn

import autoq
from autoq.capture.executor import Executor
from autoq.capture.fused import check_programs
from autoq.capture.report import fusion_of

MODES = ["weight_only", "dynamic"]


@pytest.fixture(autouse=True)
def _no_gradients():
    with torch.no_grad():
        yield


def quantized(run, mode):
    return autoq.quantize(Around(run, inner=nn.Sequential(nn.Linear(8, 64))), autoq.Choice(mode))


def several_outputs(m, x):
    y = m.inner(x)
    masked = y.masked_fill(x[..., :1] > 0, -1e9)
    return 1000 * y, y[..., :2] / 1000, masked, y.masked_fill(x[..., :1] > 0, -torch.inf), (x > 0).long()


@pytest.fixture
def spoil(monkeypatch):
    """Makes programs with several outputs change one of them, for the inputs for which `when` holds."""

    def install(place, change, when=lambda x: True):
        def call(self, inputs, run=Executor.__call__):
            outputs = list(run(self, inputs))
            if len(outputs) > 1 and when(inputs[0]):
                outputs[place] = change(outputs[place].clone())
            return outputs

        monkeypatch.setattr(Executor, "__call__", call)

    return install


def with_first(value):
    def change(y):
        y[(0,) * y.dim()] = value
        return y

    return change


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize(
    ("place", "change"),
    [
        (1, lambda y: 1.3 * y),
        (0, with_first(torch.nan)),
        (0, with_first(torch.inf)),
        (2, lambda y: torch.where(y > -1e8, -y, y)),
        (3, lambda y: y.nan_to_num(neginf=0)),
        (3, lambda y: y.nan_to_num(neginf=torch.inf)),
        (4, with_first(7)),
    ],
)
def test_one_wrong_output_among_right_ones_unfuses_the_module_and_its_parts(place, change, mode, spoil):
    spoil(place, change)
    model, x = quantized(several_outputs, mode), torch.randn(16, 8)
    with pytest.warns(UserWarning, match="the model. runs unfused"):
        found = model(x)
    assert all(map(torch.equal, found, unfused(model, x)))
    assert [entry["fused"] for entry in fusion_of(model, lambda: model(x))] == [False, False]


def test_where_no_layer_rounds_its_input_an_error_of_a_percent_is_too_much(spoil):
    spoil(0, lambda y: 1.01 * y)
    with pytest.warns(UserWarning, match="runs unfused"):
        quantized(several_outputs, "weight_only")(torch.randn(16, 8))


@pytest.mark.parametrize(
    ("first", "later"),
    [
        (torch.ones(1, 3, 8), torch.ones(2, 3, 8)),
        (torch.ones(2, 3, 8), torch.ones(1, 3, 8)),
        (torch.ones(3, 2, 8).transpose(0, 1), torch.ones(2, 8, 3).mT),
        (torch.ones(2, 3, 16)[..., :8], torch.ones(1, 3, 8).expand(2, 3, 8)),
    ],
)
def test_each_new_class_of_size_or_layout_is_checked(first, later, spoil):
    spoil(0, torch.neg, when=lambda x: x is later)
    model = quantized(several_outputs, "weight_only")
    model(first)
    with pytest.warns(UserWarning, match="runs unfused"):
        assert model(later)[0].equal(unfused(model, later)[0])


def test_on_request_every_call_is_checked(spoil):
    spoil(0, torch.neg, when=lambda x: x.max() > 100)
    model, batches = quantized(several_outputs, "dynamic"), [torch.randn(4, 8) for _ in range(3)]
    assert check_programs(model, lambda: [model(x) for x in batches]) == []
    with pytest.warns(UserWarning, match="runs unfused"):
        assert check_programs(model, lambda: model(1000 * batches[0])) == [""]
    assert variants_of(model) == 0


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize(
    "run",
    [
        lambda m, x: ((y := m.inner(x)) - y.mean(-1, keepdim=True)).sum(-1),
        lambda m, x: nn.functional.layer_norm(m.inner(x), (64,)).mean(-1),
        lambda m, x: nn.functional.gelu(m.inner(x) / 10 - 6),
        lambda m, x: (m.inner(x).log(), m.inner(x).argmax(-1)),
    ],
)
def test_an_output_that_rounding_decides_is_not_held_against_the_program(run, mode):
    model = quantized(run, mode)
    model(torch.randn(16, 8))
    assert variants_of(model) == 1


@pytest.mark.parametrize(
    "cancel",
    [
        lambda x: nn.functional.avg_pool2d(x[None], (2, 4), divisor_override=3),
        lambda x: nn.functional.group_norm(x[:, :1, None].expand(-1, 6, 7), 2),
        lambda x: x[:, :1].expand(-1, 70).var(-1),
        lambda x: (x / 7).sum(-1),
        lambda x: torch.stack([x.sum(-1), x.amax(-1)]),
        lambda x: (10 * x[:, :2]).softmax(-1)[:, 0].log(),
    ],
)
def test_nor_is_an_output_whose_terms_cancel(cancel, spoil):
    x = torch.tensor([5.0, -1, 3, -7]).repeat(4, 2)
    spoil(0, lambda y: y + 1e-10)
    model = quantized(lambda m, x: (cancel(x), m.inner(x)), "weight_only")
    model(x)
    assert variants_of(model) == 1

    spoil(0, lambda y: y + 1)
    with pytest.warns(UserWarning, match="runs unfused"):
        quantized(lambda m, x: (cancel(x), m.inner(x)), "weight_only")(x)


def test_denormal_outputs_may_differ(spoil):
    spoil(0, lambda y: 2 * y)
    model = quantized(lambda m, x: (x * 1e-43, m.inner(x)), "weight_only")
    model(torch.randn(16, 8))
    assert variants_of(model) == 1


@pytest.mark.parametrize("value", [torch.nan, -torch.inf, 1e30])
def test_a_call_that_leaves_the_range_of_floats_decides_nothing(value, spoil):
    spoil(0, with_first(7.0), when=lambda x: not x.abs().max() < 100)
    model, x = quantized(several_outputs, "weight_only"), torch.randn(16, 8)
    odd = with_first(value)(x.clone())
    torch.testing.assert_close(model(odd), unfused(model, odd), atol=1e-3, rtol=1e-3, equal_nan=True)
    model(x)
    assert isinstance(model.forward.last, Executor)
    with pytest.warns(UserWarning, match="runs unfused"):
        assert check_programs(model, lambda: model(odd)) == [""]
