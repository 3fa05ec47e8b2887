"""What a task's served model takes and gives, as the columns of an MLflow signature in their JSON form."""

from collections.abc import Sequence
from typing import Any

Column = dict[str, Any]

TEXT: Column = {"type": "string"}
NUMBER: Column = {"type": "double"}
PLACE: Column = {"type": "long"}
ANY: Column = {"type": "any"}
# MLflow reads a plain list as a table whose columns are numbered. It takes the name 0 only in the first place.
POSITIONS = (0, 1)


def list_of(items: Column) -> Column:
    return {"type": "array", "items": items}


def record_of(**fields: Column) -> Column:
    return {"type": "object", "properties": {name: kind | {"required": True} for name, kind in fields.items()}}


def named(**fields: Column) -> list[Column]:
    return [kind | {"name": name} for name, kind in fields.items()]


def signature(inputs: Sequence[str], outputs: Sequence[Column]) -> dict[str, list[Column]]:
    """Every input is optional, since a request is a list, named columns or tensors. A file is a text, in base64."""
    return {
        "inputs": [TEXT | {"name": name, "required": False} for name in (*POSITIONS, *inputs)],
        "outputs": [column | {"required": True} for column in outputs],
    }
