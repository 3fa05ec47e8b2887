"""Lets a caller see where a program's time goes."""

from collections.abc import Sequence
from contextvars import ContextVar

# While it is set, each operation adds its seconds under its layers' names, or else under its own kind's.
TIMES: ContextVar[dict[str, float] | None] = ContextVar("times", default=None)


def note_time(times: dict[str, float], layers: Sequence[str], kind: str, seconds: float) -> None:
    names = layers or [f"<{kind}>"]
    for name in names:
        times[name] = times.get(name, 0.0) + seconds / len(names)
