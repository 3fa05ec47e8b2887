"""`generate` gives transformers' own results, with its steps in C."""

import copy
import inspect
import pickle
from concurrent.futures import ThreadPoolExecutor
from functools import cache

import pytest
import torch
import transformers as hf
from quant.programs import unfused

import autoq
from autoq.capture.generation.stepper import Stepper

SIZES = {"vocab_size": 64, "hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 1, "head_dim": 16}
DECODER = SIZES | {"num_attention_heads": 4, "num_key_value_heads": 2, "initializer_range": 0.3, "eos_token_id": None}
T5 = {"vocab_size": 64, "d_model": 32, "d_kv": 16, "d_ff": 48, "num_layers": 1, "num_heads": 2, "eos_token_id": None}
CONFIGS = {
    "llama": lambda: hf.LlamaConfig(**DECODER, pad_token_id=0),
    "window": lambda: hf.MistralConfig(**DECODER, pad_token_id=0, sliding_window=10),
    "t5": lambda: hf.T5Config(**T5, decoder_start_token_id=0, tie_word_embeddings=False),
}


def quantized(name):
    torch.manual_seed(0)
    kind = hf.AutoModelForSeq2SeqLM if name == "t5" else hf.AutoModelForCausalLM
    return autoq.quantize(kind.from_config(CONFIGS[name]()).eval(), autoq.Choice("weight_only"))


shared = cache(quantized)


def prompts(rows, length=5):
    ids = torch.randint(1, 64, (rows, length))
    mask = torch.ones_like(ids)
    mask[1:2, :2] = 0
    return {"input_ids": ids, "attention_mask": mask}


@pytest.fixture
def steps_in_python(monkeypatch):
    steps, call_module = [], Stepper._call_module
    monkeypatch.setattr(Stepper, "_call_module", lambda self, ids: steps.append(ids.shape) or call_module(self, ids))
    return steps


@pytest.mark.parametrize(
    ("name", "rows", "options"),
    [
        ("llama", 1, {"repetition_penalty": 1.3}),
        ("llama", 3, {"eos_token_id": [7, 9]}),
        ("llama", 3, {"num_beams": 3, "num_return_sequences": 2}),
        ("window", 3, {"num_beams": 2}),
        ("t5", 3, {"num_beams": 2, "no_repeat_ngram_size": 2}),
    ],
)
def test_once_its_steps_are_captured_no_token_passes_through_python(name, rows, options, steps_in_python):
    model = shared(name)
    for _ in range(2):
        model.generate(**prompts(rows), max_new_tokens=14, **options)
    steps_in_python.clear()
    given = prompts(rows) | options | {"max_new_tokens": 80}  # the caches outgrow their first memory
    found = model.generate(**given)
    assert not steps_in_python and model.generate.fallback is None
    assert found.equal(unfused(model.generate, **given)) and len(found[0].unique()) > 4


class Recorder:
    def __init__(self):
        self.calls = []

    def put(self, tokens):
        self.calls.append(tokens.tolist())

    def end(self):
        self.calls.append("end")


def test_sampling_streaming_and_scores_are_those_of_transformers(steps_in_python):
    model, given = shared("llama"), prompts(3) | {"max_new_tokens": 20, "do_sample": True, "top_k": 9}
    given |= {"eos_token_id": 7, "return_dict_in_generate": True, "output_scores": True, "output_logits": True}
    given["logits_processor"] = hf.LogitsProcessorList([lambda ids, scores: scores + ids[:, -1:] % 3 * scores])
    results, streamers = [], [Recorder(), Recorder()]
    for run, streamer in zip((model.generate, lambda **kw: unfused(model.generate, **kw)), streamers, strict=True):
        torch.manual_seed(1)
        results.append(run(**given, streamer=streamer))
    found, expected = results
    assert len(steps_in_python) <= 3
    assert type(found) is type(expected) and found.keys() == expected.keys()
    assert found.sequences.equal(expected.sequences) and streamers[0].calls == streamers[1].calls
    torch.testing.assert_close((found.scores, found.logits), (expected.scores, expected.logits), atol=1e-3, rtol=1e-3)


@pytest.mark.filterwarnings("ignore:`past_key_values` is deprecated")
@pytest.mark.parametrize("name", ["llama", "window"])
def test_a_cache_of_the_callers_is_left_as_transformers_leaves_it(name):
    model, ids = shared(name), prompts(1, 40)["input_ids"]
    caches = [hf.DynamicCache(config=model.config) for _ in range(2)]
    for new_tokens in (12, 30):  # within the room after the prompt, and beyond it
        given = {"attention_mask": torch.ones_like(ids), "max_new_tokens": new_tokens}
        found = model.generate(ids, past_key_values=caches[0], **given)
        assert found.equal(unfused(model.generate, ids, past_key_values=caches[1], **given))
        assert caches[0].get_seq_length() == caches[1].get_seq_length() == found.shape[1] - 1
        ours, theirs = ((cache.layers[0].keys, cache.layers[0].values) for cache in caches)
        torch.testing.assert_close(ours, theirs, atol=1e-4, rtol=1e-4)
        ids = torch.cat([found, ids[:, :3]], 1)


def test_a_change_to_the_model_between_two_tokens_takes_effect():
    def generated(run):
        model = copy.deepcopy(shared("llama"))

        def steer(ids, scores):
            if ids.shape[1] == 12:
                model.model.norm.register_forward_hook(lambda _, __, output: -output)
            return scores

        return run(model.generate, ids, max_new_tokens=14, logits_processor=hf.LogitsProcessorList([steer]))

    ids = prompts(1)["input_ids"]
    assert generated(lambda generate, *args, **kwargs: generate(*args, **kwargs)).equal(generated(unfused))


@pytest.mark.parametrize("copied", [copy.copy, copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))])
def test_a_copy_generates_with_its_own_parts(copied):
    model = shared("llama")
    other = copied(model)
    other.generation_config = hf.GenerationConfig(max_new_tokens=1)
    assert other.generate.forward is other.forward and other.generate(**prompts(1)).shape == (1, 6)
    assert inspect.signature(other.generate) == inspect.signature(hf.LlamaForCausalLM.generate.__get__(model))


def test_threads_generate_at_once():
    model, batches = shared("llama"), [prompts(1, length) | {"max_new_tokens": 40} for length in (5, 6, 7, 9)]
    expected = [model.generate(**batch) for batch in batches]
    with ThreadPoolExecutor(4) as pool:
        found = list(pool.map(lambda batch: model.generate(**batch), batches * 3))
    assert all(map(torch.equal, found, expected * 3))


def test_a_position_past_the_table_raises_the_models_own_error():
    config = hf.GPT2Config(vocab_size=64, n_embd=32, n_layer=1, n_head=2, n_positions=20, bos_token_id=1)
    model = autoq.quantize(hf.GPT2LMHeadModel(config).eval(), autoq.Choice("weight_only"))
    with pytest.raises(IndexError):
        model.generate(**prompts(1), max_new_tokens=30, eos_token_id=None)


@pytest.mark.parametrize(
    "options", [{"prompt_lookup_num_tokens": 2}, {"use_cache": False}, {"num_beams": 2, "do_sample": True}]
)
def test_other_ways_to_generate_are_left_to_transformers(options):
    model, given = shared("llama"), prompts(1) | options | {"max_new_tokens": 3}
    torch.manual_seed(1)
    found = model.generate(**given)
    assert model.generate.fallback
    torch.manual_seed(1)
    assert found.equal(unfused(model.generate, **given))


def test_beams_whose_attention_is_not_the_engines_say_why_they_pass_through_python():
    config = hf.Gemma2Config(**DECODER, pad_token_id=0, attn_implementation="eager")  # it caps its scores
    model = autoq.quantize(hf.Gemma2ForCausalLM(config).eval(), autoq.Choice("weight_only"))
    given = prompts(1) | {"max_new_tokens": 4, "num_beams": 2}
    found = model.generate(**given)
    assert model.generate.fallback == "its beams cannot share a cache"
    assert found.equal(unfused(model.generate, **given))


@pytest.mark.filterwarnings("ignore:.* layers stay in float")
def test_a_table_of_positions_with_a_forward_of_its_own_is_read_in_c():
    sizes = {"layers": 1, "attention_heads": 2, "ffn_dim": 48}
    halves = {f"{half}_{name}": size for half in ("encoder", "decoder") for name, size in sizes.items()}
    config = hf.MarianConfig(
        **halves, vocab_size=64, d_model=32, pad_token_id=3, decoder_start_token_id=3, init_std=0.3
    )
    model = autoq.quantize(hf.MarianMTModel(config).eval(), autoq.Choice("weight_only"))
    given = prompts(1) | {"max_new_tokens": 12, "min_new_tokens": 12, "num_beams": 2}
    found = model.generate(**given)
    assert model.generate.fallback is None and found.equal(unfused(model.generate, **given))
