"""Reads COCO's JSON of images and boxes."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from autoq.errors import InputError
from autoq.tasks.classes import number_in
from autoq.tasks.frames import Size

_OFTEN = 0.1  # of boxes, that reach outside their image


@dataclass
class Image:
    where: str
    fields: dict[str, Any]
    size: Size | None
    boxes: list[list[float]] = field(default_factory=list)  # left, top, width and height, in pixels
    categories: list[str] = field(default_factory=list)
    crowds: list[bool] = field(default_factory=list)

    @property
    def name(self) -> str:
        return str(self.fields["file_name"]).strip().replace("\\", "/")


def is_coco(contents: Any) -> bool:
    return isinstance(contents, dict) and isinstance(contents.get("images"), list)


def _key(value: Any) -> str:
    """An id may be 7 in one place, and "7" or 7.0 in another."""
    return str(int(value) if isinstance(value, float) and value.is_integer() else value)


def _records(path: Path, contents: dict[str, Any], section: str, *keys: str) -> list[tuple[str, dict[str, Any]]]:
    if not isinstance(items := contents.get(section), list):
        raise InputError(f'{path} has no list of "{section}"; to judge against the float model, set data.label to null')
    found = [(f"{path}, {section}[{place}]", item) for place, item in enumerate(items)]
    for where, item in found:
        if missing := [key for key in keys if not isinstance(item, dict) or item.get(key) is None]:
            raise InputError(f'{where} has no "{missing[0]}"')
    return found


def _size(where: str, fields: dict[str, Any]) -> Size | None:
    if not (fields.get("width") and fields.get("height")):
        return None
    width, height = (number_in(str(fields[side])) for side in ("width", "height"))
    if not (1 <= width < math.inf and 1 <= height < math.inf):
        raise InputError(f"{where}: {fields['width']}×{fields['height']} is no size in pixels")
    return round(width), round(height)


def images_in(path: Path, contents: dict[str, Any]) -> dict[str, Image]:
    """By id, with no boxes yet."""
    images: dict[str, Image] = {}
    for where, fields in _records(path, contents, "images", "id", "file_name"):
        if (key := _key(fields["id"])) in images:
            raise InputError(f"{where}: another image has the id {key} too, as after joining two files")
        images[key] = Image(where, fields, _size(where, fields))
    if not images:
        raise InputError(f"{path} has no images")
    return images


def add_boxes(path: Path, contents: dict[str, Any], images: dict[str, Image]) -> dict[str, str]:
    """Returns the name of each category that has a box. Exporters also list others, such as a parent of them all."""
    annotations, names = _records(path, contents, "annotations", "image_id", "category_id", "bbox"), dict[str, str]()
    for where, entry in _records(path, contents, "categories", "id", "name"):
        if names.setdefault(key := _key(entry["id"]), str(entry["name"])) != str(entry["name"]):
            raise InputError(f'{where}: the id {key} is also that of "{names[key]}"')
    for where, annotation in annotations:
        owner, category, box = _key(annotation["image_id"]), _key(annotation["category_id"]), annotation["bbox"]
        if owner not in images:
            raise InputError(f"{where}: no image has the id {owner}")
        if category not in names:
            raise InputError(f"{where}: no category has the id {category}")
        numbers = [number_in(str(number)) for number in box] if isinstance(box, list) else []
        if len(numbers) != 4 or not all(map(math.isfinite, numbers)) or min(numbers[2:]) < 0:
            raise InputError(f"{where}: the bbox {str(box)[:80]} is not [left, top, width, height]")
        crowd = annotation.get("iscrowd") or 0
        if (crowd := crowd is True or number_in(str(crowd))) not in (0, 1):
            raise InputError(f"{where}: iscrowd is {annotation['iscrowd']!r}, not 0 or 1")
        images[owner].boxes.append(numbers)
        images[owner].categories.append(category)
        images[owner].crowds.append(bool(crowd))
    used = {category for image in images.values() for category in image.categories}
    return {key: name for key, name in names.items() if key in used}


def check_layout(path: Path, shares: np.ndarray, pixels: np.ndarray) -> None:
    """Converters leave boxes in other layouts, which would only score badly. `shares` are in shares of the image."""
    if len(pixels) and pixels.max() <= 1:
        raise InputError(f"{path}: no bbox goes past 1, but COCO's are in pixels, not in shares of the image")
    fit_as_corners = (shares[:, 2:] >= shares[:, :2]).all() and (shares <= 1.01).all()
    outside = (shares[:, :2] + shares[:, 2:] > 1.05).any(1)
    if fit_as_corners and outside.sum() > _OFTEN * len(shares):
        raise InputError(
            f"{path}: its boxes look like [left, top, right, bottom], but COCO's are [left, top, width, height]"
        )


def folder_of(path: Path, images: Sequence[Image]) -> Path:
    """The folder that `file_name` starts from. COCO itself has annotations/instances_val2017.json beside val2017/."""
    beside, above = path.parent, path.absolute().parent.parent
    subsets = [path.stem, path.stem.rpartition("_")[2]]
    inner = [*subsets, *(f"images/{subset}" for subset in subsets), "images", "data"]
    folders = [beside, *(beside / name for name in inner), *(above / name for name in inner), above]
    # With a subset's own folder first, since train/ and val/ may use the same names.
    for folder in folders:
        if all((folder / image.name).is_file() for image in images):
            return folder
    likeliest = max(folders, key=lambda folder: sum((folder / image.name).is_file() for image in images))
    missing = next(image for image in images if not (likeliest / image.name).is_file())
    raise InputError(f"{missing.where}: there is no file {str(likeliest / missing.name)[:300]}")
