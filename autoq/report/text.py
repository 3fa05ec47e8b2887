"""Text for titles, spreadsheets and Markdown. What users wrote stays text."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import pandas as pd


def _cell(value: Any) -> Any:
    return f"'{value}" if isinstance(value, str) and value.lstrip(" ").startswith(tuple("=+-@\t\r")) else value


def write_csv(table: pd.DataFrame, path: Path) -> None:
    """A cell that a spreadsheet would run as a formula gets a leading apostrophe."""
    table.map(_cell).to_csv(path, index=False)


def is_about_size(facts: Mapping[str, Any]) -> bool:
    return facts["objective"] == "size" or (facts["objective"] == "accuracy" and "latency_ms" not in facts["limits"])


def headline(facts: Mapping[str, Any]) -> str:
    if is_about_size(facts):
        return f"{facts['verdict']}, {facts['size_mb'] / facts['float_size_mb']:.0%} of the float size"
    return f"{facts['verdict']}, {facts['speedup']:.2f}× eager float"


def markdown(text: str) -> str:
    return re.sub(r"([\\`*_\[\]<>|~&#!$])", r"\\\1", " ".join(text.split()))


def choice_in_words(choice: str) -> str:
    """A config says to `skip` a layer. A report says what it then is."""
    return "float" if choice == "skip" else choice
