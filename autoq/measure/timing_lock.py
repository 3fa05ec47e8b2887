"""Keeps the workers on one host quiet while any of them takes a timing."""

import hashlib
import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from filelock import ReadWriteLock

from autoq.measure.waiting import waiting_for


class TimingLock:
    """Any number of workers may work at once, or one may time. Without a storage there are no other workers."""

    def __init__(self, storage: str | None) -> None:
        self._lock = None
        if storage is not None:
            # One server has many spellings, so all database studies on a host share a lock.
            place = storage.partition(":")[0].partition("+")[0] if "://" in storage else os.path.realpath(storage)
            key = hashlib.sha256(place.encode()).hexdigest()[:16]
            folder = Path(tempfile.gettempdir(), f"autoq-{getattr(os, 'getuid', str)()}")
            folder.mkdir(mode=0o700, exist_ok=True)
            self._lock = ReadWriteLock(folder / f"{key}.lock", is_singleton=False)

    def _share(self) -> None:
        if self._lock is not None:
            with waiting_for("another autoq process on this host to finish a timing"):
                self._lock.acquire_read()

    @contextmanager
    def working(self) -> Iterator[None]:
        if self._lock is None:
            yield
            return
        self._share()
        try:
            yield
        finally:
            self._lock.release(force=True)

    @contextmanager
    def resting(self) -> Iterator[None]:
        """Within `working`: lets the others time."""
        if self._lock is not None:
            self._lock.release(force=True)
        try:
            yield
        finally:
            self._share()

    @contextmanager
    def alone(self) -> Iterator[None]:
        """Within `working`: waits for the others to pause, and holds them there."""
        if self._lock is None:
            yield
            return
        with self.resting():
            with waiting_for("this host's other autoq processes to pause, so that a timing is quiet"):
                self._lock.acquire_write()
            try:
                yield
            finally:
                self._lock.release(force=True)
