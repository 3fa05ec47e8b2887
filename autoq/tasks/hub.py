"""Loads from Hugging Face, or from a folder in its layout."""

from typing import Any

from autoq.errors import InputError, one_line
from autoq.quant.storage.sources import require


def pretrained(name: str | None, cls: str, **options: Any) -> Any:
    transformers = require("transformers", "transformers")
    transformers.logging.disable_progress_bar()
    try:
        return getattr(transformers, cls).from_pretrained(name, trust_remote_code=False, **options)
    except Exception as error:  # a damaged file raises whatever its reader does
        raise InputError(f'model.huggingface: cannot load "{name}" ({one_line(error)})') from None
