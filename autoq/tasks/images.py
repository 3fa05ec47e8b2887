"""Image classification, from a table of paths and labels or from a folder for each class."""

from collections.abc import Iterator, Sequence
from itertools import cycle, islice
from pathlib import Path
from typing import Any, NamedTuple

import torch

from autoq.config import Config
from autoq.errors import InputError, one_line
from autoq.quant.storage.sources import require
from autoq.tasks.base import Task
from autoq.tasks.labels import read_labels
from autoq.tasks.tables import read_table

_LITTER = {"thumbs.db", "desktop.ini", "__macosx"}  # what file managers leave, besides hidden files


class _Row(NamedTuple):
    where: str
    file: Path
    label: float | None
    columns: dict[str, str]


class ImageClassification(Task):
    model_class = "AutoModelForImageClassification"
    batch_size = 4

    def __init__(self, config: Config) -> None:
        super().__init__(config)
        if config.latency.sequence_length:
            raise InputError("latency.sequence_length: images have none")
        self.processor = self.pretrained("AutoImageProcessor")

    def _rows(self, split: str) -> list[_Row]:
        path, labelled = self.path(split), self.labelled and split != "calibration"
        others: list[dict[str, str]]
        if path.is_dir():
            if self.columns(split):
                raise InputError(f'{path} is a folder, so it has no column "{self.columns(split)[0]}"; use a table')
            inside = sorted(file.relative_to(path) for file in path.rglob("*") if file.is_file())
            inside = [f for f in inside if not any(part.startswith(".") or part.lower() in _LITTER for part in f.parts)]
            if not inside:
                raise InputError(f"{path} holds no images")
            if labelled and (loose := [file for file in inside if len(file.parts) == 1]):
                raise InputError(f"{path / loose[0]} is in no class folder; move it, or set data.label to null")
            files, texts = [path / file for file in inside], [file.parts[0] for file in inside]
            places, others = list(map(str, files)), [{}] * len(files)
        else:
            label = [self.data.label] if labelled and self.data.label else []
            table = read_table(path, [self.data.image, *label, *self.columns(split)])
            others = table[self.columns(split)].to_dict("records") or [{}] * len(table)
            files = [path.parent / name.strip().replace("\\", "/") for name in table[self.data.image]]
            texts, places = list(table[(label or [self.data.image])[0]]), [f"{path}, row {row}" for row in table.index]
        labels: Sequence[Any] = (
            read_labels(texts, self.model_config.id2label, places.__getitem__) if labelled else [None] * len(files)
        )
        return self.pick(split, list(map(_Row, places, files, labels, others)))

    def _batch(self, rows: Sequence[_Row]) -> dict[str, Any]:
        pillow, operations = require("PIL.Image", "transformers"), require("PIL.ImageOps", "transformers")
        images = []
        for row in rows:
            try:
                with pillow.open(row.file) as image:
                    images.append(operations.exif_transpose(image).convert("RGB"))
            except (OSError, ValueError, pillow.DecompressionBombError) as error:
                raise InputError(f"{row.where}: cannot read the image {row.file.name} ({one_line(error)})") from None
        batch = dict(self.processor(images, return_tensors="pt"))
        batch |= {name: [row.columns[name] for row in rows] for name in rows[0].columns}
        return batch if rows[0].label is None else batch | {"labels": torch.tensor([row.label for row in rows])}

    def batches(self, split: str) -> Iterator[dict[str, Any]]:
        return map(self._batch, self.chunks(self._rows(split)))

    def example(self) -> dict[str, Any]:
        rows = islice(cycle(self._rows("validation")), self.config.latency.batch_size or 1)
        return self._batch([row._replace(label=None) for row in rows])

    def sample(self) -> list[dict[str, Any]]:
        return [
            self._batch([row._replace(label=None) for row in rows]) for rows in self.drawn(self._rows("validation"))
        ]
