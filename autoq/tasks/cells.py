"""Lists and mappings that were written into a cell of text: as JSON, or as Python and NumPy print them."""

import ast
import io
import json
import re
import tokenize
from contextlib import suppress
from typing import Any

from autoq.errors import InputError

_OPENING = re.compile(r"[\[{]|\(['\"]|array\(")
_SURELY_NO_PROSE = re.compile(r"""[\[{(]+(['"]|np\.|array\()|array\(\[|\[[\d\s.,-]*\.\.\.""")
_LAYOUT = (tokenize.NL, tokenize.NEWLINE, tokenize.ENDMARKER)
_CONSTANTS = {"nan": None, "null": None, "true": True, "false": False}
_MALFORMED = (ValueError, SyntaxError, TypeError, RecursionError, MemoryError, tokenize.TokenError)


def _with_commas(text: str) -> str:
    """NumPy parts an array's items by spaces alone, and Python would join two such texts into one."""
    parts, after_value = [], False
    for token in tokenize.generate_tokens(io.StringIO(text).readline):
        if token.type in _LAYOUT:
            continue
        if token.type == tokenize.COMMENT:
            raise ValueError("it holds a comment")
        is_atom = token.type in (tokenize.STRING, tokenize.NUMBER, tokenize.NAME) or token.string == "..."
        if after_value and (is_atom or token.string in ("[", "{", "-")):
            parts.append(",")
        parts.append(token.string)
        after_value = is_atom or token.string in ("]", "}", ")")
    return " ".join(parts)


def _value(node: ast.expr | None) -> Any:
    """Nothing is run: `array(x, dtype=...)` and `np.int64(x)` both stand for x."""
    match node:
        case ast.List(items) | ast.Tuple(items) | ast.Set(items):
            return [_value(item) for item in items]
        case ast.Dict(keys, values):
            return {_value(key): _value(value) for key, value in zip(keys, values, strict=True)}
        case ast.Call(ast.Name("array" | "list") | ast.Attribute(ast.Name("np" | "numpy")), [argument]):
            return _value(argument)
        case ast.Name(name) if name in _CONSTANTS:
            return _CONSTANTS[name]
    if node is None or (value := ast.literal_eval(node)) is ...:
        raise ValueError("items were left out")
    return value


def structure_in(cell: Any, where: str) -> list[Any] | dict[Any, Any] | None:
    """The list or mapping that a cell holds. None if it holds plain text."""
    if isinstance(cell, list | dict):
        return cell
    if not isinstance(cell, str) or not _OPENING.match(text := cell.strip()):
        return None
    with suppress(*_MALFORMED):
        return json.loads(text)
    with suppress(*_MALFORMED):
        if isinstance(value := _value(ast.parse(_with_commas(text), mode="eval").body), list | dict):
            return value
    if _SURELY_NO_PROSE.match(text):
        raise InputError(
            f"{where}: the list {text[:40]} is cut short or malformed. NumPy prints only the ends of a long array, "
            "so save such a table as Parquet or JSONL"
        )
    return None


def items_in(cell: Any, where: str, separator: str) -> list[str]:
    """The items of a list, or of a text with the pattern `separator` between them."""
    items = structure_in(cell, where)
    if items is None:
        return [item for item in re.split(separator, str(cell)) if item.strip()]
    if isinstance(items, dict) or any(isinstance(item, list | dict) for item in items):
        raise InputError(f"{where}: expected a flat list, found {str(items)[:40]}")
    if None in items:
        raise InputError(f"{where}: item {items.index(None) + 1} of the list is null")
    return [str(item) for item in items]
