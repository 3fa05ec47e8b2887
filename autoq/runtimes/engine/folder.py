"""Puts an exported engine's folder in place, once all of it is written and checked."""

import re
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

from autoq.engine.program.folder import FILE
from autoq.errors import InputError, writing
from autoq.runtimes.engine.model import is_engine_folder

# What turns texts, images or sounds into inputs, and config.json, which names the labels.
_COMPANION = re.compile(
    r"(config|tokenizer(_config)?|special_tokens_map|added_tokens|(pre)?processor_config|normalizer)\.json"
    r"|vocab\.(txt|json)|merges\.txt|chat_template\.jinja|[\w.]+\.(model|spm)"
)


def companions_among(files: Mapping[str, bytes]) -> dict[str, bytes]:
    return {name: content for name, content in files.items() if _COMPANION.fullmatch(name)}


def check_place(folder: Path) -> None:
    if folder.exists() and not folder.is_dir():
        raise InputError(f"{folder} is a file; an exported engine is a folder")
    if folder.is_dir() and any(folder.iterdir()) and not is_engine_folder(folder):
        raise InputError(f"{folder} holds files and no exported engine; name a new folder")


def _replace_files(folder: Path, draft: Path) -> None:
    """Each file is replaced and none is written into, since a running process may have it mapped."""
    files = sorted((path for path in draft.rglob("*") if path.is_file()), key=lambda path: path.name == FILE)
    for path in files:
        place = folder / path.relative_to(draft)
        place.parent.mkdir(parents=True, exist_ok=True)
        path.replace(place)


@contextmanager
def drafted(folder: Path) -> Iterator[Path]:
    """An empty folder, whose files move to `folder` if the block ends well. Other files that are there stay."""
    check_place(folder)
    with writing(folder):
        folder.parent.mkdir(parents=True, exist_ok=True)
        # An existing folder may be a mount point, which no file can be moved into from outside.
        with tempfile.TemporaryDirectory(prefix=".exporting-", dir=folder if folder.exists() else folder.parent) as top:
            draft = Path(top, "draft")  # unlike a temporary folder, it has the usual permissions
            draft.mkdir()
            yield draft
            if folder.exists():
                _replace_files(folder, draft)
            else:
                draft.rename(folder)
