"""What transformers' loops over tokens do, for a loop that takes their place."""

import copy
import dataclasses
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor

CACHE_NAMES = ("cache", "past_key_values", "cache_params")
_STOCK_LOOPS = {"greedy_search": "_sample", "sample": "_sample", "beam_search": "_beam_search"}  # by mode

# `generate` hands these to its own loops alone.
_ARGUMENTS_OF_STOCK_LOOPS = ("custom_generate", "assistant_model", "assistant_tokenizer", "tokenizer", "synced_gpus")
_SETTINGS_OF_STOCK_LOOPS = (
    "cache_implementation",
    "compile_config",
    "is_assistant",
    "low_memory",
    "output_attentions",
    "output_hidden_states",
)
_KNOWN_GENERATES = ("GenerationMixin.generate", "WhisperGenerationMixin.generate")  # these pass `custom_generate` on


class LeftToTransformers(Exception):
    """Says why no other loop can take the place of transformers' own."""


def has_known_generate(model: Any) -> bool:
    generate = getattr(type(model), "generate", None)
    is_of_transformers = getattr(generate, "__module__", "").startswith("transformers.")
    return is_of_transformers and getattr(generate, "__qualname__", "") in _KNOWN_GENERATES


def _is_stock(model: Any, name: str) -> bool:
    from transformers import GenerationMixin

    return getattr(type(model), name, None) is vars(GenerationMixin).get(name, False)


def _config_of(model: Any, kwargs: Mapping[str, Any]) -> Any:
    """Each setting is the call's, or else that of the config it is given, or else the model's."""
    config = copy.copy(model.generation_config)
    if (given := kwargs.get("generation_config")) is not None:
        vars(config).update({name: value for name, value in vars(given).items() if value is not None})
    vars(config).update({name: value for name, value in kwargs.items() if name in vars(config)})
    return config


def stock_loop(config: Any) -> str | None:
    """The name of the method that loops under this generation config, if it is one whose place can be taken."""
    return _STOCK_LOOPS.get(config.get_generation_mode().value)


def has_beams(config: Any) -> bool:
    return stock_loop(config) == _STOCK_LOOPS["beam_search"]


def obstacle_in(model: Any, config: Any) -> str | None:
    """Why only transformers' own loop can follow this generation config."""
    if given := [name for name in _SETTINGS_OF_STOCK_LOOPS if getattr(config, name, None)]:
        return f"{given[0]} is set"
    if config.use_cache is False:
        return "use_cache is off"
    if not (loop := stock_loop(config)):
        return f"its mode is {config.get_generation_mode().value}"
    if not _is_stock(model, loop) or (has_beams(config) and hasattr(model, "_reorder_cache")):
        return "the model has a loop of its own"
    return None


def require_replaceable_loop(model: Any, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> None:
    """For a call of `generate`, which may yet change the config, as Whisper's does. Raises LeftToTransformers."""
    if len(args) > 1:
        raise LeftToTransformers("settings are given by position")
    if model._compiled_call_impl or (torch.distributed.is_available() and torch.distributed.is_initialized()):
        raise LeftToTransformers("the model is compiled, or the process is one of a group")
    if given := [name for name in _ARGUMENTS_OF_STOCK_LOOPS if kwargs.get(name) is not None]:
        raise LeftToTransformers(f"{given[0]} is set")
    config = _config_of(model, kwargs)
    if why := obstacle_in(model, config):
        raise LeftToTransformers(why)
    if has_beams(config) and kwargs.get("streamer") is not None:  # `generate` refuses that
        raise LeftToTransformers("beams are given a streamer")


def sample(
    input_ids: Tensor,
    logits: Tensor,
    logits_after: Callable[[Tensor], Tensor],
    processors: Any,
    criteria: Any,
    config: Any,
    streamer: Any,
) -> tuple[Tensor, dict[str, tuple[Tensor, ...] | None]]:
    """Chooses with the caller's own processors and torch's own random numbers. `logits` are those after the prompt.

    Returns the sequences, and the scores and logits of each step where they are asked for.
    """
    kept: dict[str, Any] = {
        name: () if config.return_dict_in_generate and getattr(config, f"output_{name}") else None
        for name in ("scores", "logits")
    }
    pads = any(hasattr(criterion, "eos_token_id") for criterion in criteria)
    is_finished = torch.zeros(len(input_ids), dtype=torch.bool, device="cpu")
    while True:
        scores = processors(input_ids, logits)
        for name, values in ("scores", scores), ("logits", logits):
            if kept[name] is not None:
                kept[name] += (values,)
        tokens = torch.multinomial(scores.softmax(-1), 1)[:, 0] if config.do_sample else scores.argmax(-1)
        if pads:
            tokens = torch.where(is_finished, config._pad_token_tensor, tokens)
        input_ids = torch.cat([input_ids, tokens[:, None]], -1)
        is_finished = is_finished | criteria(input_ids, kept["scores"])
        if streamer is not None:
            streamer.put(tokens)
        if is_finished.all():
            break
        logits = logits_after(input_ids)
    if streamer is not None:
        streamer.end()
    return input_ids, kept


def output_of(model: Any, sequences: Tensor, cache: Any, extras: Mapping[str, Any]) -> Any:
    """What `return_dict_in_generate` asks for."""
    from transformers.generation import GenerateDecoderOnlyOutput, GenerateEncoderDecoderOutput

    output = GenerateEncoderDecoderOutput if model.config.is_encoder_decoder else GenerateDecoderOnlyOutput
    cache_name = next(field.name for field in dataclasses.fields(output) if field.name in CACHE_NAMES)
    return output(sequences=sequences, **extras, **{cache_name: cache})
