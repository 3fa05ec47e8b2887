"""Reads CoNLL columns: a word on each line, and an empty line after each sentence."""

import re
from collections import Counter
from collections.abc import Callable, Sequence
from itertools import groupby, pairwise
from pathlib import Path
from typing import NamedTuple

from autoq.errors import InputError
from autoq.tasks.delimited import read_text

_NUMBER = re.compile(r"\d+")
_NO_WORD = re.compile(r"\d+[-.]\d+")  # CoNLL-U's ids of a contraction, whose words follow it, and of an elided word
_LAST = -1


class _Line(NamedTuple):
    number: int
    cells: list[str]


class Sentence(NamedTuple):
    line: int
    words: tuple[str, ...]
    tags: tuple[str, ...] | None


def _blocks(text: str) -> list[list[_Line]]:
    """With tabs between the columns, a word may hold spaces."""
    lines = [line.rstrip(" \t") for line in text.split("\n")]
    ordinary = [line for line in lines if line and not line.startswith(("#", "-DOCSTART-"))]
    tabbed = all("\t" in line for line in ordinary)
    cut = [
        [cell.strip(" ") for cell in re.split("\t+", line)] if tabbed else re.split("[ \t]+", line.lstrip(" \t"))
        for line in lines
    ]
    numbered = [_Line(number, cells) for number, cells in enumerate(cut, 1)]
    runs = groupby(numbered, lambda line: any(line.cells) and not line.cells[0].startswith("-DOCSTART-"))
    return [list(run) for filled, run in runs if filled]


def _without_comments(blocks: list[list[_Line]], is_tag: Callable[[str], bool]) -> list[list[_Line]]:
    """A comment begins with #, but so does the line of a hashtag, which has the shape of the other lines."""
    ordinary = [line.cells for block in blocks for line in block if not line.cells[0].startswith("#")]
    if not ordinary:
        return []
    [(width, _)] = Counter(map(len, ordinary)).most_common(1)
    endings = {cells[-1] for cells in ordinary}

    def is_comment(cells: list[str], leads: bool) -> bool:
        if not (cells[0] == "#" or cells[0].startswith("# ") or (leads and cells[0].startswith("#"))):
            return False
        ends_as_a_word = width == 1 or cells[-1] in endings or is_tag(cells[-1])
        return len(cells) != width or "=" in cells or not ends_as_a_word

    sentences = []
    for block in blocks:
        kept: list[_Line] = []
        for line in block:
            if not is_comment(line.cells, leads=not kept):
                kept.append(line)
        sentences.append(kept)
    return [sentence for sentence in sentences if sentence]


def _without_contractions(sentences: list[list[_Line]]) -> list[list[_Line]]:
    ids = [line.cells[0] for sentence in sentences for line in sentence]
    if not all(_NUMBER.fullmatch(text) or _NO_WORD.fullmatch(text) for text in ids):
        return sentences
    kept = [[line for line in sentence if not _NO_WORD.fullmatch(line.cells[0])] for sentence in sentences]
    return kept if all(kept) else sentences


class _Columns:
    def __init__(self, path: Path, sentences: list[list[_Line]], is_tag: Callable[[str], bool]) -> None:
        self._path, self._sentences, self._is_tag = path, sentences, is_tag
        self._width = min(len(sentence[0].cells) for sentence in sentences)

    def _cells(self, column: int) -> list[str]:
        return [line.cells[column] for sentence in self._sentences for line in sentence]

    def _share_of_tags(self, column: int) -> float:
        counts = Counter(self._cells(column))
        return sum(count for text, count in counts.items() if self._is_tag(text)) / counts.total()

    def _holds_numbers(self, column: int) -> bool:
        return all(map(_NUMBER.fullmatch, self._cells(column)))

    def _counts_words(self, column: int) -> bool:
        steps = [pair for sentence in self._sentences for pair in pairwise(line.cells[column] for line in sentence)]
        return self._holds_numbers(column) and bool(steps) and all(int(b) == int(a) + 1 for a, b in steps)

    def _names_sentences(self, column: int) -> bool:
        """It is the same on all lines of a sentence, as the id of a sentence or a document is."""
        longer = [sentence for sentence in self._sentences if len(sentence) > 1]
        return bool(longer) and all(len({line.cells[column] for line in sentence}) == 1 for sentence in longer)

    def chosen(self, key: str, name: str) -> int | None:
        """The config may give a column's number."""
        if not name.isdecimal():
            return None
        if not 1 <= int(name) <= self._width:
            raise InputError(f"{key}: {self._path} has the columns 1 to {self._width}, and no column {name}")
        return int(name) - 1

    def of_words(self) -> int:
        """The first with neither numbers, ids nor tags. OntoNotes names the document before it numbers the word."""
        start = next((column for column in range(min(3, self._width - 1)) if self._counts_words(column)), 0)
        fitting = (
            column
            for column in range(start, self._width)
            if not (self._holds_numbers(column) or self._names_sentences(column)) and self._share_of_tags(column) < 1
        )
        return next(fitting, start + 1 if self._width > start + 2 and self._counts_words(start) else 0)

    def of_tags(self, words: int) -> int:
        """The one that holds the model's tags; else the last, where ids would be."""
        candidates = {column: self._share_of_tags(column) for column in range(self._width) if column != words}
        if not candidates or (candidates.keys() == {0} and self._holds_numbers(0)):
            raise InputError(f"{self._path}, line {self._sentences[0][0].number}: the word has no tag")
        best = [column for column, share in candidates.items() if share == max(candidates.values())]
        if candidates[best[0]] <= 0.5:
            return _LAST
        if len({tuple(self._cells(column)) for column in best}) > 1:
            numbers = [column + 1 for column in best]
            raise InputError(f"{self._path}: the columns {numbers} all hold tags; set data.label to the right number")
        return _LAST if best[-1] == self._width - 1 else best[-1]


def read_conll(path: Path, is_tag: Callable[[str], bool], text: str, label: str | None) -> Sequence[Sentence]:
    """`text` and `label` are the config's, which may be columns' numbers. With no `label`, no tags are read."""
    sentences = _without_contractions(_without_comments(_blocks(read_text(path)), is_tag))
    if not sentences:
        raise InputError(f"{path} has no sentences")
    for sentence in sentences:
        [(usual, _)] = Counter(len(line.cells) for line in sentence).most_common(1)
        for number, cells in sentence:
            if len(cells) != usual:
                raise InputError(f"{path}, line {number}: it has {len(cells)} columns, and its sentence {usual}")
        if label is not None and usual == 1:
            raise InputError(f"{path}, line {sentence[0].number}: the word has no tag")
    columns = _Columns(path, sentences, is_tag)
    words = columns.chosen("data.text", text)
    words = columns.of_words() if words is None else words
    tags = None if label is None else columns.chosen("data.label", label)
    tags = columns.of_tags(words) if tags is None and label is not None else tags
    return [
        Sentence(
            sentence[0].number,
            tuple(line.cells[words] for line in sentence),
            None if tags is None else tuple(line.cells[tags] for line in sentence),
        )
        for sentence in sentences
    ]
