"""Digests of large files, taken on all cores and with little memory."""

import os
import threading
from collections.abc import Callable
from typing import Any

from .threads import get_num_threads

_PIECE_BYTES = 2**23  # each has a digest of its own
_READ_BYTES = 2**18  # so that it is hashed while it is in the core's cache
_MOST_THREADS = 8


def digest_of_file(handle: int, new_hash: Callable[[], Any], start: int = 0) -> bytes:
    """Of the bytes from `start` on. It reads and does not map them, so the file may even shrink."""
    starts = range(start, os.fstat(handle).st_size, _PIECE_BYTES)
    digests: list[Any] = [None] * len(starts)
    unclaimed = enumerate(starts)

    def hash_pieces() -> None:
        buffer = memoryview(bytearray(_READ_BYTES))
        for number, first in unclaimed:
            piece = new_hash()
            try:
                for at in range(first, first + _PIECE_BYTES, _READ_BYTES):
                    if not (count := os.preadv(handle, [buffer], at)):
                        break
                    piece.update(buffer[:count])
                digests[number] = piece.digest()
            except OSError as error:
                digests[number] = error

    helpers = min(get_num_threads(), _MOST_THREADS, len(starts)) - 1
    others = [threading.Thread(target=hash_pieces) for _ in range(helpers)]
    for thread in others:
        thread.start()
    try:
        hash_pieces()
    finally:
        for thread in others:
            thread.join()
    whole = new_hash()
    for digest in digests:
        if isinstance(digest, OSError):
            raise digest
        whole.update(digest)
    return bytes(whole.digest())
