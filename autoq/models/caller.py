"""How a model is called on a batch."""

import inspect
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import nn

from autoq.errors import InputError
from autoq.models.batches import LABEL, PARTS, cloned, inputs_of, parts_of, renamed
from autoq.models.sentence_transformers import sentence_models
from autoq.models.transformers.decoding import Decoder, generate_exactly

Forward = Callable[[nn.Module, Any], Any]


def call(model: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
    if sentence_models.is_one(model):
        return sentence_models.call(model, kwargs)
    return model(*args, **kwargs)


def _has_label_key(model: nn.Module, batch: Any) -> bool:
    """Whether its labels are under "label", as the datasets library names them. To some models that is an input."""
    if not isinstance(batch, Mapping) or "label" not in batch or "labels" in batch:
        return False
    return "label" not in inspect.signature(model.forward).parameters


def _stacked(calls: list[Callable[[], Any]]) -> dict[str, Any]:
    outputs = [own() for own in calls]
    return {name: torch.cat([output[name] for output in outputs]) for name in outputs[0]}


@dataclass(frozen=True)
class Caller:
    """Calls models on batches, through the user's `forward` if there is one."""

    forward: Forward | None = None
    decoder: Decoder | None = None  # of an encoder-decoder model
    new_tokens: int | None = None  # a call then generates exactly that many

    def for_model(self, model: nn.Module, processor: Any = None) -> "Caller":
        return self if self.forward else replace(self, decoder=Decoder.of(model, processor))

    def prepared(self, model: nn.Module, batch: Any) -> Any:
        """With what only the float model can add: its own tokenizing, or its own answers for the decoder to follow."""
        if _has_label_key(model, batch):
            batch = renamed(batch, "label", LABEL if self.forward else "labels")
        if not self.forward and sentence_models.is_one(model):
            return sentence_models.prepared(model, batch)
        return self.decoder.labelled(batch) if self.decoder else batch

    def inputs(self, batch: Any) -> tuple[tuple[Any, ...], dict[str, Any]]:
        """For one call. Of a batch with several, the first."""
        args, kwargs = inputs_of(parts_of(batch)[0])
        return args, self.decoder.forced(batch, kwargs) if self.decoder else kwargs

    def __call__(self, model: nn.Module, batch: Any) -> Any:
        return self.bind(model, batch)()

    def bind(self, model: nn.Module, batch: Any) -> Callable[[], Any]:
        if isinstance(batch, Mapping) and PARTS in batch:
            return partial(_stacked, [self.bind(model, part) for part in batch[PARTS]])
        batch = cloned(batch)  # a model may write into its input
        if (forward := self.forward) is not None:
            if isinstance(batch, Mapping) and LABEL in batch:
                batch = renamed(batch, LABEL, "label")
            return lambda: forward(model, batch)
        if self.new_tokens:
            return partial(generate_exactly, model, batch, self.new_tokens)
        args, kwargs = self.inputs(batch)
        return partial(call, model, *args, **kwargs)

    def check(self, model: nn.Module, batch: Any) -> None:
        if self.forward is not None or sentence_models.is_one(model):
            return
        args, kwargs = self.inputs(batch)
        try:
            inspect.signature(model.forward).bind(*args, **kwargs)
        except TypeError as error:
            raise InputError(
                f"{type(model).__name__}.forward cannot take this batch ({error}). A batch (a, b) is read as "
                "(inputs, target): write two inputs as ((a, b), target), with None for no target, or pass forward="
            ) from None
