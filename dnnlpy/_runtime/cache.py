"""Entries on disk: kernels, and models with their plans. Any trouble costs a build, and no more.

The folder may be the user's own, with other files in it. So its mode is never changed, and a file
is removed only if its name, its owner and its first bytes all show that it is an entry.
"""

import contextlib
import os
import re
import stat
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO, NamedTuple

from blake3 import blake3

KERNELS, MODELS = SHELVES = "kernels", "models"  # each is a folder, with a bound of its own
MAX_BYTES = 256 * 2**20  # of the kernels
_DEFAULT_MODELS_MIB = 4096
RECIPE_PREFIX = "recipe-"  # of the small entries that lead from a recipe to its binary
FORMAT = b"dnnlpy kernel 1\n"
_ENTRY_NAME = re.compile(rf"(({RECIPE_PREFIX})?[0-9a-f]{{64}}|partial-\w{{8}})\.bin")
_OTHERS_MAY_WRITE = stat.S_IWGRP | stat.S_IWOTH
_room: dict[Path, int] = {}  # the bytes that this process may write before it must evict again


class _File(NamedTuple):
    last_use: float
    size: int
    path: Path


def folder(shelf: str = KERNELS) -> Path:
    if not (root := os.environ.get("DNNLPY_CACHE_DIR")):
        import platformdirs  # not needed at import

        root = platformdirs.user_cache_dir("dnnlpy")
    return Path(os.path.expanduser(root), shelf)


def max_bytes(shelf: str) -> int:
    if shelf == KERNELS:
        return MAX_BYTES
    text = os.environ.get("DNNLPY_MODEL_CACHE_MIB", "").strip() or str(_DEFAULT_MODELS_MIB)
    if not text.isdecimal():
        raise ValueError(f"DNNLPY_MODEL_CACHE_MIB is {text!r}; it must be a whole number, or 0")
    return int(text) * 2**20


def read(key: str, shelf: str = KERNELS) -> bytes | None:
    """The entry, if it is whole, was written for this very key, and only we could write it."""
    with contextlib.suppress(OSError), reading(key, shelf) as file:
        stored = file.read()
        content = stored[len(_header(key, b"")) :]
        if stored.startswith(_header(key, content)):
            return content
    return None


def write(key: str, content: bytes, shelf: str = KERNELS) -> bool:
    """`key` is 64 hexadecimal digits, which may follow `RECIPE_PREFIX`. False if it failed."""
    try:
        with writing(key, shelf) as file:
            file.write(_header(key, content) + content)
    except OSError:
        return False
    return True


@contextlib.contextmanager
def reading(key: str, shelf: str) -> Iterator[BinaryIO]:
    """The entry's file. It raises `OSError` unless that is one that only we could write."""
    with _open(_private_folder(shelf) / f"{key}.bin") as file:
        status = os.fstat(file.fileno())
        if not _is_own_file(status) or status.st_mode & _OTHERS_MAY_WRITE:
            raise PermissionError(f"others may have written {file.name}")
        with contextlib.suppress(OSError):
            os.utime(file.fileno())  # eviction goes by this time
        yield file


@contextlib.contextmanager
def writing(key: str, shelf: str) -> Iterator[BinaryIO]:
    """A file that takes the entry's place once it is whole. It must start with `FORMAT`.

    An entry is never changed in place, so a process that has mapped the old one keeps it.
    """
    import tempfile  # not needed in a warm start

    place = _private_folder(shelf)
    path = place / f"{key}.bin"
    with contextlib.suppress(FileNotFoundError):
        if not _is_own_file(path.lstat()):  # such as a link, which the cache never makes
            raise FileExistsError(f"{path} is not the cache's own")
    handle, partial = tempfile.mkstemp(".bin", "partial-", place)
    try:
        with open(handle, "w+b") as file:
            yield file
            size = file.seek(0, os.SEEK_END)
        os.replace(partial, path)
    finally:
        Path(partial).unlink(missing_ok=True)
    _room[place] = _room.get(place, 0) - size
    if _room[place] < 0:
        _room[place] = max_bytes(shelf) // 16
        _evict(shelf, max_bytes(shelf) - _room[place])


def usage(shelf: str = KERNELS) -> tuple[Path, int, int]:
    """The folder, its number of entries apart from recipes, and the bytes of all of them."""
    entries = list(filter(_is_entry, _named_like_entries(shelf)))
    count = sum(not entry.path.name.startswith(RECIPE_PREFIX) for entry in entries)
    return folder(shelf), count, sum(entry.size for entry in entries)


def clear() -> None:
    for shelf in SHELVES:
        for entry in filter(_is_entry, _named_like_entries(shelf)):
            entry.path.unlink(missing_ok=True)


def _evict(shelf: str, kept_bytes: int) -> None:
    """Keeps the most recently used entries. This looks at every file, so it is done rarely."""
    files = _named_like_entries(shelf)
    if sum(file.size for file in files) <= kept_bytes:  # this saves opening each of them
        return
    total = 0
    for entry in filter(_is_entry, sorted(files, reverse=True)):
        if (total := total + entry.size) > kept_bytes:
            entry.path.unlink(missing_ok=True)


def _header(key: str, binary: bytes) -> bytes:
    return FORMAT + blake3(key.encode() + binary).digest()


def _private_folder(shelf: str) -> Path:
    """Entries are machine code that this process will run, so nobody else may write them."""
    place = folder(shelf)
    place.parent.mkdir(0o700, parents=True, exist_ok=True)
    place.mkdir(0o700, exist_ok=True)
    status = place.stat()
    if status.st_uid != os.getuid():
        raise PermissionError(f"{place} belongs to another user")
    if not status.st_mode & _OTHERS_MAY_WRITE:
        return place
    inner = _inner_folder(shelf)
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


def _inner_folder(shelf: str) -> Path:
    """The cache makes this one for its entries if others may write to the shelf's own."""
    return folder(shelf) / "dnnlpy-private"


def _named_like_entries(shelf: str) -> list[_File]:
    inner = _inner_folder(shelf)
    places = [folder(shelf)] if inner.is_symlink() else [folder(shelf), inner]
    files = []
    for path in (path for place in places for path in place.glob("*.bin")):
        with contextlib.suppress(FileNotFoundError):  # another process evicted it
            if _ENTRY_NAME.fullmatch(path.name) and _is_own_file(status := path.lstat()):
                files.append(_File(status.st_mtime, status.st_size, path))
    return files


def _is_entry(candidate: _File) -> bool:
    with contextlib.suppress(OSError), _open(candidate.path) as file:
        return file.read(len(FORMAT)) == FORMAT
    return False


def _is_own_file(status: os.stat_result) -> bool:
    return stat.S_ISREG(status.st_mode) and status.st_uid == os.getuid()


def _open(path: Path) -> BinaryIO:
    """It follows no link, and does not wait for the writer of a pipe."""
    careful = os.O_NOFOLLOW | os.O_NONBLOCK
    return open(path, "rb", opener=lambda name, flags: os.open(name, flags | careful))
