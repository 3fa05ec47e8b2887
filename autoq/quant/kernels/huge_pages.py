"""Memory for packed weights, in huge pages.

Decoding reads every weight once for each token. In pages of 4 KiB that misses the TLB on each page, and the hardware's
prefetching stops at each page's end. Most matrices are smaller than a huge page, so they share slabs.
"""

import mmap
import threading
import weakref
from contextlib import suppress

import numpy as np
import torch
from torch import Tensor

_SLAB_BYTES = 32 << 20
_LEAST_BYTES = 64 << 10  # a model of smaller matrices does not outgrow the caches


class _Slabs:
    """Hands out pieces in order, and reuses none. A piece's pages go back to the system when its array is freed."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._latest: weakref.ref[mmap.mmap] | None = None  # a slab lives for as long as any of its pieces
        self._used = 0

    def take(self, size: int) -> np.ndarray:
        room = size + -size % mmap.PAGESIZE
        with self._lock:
            slab = self._latest() if self._latest else None
            if slab is None or self._used + room > len(slab):
                slab = mmap.mmap(-1, room + -room % _SLAB_BYTES, mmap.MAP_PRIVATE)
                with suppress(OSError):  # the kernel was built without them
                    slab.madvise(mmap.MADV_HUGEPAGE)
                self._latest, self._used = weakref.ref(slab), 0
            start = self._used
            self._used += room
        piece = np.frombuffer(slab, np.int8, size, start)
        weakref.finalize(piece, slab.madvise, mmap.MADV_DONTNEED, start, room).atexit = False
        return piece


_SLABS = _Slabs()


def empty_bytes(size: int) -> Tensor:
    """Of int8, aligned to a cache line."""
    if size < _LEAST_BYTES or not hasattr(mmap, "MADV_HUGEPAGE"):
        return torch.empty(size, dtype=torch.int8, device="cpu")
    return torch.from_numpy(_SLABS.take(size))
