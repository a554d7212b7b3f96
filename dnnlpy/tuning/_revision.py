"""Whether a schedule that was chosen earlier still holds. This imports no table and no model."""

import functools
import os
from collections.abc import Callable, Hashable
from contextvars import ContextVar
from typing import Any

Stamp = tuple[str, int, int, int]

chooser: ContextVar[Any] = ContextVar("chooser", default=None)  # see `_choose.choosing_by`


def revision() -> Hashable:
    """Changes whenever `choose` may answer otherwise. A cache of its answers is keyed by this."""
    return chooser.get() or user_stamp()


def revision_reader() -> Callable[[], Hashable]:
    """A quicker `revision`, for as long as the environment stays as it is."""
    path = user_path()
    return lambda: chooser.get() or _stamp_of(path)


def user_path() -> str:
    chosen = os.environ.get("DNNLPY_TUNING_TABLE")
    return os.path.expanduser(chosen) if chosen else _default_path()


def user_stamp() -> Stamp | None:
    """Changes whenever the user's table does. None where there is no table."""
    return _stamp_of(user_path())


def _stamp_of(path: str) -> Stamp | None:
    if not os.access(path, os.F_OK):  # every call of a model asks, and an exception is slow
        return None
    try:
        status = os.stat(path)
    except (FileNotFoundError, NotADirectoryError):
        return None
    return path, status.st_ino, status.st_size, status.st_ctime_ns


@functools.cache
def _default_path() -> str:
    import platformdirs

    return os.path.join(platformdirs.user_config_dir("dnnlpy"), "tuning.table")
