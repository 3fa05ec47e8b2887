"""Padding is no data: what stands there changes no range, correction or rounding."""

import pytest
import small
import torch
import transformers
from torch import nn

import autoq
from autoq.models.caller import Caller
from autoq.quant.builder import Builder

REAL = (
    torch.arange(6) < torch.tensor([6, 2, 4, 3, 1, 5])[:, None]
)  # as many rows as tokens, so the axes can be confused
CHOICES = [
    autoq.Choice("static", "histogram"),
    autoq.Choice("static", "minmax", smooth=0.5, rounding="gptq"),
    autoq.Choice("dynamic", smooth=0.5, smooth_by="share"),
    autoq.Choice("weight_only", weight_bits=4, rounding="gptq"),
]


class Tagger(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.mix, self.last = nn.Linear(32, 32), nn.Conv1d(32, 32, 1), nn.Linear(32, 8)

    def forward(self, x, attention_mask):
        x = self.mix(self.first(x).mT).mT
        return self.last(x.flatten(0, 1))


def counts(model, batch, forward=None):
    builder = Builder(model.eval(), Caller(forward).for_model(model))
    builder.calibrate([batch], ["minmax"])
    return {name: statistics.count for name, statistics in builder.calibration.statistics.items()}


@pytest.mark.parametrize("choice", CHOICES, ids=str)
def test_what_stands_in_the_padding_changes_nothing(choice):
    model, x = Tagger().eval(), torch.randn(6, 6, 32)
    quiet, loud = (
        autoq.quantize(model, choice, [{"x": x.masked_fill(~REAL[..., None], fill), "attention_mask": REAL.long()}])
        for fill in (0.0, 1e4)
    )
    torch.testing.assert_close(quiet.state_dict(), loud.state_dict(), rtol=0, atol=0)


def test_a_mask_is_found_however_the_model_is_called():
    model, x = Tagger(), torch.randn(6, 6, 32)
    real = dict.fromkeys(["first", "mix", "last"], int(REAL.sum()))
    assert counts(model, ((x, REAL), None)) == real
    assert counts(model, x, lambda model, x: model(x, REAL.float())) == real
    assert set(counts(small.bert(), {"input_ids": REAL.long(), "attention_mask": REAL.long()}).values()) == {21, 6}


def test_a_mask_that_is_added_to_scores_is_not_taken_for_one_of_tokens():
    causal = torch.full((6, 6), -torch.inf).triu(1)
    assert counts(Tagger(), {"x": torch.randn(6, 6, 32), "attention_mask": causal})["first"] == 36


@pytest.mark.parametrize("batch_first", [True, False])
def test_torchs_transformer_marks_its_padding_the_other_way_round(batch_first):
    model = nn.TransformerEncoderLayer(8, 2, 16, batch_first=batch_first)
    x = torch.randn(6, 6, 8).masked_fill(~REAL[..., None], 1e4)
    batch = {"src": x if batch_first else x.transpose(0, 1), "src_key_padding_mask": ~REAL}
    builder = Builder(model.eval(), Caller())
    builder.calibrate([batch], ["minmax"])
    assert {statistics.count for statistics in builder.calibration.statistics.values()} == {21}
    assert max(float(statistics.high.max()) for statistics in builder.calibration.statistics.values()) < 10


def test_an_encoder_and_its_decoder_each_go_by_their_own_tokens():
    config = transformers.T5Config(
        vocab_size=16, d_model=8, d_kv=4, d_ff=8, num_layers=1, num_heads=2, decoder_start_token_id=0
    )
    labels = torch.ones(6, 6, dtype=torch.long)
    labels[:, 5] = -100
    batch = {"input_ids": REAL.long(), "attention_mask": REAL.long(), "labels": labels}
    found = counts(transformers.T5ForConditionalGeneration(config), batch)
    reads_encoder = [
        name for name in found if name.startswith("encoder") or name.endswith(("DecAttention.k", "DecAttention.v"))
    ]
    assert found == {name: 21 if name in reads_encoder else 30 for name in found}


@torch.no_grad()
def test_a_mask_that_marks_the_padding_does_not_leave_only_padding_to_calibrate_on():
    class Marked(nn.Module):
        def __init__(self):
            super().__init__()
            self.layer = nn.Linear(32, 32)

        def forward(self, x, attention_mask):
            return self.layer(x).masked_fill(attention_mask[..., None], 0)

    model, padding = Marked().eval(), torch.arange(10) >= torch.tensor([[10], [6], [8]])
    batch = {"x": torch.randn(3, 10, 32).masked_fill(padding[..., None], 0), "attention_mask": padding}
    quantized = autoq.quantize(model, autoq.Choice("static", "minmax"), [batch], fuse=False)
    torch.testing.assert_close(quantized(**batch), model(**batch), atol=0.05, rtol=0)
