"""Finds the secrets in a user's code and objects, and overwrites them in what is sent."""

import ast
import os
import sys
from collections.abc import Collection, Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from types import ModuleType
from typing import Any

from torch import nn

from autoq.models.arguments import is_credential
from autoq.passwords import secrets_of_uris

_SHORTEST_SECRET = 6  # shorter text also occurs by chance


def secrets_in(value: Any) -> set[str]:
    """Those of the URIs in a text, or a dictionary's texts under a credential's name. It does not look deeper."""
    if isinstance(value, str):
        return secrets_of_uris(value)
    if not isinstance(value, dict):
        return set()
    texts = [(name, item) for name, item in value.items() if isinstance(name, str) and isinstance(item, str)]
    return {item for name, item in texts if is_credential(name)}


def _literals(tree: ast.AST) -> Iterator[Any]:
    """Each constant; and as a dictionary, each that is a keyword argument or a dictionary's item."""
    for node in ast.walk(tree):
        match node:
            case ast.Constant(value):
                yield value
            case ast.keyword(name, ast.Constant(value)):
                yield {name: value}
            case ast.Dict(keys, values):
                for key, item in zip(keys, values, strict=True):
                    if isinstance(key, ast.Constant) and isinstance(item, ast.Constant):
                        yield {key.value: item.value}


def known_secrets(model: nn.Module, modules: Iterable[ModuleType]) -> set[str]:
    """Those of the environment, the model's attributes, and the globals and source of the user's modules."""
    modules = [sys.modules["__main__"], *modules]
    found = {value for name, value in os.environ.items() if name.upper().endswith(("_TOKEN", "_KEY"))}
    places: list[Any] = [dict(os.environ), *map(vars, [*modules, *model.modules()])]
    for file in {str(vars(module).get("__file__")) for module in modules}:
        with suppress(OSError, SyntaxError, ValueError):  # it has no source, or that was edited since it ran
            places += _literals(ast.parse(Path(file).read_bytes())) if file.endswith(".py") else []
    return found.union(*map(secrets_in, places)) - {os.environ.get("PWD")}


def blanked(content: bytes, secrets: Collection[str]) -> bytes:
    """Lengths stay, since a pickle records them."""
    encoded = [text.encode(errors="surrogatepass") for text in secrets if len(text) >= _SHORTEST_SECRET]
    for secret in sorted(encoded, key=len, reverse=True):
        content = content.replace(secret, b"*" * len(secret))
    return content
