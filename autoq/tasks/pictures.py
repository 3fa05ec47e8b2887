"""Decodes an image into 8 bits for each of the channels that a model takes."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np

from autoq.errors import InputError, one_line, require
from autoq.tasks import media
from autoq.tasks.base import Row
from autoq.tasks.frames import Frame

MODES = {1: "L", 3: "RGB", 4: "RGBA"}  # Pillow's, by the number of channels
_ORIENTATION = 0x0112  # the number of the EXIF tag
_TWELVE_BITS = 2**12
_LOOKED_AT = 64  # images, to tell how many of their 16 bits are in use


@contextmanager
def opened(row: Row) -> Iterator[Any]:
    pillow, file = require("PIL.Image", "transformers"), media.opened(row)
    try:
        with pillow.open(file) as image:
            yield image
    except InputError:
        raise
    except (OSError, ValueError, SyntaxError, pillow.DecompressionBombError) as error:
        raise InputError(f"{row.where}: cannot read the image{media.name_of(row)} ({one_line(error)})") from None


def frame_of(row: Row) -> Frame:
    with opened(row) as image:
        frame = Frame(image.size, image.getexif().get(_ORIENTATION, 1))
        # Of a TIFF alone, Pillow tells the size as it is shown.
        return frame._replace(stored=frame.shown) if image.format == "TIFF" else frame


def _has_sixteen_bits(image: Any) -> bool:
    """Pillow holds those of a PGM file in 32."""
    return image.mode.startswith("I;16") or (image.mode == "I" and image.format in ("PNG", "PPM"))


def picture(row: Row, channels: int) -> Any:
    """Upright. Pillow's own conversion would clip 16 bits at 255, which leaves nearly every pixel white."""
    with opened(row) as image:
        upright = require("PIL.ImageOps", "transformers").exif_transpose(image)
        if _has_sixteen_bits(image):
            levels = np.rint(np.asarray(upright) * (255 / 65535)).astype(np.uint8)
            upright = require("PIL.Image", "transformers").fromarray(levels)
        elif image.mode in ("I", "F"):
            raise InputError(
                f"{row.where}: the image{media.name_of(row)} has signed or 32-bit pixels, so black and white "
                "are unknown; save it in 8 or 16 bits, or use data.factory"
            )
        return upright.convert(MODES[channels])


def check_depth(rows: Sequence[Row]) -> None:
    """Scanners keep 8 to 12 bits in files of 16, and nothing in such a file says which value is white."""
    brightest = 0
    for row in rows[:: len(rows) // _LOOKED_AT + 1]:
        with opened(row) as image:
            if _has_sixteen_bits(image):
                brightest = max(brightest, int(np.asarray(image).max()))
        if brightest >= _TWELVE_BITS:
            return
    if brightest:
        raise InputError(
            f"{rows[0].where}: these 16-bit images go no higher than {brightest} of 65535, so they would be "
            "nearly black; scale them to 8 or 16 bits as in training, or use data.factory"
        )
