"""What the tasks for models of sentence-transformers have in common."""

from collections.abc import Sequence
from typing import Any, ClassVar

from torch import nn

from autoq.models.sentence_transformers.sentence_models import features_of
from autoq.tasks.base import Row
from autoq.tasks.signatures import ANY, Column
from autoq.tasks.tokens import RowTask


class SentenceTask(RowTask):
    model_class = "SentenceTransformer"
    batch_size = 16
    answer_columns: Sequence[Column] = (ANY,)  # a text's embedding, or a pair's score
    role: ClassVar[str | None] = None  # of a request's texts, which decides their prompt

    def model(self) -> nn.Module:
        return self.checkpoint.sentence_model(self.model_class)

    def adapt_to(self, model: Any) -> None:
        super().adapt_to(model)
        self.encoder = model
        if self.data.max_length or (model.max_seq_length or 0) > self.longest:
            model.max_seq_length = self.data.max_length or self.longest
        self.processor = None  # the model saves its own

    def request_widths(self) -> tuple[int, ...]:
        return 1, 2

    def inputs(self, rows: Sequence[Row]) -> dict[str, Any]:
        return features_of(self.encoder, [row.inputs[0] for row in rows], self.role)

    def lengthened(self, row: Row, words: int) -> Row:
        return super().lengthened(row._replace(inputs=row.inputs[:1]), words)
