"""Where tables are kept: the shipped ones in the package, and the user's in one file."""

import contextlib
import functools
import os
import shutil
from collections.abc import Iterable
from pathlib import Path

from ..codegen._libraries import KERNELS
from ._key import ConvKey
from ._revision import Stamp, user_stamp
from ._table import Entry, Table


def lookup(key: ConvKey, layout: str) -> list[Entry]:
    """The entries that match, nearest first. In a tie the user's come first, then the narrowest."""

    def rank(found: tuple[int, Entry]) -> tuple[float, int, bool, int, bool]:
        layer, entry = found
        wide_types = sum((name[0] == "x") + 2 * (name == "*") for name in entry.filter.types)
        return entry.filter.distance(key), layer, entry.filter.at_least, wide_types, entry.forced

    tables = _user_table(user_stamp()), shipped()
    found = [(i, entry) for i, table in enumerate(tables) for entry in table.matching(key, layout)]
    return [entry for _, entry in sorted(found, key=rank)]


@functools.cache
def shipped() -> Table:
    texts = {str(f): f.read_text(encoding="utf-8") for f in sorted(KERNELS.glob("*.table"))}
    return Table(entry for name, text in texts.items() for entry in Table.parse(text, name))


def read(path: str | Path) -> Table:
    """The table in a file, which need not exist."""
    try:
        # Bytes that are not UTF-8 are kept in comments, and are an error anywhere else.
        text = Path(path).read_text(encoding="utf-8-sig", errors="surrogateescape")
    except FileNotFoundError:
        return Table()
    except OSError as error:
        raise ValueError(f"the tuning table {path} cannot be read: {error.strerror}") from None
    if "\0" in text:
        raise ValueError(f"the tuning table {path} is not UTF-8 text (UTF-16?); save it as UTF-8")
    return Table.parse(text, str(path))


def save(path: str | Path, entries: Iterable[Entry], removing: Iterable[Entry] = ()) -> None:
    """Merges `entries` into what the file holds now, and empties the slots of `removing`.

    A reader sees either the old table or the new one, whole.
    """
    import fcntl  # imported late, because the reference also runs where there is none

    path = Path(path).resolve()  # a link to the table stays a link
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = Path(f"{path}.new")
    with open(f"{path}.lock", "a") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        table = read(path)
        for entry in removing:
            table.remove(entry)
        for entry in entries:
            table.add(entry)
        try:
            with draft.open("w", encoding="utf-8", errors="surrogateescape") as file:
                with contextlib.suppress(FileNotFoundError):
                    shutil.copymode(path, draft)
                file.write(str(table))
                file.flush()
                os.fsync(file.fileno())
            draft.replace(path)
        finally:
            draft.unlink(missing_ok=True)


@functools.lru_cache(maxsize=1)
def _user_table(stamp: Stamp | None) -> Table:
    return read(stamp[0]) if stamp else Table()
