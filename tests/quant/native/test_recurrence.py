"""An LSTM or GRU in native code gives what its steps in torch give."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from quant.programs import Around, steps_of, unfused
from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence

import autoq
from autoq.measure.latency import threads
from autoq.models.batches import relative_error
from autoq.quant.layers.recurrent import QuantRecurrent

few = settings(max_examples=max(1, settings().max_examples // 4))
DYNAMIC = autoq.Choice("dynamic")


@pytest.fixture(autouse=True)
def _even_small_jobs_are_shared(monkeypatch):
    monkeypatch.setattr("autoq.quant.kernels.engine._SHARED_WORK", -1)


def quantized(layer, choice=DYNAMIC):
    return autoq.quantize(Around(lambda self, *inputs: self.layer(*inputs), layer=layer).eval(), choice)


def in_torch(model, *inputs):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(QuantRecurrent, "steps_natively", False)
        return unfused(model, *inputs)


def tensors_of(result):
    sequence, state = result
    return [sequence.data, *([state] if isinstance(state, torch.Tensor) else state)]


@st.composite
def cases(draw):
    """A layer, a batch for it, and its first state or None."""
    torch.manual_seed(draw(st.integers(0, 999)))
    kind, width = draw(st.sampled_from([nn.LSTM, nn.GRU])), draw(st.sampled_from([5, 16, 70]))
    options = {name: draw(st.booleans()) for name in ("bias", "batch_first", "bidirectional")}
    if kind is nn.LSTM:
        options["proj_size"] = draw(st.sampled_from([0, 0, 3]))
    layer = kind(7, width, draw(st.integers(1, 2)), **options)
    steps, sequences = draw(st.integers(1, 4)), draw(st.sampled_from([1, 3, 50]))
    x = torch.randn((sequences, steps, 7) if layer.batch_first else (steps, sequences, 7))
    with torch.no_grad():
        return layer, x, layer(x)[1] if draw(st.booleans()) else None


def assert_alike(found, expected):
    """A last digit can change a code, which moves a few values by about a step."""
    for a, b in zip(tensors_of(found), tensors_of(expected), strict=True):
        torch.testing.assert_close(a, b, atol=0.01, rtol=0)
        assert relative_error(a, b) < 0.005


@few
@given(cases(), st.sampled_from([DYNAMIC, autoq.Choice("dynamic", symmetric=True, reduce_range=True)]))
@torch.no_grad()
def test_a_recurrent_layer_is_one_native_call(engine, case, choice):
    layer, x, state = case
    model = quantized(layer, choice)
    with threads(3):
        found = model(x, state)
    recurrences = [op for op in steps_of(model) if type(op).__name__ == "Recurrence"]
    assert len(recurrences) == layer.num_layers * (1 + layer.bidirectional)
    assert_alike(found, in_torch(model, x, state))
    with threads(1):
        torch.testing.assert_close(found, unfused(model, x, state), atol=0, rtol=0)


@few
@given(cases())
@torch.no_grad()
def test_packed_sequences_end_where_their_lengths_say(engine, case):
    layer, x, state = case
    sequences, steps = x.shape[:2] if layer.batch_first else x.shape[1::-1]
    packed = pack_padded_sequence(x, torch.randint(1, steps + 1, (sequences,)), layer.batch_first, enforce_sorted=False)
    model = quantized(layer)
    with threads(3):
        assert_alike(model(packed, state), in_torch(model, packed, state))


@torch.no_grad()
def test_a_carried_state_continues_a_sequence_exactly():
    model, x = quantized(nn.LSTM(7, 16, 2)), torch.randn(9, 2, 7)
    start, state = model(x[:4])
    rest, last = model(x[4:], state)
    torch.testing.assert_close((torch.cat([start, rest]), last), model(x), atol=0, rtol=0)


@pytest.mark.parametrize("kind", [nn.LSTM, nn.GRU])
@torch.no_grad()
def test_nan_spreads_as_in_the_float_layer(kind):
    layer, x = kind(7, 16), torch.randn(5, 2, 7)
    model = quantized(layer)
    model(x)
    x[2, 1, 0] = torch.nan
    assert model(x)[0].isnan().equal(layer(x)[0].isnan())


def test_a_state_of_the_wrong_shape_is_refused():
    with pytest.raises(RuntimeError, match=r"expected a state of the shapes \[\(1, 2, 16\)\]"):
        quantized(nn.GRU(7, 16)).layer(torch.randn(5, 2, 7), torch.zeros(1, 1, 16))


def test_a_sequence_of_no_steps_is_refused():
    with pytest.raises(RuntimeError, match="at least one step"):
        quantized(nn.GRU(7, 16))(torch.randn(0, 2, 7))
