"""Lets a process that is told to end close its record first."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NoReturn

_SIGNALS = [getattr(signal, name) for name in ("SIGTERM", "SIGHUP") if hasattr(signal, name)]


@contextmanager
def exiting_on_signals() -> Iterator[None]:
    """Within it, they raise SystemExit. A handler of the caller's stays, and a second signal ends the process."""
    can_handle = threading.current_thread() is threading.main_thread()
    unhandled = [number for number in _SIGNALS if can_handle and signal.getsignal(number) == signal.SIG_DFL]

    def leave(number: int, frame: Any) -> NoReturn:
        signal.signal(number, signal.SIG_DFL)
        raise SystemExit(128 + number)  # as a shell reports it

    for number in unhandled:
        signal.signal(number, leave)
    try:
        yield
    finally:
        for number in unhandled:
            signal.signal(number, signal.SIG_DFL)
