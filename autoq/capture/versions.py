"""Tells whether dictionaries were written to, by the counter that CPython keeps in each (PEP 509)."""

import ctypes
import sys
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

_COUNTED = sys.implementation.name == "cpython" and sys.version_info < (3, 13) and object.__basicsize__ == 16
_PLACE = 24  # after the reference count, the type and the length


def versions_of(dictionaries: Sequence[dict[Any, Any]]) -> Callable[[], bytes]:
    """A function for their counters, which is empty where there are none. The caller keeps the dictionaries alive."""
    if not (_COUNTED and dictionaries):
        return bytes
    addresses = np.array([id(dictionary) + _PLACE for dictionary in dictionaries])
    first, places = int(addresses.min()), (addresses - addresses.min()) // 8
    memory = np.ctypeslib.as_array(ctypes.cast(first, ctypes.POINTER(ctypes.c_int64)), (int(places.max()) + 1,))
    return lambda: memory.take(places).tobytes()
