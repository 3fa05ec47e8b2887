"""Decoding runs on the engine, with a cache that grows in place, and gives what the model's own code gives."""

import copy

import pytest
import torch
import transformers as hf
from quant.programs import steps_of, unfused

import autoq
from autoq.models.batches import relative_error

SHARED = {"vocab_size": 100, "initializer_range": 0.2, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": None}
MODELS = {
    "llama": lambda: hf.LlamaForCausalLM(
        hf.LlamaConfig(
            hidden_size=48,
            intermediate_size=64,
            num_hidden_layers=2,
            num_attention_heads=6,
            num_key_value_heads=2,
            **SHARED,
        )
    ),
    "gpt2": lambda: hf.GPT2LMHeadModel(hf.GPT2Config(n_embd=48, n_layer=2, n_head=3, **SHARED)),
    "t5": lambda: hf.T5ForConditionalGeneration(
        hf.T5Config(vocab_size=100, d_model=32, d_kv=8, d_ff=64, num_layers=1, num_heads=4, decoder_start_token_id=0)
    ),
}


@pytest.fixture(scope="module", params=MODELS)
def model(request):
    """With float activations, so that no last digit can change a code, and so a token."""
    torch.manual_seed(0)
    with torch.no_grad():
        yield autoq.quantize(MODELS[request.param]().eval(), autoq.Choice("weight_only"))


class Streamer(list):
    put = list.append

    def end(self):
        pass


@pytest.mark.parametrize(
    ("rows", "settings"),
    [(1, {"max_new_tokens": 80}), (3, {}), (3, {"do_sample": True}), (2, {"num_beams": 3})],
    ids=str,
)
def test_generate_gives_what_the_unfused_model_gives(model, rows, settings):
    ids = torch.randint(2, 100, (rows, 7))
    ids[1:, :3] = 0
    found = []
    for run in model.generate, lambda **given: unfused(model.generate, **given):
        torch.manual_seed(1)
        streamed = {} if "num_beams" in settings else {"streamer": Streamer()}
        output = run(input_ids=ids, attention_mask=(ids > 0).long(), **{"max_new_tokens": 12} | settings | streamed)
        found.append([output.tolist(), [token.tolist() for token in streamed.get("streamer", ())]])
        if len(found) == 1 and not model.config.is_encoder_decoder:
            assert steps_of(model)
    assert found[0] == found[1]


def test_the_cache_grows_in_place_and_a_shared_one_is_never_overwritten(model):
    given = {"input_ids": torch.randint(2, 100, (2, 5))} if model.config.is_encoder_decoder else {}

    def step(cache, token, count=1, run=lambda model, **own: model(**own)):
        name = "decoder_input_ids" if given else "input_ids"
        return run(model, **given, **{name: torch.full((2, count), token)}, cache=cache, use_cache=True)

    def keys(cache):
        return getattr(cache, "self_attention_cache", cache).layers[0].keys

    cache, addresses = step(None, 5, 4).past_key_values, []
    for token in range(6, 12):
        step(cache, token)
        addresses.append(keys(cache).data_ptr())
    assert len(set(addresses[1:])) == 1
    held = {
        id(own): own
        for part in (getattr(cache, "self_attention_cache", cache),)
        for layer in part.layers
        for own in (layer.keys, layer.values)
    }
    twin, apart = copy.deepcopy(cache, held), copy.deepcopy(cache)
    step(cache, 20), step(twin, 30), step(apart, 20, run=unfused)
    assert relative_error(keys(cache), keys(apart)) < 1e-5 < relative_error(keys(twin), keys(apart))
    assert relative_error(step(cache, 40).logits, step(apart, 40, run=unfused).logits) < 1e-4
