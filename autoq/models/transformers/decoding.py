"""Models that generate: their own greedy answers, and teacher forcing for an encoder-decoder."""

from collections.abc import Mapping
from functools import cached_property
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from autoq.models.batches import REFERENCES, cloned, column, inputs_of, target_of
from autoq.models.copies import copy_of

_MOST_TOKENS = 256  # where the model's generation config sets no limit


def can_generate(model: Any) -> bool:
    return hasattr(model, "can_generate") and model.can_generate()


def encoders_in(model: nn.Module) -> list[str]:
    """The name of each encoder-decoder's encoder, which runs once for an answer and so keeps no cache."""
    generators: list[Any] = [part for part in model.modules() if can_generate(part)]
    paired = [part for part in generators if getattr(part.config, "is_encoder_decoder", False)]
    encoders = {encoder for part in paired if (encoder := part.get_encoder()) is not part}
    return [name for name, part in model.named_modules() if part in encoders]


def generate(model: Any, batch: Any, **settings: Any) -> Tensor:
    """By the model's own generation config, but one answer a row and never by sampling, since models are compared."""
    args, kwargs = inputs_of(batch)
    kwargs = {name: value for name, value in kwargs.items() if not name.startswith("decoder_")}
    own = model.generation_config
    if own.max_new_tokens is None and own.max_length is None:
        settings = {"max_new_tokens": _MOST_TOKENS} | settings
    # transformers warns on every call that has both kinds of limit.
    settings |= {f"{end}_length": None for end in ("min", "max") if f"{end}_new_tokens" in settings}
    output = model.generate(
        *args, **kwargs | settings | {"do_sample": False, "num_return_sequences": 1, "use_cache": True}
    )
    return getattr(output, "sequences", output)


def generate_exactly(model: Any, batch: Any, count: int) -> Tensor:
    """For timing. A least length costs time for each token, so where it can be, the end of the text is ignored."""
    going_on = {"min_new_tokens": count} if model.config.is_encoder_decoder else {"eos_token_id": None}
    return generate(model, batch, max_new_tokens=count, **going_on)


class Decoder:
    def __init__(self, model: Any, tokenizer: Any) -> None:
        self._model, self.tokenizer = model, tokenizer
        own = [model.config, model.generation_config]
        self._start, self._pad = (
            next((found for config in own if (found := getattr(config, key, None)) is not None), 0)
            for key in ("decoder_start_token_id", "pad_token_id")
        )

    @classmethod
    def of(cls, model: Any, processor: Any) -> "Decoder | None":
        fits = can_generate(model) and getattr(model.config, "is_encoder_decoder", False)
        return cls(model, getattr(processor, "tokenizer", processor)) if fits else None

    @cached_property
    def _float_model(self) -> nn.Module:
        return copy_of(self._model)

    def follows_labels(self, batch: Any) -> bool:
        return not {"decoder_input_ids", "decoder_inputs_embeds"} & inputs_of(batch)[1].keys()

    def forced(self, batch: Any, kwargs: dict[str, Any]) -> dict[str, Any]:
        """The decoder reads the labels, a token behind."""
        if not isinstance(labels := target_of(batch), Tensor) or not self.follows_labels(batch):
            return kwargs
        behind = F.pad(labels[:, :-1], (1, 0), value=self._start)
        return kwargs | {"decoder_input_ids": behind.masked_fill(behind < 0, self._pad)}

    @torch.no_grad()
    def labelled(self, batch: Any) -> Any:
        """A batch with no labels gets what the float model generates."""
        if not isinstance(batch, Mapping) or target_of(batch) is not None or not self.follows_labels(batch):
            return batch
        ids = generate(self._float_model, cloned(batch))
        ids = ids[:, 1:] if ids.shape[1] > 1 and (ids[:, 0] == self._start).all() else ids
        padding = (ids == self._pad).flip(1).cumprod(1).flip(1).cumsum(1) > 1  # the first may be the end of the text
        return {**batch, "labels": ids.masked_fill(padding, -100)}

    def _read(self, ids: Tensor) -> list[Any]:
        """Texts or, with no tokenizer, tuples of ids."""
        rows = [[token for token in row if token >= 0] for row in ids.tolist()]
        if self.tokenizer is None:
            return [tuple(token for token in row if token not in (self._start, self._pad)) for row in rows]
        return [text.strip() for text in self.tokenizer.batch_decode(rows, skip_special_tokens=True)]

    def answers(self, model: nn.Module, batch: Any) -> list[Any]:
        return self._read(generate(model, cloned(batch)))

    def references(self, batch: Any) -> dict[str, Any]:
        """A batch whose labels are of the same kind as `answers`."""
        if isinstance(batch, Mapping) and REFERENCES in batch:
            return {"labels": batch[REFERENCES]}
        return {"labels": None if (labels := target_of(batch)) is None else column(self._read(labels))}
