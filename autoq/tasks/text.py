"""Text classification, and label-free tuning of text embeddings."""

from collections.abc import Sequence
from itertools import cycle, islice
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from autoq.config import Config
from autoq.errors import InputError
from autoq.measure.continuous import Cosine
from autoq.measure.outputs import scored_outputs
from autoq.measure.scoring import Scoring
from autoq.quant.batches import relative_error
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
        self._check_lengths()

    def _check_lengths(self) -> None:
        for key, length in (
            ("data.max_length", self.data.max_length),
            ("latency.sequence_length", self.config.latency.sequence_length),
        ):
            if length and length > self.longest:
                raise InputError(f"{key}: {length} is more than the model's {self.longest} positions")

    def adapt_to(self, model: nn.Module) -> bool:
        """RoBERTa and its kin count positions from after the padding's, so they have fewer than their config says."""
        tables = [part for name, part in model.named_modules() if name.endswith("position_embeddings")]
        usable = [t.num_embeddings - t.padding_idx - 1 for t in tables if getattr(t, "padding_idx", None) is not None]
        before, self.longest = self.longest, min([self.longest, *usable])
        self._check_lengths()
        return self.longest < before

    def check_tokens(self, ids: Sequence[int], split: str) -> None:
        """transformers makes up a tokenizer with no vocabulary for a checkpoint that has no tokenizer files."""
        special = set(self.tokenizer.all_special_ids)
        unknown, known = ids.count(self.tokenizer.unk_token_id), sum(token not in special for token in ids)
        if unknown > known or not known:
            raise InputError(
                f'model.huggingface: the tokenizer of "{self.config.model.huggingface}" does not know most of the text '
                f"in {self.path(split)}. Are its tokenizer files missing?"
            )


class _Row(NamedTuple):
    texts: tuple[str, ...]
    label: Any
    columns: dict[str, str]


class TextClassification(TokenTask):
    model_class = "AutoModelForSequenceClassification"
    batch_size = 16

    def __init__(self, config: Config) -> None:
        super().__init__(config)
        self.pads = self.tokenizer.pad_token is not None

    @torch.no_grad()
    def _padding_is_harmless(self, model: nn.Module) -> bool:
        words = self._rows("validation")[0].texts[0]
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

    def adapt_to(self, model: nn.Module) -> bool:
        """A row must score as it would alone: with padding on the tokenizer's side, on the other, or with none."""
        changed = super().adapt_to(model)
        if not self.pads or self._padding_is_harmless(model):
            return changed
        self.tokenizer.padding_side = "left" if self.tokenizer.padding_side == "right" else "right"
        self.pads = self._padding_is_harmless(model)
        return True

    def _rows(self, split: str) -> list[_Row]:
        texts = [self.data.text] if isinstance(self.data.text, str) else self.data.text
        label = [self.data.label] if self.data.label and self.labelled and split != "calibration" else []
        table = read_table(self.path(split), texts + label + self.columns(split))
        labels: Sequence[Any] = [None] * len(table)
        if label:
            labels = read_labels(
                list(table[label[0]]), self.model_config.id2label, lambda i: f"{self.path(split)}, row {table.index[i]}"
            )
        others = table[self.columns(split)].to_dict("records") or [{}] * len(table)
        return self.pick(split, list(map(_Row, zip(*(table[name] for name in texts), strict=True), labels, others)))

    def _encode(self, rows: Sequence[_Row], **options: Any) -> dict[str, Any]:
        options = {"max_length": self.data.max_length or self.longest, "truncation": True} | options
        return dict(self.tokenizer(*map(list, zip(*(row.texts for row in rows), strict=True)), **options))

    def batches(self, split: str) -> list[dict[str, Any]]:
        rows = self._rows(split)
        if not self.pads:
            self.size = 1
        ids = self._encode(rows)["input_ids"]
        self.check_tokens([token for own in ids[:1000] for token in own], split)
        found = []
        # Sorted by length, so that little time goes on padding.
        for chunk in self.chunks([rows[index] for index in np.argsort(list(map(len, ids)), kind="stable")]):
            found.append(self._encode(chunk, padding=self.size > 1, return_tensors="pt"))
            found[-1] |= {name: [row.columns[name] for row in chunk] for name in self.columns(split)}
            if chunk[0].label is not None:
                found[-1]["labels"] = torch.tensor([row.label for row in chunk])
        return found

    def example(self) -> dict[str, Any]:
        rows, latency = self._rows("validation"), self.config.latency
        length = latency.sequence_length or int(np.median([len(ids) for ids in self._encode(rows[:500])["input_ids"]]))
        # Real text to the full length, with no padding.
        text = " ".join(islice(cycle(row.texts[0] for row in rows), length))
        return self._encode(
            [_Row((text,), None, {})] * (latency.batch_size or 1), max_length=length, return_tensors="pt"
        )

    def sample(self) -> list[dict[str, Any]]:
        if (self.config.latency.batch_size or 1) > 1 and not self.pads:
            raise InputError(
                "latency.batch_size: padding changes this model's answers, or it has none, so rows cannot share a batch"
            )
        return [
            self._encode(rows, padding=len(rows) > 1, return_tensors="pt")
            for rows in self.drawn(self._rows("validation"))
        ]


def _pooled(output: Any, mask: Tensor) -> Tensor:
    return (scored_outputs(output)[0] * mask[..., None]).sum(1) / mask.sum(1, keepdim=True)


class _PooledCosine(Cosine):
    """Between the means of the token embeddings, without the padding."""

    def target(self, batch: Any, float_output: Any) -> Any:
        return batch["attention_mask"], _pooled(float_output, batch["attention_mask"])

    def rows(self, output: Any, target: Any) -> np.ndarray:
        return super().rows(_pooled(output, target[0]), [target[1]])

    def judged(self, target: Any) -> int:
        return len(self.head.outputs)  # a pooler's output is no part of the embedding


class FeatureExtraction(TextClassification):
    model_class = "AutoModel"

    def __init__(self, config: Config) -> None:
        super().__init__(config)
        self.labelled = False

    def metric(self) -> Scoring:
        return _PooledCosine()

    def metric_named(self, name: str) -> str | Scoring:
        return self.metric() if name.lower() == "cosine" else name
