"""The chooser's vector code and its guards. tests/models/test_choices.py compares it with transformers' loops."""

from dataclasses import replace

import numpy as np
import pytest
import torch

from autoq.engine.native.instruction_sets import sets_of
from autoq.engine.native.library import NotFinite
from autoq.engine.program import chooser as choosing
from autoq.engine.program.chooser import ChoiceSettings, Chooser, Rule

on_one_engine = pytest.mark.parametrize("engine", sets_of()[-1:], indirect=True)  # for what all of them share


def started(engine, settings):
    return Chooser(engine.library, settings, np.zeros((settings.rows, 1), np.int64))


def first_tokens(engine, logits, **settings):
    chooser = started(engine, ChoiceSettings(*logits.shape, max_length=2, **settings))
    chooser.choose(logits)
    return chooser.tokens[:, 1]


@pytest.mark.parametrize("vocabulary", [1, 7, 64, 65, 1031])
def test_greedy_choice_is_torchs_argmax(engine, vocabulary):
    rng = np.random.default_rng(vocabulary)
    logits = rng.standard_normal((60, vocabulary), np.float32) - 9
    logits[:10] = logits[:10].round()
    for row, value in zip(range(10, 55), [np.nan, np.inf, 5] * 15, strict=True):
        logits[row, rng.integers(vocabulary, size=2)] = value
    logits[55] = -np.inf
    logits[56].sort()
    logits[57, -1] = np.nan
    logits[58] = rng.choice([0.0, -0.0], vocabulary)
    assert first_tokens(engine, logits).tolist() == torch.from_numpy(logits).argmax(1).tolist()


@on_one_engine
def test_logits_may_have_any_layout_and_are_left_as_they_were(engine):
    whole = np.random.default_rng(0).standard_normal((6, 100), np.float32)
    before = whole.copy()
    for logits in (whole[::2, :50], whole[::-1], whole[:, ::2], whole.T, whole.astype(np.float64)):
        best, second = np.argsort(-logits[0])[:2].tolist()
        assert first_tokens(engine, logits).tolist() == logits.argmax(1).tolist()
        assert first_tokens(engine, logits, rules=(Rule("bans_tokens", (best,)),))[0] == second
    assert np.array_equal(whole, before)


@pytest.mark.parametrize("rules", [(), (Rule("normalizes"),)])
@pytest.mark.parametrize("vocabulary", [5, 1031, 32128])
def test_beams_start_with_the_most_probable_tokens(engine, vocabulary, rules):
    logits = 3 * torch.randn(1, vocabulary, generator=torch.Generator().manual_seed(0)) + 1000
    chooser = started(engine, ChoiceSettings(4, vocabulary, max_length=2, beams=4, returned=4, rules=rules))
    chooser.choose(logits.expand(4, -1).numpy())
    sequences, scores = chooser.result()
    expected = logits[0].double().log_softmax(0).topk(4)
    assert sequences[:, 1].tolist() == expected.indices.tolist()
    np.testing.assert_allclose(scores, expected.values, atol=2e-6)


def sampled_probabilities(logits, temperature, top_k=0, top_p=1.0):
    """By the definitions of transformers' warpers."""
    scores = logits.astype(np.float64) / temperature
    order = np.argsort(-scores, kind="stable")
    if 0 < top_k < len(scores):
        scores[scores < scores[order[top_k - 1]]] = -np.inf
    weights = np.exp(scores - scores.max())
    weight_above = np.cumsum(weights[order]) - weights[order]
    weights[order[1:][weight_above[1:] >= top_p * weights.sum()]] = 0
    return weights / weights.sum()


def assert_sampled_in_proportion(engine, settings):
    draws, vocabulary = 4000, 1100
    logits = np.random.default_rng(0).standard_normal(vocabulary, np.float32) - 3
    logits[[0, 17, 511, 512, 700, 1024, 1099]] = [4, 3, 5, 4, 4, 3, 4.5]  # with ties for both limits to fall in
    logits[100:200] = -np.inf
    tokens = first_tokens(engine, np.broadcast_to(logits, (draws, vocabulary)), **settings)
    counts, expected = np.bincount(tokens, minlength=vocabulary), draws * sampled_probabilities(logits, **settings)
    assert not counts[expected == 0].any()
    is_common = expected > 20
    counts, expected = (np.append(each[is_common], each[~is_common].sum()) for each in (counts, expected))
    assert (np.abs(counts - expected) <= 4.5 * np.sqrt(expected)).all()


def test_samples_have_the_probabilities_that_the_settings_give(engine):
    assert_sampled_in_proportion(engine, {"temperature": 1.5, "top_k": 9, "top_p": 0.6})


@on_one_engine
@pytest.mark.parametrize(
    "settings",
    [
        {"temperature": 1.0},
        {"temperature": 0.6, "top_k": 5000},
        {"temperature": 2.0, "top_k": 6},
        {"temperature": 1.0, "top_k": 1},
        {"temperature": 1.0, "top_p": 0.7},
        {"temperature": 1.0, "top_p": 0.0},
        {"temperature": 1e-60},
        {"temperature": 1e60, "top_k": 3},
    ],
    ids=str,
)
def test_each_setting_of_sampling_holds_alone_and_at_its_extremes(engine, settings):
    assert_sampled_in_proportion(engine, settings)


@on_one_engine
def test_the_seed_decides_the_samples(engine):
    logits = np.zeros((20, 300), np.float32)
    first, again, other = (first_tokens(engine, logits, temperature=1.0, seed=seed) for seed in (7, 7, 2**64 - 1))
    assert first.tolist() == again.tolist() != other.tolist()


@pytest.mark.parametrize("settings", [{"temperature": 1.0}, {"beams": 2}], ids=str)
@pytest.mark.parametrize("spoiled", [(70, np.nan), (70, np.inf), (slice(None), -np.inf)], ids=str)
def test_scores_that_give_no_probabilities_are_refused_and_change_nothing(engine, settings, spoiled):
    chooser = started(engine, ChoiceSettings(4, 90, max_length=5, ends=(3,), **settings))
    logits = np.zeros((4, 90), np.float32)
    logits[:, 3] = 50
    logits[3, spoiled[0]] = spoiled[1]
    with pytest.raises(NotFinite, match="no token can be chosen"):
        chooser.choose(logits)
    assert chooser.length == 1
    chooser.choose(50 * np.eye(90, dtype=np.float32)[[8] * 4])
    assert chooser.tokens[0].tolist() == [0, 8]


@pytest.mark.parametrize("beams", [1, 2])
@on_one_engine
def test_a_huge_max_length_takes_no_memory(engine, beams):
    settings = ChoiceSettings(beams, 9, max_length=2**62, ends=(5,), beams=beams, length_penalty=0.0)
    chooser = started(engine, settings)
    for token in (4, 6, 5):
        chooser.choose(30 * np.eye(9, dtype=np.float32)[[token] * beams])
    assert chooser.result()[0].tolist() == [[0, 4, 6, 5]]


@on_one_engine
def test_a_prompt_may_be_empty_or_hold_tokens_without_scores(engine):
    rules = (Rule("penalizes_repeats", penalty=100.0), Rule("bans_ngrams", (1,)))
    for prompt in ([], [-200, 10**12, 3]):
        chooser = Chooser(engine.library, ChoiceSettings(1, 3, 9, rules=rules), np.array([prompt], np.int64))
        assert chooser.tokens.tolist() == [prompt]
        for _ in range(3):
            chooser.choose(np.array([[1, 3, 2]], np.float32))
        assert chooser.tokens.tolist() == [[*prompt, 1, 2, 0]]


@on_one_engine
def test_a_finished_chooser_takes_no_more_logits(engine):
    chooser, logits = started(engine, ChoiceSettings(1, 4, max_length=2)), np.zeros((1, 4), np.float32)
    with pytest.raises(ValueError, match=r"shape \(1, 4\), not \(1, 3\)"):
        chooser.choose(logits[:, :3])
    chooser.choose(logits)
    with pytest.raises(ValueError, match="has ended"):
        chooser.choose(logits)
    status = engine.library.c.choose_tokens(chooser.handle, logits.ctypes.data, 4)
    assert engine.library.enum("Status")[status] == "invalid" and chooser.length == 2


@on_one_engine
def test_settings_out_of_range_are_refused_by_name(engine):
    faults = [
        ({"vocabulary": 0}, "vocabulary"),
        ({"vocabulary": 2**40}, "vocabulary"),
        ({"max_length": 1}, "max_length"),
        ({"ends": (0,) * 5000}, "end tokens"),
        ({"temperature": -1.0}, "temperature"),
        ({"temperature": np.nan}, "temperature"),
        ({"top_p": 1.5}, "top_p"),
        ({"top_k": -1}, "top_k"),
        ({"beams": 0}, "beams"),
        ({"beams": 3}, "multiple of the beams"),
        ({"beams": 2, "returned": 3}, "returned"),
        ({"beams": 2, "temperature": 1.0}, "does not sample"),
        ({"beams": 2, "ends": tuple(range(10))}, "more than its end tokens"),
        ({"length_penalty": np.inf}, "length_penalty"),
        ({"rules": (Rule("bans_tokens", (10,)),)}, "not in the vocabulary"),
        ({"rules": (Rule("forces_tokens", (-1,)),)}, "not in the vocabulary"),
        ({"rules": (Rule("bans_phrase"),)}, "no tokens"),
        ({"rules": (Rule("bans_ngrams", (0,)),)}, "n-grams"),
        ({"rules": (Rule("penalizes_repeats", penalty=0.0),)}, "repetition penalty"),
        ({"rules": (Rule("penalizes_repeats", (0, 1)),)}, "other rows"),
        ({"rules": (Rule("penalizes_repeats", (-1,)),)}, "negative"),
    ]
    for changes, cause in faults:
        with pytest.raises(ValueError, match=cause):
            started(engine, replace(ChoiceSettings(4, 10, max_length=5), **changes))


@on_one_engine
def test_damaged_rules_are_refused_or_stay_within_the_vocabulary(engine, monkeypatch):
    rules = [
        Rule("bans_tokens", (1, 2), origin="from_max_length"),
        Rule("forces_tokens", (3,), first=2, last=2),
        Rule("bans_phrase", (3, 4)),
        Rule("bans_ngrams", (2,)),
        Rule("penalizes_repeats", (1,), penalty=1.5),
        Rule("normalizes"),
    ]
    sound = choosing.rule_words(rules, engine.declarations)
    damaged = [sound[:length].copy() for length in range(len(sound))]
    for value in (-(2**63), -1, 0, 5, 10, 2**63 - 1):
        damaged += [np.where(np.arange(len(sound)) == place, value, sound) for place in range(len(sound))]
    refusals = 0
    for words in damaged:
        monkeypatch.setattr(choosing, "rule_words", lambda *_, words=words: words)
        try:
            chooser = started(engine, ChoiceSettings(2, 10, max_length=5))
        except ValueError:
            refusals += 1
            continue
        while not chooser.is_finished:
            chooser.choose(np.ones((2, 10), np.float32))
        assert chooser.tokens.min() >= 0 and chooser.tokens.max() < 10
    assert len(sound) < refusals < len(damaged)
