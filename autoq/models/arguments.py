"""Decides which of a factory's arguments may leave the user's config.

A secret can have any name and any look, so text is kept only where it is known to be none.
"""

import ast
import os
import re
import sys
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

from torch import nn

from autoq.models.values import decoded, encoded

_ISSUERS = "api|access|private|bearer|refresh|session|license|hf|hub|huggingface|github|gitlab|databricks|mlflow"
_CREDENTIAL = re.compile(
    rf"(^|_)(password|passwd|passphrase|pwd|secrets?|credentials?|auth|authorization)($|_)"
    rf"|(^|_)({_ISSUERS})_?(token|key)$|^(token|pin)$"
)


def is_credential(name: Any) -> bool:
    """By its name, in any spelling: `api_key`, `apiKey` or `X-API-KEY`."""
    words = re.sub(r"(?<=[a-z])(?=[A-Z])|\W", "_", str(name)).lower()
    return bool(_CREDENTIAL.search(words))


def _leaves(name: Any, value: Any) -> Iterator[tuple[bool, Any]]:
    """Each plain value, and whether it lies under a credential's name."""
    if isinstance(value, Mapping):
        inner = [leaf for key, item in value.items() for leaf in _leaves(key, item)]
    elif isinstance(value, list | tuple | set):
        inner = [leaf for item in value for leaf in _leaves("", item)]
    else:
        inner = [] if value is None or isinstance(value, bool) else [(False, value)]
    for secret, leaf in inner:
        yield secret or is_credential(name), leaf


def _literals_in_code(factory: str, model: nn.Module) -> set[str]:
    """Those of the factory's file, and of the files of the model's classes."""
    place = factory.rpartition(":")[0]
    homes = {place, *(type(part).__module__ for part in model.modules())}
    files = {place, *(getattr(sys.modules.get(home), "__file__", None) or "" for home in homes)}
    found = set()
    for file in (Path(file) for file in files if file.endswith(".py") and os.path.isfile(file)):
        nodes = ast.walk(ast.parse(file.read_bytes()))
        found |= {node.value for node in nodes if isinstance(node, ast.Constant) and isinstance(node.value, str)}
    return found


@dataclass(frozen=True)
class Arguments:
    """A factory's arguments, parted by what may be stored."""

    kept: dict[str, Any]
    credentials: dict[str, Any]  # which give access to something, and so shape no architecture
    unknown: dict[str, Any]  # which hold text that may be a secret, and that may be needed

    @classmethod
    def of(cls, factory: str, args: Mapping[str, Any], model: nn.Module) -> "Arguments":
        literals = cache(lambda: _literals_in_code(factory, model))

        def is_public(leaf: Any) -> bool:
            if not isinstance(leaf, str):
                return isinstance(leaf, int | float)
            is_path = leaf == "" or os.path.exists(leaf)
            is_checkpoint = any(vars(part).get("name_or_path") == leaf for part in model.modules())
            is_name = any(leaf in getattr(module, "__dict__", ()) for module in list(sys.modules.values()))
            return is_path or is_checkpoint or is_name or leaf in literals()

        found = cls({}, {}, {})
        for name, value in args.items():
            leaves = list(_leaves(name, value))
            if leaves and all(secret for secret, _ in leaves):
                found.credentials[name] = value
            elif all(not secret and is_public(leaf) for secret, leaf in leaves):
                found.kept[name] = value
            else:
                found.unknown[name] = value
        return found

    def withheld_texts(self) -> set[str]:
        return {leaf for _, leaf in _leaves("", self.credentials | self.unknown) if isinstance(leaf, str)}


def arguments_of(source: Mapping[str, Any], model: nn.Module) -> Arguments:
    return Arguments.of(source["factory"], decoded(source["args"], {}), model)


def storable(source: dict[str, Any] | None, model: nn.Module) -> dict[str, Any] | None:
    """A model's source with only the names of the arguments that may not be stored."""
    if source is None or "factory" not in source or "withheld" in source:
        return source
    args = arguments_of(source, model)
    withheld = {"credentials": list(args.credentials), "unknown": list(args.unknown)}
    return source | {"args": encoded(args.kept, "args", {}), "withheld": withheld}
