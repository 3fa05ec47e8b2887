"""What a model's output holds, and so how a metric must read it."""

import re
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from autoq.errors import InputError
from autoq.models.batches import rows_of, target_of, tensors_in
from autoq.models.caller import Caller
from autoq.models.sentence_transformers.sentence_models import is_one, scores_pairs
from autoq.models.transformers.decoding import Decoder

# What transformers returns besides a model's answers.
_WORKINGS = re.compile(r"(\w+_)?(loss(es|_dict)?|hidden_states|attentions|past_key_values|router_logits|cache\w*|mems)")
_ENOUGH_ROWS = 64


def named_outputs(output: Any) -> dict[str, Tensor]:
    """The float tensors that are the model's answers, with its logits first."""
    items = (
        output if isinstance(output, Mapping) else {} if isinstance(output, Tensor) else getattr(output, "__dict__", {})
    )
    items = output._asdict() if hasattr(output, "_asdict") else items
    found: dict[str, Tensor] = {}
    has_head = any(str(name).endswith("logits") for name in items)
    for name, item in sorted(items.items(), key=lambda pair: pair[0] != "logits") or [("output", output)]:
        if not (_WORKINGS.fullmatch(str(name)) or (has_head and str(name).endswith("last_hidden_state"))):
            tensors = [tensor for tensor in tensors_in(item) if tensor.is_floating_point()]
            found |= {f"{name}[{place}]" if len(tensors) > 1 else str(name): t for place, t in enumerate(tensors)}
    found = found or {f"output[{i}]": t for i, t in enumerate(tensors_in(output)) if t.is_floating_point()}
    return {name: tensor for name, tensor in found.items() if tensor.dim()} or {
        n: t.reshape(1) for n, t in found.items()
    }


def scored_outputs(output: Any) -> list[Tensor]:
    if not (found := named_outputs(output)):
        raise InputError(
            f"the model's output ({type(output).__name__}) holds no float tensor; "
            "for token ids or text, use accuracy, agreement or a Metric of your own"
        )
    return list(found.values())


def first_output(output: Any) -> Tensor:
    return scored_outputs(output)[0].float()


def answers_in(output: Any) -> list[Any]:
    """For an output with no floats: each row's text, class or tuple of token ids."""
    output = getattr(output, "sequences", output)
    if isinstance(output, Mapping):
        return list(zip(*map(answers_in, output.values()), strict=True))
    if not isinstance(output, Tensor | np.ndarray | list | tuple):
        raise InputError(
            f"the model's output ({type(output).__name__}) is neither tensors nor a list with one item a row"
        )
    rows = [row.tolist() if isinstance(row, Tensor | np.ndarray | np.generic) else row for row in output]
    return [tuple(row) if isinstance(row, list) else row for row in rows]


def same_answer(a: Any, b: Any) -> bool:
    """Token ids are padded to their batch's longest, so the longer may go on with one value after both have ended."""
    if isinstance(a, tuple) and isinstance(b, tuple) and len(a) != len(b):
        short, long = sorted((a, b), key=len)
        rest = long[len(short) :]
        return long[: len(short)] == short and rest.count(rest[0]) == len(rest) and rest[0] in (0, *short[-1:])
    return bool(a == b)


@dataclass(frozen=True)
class Head:
    """How the float model answers."""

    outputs: tuple[str, ...] = ("output",)  # the names of its float tensors; none for token ids or text
    alike: bool = True  # they are all logits, or all of one shape
    scalar: bool = False  # one of them is a single number for each row
    probabilities: bool = False  # the first lies between 0 and 1, so "yes" begins at 0.5
    multi_label: bool = False
    binary_targets: bool = False
    classes: tuple[str, ...] = ()  # their names
    similarity: Callable[[Tensor, Tensor], Tensor] = F.cosine_similarity  # of two embeddings, row by row
    cross_encoder: bool = False
    decoder: Decoder | None = None  # of an encoder-decoder model
    follows_labels: bool = False  # the batches leave its decoder's inputs to autoq

    @property
    def threshold(self) -> float:
        return 0.5 if self.probabilities else 0.0


def _is_binary(target: Any) -> bool:
    return isinstance(target, Tensor) and bool(((target == 0) | (target == 1)).all())


@torch.no_grad()
def head_of(model: nn.Module, batches: Iterable[Any], caller: Caller) -> Head:
    """From the first few rows."""
    rows, inside, normalized, binary, one_hot = 0, True, True, True, True
    for batch in batches:
        outputs, target = named_outputs(caller(model, batch)), target_of(batch)
        if not outputs:
            return Head(())
        first = next(iter(outputs.values())).float()
        wide = first.dim() == 2 and first.shape[1] > 1
        inside &= bool(((first >= 0) & (first <= 1)).all())
        normalized &= wide and torch.allclose(first.sum(1), torch.ones(()), atol=0.02)
        binary &= _is_binary(target) and target.numel() == first.numel()
        one_hot &= binary and wide and bool((target.reshape(first.shape).sum(1) == 1).all())
        if (rows := rows + rows_of(batch)) >= _ENOUGH_ROWS or caller.decoder:
            break
    declared = getattr(getattr(model, "config", None), "problem_type", None) == "multi_label_classification"
    unlabelled = not isinstance(target, Tensor) or target.numel() == first.numel()
    multi_label = wide and (declared or (binary and not one_hot) or (inside and not normalized and unlabelled))
    alike = all(name.endswith("logits") for name in outputs) or len({t.shape for t in outputs.values()}) == 1
    scalar = any(len(tensor) == tensor.numel() for tensor in outputs.values())
    names = getattr(getattr(model, "config", None), "id2label", None) or {}
    return Head(
        *(tuple(outputs), alike, scalar, inside, multi_label, binary),
        classes=tuple(str(name) for _, name in sorted(names.items())),
        similarity=model.similarity_pairwise if is_one(model) and not scores_pairs(model) else F.cosine_similarity,  # type: ignore[arg-type]
        cross_encoder=is_one(model) and scores_pairs(model),
        decoder=caller.decoder,
        follows_labels=bool(caller.decoder and caller.decoder.follows_labels(batch)),
    )
