"""Attention with one query: with and without the history that a decoding loop keeps, in float and on 8-bit codes."""

import ctypes
from contextlib import contextmanager

import pytest
import torch

from autoq.engine.native.jobs import Job
from autoq.engine.native.library import NotFinite
from autoq.quant.kernels.engine import openmp
from autoq.quant.kernels.memory import resolved

HEADER_BYTES = 24


class History(ctypes.Structure):
    _fields_ = (
        ("first", ctypes.c_int64),
        ("origins", ctypes.c_void_p),
        ("origins_stride", ctypes.c_int64),
        ("memory", ctypes.c_void_p),
    )


@contextmanager
def new_history(engine):
    history = History()
    yield history
    engine.library.c.release_history(ctypes.byref(history))
    assert not history.memory


def strided(x):
    return {"data": x, "batch": x.stride(0), "head": x.stride(1), "row": x.stride(2)}


def attend(engine, q, k, v, int8_cache, *, bias=None, spans=None, history=None, threads=1, causal=False, runs=True):
    batch, heads, queries, width = q.shape
    out = torch.full((batch, queries, heads, v.shape[3]), torch.nan)
    fields = {
        **{"q": strided(q), "k": strided(k), "v": strided(v), "out": {"data": out, "stride": out.stride(1)}},
        **{"batch": batch, "heads": heads, "shared": heads // k.shape[1], "queries": queries, "keys": k.shape[2]},
        **{"width": width, "value_width": v.shape[3], "scale": width**-0.5, "int8_cache": int8_cache},
        "masks": []
        if bias is None
        else [strided(bias.expand(batch, heads, queries, -1)) | {"masking": "adds", "factor": 1.0}],
        "key_spans": spans,
        "causal": causal,
    }
    words = resolved(engine.declarations.job_words(Job("Attention", fields, 0), waits=True))
    address, count = words.buffer_info()
    if history is not None:
        words[-1] = ctypes.addressof(history)
        assert engine.library.c.prepare_history(ctypes.c_void_p(address + HEADER_BYTES)) == 0
    if runs:
        engine.library.run(address, count, threads, openmp())
    return out.transpose(1, 2)


def rounded(x):
    scale = x.abs().amax(-1, keepdim=True) / 127
    return (x * (1 / scale)).round() * scale


def expected(q, k, v, int8_cache, bias=None):
    k, v = (rounded(k), rounded(v)) if int8_cache else (k, v)
    return torch.nn.functional.scaled_dot_product_attention(q, k, v, bias, enable_gqa=True)


def tokens_first(batch, heads, tokens, width):
    return torch.randn(tokens, batch, heads, width).permute(1, 2, 0, 3)


def inputs(batch, key_heads, shared, keys, width, value_width, queries=1):
    q = torch.randn(batch, key_heads * shared, queries, width)
    return q, tokens_first(batch, key_heads, keys, width), tokens_first(batch, key_heads, keys, value_width)


SIZES = [
    (1, 3, 3, 300, 64, 64),
    (2, 1, 7, 129, 80, 96),
    (3, 2, 1, 21, 5, 70),
    (1, 1, 4, 128, 33, 1),
    (2, 2, 2, 1, 16, 16),
]
either_cache = pytest.mark.parametrize("int8_cache", [False, True])


@either_cache
def test_the_digits_depend_on_neither_a_history_nor_the_threads(engine, int8_cache):
    for sizes in SIZES:
        q, k, v = inputs(*sizes)
        bias = torch.randn(*q.shape[:3], k.shape[2])
        alone = attend(engine, q, k, v, int8_cache, bias=bias)
        torch.testing.assert_close(alone, expected(q, k, v, int8_cache, bias))
        assert attend(engine, q, k.contiguous(), v.contiguous(), int8_cache, bias=bias, threads=3).equal(alone)
        with new_history(engine) as history:
            for threads in 2, 1:
                assert attend(engine, q, k, v, int8_cache, bias=bias, history=history, threads=threads).equal(alone)


def test_many_queries_see_the_same_rounding_as_one(engine):
    for sizes in SIZES:
        q, k, v = inputs(*sizes, queries=7)
        whole = attend(engine, q, k, v, int8_cache=True)
        torch.testing.assert_close(whole, expected(q, k, v, int8_cache=True))
        torch.testing.assert_close(whole[:, :, -1:], attend(engine, q[:, :, -1:], k, v, int8_cache=True))
        assert not torch.allclose(whole, expected(q, k, v, int8_cache=False), atol=1e-4) or v.shape[3] == 1


@pytest.mark.parametrize("causal", [False, True])
def test_threads_that_share_long_heads_give_the_digits_of_one(engine, causal):
    q, k, v = inputs(1, 3, 3, 300, 8, 8, queries=300)
    alone = attend(engine, q, k, v, int8_cache=False, causal=causal)
    assert alone.isfinite().all() and attend(engine, q, k, v, int8_cache=False, causal=causal, threads=2).equal(alone)


@either_cache
@pytest.mark.parametrize("window", [1000, 140, 5])
def test_a_history_follows_a_cache_that_grows_moves_and_slides(engine, int8_cache, window):
    q, k, v = inputs(2, 2, 2, 600, 24, 40)
    with new_history(engine) as history:
        for stop in [*range(1, 40), *range(120, 135), *range(140, 600, 23)]:
            history.first = max(0, stop - window)
            seen = [x[:, :, history.first : stop].clone() for x in (k, v)]
            is_reached = stop % 7 > 0  # a guard may end a step before this job
            found = attend(engine, q, *seen, int8_cache, history=history, runs=is_reached)
            assert not is_reached or found.equal(attend(engine, q, *seen, int8_cache))


def test_a_history_reads_the_floats_of_new_positions_only(engine):
    q, k, v = inputs(1, 2, 2, 400, 16, 16)
    last = attend(engine, q, k, v, int8_cache=True)
    with new_history(engine) as history:
        attend(engine, q, k[:, :, :150], v[:, :, :150], int8_cache=True, history=history)
        k[:, :, :150] = v[:, :, :150] = torch.nan
        assert attend(engine, q, k, v, int8_cache=True, history=history).equal(last)


def test_a_history_starts_afresh_for_a_job_of_other_sizes(engine):
    with new_history(engine) as history:
        for sizes in SIZES:
            q, k, v = inputs(*sizes)
            assert attend(engine, q, k, v, int8_cache=True, history=history).equal(attend(engine, q, k, v, True))


@either_cache
@pytest.mark.parametrize("is_cross_attention", [False, True])
def test_beams_read_each_key_from_its_origin(engine, int8_cache, is_cross_attention):
    q, k, v = inputs(4, 2, 2, 150, 20, 20)
    origins = torch.randint(4, (1 if is_cross_attention else 150, 4), dtype=torch.int32)
    places = origins.expand(150, 4).T[:, None, :, None].expand_as(k).long()
    with new_history(engine) as history:
        history.origins, history.origins_stride = origins.data_ptr(), 0 if is_cross_attention else 4
        for first, stop in (0, 3), (0, 133), (2, 134), (30, 150):
            history.first = first
            shared = [x[:, :, first:stop] for x in (k, v)]
            copied = [x.gather(0, places)[:, :, first:stop] for x in (k, v)]
            found = attend(engine, q, *shared, int8_cache, history=history, threads=2)
            assert found.equal(attend(engine, q, *copied, int8_cache))


@either_cache
def test_sections_that_are_masked_whole_add_nothing(engine, int8_cache):
    q, k, v = inputs(3, 1, 3, 400, 16, 16)
    bias = torch.zeros(3, 1, 1, 400)
    bias[0, ..., :300], bias[1, ..., 100:], bias[2] = -torch.inf, torch.finfo(torch.float32).min, -torch.inf
    found = attend(engine, q, k, v, int8_cache, bias=bias)
    torch.testing.assert_close(found[:2], expected(q, k, v, int8_cache, bias)[:2])
    assert not found[2].any()


@pytest.mark.parametrize("queries", [1, 3])
@pytest.mark.parametrize("value", [torch.nan, -torch.inf])
def test_no_code_stands_for_a_value_that_is_not_finite_but_skipped_tokens_may_hold_one(engine, queries, value):
    for spoiled in 1, 2:
        tensors = q, k, v = inputs(1, 1, 2, 300, 20, 20, queries)
        tensors[spoiled][0, 0, 130, 19] = value
        with new_history(engine) as kept:
            for history in None, kept:
                found = attend(engine, q, k, v, True, spans=torch.tensor([131, 290]), history=history)
                torch.testing.assert_close(found, expected(q, k[:, :, 131:290], v[:, :, 131:290], int8_cache=True))
                with pytest.raises(NotFinite):
                    attend(engine, q, k, v, int8_cache=True, history=history)


def test_a_float_cache_passes_nan_on_from_any_section(engine):
    for spoiled in 1, 2:
        tensors = inputs(2, 1, 1, 300, 16, 16)
        tensors[spoiled][0, 0, 200] = torch.nan
        found = attend(engine, *tensors, int8_cache=False)
        assert found[0].isnan().all() and found[1].isfinite().all()
