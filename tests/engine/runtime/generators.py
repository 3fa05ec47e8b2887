"""Tiny models that generate, and their exports."""

from pathlib import Path
from typing import Any, NamedTuple
from unittest.mock import patch

import torch
import transformers as hf

import autoq
from autoq.models.caller import Caller
from autoq.runtimes.engine.branches import Branches
from autoq.runtimes.engine.model import Notes
from autoq.runtimes.engine.writer import write_engine
from autoq.runtimes.tracing import Flat

VOCABULARY, WINDOW, PAD, END = 50, 8, 0, 2
TOKENS = {"vocab_size": VOCABULARY, "pad_token_id": PAD, "eos_token_id": END}


def windowed():
    sizes = {"hidden_size": 96, "intermediate_size": 64, "num_hidden_layers": 1, "sliding_window": WINDOW}
    heads = {"num_attention_heads": 4, "num_key_value_heads": 2}
    model = hf.MistralForCausalLM(hf.MistralConfig(**TOKENS, **sizes, **heads, initializer_range=0.2))
    model.generation_config.update(repetition_penalty=1.3, min_new_tokens=2, eos_token_id=[END, 7])
    return model


def translator():
    sizes = {"d_model": 32, "d_ff": 48, "d_kv": 16, "num_layers": 1, "num_heads": 2}
    model = hf.T5ForConditionalGeneration(hf.T5Config(**TOKENS, **sizes, decoder_start_token_id=PAD))
    model.generation_config.update(num_beams=3, no_repeat_ngram_size=2, forced_eos_token_id=END, max_length=11)
    return model


GENERATORS = {"windowed": windowed, "translator": translator}


class Generator(NamedTuple):
    folder: Path
    model: Any  # quantized
    generation: Any


@torch.no_grad()
def export_generator(root, name):
    """It has one program for a plain call. Its inputs stay floats, so that no last digit changes a code and a token."""
    with torch.random.fork_rng():
        torch.manual_seed(0)
        model = autoq.quantize(GENERATORS[name]().eval(), autoq.Choice("weight_only"))
        ids = torch.randint(3, VOCABULARY, (2, 5))
    batch = {"input_ids": ids} | ({"decoder_input_ids": ids[:, :3]} if model.config.is_encoder_decoder else {})
    (root / name).mkdir()
    with patch.object(Branches, "explore"):
        written = write_engine(root / name, Flat(model, Caller(), batch), [batch], [batch], Notes(None, None, None, {}))
    assert not isinstance(written.generation, str), written.generation
    return Generator(root / name, model, written.generation)
