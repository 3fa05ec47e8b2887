"""Turns labels, written as ids or as the model's class names, into ids."""

import math
import re
import warnings
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from autoq.errors import InputError, nearest
from autoq.tasks.signatures import NUMBER, TEXT, Column, list_of, named
from autoq.tasks.tables import as_list


def _number(text: str) -> float:
    try:
        return float({"true": "1", "false": "0"}.get(text.strip().lower(), text))
    except ValueError:
        return math.nan


def _plain(text: str) -> str:
    return " ".join(text.replace("_", " ").casefold().split())


def read_labels(
    texts: Sequence[str], classes: Mapping[int, str], where: Callable[[int], str]
) -> list[float] | list[int]:
    """`where(i)` names the file and row of `texts[i]`. A model with one output is a regression, and takes numbers."""
    if len(classes) == 1:
        values = [_number(text) for text in texts]
        for place, value in enumerate(values):
            if not math.isfinite(value):
                raise InputError(f'{where(place)}: the label "{texts[place]}" is not a number')
        return values
    whole, synonyms = defaultdict(set), defaultdict(set)
    for index, name in classes.items():
        whole[_plain(name)].add(index)
        for synonym in name.split(","):  # as in ImageNet's "tench, Tinca tinca"
            synonyms[_plain(synonym)].add(index)
    by_name = [whole.get(_plain(text)) or synonyms.get(_plain(text), set()) for text in texts]
    by_id = [{int(n)} if (n := _number(text)) in classes else set() for text in texts]
    if all(by_name) and all(by_id) and by_name != by_id:
        warnings.warn(f"{where(0)}: these labels could be ids or class names, and are read as names", stacklevel=2)
    found = by_name if all(by_name) else [ids or names for ids, names in zip(by_id, by_name, strict=True)]
    for place, ids in enumerate(found):
        if len(ids) > 1:
            raise InputError(
                f'{where(place)}: the label "{texts[place]}" could be any of the classes {sorted(ids)}; use ids'
            )
        if not ids:
            raise InputError(
                f'{where(place)}: the label "{texts[place]}" is neither an id from 0 to {len(classes) - 1} '
                f"nor a class name{nearest(texts[place], classes.values())}"
            )
    return [min(ids) for ids in found]


def is_multi_label(config: Any) -> bool:
    return getattr(config, "problem_type", None) == "multi_label_classification"


def read_label_sets(texts: Sequence[str], classes: Mapping[int, str], where: Callable[[int], str]) -> list[list[float]]:
    """A 0 or 1 for each class. A cell has those, or lists its classes."""
    cells = [own if isinstance(own := as_list(text), list) else re.split(r"[,;|]", text) for text in texts]
    cells = [[str(item) for item in cell if str(item).strip()] for cell in cells]
    if all(len(cell) == len(classes) and {*map(_number, cell)} <= {0, 1} for cell in cells):
        return [[*map(_number, cell)] for cell in cells]
    places = [place for place, cell in enumerate(cells) for _ in cell]
    ids = read_labels([item for cell in cells for item in cell], classes, lambda i: where(places[i])) if places else []
    found = [[0.0] * len(classes) for _ in cells]
    for place, own in zip(places, ids, strict=True):
        found[place][int(own)] = 1.0
    return found


def with_classes(rows: Sequence[Any], config: Any) -> list[Any]:
    """The rows, with their labels as a classifier's targets."""
    if rows[0].label is None:
        return list(rows)
    read = read_label_sets if is_multi_label(config) else read_labels
    labels: Sequence[Any] = read([row.label for row in rows], config.id2label, lambda place: rows[place].where)
    return [row._replace(label=label) for row, label in zip(rows, labels, strict=True)]


def classifier_metric(config: Any, labelled: bool) -> str:
    if config.num_labels == 1:
        return "correlation" if labelled else "r2"
    return "agreement" if not labelled else "f1" if is_multi_label(config) else "accuracy"


def classified_columns(config: Any) -> list[Column]:
    if config.num_labels == 1:
        return named(score=NUMBER)
    if is_multi_label(config):
        return named(labels=list_of(TEXT), scores=list_of(NUMBER))
    return named(label=TEXT, score=NUMBER)


def classified(logits: torch.Tensor, config: Any) -> list[dict[str, Any]]:
    """A classifier's answers: its label and that one's probability, all labels that apply, or a regression's value."""
    if config.num_labels == 1:
        return [{"score": score} for score in logits.flatten().tolist()]
    if is_multi_label(config):
        chosen = [{config.id2label[i]: p for i, p in enumerate(row) if p > 0.5} for row in logits.sigmoid().tolist()]
        return [{"labels": list(own), "scores": list(own.values())} for own in chosen]
    scores, ids = (own.tolist() for own in logits.softmax(-1).max(-1))
    return [{"label": config.id2label[own], "score": score} for own, score in zip(ids, scores, strict=True)]
