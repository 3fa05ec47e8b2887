"""Copies, gathers, products, reductions and functions give what torch does, with no help from torch."""

import math

import pytest
import torch
from quant.native.engines import using
from quant.native.test_jobs import in_float
from quant.programs import Around, kinds_in, steps_of, unfused
from torch import nn
from torch.nn import functional as F

import autoq
from autoq.engine.ir.dtypes import UINT8
from autoq.engine.ir.native_tensors import Attention
from autoq.engine.ir.ops import Op
from autoq.measure.latency import threads
from autoq.models.batches import relative_error


@pytest.fixture(scope="module", params=["avx512_vnni", "avx2", "neon_dot"])
def engine(request):
    """One for each width of vector, since these jobs multiply no integers."""
    with using(request.param) as library:
        yield library


@pytest.fixture(autouse=True)
def _even_small_jobs_are_shared(monkeypatch):
    monkeypatch.setattr("autoq.quant.kernels.engine._SHARED_WORK", -1)
    monkeypatch.setattr("autoq.capture.native_step._MOST_KEPT", 0)
    torch.manual_seed(0)
    with torch.no_grad():
        yield


def check(function, *calls, atol=0.0, rtol=0.0):
    """`function` gives a list of results, and each call is a list of its inputs."""
    model = in_float(lambda _, *inputs: function(*inputs))
    for inputs in calls:
        with threads(3):
            found = model(*inputs)
        assert steps_of(model) and not [step for step, _ in model.forward.last.program.steps if isinstance(step, Op)]
        torch.testing.assert_close(found, unfused(model, *inputs), atol=atol, rtol=rtol, equal_nan=True)
        with threads(1):
            torch.testing.assert_close(found, model(*inputs), atol=0, rtol=0, equal_nan=True)
    return model


def of_shapes(*shapes):
    return [[torch.randn(shape)] for shape in shapes]


def test_transposes_of_every_shape(engine):
    shapes = (2, 131, 70), (2, 3, 1500), (2, 1500, 3), (3, 9, 8), (2, 69, 260), (1, 1, 1)
    check(lambda x: [x.mT.contiguous(), x.permute(2, 1, 0).contiguous()], *of_shapes(*shapes))


def test_values_are_reordered_and_repeated(engine):
    def moved(x):
        windows = x.unflatten(3, (2, -1)).unflatten(2, (2, -1)).unflatten(1, (2, -1))
        return [
            windows.permute(0, 5, 3, 1, 6, 2, 4).contiguous(),
            *(x.roll((-3, 9), (2, 3)), x.roll(5), x.flip(1, 3), x.mT.flip(2), x.repeat(2, 1, 1, 3, 1)),
            *(x.repeat_interleave(3, 1), torch.stack([x, x.flip(0)], -1), F.pixel_shuffle(x, 2)),
            *(F.pixel_unshuffle(x, 2), F.pad(x, (1, -2, 0, 3), value=1.5)),
            *(F.pad(x, (2, 1, 0, 3), mode) for mode in ("reflect", "replicate", "circular")),
        ]

    check(moved, *of_shapes((2, 4, 6, 8), (3, 4, 10, 36)))


@pytest.mark.parametrize("dtype", [torch.bool, torch.float16, torch.float32, torch.int64])
def test_values_of_any_size_are_gathered(dtype):
    def gathered(x, i):
        rows = i[0].expand(x.shape[0], -1)[..., None].expand(-1, -1, x.shape[2])
        return [x[i], x[:, i], x[i, :, i], x[..., i[0], i], x.index_select(2, i[0]), x.gather(1, rows), x.flip(2)]

    x = torch.randn(5, 6, 7).mul(100).relu().to(dtype)
    check(gathered, [x, torch.randint(5, (2, 300))])


@pytest.mark.parametrize(
    ("gather", "bad"),
    [
        (lambda x, i: x[i], 4),
        (lambda x, i: x[i], -5),
        (lambda x, i: x.index_select(1, i[0]), -1),
        (lambda x, i: x.gather(1, i), -1),
        (lambda x, i: (x @ x).gather(1, i), 4),
        (lambda x, i: (x @ x).gather(1, i), -1),
    ],
)
def test_an_index_out_of_range_is_an_error(gather, bad):
    x, indices = torch.randn(4, 4), torch.randint(4, (4, 3))
    model = check(lambda x, i: [gather(x, i)], [x, indices], atol=1e-5)
    program = model.forward.last
    indices[0, 1] = bad
    with pytest.raises(IndexError):
        program([x, indices])


def test_products(engine):
    def products(a, b):
        return [
            *(a @ b, b.mT @ a.mT, a @ b[0], a[0, 0] @ b, a[:, None] @ b, a[..., ::2] @ b[:, ::2, ::2]),
            torch.baddbmm(b[:, :1], a, b, beta=0.5, alpha=2),
            torch.einsum("bik,ckj,bil->jcl", a, b / 10, a / 10),
            *(torch.einsum("...k,...k", a, a), torch.einsum("bik,bkj->bj", a[:1, :, :1], b)),
        ]

    sizes = (2, 31, 21, 150), (3, 2, 700, 5), (2, 7, 3, 9)
    calls = [[torch.randn(n, i, k), torch.randn(n, k, j) / k] for n, i, k, j in sizes]
    check(products, *calls, atol=1e-4, rtol=1e-4)


def test_extra_scores_join_the_attention(engine):
    """As in DeBERTa, which also folds its heads into the batch."""

    def attend(x, positions, offsets, hidden):
        q, k, v = (part.unflatten(2, (3, -1)).transpose(1, 2).flatten(0, 1) for part in x.chunk(3, 2))
        picks = offsets.expand(q.shape[0], -1, -1)
        extra = (q @ positions).gather(2, picks) / 3 + (k @ positions).gather(2, picks).mT / 2
        scores = (q.bmm(k.mT / 4) + extra).unflatten(0, (-1, 3)).masked_fill(hidden[:, None, None], -1e30)
        return [(scores.softmax(-1).flatten(0, 1) @ v).unflatten(0, (-1, 3)).transpose(1, 2).contiguous()]

    offsets = 100 + torch.arange(27)[:, None] - torch.arange(27)
    inputs = [torch.randn(2, 27, 72), torch.randn(8, 200), offsets, torch.rand(2, 27) > 0.7]
    model = check(attend, inputs, atol=1e-5)
    assert (kinds_in(model)["MatrixProduct"], kinds_in(model)["Take"]) == (2, 0)
    assert isinstance(steps_of(model)[-1], Attention)


def test_a_sum_reads_windows_where_they_are():
    def add_windows(x):
        return [x + x.view(-1, 2, 2, 3, 3, x.shape[2]).transpose(2, 3).reshape(x.shape)]

    assert kinds_in(check(add_windows, *of_shapes((2, 36, 20), (3, 36, 20)))) == {"Map": 1}


def test_codes_are_made_before_a_move_and_within_a_gate():
    def run(self, x):
        windows = self.norm(x).roll(-2, 1).unflatten(1, (2, -1)).transpose(1, 2).flatten(1, 2)
        gate, value = self.up(windows).chunk(2, -1)
        return self.down(F.gelu(gate) * value)

    x = torch.randn(2, 6, 16)
    model = Around(run, norm=nn.LayerNorm(16), up=nn.Linear(16, 64), down=nn.Linear(32, 8))
    model = autoq.quantize(model, autoq.Choice("static", "minmax"), [x])
    assert relative_error(model(x), unfused(model, x)) < 1e-2
    assert [view.dtype for step in steps_of(model)[:-3] for view in step.results[:1]] == [UINT8] * 3
    assert kinds_in(model)["Normalize"] == 0


def test_reductions_over_any_axes(engine):
    def summaries(x):
        return [
            *(x.sum(-1), x.mean((0, 2)), x.sum(), x.var(1, correction=0), x.std(2)),
            *(x.amax((0, 1)), *x.max(2), *x.min(1), x.argmax(), x.norm(dim=1), x.norm(3, -1)),
            *(F.normalize(x, 1), x.softmax(0), x.softmax(-1), x.log_softmax(1)),
        ]

    odd = torch.randn(2, 5, 19).round()
    odd[0, 1, 3], odd[0, 2, 17], odd[1, 3] = math.nan, math.inf, -math.inf
    check(summaries, *of_shapes((3, 70, 37), (2, 3, 1100)), [odd], atol=1e-4, rtol=1e-5)


def test_erf_is_right_at_every_magnitude(engine):
    """Against doubles, since on Arm torch's own has no correct digit near zero."""
    magnitudes = torch.logspace(-36, 38, 900)
    x = torch.cat([magnitudes, -magnitudes, torch.tensor([0, torch.inf, -torch.inf, torch.nan])])
    model = in_float(lambda _, x: x.erf())
    found = model(x)
    assert steps_of(model)
    torch.testing.assert_close(found, x.double().erf().float(), atol=0, rtol=4e-7, equal_nan=True)


def test_functions_are_right_at_every_magnitude(engine):
    names = [
        "abs",
        "neg",
        "sqrt",
        "rsqrt",
        "reciprocal",
        "exp",
        "log",
        "log1p",
        "sin",
        "cos",
        "floor",
        "ceil",
        "round",
        "trunc",
        "sign",
    ]

    def functions(x, y):
        powers = [x**exponent for exponent in (2, 3, -1, -2, 0, 0.5, -0.5, 1.7, y)]
        return [*(getattr(x, name)() for name in names), *powers, 3**x, x.maximum(y), x.minimum(y), x.clamp(-1, 2.5)]

    magnitudes = torch.cat(
        [torch.logspace(-44, 38, 500), torch.arange(0, 110, 0.25), torch.tensor([math.inf, math.nan])]
    )
    x = torch.cat([magnitudes, -magnitudes])
    check(functions, [x, x[torch.randperm(len(x))]], atol=1e-37, rtol=4e-7)
