"""Compiled kernels on disk. Any trouble with the disk costs a build, and nothing else.

The folder may be the user's own, with other files in it. So its mode is never changed, and a file
is removed only if its name, its owner and its first bytes all show that it is an entry.
"""

import contextlib
import hashlib
import os
import re
import stat
import tempfile
from pathlib import Path
from typing import BinaryIO, NamedTuple

MAX_BYTES = 256 * 2**20
RECIPE_PREFIX = "recipe-"  # of the small entries that lead from a recipe to its binary
_FORMAT = b"dnnlpy kernel 1\n"
_ENTRY_NAME = re.compile(rf"(({RECIPE_PREFIX})?[0-9a-f]{{64}}|partial-\w{{8}})\.bin")
_OTHERS_MAY_WRITE = stat.S_IWGRP | stat.S_IWOTH
_room: dict[Path, int] = {}  # the bytes that this process may write before it must evict again


class _File(NamedTuple):
    last_use: float
    size: int
    path: Path


def folder() -> Path:
    import platformdirs  # not needed at import

    root = os.environ.get("DNNLPY_CACHE_DIR") or platformdirs.user_cache_dir("dnnlpy")
    return Path(os.path.expanduser(root), "kernels")


def read(key: str) -> bytes | None:
    """The entry, if it is whole, was written for this very key, and only we could write it."""
    with contextlib.suppress(OSError), _open(_private_folder() / f"{key}.bin") as file:
        status = os.fstat(file.fileno())
        if not _is_own_file(status) or status.st_mode & _OTHERS_MAY_WRITE:
            return None
        stored = file.read()
        binary = stored[len(_header(key, b"")) :]
        if stored.startswith(_header(key, binary)):
            with contextlib.suppress(OSError):
                os.utime(file.fileno())  # eviction goes by this time
            return binary
    return None


def write(key: str, binary: bytes) -> None:
    """`key` is a SHA-256 in hexadecimal, which may follow `RECIPE_PREFIX`."""
    with contextlib.suppress(OSError):
        place = _private_folder()
        path = place / f"{key}.bin"
        with contextlib.suppress(FileNotFoundError):
            if not _is_own_file(path.lstat()):  # such as a link, which the cache never makes
                return
        handle, partial = tempfile.mkstemp(".bin", "partial-", place)
        try:
            with open(handle, "wb") as file:
                file.write(_header(key, binary) + binary)
            os.replace(partial, path)
        finally:
            Path(partial).unlink(missing_ok=True)
        _room[place] = _room.get(place, 0) - len(binary)
        if _room[place] < 0:
            _room[place] = MAX_BYTES // 16
            _evict(MAX_BYTES - _room[place])


def usage() -> tuple[Path, int, int]:
    """The folder, its number of kernels, and the bytes of all its entries."""
    entries = list(filter(_is_entry, _named_like_entries()))
    kernels = sum(not entry.path.name.startswith(RECIPE_PREFIX) for entry in entries)
    return folder(), kernels, sum(entry.size for entry in entries)


def clear() -> None:
    for entry in filter(_is_entry, _named_like_entries()):
        entry.path.unlink(missing_ok=True)


def _evict(kept_bytes: int) -> None:
    """Keeps the most recently used entries. This looks at every file, so it is done rarely."""
    files = _named_like_entries()
    if sum(file.size for file in files) <= kept_bytes:  # this saves opening each of them
        return
    total = 0
    for entry in filter(_is_entry, sorted(files, reverse=True)):
        if (total := total + entry.size) > kept_bytes:
            entry.path.unlink(missing_ok=True)


def _header(key: str, binary: bytes) -> bytes:
    return _FORMAT + hashlib.sha256(key.encode() + binary).digest()


def _private_folder() -> Path:
    """Entries are machine code that this process will run, so nobody else may write them."""
    place = folder()
    place.parent.mkdir(0o700, parents=True, exist_ok=True)
    place.mkdir(0o700, exist_ok=True)
    status = place.stat()
    if status.st_uid != os.getuid():
        raise PermissionError(f"{place} belongs to another user")
    if not status.st_mode & _OTHERS_MAY_WRITE:
        return place
    inner = _inner_folder()
    inner.mkdir(0o700, exist_ok=True)
    handle = os.open(inner, os.O_DIRECTORY | os.O_NOFOLLOW)
    try:
        status = os.fstat(handle)
        if status.st_uid != os.getuid():
            raise PermissionError(f"{inner} belongs to another user")
        if status.st_mode & _OTHERS_MAY_WRITE:
            os.fchmod(handle, 0o700)
    finally:
        os.close(handle)
    return inner


def _inner_folder() -> Path:
    """The cache makes this one for its entries if others may write to `folder()`."""
    return folder() / "dnnlpy-private"


def _named_like_entries() -> list[_File]:
    inner = _inner_folder()
    places = [folder()] if inner.is_symlink() else [folder(), inner]
    files = []
    for path in (path for place in places for path in place.glob("*.bin")):
        with contextlib.suppress(FileNotFoundError):  # another process evicted it
            if _ENTRY_NAME.fullmatch(path.name) and _is_own_file(status := path.lstat()):
                files.append(_File(status.st_mtime, status.st_size, path))
    return files


def _is_entry(candidate: _File) -> bool:
    with contextlib.suppress(OSError), _open(candidate.path) as file:
        return file.read(len(_FORMAT)) == _FORMAT
    return False


def _is_own_file(status: os.stat_result) -> bool:
    return stat.S_ISREG(status.st_mode) and status.st_uid == os.getuid()


def _open(path: Path) -> BinaryIO:
    """It follows no link, and does not wait for the writer of a pipe."""
    careful = os.O_NOFOLLOW | os.O_NONBLOCK
    return open(path, "rb", opener=lambda name, flags: os.open(name, flags | careful))
