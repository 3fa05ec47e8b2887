"""Retrieval: each query against all passages of its split, by the similarity of their embeddings."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from autoq.measure.metrics.scoring import Scoring
from autoq.measure.outputs import first_output
from autoq.models.batches import OWN, PARTS, ROWS, column
from autoq.models.sentence_transformers.sentence_models import features_of
from autoq.tasks.base import Row
from autoq.tasks.hub import Checkpoint
from autoq.tasks.queries import Ndcg, QueryTask, ndcg, own_relevance

_LISTED = OWN + "listed"  # for each query: its passages, each with its relevance and its place in the output


class _RetrievalNdcg(Ndcg):
    """A row has a query's embedding, and its own passages' relevance and embeddings."""

    pooled = True

    def __init__(self, task: "Retrieval") -> None:
        self._task = task

    def target(self, batch: Any, float_output: Any) -> Any:
        return batch[_LISTED]

    def rows(self, output: Any, target: Any) -> np.ndarray:
        found = first_output(output)
        passages = [{text: (relevance, found[place]) for text, relevance, place in own} for own in target]
        return np.stack([column(found[: len(target)]), column(passages)], 1)

    def _scores(self, rows: np.ndarray) -> Any:
        """Each query's, for the passages in the order of their first mention."""
        corpus = torch.stack([*{text: own for listed in rows[:, 1] for text, (_, own) in listed.items()}.values()])
        for queries in torch.stack([*rows[:, 0]]).split(256):
            yield from self._task.encoder.similarity(queries, corpus).numpy()

    def together(self, rows: np.ndarray, float_rows: np.ndarray) -> np.ndarray:
        places = {text: at for at, text in enumerate(dict.fromkeys(text for own in rows[:, 1] for text in own))}

        def listed(own: dict[str, Any]) -> np.ndarray:
            relevance = np.zeros(len(places))
            relevance[[places[text] for text in own]] = [grade for grade, _ in own.values()]
            return relevance

        unlabelled = self._task.data.label is None
        wanted = map(own_relevance, self._scores(float_rows)) if unlabelled else map(listed, rows[:, 1])
        return np.array([(ndcg(*pair), 1.0) for pair in zip(self._scores(rows), wanted, strict=True)])


class Retrieval(QueryTask):
    role = "query"

    @classmethod
    def fits(cls, checkpoint: Checkpoint) -> bool:
        return checkpoint.sentence_class == "SentenceTransformer"

    def own_metrics(self) -> dict[str, Scoring]:
        return {"ndcg": _RetrievalNdcg(self)}

    def batch(self, rows: Sequence[Row], split: str) -> dict[str, Any]:
        passages = sorted(self.passages_of(rows), key=len)
        places = {text: place for place, text in enumerate(passages, len(rows))}
        return {
            PARTS: [self.inputs(rows), *(features_of(self.encoder, own, "document") for own in self.chunks(passages))],
            ROWS: column(row.inputs[0] for row in rows),
            _LISTED: column(tuple((text, grade, places[text]) for text, grade in row.label.items()) for row in rows),
        }

    def answer(self, model: Any, rows: Sequence[Row]) -> list[Any]:
        """A query's embedding, a passage's if its column says so, or a pair's similarity."""
        sides = [list(texts) for texts in zip(*(row.inputs for row in rows), strict=True)]
        if len(sides) == 2:
            return model.similarity_pairwise(model.encode_query(sides[0]), model.encode_document(sides[1])).tolist()
        passages = self.input_columns()[1] in rows[0].columns
        return (model.encode_document if passages else model.encode_query)(sides[0]).tolist()
