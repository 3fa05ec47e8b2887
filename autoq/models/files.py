"""Files that are held in memory, as a mapping from a relative path to its bytes."""

import tempfile
from collections.abc import Callable, Mapping
from pathlib import Path, PureWindowsPath
from typing import Any


def files_of(save: Callable[[str], Any], read: Callable[[Path], bytes] = Path.read_bytes) -> dict[str, bytes]:
    """What `save` writes into a folder."""
    with tempfile.TemporaryDirectory() as folder:
        save(folder)
        paths = sorted(path for path in Path(folder).rglob("*") if path.is_file())
        return {path.relative_to(folder).as_posix(): read(path) for path in paths}


def write_files(folder: Path, files: Mapping[str, bytes]) -> None:
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content)


def is_inside(name: Any) -> bool:
    """Whether a name from a manifest stays within its folder."""
    return isinstance(name, str) and not PureWindowsPath(name).anchor and ".." not in PureWindowsPath(name).parts
