"""Extractive question answering, scored as SQuAD is."""

import re
import string
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch

from autoq.errors import InputError, one_line
from autoq.measure.metrics.scoring import Scoring
from autoq.measure.metrics.writing import words_of
from autoq.models.batches import OWN, PARTS, ROWS, column
from autoq.tasks.base import Row, Template, as_key
from autoq.tasks.cells import structure_in
from autoq.tasks.signatures import PLACE, TEXT, named
from autoq.tasks.tables import json_in
from autoq.tasks.tokens import RowTask

_QUESTIONS = OWN + "questions"
_PUNCTUATION = f"[{re.escape(string.punctuation)}、。〈-】！（），：；？]"
_WINDOW, _OVERLAP, _LONGEST_ANSWER = 384, 128, 30  # in tokens, as SQuAD models are usually run


class _Question(NamedTuple):
    context: str
    windows: list[int]  # their places in the batch
    spans: list[np.ndarray]  # for each window's tokens, their characters in the context; -1 outside it
    answers: tuple[str, ...] | None


def _words(text: str) -> list[str]:
    """As SQuAD's script has them. A character of a script without spaces is a word, as in MLQA's."""
    bare = re.sub(_PUNCTUATION, "", text.lower())
    return words_of(re.sub(r"\b(?:a|an|the)\b", " ", bare))


def overlap(found: str, wanted: str) -> float:
    """The F1 of their words."""
    mine, theirs = Counter(_words(found)), Counter(_words(wanted))
    return 2 * (mine & theirs).total() / (mine.total() + theirs.total()) if mine or theirs else 1.0


def _best(output: Any, question: _Question, may_abstain: bool) -> dict[str, Any]:
    """The span with the highest start and end logits, in any window."""
    found, nothing = (-np.inf, 0, 0), np.inf
    for window, spans in zip(question.windows, question.spans, strict=True):
        start, end = (output[name][window, : len(spans)].double().numpy() for name in ("start_logits", "end_logits"))
        inside, places = spans[:, 0] >= 0, np.arange(len(spans))
        apart = places - places[:, None]
        scores = np.where(
            np.outer(inside, inside) & (apart >= 0) & (apart < _LONGEST_ANSWER), start[:, None] + end, -np.inf
        )
        first, last = np.unravel_index(scores.argmax(), scores.shape)
        found = max(found, (scores[first, last], int(spans[first, 0]), int(spans[last, 1])))
        nothing = min(nothing, start[0] + end[0])
    _, start, end = (0, 0, 0) if may_abstain and nothing > found[0] else found
    return {"answer": question.context[start:end], "start": start, "end": end}


class _AnswerF1(Scoring):
    name = "answer_f1"
    needs_labels = False
    exponent = 0.5
    bounds = (0.0, 1.0)

    def __init__(self, task: "QuestionAnswering") -> None:
        self._task = task

    def _answer(self, output: Any, question: _Question) -> str:
        return _best(output, question, self._task.data.unanswerable)["answer"]

    def target(self, batch: Any, float_output: Any) -> Any:
        return column(
            own._replace(answers=own.answers or (self._answer(float_output, own),)) for own in batch[_QUESTIONS]
        )

    def rows(self, output: Any, target: Any) -> np.ndarray:
        pairs = [(self._answer(output, own), own.answers) for own in target]
        return np.array([(max(overlap(found, own) for own in wanted), 1.0) for found, wanted in pairs])

    def judged(self, target: Any) -> int:
        return 2


def _answers(given: Any, where: str) -> tuple[str, ...]:
    """A text, a list of them, or SQuAD's own forms. None at all is the empty answer."""
    items = given.get("text") if isinstance(given, dict) else given
    items = items if isinstance(items, list) else [items]
    texts = [item.get("text") if isinstance(item, dict) else item for item in items]
    if not all(isinstance(text, str | int | float) for text in texts):
        raise InputError(f'{where}: expected an answer, a list of them, or "text" that has them, found {given!r:.60}')
    return tuple(map(str, texts)) or ("",)


def _squad_questions(path: Path) -> list[dict[str, Any]] | None:
    """Each with the keys of its paragraph and article. None if the file is a table."""
    whole = json_in(path) if path.suffix.lower() == ".json" else None
    articles = whole.get("data") if isinstance(whole, dict) else None
    if not isinstance(articles, list) or not any(isinstance(item, dict) and "paragraphs" in item for item in articles):
        return None
    try:
        paragraphs = [article | paragraph for article in articles for paragraph in article["paragraphs"]]
        return [paragraph | question for paragraph in paragraphs for question in paragraph["qas"]]
    except (KeyError, TypeError) as error:
        cause = f"it has no {error}" if isinstance(error, KeyError) else one_line(error)
        raise InputError(f"{path} is not in SQuAD's format ({cause})") from None


class QuestionAnswering(RowTask):
    model_class = "AutoModelForQuestionAnswering"
    endings = ("ForQuestionAnswering",)
    batch_size = 8
    structured_labels = True
    answer_columns = named(answer=TEXT, start=PLACE, end=PLACE)
    texts = "two columns, such as [question, context]"
    grouped = True  # by context
    template = Template(
        "text: [question, context]  # for a table\nlabel: label  # the answer or answers; null if you have none",
        suffix=".json",
        kinds="SQuAD JSON, or tables",
    )

    def input_columns(self) -> list[str]:
        files = [self.path(name) for name in self.splits() if getattr(self.data, name)]
        needs_no_names = isinstance(self.data.text, str) and all(file.suffix.lower() == ".json" for file in files)
        return ["question", "context"] if needs_no_names else super().input_columns()

    def metric(self) -> str:
        return "answer_f1"

    def own_metrics(self) -> dict[str, Scoring]:
        return {"answer_f1": _AnswerF1(self)}

    def _from_squad(self, split: str, question: dict[str, Any], where: str, labelled: bool) -> Row:
        for key in "question", "context":
            if not isinstance(question.get(key), str) or not question[key].strip():
                raise InputError(f'{where}: "{key}" is empty, or no text')
        for key in self.columns(split):
            if question.get(key) is None:
                raise InputError(f'{where}: "{key}" is empty')
        return Row(
            where,
            (question["question"].strip(), question["context"]),
            _answers(question.get("answers"), where) if labelled else None,
            {name: as_key(question[name]) for name in self.columns(split)},
        )

    def _from_table(self, row: Row) -> Row:
        if row.label is None:
            return row
        listed = structure_in(row.label, row.where)
        return row._replace(label=_answers(row.label if listed is None else listed, row.where))

    def read(self, split: str) -> list[Row]:
        path, labelled = self.path(split), self.labelled and split != "calibration"
        if (questions := _squad_questions(path)) is None:
            rows = [*map(self._from_table, self.table(split, labelled, blank_labels=True))]
        else:
            rows = [
                self._from_squad(split, question, f"{path}, question {number}", labelled)
                for number, question in enumerate(questions, 1)
            ]
        if not rows:
            raise InputError(f"{self.path(split)} has no questions")
        if not self.data.unanswerable and (blank := [row for row in rows if row.label == ("",)]):
            raise InputError(f"{blank[0].where} has no answer; if the model can say so, set data.unanswerable")
        return rows

    def group_of(self, row: Row) -> str:
        return row.columns[self.data.group] if self.data.group else row.inputs[1]

    def _encode(self, rows: Sequence[Row]) -> tuple[dict[str, Any], list[_Question]]:
        """A long context is read in windows that overlap."""
        window = self.data.max_length or min(max(_WINDOW, self.config.latency.sequence_length or 0), self.longest)
        questions, contexts = ([row.inputs[side] for row in rows] for side in (0, 1))
        overlapping = min(_OVERLAP, window // 3)
        for row, ids in zip(rows, self.tokenizer(questions, verbose=False)["input_ids"], strict=True):
            if len(ids) + overlapping + 3 >= window:
                raise InputError(f"{row.where}: the question leaves no room in a window of {window} tokens")
        options = {"max_length": window, "stride": overlapping, "truncation": "only_second", "padding_side": "right"}
        found = self.tokenizer(
            questions, contexts, **options, padding=True, return_overflowing_tokens=True, return_offsets_mapping=True
        )
        owners, spans = found.pop("overflow_to_sample_mapping"), np.array(found.pop("offset_mapping"))
        spans[np.array([[side != 1 for side in found.sequence_ids(own)] for own in range(len(owners))])] = -1
        windows = [[place for place, owner in enumerate(owners) if owner == own] for own in range(len(rows))]
        asked = [
            _Question(row.inputs[1], own, [*spans[own]], row.label) for row, own in zip(rows, windows, strict=True)
        ]
        return {name: torch.tensor(own) for name, own in found.items()}, asked

    def inputs(self, rows: Sequence[Row]) -> dict[str, Any]:
        return self._encode(rows)[0]

    def batch(self, rows: Sequence[Row], split: str) -> dict[str, Any]:
        inputs, questions = self._encode(rows)
        return {PARTS: [inputs], ROWS: column(repr(row.inputs) for row in rows), _QUESTIONS: column(questions)}

    def answer(self, model: Any, rows: Sequence[Row]) -> list[Any]:
        found = []
        for inputs, questions in map(self._encode, self.chunks(rows)):
            output = model(**inputs)
            found += [_best(output, own, self.data.unanswerable) for own in questions]
        return found
