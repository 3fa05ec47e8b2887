"""What the tasks on text have in common."""

import random
from abc import abstractmethod
from collections.abc import Iterator, Sequence
from itertools import cycle, islice
from typing import Any, ClassVar

from torch import Tensor, nn

from autoq.config import Config
from autoq.errors import InputError
from autoq.models.batches import OWN
from autoq.tasks.base import Row, Task, columns_of
from autoq.tasks.hub import Checkpoint

GROUP = OWN + "group"


class TokenTask(Task):
    processor_class: ClassVar[str] = "AutoTokenizer"

    def __init__(self, config: Config, checkpoint: Checkpoint) -> None:
        super().__init__(config, checkpoint)
        self.processor = checkpoint.processor(self.processor_class)
        self.tokenizer = getattr(self.processor, "tokenizer", self.processor)
        self.longest = int(min(self.tokenizer.model_max_length, checkpoint.positions))
        self._check_lengths()

    @property
    def cut(self) -> dict[str, Any]:
        """The tokenizer's options for a text that is too long."""
        return {"max_length": min(self.data.max_length or self.longest, self.longest), "truncation": True}

    def _check_lengths(self) -> None:
        latency = self.config.latency
        generated = 0 if self.model_config.is_encoder_decoder else latency.new_tokens or 0
        for key, length in (
            ("data.max_length", self.data.max_length),
            ("latency.sequence_length", latency.sequence_length),
            ("latency.prompt_tokens with new_tokens", latency.prompt_tokens and latency.prompt_tokens + generated),
        ):
            if length and length > self.longest:
                raise InputError(f"{key}: {length} is more than the model's {self.longest} positions")

    def adapt_to(self, model: nn.Module) -> None:
        """RoBERTa and its kin count positions from after the padding's, so they have fewer than their config says."""
        tables = [part for name, part in model.named_modules() if name.endswith("position_embeddings")]
        usable = [t.num_embeddings - t.padding_idx - 1 for t in tables if getattr(t, "padding_idx", None) is not None]
        if (longest := min([self.longest, *usable])) < self.longest:
            self.longest = self.tokenizer.model_max_length = longest
        self._check_lengths()

    def check_tokens(self, ids: Sequence[int], split: str) -> None:
        """transformers makes up a tokenizer with no vocabulary for a checkpoint that has no tokenizer files."""
        special = set(self.tokenizer.all_special_ids)
        unknown, known = ids.count(self.tokenizer.unk_token_id), sum(token not in special for token in ids)
        if unknown > known or not known:
            raise InputError(
                f'model.huggingface: the tokenizer of "{self.checkpoint.name}" does not know most of the text '
                f"in {self.path(split)}. Are its tokenizer files missing?"
            )


class RowTask(TokenTask):
    """One that makes its batches from a list of rows, and halves the validation rows itself if it must."""

    texts: ClassVar[str] = "one column"  # what data.text names
    grouped: ClassVar[bool] = False  # by `group_of`, unless the config names a group

    def __init__(self, config: Config, checkpoint: Checkpoint) -> None:
        super().__init__(config, checkpoint)
        if len(self.input_columns()) != (1 if self.texts == RowTask.texts else 2):
            raise InputError(f"data.text: {self.data.task} takes {self.texts}")
        self.group = self.data.group or (GROUP if self.grouped else None)
        self._read: dict[str, list[Row]] = {}

    @abstractmethod
    def read(self, split: str) -> list[Row]:
        """All rows of the split's file."""

    def picked(self, split: str) -> list[Row]:
        return self.pick(split, self.read(split))

    @abstractmethod
    def inputs(self, rows: Sequence[Row]) -> dict[str, Any]:
        """What the model is given for a request of these rows."""

    @abstractmethod
    def batch(self, rows: Sequence[Row], split: str) -> dict[str, Any]:
        """With all that the metric needs."""

    def group_of(self, row: Row) -> str:
        return row.columns[self.data.group] if self.data.group else repr(row.inputs)

    def length(self, row: Row) -> Any:
        """Rows are batched in this order, so that little time goes on padding."""
        return sum(map(len, row.inputs))

    def text_of(self, row: Row) -> str:
        return " ".join(row.inputs)

    def splits(self) -> list[str]:
        return ["calibration", "validation", "holdout"]

    def rows(self, split: str) -> list[Row]:
        if split != "calibration" and self.data.holdout is None and split not in self._read:
            rows = self.picked("validation")
            if len(groups := sorted({*map(self.group_of, rows)})) < 2:
                raise InputError("validation: its rows are all of one group, so it cannot be split; give a holdout")
            first = set(random.Random(0).sample(groups, len(groups) // 2))
            for name in "validation", "holdout":
                self._read[name] = [row for row in rows if (self.group_of(row) in first) == (name == "validation")]
        if split not in self._read:
            self._read[split] = self.picked(split)
        return self._read[split]

    def batches(self, split: str) -> Iterator[dict[str, Any]]:
        rows = self.rows(split)
        if texts := [text for row in rows[:200] if (text := self.text_of(row))]:
            ids = self.tokenizer(texts, verbose=False)["input_ids"]
            self.check_tokens(
                [token for own in ids for token in own], split if getattr(self.data, split) else "validation"
            )
        for own in self.chunks(sorted(rows, key=self.length)):
            groups = {GROUP: [*map(self.group_of, own)]} if self.group == GROUP else {}
            yield self.batch(own, split) | columns_of(own) | groups

    def lengthened(self, row: Row, words: int) -> Row:
        return row._replace(inputs=(*row.inputs[:-1], " ".join(islice(cycle(row.inputs[-1].split()), words))))

    def example(self) -> dict[str, Any]:
        rows, latency = sorted(self.rows("validation"), key=self.length), self.config.latency
        count, middle = latency.batch_size or 1, rows[len(rows) // 2]
        if not (length := latency.sequence_length):
            return self.inputs([middle] * count)
        found = self.inputs([self.lengthened(middle, length)])  # real text to the full length, with no padding
        if found["input_ids"].shape[1] < length:
            raise InputError(f"latency.sequence_length: texts are cut at {found['input_ids'].shape[1]} tokens")
        return {
            name: own[:1, : None if name == "labels" else length].repeat(count, 1) if isinstance(own, Tensor) else own
            for name, own in found.items()
        }

    def sample(self, count: int) -> list[dict[str, Any]]:
        return [*map(self.inputs, self.drawn(self.rows("validation"), count))]
