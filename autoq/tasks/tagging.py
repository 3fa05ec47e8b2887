"""Token classification: a tag for each word, from CoNLL columns or a table of lists."""

import warnings
from collections import Counter, defaultdict
from collections.abc import Sequence
from itertools import cycle, islice
from typing import Any

import torch
from torch import nn

from autoq.config import Config
from autoq.errors import InputError
from autoq.measure.metrics.entities import WORDS, Tags
from autoq.measure.metrics.scoring import IGNORED
from autoq.tasks.base import Row, Template
from autoq.tasks.cells import items_in
from autoq.tasks.conll import read_conll
from autoq.tasks.delimited import NoSuchColumn
from autoq.tasks.hub import Checkpoint
from autoq.tasks.signatures import PLACE, TEXT, list_of, record_of
from autoq.tasks.tables import class_names, is_table
from autoq.tasks.tokens import RowTask
from autoq.tasks.words import WordSplitter

# To notice ids in another order: the sentences looked at, the words that a tag needs, and the share that must agree.
_SENTENCES, _ENOUGH_WORDS, _CLEARLY = 128, 8, 0.7


class TokenClassification(RowTask):
    model_class = "AutoModelForTokenClassification"
    endings = ("ForTokenClassification",)
    batch_size = 16
    structured_inputs = structured_labels = True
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
        self._bare_ids: set[str] = set()  # the splits whose tags are numbers that nothing gives names to

    def metric(self) -> str:
        return "entity_f1"

    def _tags(self) -> Tags:
        return Tags([name for _, name in sorted(self.model_config.id2label.items())])

    def _from_conll(self, split: str, labelled: bool) -> list[Row]:
        path = self.path(split)
        if self.columns(split):
            raise InputError(f'{path} is in CoNLL columns, so it has no column "{self.columns(split)[0]}"; use a table')
        names = {name.upper() for name in (*self.model_config.id2label.values(), *(self.data.classes or ()))}
        label = self.data.label if labelled else None
        sentences = read_conll(path, lambda text: text.upper() in names, self.input_columns()[0], label)
        return [Row(f"{path}, the sentence at line {line}", (words,), tags) for line, words, tags in sentences]

    def _from_table(self, split: str, labelled: bool) -> list[Row]:
        path = self.path(split)
        try:
            table = self.table(split, labelled)
        except NoSuchColumn as error:
            advice = ". If it has a word on each line, name it .conll" if path.suffix.lower() == ".tsv" else ""
            raise InputError(f"{error}{advice}") from None
        if labelled:
            self.name_classes(class_names(path, str(self.data.label)))
        return [
            row._replace(
                inputs=(tuple(items_in(row.inputs[0], row.where, r"\s+")),),
                label=items_in(row.label, row.where, r"\s+") if labelled else None,
            )
            for row in table
        ]

    def read(self, split: str) -> list[Row]:
        labelled = self.labelled and split != "calibration"
        rows = (self._from_table if is_table(self.path(split)) else self._from_conll)(split, labelled)
        if empty := [row for row in rows if not row.inputs[0]]:
            raise InputError(f"{empty[0].where}: it has no words")
        if not labelled:
            return rows
        if wrong := [row for row in rows if len(row.label) != len(row.inputs[0])]:
            raise InputError(f"{wrong[0].where}: {len(wrong[0].inputs[0])} words, but {len(wrong[0].label)} tags")
        classes, first = self.classes(split), {tag: row.where for row in reversed(rows) for tag in row.label}
        ids = dict(zip(first, classes.ids([*first], [*first.values()].__getitem__), strict=True))
        if not classes.meanings and all(tag.isdecimal() for tag in first):
            self._bare_ids.add(split)
        return [row._replace(label=[ids[tag] for tag in row.label]) for row in rows]

    @torch.no_grad()
    def _check_order(self, model: nn.Module, split: str) -> None:
        """Data sets and models number the same tags differently. The model then gives each tag one other."""
        rows, answers = self.rows(split), defaultdict[int, Counter[int]](Counter)
        for chunk in self.chunks(sorted(rows[:: len(rows) // _SENTENCES + 1], key=self.length)):
            inputs, firsts = self._encode(chunk)
            for row, places, ids in zip(chunk, firsts, model(**inputs).logits.argmax(-1).tolist(), strict=True):
                for word, place in places.items():
                    answers[row.label[word]][ids[place]] += 1
        usual = {
            label: answer
            for label, counts in answers.items()
            for answer, count in counts.items()
            if counts.total() >= _ENOUGH_WORDS and count >= _CLEARLY * counts.total()
        }
        kinds, names, takers = self._tags().kinds, self.model_config.id2label, Counter(usual.values())
        moved = [
            (label, answer) for label, answer in usual.items() if kinds[label] != kinds[answer] and takers[answer] == 1
        ]
        if len(moved) >= 2:
            label, answer = moved[0]
            raise InputError(
                f"{self.path(split)}: its label ids seem to be in another order than the model's. The words with the "
                f"id {label} ({names[label]}) are tagged {names[answer]}. List the tag of each id in data.classes"
            )

    def adapt_to(self, model: nn.Module) -> None:
        super().adapt_to(model)
        for split in sorted(self._bare_ids, reverse=True):
            self._check_order(model, split)
        self.conventions = WordSplitter.like(
            word for row in self.rows("validation") for word in row.inputs[0]
        )._asdict()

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
        text = row.inputs[0]
        if not (words := WordSplitter(**self.conventions).spans(text)):
            return []
        row = row._replace(inputs=([text[start:end] for start, end in words],))
        inputs, (firsts,) = self._encode([row])
        if self._is_cut(inputs, row, firsts):
            raise InputError(f"{row.where}: the text is longer than {self.cut['max_length']} tokens; split it")
        ids, read = model(**inputs).logits[0].argmax(-1).tolist(), sorted(firsts)  # a word may have no token
        entities = self._tags().entities([ids[firsts[word]] for word in read])
        spans = [(kind, words[read[first]][0], words[read[last]][1]) for kind, first, last in entities]
        return [{"label": kind, "text": text[start:end], "start": start, "end": end} for kind, start, end in spans]

    def answer(self, model: Any, rows: Sequence[Row]) -> list[Any]:
        return [self._entities(model, row) for row in rows]
