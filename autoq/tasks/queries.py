"""What retrieval and reranking have in common: queries with their passages, and nDCG."""

import warnings
from collections.abc import Sequence
from typing import Any

import numpy as np
from sklearn.metrics import ndcg_score

from autoq.config import Config
from autoq.errors import InputError
from autoq.measure.metrics.scoring import Scoring
from autoq.tasks.base import Row, Template
from autoq.tasks.hub import Checkpoint
from autoq.tasks.labels import with_numbers
from autoq.tasks.sentences import SentenceTask

TOP = 10


def ndcg(scores: np.ndarray, relevance: np.ndarray) -> float:
    """Of one query. Passages that are neither relevant nor near the top make no difference."""
    kept = (relevance > 0) | (scores >= np.sort(scores)[-min(TOP, len(scores))])
    return float(ndcg_score(relevance[None, kept], scores[None, kept], k=TOP)) if kept.sum() > 1 else 1.0


def own_relevance(float_scores: np.ndarray) -> np.ndarray:
    """With no labels: 10 for the passage that the float model ranks first, down to 1 for its tenth."""
    above = np.searchsorted(np.sort(-float_scores)[:TOP], -float_scores)
    return (TOP - above).astype(float)


class Ndcg(Scoring):
    name = "ndcg"
    needs_labels = False
    exponent = 0.5
    bounds = (0.0, 1.0)


class QueryTask(SentenceTask):
    """A row is a query with its first relevant passage. Its label has the relevance of each of its passages."""

    texts = "two columns, such as [query, passage]"
    grouped = True  # questions on one passage stand or fall together
    template = Template(
        "text: [query, passage]\n"
        "# A column named label may give each row's relevance. With none, a row's passage is the relevant one.",
        latency="{sample: 8, batch_size: 8, statistic: mean}",
    )

    def __init__(self, config: Config, checkpoint: Checkpoint) -> None:
        super().__init__(config, checkpoint)
        self.graded: dict[str, bool] = {}  # whether each split's file has labels

    def metric(self) -> str:
        return "ndcg"

    def read(self, split: str) -> list[Row]:
        rows = self.table(split, self.data.label is not None, optional_label=self.data.label == "label")
        self.graded[split] = rows[0].label is not None
        if not self.graded[split]:
            return [row._replace(label=1.0) for row in rows]
        return [row._replace(label=max(0.0, row.label)) for row in with_numbers(rows)]

    def picked(self, split: str) -> list[Row]:
        """A range counts the file's rows, and a limit its queries."""
        listed: dict[str, list[Row]] = {}
        for row in self.in_range(split, self.read(split)):
            listed.setdefault(row.inputs[0], []).append(row)
        queries = [
            max(own, key=lambda row: row.label)._replace(label={row.inputs[1]: row.label for row in own})
            for own in listed.values()
        ]
        answered = [row for row in queries if split == "calibration" or max(row.label.values()) > 0]
        if not answered:
            raise InputError(f"{self.path(split)}: no passage is relevant to its query")
        if len(answered) < len(queries):
            left = len(queries) - len(answered)
            warnings.warn(f"{self.path(split)}: {left} queries with no relevant passage are left out", stacklevel=2)
        return self.within_limit(split, answered)

    def group_of(self, row: Row) -> str:
        return row.columns[self.data.group] if self.data.group else row.inputs[1]

    def length(self, row: Row) -> Any:
        return len(row.inputs[1]), row.inputs[1]

    def passages_of(self, rows: Sequence[Row]) -> list[str]:
        return list(dict.fromkeys(passage for row in rows for passage in row.label))
