"""Reranking: a cross-encoder orders each query's candidates."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from sklearn.feature_extraction.text import TfidfVectorizer
from torch import nn

from autoq.errors import InputError
from autoq.measure.metrics.scoring import Scoring
from autoq.measure.metrics.writing import UNSPACED
from autoq.measure.outputs import first_output
from autoq.models.batches import OWN, PARTS, ROWS, column
from autoq.models.sentence_transformers.sentence_models import features_of
from autoq.tasks.base import Row
from autoq.tasks.hub import Checkpoint
from autoq.tasks.queries import Ndcg, QueryTask, ndcg, own_relevance
from autoq.tasks.signatures import NUMBER
from autoq.tasks.tokens import RowTask

_RELEVANCE = OWN + "relevance"
_CALIBRATING = 4  # candidates, which are enough to show the ranges


class _RerankingNdcg(Ndcg):
    """A batch is one query."""

    def target(self, batch: Any, float_output: Any) -> Any:
        return batch[_RELEVANCE] if _RELEVANCE in batch else own_relevance(first_output(float_output).flatten().numpy())

    def rows(self, output: Any, target: Any) -> np.ndarray:
        return np.array([[ndcg(first_output(output).flatten().numpy(), target), 1.0]])


class Reranking(QueryTask):
    model_class = "CrossEncoder"
    answer_columns = (NUMBER,)

    @classmethod
    def fits(cls, checkpoint: Checkpoint) -> bool:
        return checkpoint.sentence_class == "CrossEncoder" and checkpoint.config.num_labels == 1

    def request_widths(self) -> tuple[int, ...]:
        return (2,)

    def own_metrics(self) -> dict[str, Scoring]:
        return {"ndcg": _RerankingNdcg()}

    def model(self) -> nn.Module:
        scores = (
            self.checkpoint.architecture.endswith("ForSequenceClassification") and self.model_config.num_labels == 1
        )
        if not (scores or (self.checkpoint.sentence_class == "CrossEncoder" and self.checkpoint.file("modules.json"))):
            raise InputError(
                f'model.huggingface: "{self.checkpoint.name}" does not give a pair of texts one score; '
                "for an embedding model, use the task retrieval"
            )
        return super().model()

    def inputs(self, rows: Sequence[Row]) -> dict[str, Any]:
        return features_of(self.encoder, [row.inputs for row in rows])

    lengthened = RowTask.lengthened

    def _with_candidates(self, rows: list[Row], most: int) -> Iterator[Row]:
        """Other passages are added as a search by words would find them."""
        corpus = self.passages_of(rows)
        words = TfidfVectorizer(token_pattern=rf"{UNSPACED}|(?:(?!{UNSPACED})\w)+|\S", sublinear_tf=True)
        passages = words.fit_transform(corpus)
        for row in rows:
            nearest = np.argsort(-(passages @ words.transform(row.inputs[:1]).T).toarray()[:, 0], kind="stable")
            others = [corpus[place] for place in nearest[:most] if corpus[place] not in row.label]
            yield row._replace(label=row.label | dict.fromkeys(others[: max(0, most - len(row.label))], 0.0))

    def rows(self, split: str) -> list[Row]:
        rows = super().rows(split)
        if self.graded.get(split, self.graded.get("validation")):
            return rows
        return list(self._with_candidates(rows, _CALIBRATING if split == "calibration" else self.data.candidates))

    def chunks(self, rows: Sequence[Any]) -> list[Sequence[Any]]:
        return [[row] for row in rows]

    def batch(self, rows: Sequence[Row], split: str) -> dict[str, Any]:
        (query, _), listed = rows[0].inputs, rows[0].label
        passages = sorted(listed, key=len)
        parts = [features_of(self.encoder, [(query, text) for text in own]) for own in super().chunks(passages)]
        relevance = {} if self.data.label is None else {_RELEVANCE: np.array([listed[text] for text in passages])}
        return {PARTS: parts, ROWS: column([query])} | relevance

    def answer(self, model: Any, rows: Sequence[Row]) -> list[Any]:
        return model.predict([row.inputs for row in rows]).tolist()
