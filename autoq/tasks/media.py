"""Images and sounds: in a file that a table names, or in a request."""

import base64
import io
from pathlib import Path
from typing import Any

from autoq.errors import InputError
from autoq.tasks.base import Row


def beside(table: Path, row: Row) -> Row:
    """A table's paths start from its own folder."""
    return row._replace(inputs=(table.parent / row.inputs[0].strip().replace("\\", "/"),))


def opened(row: Row) -> Any:
    """A request holds the file's bytes. It can never name a file of the server's."""
    given = row.inputs[0]
    if isinstance(given, Path):
        return given
    try:
        return io.BytesIO(
            given if isinstance(given, bytes) else base64.b64decode("".join(given.split()), validate=True)
        )
    except (ValueError, AttributeError):
        raise InputError(f"{row.where}: expected a file's bytes, or those in base64") from None


def name_of(row: Row) -> str:
    return f" {row.inputs[0].name}" if isinstance(row.inputs[0], Path) else ""
