"""The error for input that autoq cannot use."""

import difflib
import importlib
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from types import ModuleType


class InputError(ValueError):
    """A setting, file, model or batch is unusable. The message names it and says what to do."""


class WriteError(InputError, OSError):
    """A file cannot be written."""


@contextmanager
def writing(place: object, *others: type[Exception]) -> Iterator[None]:
    try:
        yield
    except WriteError:
        raise
    except (OSError, *others) as error:  # type: ignore[misc]
        raise WriteError(f"cannot write {place}: {getattr(error, 'strerror', None) or error}") from error


def nearest(word: str, known: Iterable[str]) -> str:
    """A clause to end a message with, naming the known word most like `word`."""
    close = difflib.get_close_matches(word, list(known), n=1, cutoff=0)
    return f'; nearest: "{close[0]}"' if close else ""


def one_line(error: BaseException) -> str:
    lines = str(error).strip().splitlines()
    return f"{type(error).__name__}: {lines[0][:300]}" if lines else type(error).__name__


def require(module: str, extra: str) -> ModuleType:
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise InputError(f'{module} is not installed; install autoq with its "{extra}" extra') from error
