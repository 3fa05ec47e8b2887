"""One step of transformers' generation as a module, so that what happens around the model is captured with it."""

from typing import Any

import torch
from torch import Tensor, nn


class Step(nn.Module):
    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model: Any = model

    def forward(self, input_ids: Tensor, model_kwargs: dict[str, Any]) -> Tensor:
        """From all the tokens so far to the next one's logits. It brings `model_kwargs` up to date, with its cache."""
        inputs = self.model.prepare_inputs_for_generation(input_ids, next_sequence_length=1, **model_kwargs)
        return take_outputs(self.model, self.model(**inputs, return_dict=True), model_kwargs)


def take_outputs(model: Any, outputs: Any, model_kwargs: dict[str, Any]) -> Tensor:
    """Makes `model_kwargs` those of the next step, and returns the last token's logits."""
    is_encoder_decoder = model.config.is_encoder_decoder
    updated = model._update_model_kwargs_for_generation(outputs, model_kwargs, is_encoder_decoder=is_encoder_decoder)
    if updated is not model_kwargs:
        model_kwargs.clear()
        model_kwargs.update(updated)
    return outputs.logits[:, -1].to(torch.float32)
