"""Puts an exported engine's folder in place, once all of it is written and checked."""

import hashlib
import re
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

from autoq.engine.program.folder import FILE
from autoq.errors import InputError, writing
from autoq.models.files import is_inside
from autoq.models.transformers.companions import CARD
from autoq.runtimes.engine.model import is_engine_folder

CARD_TITLE = "# A model quantized by autoq"
CHECKSUMS = "SHA256SUMS"  # as sha256sum writes them, of all files but the card, to which people add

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
    if (card := folder / CARD).is_file() and CARD_TITLE.encode() not in card.read_bytes():
        raise InputError(f"{card} is not an export's card, and would be lost; name a new folder")


def _checksum(file: Path) -> str:
    with file.open("rb") as stream:
        return hashlib.file_digest(stream, "sha256").hexdigest()


def _write_checksums(folder: Path) -> None:
    names = sorted(path.relative_to(folder).as_posix() for path in folder.rglob("*") if path.is_file())
    lines = [f"{_checksum(folder / name)}  {name}\n" for name in names if name != CARD]
    (folder / CHECKSUMS).write_bytes("".join(lines).encode())


def _listed_files(folder: Path) -> dict[str, str]:
    """The checksum with which each was exported. Some may be gone, since a server needs only one language's."""
    text = (folder / CHECKSUMS).read_bytes().decode(errors="replace") if (folder / CHECKSUMS).is_file() else ""
    listed = {name: checksum for checksum, _, name in (line.partition("  ") for line in text.splitlines())}
    return {name: checksum for name, checksum in listed.items() if is_inside(name) and (folder / name).is_file()}


def changed_files(folder: Path) -> list[str]:
    return [name for name, checksum in _listed_files(folder).items() if _checksum(folder / name) != checksum]


def _outdated_files(folder: Path, draft: Path) -> list[Path]:
    """The earlier export's, unless they were edited. Another model's tokenizer would give wrong answers."""
    unreplaced = {name: checksum for name, checksum in _listed_files(folder).items() if not (draft / name).exists()}
    return [folder / name for name, checksum in unreplaced.items() if _checksum(folder / name) == checksum]


def _replace_files(folder: Path, draft: Path) -> None:
    """Each file is replaced and none is written into, since a running process may have it mapped."""
    for path in _outdated_files(folder, draft):
        path.unlink()
    files = sorted((path for path in draft.rglob("*") if path.is_file()), key=lambda path: path.name == FILE)
    for path in files:
        place = folder / path.relative_to(draft)
        place.parent.mkdir(parents=True, exist_ok=True)
        path.replace(place)


@contextmanager
def drafted(folder: Path) -> Iterator[Path]:
    """An empty folder, whose files move to `folder` if the block ends well. The user's own files there stay."""
    check_place(folder)
    with writing(folder):
        folder.parent.mkdir(parents=True, exist_ok=True)
        # An existing folder may be a mount point, which no file can be moved into from outside.
        with tempfile.TemporaryDirectory(prefix=".exporting-", dir=folder if folder.exists() else folder.parent) as top:
            draft = Path(top, "draft")  # unlike a temporary folder, it has the usual permissions
            draft.mkdir()
            yield draft
            _write_checksums(draft)
            if folder.exists():
                _replace_files(folder, draft)
            else:
                draft.rename(folder)
