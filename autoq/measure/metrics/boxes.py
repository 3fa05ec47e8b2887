"""Reads the boxes in a detector's output and in its labels, as transformers or torchvision lays them out."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from autoq.errors import InputError

CONFIDENT = 0.5  # the score above which a box counts as an answer, as in transformers
_MOST_BOXES = 100  # of one image, as in COCO's evaluation


class Detections(NamedTuple):
    """Of one image. A box is left, top, right and bottom, in any unit along each axis."""

    boxes: Tensor
    classes: Tensor
    scores: Tensor

    def confident(self) -> "Detections":
        return Detections(*(part[self.scores > CONFIDENT] for part in self))


class Objects(NamedTuple):
    """What one image shows. A crowd's box is a region in which a detection is neither right nor wrong."""

    boxes: Tensor
    classes: Tensor
    crowds: Tensor


def _corners(boxes: Tensor) -> Tensor:
    centre, size = boxes[..., :2], boxes[..., 2:]
    return torch.cat([centre - size / 2, centre + size / 2], -1)


def _records(value: Any, *keys: str) -> bool:
    return isinstance(value, list | tuple) and all(isinstance(item, Mapping) and {*keys} <= {*item} for item in value)


def has_queries(output: Any) -> bool:
    """Whether it has scores and a box for each query, as transformers' detectors do."""
    return isinstance(output, Mapping) and {"logits", "pred_boxes"} <= output.keys()


def from_records(records: Sequence[Mapping[str, Tensor]]) -> list[Detections]:
    return [Detections(image["boxes"].float(), image["labels"], image["scores"].float()) for image in records]


def detections_in(output: Any, classes: int) -> list[Detections]:
    """With a logit more than the model has `classes`, the last stands for no object. Otherwise each is a sigmoid's."""
    if _records(output, "boxes", "labels", "scores"):
        return from_records(output)
    if not has_queries(output):
        raise InputError(
            'metric: "map" takes an output with logits and pred_boxes, or a list that has a dict of boxes, labels and '
            "scores for each image; pass a forward= that makes one"
        )
    if not classes:
        raise InputError('metric: "map" needs config.id2label to read logits; or return boxes, labels and scores')
    found = []
    for logits, boxes in zip(output["logits"].float(), _corners(output["pred_boxes"].float()), strict=True):
        if logits.shape[1] == classes + 1:
            scores, ids = logits.softmax(-1)[:, :-1].max(-1)
        else:
            scores, places = logits.sigmoid().flatten().topk(min(_MOST_BOXES, logits.numel()))
            boxes, ids = boxes[places // logits.shape[1]], places % logits.shape[1]
        found.append(Detections(boxes, ids, scores))
    return found


def objects_in(labels: Any, output: Any) -> list[Objects]:
    """The labels' boxes are laid out as the model's own."""
    key, layout = ("class_labels", "centre and size") if has_queries(output) else ("labels", "corners")
    if not _records(labels, "boxes", key):
        raise InputError(
            f'metric: "map" takes a list of labels, with a dict of {key} and boxes ({layout}) for each image'
        )
    found = []
    for image in labels:
        boxes, classes = torch.as_tensor(image["boxes"]).double().reshape(-1, 4), torch.as_tensor(image[key]).long()
        crowds = torch.as_tensor(image.get("iscrowd", torch.zeros(len(boxes)))).bool()
        if not len(boxes) == len(classes) == len(crowds):
            raise InputError(f'metric: "map" found {len(boxes)} boxes, {len(classes)} {key} and {len(crowds)} iscrowd')
        if has_queries(output):
            if (boxes[:, 2:] > 2).any():  # a box may reach past the image, but not so far
                raise InputError('metric: "map" takes boxes as shares of the image for this model, not in pixels')
            boxes = _corners(boxes)
        found.append(Objects(boxes, classes, crowds))
    return found
