"""What a built-in task is."""

import random
from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from itertools import cycle, islice
from pathlib import Path
from typing import Any, ClassVar, TypeVar

from torch import nn

from autoq.config import Config, Rows
from autoq.errors import InputError
from autoq.measure.metrics import METRICS
from autoq.measure.scoring import Scoring
from autoq.tasks.hub import pretrained

Row = TypeVar("Row")


class Task(ABC):
    """Reads a Hugging Face model's data. Making one loads no weights, so bad files are found first."""

    model_class: ClassVar[str]
    batch_size: ClassVar[int]

    def __init__(self, config: Config) -> None:
        self.config, self.data = config, config.data
        self.model_config = self.pretrained("AutoConfig")
        self.size = self.data.batch_size or self.batch_size
        metrics = [config.metric, *(check.metric for check in config.checks)]
        named = [METRICS.get(metric.lower()) if isinstance(metric, str) else None for metric in metrics]
        self.labelled = self.data.label is not None and any(
            own is None or own.needs_labels or own.name == "r2" for own in named
        )

    def pretrained(self, cls: str, **options: Any) -> Any:
        return pretrained(self.config.model.huggingface, cls, **options)

    def model(self) -> nn.Module:
        model, report = self.pretrained(
            self.model_class, config=self.model_config, dtype="float32", output_loading_info=True
        )
        if untrained := sorted(key for key in report["missing_keys"] if "pooler" not in key):
            raise InputError(
                f'model.huggingface: "{self.config.model.huggingface}" has no weights for {untrained[0]}, '
                f"so it was not trained for {self.data.task}"
            )
        return model

    def adapt_to(self, model: nn.Module) -> bool:
        """Whether the loaded model shows that the batches must be made another way."""
        return False

    def path(self, split: str) -> Path:
        given = getattr(self.data, split)
        return Path(self.data.root, given.file if isinstance(given, Rows) else given)

    def pick(self, split: str, rows: Sequence[Row]) -> list[Row]:
        """The split's range of rows, and within that a fixed random sample of its limit."""
        given = getattr(self.data, split)
        if isinstance(given, Rows):
            if not given.rows[0] < given.rows[1] <= len(rows):
                raise InputError(
                    f"data.{split}.rows: {list(given.rows)} is outside the {len(rows)} rows of {self.path(split)}"
                )
            rows = rows[slice(*given.rows)]
        count = min(len(rows), self.data.limit.get(split, len(rows)))  # type: ignore[call-overload]
        return [rows[index] for index in sorted(random.Random(0).sample(range(len(rows)), count))]

    def columns(self, split: str) -> list[str]:
        """Those that slice or group the rows. Calibration data needs none."""
        return [] if split == "calibration" else self.config.columns

    def drawn(self, rows: Sequence[Row]) -> list[list[Row]]:
        """Batches for a sample, in the random order in which requests might come."""
        size, order = self.config.latency.batch_size or 1, cycle(random.Random(0).sample(rows, len(rows)))
        return [list(islice(order, size)) for _ in range(self.config.latency.sample or 1)]

    def chunks(self, rows: Sequence[Row]) -> list[Sequence[Row]]:
        return [rows[start : start + self.size] for start in range(0, len(rows), self.size)]

    def metric(self) -> str | Scoring:
        """The default."""
        if self.model_config.num_labels == 1:
            return "correlation" if self.labelled else "r2"
        return "accuracy" if self.labelled else "agreement"

    def metric_named(self, name: str) -> str | Scoring:
        return name

    @abstractmethod
    def batches(self, split: str) -> Iterable[dict[str, Any]]: ...

    @abstractmethod
    def example(self) -> dict[str, Any]:
        """A batch of the shape that `latency` asks for, from the validation data."""

    @abstractmethod
    def sample(self) -> list[dict[str, Any]]:
        """The batches of real validation rows that `latency.sample` asks for."""
