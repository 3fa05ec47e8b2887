"""What the tasks that answer with places in an image have in common."""

from abc import abstractmethod
from collections.abc import Iterator, Sequence
from itertools import groupby
from typing import Any

from autoq.config import Config
from autoq.errors import InputError
from autoq.tasks import pictures
from autoq.tasks.base import Row, columns_of
from autoq.tasks.hub import Checkpoint
from autoq.tasks.images import ImageTask

_LOOKED_AT = 64  # images, to find one of a typical shape


def _scaled(size: dict[str, int], side: int) -> dict[str, int]:
    """A processor's size, with its shorter side changed and its proportions kept."""
    if not size or not size.keys() <= {"height", "width", "shortest_edge", "longest_edge", "max_height", "max_width"}:
        raise InputError(f"data.image_size: the size of this model's image processor, {size}, is not one of sides")
    return {key: round(value * side / min(size.values())) for key, value in size.items()}


def _sides(size: Any) -> dict[str, int]:
    return {key: value for key, value in dict(size or {}).items() if value}


class WholeImageTask(ImageTask):
    """The model sees all of each image and nothing else: it is neither cropped, nor padded to its batch's largest."""

    batch_size = 1

    def __init__(self, config: Config, checkpoint: Checkpoint) -> None:
        super().__init__(config, checkpoint)
        processor, size = self.processor, type(self.processor.size)
        if getattr(processor, "do_center_crop", False):
            processor.size, processor.do_resize, processor.do_center_crop = processor.crop_size, True, False
        if self.data.image_size:
            processor.size, processor.do_resize = size(**_scaled(_sides(processor.size), self.data.image_size)), True
            if getattr(processor, "pad_size", None):
                processor.pad_size = None
        self._rows: dict[str, list[Row]] = {}

    @abstractmethod
    def labelled_rows(self, split: str) -> list[Row]: ...

    @abstractmethod
    def labels(self, rows: Sequence[Row]) -> Any:
        """Of one batch."""

    def unlabelled_rows(self, split: str) -> list[Row]:
        return self.image_rows(split, self.listed(split, labelled=False))

    def rows(self, split: str) -> list[Row]:
        if split not in self._rows:
            labelled = self.labelled and split != "calibration"
            self._rows[split] = self.labelled_rows(split) if labelled else self.unlabelled_rows(split)
        return self._rows[split]

    def shape_of(self, row: Row) -> Any:
        """Rows share a batch only if this is the same."""
        return pictures.frame_of(row).shown

    def chunks(self, rows: Sequence[Any]) -> list[Sequence[Any]]:
        in_chunks = super().chunks
        return [chunk for _, alike in groupby(rows, self.shape_of) for chunk in in_chunks(list(alike))]

    def batches(self, split: str) -> Iterator[dict[str, Any]]:
        for rows in self.chunks(self.rows(split)):
            batch = self.inputs(rows) | columns_of(rows)
            yield batch if rows[0].label is None else batch | {"labels": self.labels(rows)}

    def example(self) -> dict[str, Any]:
        """An image of the median shape, since a processor that keeps the proportions makes a long one larger."""

        def elongation(row: Row) -> float:
            size = pictures.frame_of(row).stored
            return max(size) / min(size)

        rows = sorted(self.rows("validation")[:_LOOKED_AT], key=elongation)
        return self.inputs([rows[len(rows) // 2]] * (self.config.latency.batch_size or 1))
