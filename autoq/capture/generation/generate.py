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
from autoq.models.transformers.loops import CACHE_NAMES, STOCK_LOOPS, has_known_generate, loop_for, output_of, sample
from autoq.models.transformers.steps import Step, take_outputs
from autoq.quant.kernels.engine import Engine, engine

_STEP = "<step>"  # the name of its module
_MOST_ROOM = 0.5  # for new tokens in the prompt's cache, as a share of that. With more, one copy of it costs little.


class Generate(Companion):
    @property
    def __wrapped__(self) -> Callable[..., Any]:  # the model's own, which inspect.signature looks for here
        model: Any = self.forward.module
        return type(model).generate.__get__(model)

    @cached_property
    def step(self) -> Fused:
        return self.forward.around(Step(self.forward.module), _STEP)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        model: Any = self.forward.module
        runs_programs = vars(model).get("forward") is self.forward and not self.forward.distrust
        if runs_programs and not is_observed() and TIMES.get() is None and (fastest := engine()):
            loop = loop_for(model, args, kwargs)
            if loop:
                has_cache = any(kwargs.get(name) is not None for name in CACHE_NAMES)
                kwargs["custom_generate"] = _Loop(self.step, fastest, loop, kwargs.get("streamer"), has_cache)
        return self.__wrapped__(*args, **kwargs)


def companions_of(module: nn.Module) -> dict[str, type[Companion]]:
    return {"generate": Generate} if has_known_generate(module) and "generate" not in vars(module) else {}


@dataclass(frozen=True)
class _Loop:
    """Takes the place of transformers' method `stock_loop`, and calls that where it cannot do the same."""

    step: Fused
    engine: Engine
    stock_loop: str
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
        cache_name = next((name for name in CACHE_NAMES if model_kwargs.get(name) is not None), None)
        settings = self._choice_settings(model, input_ids, *rules)
        # Code of the caller's, which runs between two steps, could read the caller's cache while C holds it.
        may_choose_in_torch = not (self._has_beams or self.has_callers_cache)
        if cache_name is None or not (settings or may_choose_in_torch):
            streaming = {} if self.streamer is None else {"streamer": self.streamer}
            return getattr(type(model), self.stock_loop)(model, input_ids, *rules, **streaming, **model_kwargs)

        length = input_ids.shape[-1]
        with leaving_room(min((generation_config.max_length - length) / length, _MOST_ROOM) if length else 0):
            logits = take_outputs(model, model._prefill(input_ids, generation_config, model_kwargs), model_kwargs)
        keeps_state = self.has_callers_cache or generation_config.return_dict_in_generate
        with Stepper(self.step, self.engine, model_kwargs, self._has_beams, keeps_state) as stepper:
            if settings and (self._has_beams or settings.vocabulary == logits.shape[1]):
                chooser = Chooser(self.engine.library, settings, input_ids.numpy())
                chooser.choose(logits.numpy())
                stepper.decode(chooser, cache_name)
                sequences, scores = torch.from_numpy(chooser.result()[0]), {}
            else:
                sequences, scores = sample(input_ids, logits.clone(), stepper.logits_after, *rules, self.streamer)
        if not generation_config.return_dict_in_generate:
            return sequences
        return output_of(model, sequences, model_kwargs[cache_name], scores)

    @property
    def _has_beams(self) -> bool:
        return self.stock_loop == STOCK_LOOPS["beam_search"]

    def _choice_settings(
        self, model: Any, input_ids: Tensor, processors: Any, criteria: Any, config: Any
    ) -> ChoiceSettings | None:
        """None where C cannot choose the tokens, or the caller wants to see more than those."""
        from autoq.models.transformers.choices import choice_settings  # it imports transformers

        wants_scores = config.return_dict_in_generate and (
            self._has_beams or config.output_scores or config.output_logits
        )
        vocabulary = getattr(model.config.get_text_config(decoder=True), "vocab_size", None)
        if self._has_beams and self.has_callers_cache:  # its last order is that of beams which tie
            return None
        if wants_scores or self.streamer is not None or not vocabulary or input_ids.dim() != 2:
            return None
        settings = choice_settings(processors, criteria, config, len(input_ids), input_ids.shape[1], vocabulary)
        return None if isinstance(settings, str) else settings
