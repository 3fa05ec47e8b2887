"""What all tasks on images share, and their classification, from a table or from a folder for each class."""

from collections.abc import Iterator, Sequence
from itertools import cycle, islice
from typing import Any

import torch

from autoq.config import Config
from autoq.errors import InputError, one_line
from autoq.models.transformers import timm_models
from autoq.tasks import labels, media, pictures
from autoq.tasks.base import Row, Task, Template, columns_of
from autoq.tasks.class_folders import files_under
from autoq.tasks.hub import Checkpoint
from autoq.tasks.tables import is_table


def _channels_of(config: Any) -> int:
    if timm_models.is_config(config):
        return timm_models.channels_of(config)
    return getattr(getattr(config, "vision_config", config), "num_channels", 3)


class ImageTask(Task):
    structured_inputs = True

    def __init__(self, config: Config, checkpoint: Checkpoint) -> None:
        super().__init__(config, checkpoint)
        if config.latency.sequence_length:
            raise InputError("latency.sequence_length: images have none")
        self.processor = checkpoint.processor("AutoImageProcessor")
        self.channels = _channels_of(self.model_config)
        if self.channels not in pictures.MODES:
            raise InputError(
                f'model.huggingface: "{checkpoint.name}" takes {self.channels} channels, '
                "but an image file has 1, 3 or 4; use data.factory"
            )
        if getattr(self.processor, "do_rescale", False) and self.processor.rescale_factor < 1 / 1000:
            raise InputError(
                f'model.huggingface: the image processor of "{checkpoint.name}" takes pixels of more than 8 bits; '
                "use data.factory"
            )

    def input_columns(self) -> list[str]:
        return [self.data.image]

    def _in_folders(self, split: str, labelled: bool) -> list[Row]:
        path = self.path(split)
        if self.columns(split):
            raise InputError(f'{path} is a folder, so it has no column "{self.columns(split)[0]}"; use a table')
        inside = [file.relative_to(path) for file in files_under(path)]
        if not inside:
            raise InputError(f"{path} holds no images")
        if labelled and (loose := [file for file in inside if len(file.parts) == 1]):
            raise InputError(f"{path / loose[0]} is in no class folder; move it, or set data.label to null")
        return [Row(str(path / file), (path / file,), file.parts[0] if labelled else None) for file in inside]

    def is_folder(self, split: str) -> bool:
        return self.path(split).is_dir() and not is_table(self.path(split))

    def listed(self, split: str, labelled: bool, blank_labels: bool = False) -> list[Row]:
        """All rows of the split's folder or table."""
        if self.is_folder(split):
            return self._in_folders(split, labelled)
        return self.table(split, labelled, blank_labels)

    def image_rows(self, split: str, rows: Sequence[Row]) -> list[Row]:
        """Those of all rows that the config asks for, each with its image's file or bytes."""
        rows = self.pick(split, rows)
        rows = rows if self.is_folder(split) else [media.located(self.path(split), row) for row in rows]
        pictures.check_depth(rows)
        return rows

    def inputs(self, rows: Sequence[Row]) -> dict[str, Any]:
        images = [pictures.picture(row, self.channels) for row in rows]
        converts = self.channels != 3 and not timm_models.is_config(self.model_config)
        options = {"do_convert_rgb": False} if converts else {}
        try:
            return dict(self.processor(images, return_tensors="pt", **options))
        except (ValueError, RuntimeError) as error:
            raise InputError(
                f"{rows[0].where}: the model's image processor cannot take these images ({one_line(error)})"
            ) from None

    def lengths_vary(self) -> bool:
        return False

    def sample(self, count: int) -> list[dict[str, Any]]:
        return [*map(self.inputs, self.drawn(self.rows("validation"), count))]


class ImageClassification(ImageTask):
    model_class = "AutoModelForImageClassification"
    endings = ("ForImageClassification",)
    batch_size = 4
    template = Template(
        "image: image  # the column of images or paths\nlabel: label  # ids or class names; null if you have none",
        kinds="tables, or folders of class folders",
    )

    def __init__(self, config: Config, checkpoint: Checkpoint) -> None:
        super().__init__(config, checkpoint)
        if self.data.image_size:
            raise InputError("data.image_size: it is for object-detection and semantic-segmentation")
        self.answer_columns = labels.classified_columns(self.model_config)
        self.structured_labels = labels.is_multi_label(self.model_config)

    def metric(self) -> str:
        return labels.classifier_metric(self.model_config, self.labelled)

    def rows(self, split: str) -> list[Row]:
        labelled = self.labelled and split != "calibration"
        rows = self.listed(split, labelled, blank_labels=labels.is_multi_label(self.model_config))
        if labelled:
            rows = labels.with_classes(rows, self.model_config, self.classes(split), are_names=self.is_folder(split))
        return self.image_rows(split, rows)

    def batches(self, split: str) -> Iterator[dict[str, Any]]:
        for rows in self.chunks(self.rows(split)):
            batch = self.inputs(rows) | columns_of(rows)
            yield batch if rows[0].label is None else batch | {"labels": torch.tensor([row.label for row in rows])}

    def example(self) -> dict[str, Any]:
        return self.inputs([*islice(cycle(self.rows("validation")), self.config.latency.batch_size or 1)])

    def answer(self, model: Any, rows: Sequence[Row]) -> list[Any]:
        logits = torch.cat([model(**self.inputs(own)).logits for own in self.chunks(rows)])
        return labels.classified(logits, self.model_config)
