"""Whisper's `generate` changes its generation config after it is called, and the loop follows that."""

from functools import cache

import pytest
import torch
import transformers as hf
from quant.programs import unfused

import autoq

pytestmark = pytest.mark.filterwarnings("ignore:1 layers stay in float")


@cache
def whisper():
    torch.manual_seed(0)
    sizes = {"layers": 1, "attention_heads": 2, "ffn_dim": 48}
    halves = {f"{half}_{name}": size for half in ("encoder", "decoder") for name, size in sizes.items()}
    tokens = {"pad_token_id": 50, "bos_token_id": 50, "eos_token_id": 50, "decoder_start_token_id": 51}
    config = hf.WhisperConfig(
        **halves, **tokens, vocab_size=80, num_mel_bins=8, d_model=32, max_source_positions=15, init_std=0.3
    )
    model = hf.WhisperForConditionalGeneration(config).eval()
    vars(model.generation_config).update(no_timestamps_token_id=60, alignment_heads=[[0, 0], [0, 1]])
    return autoq.quantize(model, autoq.Choice("weight_only"))


def found_and_expected(**options):
    model, given = whisper(), {"input_features": torch.randn(1, 8, 30), "max_new_tokens": 8} | options
    torch.manual_seed(1)
    found = model.generate(**given)
    torch.manual_seed(1)
    return found, unfused(model.generate, **given)


def test_a_temperature_samples_without_the_beams_that_were_asked_for():
    found, expected = found_and_expected(num_beams=2, temperature=2.0)
    assert found.equal(expected)


def test_the_times_of_tokens_come_from_the_attentions():
    found, expected = found_and_expected(return_token_timestamps=True)
    torch.testing.assert_close(found, expected)
