"""COCO's mean average precision.

pycocotools matches each image's boxes. The precision curves are summed here, as it sums them, but with a weight for
each image, since a bound takes the metric of hundreds of subsets.
"""

import contextlib
import io
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from autoq.errors import InputError, require
from autoq.measure.metrics.boxes import CONFIDENT, Detections, Objects, detections_in, objects_in
from autoq.measure.metrics.class_means import ClassMean, mean_over_classes
from autoq.models.batches import column, target_of

_RECALLS = np.linspace(0, 1, 101)  # at which precision is read
_MOST_OF_A_CLASS = 100  # the boxes that pycocotools counts in one image


@dataclass(frozen=True)
class Matches:
    """One class in one image. `right` and `ignored` are [IoU thresholds, detections]."""

    objects: int  # crowds aside
    scores: np.ndarray
    right: np.ndarray
    ignored: np.ndarray


def _data_set(images: Sequence[Detections] | Sequence[Objects], field: str) -> Any:
    """`field` is COCO's name for the third part of each image's boxes."""
    annotations: list[dict[str, Any]] = []
    for place, image in enumerate(images):
        for (left, top, right, bottom), category, value in zip(*(part.tolist() for part in image), strict=True):
            width, height = max(right - left, 0), max(bottom - top, 0)
            identity = {"id": len(annotations) + 1, "image_id": place, "category_id": category}
            annotations.append(identity | {"bbox": [left, top, width, height], "area": width * height, field: value})
    data = require("pycocotools.coco", "tasks").COCO()
    data.dataset = {
        "images": [{"id": place} for place in range(len(images))],
        "categories": [{"id": category} for category in {item["category_id"] for item in annotations}],
        "annotations": annotations,
    }
    data.createIndex()
    return data


def _matched(found: Sequence[Detections], wanted: Sequence[Objects]) -> list[dict[int, Matches]]:
    """For each image, by class."""
    with contextlib.redirect_stdout(io.StringIO()):  # pycocotools prints its progress
        truth, answers = _data_set(wanted, "iscrowd"), _data_set(found, "score")
        evaluation = require("pycocotools.cocoeval", "tasks").COCOeval(truth, answers, "bbox")
        evaluation.params.catIds = sorted({*truth.getCatIds(), *answers.getCatIds()})
        evaluation.params.areaRng = [[0, np.inf]]
        evaluation.evaluate()
    images: list[dict[int, Matches]] = [{} for _ in wanted]
    for result in filter(None, evaluation.evalImgs):
        ignored = result["dtIgnore"].astype(bool)
        images[result["image_id"]][int(result["category_id"])] = Matches(
            int(np.sum(result["gtIgnore"] == 0)),
            np.array(result["dtScores"]),
            (result["dtMatches"] > 0) & ~ignored,
            ignored,
        )
    return images


class _Curve:
    """One class's detections in all images, from the most confident down."""

    def __init__(self, by_image: dict[int, Matches]) -> None:
        matches = list(by_image.values())
        order = np.argsort(-np.concatenate([image.scores for image in matches]), kind="stable")
        right = np.hstack([image.right for image in matches])[:, order]
        # What ranks below the last right detection changes nothing.
        count = np.flatnonzero(right.any(0)).max(initial=-1) + 1
        self._right, self._ignored = right[:, :count], np.hstack([image.ignored for image in matches])[:, order[:count]]
        self._images = np.repeat(list(by_image), [len(image.scores) for image in matches])[order[:count]]

    def average_precision(self, weights: np.ndarray, objects: np.ndarray, false_first: int = 0) -> np.ndarray:
        """For [draws, images] of weights, under which the class has that many `objects`.

        `false_first` further boxes are wrong, and more confident than all others.
        """
        weights, total = weights[:, self._images], np.zeros(len(weights))
        ranks = weights.cumsum(1)
        for right, ignored in zip(self._right, self._ignored, strict=True):
            counted = (weights * ~ignored).cumsum(1) if ignored.any() else ranks
            hits = weights[:, right].cumsum(1)
            precision = hits / np.maximum(counted[:, right] + false_first, 1e-300)
            best_from_here = np.maximum.accumulate(precision[:, ::-1], 1)[:, ::-1]
            reached = np.searchsorted(_RECALLS, hits / np.maximum(objects, 1e-300)[:, None], side="right")
            total += (best_from_here * np.diff(reached, prepend=0)).sum(1)
        return total / (len(_RECALLS) * len(self._right))


class MeanAveragePrecision(ClassMean):
    """At IoU 0.5 to 0.95. With no labels, the objects are the float model's confident boxes."""

    name = "map"
    adds_up = False
    reads_spreads = True  # so that boxes count in the distortion as much as logits

    def __init__(self, decode: Callable[[Any], list[Detections]] | None = None) -> None:
        self._decode = decode

    def _detections(self, output: Any) -> list[Detections]:
        return self._decode(output) if self._decode else detections_in(output, len(self.head.classes))

    def target(self, batch: Any, float_output: Any) -> list[Objects]:
        found = self._detections(float_output)
        if (labels := target_of(batch)) is None:
            answers = [image.confident() for image in found]
            return [Objects(boxes, classes, torch.zeros_like(classes)) for boxes, classes, _ in answers]
        if len(wanted := objects_in(labels, float_output)) != len(found):
            raise InputError(f'metric: "map" found labels for {len(wanted)} images in a batch of {len(found)}')
        return wanted

    def rows(self, output: Any, target: list[Objects]) -> np.ndarray:
        return column(_matched(self._detections(output), target))[:, None]

    @staticmethod
    def _classes(rows: np.ndarray) -> list[int]:
        return sorted({category for image in rows[:, 0] for category, matches in image.items() if matches.objects})

    def amounts(self, rows: np.ndarray) -> np.ndarray:
        classes = self._classes(rows)
        counts = [[image[category].objects if category in image else 0 for category in classes] for image in rows[:, 0]]
        return np.array(counts, float)

    def weighted(self, rows: np.ndarray, false_first: int = 0) -> Callable[[np.ndarray], np.ndarray]:
        by_class: dict[int, dict[int, Matches]] = defaultdict(dict)
        for place, image in enumerate(rows[:, 0]):
            for category, matches in image.items():
                by_class[category][place] = matches
        curves, amounts = [_Curve(by_class[category]) for category in self._classes(rows)], self.amounts(rows)
        if not curves:
            raise InputError(
                f'metric: "map" has no object to find in {len(rows)} images. Without labels, the objects are the '
                f"float model's boxes that score over {CONFIDENT}"
            )

        def value(weights: np.ndarray) -> np.ndarray:
            objects = weights @ amounts
            scores = [
                curve.average_precision(weights, objects[:, place], false_first) for place, curve in enumerate(curves)
            ]
            return mean_over_classes(np.stack(scores, 1), objects)

        return value

    def value(self, sums: np.ndarray) -> np.ndarray:
        return self.weighted(sums)(np.ones((1, len(sums))))[0]

    def flooding(self, rows: np.ndarray, units: np.ndarray) -> float:
        """An image can be full of confident boxes of every class at once."""
        false_boxes = _MOST_OF_A_CLASS * int(np.bincount(units).max())
        [flooded] = self.weighted(rows, false_boxes)(np.ones((1, len(rows))))
        return float(self.value(rows) - flooded)

    def by_class(self, output: Any, target: Any) -> np.ndarray | None:
        raise InputError('checks: "map" cannot be sliced by label, since an image has several; slice by a column')

    def judged(self, target: Any) -> int:
        return len(self.head.outputs)  # a detector's other outputs lead up to its boxes

    def chance(self, output: Any) -> float:
        return 0.01
