"""PEFT adapters, such as LoRA: what one asks of its base model, and merging it in."""

import copy
from collections.abc import Mapping
from functools import cached_property
from typing import Any

import torch
from torch import nn

from autoq.errors import InputError, require
from autoq.models.batches import relative_error

_CLASSES = {
    "SEQ_CLS": "AutoModelForSequenceClassification",
    "TOKEN_CLS": "AutoModelForTokenClassification",
    "QUESTION_ANS": "AutoModelForQuestionAnswering",
    "CAUSAL_LM": "AutoModelForCausalLM",
    "FEATURE_EXTRACTION": "AutoModel",
}
_PREFIX = "base_model.model."  # of a weight's name in an adapter's file
_ROUNDING = 1e-3  # the relative error that merging may bring


class Adapter:
    def __init__(self, name: str, revision: str | None, settings: Mapping[str, Any]) -> None:
        self.name, self._revision, self._peft = name, revision, require("peft", "peft")
        self.base, self.base_revision = settings.get("base_model_name_or_path"), settings.get("revision")
        if not self.base:
            raise InputError(f'model.huggingface: the adapter "{name}" names no base_model_name_or_path')
        declared = (settings.get("auto_mapping") or {}).get("base_model_class")
        self.architecture: str | None = _CLASSES.get(settings.get("task_type") or "", declared)

    @cached_property
    def _shapes(self) -> dict[str, torch.Size]:
        weights = self._peft.load_peft_weights(self.name, device="cpu", revision=self._revision)
        return {key.removeprefix(_PREFIX): tensor.shape for key, tensor in weights.items()}

    def count_classes(self, config: Any, trust_remote_code: bool) -> int:
        """It may bring a head for other classes than its base's. That head is whatever grows with their number."""
        if not (self.architecture or "").endswith("Classification"):
            return config.num_labels
        cls, shapes = getattr(require("transformers", "transformers"), str(self.architecture)), []
        for count in 2, 3:
            (trial := copy.deepcopy(config)).num_labels = count
            with torch.device("meta"):
                is_auto = hasattr(cls, "from_config")
                model = cls.from_config(trial, trust_remote_code=trust_remote_code) if is_auto else cls(trial)
            shapes.append({name: weight.shape for name, weight in model.named_parameters()})
        heads = [name for name in shapes[0] if shapes[0][name] != shapes[1][name] and name in self._shapes]
        return self._shapes[heads[0]][0] if heads else config.num_labels

    def lacks(self, names: list[str]) -> list[str]:
        return [name for name in names if name not in self._shapes]

    def _resize_vocabulary(self, model: Any) -> None:
        """If tokens were added in training, the adapter holds the whole table."""
        for name, module in model.named_modules():
            shape = self._shapes.get(f"{name}.weight") or self._shapes.get(f"{name}.base_layer.weight")
            if shape and isinstance(module, nn.Embedding) and module is model.get_input_embeddings():
                model.resize_token_embeddings(shape[0], mean_resizing=False)
                return

    @torch.no_grad()
    def merged(self, model: Any) -> nn.Module:
        self._resize_vocabulary(model)
        adapted = self._peft.PeftModel.from_pretrained(model, self.name, revision=self._revision).eval()
        if adapted.active_peft_config.is_prompt_learning:
            raise InputError(f'model.huggingface: "{self.name}" learnt a prompt, which cannot be merged')
        # PEFT passes over weights that fit no layer, which would leave the base model as it was.
        taken = self._peft.get_peft_model_state_dict(adapted, save_embedding_layers=False)
        if absent := self.lacks([key.removeprefix(_PREFIX) for key in taken if self._is_learnt(key, adapted)]):
            raise InputError(
                f'model.huggingface: the adapter "{self.name}" has no weights for {absent[0]}, '
                f"so it was not trained on a {type(model).__name__}"
            )
        probe = self._probe(model)
        before = probe and model(**probe)[0]
        merged = adapted.merge_and_unload().eval()
        if probe and not relative_error(merged(**probe)[0], before) < _ROUNDING:
            raise InputError(
                f'model.huggingface: merging the adapter "{self.name}" changes its answers, as it does where one of '
                "two tied layers is adapted; untie them, merge it, and give the merged model"
            )
        return merged

    @staticmethod
    def _is_learnt(key: str, adapted: Any) -> bool:
        """Whether it is one of the method's own weights, and no copy of a whole layer."""
        return getattr(adapted.base_model, "prefix", "") in key

    @staticmethod
    def _probe(model: Any) -> dict[str, torch.Tensor]:
        """An input for a model of text. Only those tie layers."""
        if model.main_input_name != "input_ids":
            return {}
        ids = torch.arange(5, 9)[None] % model.get_input_embeddings().weight.shape[0]
        if getattr(model.config, "is_encoder_decoder", False):
            if isinstance(end := model.config.eos_token_id, int):  # where a classifier reads
                ids[0, -1] = end
            return {"input_ids": ids, "decoder_input_ids": ids}
        return {"input_ids": ids}
