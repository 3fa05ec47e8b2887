"""Text classification, and label-free tuning of text embeddings."""

from collections.abc import Sequence
from itertools import cycle, islice
from typing import Any

import numpy as np
import torch
from torch import Tensor

from autoq.config import Config
from autoq.errors import InputError
from autoq.measure.metrics import Cosine, Scoring, scored_outputs
from autoq.tasks.base import Task
from autoq.tasks.labels import read_labels
from autoq.tasks.tables import read_table


class TokenTask(Task):
    def __init__(self, config: Config) -> None:
        super().__init__(config)
        self.tokenizer = self.pretrained("AutoTokenizer")
        self.longest = min(
            self.tokenizer.model_max_length, getattr(self.model_config, "max_position_embeddings", 2**31)
        )
        for key, length in (
            ("data.max_length", self.data.max_length),
            ("latency.sequence_length", config.latency.sequence_length),
        ):
            if length and length > self.longest:
                raise InputError(f"{key}: {length} is more than the model's {self.longest} positions")
        if hasattr(self.model_config, "use_cache"):
            self.model_config.use_cache = False  # every pass is a whole sequence


class TextClassification(TokenTask):
    model_class = "AutoModelForSequenceClassification"
    batch_size = 16

    def _rows(self, split: str) -> list[tuple[Any, ...]]:
        """Each row's texts, and then its label or None."""
        texts = [self.data.text] if isinstance(self.data.text, str) else self.data.text
        label = [self.data.label] if self.data.label and self.labelled and split != "calibration" else []
        table = read_table(self.path(split), texts + label)
        labels: Sequence[Any] = [None] * len(table)
        if label:
            labels = read_labels(
                list(table[label[0]]), self.model_config.id2label, lambda i: f"{self.path(split)}, row {table.index[i]}"
            )
        return self.pick(split, list(zip(*(table[name] for name in texts), labels, strict=True)))

    def _encode(self, rows: Sequence[tuple[Any, ...]], **options: Any) -> dict[str, Any]:
        *texts, _ = map(list, zip(*rows, strict=True))
        options = {"max_length": self.data.max_length or self.longest, "truncation": True} | options
        return dict(self.tokenizer(*texts, **options))

    def batches(self, split: str) -> list[dict[str, Any]]:
        rows = self._rows(split)
        if self.tokenizer.pad_token is None:
            self.size = 1
        lengths = [len(ids) for ids in self._encode(rows)["input_ids"]]
        found = []
        # Sorted by length, so that little time goes on padding.
        for chunk in self.chunks([rows[index] for index in np.argsort(lengths, kind="stable")]):
            found.append(self._encode(chunk, padding=self.size > 1, return_tensors="pt"))
            if chunk[0][-1] is not None:
                found[-1]["labels"] = torch.tensor([row[-1] for row in chunk])
        return found

    def example(self) -> dict[str, Any]:
        rows, latency = self._rows("validation"), self.config.latency
        length = latency.sequence_length or int(np.median([len(ids) for ids in self._encode(rows[:500])["input_ids"]]))
        # Real text to the full length, with no padding.
        text = " ".join(islice(cycle(row[0] for row in rows), length))
        return self._encode([(text, None)] * (latency.batch_size or 1), max_length=length, return_tensors="pt")


def _pooled(output: Any, mask: Tensor) -> Tensor:
    return (scored_outputs(output)[0] * mask[..., None]).sum(1) / mask.sum(1, keepdim=True)


class _PooledCosine(Cosine):
    """Between the means of the token embeddings, without the padding."""

    def target(self, batch: Any, float_output: Any) -> Any:
        return batch["attention_mask"], _pooled(float_output, batch["attention_mask"])

    def rows(self, output: Any, target: Any) -> np.ndarray:
        return super().rows(_pooled(output, target[0]), target[1])


class FeatureExtraction(TextClassification):
    model_class = "AutoModel"

    def __init__(self, config: Config) -> None:
        super().__init__(config)
        self.labelled = False

    def metric(self) -> Scoring:
        return _PooledCosine()

    def metric_named(self, name: str) -> str | Scoring:
        return self.metric() if name.lower() == "cosine" else name
