import copy
import pickle

import pytest
import small
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.nn import functional as F

import autoq
from autoq.measure.latency import threads
from autoq.quant.calibration.calibration import relative_error
from autoq.quant.fusion import float_attention
from autoq.quant.fusion.float_attention import attend
from autoq.quant.kernels.native import library as native

pytestmark = pytest.mark.skipif(native.library() is None, reason="no native library")


@pytest.fixture
def calls(monkeypatch):
    """Those that reached the C kernel, which is used here whatever the CPU."""
    seen, kernel = [], native.library().attend
    monkeypatch.setattr(native.library(), "attend", lambda *args: seen.append(kernel(*args)))
    monkeypatch.setattr(float_attention, "is_fast", lambda: True)
    return seen


def heads(batch, count, length, width):
    return torch.randn(batch, length, count, width).transpose(1, 2)


@given(st.data())
def test_it_computes_what_torch_does(data):
    torch.manual_seed(data.draw(st.integers(0, 999)))
    batch, count, queries, keys = (data.draw(st.integers(*ends)) for ends in ((1, 3), (1, 3), (6, 40), (1, 70)))
    width, sharpness = data.draw(st.sampled_from([16, 48, 64])), data.draw(st.sampled_from([1, 8]))
    q, k, v = heads(batch, count, queries, width) * sharpness, *(heads(batch, count, keys, width) for _ in range(2))
    keep = torch.rand(data.draw(st.sampled_from([(queries, keys), (batch, 1, 1, keys), (count, queries, keys)]))) < 0.6
    lowest = torch.finfo(torch.float32).min
    masks = [keep, torch.randn(keep.shape).masked_fill(~keep, -torch.inf), ~keep * lowest]
    settings = data.draw(st.sampled_from([{}, {"is_causal": True}, {"scale": 0.2}, *({"attn_mask": m} for m in masks)]))
    assert float_attention._fits(q, k, v, settings.get("attn_mask"))
    with threads(data.draw(st.integers(1, 3))):
        found = attend(q, k, v, **settings)
    torch.testing.assert_close(found, F.scaled_dot_product_attention(q, k, v, **settings), atol=3e-5, rtol=1e-4)


def test_its_output_lies_in_memory_as_torchs_does(calls):
    fused = torch.randn(2, 9, 3, 4, 16).permute(2, 0, 3, 1, 4)
    for inputs in fused, fused.contiguous(), [heads(2, 4, 9, 16)] * 3:
        assert attend(*inputs).stride() == F.scaled_dot_product_attention(*inputs).stride()
    assert len(calls) == 3


def test_queries_may_overlap_in_memory():
    q, k = torch.randn(1, 2, 24).unfold(2, 16, 1), heads(1, 2, 7, 16)
    torch.testing.assert_close(attend(q, k, k), F.scaled_dot_product_attention(q.contiguous(), k, k))


def test_nan_is_passed_on():
    q, k, v = (heads(1, 1, 8, 16) for _ in range(3))
    q[0, 0, 2, 5] = torch.nan
    assert attend(q, k, v).isnan().all(-1).flatten().tolist() == [row == 2 for row in range(8)]


@pytest.mark.parametrize(
    "change",
    [
        lambda q, k, v: ([x.double() for x in (q, k, v)], {}),
        lambda q, k, v: ([x[0] for x in (q, k, v)], {}),
        lambda q, k, v: ([q, k, v[..., :8]], {}),
        lambda q, k, v: ([q[..., :8], k[..., :8], v[..., :8]], {}),
        lambda q, k, v: ([q, k[:, :2], v[:, :2]], {"enable_gqa": True}),
        lambda q, k, v: ([q.requires_grad_(), k, v], {}),
        lambda q, k, v: ([q, k, v, torch.randn(9, 1)], {}),
        lambda q, k, v: ([q, k, v], {"dropout_p": 1.0}),
    ],
)
def test_other_calls_go_to_torch(calls, change):
    args, kwargs = change(*(heads(2, 4, 9, 16) for _ in range(3)))
    assert torch.equal(attend(*args, **kwargs), F.scaled_dot_product_attention(*args, **kwargs))
    assert not calls


class Traceable(nn.Module):
    def __init__(self):
        super().__init__()
        self.qkv, self.out = nn.Linear(32, 96), nn.Linear(32, 32)

    def forward(self, x):
        qkv = self.qkv(x).unflatten(2, (3, 2, 16)).permute(2, 0, 3, 1, 4)
        return self.out(F.scaled_dot_product_attention(qkv[0], qkv[1], qkv[2]).transpose(1, 2).flatten(2)) + x


@pytest.mark.parametrize(
    "make",
    [
        lambda: (small.bert(num_attention_heads=2), small.tokens(4, 9)),
        lambda: (nn.TransformerEncoderLayer(32, 2, 64, batch_first=True).eval(), {"src": torch.randn(4, 9, 32)}),
        lambda: (nn.Sequential(Traceable()), torch.randn(4, 9, 32)),
    ],
    ids=["bert", "torch's", "captured"],
)
def test_a_quantized_model_uses_it_and_so_do_its_copies(calls, make):
    model, batch = make()

    def run(module):
        return module(**batch) if isinstance(batch, dict) else module(batch)

    quantized = autoq.quantize(model, autoq.Choice("dynamic"), [batch])
    autoq.save(quantized, "saved")
    with torch.no_grad():
        expected, found = run(model), run(quantized)
        assert relative_error(found, expected) < 0.05
        for twin in autoq.load("saved", model), copy.deepcopy(quantized), pickle.loads(pickle.dumps(quantized)):
            calls.clear()
            assert relative_error(run(twin), found) == 0
            assert len(calls) == 1
