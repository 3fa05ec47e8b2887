"""Tells whether boxes or a mask were drawn on an image as it is shown, or as it is stored.

A camera stores a turned picture as it was taken, with an EXIF tag that says how to show it. Some labelling tools obey
the tag and others do not, and only the sizes tell which.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from autoq.errors import InputError

Size = tuple[int, int]  # width and height

# For each value of the tag, the steps from stored to shown: whether to swap the axes, then to mirror x, and y.
_STEPS = {
    2: (False, True, False),
    3: (False, True, True),
    4: (False, False, True),
    5: (True, False, False),
    6: (True, True, False),
    7: (True, True, True),
    8: (True, False, True),
}
_AS_STORED = (False, False, False)


class Frame(NamedTuple):
    stored: Size
    orientation: int

    @property
    def is_turned(self) -> bool:
        return self.orientation in _STEPS

    @property
    def shown(self) -> Size:
        swaps, _, _ = _STEPS.get(self.orientation, _AS_STORED)
        return self.stored[::-1] if swaps else self.stored

    def shown_boxes(self, boxes: np.ndarray) -> np.ndarray:
        """Of stored ones, each a centre and a size in shares of the image."""
        swaps, *mirrors = _STEPS.get(self.orientation, _AS_STORED)
        boxes = boxes[:, [1, 0, 3, 2]] if swaps else boxes
        return np.hstack([np.where(mirrors, 1 - boxes[:, :2], boxes[:, :2]), boxes[:, 2:]])

    def shown_mask(self, mask: np.ndarray) -> np.ndarray:
        swaps, mirrors_x, mirrors_y = _STEPS.get(self.orientation, _AS_STORED)
        mask = mask.T if swaps else mask
        return mask[:: -1 if mirrors_y else 1, :: -1 if mirrors_x else 1].copy()


class Drawing(NamedTuple):
    """One image's labels."""

    where: str
    image: Frame
    size: Size | None  # of the picture that they were drawn on, if they say


def _has_shape_of(size: Size, other: Size) -> bool:
    """Whether one is the other scaled, with each side rounded to a pixel."""
    return abs(size[0] * other[1] - size[1] * other[0]) <= min(sum(size), sum(other))


def _is_stored(drawing: Drawing) -> bool | None:
    """None if the sizes do not tell."""
    if drawing.size is None:
        return None
    stored, shown = (_has_shape_of(drawing.size, size) for size in (drawing.image.stored, drawing.image.shown))
    if not (stored or shown):
        raise InputError(
            f"{drawing.where}: the labels are for an image of {drawing.size[0]}×{drawing.size[1]}, "
            f"but this one is {drawing.image.shown[0]}×{drawing.image.shown[1]}"
        )
    return None if stored and shown else stored


def drawn_as_stored(drawings: Sequence[Drawing]) -> list[bool]:
    """Where an image's own sizes do not tell, as when it is upside down, it goes with the split's other images."""
    readings = [_is_stored(drawing) for drawing in drawings]
    habits = set(readings) - {None}
    for drawing, reading in zip(drawings, readings, strict=True):
        if reading is None and drawing.image.is_turned and len(habits) != 1:
            raise InputError(
                f"{drawing.where}: the image has an EXIF orientation ({drawing.image.orientation}), and nothing tells "
                "whether its labels were drawn before or after turning it. Save it as it was labelled, without the tag"
            )
    return [habits == {True} if reading is None else reading for reading in readings]
