"""Turns labels, written as ids or as the model's class names, into ids."""

import math
import warnings
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence

from autoq.errors import InputError, nearest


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
