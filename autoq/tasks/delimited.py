"""Reads CSV and TSV. pandas' own parser would let a lone quote mark join rows, and it keeps no line numbers."""

import csv
import io
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import pandas as pd

from autoq.errors import InputError, nearest

_SEPARATORS = "\t,;|"
_HEADER_WITHIN = 20  # lines; a title or notes may stand above the header


class _Record(NamedTuple):
    line: int  # the number of its first one
    lines: Sequence[str]
    cells: list[str]


class NoSuchColumn(InputError):
    """The table's header lacks a wanted name."""


def plain(name: object) -> str:
    """A column's name as it is compared."""
    return str(name).strip().casefold()


def no_such_column(path: Path, name: str, present: Sequence[object]) -> NoSuchColumn:
    return NoSuchColumn(f'{path} has no column "{name}"{nearest(name, map(str, present))}')


def read_text(path: Path, newline: str | None = None) -> str:
    try:
        with path.open(encoding="utf-8-sig", newline=newline) as file:
            return file.read()
    except OSError as error:
        raise InputError(f"{path}: {error.strerror}") from None
    except UnicodeError as error:
        raise InputError(f"{path} is not UTF-8 text ({error}); save it as UTF-8") from None


def _absent(wanted: Sequence[str], names: Sequence[str]) -> list[str]:
    """A name such as answers.text may be a field of the column answers."""
    present = set(map(plain, names))
    return [name for name in wanted if present.isdisjoint({plain(name), plain(name).partition(".")[0]})]


def _header(path: Path, lines: list[str], wanted: Sequence[str]) -> tuple[int, str, list[str]]:
    """The header's place, its separator and its names."""
    usual = "\t" if path.suffix.lower() == ".tsv" else ","
    readings = [
        (place, separator, names)
        for place, line in enumerate(lines[:_HEADER_WITHIN])
        for separator in usual + _SEPARATORS
        if (names := next(csv.reader([line[:100_000]], delimiter=separator), []))
    ]
    if not readings:
        raise InputError(f"{path} is empty")
    place, separator, names = min(readings, key=lambda reading: len(_absent(wanted, reading[2])))
    if absent := _absent(wanted, names):
        raise no_such_column(path, absent[0], names)
    return place, separator, names


def _quoted(lines: Sequence[str], first: int, separator: str, width: int) -> list[_Record] | None:
    """The records as the csv library reads them. None if they are not well formed."""
    reader, records, start = csv.reader(lines, delimiter=separator, strict=True), [], 0
    limit = csv.field_size_limit(2**31 - 1)
    try:
        for cells in reader:
            records.append(_Record(first + start, lines[start : reader.line_num], cells))
            start = reader.line_num
    except csv.Error:
        return None
    finally:
        csv.field_size_limit(limit)
    return None if any("".join(record.cells[width:]).strip() for record in records) else records


def _unquoted(lines: Sequence[str], first: int, separator: str) -> list[_Record]:
    return [_Record(number, [line], line.rstrip("\r\n").split(separator)) for number, line in enumerate(lines, first)]


def _has_bare_quote(record: _Record) -> bool:
    """A writer that quotes would have put such a cell between quote marks, and doubled its own."""
    text = "".join(record.lines)
    return any('"' in cell and '"{}"'.format(cell.replace('"', '""')) not in text for cell in record.cells)


def _are_whole_rows(lines: Sequence[str], width: int) -> bool:
    return all(line.count("\t") == width - 1 for line in lines if line.strip())


def _records(path: Path, lines: list[str], first: int, separator: str, width: int, tsv: bool) -> list[_Record]:
    """`tsv` says that the file may have no quoting at all, as is usual with tabs."""
    records = _quoted(lines, first, separator, width)
    if tsv and (records is None or any(map(_has_bare_quote, records))) and _are_whole_rows(lines, width):
        return _unquoted(lines, first, separator)
    if records is None:  # so each line is a row, with its quote marks as text unless they are in order
        records = []
        for as_it_stands in _unquoted(lines, first, separator):
            if len(as_it_stands.cells) < width and as_it_stands.lines[0].count('"') % 2:
                raise InputError(
                    f"{path}, row {as_it_stands.line}: this seems a part of a quoted text over several lines, but "
                    "quote marks elsewhere in the file are out of order. Double each one that is inside a text"
                )
            alone = _quoted(as_it_stands.lines, as_it_stands.line, separator, width)
            records.append(alone[0] if alone and len(alone[0].cells) >= width else as_it_stands)
    for record in records if tsv else ():
        # Rows may lack their last tabs, so lines that merely all have one may be rows as well.
        filled = [line for line in record.lines if line.strip()]
        if len(filled) > 1 and all("\t" in line or width == 1 for line in filled):
            raise InputError(
                f"{path}, row {record.line}: a quote mark opens there and closes on line "
                f"{record.line + len(record.lines) - 1}, so these lines are either one row or {len(filled)}. "
                "Save the file as CSV, JSONL or Parquet"
            )
    return records


def read_delimited(path: Path, wanted: Sequence[str]) -> pd.DataFrame:
    lines = io.StringIO(read_text(path, newline=""), newline="").readlines()
    place, separator, names = _header(path, lines, wanted)
    tsv = separator == "\t" and '"' not in lines[place]
    rows, width = {}, len(names)
    for line, _, cells in _records(path, lines[place + 1 :], place + 2, separator, width, tsv):
        if any(cell.strip() for cell in cells[width:]):
            raise InputError(f"{path}, row {line}: {len(cells)} fields, but the header has {width}; quote the text")
        is_header = width > 1 and cells == names  # again, where files were joined
        if any(cell.strip() for cell in cells) and not is_header:
            rows[line] = (cells + [""] * width)[:width]
    return pd.DataFrame(list(rows.values()), index=list(rows), columns=names, dtype=object)
