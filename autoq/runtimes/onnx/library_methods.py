"""What a model in an ONNX file needs so that transformers' pipelines, and `encode` and `predict`, take it."""

from collections.abc import Collection, Mapping
from functools import cached_property
from typing import Any, NoReturn

import torch
from torch import Tensor, nn

from autoq.errors import InputError, require
from autoq.models.sentence_transformers import sentence_models, sentence_sources
from autoq.models.sources import config_settings
from autoq.quant.builder import record_of

CANNOT_GENERATE = "an ONNX file has no key-value cache, so its model cannot generate"
_SENTENCE_METHODS = (
    "encode",
    "encode_query",
    "encode_document",
    "similarity",
    "similarity_pairwise",
    "predict",
    "rank",
)


def _changes_nothing(name: str, value: Any) -> bool:
    if isinstance(value, Tensor):
        return bool((value == 1).all() if name == "attention_mask" else name == "token_type_ids" and not value.any())
    return value is None or (name, value) in (("use_cache", False), ("return_dict", True), ("modality", "text"))


class LibraryMethods(nn.Module):
    device, dtype, trust_code = torch.device("cpu"), torch.float32, True

    def _source(self, key: str, wanted: str) -> Any:
        if key not in (source := record_of(self).source or {}):
            raise AttributeError(wanted)
        return source

    @cached_property
    def config(self) -> Any:
        settings = config_settings(self._source("transformers", "config"))
        transformers = require("transformers", "transformers")
        known = settings.get("model_type") in transformers.CONFIG_MAPPING
        kind = transformers.CONFIG_MAPPING[settings["model_type"]] if known else transformers.PreTrainedConfig
        return kind.from_dict(settings)

    def can_generate(self) -> bool:
        return False

    def generate(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise InputError(f"{CANNOT_GENERATE}; tune it with runtime: torch")

    def fitted(self, given: Mapping[str, Any], inputs: Collection[str]) -> dict[str, Any]:
        """Without what a tokenizer or a pipeline adds, where the graph computes the same without it."""
        return {name: value for name, value in given.items() if name in inputs or not _changes_nothing(name, value)}

    def _features(self, features: Mapping[str, Any], **_: Any) -> dict[str, Any]:
        output = self(**{name: own for name, own in features.items() if name != "prompt_length"})
        return {**features, **sentence_models.as_forward_gives(output)}

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in super().__getstate__().items() if name != "_outer"}

    def __getattr__(self, name: str) -> Any:
        if name not in _SENTENCE_METHODS:
            return super().__getattr__(name)
        if "_outer" not in vars(self):  # the library's own model, which tokenizes, and then calls this one
            source = self._source(sentence_sources.KEY, name)
            outer = sentence_sources.rebuilt(source, record_of(self).files, self.trust_code)
            vars(outer)["forward"], vars(self)["_outer"] = self._features, outer
        return getattr(vars(self)["_outer"], name)
