"""Checkpoints from Hugging Face, or from a folder in its layout."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from torch import nn

from autoq.errors import InputError, one_line, require
from autoq.models.transformers import timm_models
from autoq.tasks.adapters import Adapter

_LIMITS = ("max_position_embeddings", "max_encoder_position_embeddings", "max_seq_len")
_UNLIMITED = 2**31


class Checkpoint:
    def __init__(self, name: str, revision: str | None = None, trust_remote_code: bool = False) -> None:
        self.name, self._transformers = name, require("transformers", "transformers")
        self._transformers.logging.disable_progress_bar()
        if revision and Path(name).is_dir():
            raise InputError(f"model.revision: {name} is a folder, which has no revisions")
        self._revision, self._trusted = revision, trust_remote_code
        self._options = {"revision": revision, "trust_remote_code": trust_remote_code}

    @contextmanager
    def _loading(self) -> Iterator[None]:
        try:
            yield
        except InputError:
            raise
        except Exception as error:  # a damaged file raises whatever its reader does
            if "trust_remote_code" in str(error):
                raise InputError(
                    f'model.huggingface: "{self.name}" comes with code of its own; if you trust that, '
                    "set model.trust_remote_code"
                ) from None
            raise InputError(f'model.huggingface: cannot load "{self.name}" ({one_line(error)})') from None

    def file(self, name: str) -> Path | None:
        with self._loading():
            quiet = {"_raise_exceptions_for_missing_entries": False, "_raise_exceptions_for_connection_errors": False}
            found = self._transformers.utils.cached_file(self.name, name, revision=self._revision, **quiet)
        return found and Path(found)

    def settings(self, name: str) -> Any:
        """One of its JSON files, if it has that."""
        with self._loading():
            return (path := self.file(name)) and json.loads(path.read_bytes())

    @cached_property
    def _adapter(self) -> Adapter | None:
        settings = self.settings("adapter_config.json")
        return Adapter(self.name, self._revision, settings) if settings else None

    @cached_property
    def _base(self) -> "Checkpoint":
        if not self._adapter:
            return self
        base = Checkpoint(str(self._adapter.base), self._adapter.base_revision, self._trusted)
        try:
            _ = base.config
        except InputError as error:
            raise InputError(f'{error}. It is the base_model_name_or_path of the adapter "{self.name}"') from None
        return base

    def _pretrained(self, cls: str, **options: Any) -> Any:
        if timm_models.is_checkpoint(self.settings("config.json")):
            require("timm", "timm")
        with self._loading():
            return getattr(self._transformers, cls).from_pretrained(self.name, **self._options | options)

    def processor(self, cls: str, **options: Any) -> Any:
        own = not self._adapter or self.file("tokenizer_config.json") or self.file("preprocessor_config.json")
        return (self if own else self._base)._pretrained(cls, **options)

    @cached_property
    def config(self) -> Any:
        if not self._adapter:
            config = self._pretrained("AutoConfig")
            if timm_models.is_config(config):
                timm_models.drop_repeated_arguments(config)
            return config
        config = (self if self.file("config.json") else self._base)._pretrained("AutoConfig")
        with self._loading():
            if (count := self._adapter.count_classes(config, self._trusted)) != config.num_labels:
                config.num_labels, config.problem_type = count, None
        return config

    @cached_property
    def architecture(self) -> str:
        """The name of its class, or at least how that ends."""
        if timm_models.is_config(self.config):
            return timm_models.architecture_of(self.config)
        return (self._adapter and self._adapter.architecture) or (self.config.architectures or ["AutoModel"])[0]

    @cached_property
    def positions(self) -> int:
        """The most tokens that it takes. A model without a limit says nothing, or -1."""
        config = self.config.get_text_config()
        limits = [getattr(config, key, None) for key in _LIMITS]
        return next((limit for limit in limits if isinstance(limit, int) and limit > 0), _UNLIMITED)

    @cached_property
    def share(self) -> float:
        """Its size over that of its model in float32."""
        dtype = self._base._pretrained("AutoConfig").dtype
        return dtype.itemsize / 4 if isinstance(dtype, torch.dtype) and dtype.is_floating_point else 1.0

    def own_class(self) -> str:
        """What loads it as it was saved."""
        code = [
            name for name, ref in getattr(self.config, "auto_map", {}).items() if str(ref).endswith(self.architecture)
        ]
        return code[0] if code else self.architecture

    def model(self, cls: str) -> tuple[nn.Module, list[str]]:
        """In float32, with any adapter merged. Also the names of the weights that it lacks."""
        options = {"config": self.config, "dtype": "float32", "output_loading_info": True}
        model, report = self._base._pretrained(cls, **options, ignore_mismatched_sizes=bool(self._adapter))
        missing = sorted({*report["missing_keys"], *(own[0] for own in report["mismatched_keys"])})
        if self._adapter:
            with self._loading():
                model, missing = self._adapter.merged(model), self._adapter.lacks(missing)
        return model, missing

    @cached_property
    def sentence_class(self) -> str | None:
        """The class of sentence-transformers that saved it, if one did."""
        if self.file("modules.json"):
            return (self.settings("config_sentence_transformers.json") or {}).get("model_type", "SentenceTransformer")
        marks = ("sentence_transformers", "sbert_ce_default_activation_function")
        return "CrossEncoder" if any(hasattr(self.config, mark) for mark in marks) else None

    def sentence_model(self, cls: str) -> Any:
        library = require("sentence_transformers", "sentence-transformers")
        # It would load an adapter unmerged, so the merged weights are put in afterwards.
        origin = self._base if not self.file("modules.json") else self
        with self._loading():
            model = getattr(library, cls)(
                origin.name, device="cpu", model_kwargs={"dtype": "float32"}, **origin._options
            )
        if self._adapter:
            model[0].model, _ = self.model(
                "AutoModelForSequenceClassification" if cls == "CrossEncoder" else "AutoModel"
            )
        return model.eval()
