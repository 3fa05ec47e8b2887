"""A fused model's `generate`. It is transformers' own but for the loop over tokens."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
from torch import Tensor, nn

from autoq.capture.caches import leaving_room
from autoq.capture.calls import is_observed
from autoq.capture.fused import Companion, Fused
from autoq.capture.generation.stepper import Stepper
from autoq.capture.times import TIMES
from autoq.engine.program.chooser import ChoiceSettings, Chooser
from autoq.models.transformers.loops import (
    CACHE_NAMES,
    LeftToTransformers,
    has_beams,
    has_known_generate,
    obstacle_in,
    output_of,
    require_replaceable_loop,
    sample,
    stock_loop,
)
from autoq.models.transformers.steps import Step, take_outputs
from autoq.quant.kernels.engine import Engine, engine

_STEP = "<step>"  # the name of its module
_MOST_ROOM = 0.5  # for new tokens in the prompt's cache, as a share of that. With more, one copy of it costs little.


class Generate(Companion):
    fallback: str | None = None  # why its last call, which any thread may have made, ran Python for each token

    @property
    def __wrapped__(self) -> Callable[..., Any]:  # the model's own, which inspect.signature looks for here
        model: Any = self.forward.module
        return type(model).generate.__get__(model)

    @cached_property
    def step(self) -> Fused:
        return self.forward.around(Step(self.forward.module), _STEP)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        try:
            kwargs["custom_generate"] = self._loop(args, kwargs)
        except LeftToTransformers as why:
            self.fallback = str(why)
        return self.__wrapped__(*args, **kwargs)

    def _loop(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> "_Loop":
        model = self.forward.module
        if vars(model).get("forward") is not self.forward:
            raise LeftToTransformers("the model's forward has been replaced")
        if self.forward.distrust:
            raise LeftToTransformers(self.forward.distrust)
        if is_observed() or TIMES.get() is not None:
            raise LeftToTransformers("something watches the model's operations")
        if not (fastest := engine()):
            raise LeftToTransformers("the engine does not run here")
        require_replaceable_loop(model, args, kwargs)
        has_cache = any(kwargs.get(name) is not None for name in CACHE_NAMES)
        return _Loop(self, fastest, kwargs.get("streamer"), has_cache)


def companions_of(module: nn.Module) -> dict[str, type[Companion]]:
    return {"generate": Generate} if has_known_generate(module) and "generate" not in vars(module) else {}


@dataclass(frozen=True)
class _Loop:
    """Takes the place of transformers' loop over tokens, and calls that where it cannot do the same."""

    generate: Generate
    engine: Engine
    streamer: Any
    has_callers_cache: bool

    def __deepcopy__(self, copies: Any) -> "_Loop":  # Whisper copies its arguments
        return self

    def __call__(
        self,
        model: Any,
        input_ids: Tensor,
        logits_processor: Any,
        stopping_criteria: Any,
        generation_config: Any,
        **model_kwargs: Any,
    ) -> Any:
        rules = logits_processor, stopping_criteria, generation_config

        def by_transformers(why: str) -> Any:
            self.generate.fallback = why
            streaming = {} if self.streamer is None else {"streamer": self.streamer}
            loop = getattr(type(model), str(stock_loop(generation_config)))
            return loop(model, input_ids, *rules, **streaming, **model_kwargs)

        if why := obstacle_in(model, generation_config):
            return by_transformers(why)
        cache_name = next((name for name in CACHE_NAMES if model_kwargs.get(name) is not None), None)
        if cache_name is None:
            return by_transformers("the model is given no cache")
        settings, with_beams = self._choice_settings(model, input_ids, *rules), has_beams(generation_config)
        # Code of the caller's, which runs between two steps, could read the caller's cache while C holds it.
        if isinstance(settings, str) and (with_beams or self.has_callers_cache):
            return by_transformers(settings)

        length = input_ids.shape[-1]
        with leaving_room(min((generation_config.max_length - length) / length, _MOST_ROOM) if length else 0):
            logits = take_outputs(model, model._prefill(input_ids, generation_config, model_kwargs), model_kwargs)
        if not (isinstance(settings, str) or with_beams or settings.vocabulary == logits.shape[1]):
            settings = "the logits are not as many as the config's vocab_size"
        keeps_state = self.has_callers_cache or generation_config.return_dict_in_generate
        with Stepper(self.generate.step, self.engine, model_kwargs, with_beams, keeps_state) as stepper:
            if isinstance(settings, str):
                sequences, scores = sample(input_ids, logits.clone(), stepper.logits_after, *rules, self.streamer)
            else:
                chooser = Chooser(self.engine.library, settings, input_ids.numpy())
                chooser.choose(logits.numpy())
                stepper.decode(chooser, cache_name)
                sequences, scores = torch.from_numpy(chooser.result()[0]), {}
        self.generate.fallback = stepper.obstacle() or (settings if isinstance(settings, str) else None)
        if not generation_config.return_dict_in_generate:
            return sequences
        return output_of(model, sequences, model_kwargs[cache_name], scores)

    def _choice_settings(
        self, model: Any, input_ids: Tensor, processors: Any, criteria: Any, config: Any
    ) -> ChoiceSettings | str:
        """Or why C cannot choose the tokens."""
        from autoq.models.transformers.choices import choice_settings  # it imports transformers

        if self.streamer is not None:
            return "a streamer is given each token"
        if config.return_dict_in_generate and (has_beams(config) or config.output_scores or config.output_logits):
            return "more than the tokens is asked for"
        if has_beams(config) and self.has_callers_cache:  # its last order is that of beams which tie
            return "beams are given a cache"
        vocabulary = getattr(model.config.get_text_config(decoder=True), "vocab_size", None)
        if not vocabulary or input_ids.dim() != 2:
            return "the model has no single vocabulary"
        return choice_settings(processors, criteria, config, len(input_ids), input_ids.shape[1], vocabulary)
