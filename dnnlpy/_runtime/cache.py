"""Compiled kernels on disk. Any trouble with the disk costs a build, and nothing else."""

import contextlib
import hashlib
import os
import tempfile
from pathlib import Path

MAX_BYTES = 256 * 2**20
RECIPE_PREFIX = "recipe-"  # of the small entries that lead from a recipe to its binary
_FORMAT = b"dnnlpy kernel 1\n"
_room: dict[Path, int] = {}  # the bytes that this process may write before it must evict again


def folder() -> Path:
    import platformdirs  # not needed at import

    root = os.environ.get("DNNLPY_CACHE_DIR") or platformdirs.user_cache_dir("dnnlpy")
    return Path(os.path.expanduser(root), "kernels")


def read(key: str) -> bytes | None:
    """The entry, if it is whole and was written for this very key."""
    with contextlib.suppress(OSError):
        path = _private_folder() / f"{key}.bin"
        stored = path.read_bytes()
        binary = stored[len(_header(key, b"")) :]
        if stored.startswith(_header(key, binary)):
            with contextlib.suppress(OSError):
                path.touch()  # eviction goes by this time
            return binary
    return None


def write(key: str, binary: bytes) -> None:
    with contextlib.suppress(OSError):
        place = _private_folder()
        handle, partial = tempfile.mkstemp(".bin", "partial-", place)
        try:
            with open(handle, "wb") as file:
                file.write(_header(key, binary) + binary)
            os.replace(partial, place / f"{key}.bin")
        finally:
            Path(partial).unlink(missing_ok=True)
        _room[place] = _room.get(place, 0) - len(binary)
        if _room[place] < 0:
            _room[place] = MAX_BYTES // 16
            _evict(MAX_BYTES - _room[place])


def usage() -> tuple[Path, int, int]:
    """The folder, its number of kernels, and the bytes of all its entries."""
    entries = _entries()
    kernels = sum(not path.name.startswith(RECIPE_PREFIX) for _, _, path in entries)
    return folder(), kernels, sum(size for _, size, _ in entries)


def clear() -> None:
    for _, _, path in _entries():
        path.unlink(missing_ok=True)


def _evict(kept_bytes: int) -> None:
    """Keeps the most recently used entries. This looks at every file, so it is done rarely."""
    total = 0
    for _, size, path in sorted(_entries(), reverse=True):
        if (total := total + size) > kept_bytes:
            path.unlink(missing_ok=True)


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
    if status.st_mode & 0o077:
        place.chmod(0o700)
        if status.st_mode & 0o022:
            clear()
    return place


def _entries() -> list[tuple[float, int, Path]]:
    entries = []
    for path in folder().glob("*.bin"):
        with contextlib.suppress(FileNotFoundError):  # another process evicted it
            status = path.stat()
            entries.append((status.st_mtime, status.st_size, path))
    return entries
