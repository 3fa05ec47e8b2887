"""The files of a folder that has a folder for each class."""

from collections.abc import Iterator
from pathlib import Path

from autoq.errors import InputError

_LITTER = {"thumbs.db", "desktop.ini", "__macosx", "@eadir"}  # what file managers leave, besides hidden files


def files_under(folder: Path, above: tuple[Path, ...] = ()) -> Iterator[Path]:
    """In order, and through links. Whatever cannot be followed is an error, since its rows would be missed."""
    if (real := folder.resolve()) in above:
        raise InputError(f"{folder} is a link to a folder that holds it")
    try:
        entries = sorted(folder.iterdir())
    except OSError as error:
        raise InputError(f"{folder}: {error.strerror}") from None
    for entry in entries:
        if entry.name.startswith(".") or entry.name.lower() in _LITTER:
            continue
        if entry.is_dir():
            yield from files_under(entry, (*above, real))
        elif entry.is_file():
            yield entry
        else:
            raise InputError(f"{entry} is {'a broken link' if entry.is_symlink() else 'neither a file nor a folder'}")
