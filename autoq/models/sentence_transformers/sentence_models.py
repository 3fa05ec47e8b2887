"""Models of sentence-transformers: they tokenize for themselves, and take and return one dictionary."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from autoq.errors import InputError
from autoq.models.batches import PARTS, ROWS, column, target_of

_RAW = "raw_hidden_states"  # the output of forward, under a name that no metric reads
_PROMPTS = {"query": ["query"], "document": ["document", "passage", "corpus"]}  # as encode_query and its kin look


def is_one(model: Any) -> bool:
    return isinstance(model, nn.Sequential) and any(
        cls.__module__.startswith("sentence_transformers.") for cls in type(model).__mro__
    )


def scores_pairs(model: Any) -> bool:
    """A CrossEncoder."""
    return hasattr(model, "predict")


def _output_name(model: Any) -> str:
    return "scores" if scores_pairs(model) else "sentence_embedding"


def finished(model: Any, output: Tensor) -> Tensor:
    """What `encode` or `predict` makes of the output of `forward`. It is that same tensor if they change nothing."""
    if scores_pairs(model):
        return output if model.activation_fn is None else model.activation_fn(output)
    width = getattr(model, "truncate_dim", None)
    return output[..., :width] if width and width < output.shape[-1] else output


def call(model: nn.Module, features: Mapping[str, Any]) -> dict[str, Tensor]:
    """The embeddings of `encode`, or the scores of `predict`."""
    name, role = _output_name(model), {"task": features["task"]} if "task" in features else {}
    raw = model(dict(features), **role)[name]
    output = finished(model, raw)
    return {name: output} if output is raw else {name: output, _RAW: raw}


def as_forward_gives(outputs: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Of an exported `call`, for `encode` or `predict` to finish as their caller asks."""
    name = "scores" if "scores" in outputs else "sentence_embedding"
    return {name: outputs[_RAW] if _RAW in outputs else outputs[name]}


def features_of(model: Any, texts: Sequence[Any], role: str | None = None, prompt: str | None = None) -> dict[str, Any]:
    """Unless a prompt is given, with the one that the model has for that role, or else its default one."""
    name = next((own for own in _PROMPTS.get(role or "", ()) if own in model.prompts), model.default_prompt_name)
    prompt = model.prompts.get(name) if prompt is None else prompt
    found = dict(model.preprocess(list(texts), prompt=prompt, **({"task": role} if role else {})))
    if role and "task" in model.get_model_kwargs():
        found["task"] = role
    # What changes nothing is left out, since an exported model takes only tensors.
    if found.get("modality") == "text":
        del found["modality"]
    if all(getattr(part, "include_prompt", True) for part in model.modules()):
        found.pop("prompt_length", None)
    return found


def pairs_batch(model: Any, pairs: Sequence[Sequence[str]]) -> dict[str, Any]:
    """The embeddings of the first texts, and then those of the second."""
    parts = [features_of(model, texts) for texts in zip(*pairs, strict=True)]
    return {PARTS: parts, ROWS: column(map(repr, map(tuple, pairs)))}


def _is_text(value: Any, depth: int) -> bool:
    if not depth:
        return isinstance(value, str)
    return isinstance(value, list | tuple | np.ndarray) and all(_is_text(item, depth - 1) for item in value)


def prepared(model: Any, batch: Any) -> Any:
    """A batch is a list of texts or of pairs of texts, or else `(such a list, labels)`. Features stay as they are."""
    if isinstance(batch, Mapping) or not len(batch):
        return batch
    labels = None if _is_text(batch, 1) or _is_text(batch, 2) else target_of(batch)
    rows = batch if labels is None and (_is_text(batch, 1) or _is_text(batch, 2)) else batch[0]
    if isinstance(rows, Mapping):
        found = dict(rows)
    elif _is_text(rows, 2) and {len(row) for row in rows} == {2}:
        found = features_of(model, [*map(tuple, rows)]) if scores_pairs(model) else pairs_batch(model, rows)
    elif _is_text(rows, 1) and not scores_pairs(model):
        found = features_of(model, rows)
    else:
        wanted = "pairs of texts" if scores_pairs(model) else "texts or of pairs of texts"
        raise InputError(f"a batch for a {type(model).__name__} is a list of {wanted}, or (such a list, labels)")
    return found if labels is None else found | {"labels": torch.as_tensor(labels)}
