"""Keeps users' text as text in spreadsheets and Markdown."""

import re
from pathlib import Path
from typing import Any

import pandas as pd


def _cell(value: Any) -> Any:
    return f"'{value}" if isinstance(value, str) and value.lstrip(" ").startswith(tuple("=+-@\t\r")) else value


def write_csv(table: pd.DataFrame, path: Path) -> None:
    """A cell that a spreadsheet would run as a formula gets a leading apostrophe."""
    table.map(_cell).to_csv(path, index=False)


def markdown(text: str) -> str:
    return re.sub(r"([\\`*_\[\]<>|~&#!$])", r"\\\1", " ".join(text.split()))
