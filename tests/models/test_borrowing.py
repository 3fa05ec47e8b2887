"""A transformers model is tuned without a copy of its weights, and is never changed by that."""

import pytest
import small
import torch
import transformers as hf

import autoq
from autoq.models.borrowing import memory_of
from autoq.models.caller import Caller
from autoq.quant.builder import Builder


def rwkv():
    return hf.RwkvForCausalLM(
        hf.RwkvConfig(vocab_size=100, hidden_size=16, num_hidden_layers=3, rescale_every=1)
    ).eval()


@pytest.mark.parametrize(("make", "shares"), [(small.bert, True), (rwkv, False)])
@torch.no_grad()
def test_weights_are_shared_only_while_that_is_safe(make, shares):
    model, batch = make(), {"input_ids": small.tokens(2, 5)["input_ids"]}
    before = {name: own.clone() for name, own in model.state_dict().items()}
    builder = Builder(model, Caller(), batch)
    builder.calibrate([batch], ())
    assert (memory_of(builder.float_model) == memory_of(model)) == shares
    handed = builder.build(builder.expand({list(builder.layers)[-1]: autoq.Choice("dynamic")}))
    assert not memory_of(handed) & memory_of(model)
    assert all(own.equal(before[name]) for name, own in model.state_dict().items())
