"""All that transformers' generation does before its first token, as a module, so that it can be captured."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from autoq.models.transformers.loops import CACHE_NAMES
from autoq.models.transformers.steps import take_outputs

MADE_BY_A_START = ("attention_mask", "position_ids", "encoder_outputs", *CACHE_NAMES)  # of the `model_kwargs`


class Start(nn.Module):
    def __init__(self, model: nn.Module, model_kwargs: Mapping[str, Any], first_token: int) -> None:
        """`model_kwargs` are as `generate` prepares them for some prompt. `first_token` starts a decoder's answers."""
        from transformers import DynamicCache, EncoderDecoderCache

        super().__init__()
        self.model: Any = model
        self.settings = {name: None if name in MADE_BY_A_START else value for name, value in model_kwargs.items()}
        self.cache_name = next(name for name in CACHE_NAMES if name in model_kwargs)
        self.first_token = first_token
        self.cache_types = DynamicCache, EncoderDecoderCache

    def new_cache(self) -> Any:
        single, pair = self.cache_types
        config = self.model.config.get_text_config(decoder=True)
        cache = single(config=config)
        return pair(cache, single(config=config)) if self.model.config.is_encoder_decoder else cache

    def forward(self, input_ids: Tensor, attention_mask: Tensor) -> tuple[Tensor, Tensor, dict[str, Any]]:
        """Gives the first token's logits, and the arguments of a Step, whose tokens still lack that one."""
        model, tokens = self.model, input_ids
        model_kwargs = self.settings | {"attention_mask": attention_mask, self.cache_name: self.new_cache()}
        if "position_ids" in model_kwargs:
            model_kwargs["position_ids"] = model._prepare_position_ids_for_generation(input_ids, model_kwargs)
        if model.config.is_encoder_decoder:
            encoded = model.get_encoder()(input_ids=input_ids, attention_mask=attention_mask, return_dict=True)
            model_kwargs["encoder_outputs"] = encoded
            tokens = torch.full_like(input_ids[:, :1], self.first_token)
        inputs = model.prepare_inputs_for_generation(tokens, is_first_iteration=True, **model_kwargs)
        return take_outputs(model, model(**inputs, return_dict=True), model_kwargs), tokens, model_kwargs
