"""A wait of more than a few seconds says what it is for."""

import logging
import threading
from collections.abc import Iterator
from contextlib import contextmanager

PATIENCE = 3.0


@contextmanager
def waiting_for(what: str) -> Iterator[None]:
    timer = threading.Timer(PATIENCE, logging.getLogger("autoq").warning, ("Waiting for %s.", what))
    timer.daemon = True
    timer.start()
    try:
        yield
    finally:
        timer.cancel()
