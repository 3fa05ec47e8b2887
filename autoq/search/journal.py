"""Optuna's journal file, made to survive a write that is cut short and a process that dies."""

import json
from pathlib import Path
from typing import Any

from filelock import FileLock
from optuna.storages.journal import JournalFileBackend

from autoq.errors import writing
from autoq.measure.waiting import waiting_for

_START = b'{"op_code":'


class _Lock:
    """The system releases it when its holder dies. Whoever takes it first drops what that one left half written."""

    def __init__(self, path: Path) -> None:
        self._path, self._lock = path, FileLock(f"{path}.flock")

    def acquire(self) -> bool:
        with waiting_for(f"another process to finish writing {self._path}"):
            self._lock.acquire()
        with self._path.open("ab+") as file:
            file.seek(max(0, file.tell() - 1))
            if file.read(1) not in (b"", b"\n"):
                file.truncate(self._path.read_bytes().rfind(b"\n") + 1)
        return True

    def release(self) -> None:
        self._lock.release(force=True)


def _mended(line: bytes) -> bytes:
    """A record that was appended to a torn one is whole, and follows it on the same line."""
    try:
        json.loads(line)
    except ValueError:
        return line[max(0, line.rfind(_START)) :]
    return line


class Journal(JournalFileBackend):
    def __init__(self, path: Path) -> None:
        self._path, lock = path, _Lock(path)
        with writing(path):
            path.parent.mkdir(parents=True, exist_ok=True)
            if path.exists() and not _START.startswith((found := path.read_bytes())[: len(_START)]):
                raise ValueError(f"it is no journal: it begins with {found[:20]!r}")
            super().__init__(str(path), lock)  # type: ignore[arg-type]
            lock.acquire()
            try:
                lines = path.read_bytes().splitlines(keepends=True)
                if (mended := list(map(_mended, lines))) != lines:
                    (draft := Path(f"{path}.mended")).write_bytes(b"".join(mended))
                    draft.replace(path)
            finally:
                lock.release()

    def append_logs(self, logs: list[dict[str, Any]]) -> None:
        with writing(self._path):
            super().append_logs(logs)
