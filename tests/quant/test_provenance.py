"""A quantized model is recognised by its tensors."""

import pytest
import torch
from torch import nn

import autoq
from autoq.models.caller import Caller
from autoq.quant.builder import Builder
from autoq.quant.provenance import could_be_made_from


class Tagger(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.table, self.bag, self.lstm = nn.Embedding(40, 32), nn.EmbeddingBag(40, 32), nn.LSTM(32, 32)
        self.conv, self.norm, self.head = nn.Conv1d(32, 32, 3, groups=2), nn.BatchNorm1d(32), nn.Linear(32, 40)
        self.head.weight = self.table.weight

    def forward(self, ids):
        states = self.lstm(self.table(ids))[0].transpose(1, 2)
        return self.head(self.norm(self.conv(states)).mean(2) + self.bag(ids))


@pytest.mark.parametrize(
    "fields",
    [
        {"mode": "dynamic"},
        {"mode": "static", "smooth": 0.5, "per_channel": False},
        {"mode": "bf16"},
        {"mode": "dynamic", "rounding": "gptq"},
        {"mode": "dynamic", "smooth": 0.5, "rotate": True},
        {"mode": "dynamic", "weight_bits": 4, "rounding": "gptq"},
    ],
)
def test_each_kind_of_layer_is_compared_with_its_float_weight(fields):
    ids = torch.randint(40, (16, 8), generator=torch.Generator().manual_seed(0))
    quantized = autoq.quantize(Tagger().eval(), autoq.Choice(**fields), [ids], fuse=False)
    assert could_be_made_from(quantized, Builder(Tagger(), Caller(None)))
    for name in "table.weight", "bag.weight", "lstm.weight_hh_l0", "conv.weight", "norm.running_var":
        (other := Tagger()).state_dict()[name].neg_()
        assert not could_be_made_from(quantized, Builder(other, Caller(None))), name
