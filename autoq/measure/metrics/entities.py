"""The F1 of named entities, which seqeval finds in the tags."""

from collections.abc import Iterable
from typing import Any

import numpy as np
import torch

from autoq.errors import InputError, require
from autoq.measure.metrics.scoring import IGNORED, Scoring
from autoq.measure.outputs import first_output
from autoq.models.batches import OWN, target_of

WORDS = OWN + "words"  # true at each word's first token


def tags_of(classes: Iterable[str]) -> list[str]:
    """A class with no prefix, such as a part of speech, is an entity of one word."""
    return [name if name == "O" or name[1:2] == "-" else f"S-{name}" for name in classes]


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
        counted = batch.get(WORDS, batch.get("attention_mask", torch.tensor(1)))
        return logits.argmax(-1).masked_fill(counted == 0, IGNORED)

    def rows(self, output: Any, target: Any) -> np.ndarray:
        entities = require("seqeval.metrics.sequence_labeling", "tasks").get_entities
        tags, rows = tags_of(self.head.classes), []
        for pair in zip(first_output(output).argmax(-1), target, strict=True):
            found, wanted = ({*entities([tags[tag] for tag in own[pair[1] != IGNORED].tolist()])} for own in pair)
            rows.append((2 * len(found & wanted), len(found) + len(wanted)))
        return np.array(rows, float)
