"""What a saved model's manifest holds, in the current format. docs/saved-format.md describes each key."""

from typing import Any, TypedDict


class File(TypedDict):
    file: str
    bytes: int
    sha256: str


class Description(TypedDict):
    """The part that describes the model. What does not apply to its runtime is empty."""

    runtime: str
    plan: dict[str, Any]
    machine: dict[str, Any]
    source: dict[str, Any] | None
    evidence: dict[str, Any] | None
    signature: dict[str, Any]
    rewrites: dict[str, Any]
    architecture: dict[str, Any]
    dtypes: dict[str, str]
    aliases: dict[str, str]
    tables: dict[str, str]
    forms: dict[str, Any]
    state: dict[str, Any]


class Manifest(Description):
    format: str
    format_version: int
    data: File
    companions: list[File]
