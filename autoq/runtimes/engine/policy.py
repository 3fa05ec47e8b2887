"""Reads a model's generation config as its own `generate` does, into what an export stores of it."""

import warnings
from collections.abc import Mapping
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from autoq.engine.program.chooser import ChoiceSettings
from autoq.engine.program.file import Policy
from autoq.errors import one_line
from autoq.runtimes.engine.branches import Unexportable

_STOCK_GENERATE = "GenerationMixin.generate"
_MODES = ("greedy_search", "beam_search")
_ANY_NEW_TOKENS = 5
# The export's caller decides whether and how tokens are drawn.
_OF_SAMPLING = ("temperature", "top_k", "top_p", "top_h", "min_p", "typical_p", "epsilon_cutoff", "eta_cutoff")
# These say how torch holds the cache and what else it returns, and change no token.
_OF_TORCH = {
    "use_cache": True,
    "cache_implementation": None,
    "prefill_chunk_size": None,
    "low_memory": False,
    "output_attentions": False,
    "output_hidden_states": False,
    "return_dict_in_generate": False,
}


class Call(NamedTuple):
    """What `generate` has prepared for its loop over tokens."""

    tokens: Tensor
    processors: Any
    criteria: Any
    config: Any
    model_kwargs: dict[str, Any]


def without_sampling(model: Any, beams: int | None = None) -> dict[str, Any]:
    """The arguments with which the model's `generate` does what the export's does."""
    own = model.generation_config
    beams = beams or own.num_beams or 1
    returned = min(own.num_return_sequences or 1, own.num_beams or 1, beams)
    return _OF_TORCH | {"do_sample": False, "num_beams": beams, "num_return_sequences": returned}


def sampling_settings(model: Any) -> dict[str, Any]:
    """Those of its generation config, which an export does not apply by itself."""
    own = model.generation_config
    names = ("do_sample", *_OF_SAMPLING, "num_return_sequences") if own.do_sample else ()
    return {name: value for name in names if (value := getattr(own, name, None)) is not None}


def prepared(model: Any, ids: Tensor, mask: Tensor | None, **settings: Any) -> Call:
    def stop(
        model: Any,
        input_ids: Tensor,
        logits_processor: Any,
        stopping_criteria: Any,
        generation_config: Any,
        **rest: Any,
    ) -> Call:
        return Call(input_ids, logits_processor, stopping_criteria, generation_config, rest)

    masks = {} if mask is None else {"attention_mask": mask}
    with warnings.catch_warnings(action="ignore"):  # of these made-up prompts and lengths
        return type(model).generate(model, ids, **masks, **without_sampling(model, 1) | settings, custom_generate=stop)


def _choice(model: Any, ids: Tensor, mask: Tensor, changes: Mapping[str, Any], beams: int = 1) -> ChoiceSettings:
    from autoq.models.transformers.choices import choice_settings  # it imports transformers

    settings = without_sampling(model, beams) | {"max_new_tokens": _ANY_NEW_TOKENS, "max_length": None} | {**changes}
    try:
        call = prepared(model, ids, mask, **settings)
    except (ValueError, TypeError, NotImplementedError) as error:
        raise Unexportable(f"its own generate fails ({one_line(error)})") from None
    mode = call.config.get_generation_mode().value
    if mode not in _MODES:
        raise Unexportable(f"the engine has no {mode.replace('_', ' ')}")
    vocabulary = model.config.get_text_config(decoder=True).vocab_size
    rows, length = call.tokens.shape
    choice = choice_settings(call.processors, call.criteria, call.config, rows, length, vocabulary)
    if isinstance(choice, str):
        raise Unexportable(choice)
    return choice


def _choice_for_any_prompt(model: Any, token: int, changes: Mapping[str, Any]) -> tuple[ChoiceSettings, int | None]:
    """Also the place of the rule, if there is one, whose numbers count each row's padding."""
    short = _choice(model, torch.tensor([[token]]), torch.tensor([[1]]), changes)
    padded = _choice(model, torch.full((2, 4), token), torch.tensor([[0, 0, 1, 1], [1, 1, 1, 1]]), changes)
    counting = [
        place for place, rule in enumerate(padded.rules) if (rule.kind, rule.numbers) == ("penalizes_repeats", (2, 0))
    ]
    rules = tuple(
        replace(rule, numbers=()) if place in counting[:1] else rule for place, rule in enumerate(padded.rules)
    )
    if rules != short.rules:
        raise Unexportable("the rules for its tokens depend on the prompt")
    return short, next(iter(counting), None)


def _blamed(model: Any, token: int, why: Unexportable) -> Unexportable:
    """Names the settings without which generation would fail in another way, or not at all."""

    def matters(name: str) -> bool:
        try:
            _choice_for_any_prompt(model, token, {name: None})
        except Unexportable as other:
            return str(other) != str(why)
        return True

    own = model.generation_config.to_diff_dict()
    ignored = {"transformers_version", "_from_model_config", "max_length", "max_new_tokens", *without_sampling(model)}
    names = [name for name in own if name not in ignored and not name.endswith("_token_id") and matters(name)]
    return Unexportable(f"its generation config sets {' and '.join(names)}, and {why}") if names else why


def _masked_token(model: Any, token: int) -> int:
    pad = model.generation_config.pad_token_id
    if pad is None or not 0 <= pad < model.config.get_text_config(decoder=True).vocab_size:
        return -1
    call = prepared(model, torch.tensor([[pad, token]]), None, max_new_tokens=1, max_length=None)
    mask = call.model_kwargs.get("attention_mask")
    return pad if mask is not None and not mask[0, 0] else -1


def _default_lengths(model: Any, token: int, positions: int) -> tuple[int, int]:
    """The new tokens, and the greatest length."""
    own = model.generation_config
    if own.max_new_tokens is not None:
        return own.max_new_tokens, 0
    if own.max_length is not None:
        return 0, own.max_length
    call = prepared(model, torch.tensor([[token]]), torch.tensor([[1]]))
    return call.config.max_length - call.tokens.shape[1], positions


def policy_of(model: Any, token: int) -> Policy:
    """`token` is any ordinary one. Raises Unexportable."""
    generate = getattr(type(model), "generate", None)
    if getattr(generate, "__qualname__", None) != _STOCK_GENERATE or hasattr(model, "_reorder_cache"):
        raise Unexportable(f"{type(model).__name__} generates by code of its own")
    own = model.generation_config
    if own.token_healing:
        raise Unexportable("its generation config sets token_healing, which needs a tokenizer")
    try:
        greedy, padding_rule = _choice_for_any_prompt(model, token, {})
    except Unexportable as why:
        raise _blamed(model, token, why) from None
    beams = own.num_beams or 1
    searching = _choice(model, torch.tensor([[token]]), torch.tensor([[1]]), {}, max(beams, 2))
    positions = getattr(model.config, "max_position_embeddings", None) or 0
    return Policy(
        not model.config.is_encoder_decoder,
        positions,
        *_default_lengths(model, token, positions),
        masked_token=_masked_token(model, token),
        choice=replace(searching, beams=beams, pad=greedy.pad),
        beam_pad=searching.pad,
        padding_rule=padding_rule,
    )
