"""The F1 of named entities, which seqeval finds in the tags."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch

from autoq.errors import InputError, require
from autoq.measure.metrics.scoring import IGNORED, Scoring
from autoq.measure.outputs import first_output
from autoq.models.batches import OWN, target_of

WORDS = OWN + "words"  # true at each word's first token


_PREFIXED = re.compile(r"(?P<place>[BIESLUM])[-_](?P<kind>.+)", re.IGNORECASE)
_SUFFIXED = re.compile(r"(?P<kind>.+)[-_](?P<place>[BIESLUM])", re.IGNORECASE)
_BARE = re.compile(r"(?P<place>[BIESLUM])(?P<kind>)")


class Tags:
    """A model's classes in seqeval's spelling: B-PER for B_PER, PER-B or b-PER, and I- for the M- of BMES."""

    def __init__(self, classes: Sequence[str]) -> None:
        inside = [name for name in classes if name.upper() != "O"]
        if all(map(_BARE.fullmatch, inside)):
            pattern = _BARE
        else:
            pattern = max(_PREFIXED, _SUFFIXED, key=lambda form: sum(bool(form.fullmatch(name)) for name in inside))
        # Plain classes beside an O are the IO scheme. With no O, as for parts of speech, each word stands alone.
        plain = "I" if len(inside) < len(classes) else "S"
        places, self.kinds = [], []
        for name in classes:
            if name.upper() == "O":
                place, kind = "O", ""
            elif match := pattern.fullmatch(name):
                place, kind = match["place"].upper().replace("M", "I"), match["kind"] or "_"
            else:
                place, kind = plain, name
            places.append(place)
            self.kinds.append(kind)
        self._is_bilou = not {"L", "U"}.isdisjoint(places)
        if self._is_bilou:
            places = [{"E": "L", "S": "U"}.get(place, place) for place in places]
        self._tags = [f"{place}-{kind}" if kind else place for place, kind in zip(places, self.kinds, strict=True)]

    def entities(self, ids: Sequence[int]) -> list[tuple[str, int, int]]:
        """Each one's kind, first word and last word. seqeval knows BILOU only in its strict mode."""
        tags = [self._tags[index] for index in ids]
        if not self._is_bilou:
            return require("seqeval.metrics.sequence_labeling", "tasks").get_entities(tags)
        schemes = require("seqeval.scheme", "tasks")
        return [(entity.tag, entity.start, entity.end - 1) for entity in schemes.Tokens(tags, schemes.BILOU).entities]


class EntityF1(Scoring):
    """An entity is right if its type and both its ends are. A row has twice its hits, and both sides' entities."""

    name = "entity_f1"
    needs_labels = False
    exponent = 0.5
    bounds = (0.0, 1.0)

    def target(self, batch: Any, float_output: Any) -> Any:
        logits = first_output(float_output)
        if logits.dim() != 3 or len(self.head.classes) != logits.shape[-1]:
            raise InputError('metric: "entity_f1" takes a class for each token, with its tag in config.id2label')
        if (labels := target_of(batch)) is not None:
            return labels
        masks = batch if isinstance(batch, Mapping) else {}
        counted = masks.get(WORDS, masks.get("attention_mask", torch.tensor(1)))
        return logits.argmax(-1).masked_fill(counted == 0, IGNORED)

    def rows(self, output: Any, target: Any) -> np.ndarray:
        tags, rows = Tags(self.head.classes), []
        for answers, labels in zip(first_output(output).argmax(-1), target, strict=True):
            found, wanted = (set(tags.entities(ids[labels != IGNORED].tolist())) for ids in (answers, labels))
            rows.append((2 * len(found & wanted), len(found) + len(wanted)))
        return np.array(rows, float)

    def blind_spot(self) -> str | None:
        if all(name == f"LABEL_{index}" for index, name in enumerate(self.head.classes)):
            return "the tags have no names, so every word counts as an entity; give config.id2label or data.classes"
        return None
