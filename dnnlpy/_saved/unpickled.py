"""The models that this process has unpickled lately.

A worker may be sent one model with each of its tasks, and must plan it only once.
"""

import copy
import threading
from collections.abc import Callable, Hashable
from typing import Any

import xxhash

from .._model.model import Model

MAX_MODELS = 4
MAX_BYTES = 2**30  # of their files. The latest model is kept whatever its size

_latest: dict[Hashable, tuple[Model, int]] = {}  # from the oldest, each with its file's size
_lock = threading.RLock()


def shared(content: bytes, options: Any, opened: Callable[[], Model]) -> Model:
    """A new model. It shares its weights and plans with the others of this content and options."""
    key = xxhash.xxh3_128_digest(content), options
    with _lock:
        entry = _latest[key] = _latest.pop(key, None) or (opened(), len(content))
        while len(_latest) > 1 and (
            len(_latest) > MAX_MODELS or sum(size for _, size in _latest.values()) > MAX_BYTES
        ):
            del _latest[next(iter(_latest))]
    return copy.copy(entry[0])
