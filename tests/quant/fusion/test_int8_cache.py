"""The switch `int8_cache` rounds the same keys and values wherever a model is judged or generates."""

import pytest
import torch
import transformers as hf
from quant.programs import native_calls_of, unfused

import autoq
from autoq.engine.ir.native_tensors import Attention
from autoq.models.batches import relative_error
from autoq.search.setup import Setup

LLAMA = {"hidden_size": 48, "intermediate_size": 64, "num_attention_heads": 6, "num_key_value_heads": 2}
T5 = {"d_model": 32, "d_kv": 8, "d_ff": 64, "num_layers": 1, "num_heads": 4, "decoder_start_token_id": 0}


@pytest.fixture(autouse=True)
def _without_gradients():
    with torch.no_grad():
        yield


def quantized(model):
    """With float activations, so that only the cache is rounded."""
    return autoq.quantize(model.eval(), autoq.Plan({"": autoq.Choice("weight_only")}, {"int8_cache": True}))


def llama():
    return hf.LlamaForCausalLM(hf.LlamaConfig(vocab_size=100, num_hidden_layers=1, initializer_range=0.2, **LLAMA))


def rounded_attentions(module):
    return [op.int8_cache for call in native_calls_of(module) for op in call.ops if isinstance(op, Attention)]


def test_generation_chooses_what_a_whole_sequence_without_a_cache_would():
    model, prompts = quantized(llama()), torch.randint(100, (4, 8))
    ids = model.generate(prompts, max_new_tokens=140, eos_token_id=None)
    whole = model(ids, use_cache=False).logits[:, 7:-1]
    exact = unfused(model, ids, use_cache=False).logits[:, 7:-1]
    assert whole.argmax(-1).equal(ids[:, 8:])
    assert not exact.argmax(-1).equal(ids[:, 8:]) and relative_error(whole, exact) < 0.05


def test_a_decoder_s_self_and_cross_attention_are_rounded_and_an_encoder_s_is_not():
    model = quantized(hf.T5ForConditionalGeneration(hf.T5Config(vocab_size=100, **T5)))
    ids = torch.randint(100, (2, 9))
    model(input_ids=ids, decoder_input_ids=ids[:, :5], use_cache=False)
    assert rounded_attentions(model) == [False, True, True]
    model.encoder(input_ids=ids)
    assert rounded_attentions(model.encoder) == [False]


def test_a_saved_model_keeps_the_switch():
    source, ids = llama(), torch.randint(100, (1, 12))
    model = quantized(source)
    autoq.save(model, "saved")
    loaded = autoq.load("saved", source)
    assert loaded(ids, use_cache=False).logits.equal(model(ids, use_cache=False).logits)
    assert rounded_attentions(loaded) == [True]


@pytest.mark.parametrize("new_tokens", [None, 2])
def test_the_search_offers_it_only_where_generating_is_timed(new_tokens):
    splits = [[{"input_ids": ids, "labels": ids}] for ids in torch.randint(100, (2, 4, 12))]
    tuner = autoq.Tuner(
        llama().eval(), *splits, metric="perplexity", latency=autoq.Latency(new_tokens=new_tokens), tracking_uri=None
    )
    setup = Setup(tuner._job.problem)
    setup.builder.calibrate(setup.splits.calibration, set())
    setup.start_runtime(runtime := setup.runtimes["torch"])
    assert runtime.options.get("int8_cache") is (False if new_tokens else None)
