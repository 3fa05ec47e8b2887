"""Semantic segmentation, from a table of images and masks."""

import base64
import io
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from autoq.config import Config
from autoq.errors import InputError, require
from autoq.measure.metrics.masks import classes_of
from autoq.tasks import mask_files, media, pictures
from autoq.tasks.base import Row, Template
from autoq.tasks.frames import Drawing, Frame, Size, drawn_as_stored
from autoq.tasks.hub import Checkpoint
from autoq.tasks.signatures import TEXT, list_of, named
from autoq.tasks.whole_images import WholeImageTask


class _Mask(NamedTuple):
    """A row's label, which is decoded when its batch is made."""

    file: Row
    size: Size | None
    turn: Frame | None  # the image's, if the mask was drawn on it as it is stored
    ids: dict[int, int]  # the class of each value


class SemanticSegmentation(WholeImageTask):
    model_class = "AutoModelForSemanticSegmentation"
    endings = ("ForSemanticSegmentation",)
    structured_labels = True
    answer_columns = named(labels=list_of(TEXT), mask=TEXT)
    template = Template(
        "image: image  # the column of images or paths\nlabel: label  # that of masks; null if you have none",
        budget="{absolute: 0.02}",
    )

    def __init__(self, config: Config, checkpoint: Checkpoint) -> None:
        super().__init__(config, checkpoint)
        names = self.model_config.id2label
        self._names = {0: "background", 1: names[0]} if len(names) == 1 else names
        # transformers no longer reads the older key, which its best known checkpoints still have.
        settings = checkpoint.settings("preprocessor_config.json") or {}
        from_one = bool(settings.get("do_reduce_labels", settings.get("reduce_labels")))
        given = self.data.classes or {}
        if isinstance(given, list):
            given = {} if given == [*names.values()] else {str(value): name for value, name in enumerate(given)}
        self._legend = mask_files.Legend(self._names, given, from_one)

    def metric(self) -> str:
        return "miou"

    def labelled_rows(self, split: str) -> list[Row]:
        path = self.path(split)
        if self.is_folder(split):
            raise InputError(
                f"{path} is a folder; list the images and their masks in a table, or set data.label to null"
            )
        rows = self.image_rows(split, self.table(split, labelled=True))
        files = [media.located(path, Row(row.where, (row.label,))) for row in rows]
        drawings, seen, colours = [], dict[int, str](), dict[int, list[int]]()
        for row, file in zip(rows, files, strict=True):
            values, image = mask_files.values_in(file, self._legend.by_colour), pictures.frame_of(row)
            distinct = np.unique(values).tolist()
            seen = dict.fromkeys(distinct, row.where) | seen
            if not self._legend.by_colour:
                mask_files.check_palette(file, distinct, colours)
            if pictures.frame_of(file).is_turned:  # by its own tag, so it is upright already
                image = Frame(image.shown, 1)
            drawings.append(Drawing(row.where, image, (values.shape[1], values.shape[0])))
        ids = self._legend.ids(seen)
        return [
            row._replace(label=_Mask(file, drawing.size, drawing.image if as_stored else None, ids))
            for row, file, drawing, as_stored in zip(rows, files, drawings, drawn_as_stored(drawings), strict=True)
        ]

    def shape_of(self, row: Row) -> Any:
        return super().shape_of(row), row.label and (row.label.size, row.label.turn)

    def _decoded(self, mask: _Mask) -> torch.Tensor:
        values, known = mask_files.values_in(mask.file, self._legend.by_colour), sorted(mask.ids)
        ids = np.array([mask.ids[value] for value in known], np.int64)[np.searchsorted(known, values)]
        return torch.from_numpy(mask.turn.shown_mask(ids) if mask.turn else ids)

    def labels(self, rows: Sequence[Row]) -> Any:
        return torch.stack([self._decoded(row.label) for row in rows])

    def answer(self, model: Any, rows: Sequence[Row]) -> list[Any]:
        """A mask is a PNG of class ids in base64, as large as the upright image. `labels` names those that occur."""
        answers = []
        for chunk in self.chunks(rows):
            for row, logits in zip(chunk, model(**self.inputs(chunk)).logits, strict=True):
                ids, file = classes_of(logits, pictures.frame_of(row).shown[::-1]).numpy(), io.BytesIO()
                depth = np.uint8 if len(logits) <= 256 else np.uint16
                require("PIL.Image", "transformers").fromarray(ids.astype(depth)).save(file, "PNG")
                names = [self._names[index] for index in np.unique(ids).tolist()]
                answers.append({"labels": names, "mask": base64.b64encode(file.getvalue()).decode()})
        return answers
