"""A decoding step attends with one query, however transformers passes heads that share their keys."""

import pytest
import torch
import transformers as hf
from quant.programs import unfused

import autoq
from autoq.engine.ir.native_tensors import Attention


@pytest.mark.parametrize("key_heads", [1, 2])
@torch.no_grad()
def test_padded_beams_read_their_cache_with_one_query(key_heads):
    sizes = {"vocab_size": 64, "hidden_size": 48, "intermediate_size": 32, "num_hidden_layers": 1}
    config = hf.LlamaConfig(**sizes, num_attention_heads=6, num_key_value_heads=key_heads, initializer_range=0.3)
    model = autoq.quantize(hf.LlamaForCausalLM(config).eval(), autoq.Choice("weight_only"))
    ids = torch.randint(3, 64, (2, 6))
    ids[1, :2] = 0
    given = {"attention_mask": (ids > 0).long(), "max_new_tokens": 12, "num_beams": 2, "eos_token_id": None}
    assert model.generate(ids, **given).equal(unfused(model.generate, ids, **given))

    calls = [call for variant in model.generate.step.variants for call in variant.program.program.native_calls]
    assert {op.q.shape[1:3] for call in calls for op in call.ops if isinstance(op, Attention)} == {(6, 1)}
