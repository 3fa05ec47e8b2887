"""The engine's chooser, set up by `choice_settings`, gives what transformers' own `generate` gives."""

import random
import zlib

import numpy as np
import pytest
import torch
from transformers import GenerationMixin, PreTrainedConfig, PreTrainedModel, generation
from transformers.modeling_outputs import CausalLMOutput

from autoq.engine.program.chooser import ChoiceSettings, Chooser
from autoq.models.transformers.choices import choice_settings
from autoq.quant.kernels import engine

VOCABULARY = 83
ENDS = [2, 7, 80]


def scripted_logits(tokens):
    """They depend on all of a row, favour a few tokens so that rows repeat themselves, and end them now and then."""
    rows = []
    for row in np.asarray(tokens):
        logits = 2 * np.random.default_rng(zlib.crc32(row.tobytes())).standard_normal(VOCABULARY, np.float32)
        logits[[3, 4, 5]] += 4
        logits[ENDS] += 2.5
        rows.append(logits)
    return np.stack(rows)


class Scripted(PreTrainedModel, GenerationMixin):
    def __init__(self):
        super().__init__(PreTrainedConfig(vocab_size=VOCABULARY))
        self.unused = torch.nn.Parameter(torch.zeros(1))
        self.seen = []

    def forward(self, input_ids, attention_mask=None, **kwargs):
        self.seen.append(input_ids)
        return CausalLMOutput(logits=torch.from_numpy(scripted_logits(input_ids))[:, None])


@pytest.fixture(scope="module")
def model():
    return Scripted()


@pytest.fixture(scope="module")
def library():
    if engine.engine() is None:
        pytest.skip("the engine does not run here")
    return engine.engine().library


def prepared(model, prompts, **options):
    """The settings, or the reason, for what `generate` hands to its loop; and the prompts as it repeats them."""

    def translate(model, input_ids, logits_processor, stopping_criteria, generation_config, **kwargs):
        settings = choice_settings(logits_processor, stopping_criteria, generation_config, *input_ids.shape, VOCABULARY)
        return settings, input_ids.numpy()

    return model.generate(prompts, custom_generate=translate, use_cache=False, **options)


def assert_same_as_transformers(model, library, prompts, **options):
    settings, rows = prepared(model, prompts, **options)
    assert not isinstance(settings, str), settings
    chooser = Chooser(library, settings, rows)
    while not chooser.is_finished:
        before = chooser.tokens
        chooser.choose(scripted_logits(before))
        assert np.array_equal(chooser.tokens[:, :-1], before if chooser.parents is None else before[chooser.parents])

    model.seen.clear()
    expected = model.generate(prompts, use_cache=False, return_dict_in_generate=True, output_scores=True, **options)
    sequences, scores = chooser.result()
    assert sequences.tolist() == expected.sequences.tolist(), options
    assert chooser.length - prompts.shape[1] == len(model.seen), options
    if settings.beams == 1:
        assert scores is None and chooser.beam_indices() is None
        return
    np.testing.assert_allclose(scores, expected.sequences_scores, rtol=1e-5, atol=1e-5)
    assert chooser.beam_indices().tolist() == expected.beam_indices.tolist(), options


def random_call(seed, beams):
    pick = random.Random(seed)
    rows, length = pick.choice([1, 2, 3]), pick.choice([1, 1, 2, 5])
    prompts = torch.tensor([pick.choices([3, 4, 5, 9, 60], k=length) for _ in range(rows)])
    mask = torch.tensor([[place >= pick.choice([0, row]) for place in range(1, length)] + [1] for row in range(rows)])
    options = {
        "attention_mask": mask.long().cummax(1).values,
        "max_new_tokens": pick.choice([3, 6, 12]),
        "eos_token_id": pick.choice([None, 2, ENDS[:2], ENDS]),
        "pad_token_id": pick.choice([0, 1, 2]),
    }
    processors = {
        "suppress_tokens": [4, 11, VOCABULARY + 5],
        "begin_suppress_tokens": [2, 3, 5],
        pick.choice(["min_length", "min_new_tokens"]): 3,
        "forced_bos_token_id": 9,
        "forced_eos_token_id": 2,
        "repetition_penalty": pick.choice([0.7, 1.5]),
        "no_repeat_ngram_size": pick.choice([1, 2, 3]),
        "bad_words_ids": [[5], [3, 4], [4, 4, 3], [2]],
        "renormalize_logits": True,
    }
    options |= {name: value for name, value in processors.items() if pick.random() < 0.3}
    if beams:
        count = pick.choice([2, 3, 4])
        options |= {
            "num_beams": count,
            "num_return_sequences": pick.randint(1, count),
            "length_penalty": pick.choice([-1.0, 0.0, 0.6, 1.0, 2.0]),
            "early_stopping": pick.choice([True, False, "never"]),
        }
    return prompts, options


@pytest.mark.parametrize("beams", [False, True])
def test_random_settings_give_the_tokens_of_transformers(model, library, beams):
    for seed in range(30):
        prompts, options = random_call(seed, beams)
        assert_same_as_transformers(model, library, prompts, **options)


PROMPTS = torch.tensor([[3, 9, 4], [60, 5, 5]])


@pytest.mark.parametrize("beams", [1, 3])
def test_rows_keep_their_tokens_when_they_outgrow_their_memory(model, library, beams):
    options = {"num_beams": beams, "eos_token_id": ENDS, "pad_token_id": 1, "min_new_tokens": 66, "max_new_tokens": 80}
    assert_same_as_transformers(model, library, PROMPTS, **options)


@pytest.mark.parametrize("beams", [1, 3])
def test_a_callers_own_processors_apply_in_their_order(model, library, beams):
    processors = [
        generation.SuppressTokensAtBeginLogitsProcessor([3, 4], begin_index=4),
        generation.SuppressTokensLogitsProcessor([]),
        generation.LogitNormalization(),
        generation.RepetitionPenaltyLogitsProcessor(2.0, prompt_ignore_length=2),
        generation.ForcedEOSTokenLogitsProcessor(7, 11),
    ]
    options = {"num_beams": beams, "max_new_tokens": 8}
    assert_same_as_transformers(model, library, PROMPTS, logits_processor=processors, **options)


def test_a_callers_own_criteria_end_greedy_rows(model, library):
    criteria = [generation.MaxLengthCriteria(6), generation.EosTokenCriteria([4])]
    assert_same_as_transformers(model, library, PROMPTS, stopping_criteria=criteria, pad_token_id=1, max_new_tokens=9)


def test_the_rules_of_one_call_serve_any_prompt_and_max_length(model):
    options = {"eos_token_id": 2, "min_new_tokens": 2, "begin_suppress_tokens": [3], "forced_eos_token_id": 2}
    short, _ = prepared(model, PROMPTS[:1, :2], max_new_tokens=4, repetition_penalty=1.2, **options)
    long, _ = prepared(model, PROMPTS, max_new_tokens=50, repetition_penalty=1.2, **options)
    assert short.rules and short.rules == long.rules


class Suppressing(generation.SuppressTokensLogitsProcessor):
    pass


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"do_sample": True}, "random generator"),
        ({"sequence_bias": [[[3], 1.0]]}, "SequenceBiasLogitsProcessor"),
        ({"logits_processor": [Suppressing([3])]}, "Suppressing"),
        ({"max_time": 5.0}, "MaxTimeCriteria"),
        ({"bad_words_ids": [[3, VOCABULARY]]}, "not tokens of a vocabulary of 83"),
        ({"max_new_tokens": 2**63}, "not an integer of at most"),
        ({"num_beams": 2, "forced_eos_token_id": ENDS}, "several tokens are forced"),
        ({"num_beams": 2, "num_return_sequences": 2, "forced_eos_token_id": 2, "max_new_tokens": 1}, "every token"),
        ({"num_beams": 2, "stopping_criteria": [generation.MaxLengthCriteria(5)]}, "criteria differ"),
        ({"stopping_criteria": [generation.EosTokenCriteria(2)]}, "pad token"),
    ],
)
def test_what_the_chooser_cannot_reproduce_has_a_reason(model, options, cause):
    reason, _ = prepared(model, PROMPTS, **({"max_new_tokens": 5} | options))
    assert cause in reason


@pytest.mark.parametrize(("temperature", "top_k", "top_p"), [(0.7, 6, 1.0), (1.0, VOCABULARY, 0.8), (2.0, 12, 0.75)])
def test_sampling_draws_what_the_warpers_of_transformers_leave(library, temperature, top_k, top_p):
    draws, logits = 5000, scripted_logits(PROMPTS[:1])
    settings = ChoiceSettings(draws, VOCABULARY, max_length=1, temperature=temperature, top_k=top_k, top_p=top_p)
    chooser = Chooser(library, settings, np.empty((draws, 0), np.int64))
    chooser.choose(np.broadcast_to(logits, (draws, VOCABULARY)))
    shares = np.bincount(chooser.tokens[:, 0], minlength=VOCABULARY) / draws

    warpers = generation.LogitsProcessorList(
        [
            generation.TemperatureLogitsWarper(temperature),
            generation.TopKLogitsWarper(top_k),
            generation.TopPLogitsWarper(top_p),
        ]
    )
    expected = warpers(PROMPTS[:1], torch.from_numpy(logits)).softmax(1)[0].numpy()
    assert np.flatnonzero(shares).tolist() == np.flatnonzero(expected).tolist()
    np.testing.assert_allclose(shares, expected, atol=0.025)
