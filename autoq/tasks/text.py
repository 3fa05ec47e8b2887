"""Text classification: of one text or a pair, into one class or several, or as a regression."""

from collections.abc import Sequence
from itertools import cycle, islice
from typing import Any

import numpy as np
import torch
from torch import nn

from autoq.config import Config
from autoq.errors import InputError
from autoq.measure.outputs import scored_outputs
from autoq.models.batches import relative_error
from autoq.tasks import labels
from autoq.tasks.base import Row, Template, columns_of
from autoq.tasks.hub import Checkpoint
from autoq.tasks.tokens import TokenTask


class TextClassification(TokenTask):
    model_class = "AutoModelForSequenceClassification"
    endings = ("ForSequenceClassification",)
    batch_size = 16
    template = Template("text: text  # the column of texts\nlabel: label  # ids or class names; null if you have none")

    def __init__(self, config: Config, checkpoint: Checkpoint) -> None:
        super().__init__(config, checkpoint)
        self.answer_columns = labels.classified_columns(self.model_config)
        self.structured_labels = labels.is_multi_label(self.model_config)

    def request_widths(self) -> tuple[int, ...]:
        return (2,) if len(self.request_columns()) == 2 else (1, 2)

    def metric(self) -> str:
        return labels.classifier_metric(self.model_config, self.labelled)

    @torch.no_grad()
    def _padding_is_harmless(self, model: nn.Module) -> bool:
        words = self.rows("validation")[0].inputs[0]
        short, long = (
            self.tokenizer(f"{words} " * 12, truncation=True, max_length=min(n, self.longest)) for n in (4, 12)
        )
        both = self.tokenizer.pad([short, long], return_tensors="pt")
        try:
            alone, padded = (
                scored_outputs(model(**b))[0][0] for b in (self.tokenizer.pad([short], return_tensors="pt"), both)
            )
        except (ValueError, IndexError):  # the model knows no padding token, or not this one
            return False
        if alone.dim() > 1:
            padded = padded[both["attention_mask"][0] == 1]
        return relative_error(padded, alone) < 1e-3

    def adapt_to(self, model: nn.Module) -> None:
        """A row must score as it would alone: with padding on the tokenizer's side, on the other, or with none."""
        super().adapt_to(model)
        self.pads = self.tokenizer.pad_token is not None
        if self.pads and not self._padding_is_harmless(model):
            side = self.tokenizer.padding_side = "left" if self.tokenizer.padding_side == "right" else "right"
            self.tokenizer.init_kwargs["padding_side"] = side  # which is what gets saved
            self.pads = self._padding_is_harmless(model)
        self.size = self.size if self.pads else 1

    def rows(self, split: str) -> list[Row]:
        labelled = self.labelled and split != "calibration"
        rows = self.table(split, labelled, blank_labels=labels.is_multi_label(self.model_config))
        return self.pick(split, labels.with_classes(rows, self.model_config, self.classes(split)) if labelled else rows)

    def _encode(self, rows: Sequence[Row], **options: Any) -> dict[str, Any]:
        return dict(self.tokenizer(*map(list, zip(*(row.inputs for row in rows), strict=True)), **self.cut | options))

    def _inputs(self, rows: Sequence[Row]) -> dict[str, Any]:
        return self._encode(rows, padding=len(rows) > 1, return_tensors="pt")

    def batches(self, split: str) -> list[dict[str, Any]]:
        rows = self.rows(split)
        ids = self._encode(rows)["input_ids"]
        self.check_tokens([token for own in ids[:1000] for token in own], split)
        found = []
        # Sorted by length, so that little time goes on padding.
        for chunk in self.chunks([rows[index] for index in np.argsort(list(map(len, ids)), kind="stable")]):
            found.append(self._inputs(chunk) | columns_of(chunk))
            if chunk[0].label is not None:
                found[-1]["labels"] = torch.tensor([row.label for row in chunk])
        return found

    def example(self) -> dict[str, Any]:
        rows, latency = self.rows("validation"), self.config.latency
        length = latency.sequence_length or int(np.median([len(ids) for ids in self._encode(rows[:500])["input_ids"]]))
        # Real text to the full length, with no padding.
        text = " ".join(islice(cycle(row.inputs[0] for row in rows), length))
        return self._encode([Row("", (text,))] * (latency.batch_size or 1), max_length=length, return_tensors="pt")

    def lengths_vary(self) -> bool:
        return self.pads or (self.config.latency.batch_size or 1) == 1

    def sample(self, count: int) -> list[dict[str, Any]]:
        if not self.lengths_vary():
            raise InputError(
                "latency.batch_size: padding changes this model's answers, or it has none, so rows cannot share a batch"
            )
        return [*map(self._inputs, self.drawn(self.rows("validation"), count))]

    def answer(self, model: Any, rows: Sequence[Row]) -> list[Any]:
        logits = torch.cat([model(**self._inputs(own)).logits for own in self.chunks(rows)])
        return labels.classified(logits, self.model_config)
