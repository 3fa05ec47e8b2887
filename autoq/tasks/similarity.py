"""Sentence similarity: how well the similarity of two embeddings follows a score."""

from collections.abc import Sequence
from typing import Any

import torch

from autoq.models.sentence_transformers.sentence_models import pairs_batch
from autoq.tasks.base import Row, Template
from autoq.tasks.labels import with_numbers
from autoq.tasks.sentences import SentenceTask


class SentenceSimilarity(SentenceTask):
    texts = "two columns, such as [sentence1, sentence2]"
    template = Template("text: [sentence1, sentence2]\nlabel: label  # a number; null if you have none")

    def metric(self) -> str:
        return "spearman"

    def read(self, split: str) -> list[Row]:
        rows = self.table(split, self.labelled and split != "calibration")
        return rows if rows[0].label is None else with_numbers(rows)

    def batch(self, rows: Sequence[Row], split: str) -> dict[str, Any]:
        batch = pairs_batch(self.encoder, [row.inputs for row in rows])
        return batch if rows[0].label is None else batch | {"labels": torch.tensor([row.label for row in rows])}

    def answer(self, model: Any, rows: Sequence[Row]) -> list[Any]:
        """A text's embedding, or a pair's similarity."""
        sides = [model.encode(list(texts)) for texts in zip(*(row.inputs for row in rows), strict=True)]
        return (sides[0] if len(sides) == 1 else model.similarity_pairwise(*sides)).tolist()
