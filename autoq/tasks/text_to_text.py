"""Translation, summaries and whatever else an encoder-decoder model writes for a text."""

import json
from collections.abc import Sequence
from typing import Any

from torch import Tensor

from autoq.measure.metrics.scoring import IGNORED
from autoq.models.batches import REFERENCES, column
from autoq.models.transformers.decoding import generate
from autoq.tasks.base import Row, Template
from autoq.tasks.hub import Checkpoint
from autoq.tasks.tokens import RowTask


def label_ids(tokenizer: Any, texts: list[str], **options: Any) -> Tensor:
    found = tokenizer(text_target=texts, padding=True, padding_side="right", return_tensors="pt", **options)
    return found["input_ids"].masked_fill(found["attention_mask"] == 0, IGNORED)


class TextToText(RowTask):
    model_class = "AutoModelForSeq2SeqLM"
    batch_size = 16
    template = Template(
        "text: text\nlabel: label  # the right text; null if you have none\nprefix: PREFIX  # put before each text",
        "{absolute: 1}",
        "{batch_size: 1, new_tokens: 24}",
    )

    @classmethod
    def fits(cls, checkpoint: Checkpoint) -> bool:
        writes = checkpoint.architecture.endswith(("ForConditionalGeneration", "MTModel", "WithLMHeadModel"))
        return writes and checkpoint.config.is_encoder_decoder

    @classmethod
    def template_for(cls, checkpoint: Checkpoint) -> Template:
        trained = (getattr(checkpoint.config, "task_specific_params", None) or {}).values()
        prefixes = [json.dumps(own["prefix"]) for own in trained if isinstance(own, dict) and "prefix" in own]
        known = f"; it knows {', '.join(prefixes)}" if prefixes else ""
        return cls.template._replace(columns=cls.template.columns.replace("PREFIX", '""') + known)

    def metric(self) -> str:
        return "chrf"

    def read(self, split: str) -> list[Row]:
        """Calibration data needs no labels, but they save generating some."""
        return self.table(split, self.data.label is not None, optional_label=split == "calibration")

    def _encode(self, rows: Sequence[Row]) -> dict[str, Any]:
        texts = [self.data.prefix + row.inputs[0] for row in rows]
        return dict(self.tokenizer(texts, padding=True, return_tensors="pt", return_token_type_ids=False, **self.cut))

    def inputs(self, rows: Sequence[Row]) -> dict[str, Any]:
        labels = [row.label for row in rows if row.label is not None]
        return self._encode(rows) | ({"labels": label_ids(self.tokenizer, labels, **self.cut)} if labels else {})

    def batch(self, rows: Sequence[Row], split: str) -> dict[str, Any]:
        return self.inputs(rows) | ({} if rows[0].label is None else {REFERENCES: column(row.label for row in rows)})

    def answer(self, model: Any, rows: Sequence[Row]) -> list[Any]:
        ids = [own for chunk in self.chunks(rows) for own in generate(model, self._encode(chunk))]
        return [self.tokenizer.decode(own, skip_special_tokens=True).strip() for own in ids]
