"""Token classification: a tag for each word, from CoNLL columns or a table of lists."""

import re
import warnings
from collections.abc import Sequence
from itertools import cycle, groupby, islice
from typing import Any

import torch

from autoq.config import Config
from autoq.errors import InputError, require
from autoq.measure.metrics.entities import WORDS, tags_of
from autoq.measure.metrics.scoring import IGNORED
from autoq.tasks.base import Row, Template
from autoq.tasks.hub import Checkpoint
from autoq.tasks.labels import read_labels
from autoq.tasks.signatures import PLACE, TEXT, list_of, record_of
from autoq.tasks.tables import as_list, is_table, read_text
from autoq.tasks.tokens import RowTask


def _items(cell: str) -> tuple[str, ...]:
    return tuple(map(str, found if isinstance(found := as_list(cell), list) else cell.split()))


class TokenClassification(RowTask):
    model_class = "AutoModelForTokenClassification"
    endings = ("ForTokenClassification",)
    batch_size = 16
    answer_columns = (list_of(record_of(label=TEXT, text=TEXT, start=PLACE, end=PLACE)),)
    template = Template(
        "text: tokens  # a table's column of word lists\nlabel: tags  # and of tag lists; null if you have none",
        suffix=".conll",
        kinds="CoNLL columns, or tables",
    )

    def __init__(self, config: Config, checkpoint: Checkpoint) -> None:
        super().__init__(config, checkpoint)
        if getattr(self.tokenizer, "add_prefix_space", True) is False:  # each word must begin as it would in a text
            self.processor = self.tokenizer = checkpoint.processor("AutoTokenizer", add_prefix_space=True)
        self.tokenizer.padding_side = "right"

    def metric(self) -> str:
        return "entity_f1"

    def _conll(self, split: str, labelled: bool) -> list[Row]:
        """A line has a word first and its tag last, and an empty line ends a sentence."""
        path, rows = self.path(split), []
        if self.columns(split):
            raise InputError(f'{path} is in CoNLL columns, so it has no column "{self.columns(split)[0]}"; use a table')
        lines = [(number, line.split()) for number, line in enumerate(read_text(path).split("\n"), 1)]
        for filled, run in groupby(lines, lambda line: bool(line[1]) and line[1][0] != "-DOCSTART-"):
            # A comment begins with "# ", as does the line of the word "#", which ends in a tag.
            own = [(n, cells) for n, cells in run if filled and (cells[0] != "#" or self._is_tag(cells[-1]))]
            if labelled and (short := [number for number, cells in own if len(cells) < 2]):
                raise InputError(f"{path}, line {short[0]}: the word has no tag")
            if own:
                words, tags = zip(*((cells[0], cells[-1]) for _, cells in own), strict=True)
                rows.append(Row(f"{path}, the sentence at line {own[0][0]}", (words,), tags if labelled else None))
        if not rows:
            raise InputError(f"{path} has no sentences")
        return rows

    def _is_tag(self, text: str) -> bool:
        return text.upper() in map(str.upper, self.model_config.id2label.values())

    def read(self, split: str) -> list[Row]:
        labelled = self.labelled and split != "calibration"
        if is_table(self.path(split)):
            table = self.table(split, labelled)
            rows = [
                own._replace(inputs=(_items(own.inputs[0]),), label=own.label and _items(own.label)) for own in table
            ]
        else:
            rows = self._conll(split, labelled)
        if not labelled:
            return rows
        if wrong := [row for row in rows if len(row.label) != len(row.inputs[0]) or not row.label]:
            raise InputError(f"{wrong[0].where}: {len(wrong[0].inputs[0])} words, but {len(wrong[0].label)} tags")
        first = {tag: row.where for row in reversed(rows) for tag in row.label}
        ids = read_labels([*first], self.model_config.id2label, [*first.values()].__getitem__)
        known = dict(zip(first, ids, strict=True))
        return [row._replace(label=[known[tag] for tag in row.label]) for row in rows]

    def length(self, row: Row) -> Any:
        return sum(map(len, row.inputs[0]))

    def text_of(self, row: Row) -> str:
        return " ".join(row.inputs[0])

    def lengthened(self, row: Row, words: int) -> Row:
        return row._replace(inputs=(tuple(islice(cycle(row.inputs[0]), words)),))

    def _encode(self, rows: Sequence[Row]) -> tuple[dict[str, Any], list[dict[int, int]]]:
        """Also the place of each word's first token."""
        words = [list(row.inputs[0]) for row in rows]
        found = self.tokenizer(words, is_split_into_words=True, padding=len(rows) > 1, return_tensors="pt", **self.cut)
        owners = [reversed([*enumerate(found.word_ids(row))]) for row in range(len(rows))]
        return dict(found), [{word: place for place, word in own if word is not None} for own in owners]

    def inputs(self, rows: Sequence[Row]) -> dict[str, Any]:
        return self._encode(rows)[0]

    def _is_cut(self, inputs: dict[str, Any], row: Row, firsts: dict[int, int]) -> bool:
        return inputs["input_ids"].shape[1] == self.cut["max_length"] and len(row.inputs[0]) - 1 not in firsts

    def batch(self, rows: Sequence[Row], split: str) -> dict[str, Any]:
        inputs, firsts = self._encode(rows)
        labels = torch.full_like(inputs["input_ids"], IGNORED)
        for own, row, places in zip(labels, rows, firsts, strict=True):
            own[[*places.values()]] = torch.tensor([row.label[word] if row.label else 0 for word in places]).long()
            if self._is_cut(inputs, row, places) and split != "calibration":
                warnings.warn(f"{split}: words past token {self.cut['max_length']} are not judged", stacklevel=2)
        return inputs | ({WORDS: labels != IGNORED} if rows[0].label is None else {"labels": labels})

    def _entities(self, model: Any, row: Row) -> list[dict[str, Any]]:
        words = [*re.finditer(r"\w+|[^\w\s]", row.inputs[0])]
        if not words:
            return []
        inputs, (firsts,) = self._encode([own := row._replace(inputs=([word[0] for word in words],))])
        if self._is_cut(inputs, own, firsts):
            raise InputError(f"{row.where}: the text is longer than {self.cut['max_length']} tokens; split it")
        ids, names = (
            model(**inputs).logits[0].argmax(-1).tolist(),
            tags_of(name for _, name in sorted(self.model_config.id2label.items())),
        )
        tags = [names[ids[firsts[word]]] if word in firsts else "O" for word in range(len(words))]
        found = require("seqeval.metrics.sequence_labeling", "tasks").get_entities(tags)
        spans = [(kind, words[first].start(), words[last].end()) for kind, first, last in found]
        return [
            {"label": kind, "text": row.inputs[0][start:end], "start": start, "end": end} for kind, start, end in spans
        ]

    def answer(self, model: Any, rows: Sequence[Row]) -> list[Any]:
        return [self._entities(model, row) for row in rows]
