"""A classifier's targets, from its labels; and its answers, from its logits."""

import math
from collections.abc import Sequence
from typing import Any

import torch

from autoq.errors import InputError
from autoq.tasks.base import Row
from autoq.tasks.cells import items_in
from autoq.tasks.classes import Classes, number_in
from autoq.tasks.signatures import NUMBER, TEXT, Column, list_of, named


def with_numbers(rows: Sequence[Row]) -> list[Row]:
    """The rows, with their labels as scores."""
    for row in rows:
        if not math.isfinite(number_in(row.label)):
            raise InputError(f'{row.where}: the label "{row.label}" is not a number')
    return [row._replace(label=number_in(row.label)) for row in rows]


def is_multi_label(config: Any) -> bool:
    return getattr(config, "problem_type", None) == "multi_label_classification"


def _label_sets(rows: Sequence[Row], classes: Classes, are_names: bool) -> list[list[float]]:
    """A 0 or 1 for each class. A cell has those, or lists its classes."""
    cells, count = [items_in(row.label, row.where, "[,;|]") for row in rows], len(classes.names)
    flags = [[*map(number_in, cell)] for cell in cells]
    if all(len(cell) == count and set(cell) <= {0, 1} for cell in flags):
        if not classes.meanings:
            return flags
        cells = [[str(index) for index, flag in enumerate(cell) if flag] for cell in flags]
    places = [place for place, cell in enumerate(cells) for _ in cell]
    ids = classes.ids([item for cell in cells for item in cell], lambda item: rows[places[item]].where, are_names)
    targets = [[0.0] * count for _ in cells]
    for place, index in zip(places, ids, strict=True):
        targets[place][index] = 1.0
    return targets


def with_classes(rows: Sequence[Row], config: Any, classes: Classes, are_names: bool = False) -> list[Row]:
    """The rows, with their labels as targets. A model with one output is a regression, and takes numbers."""
    if config.num_labels == 1:
        return with_numbers(rows)
    targets: Sequence[Any]
    if is_multi_label(config):
        targets = _label_sets(rows, classes, are_names)
    else:
        targets = classes.ids([row.label for row in rows], lambda place: rows[place].where, are_names)
    return [row._replace(label=target) for row, target in zip(rows, targets, strict=True)]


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
