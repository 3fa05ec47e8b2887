"""The files beside a model's weights that let its folder stand alone: configs, and a tokenizer or processor."""

import json
import sys
import warnings
from collections.abc import Mapping
from typing import Any

CARD = "README.md"
# from_pretrained would find no float weights under their names, and make up random ones. It stops at this key.
_GUARD = {"transformers_weights": "open-this-folder-with-autoq.load.safetensors"}


def processor_of(model: Any) -> Any:
    """The tokenizer or processor of the checkpoint that a transformers model came from, if that is on this machine."""
    transformers = sys.modules.get("transformers")
    if not (transformers and isinstance(model, transformers.PreTrainedModel) and (name := model.name_or_path)):
        return None
    options = {"local_files_only": True, "trust_remote_code": False}
    options |= {"revision": commit} if (commit := getattr(model.config, "_commit_hash", None)) else {}
    try:
        found = transformers.AutoProcessor.from_pretrained(name, **options)
        words = getattr(transformers.AutoConfig.from_pretrained(name, **options), "vocab_size", None)
    except Exception:  # each reader raises its own
        return None
    if words != getattr(model.config, "vocab_size", None):
        warnings.warn(f"the vocabulary is no longer that of {name}, so its tokenizer is not saved", stacklevel=2)
        return None
    tokenizer = getattr(found, "tokenizer", found)
    made_up = hasattr(tokenizer, "all_special_ids") and len(tokenizer) <= len(tokenizer.all_special_ids) + 1
    return None if made_up else found


def _json(value: Any) -> bytes:
    return json.dumps(value, indent=1).encode()


def to_save(source: Mapping[str, Any] | None, files: Mapping[str, bytes]) -> dict[str, bytes]:
    found = dict(files)
    if source and "transformers" in source:
        found["config.json"] = _json(source["config"] | {"architectures": [source["transformers"]]})
        if "generation_config" in source:
            found["generation_config.json"] = _json(source["generation_config"])
    if "config.json" in found:
        found["config.json"] = _json(json.loads(found["config.json"]) | _GUARD)
    return found


def unguarded(config: bytes) -> bytes:
    return _json({key: value for key, value in json.loads(config).items() if key not in _GUARD})
