"""Reads CSV, TSV, JSON and Parquet into columns, with each row's place in its file."""

import json
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import pandas as pd

from autoq.errors import InputError, one_line, require
from autoq.tasks.cells import structure_in
from autoq.tasks.delimited import no_such_column, plain, read_delimited, read_text


def _frame(path: Path, records: dict[int, Any]) -> pd.DataFrame:
    for number, record in records.items():
        if not isinstance(record, dict):
            raise InputError(f"{path}, row {number}: expected a JSON object")
    return pd.DataFrame(list(records.values()), index=list(records), dtype=object)


def _json_lines(path: Path) -> pd.DataFrame:
    records = {}
    for number, line in enumerate(read_text(path).split("\n"), 1):
        if line.strip():
            try:
                records[number] = json.loads(line)
            except (ValueError, RecursionError) as error:
                raise InputError(f"{path}, row {number}: not valid JSON ({error})") from None
    return _frame(path, records)


def json_in(path: Path) -> Any:
    """What a .json file holds. None if that is a value on each line, as the datasets library writes."""
    try:
        return json.loads(read_text(path))
    except InputError:
        raise
    except (ValueError, RecursionError) as error:
        if getattr(error, "msg", None) == "Extra data":
            return None
        raise InputError(f"{path} is not valid JSON ({error})") from None


def _json(path: Path) -> pd.DataFrame:
    """A list of rows, alone or under the key "data"."""
    if (whole := json_in(path)) is None:
        return _json_lines(path)
    records = whole.get("data", [whole]) if isinstance(whole, dict) else whole
    return _frame(path, dict(enumerate(records if isinstance(records, list) else [records], 1)))


@contextmanager
def _parquet_file(path: Path) -> Iterator[Any]:
    if not path.exists():
        raise InputError(f"{path}: No such file or directory")
    errors = OSError, require("pyarrow", "tasks").ArrowException
    try:
        yield require("pyarrow.parquet", "tasks").ParquetDataset(path.absolute())
    except errors as error:
        raise InputError(f"{path} cannot be read as Parquet ({one_line(error)})") from None


def _parquet(path: Path, wanted: Sequence[str]) -> pd.DataFrame:
    """Only the wanted columns are read, since another may hold gigabytes of images."""
    heads = {plain(part) for name in wanted for part in (name, name.partition(".")[0])}
    with _parquet_file(path) as file:
        names = file.schema.names
        table = file.read([name for name in names if plain(name) in heads])
    index = range(1, table.num_rows + 1)
    columns = {name: pd.Series(values, index, dtype=object) for name, values in table.to_pydict().items()}
    return pd.DataFrame(columns, index).reindex(columns=names)


def class_names(path: Path, column: str) -> list[str]:
    """The name of each id in a column of labels, or of lists of labels, where the datasets library stored them."""
    if path.suffix.lower() != ".parquet":
        return []
    with _parquet_file(path) as file:
        stored = (file.schema.metadata or {}).get(b"huggingface", b"{}")
    try:
        features = json.loads(stored).get("info", {}).get("features") or {}
        feature = features.get(column) or {plain(name): kind for name, kind in features.items()}.get(plain(column), {})
        item = feature[0] if isinstance(feature, list) else feature.get("feature", feature)
        return [str(name) for name in item["names"]] if item.get("_type") == "ClassLabel" else []
    except (ValueError, LookupError, AttributeError, TypeError) as error:
        raise InputError(f"{path}: its description of its columns is damaged ({one_line(error)})") from None


def is_table(path: Path) -> bool:
    return path.suffix.lower() in (".csv", ".tsv", ".json", ".jsonl", ".ndjson", ".parquet")


def _read(path: Path, wanted: Sequence[str], optional: Sequence[str]) -> pd.DataFrame:
    match path.suffix.lower():
        case ".csv" | ".tsv" | ".txt":
            return read_delimited(path, wanted)
        case ".jsonl" | ".ndjson":
            return _json_lines(path)
        case ".json":
            return _json(path)
        case ".parquet":
            return _parquet(path, [*wanted, *optional])
    raise InputError(f"{path}: expected a .csv, .tsv, .jsonl, .json or .parquet file")


def _column(path: Path, table: pd.DataFrame, name: str) -> list[Any] | None:
    """A name such as translation.de, if no column has it, is a field of the column translation."""
    places = [place for place, found in enumerate(table.columns) if found == name]
    places = places or [place for place, found in enumerate(table.columns) if plain(found) == plain(name)]
    if len(places) > 1:
        raise InputError(f'{path} has {len(places)} columns named "{name}"')
    if places:
        column = table.iloc[:, places[0]]
        return [cell if filled else None for cell, filled in zip(column, column.notna(), strict=True)]
    head, _, field = name.rpartition(".")
    if not head or (cells := _column(path, table, head)) is None:
        return None
    records = [structure_in(cell, f"{path}, row {row}") for row, cell in zip(table.index, cells, strict=True)]
    values = [record.get(field) if isinstance(record, dict) else None for record in records]
    return None if all(value is None for value in values) else values


def _text(cell: Any, where: str, name: str) -> str:
    if isinstance(cell, dict):
        raise InputError(
            f'{where}: "{name}" has the fields {list(cell)}; name one, as in "{name}.{min(cell, default="")}"'
        )
    if isinstance(cell, list):
        raise InputError(f'{where}: "{name}" holds a list, but this model takes one value there')
    try:
        return cell.decode() if isinstance(cell, bytes) else str(cell)
    except UnicodeError:
        raise InputError(f'{where}: "{name}" holds bytes that are not UTF-8 text') from None


def read_table(
    path: Path,
    wanted: Sequence[str],
    may_be_blank: Collection[str] = (),
    optional: Sequence[str] = (),
    structured: Collection[str] = (),
) -> pd.DataFrame:
    """Columns as text, indexed by row. The `structured` ones keep their lists, mappings and bytes."""
    table = _read(path, wanted, optional)
    if not len(table):
        raise InputError(f"{path} has no rows")
    columns = {}
    for name in (*wanted, *optional):
        if (cells := _column(path, table, name)) is None:
            if name in wanted:
                raise no_such_column(path, name, table.columns)
            continue
        for place, (row, cell) in enumerate(zip(table.index, cells, strict=True)):
            if name in structured and isinstance(cell, list | dict | bytes):
                continue
            cells[place] = "" if cell is None else _text(cell, f"{path}, row {row}", name)
            if not cells[place].strip() and name not in may_be_blank:
                raise InputError(f'{path}, row {row}: "{name}" is empty')
        columns[name] = pd.Series(cells, table.index, dtype=object)
    return pd.DataFrame(columns)
