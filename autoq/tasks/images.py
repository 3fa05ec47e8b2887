"""Image classification, from a table of paths and labels or from a folder for each class."""

from collections.abc import Iterator, Sequence
from itertools import cycle, islice
from typing import Any

import torch

from autoq.config import Config
from autoq.errors import InputError, one_line, require
from autoq.tasks import labels, media
from autoq.tasks.base import Row, Task, Template, columns_of
from autoq.tasks.hub import Checkpoint

_LITTER = {"thumbs.db", "desktop.ini", "__macosx"}  # what file managers leave, besides hidden files


class ImageClassification(Task):
    model_class = "AutoModelForImageClassification"
    endings = ("ForImageClassification",)
    batch_size = 4
    template = Template(
        "image: image  # the column of paths\nlabel: label  # ids or class names; null if you have none",
        latency="{batch_size: 1}",
        kinds="tables, or folders of class folders",
    )

    def __init__(self, config: Config, checkpoint: Checkpoint) -> None:
        super().__init__(config, checkpoint)
        if config.latency.sequence_length:
            raise InputError("latency.sequence_length: images have none")
        self.processor = checkpoint.processor("AutoImageProcessor")
        self.answer_columns = labels.classified_columns(self.model_config)

    def input_columns(self) -> list[str]:
        return [self.data.image]

    def metric(self) -> str:
        return labels.classifier_metric(self.model_config, self.labelled)

    def _in_folders(self, split: str, labelled: bool) -> list[Row]:
        path = self.path(split)
        if self.columns(split):
            raise InputError(f'{path} is a folder, so it has no column "{self.columns(split)[0]}"; use a table')
        inside = sorted(file.relative_to(path) for file in path.rglob("*") if file.is_file())
        inside = [f for f in inside if not any(part.startswith(".") or part.lower() in _LITTER for part in f.parts)]
        if not inside:
            raise InputError(f"{path} holds no images")
        if labelled and (loose := [file for file in inside if len(file.parts) == 1]):
            raise InputError(f"{path / loose[0]} is in no class folder; move it, or set data.label to null")
        return [Row(str(path / file), (path / file,), file.parts[0] if labelled else None) for file in inside]

    def rows(self, split: str) -> list[Row]:
        path, labelled = self.path(split), self.labelled and split != "calibration"
        if path.is_dir():
            rows = self._in_folders(split, labelled)
        else:
            rows = [
                media.beside(path, row) for row in self.table(split, labelled, labels.is_multi_label(self.model_config))
            ]
        return self.pick(split, labels.with_classes(rows, self.model_config))

    def _inputs(self, rows: Sequence[Row]) -> dict[str, Any]:
        pillow, operations = require("PIL.Image", "transformers"), require("PIL.ImageOps", "transformers")
        images = []
        for row, file in zip(rows, [*map(media.opened, rows)], strict=True):
            try:
                with pillow.open(file) as image:
                    images.append(operations.exif_transpose(image).convert("RGB"))
            except (OSError, ValueError, pillow.DecompressionBombError) as error:
                raise InputError(
                    f"{row.where}: cannot read the image{media.name_of(row)} ({one_line(error)})"
                ) from None
        return dict(self.processor(images, return_tensors="pt"))

    def batches(self, split: str) -> Iterator[dict[str, Any]]:
        for rows in self.chunks(self.rows(split)):
            batch = self._inputs(rows) | columns_of(rows)
            yield batch if rows[0].label is None else batch | {"labels": torch.tensor([row.label for row in rows])}

    def example(self) -> dict[str, Any]:
        return self._inputs([*islice(cycle(self.rows("validation")), self.config.latency.batch_size or 1)])

    def sample(self) -> list[dict[str, Any]]:
        return [*map(self._inputs, self.drawn(self.rows("validation")))]

    def answer(self, model: Any, rows: Sequence[Row]) -> list[Any]:
        logits = torch.cat([model(**self._inputs(own)).logits for own in self.chunks(rows)])
        return labels.classified(logits, self.model_config)
