"""Reads CSV, TSV, JSONL and Parquet into columns of text, with each row's place in its file."""

import ast
import csv
import io
import json
from collections.abc import Collection, Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from autoq.errors import InputError, nearest, one_line

_SEPARATORS = "\t,;|"
_HEADER_WITHIN = 20  # lines; a title or notes may stand above the header


def _plain(name: object) -> str:
    return str(name).strip().casefold()


def read_text(path: Path, newline: str | None = None) -> str:
    try:
        with path.open(encoding="utf-8-sig", newline=newline) as file:
            return file.read()
    except OSError as error:
        raise InputError(f"{path}: {error.strerror}") from None
    except UnicodeError as error:
        raise InputError(f"{path} is not UTF-8 text ({error}); save it as UTF-8") from None


def _missing(path: Path, wanted: Sequence[str], present: Sequence[object]) -> InputError:
    absent = next(name for name in wanted if _plain(name) not in map(_plain, present))
    return InputError(f'{path} has no column "{absent}"{nearest(absent, map(str, present))}')


def _header(path: Path, lines: list[str], wanted: Sequence[str]) -> tuple[int, str, list[str]]:
    """The header's line, its separator and its names."""
    usual = "\t" if path.suffix.lower() == ".tsv" else ","
    readings = [
        (number, separator, next(csv.reader([line[:100_000]], delimiter=separator), []))
        for number, line in enumerate(lines[:_HEADER_WITHIN])
        for separator in usual + _SEPARATORS
    ]
    if not any(names for _, _, names in readings):
        raise InputError(f"{path} is empty")
    best = max(readings, key=lambda r: (len(set(map(_plain, wanted)) & set(map(_plain, r[2]))), -r[0] if r[2] else -99))
    if not set(map(_plain, wanted)) <= set(map(_plain, best[2])):
        raise _missing(path, wanted, best[2])
    return best


def _parsed(lines: list[str], separator: str, width: int) -> list[tuple[int, list[str]]] | None:
    """The rows as the csv library reads them, each with its first line's place. None if they are not well formed."""
    reader, found, start = csv.reader(lines, delimiter=separator, strict=True), [], 0
    limit = csv.field_size_limit(2**31 - 1)
    try:
        for cells in reader:
            found.append((start, cells))
            start = reader.line_num
    except csv.Error:
        return None
    finally:
        csv.field_size_limit(limit)
    return None if any("".join(cells[width:]).strip() for _, cells in found) else found


def _records(lines: list[str], separator: str, width: int) -> Iterator[tuple[int, list[str]]]:
    """A file that is not well formed was written without quoting. Each of its lines is a row, with its quote marks."""
    if (whole := _parsed(lines, separator, width)) is not None:
        yield from whole
        return
    for place, line in enumerate(lines):
        own = _parsed([line], separator, width)
        yield place, own[0][1] if own and len(own[0][1]) >= width else line.rstrip("\r\n").split(separator)


def _delimited(path: Path, wanted: Sequence[str]) -> pd.DataFrame:
    # pandas' own parser would let a lone quote mark join rows, and it does not keep line numbers.
    lines = io.StringIO(read_text(path, newline=""), newline="").readlines()
    number, separator, names = _header(path, lines, wanted)
    rows = {}
    for place, cells in _records(lines[number + 1 :], separator, len(names)):
        line = number + 2 + place
        if any(cell.strip() for cell in cells[len(names) :]):
            raise InputError(
                f"{path}, row {line}: {len(cells)} fields, but the header has {len(names)}; quote the text"
            )
        if any(cell.strip() for cell in cells):
            rows[line] = (cells + [""] * len(names))[: len(names)]
    return pd.DataFrame(list(rows.values()), index=list(rows), columns=names, dtype=object)


def _json_lines(path: Path, wanted: Sequence[str]) -> pd.DataFrame:
    rows = {}
    for number, line in enumerate(read_text(path).split("\n"), 1):
        if line.strip():
            try:
                rows[number] = json.loads(line)
            except (ValueError, RecursionError) as error:
                raise InputError(f"{path}, row {number}: not valid JSON ({error})") from None
            if not isinstance(rows[number], dict):
                raise InputError(f"{path}, row {number}: expected a JSON object")
    return pd.DataFrame(list(rows.values()), index=list(rows), dtype=object)


def _parquet(path: Path, wanted: Sequence[str]) -> pd.DataFrame:
    try:
        table = pd.read_parquet(path)
    except (OSError, ValueError) as error:
        raise InputError(f"{path} cannot be read as Parquet ({one_line(error)})") from None
    return table.set_axis(range(1, len(table) + 1)).astype(object)


_READERS = {
    ".csv": _delimited,
    ".tsv": _delimited,
    ".txt": _delimited,
    ".jsonl": _json_lines,
    ".ndjson": _json_lines,
    ".parquet": _parquet,
}


def is_table(path: Path) -> bool:
    return path.suffix.lower() in _READERS.keys() - {".txt"}


def _as_text(cell: object) -> str:
    if isinstance(cell, list | dict | np.ndarray):
        return json.dumps(cell, default=lambda own: own.tolist(), ensure_ascii=False)
    return str(cell)


def as_list(cell: str) -> Any:
    """What a cell holds if it is a list or a mapping, in JSON or as pandas writes one. Else None."""
    for read in (json.loads, ast.literal_eval) if cell.strip().startswith(("[", "{")) else ():
        with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            if isinstance(found := read(cell.strip()), list | dict):
                return found
    return None


def read_table(
    path: Path, wanted: Sequence[str], may_be_blank: Collection[str] = (), optional: Sequence[str] = ()
) -> pd.DataFrame:
    """The `wanted` columns as text, indexed by row. Only wholly empty rows are passed over."""
    if path.suffix.lower() not in _READERS:
        raise InputError(f"{path}: expected a .csv, .tsv, .jsonl or .parquet file")
    table = _READERS[path.suffix.lower()](path, wanted)
    if table.empty:
        raise InputError(f"{path} has no rows")
    columns = {}
    for name in (*wanted, *(own for own in optional if _plain(own) in map(_plain, table.columns))):
        places = [i for i, found in enumerate(table.columns) if found == name]
        places = places or [i for i, found in enumerate(table.columns) if _plain(found) == _plain(name)]
        if len(places) != 1:
            raise (
                InputError(f'{path} has {len(places)} columns named "{name}"')
                if places
                else _missing(path, [name], table.columns)
            )
        column = table.iloc[:, places[0]]
        columns[name] = column.where(column.notna(), "").map(_as_text)
        empty = columns[name].str.strip() == ""
        if empty.any() and name not in may_be_blank:
            raise InputError(f'{path}, row {empty.idxmax()}: "{name}" is empty')
    return pd.DataFrame(columns)
