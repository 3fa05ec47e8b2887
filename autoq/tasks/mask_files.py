"""Reads a mask's file into a value for each pixel, and finds the class that each value stands for."""

import re
from collections.abc import Mapping, Sequence

import numpy as np

from autoq.errors import InputError, nearest, require
from autoq.measure.metrics.masks import VOID
from autoq.measure.metrics.scoring import IGNORED
from autoq.tasks import media, pictures
from autoq.tasks.base import Row
from autoq.tasks.classes import Classes

_COLOUR = 1 << 24  # added to a colour's 24 bits, so that it is no id
_UNJUDGED = "ignore"  # as a name in data.classes


def _packed(pixels: np.ndarray) -> np.ndarray:
    red, green, blue = np.moveaxis(pixels.astype(np.int32), -1, 0)
    return _COLOUR + (red << 16 | green << 8 | blue)


def values_in(mask: Row, by_colour: bool) -> np.ndarray:
    """Upright by its own EXIF tag. A palette gives its indices, and a grey picture its levels, unless `by_colour`."""
    with pictures.opened(mask) as stored:
        if stored.format in ("JPEG", "MPO"):
            raise InputError(f"{mask.where}: the mask{media.name_of(mask)} is a JPEG, which blurs class ids; use PNG")
        image = require("PIL.ImageOps", "transformers").exif_transpose(stored)
    if image.mode in ("RGBA", "LA"):
        *colours, (clearest, densest) = image.getextrema()
        if clearest < densest and all(low == high for low, high in colours):
            raise InputError(
                f"{mask.where}: the mask{media.name_of(mask)} is drawn only in its transparency; save it as grey levels"
            )
    if image.mode in ("RGB", "RGBA") or (by_colour and image.mode in ("1", "L", "LA", "P", "PA")):
        pixels = np.asarray(image.convert("RGB"))
        is_grey = (pixels == pixels[..., :1]).all()
        return pixels[..., 0].astype(np.int32) if is_grey and not by_colour else _packed(pixels)
    values = np.asarray(image.getchannel(0) if image.mode in ("LA", "PA") else image)
    if values.ndim != 2 or (values != values.astype(np.int32)).any():
        raise InputError(f"{mask.where}: the mask{media.name_of(mask)} ({image.mode}) holds neither ids nor colours")
    return values.astype(np.int32)


def check_palette(mask: Row, indices: Sequence[int], colours: dict[int, list[int]]) -> None:
    """Optimizers give each file a palette of its own, whose indices are no ids. `colours` gathers those of a split."""
    with pictures.opened(mask) as image:
        palette = image.getpalette() if image.mode in ("P", "PA") else None
    if not palette:
        return
    for index in indices:
        colour = palette[3 * index : 3 * index + 3]
        if colours.setdefault(index, colour) != colour:
            raise InputError(
                f"{mask.where}: the mask's palette gives index {index} another colour than an earlier mask's, "
                'so the indices are no ids. Give the class of each colour in data.classes, as in {"#800000": NAME}'
            )


def _value_of(label: str) -> int:
    """Of a key of data.classes: an id, or a colour as #rrggbb or r,g,b."""
    if re.fullmatch(r"#[0-9a-fA-F]{6}", label):
        return _COLOUR + int(label[1:], 16)
    numbers = [int(number) for number in re.findall(r"-?\d+", label)]
    if re.fullmatch(r"-?\d+", label):
        return numbers[0]
    if len(numbers) == 3 and re.fullmatch(r"[\d\s,()\[\]]+", label) and max(numbers) < 256:
        return int(_packed(np.array(numbers)))
    raise InputError(f'data.classes: "{label}" is no value of a mask; write an id, or a colour as "#rrggbb" or "r,g,b"')


def _spelt(value: int) -> str:
    return f"#{value - _COLOUR:06x}" if value >= _COLOUR else str(value)


class Legend:
    """`given` has the model's class name for each value. `from_one` says that 0 is unlabelled and 1 the first class."""

    def __init__(self, names: Mapping[int, str], given: Mapping[str, str], from_one: bool) -> None:
        self._count, self._from_one, classes = len(names), from_one, Classes(names)
        self._given: dict[int, int] = {}
        for label, name in given.items():
            index = classes.named(name)
            if index is None and name != _UNJUDGED:
                raise InputError(
                    f'data.classes: "{name}" is not one class of the model{nearest(name, names.values())}. '
                    f'For pixels that are not to be judged, write "{_UNJUDGED}"'
                )
            self._given[_value_of(label.strip())] = IGNORED if index is None else index
        self.by_colour = any(value >= _COLOUR for value in self._given)

    def _id(self, value: int, where: str) -> int:
        if value in self._given:
            return self._given[value]
        if value == VOID and self._count <= VOID:
            return IGNORED
        if value >= _COLOUR or any(index != IGNORED for index in self._given.values()):
            raise InputError(
                f"{where}: the mask has the {'colour' if value >= _COLOUR else 'value'} {_spelt(value)}. Give the "
                f'class of each in data.classes, as in {{"{_spelt(value)}": NAME}}, or "{_UNJUDGED}" to leave it out'
            )
        if self._from_one and value == 0:
            return IGNORED
        if not 0 <= (index := value - 1 if self._from_one else value) < self._count:
            raise InputError(
                f"{where}: the mask has the value {value}, but the model has {self._count} classes; "
                "give the class of each value in data.classes"
            )
        return index

    def ids(self, seen: Mapping[int, str]) -> dict[int, int]:
        """For all the values of a split, each with the place where it first occurs."""
        if not self._given and seen.keys() == {0, VOID}:
            # Black and white: read as void, white would leave nothing but background to judge.
            if self._count != 2:
                raise InputError(
                    f"{seen[VOID]}: the masks are black and white, but the model has {self._count} classes; "
                    "name both in data.classes, as in {0: NAME, 255: NAME}"
                )
            return {0: 0, VOID: 1}
        return {value: self._id(value, where) for value, where in seen.items()}
