"""Large entries of the cache, which are mapped, so that all processes share their pages."""

import contextlib
import ctypes
import errno
import functools
import mmap
import os
import weakref
from collections.abc import Callable
from typing import Any, BinaryIO

import numpy as np
import xxhash
from numpy.typing import NDArray

from . import cache
from .digests import digest_of_file

_HEADER_BYTES = 128  # the content then starts on a cache line
_HUGE_PAGE = 2**21


def write(key: str, fill: Callable[[Any], object]) -> int | None:
    """`fill` writes the content to the file that it is given. Gives its size, if there was room."""
    with contextlib.suppress(OSError):
        with cache.writing(key, cache.MODELS) as file:
            disk = os.fstatvfs(file.fileno())
            pages = _PageWriter(file, min(largest_entry(), disk.f_bavail * disk.f_frsize // 2))
            pages.write(cache.FORMAT.ljust(_HEADER_BYTES, b"\0"))
            fill(pages)
            pages.flush()
            os.pwrite(file.fileno(), _header(key, file), 0)
            size = file.tell() - _HEADER_BYTES
        return size
    return None


def largest_entry() -> int:
    """A model's copy and its packed weights must both fit, or each would evict the other."""
    return cache.max_bytes(cache.MODELS) * 7 // 16


def read(key: str, is_checked: bool = True) -> NDArray[np.uint8] | None:
    """The content, if it is whole. One that has a checksum of its own need not be checked."""
    with contextlib.suppress(OSError), cache.reading(key, cache.MODELS) as file:
        if not is_checked or file.read(_HEADER_BYTES).startswith(_header(key, file)):
            return np.asarray(_Mapping(file.fileno()))[_HEADER_BYTES:]
    return None


def _header(key: str, file: BinaryIO) -> bytes:
    """The checksum only has to find damage, since nobody else can write the file."""
    content = digest_of_file(file.fileno(), xxhash.xxh3_128, _HEADER_BYTES)
    return cache.FORMAT + xxhash.xxh3_128_digest(key.encode() + content)


class _PageWriter:
    """Writes whole huge pages, which a file system may then keep, and map, as such."""

    def __init__(self, file: BinaryIO, limit: int) -> None:
        self._file = file
        self._room = limit
        self._page = bytearray()

    def write(self, data: Any) -> None:
        rest = memoryview(data).cast("B")
        self._room -= len(rest)
        if self._room < 0:
            raise OSError(errno.EFBIG, "the entry is too large for the cache")
        while len(rest):
            missing = _HUGE_PAGE - len(self._page)
            self._page += rest[:missing]
            rest = rest[missing:]
            if len(self._page) == _HUGE_PAGE:
                self.flush()

    def flush(self) -> None:
        self._file.write(self._page)
        self._file.flush()
        self._page = bytearray()


class _Mapping:
    """Python's own `mmap` would keep a file descriptor open for as long as the model lives."""

    def __init__(self, handle: int) -> None:
        libc, size = _libc(), os.fstat(handle).st_size
        address = libc.mmap(None, size, mmap.PROT_READ, mmap.MAP_SHARED, handle, 0)
        if address == ctypes.c_void_p(-1).value:
            raise OSError(ctypes.get_errno(), "the entry cannot be mapped")
        weakref.finalize(self, libc.munmap, address, size).atexit = False
        libc.madvise(address, size, mmap.MADV_HUGEPAGE)  # for pages that are yet to be read
        self.__array_interface__ = {
            "version": 3, "data": (address, True), "shape": (size,), "typestr": "|u1",
        }  # fmt: skip


@functools.cache
def _libc() -> ctypes.CDLL:
    libc = ctypes.CDLL(None, use_errno=True)
    span, number = (ctypes.c_void_p, ctypes.c_size_t), ctypes.c_int
    libc.mmap.argtypes = (*span, number, number, number, ctypes.c_int64)
    libc.mmap.restype = ctypes.c_void_p
    libc.munmap.argtypes = span
    libc.madvise.argtypes = (*span, number)
    return libc
