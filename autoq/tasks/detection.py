"""Object detection, from COCO's JSON or, with no labels, from any images."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch

from autoq.config import Config
from autoq.errors import InputError, nearest
from autoq.measure.metrics.boxes import Detections, from_records, has_queries
from autoq.measure.metrics.detection import MeanAveragePrecision
from autoq.measure.metrics.scoring import Scoring
from autoq.tasks import coco, pictures
from autoq.tasks.base import Row, Template, as_key
from autoq.tasks.classes import Classes, are_unnamed
from autoq.tasks.frames import Drawing, drawn_as_stored
from autoq.tasks.hub import Checkpoint
from autoq.tasks.signatures import NUMBER, TEXT, list_of, named
from autoq.tasks.tables import json_in
from autoq.tasks.whole_images import WholeImageTask


class ObjectDetection(WholeImageTask):
    model_class = "AutoModelForObjectDetection"
    endings = ("ForObjectDetection",)
    answer_columns = named(labels=list_of(TEXT), scores=list_of(NUMBER), boxes=list_of(list_of(NUMBER)))
    template = Template(
        "label: label  # the JSON's boxes; null for the float model's, and a split may then be a table or a folder",
        budget="{absolute: 0.02}",
        suffix=".json",
        kinds="COCO JSON",
    )

    def __init__(self, config: Config, checkpoint: Checkpoint) -> None:
        super().__init__(config, checkpoint)
        if not hasattr(self.processor, "post_process_object_detection"):
            raise InputError(f'model.huggingface: the image processor of "{checkpoint.name}" is not a detector\'s')

    def metric(self) -> str:
        return "map"

    def own_metrics(self) -> dict[str, Scoring]:
        return {"map": MeanAveragePrecision(self._detections)}

    def _detections(self, output: Any) -> list[Detections]:
        """In shares of the model's input."""
        if not has_queries(output):
            raise InputError(f'model.huggingface: "{self.checkpoint.name}" gives no logits and pred_boxes')
        sizes = [(1, 1)] * len(output["logits"])
        return from_records(self.processor.post_process_object_detection(output, threshold=0.0, target_sizes=sizes))

    def _filled(self, inputs: dict[str, Any]) -> torch.Tensor:
        """For each row and each of a box's four numbers, the image's share of the model's input.

        A processor with a `pad_size` pads the right and the bottom, and its model is trained on boxes in that frame.
        """
        if not getattr(self.processor, "pad_size", None) or "pixel_mask" not in inputs:
            return torch.ones(len(inputs["pixel_values"]), 4)
        mask = inputs["pixel_mask"].float()
        return torch.stack([mask[:, 0].mean(1), mask[:, :, 0].mean(1)], 1).repeat(1, 2)

    def _coco(self, split: str) -> dict[str, Any] | None:
        path = self.path(split)
        contents = json_in(path) if path.suffix.lower() == ".json" else None
        return contents if coco.is_coco(contents) else None

    def _coco_rows(self, split: str, images: Sequence[coco.Image]) -> list[Row]:
        """A row's label is its entry. An image's own fields are the columns."""
        images = self.pick(split, images)
        folder, rows = coco.folder_of(self.path(split), images), []
        for image in images:
            if missing := [name for name in self.columns(split) if name not in image.fields]:
                raise InputError(f'{image.where} has no "{missing[0]}"{nearest(missing[0], image.fields)}')
            columns = {name: as_key(image.fields[name]) for name in self.columns(split)}
            rows.append(Row(image.where, (folder / image.name,), image, columns))
        pictures.check_depth(rows)
        return rows

    def unlabelled_rows(self, split: str) -> list[Row]:
        if (contents := self._coco(split)) is None:
            return super().unlabelled_rows(split)
        images = list(coco.images_in(self.path(split), contents).values())
        return [row._replace(label=None) for row in self._coco_rows(split, images)]

    def _class_ids(self, split: str, names: dict[str, str]) -> dict[str, int]:
        """The model's class for each category, by name, since the two are seldom numbered alike."""
        given = self.data.classes if isinstance(self.data.classes, dict) else {}
        meanings = {key: given.get(key, given.get(name, name)) for key, name in names.items()}
        known = self.model_config.id2label
        if are_unnamed([name for _, name in sorted(known.items())]) and not {*meanings.values()} <= {*known.values()}:
            raise InputError(
                f"{self.path(split)}: the model's classes have no names to match its categories with; "
                "list them in the model's order in data.classes"
            )
        classes, ids = Classes(known), {}
        for key, name in meanings.items():
            if (index := classes.named(name)) is None:
                raise InputError(
                    f'{self.path(split)}: the category "{name}" is not one class of the model'
                    f"{nearest(name, known.values())}. Give its class in data.classes, as in {{{key}: NAME}}"
                )
            ids[key] = index
        return ids

    def labelled_rows(self, split: str) -> list[Row]:
        path = self.path(split)
        if (contents := self._coco(split)) is None:
            raise InputError(
                f"{path} is not COCO JSON, with its images, annotations and categories; "
                "to judge against the float model's boxes, set data.label to null"
            )
        images = coco.images_in(path, contents)
        class_ids = self._class_ids(split, coco.add_boxes(path, contents, images))
        rows = self._coco_rows(split, list(images.values()))
        if all(crowd for row in rows for crowd in row.label.crowds):
            raise InputError(f"{path}: the images of {split} have no boxes; set data.label to null to do without")
        drawings = [Drawing(row.where, pictures.frame_of(row), row.label.size) for row in rows]
        # An image with no boxes has nothing that could be turned the wrong way.
        boxed = [(row, drawing) for row, drawing in zip(rows, drawings, strict=True) if row.label.boxes]
        boxes, pixels, shares = {}, [], []
        for (row, drawing), as_stored in zip(boxed, drawn_as_stored([drawing for _, drawing in boxed]), strict=True):
            size = drawing.size or (drawing.image.stored if as_stored else drawing.image.shown)
            pixels.append(np.array(row.label.boxes))
            shares.append(pixels[-1] / np.tile(size, 2))
            centred = np.hstack([shares[-1][:, :2] + shares[-1][:, 2:] / 2, shares[-1][:, 2:]])
            boxes[row.where] = drawing.image.shown_boxes(centred) if as_stored else centred
        coco.check_layout(path, np.vstack(shares), np.vstack(pixels))
        return [
            row._replace(
                label={
                    "boxes": torch.from_numpy(boxes.get(row.where, np.zeros((0, 4)))),
                    "class_labels": torch.tensor([class_ids[key] for key in row.label.categories], dtype=torch.long),
                    "iscrowd": torch.tensor(row.label.crowds, dtype=torch.bool),
                }
            )
            for row in rows
        ]

    def labels(self, rows: Sequence[Row]) -> Any:
        return [row.label for row in rows]

    def batches(self, split: str) -> Iterator[dict[str, Any]]:
        for batch in super().batches(split):
            if "labels" in batch:
                pairs = zip(batch["labels"], self._filled(batch), strict=True)
                batch["labels"] = [label | {"boxes": label["boxes"] * filled} for label, filled in pairs]
            yield batch

    def answer(self, model: Any, rows: Sequence[Row]) -> list[Any]:
        """Boxes are left, top, right and bottom, in pixels of the upright image."""
        answers = []
        for chunk in self.chunks(rows):
            inputs = self.inputs(chunk)
            for row, found, filled in zip(chunk, self._detections(model(**inputs)), self._filled(inputs), strict=True):
                boxes, classes, scores = found.confident()
                in_pixels = boxes / filled * torch.tensor(pictures.frame_of(row).shown * 2)
                names = [self.model_config.id2label[index] for index in classes.tolist()]
                answers.append({"labels": names, "scores": scores.tolist(), "boxes": in_pixels.tolist()})
        return answers
