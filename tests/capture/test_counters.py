"""One program serves every value of an integer that calls count with."""

import pytest
import torch
import transformers as hf
from quant.programs import Around, steps_of, unfused, variants_of
from torch import nn

import autoq


class Progress:
    def __init__(self, seen=0):
        self.seen, self.calls = seen, 0


def with_positions(model, x, progress):
    positions = torch.arange(x.shape[1]) + progress.seen
    progress.seen += x.shape[1]
    progress.calls += 1
    y = model.layer(x) + positions[:, None]
    return -y if progress.seen > 40 else y


@pytest.mark.parametrize("first", [0, -9, 1 << 30])
@torch.no_grad()
def test_counters_are_read_and_advanced_as_the_modules_own_code_does(first):
    model = autoq.quantize(Around(with_positions, layer=nn.Linear(8, 8)), autoq.Choice("weight_only"))
    ours, theirs = Progress(first), Progress(first)
    for length in [3, 2, 5] * (8 if first == 0 else 1):
        x = torch.randn(2, length, 8)
        torch.testing.assert_close(model(x, ours), unfused(model, x, theirs))
        assert vars(ours) == vars(theirs) and type(ours.seen) is type(ours.calls) is int
    assert steps_of(model) and variants_of(model) <= 8


@pytest.mark.parametrize("family", ["Mistral", "Gemma3Text"])
@torch.no_grad()
def test_a_sliding_window_decodes_on_a_few_programs(family):
    sizes = {"vocab_size": 64, "hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "head_dim": 8}
    heads = {"num_attention_heads": 4, "num_key_value_heads": 2}
    config = getattr(hf, f"{family}Config")(**sizes, **heads, sliding_window=8, initializer_range=0.3)
    model = autoq.quantize(hf.AutoModelForCausalLM.from_config(config).eval(), autoq.Choice("weight_only"))
    ids, settings = torch.tensor([[5, 6, 7]]), {"min_new_tokens": 30, "max_new_tokens": 30, "do_sample": False}
    settings |= {"output_logits": True, "return_dict_in_generate": True}
    found = model.generate(ids, **settings)
    assert model.generate.step.last.program.native_calls and len(model.generate.step.variants) <= 8
    torch.testing.assert_close(found.logits, unfused(model.generate, ids, **settings).logits, atol=1e-4, rtol=1e-4)


def if_exactly_an_integer(model, x, progress):
    progress.calls += 1
    return model.layer(x) * (2 if type(progress.calls) is int and progress.calls > 5 else 1)


@torch.no_grad()
def test_code_that_tells_a_counter_from_an_integer_keeps_its_answers():
    model = autoq.quantize(Around(if_exactly_an_integer, layer=nn.Linear(8, 8)), autoq.Choice("weight_only"))
    ours, theirs, x = Progress(), Progress(), torch.randn(20, 8)
    for _ in range(8):
        torch.testing.assert_close(model(x, ours), unfused(model, x, theirs))
