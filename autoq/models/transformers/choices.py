"""Translates what transformers' `generate` has prepared into the settings of the engine's chooser."""

import math
from collections.abc import Callable, Iterable
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import torch
from transformers import generation

from autoq.engine.program.chooser import BeamStop, ChoiceSettings, Rule

_LARGEST_NUMBER = 2**61  # so that a sum of three fits in C's integers


class _Unsupported(Exception):
    """Says why the chooser would not give transformers' tokens."""


class _Call(NamedTuple):
    rows: int
    prompt_length: int
    max_length: int
    vocabulary: int
    min_new_tokens: int | None


def _numbers(values: Any) -> tuple[int, ...]:
    """Of a number, a list or a tensor. None has none."""
    if values is None:
        return ()
    numbers = tuple(np.ravel(values.tolist() if isinstance(values, torch.Tensor) else values).tolist())
    for number in numbers:
        if type(number) is not int or abs(number) > _LARGEST_NUMBER:
            raise _Unsupported(f"{number!r} is not an integer of at most 2^61")
    return numbers


def _number(value: Any) -> int:
    if len(numbers := _numbers(value)) != 1:
        raise _Unsupported(f"{value!r} is not one integer")
    return numbers[0]


def _ban(tokens: Any, call: _Call, **lengths: Any) -> list[Rule]:
    """transformers ignores a banned token that has no score."""
    known = tuple(token for token in _numbers(tokens) if 0 <= token < call.vocabulary)
    return [Rule("bans_tokens", known, **lengths)] if known else []


def _known_tokens(tokens: Any, call: _Call) -> tuple[int, ...]:
    numbers = _numbers(tokens)
    if not numbers or not all(0 <= token < call.vocabulary for token in numbers):
        raise _Unsupported(f"{list(numbers)} are not tokens of a vocabulary of {call.vocabulary}")
    return numbers


def _suppress(processor: Any, call: _Call) -> list[Rule]:
    return _ban(processor.suppress_tokens, call)


def _suppress_at_begin(processor: Any, call: _Call) -> list[Rule]:
    step = _number(processor.begin_index) - call.prompt_length
    return _ban(processor.begin_suppress_tokens, call, origin="from_prompt_end", first=step, last=step)


def _min_length(processor: Any, call: _Call) -> list[Rule]:
    min_length = _number(processor.min_length)
    steps = min_length - call.prompt_length
    if steps == call.min_new_tokens:  # `generate` has worked it out from this prompt's length
        return _ban(processor.eos_token_id, call, origin="from_prompt_end", last=steps - 1)
    return _ban(processor.eos_token_id, call, last=min_length - 1)


def _min_new_tokens(processor: Any, call: _Call) -> list[Rule]:
    steps = _number(processor.prompt_length_to_skip) + _number(processor.min_new_tokens) - call.prompt_length
    return _ban(processor.eos_token_id, call, origin="from_prompt_end", last=steps - 1)


def _forced_bos(processor: Any, call: _Call) -> list[Rule]:
    return [Rule("forces_tokens", _known_tokens(processor.bos_token_id, call), first=1, last=1)]


def _forced_eos(processor: Any, call: _Call) -> list[Rule]:
    offset = _number(processor.max_length) - 1 - call.max_length
    tokens = _known_tokens(processor.eos_token_id, call)
    return [Rule("forces_tokens", tokens, origin="from_max_length", first=offset, last=offset)]


def _repetition_penalty(processor: Any, call: _Call) -> list[Rule]:
    ignored = _numbers(processor.prompt_ignore_length)
    if isinstance(processor.prompt_ignore_length, torch.Tensor) and len(ignored) != call.rows:
        raise _Unsupported(f"the repetition penalty is for {len(ignored)} rows, not {call.rows}")
    if not math.isfinite(processor.penalty):
        raise _Unsupported("the repetition penalty is infinite")
    ignored = tuple(max(count, 0) for count in ignored)
    return [Rule("penalizes_repeats", ignored if any(ignored) else (), penalty=processor.penalty)]


def _no_repeat_ngram(processor: Any, call: _Call) -> list[Rule]:
    return [Rule("bans_ngrams", (_number(processor.ngram_size),))]


def _bad_words(processor: Any, call: _Call) -> list[Rule]:
    return [Rule("bans_phrase", _known_tokens(phrase, call)) for phrase in processor.sequence_bias]


def _normalization(processor: Any, call: _Call) -> list[Rule]:
    return [Rule("normalizes")]


# By exact type, since a subclass may do anything.
_TRANSLATIONS: dict[type, Callable[[Any, _Call], list[Rule]]] = {
    generation.SuppressTokensLogitsProcessor: _suppress,
    generation.SuppressTokensAtBeginLogitsProcessor: _suppress_at_begin,
    generation.MinLengthLogitsProcessor: _min_length,
    generation.MinNewTokensLengthLogitsProcessor: _min_new_tokens,
    generation.ForcedBOSTokenLogitsProcessor: _forced_bos,
    generation.ForcedEOSTokenLogitsProcessor: _forced_eos,
    generation.RepetitionPenaltyLogitsProcessor: _repetition_penalty,
    generation.NoRepeatNGramLogitsProcessor: _no_repeat_ngram,
    generation.NoBadWordsLogitsProcessor: _bad_words,
    generation.LogitNormalization: _normalization,
}


def _rules(processors: Iterable[Any], call: _Call) -> tuple[Rule, ...]:
    rules = []
    for processor in processors:
        if type(processor) not in _TRANSLATIONS:
            raise _Unsupported(f"the engine has no logits processor like {type(processor).__name__}")
        rules += _TRANSLATIONS[type(processor)](processor, call)
    return tuple(rules)


def _max_length_and_ends(criteria: Iterable[Any]) -> tuple[int, tuple[int, ...]]:
    lengths: list[int] = []
    ends: list[int] = []
    for criterion in criteria:
        if type(criterion) is generation.MaxLengthCriteria:
            lengths += _numbers(criterion.max_length)
        elif type(criterion) is generation.EosTokenCriteria:
            ends += _numbers(criterion.eos_token_id)
        else:
            raise _Unsupported(f"the engine has no stopping criterion like {type(criterion).__name__}")
    if not lengths:
        raise _Unsupported("there is no max_length")
    return min(lengths), tuple(ends)


def _with_beams(settings: ChoiceSettings, config: Any, prompt_length: int) -> ChoiceSettings:
    # Beam search reads these from the configuration as well as from the criteria.
    if config.max_length != settings.max_length or _numbers(config._eos_token_tensor) != settings.ends:
        raise _Unsupported("the stopping criteria differ from the generation config's max_length or eos_token_id")
    if config.low_memory:
        raise _Unsupported("low_memory is set")
    # These make scores tie, and torch.topk puts ties in no known order.
    forced = [set(rule.numbers) for rule in settings.rules if rule.kind == "forces_tokens"]
    if any(len(tokens) > 1 for tokens in forced):
        raise _Unsupported("several tokens are forced at once, so beams would tie")
    if config.num_return_sequences > 1 and len(forced) >= settings.max_length - prompt_length:
        raise _Unsupported("every token may be forced, so the returned beams would tie")
    stop: BeamStop = "when_unlikely_to_improve"
    if config.early_stopping is True:
        stop = "when_enough_have_ended"
    elif config.early_stopping == "never":
        stop = "when_unable_to_improve"
    # transformers' beam search takes a pad token of 0 for none.
    pad = (settings.pad or settings.ends[0]) if settings.ends else -1
    return replace(
        settings,
        pad=pad,
        beams=config.num_beams,
        returned=config.num_return_sequences,
        length_penalty=float(config.length_penalty),
        stop=stop,
    )


def _settings(
    processors: Any, criteria: Any, config: Any, rows: int, prompt_length: int, vocabulary: int
) -> ChoiceSettings:
    if config.do_sample:
        raise _Unsupported("sampling draws from torch's random generator")
    for given in (processors, criteria):
        if type(given) not in (list, generation.LogitsProcessorList, generation.StoppingCriteriaList):
            raise _Unsupported(f"{type(given).__name__} may apply its members in its own way")
    max_length, ends = _max_length_and_ends(criteria)
    if max_length <= prompt_length:
        raise _Unsupported(f"the prompt of {prompt_length} tokens leaves no room within a max_length of {max_length}")
    pads = _numbers(config._pad_token_tensor)
    if ends and len(pads) != 1:
        raise _Unsupported("there is not one pad token for the sequences that end first")
    rules = _rules(processors, _Call(rows, prompt_length, max_length, vocabulary, config.min_new_tokens))
    settings = ChoiceSettings(rows, vocabulary, max_length, ends, pads[0] if ends else 0, rules)
    return _with_beams(settings, config, prompt_length) if (config.num_beams or 1) > 1 else settings


def choice_settings(
    logits_processor: Any,
    stopping_criteria: Any,
    generation_config: Any,
    rows: int,
    prompt_length: int,
    vocabulary: int,
) -> ChoiceSettings | str:
    """For the arguments of transformers' `_sample` or `_beam_search`, or else why the chooser cannot stand in for it.

    `rows` counts each beam, and `vocabulary` is the width of the logits.
    """
    try:
        return _settings(logits_processor, stopping_criteria, generation_config, rows, prompt_length, vocabulary)
    except _Unsupported as reason:
        return str(reason)
