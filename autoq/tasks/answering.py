"""Extractive question answering, scored as SQuAD is."""

import json
import re
import string
from collections import Counter
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from autoq.errors import InputError, one_line
from autoq.measure.metrics.scoring import Scoring
from autoq.models.batches import OWN, PARTS, ROWS, column
from autoq.tasks.base import Row, Template
from autoq.tasks.signatures import PLACE, TEXT, named
from autoq.tasks.tables import as_list, read_text
from autoq.tasks.tokens import RowTask

_QUESTIONS = OWN + "questions"
_WINDOW, _OVERLAP, _LONGEST_ANSWER = 384, 128, 30  # in tokens, as SQuAD models are usually run


class _Question(NamedTuple):
    context: str
    windows: list[int]  # their places in the batch
    spans: list[np.ndarray]  # for each window's tokens, their characters in the context; -1 outside it
    answers: tuple[str, ...] | None


def _words(text: str) -> list[str]:
    bare = text.lower().translate(str.maketrans("", "", string.punctuation))
    return re.sub(r"\b(?:a|an|the)\b", " ", bare).split()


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


def _answers(given: Any) -> tuple[str, ...]:
    """A text, a list of them, or SQuAD's own forms. None at all is the empty answer."""
    items = given.get("text", ()) if isinstance(given, dict) else given
    items = [items] if isinstance(items, str) else items
    return tuple(str(item["text"] if isinstance(item, dict) else item) for item in items) or ("",)


class QuestionAnswering(RowTask):
    model_class = "AutoModelForQuestionAnswering"
    endings = ("ForQuestionAnswering",)
    batch_size = 8
    answer_columns = named(answer=TEXT, start=PLACE, end=PLACE)
    texts = "two columns, such as [question, context]"
    grouped = True  # by context
    template = Template(
        "text: [question, context]  # for a table\nlabel: label  # the answer or answers; null if you have none",
        suffix=".json",
        kinds="SQuAD JSON, or tables",
    )

    def has_own_format(self) -> bool:
        return all(self.path(name).suffix.lower() == ".json" for name in self.splits() if getattr(self.data, name))

    def request_columns(self) -> list[str]:
        return self.input_columns() if len(self.input_columns()) == 2 else ["question", "context"]

    def metric(self) -> str:
        return "answer_f1"

    def own_metrics(self) -> dict[str, Scoring]:
        return {"answer_f1": _AnswerF1(self)}

    def _squad(self, split: str, labelled: bool) -> list[Row]:
        path, text = self.path(split), read_text(self.path(split))
        try:
            found = [
                (article | paragraph | own) for article in json.loads(text)["data"]
                for paragraph in article["paragraphs"] for own in paragraph["qas"]
            ]  # fmt: skip
            return [
                Row(
                    f"{path}, question {number}",
                    (own["question"].strip(), str(own["context"])),
                    _answers(own["answers"]) if labelled else None,
                    {name: str(own[name]) for name in self.columns(split)},
                )
                for number, own in enumerate(found, 1)
            ]
        except (ValueError, KeyError, TypeError, AttributeError, RecursionError) as error:
            cause = f"it has no {error}" if isinstance(error, KeyError) else one_line(error)
            raise InputError(f"{path} is not in SQuAD's format ({cause})") from None

    def read(self, split: str) -> list[Row]:
        labelled = self.labelled and split != "calibration"
        if self.path(split).suffix.lower() == ".json":
            rows = self._squad(split, labelled)
        else:
            rows = self.table(split, labelled, blank_labels=True)
            lists = [row.label and as_list(row.label) for row in rows]
            rows = [
                row._replace(label=_answers(row.label if own is None else own)) if labelled else row
                for row, own in zip(rows, lists, strict=True)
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
