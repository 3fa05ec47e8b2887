"""The folder of a saved model: a manifest, and data files that it names. docs/saved-format.md describes it."""

import hashlib
import json
import os
import shutil
import tempfile
import warnings
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, cast, get_origin, get_type_hints

from safetensors import SafetensorError

from autoq.errors import InputError, one_line, writing
from autoq.models.files import is_inside, write_files
from autoq.storage import migrations
from autoq.storage.manifest import Description, File, Manifest

MANIFEST = "manifest.json"


def _checksum(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _flush(path: Path) -> None:
    with path.open("rb+") as file:
        os.fsync(file.fileno())


def _entry(folder: Path, name: str) -> File:
    return {"file": name, "bytes": (folder / name).stat().st_size, "sha256": _checksum(folder / name)}


def _entries(manifest: Manifest) -> list[File]:
    return [manifest["data"], *manifest["companions"]]


def _held_name(entry: Mapping[str, Any]) -> str:
    return f".{entry['sha256'][:16]}.previous"


def _place(folder: Path, entry: Mapping[str, Any]) -> Path:
    held = folder / _held_name(entry)
    return held if held.is_file() else folder / entry["file"]


def write(
    folder: Path,
    description: Description,
    name: str,
    write_data: Callable[[Path], Any],
    companions: Mapping[str, bytes],
) -> None:
    """Replaces the model in `folder`. Whenever it is cut short, the folder holds the old model or the new one."""
    with writing(folder, SafetensorError):
        if folder.exists() and not folder.is_dir():
            raise InputError(f"{folder} is a file; a saved model is a folder")
        folder.mkdir(parents=True, exist_ok=True)
        old = _entries(_read_manifest(folder)) if (folder / MANIFEST).exists() else []
        if not old and (folder / name).exists() and not any(folder.glob(".saving-*")):
            raise InputError(f"{folder / name} exists and is not autoq's; choose another folder")
        companions = _but_the_users(folder, old, companions)
        draft = Path(tempfile.mkdtemp(prefix=".saving-", dir=folder))
        try:
            write_data(draft / name)
            write_files(draft, companions)
            _swap(folder, draft, old, description, [_entry(draft, own) for own in (name, *companions)])
        finally:
            shutil.rmtree(draft)
        for leftover in folder.glob(".*.previous"):
            leftover.unlink()
        for leftover in folder.glob(".saving-*"):
            shutil.rmtree(leftover)


def _is_unchanged(folder: Path, entry: Mapping[str, Any]) -> bool:
    return _place(folder, entry).is_file() and _checksum(_place(folder, entry)) == entry["sha256"]


def _but_the_users(folder: Path, old: list[File], companions: Mapping[str, bytes]) -> dict[str, bytes]:
    """A file that the user put there, or has edited, stays."""
    ours = {entry["file"] for entry in old[1:] if _is_unchanged(folder, entry)}
    present = [name for name in companions if name not in ours and (folder / name).exists()]
    if theirs := [name for name in present if (folder / name).read_bytes() != companions[name]]:
        warnings.warn(f"{folder} has its own {', '.join(theirs)}, which autoq leaves as they are", stacklevel=4)
    return {name: content for name, content in companions.items() if name not in theirs}


def _swap(folder: Path, draft: Path, old: list[File], description: Description, new: list[File]) -> None:
    version = {"format": "autoq", "format_version": migrations.MANIFEST.version}
    text = json.dumps({**version, **description, "data": new[0], "companions": new[1:]}, indent=1)
    (draft / MANIFEST).write_text(text, encoding="utf-8")
    shutil.copymode(draft / MANIFEST, draft / new[0]["file"])  # safetensors writes for its owner alone
    names = [*(entry["file"] for entry in new), MANIFEST]
    for name in names:
        _flush(draft / name)
    # Files cannot be replaced all at once. The old ones step aside, to where the old manifest also leads.
    for entry in old:
        ours = entry is old[0] or _is_unchanged(folder, entry)
        if ours and (folder / entry["file"]).exists() and not (folder / _held_name(entry)).exists():
            (folder / entry["file"]).replace(folder / _held_name(entry))
    for name in names:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (draft / name).replace(folder / name)


def _check_kinds(path: Path, found: Mapping[str, Any], shape: type) -> None:
    for key, hint in get_type_hints(shape).items():
        kind = dict if hint is File else get_origin(hint) or hint
        if hint == dict[str, Any] | None:
            kind = dict | None
        if not isinstance(found.get(key, ...), kind):
            raise InputError(f'{path} is damaged: its "{key}" is missing, or of the wrong kind')


def _read_manifest(folder: Path) -> Manifest:
    path = folder / MANIFEST
    if not path.is_file():
        raise InputError(f"{folder} is not a saved autoq model: it has no {MANIFEST}")
    try:
        manifest = json.loads(path.read_bytes())
    except ValueError as error:
        raise InputError(f"{path} is truncated or damaged: {error}") from None
    if not isinstance(manifest, dict) or manifest.get("format") != "autoq":
        raise InputError(f"{path} is not an autoq manifest")
    try:
        manifest = migrations.MANIFEST.upgraded(manifest, manifest.get("format_version"), path)
    except (KeyError, TypeError, AttributeError) as error:
        cause = f"it has no {error}" if isinstance(error, KeyError) else one_line(error)
        raise InputError(f"{path} is damaged: {cause}") from None
    entry = manifest.get("data")
    if not isinstance(entry, dict) or entry.get("file") not in ("model.safetensors", "model.onnx"):
        raise InputError(f"{path} is damaged: it names no data file")
    _check_kinds(path, manifest, Manifest)
    _check_kinds(path, entry, File)
    if not all(
        isinstance(own, dict) and is_inside(own.get("file")) and str(own.get("sha256", "")).isalnum()
        for own in manifest["companions"]
    ):
        raise InputError(f'{path} is damaged: its "companions" are not files of the folder')
    return cast(Manifest, manifest)


def read(folder: Path) -> tuple[Manifest, Path]:
    """The manifest, and the data file that goes with it."""
    manifest = _read_manifest(folder)
    if not (path := _place(folder, manifest["data"])).is_file():
        raise InputError(f"{path} is missing")
    return manifest, path


def read_companions(folder: Path, manifest: Manifest) -> dict[str, bytes]:
    """Those that are there. A user may edit or delete them."""
    places = {entry["file"]: _place(folder, entry) for entry in _entries(manifest)[1:]}
    return {name: place.read_bytes() for name, place in places.items() if place.is_file()}


def verify(path: Path, entry: Mapping[str, Any]) -> None:
    size = path.stat().st_size
    if size < entry["bytes"]:
        raise InputError(f"{path} is truncated: it has {size} of {entry['bytes']} bytes")
    if _checksum(path) != entry["sha256"]:
        raise InputError(f"{path} is damaged, or belongs to another model: its checksum is not the manifest's")
