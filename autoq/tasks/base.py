"""What a built-in task is."""

import importlib
import json
import random
from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from itertools import cycle, islice
from pathlib import Path
from typing import Any, ClassVar, NamedTuple, TypeVar

from torch import nn

from autoq.config import TASKS, Config, Metric, Rows
from autoq.errors import InputError
from autoq.measure.metrics.registry import METRICS
from autoq.measure.metrics.scoring import Scoring
from autoq.measure.workload import representative
from autoq.tasks import signatures
from autoq.tasks.classes import Classes, are_unnamed
from autoq.tasks.hub import Checkpoint
from autoq.tasks.tables import class_names, read_table

_DRAWN_BATCHES = 50  # to pick those from that are timed by default

Item = TypeVar("Item")


class Row(NamedTuple):
    where: str  # its file and place
    inputs: tuple[Any, ...]
    label: Any = None
    columns: dict[str, str] = {}  # noqa: RUF012 (never changed)


class Template(NamedTuple):
    """What `autoq init` writes."""

    columns: str
    budget: str = "{absolute: 0.01}"
    latency: str = "{batch_size: 1}"
    suffix: str = ".csv"
    kinds: str = "CSV, TSV, JSONL or Parquet"


def _may_read_labels(metric: str | Metric | None) -> bool:
    if isinstance(metric, Metric):
        return metric.against == "labels"
    return metric is None or metric.lower() not in METRICS or METRICS[metric.lower()].reads_labels


class Task(ABC):
    """Reads a Hugging Face model's data. Making one loads no weights, so bad files are found first."""

    model_class: ClassVar[str]
    batch_size: ClassVar[int]
    template: ClassVar[Template]
    endings: ClassVar[tuple[str, ...]] = ()  # of the names of the architectures that it is for
    answer_columns: Sequence[signatures.Column] = (signatures.TEXT,)  # what `answer` gives for each row
    structured_inputs = structured_labels = False  # whether their cells may hold lists, mappings or bytes
    processor: Any  # its tokenizer or the like

    @classmethod
    def fits(cls, checkpoint: Checkpoint) -> bool:
        return checkpoint.architecture.endswith(cls.endings)

    @classmethod
    def template_for(cls, checkpoint: Checkpoint) -> Template:
        return cls.template

    def __init__(self, config: Config, checkpoint: Checkpoint) -> None:
        self.config, self.data, self.checkpoint = config, config.data, checkpoint
        self.size, self.group = self.data.batch_size or self.batch_size, self.data.group
        self.source: dict[str, Any] = {}  # what the model itself does not tell of how to make it again
        self.files: dict[str, bytes] = {}
        self.conventions: dict[str, Any] = {}  # of the data, by which the served model reads a request
        if isinstance(self.data.classes, list):
            self.name_classes(self.data.classes)
        metrics = [config.metric, *(check.metric for check in config.checks)]
        self.labelled = self.data.label is not None and any(map(_may_read_labels, metrics))

    @property
    def model_config(self) -> Any:
        return self.checkpoint.config

    def name_classes(self, names: Sequence[str]) -> None:
        """A model whose classes have no names takes these."""
        config = self.model_config
        if len(names) == config.num_labels and are_unnamed([name for _, name in sorted(config.id2label.items())]):
            config.id2label, config.label2id = dict(enumerate(names)), {name: i for i, name in enumerate(names)}

    def classes(self, split: str) -> Classes:
        """The model's, with what the config or else the file says that the split's labels mean."""
        given = self.data.classes or class_names(self.path(split), str(self.data.label))
        meanings = given if isinstance(given, dict) else {str(index): name for index, name in enumerate(given)}
        return Classes(self.model_config.id2label, meanings)

    def model(self) -> nn.Module:
        model, missing = self.checkpoint.model(self.model_class)
        if untrained := [key for key in missing if self.model_class != "AutoModel" or "pooler" not in key]:
            raise InputError(
                f'model.huggingface: "{self.checkpoint.name}" has no weights for {untrained[0]}, '
                f"so it was not trained for {self.data.task}"
            )
        return model

    def adapt_to(self, model: nn.Module) -> None:  # noqa: B027 (optional)
        """Before any batch is made or any request answered."""

    def path(self, split: str) -> Path:
        given = getattr(self.data, split)
        return Path(self.data.root, given.file if isinstance(given, Rows) else given)

    def in_range(self, split: str, rows: Sequence[Item]) -> Sequence[Item]:
        if not isinstance(given := getattr(self.data, split), Rows):
            return rows
        if not given.rows[0] < given.rows[1] <= len(rows):
            raise InputError(
                f"data.{split}.rows: {list(given.rows)} is outside the {len(rows)} rows of {self.path(split)}"
            )
        return rows[slice(*given.rows)]

    def within_limit(self, split: str, rows: Sequence[Item]) -> list[Item]:
        """A fixed random sample."""
        count = min(len(rows), self.data.limit.get(split, len(rows)))  # type: ignore[call-overload]
        return [rows[index] for index in sorted(random.Random(0).sample(range(len(rows)), count))]

    def pick(self, split: str, rows: Sequence[Item]) -> list[Item]:
        return self.within_limit(split, self.in_range(split, rows))

    def columns(self, split: str) -> list[str]:
        """Those that slice or group the rows. Calibration data needs none."""
        return [] if split == "calibration" else self.config.columns

    def input_columns(self) -> list[str]:
        return [self.data.text] if isinstance(self.data.text, str) else self.data.text

    def request_columns(self) -> list[str]:
        """The names of a served model's raw inputs."""
        return self.input_columns()

    def request_widths(self) -> tuple[int, ...]:
        """How many of them a row of a request may have."""
        return (len(self.request_columns()),)

    def table(self, split: str, labelled: bool, blank_labels: bool = False, optional_label: bool = False) -> list[Row]:
        """All rows of the split's file, as text."""
        inputs, label, path = self.input_columns(), str(self.data.label), self.path(split)
        wanted, structured = [*inputs, *self.columns(split)], self.columns(split)
        optional: list[str] = []
        if labelled:
            (optional if optional_label else wanted).append(label)
        if self.structured_inputs:
            structured += inputs
        if self.structured_labels:
            structured.append(label)
        table = read_table(path, wanted, [label] if blank_labels else [], optional, structured)
        return [
            Row(
                f"{path}, row {place}",
                tuple(cells[name] for name in inputs),
                cells.get(label) if labelled else None,
                {name: as_key(cells[name]) for name in self.columns(split)},
            )
            for place, cells in zip(table.index, table.to_dict("records"), strict=True)
        ]

    def drawn(self, rows: Sequence[Item], count: int) -> list[list[Item]]:
        """Batches for a sample, in the random order in which requests might come."""
        size, order = self.config.latency.batch_size or 1, cycle(random.Random(0).sample(rows, len(rows)))
        return [list(islice(order, size)) for _ in range(count)]

    def chunks(self, rows: Sequence[Item]) -> list[Sequence[Item]]:
        return [rows[start : start + self.size] for start in range(0, len(rows), self.size)]

    @abstractmethod
    def metric(self) -> str:
        """The default."""

    def own_metrics(self) -> dict[str, Scoring]:
        """Those that only it has, or that mean something else for it."""
        return {}

    def splits(self) -> list[str]:
        return [name for name in ("calibration", "validation", "holdout") if getattr(self.data, name) is not None]

    @abstractmethod
    def rows(self, split: str) -> Sequence[Any]:
        """It needs no model, and raises whatever is wrong with the file."""

    @abstractmethod
    def batches(self, split: str) -> Iterable[dict[str, Any]]: ...

    @abstractmethod
    def example(self) -> dict[str, Any]:
        """A batch of the shape that `latency` asks for, from the validation data."""

    @abstractmethod
    def sample(self, count: int) -> list[dict[str, Any]]:
        """Batches of real validation rows, at their own lengths."""

    def lengths_vary(self) -> bool:
        """Whether one batch to be timed can be larger than another."""
        return True

    def timed(self) -> list[dict[str, Any]]:
        """Unless `latency` says which, a few batches whose sizes are spread as the data's are."""
        latency = self.config.latency
        if latency.sample:
            return self.sample(latency.sample)
        if latency.sequence_length or latency.prompt_tokens or not self.lengths_vary():
            return [self.example()]
        return representative(self.sample(_DRAWN_BATCHES))

    @abstractmethod
    def answer(self, model: Any, rows: Sequence[Row]) -> list[Any]:
        """To raw inputs, in plain values."""


def as_key(cell: Any) -> str:
    """The name of a row's slice or group."""
    return json.dumps(cell, ensure_ascii=False, default=str) if isinstance(cell, list | dict) else str(cell)


def columns_of(rows: Sequence[Row]) -> dict[str, list[str]]:
    return {name: [row.columns[name] for row in rows] for name in rows[0].columns}


def task_class(name: str) -> type[Task]:
    module, _, cls = TASKS[name].partition(":")
    return getattr(importlib.import_module(f"{__package__}.{module}"), cls)
