"""The folder of a saved model: a manifest, and data files that it names. docs/saved-format.md describes it."""

import hashlib
import json
import os
import shutil
import tempfile
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from safetensors import SafetensorError

from autoq.errors import InputError, writing

FORMAT_VERSION = 1
MANIFEST = "manifest.json"
_KINDS: dict[str, Any] = {
    "runtime": str,
    "plan": dict,
    "machine": dict,
    "source": dict | None,
    "bytes": int,
    "sha256": str,
}


def _checksum(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _flush(path: Path) -> None:
    with path.open("rb+") as file:
        os.fsync(file.fileno())


def _held_name(entry: Mapping[str, Any]) -> str:
    return f".{entry['sha256'][:16]}.previous"


def write(folder: Path, manifest: Mapping[str, Any], name: str, write_data: Callable[[Path], Any]) -> None:
    """Replaces the model in `folder`. Whenever it is cut short, the folder holds the old model or the new one."""
    with writing(folder, SafetensorError):
        _write(folder, manifest, name, write_data)


def _write(folder: Path, manifest: Mapping[str, Any], name: str, write_data: Callable[[Path], Any]) -> None:
    if folder.exists() and not folder.is_dir():
        raise InputError(f"{folder} is a file; a saved model is a folder")
    folder.mkdir(parents=True, exist_ok=True)
    old = _read_manifest(folder)["data"] if (folder / MANIFEST).exists() else None
    if old is None and (folder / name).exists() and not any(folder.glob(".saving-*")):
        raise InputError(f"{folder / name} exists and is not autoq's; choose another folder")
    draft = Path(tempfile.mkdtemp(prefix=".saving-", dir=folder))
    try:
        write_data(draft / name)
        entry = {"file": name, "bytes": (draft / name).stat().st_size, "sha256": _checksum(draft / name)}
        text = json.dumps({"format": "autoq", "format_version": FORMAT_VERSION, **manifest, "data": entry}, indent=1)
        (draft / MANIFEST).write_text(text, encoding="utf-8")
        shutil.copymode(draft / MANIFEST, draft / name)  # safetensors writes for its owner alone
        _flush(draft / name)
        _flush(draft / MANIFEST)
        # Two files cannot be replaced at once. The old data steps aside, to where the old manifest also leads.
        if old and (folder / old["file"]).exists() and not (folder / _held_name(old)).exists():
            (folder / old["file"]).replace(folder / _held_name(old))
        (draft / name).replace(folder / name)
        (draft / MANIFEST).replace(folder / MANIFEST)
    finally:
        shutil.rmtree(draft)
    for leftover in folder.glob(".*.previous"):
        leftover.unlink()
    for leftover in folder.glob(".saving-*"):
        shutil.rmtree(leftover)


def _read_manifest(folder: Path) -> dict[str, Any]:
    path = folder / MANIFEST
    if not path.is_file():
        raise InputError(f"{folder} is not a saved autoq model: it has no {MANIFEST}")
    try:
        manifest = json.loads(path.read_bytes())
    except ValueError as error:
        raise InputError(f"{path} is truncated or damaged: {error}") from None
    if not isinstance(manifest, dict) or manifest.get("format") != "autoq":
        raise InputError(f"{path} is not an autoq manifest")
    version = manifest.get("format_version")
    if not isinstance(version, int) or version > FORMAT_VERSION:
        raise InputError(
            f"{path} has format version {version}, newer than this autoq's {FORMAT_VERSION}; upgrade autoq"
        )
    entry = manifest.get("data")
    if not isinstance(entry, dict) or entry.get("file") not in ("model.safetensors", "model.onnx"):
        raise InputError(f"{path} is damaged: it names no data file")
    for key, kind in _KINDS.items():
        if not isinstance((entry if key in ("bytes", "sha256") else manifest).get(key, ...), kind):
            raise InputError(f'{path} is damaged: its "{key}" is missing, or of the wrong kind')
    return manifest


def read(folder: Path) -> tuple[dict[str, Any], Path]:
    """The manifest, and the data file that goes with it."""
    manifest = _read_manifest(folder)
    held = folder / _held_name(manifest["data"])
    path = held if held.is_file() else folder / manifest["data"]["file"]
    if not path.is_file():
        raise InputError(f"{path} is missing")
    return manifest, path


def verify(path: Path, entry: Mapping[str, Any]) -> None:
    size = path.stat().st_size
    if size < entry["bytes"]:
        raise InputError(f"{path} is truncated: it has {size} of {entry['bytes']} bytes")
    if _checksum(path) != entry["sha256"]:
        raise InputError(f"{path} is damaged, or belongs to another model: its checksum is not the manifest's")
