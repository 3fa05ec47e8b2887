"""Images and sounds: in a file that a table names, in the table itself, or in a request."""

import base64
import io
import os
from pathlib import Path
from typing import Any

from autoq.errors import InputError
from autoq.tasks.base import Row
from autoq.tasks.cells import structure_in


def located(table: Path, row: Row) -> Row:
    """With a file's bytes or its path as its input. A table's paths start from its own folder."""
    given = row.inputs[0]
    if isinstance(given, str) and given.lstrip().startswith(("{'", '{"')):
        given = structure_in(given, row.where)
    if isinstance(given, dict):  # as the datasets library stores a file
        given = given.get("bytes") or given.get("path")
    if isinstance(given, bytes):
        return row._replace(inputs=(given,))
    if not isinstance(given, str):
        raise InputError(f'{row.where}: expected a path, a file\'s bytes, or a mapping with "bytes" or "path"')
    path = table.parent / given.strip().replace("\\", "/")
    if not os.path.isfile(path):
        raise InputError(f"{row.where}: there is no file {str(path)[:300]}")
    return row._replace(inputs=(path,))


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
