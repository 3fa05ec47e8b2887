"""Refuses batches whose labels a metric would miss, and so silently judge against the float model instead."""

import re
from collections.abc import Collection, Iterable, Mapping
from typing import Any

from autoq.errors import InputError
from autoq.measure.metrics.scoring import IGNORED
from autoq.models.batches import is_column, target_of, tensors_in

_LABEL_NAME = re.compile(r"(\w+_)?labels?(_ids?)?|targets?|y(_true)?|ground_truth", re.IGNORECASE)
WHERE = 'give each batch as (inputs, labels), or as a dict with the key "labels" or "label"'


def _names(batch: Any) -> Iterable[Any]:
    if isinstance(batch, Mapping):
        return [name for name, value in batch.items() if value is not None]
    return getattr(batch, "_fields", None) or getattr(batch, "__dict__", ())


def refuse_misplaced(split: str, batch: Any, inputs: Collection[str], other_way: str) -> None:
    """For a batch with no labels. `inputs` are the names that the model takes."""
    for name in _names(batch):
        if name not in inputs and _LABEL_NAME.fullmatch(str(name)):
            raise InputError(f'{split}: "{name}" is not read as the labels; {WHERE}. {other_way}')


def check_labels(splits: Mapping[str, Iterable[Any]], inputs: Collection[str]) -> None:
    """A metric that reads labels must find them in every batch or, if it can do without, in none."""
    other_way = "To judge against the float model, use agreement or centred_cosine."
    labelled, unlabelled = [], []
    for split, batches in splits.items():
        targets_count = []
        for batch in batches:
            if (target := target_of(batch)) is not None:
                labelled.append(split)
                targets_count += [bool((tensor != IGNORED).any()) for tensor in tensors_in(target)]
                continue
            unlabelled.append(split)
            refuse_misplaced(split, batch, inputs, other_way)
            if isinstance(batch, tuple | list) and len(batch) > 2 and not is_column(batch):
                raise InputError(f"{split}: which of a batch's {len(batch)} items are the labels? Please {WHERE}.")
        if targets_count and not any(targets_count):
            raise InputError(f"{split}: every label is {IGNORED}, which is left out, so there is nothing to score")
    if labelled and unlabelled:
        raise InputError(
            f"{unlabelled[0]}: a batch has no labels, though one in {labelled[0]} has; the metric needs labels in all"
        )
