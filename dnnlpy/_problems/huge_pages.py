"""Memory in huge pages, for weights that are read from end to end in every call.

A small page's address is translated anew each time, which costs such a stream a sixth of its speed.
Most matrices are smaller than a huge page, so they share a slab, which lasts until all are freed.
"""

import contextlib
import ctypes
import mmap
import sys
import threading
import weakref
from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray

_LINE_BYTES = 64
_PAGE_BYTES = 2**21
_SLAB_BYTES = 4 * _PAGE_BYTES
_LEAST_BYTES = 2**14  # a smaller array is no reason to keep a slab


class _Slabs:
    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._newest: Callable[[], NDArray[np.uint8] | None] = lambda: None
        self._used = self._end = 0

    def take(self, size: int) -> NDArray[np.uint8]:
        with self._lock:
            slab = self._newest()
            if slab is None or self._used + size > self._end:
                slab, self._used = _mapped(_SLAB_BYTES)
                self._newest, self._end = weakref.ref(slab), self._used + _SLAB_BYTES
            start = self._used
            self._used += size + -size % _LINE_BYTES
            return slab[start : start + size]


_slabs = _Slabs()


def zeros(size: int) -> NDArray[np.uint8]:
    """So many bytes, which start on a cache line."""
    if size < _LEAST_BYTES or sys.platform != "linux":
        memory = np.zeros(size + _LINE_BYTES, np.uint8)
        start = -memory.ctypes.data % _LINE_BYTES
    elif size > _SLAB_BYTES // 2:
        memory, start = _mapped(size)
    else:
        return _slabs.take(size)
    return memory[start : start + size]


def _mapped(size: int) -> tuple[NDArray[np.uint8], int]:
    """New memory, and the place of its first huge page, from which it has `size` bytes."""
    # Packed arrays replace arrays from malloc, which would keep the pages that those have freed.
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        trim(ctypes.c_size_t(0))
    try:
        mapping = mmap.mmap(-1, size + _PAGE_BYTES, mmap.MAP_PRIVATE)
    except OSError as error:
        raise MemoryError(f"no room for {size} bytes of weights: {error}") from None
    memory = np.frombuffer(mapping, np.uint8)
    start = -memory.ctypes.data % _PAGE_BYTES
    with contextlib.suppress(OSError):  # the system may have no huge pages
        mapping.madvise(mmap.MADV_HUGEPAGE, start, size - size % _PAGE_BYTES)
    return memory, start
