"""Pickles of functions that have no graph yet, and the models that a process has unpickled.

A worker may be sent one model with each of its tasks, and must plan it only once.
"""

import copy
import pickle
import pkgutil
import sys
import threading
from collections.abc import Callable, Hashable
from typing import Any

import xxhash

from .._graph.settings import Settings
from .._model.model import Model

MAX_MODELS = 4
MAX_BYTES = 2**30  # of their files. The latest model is kept whatever its size

_latest: dict[Hashable, tuple[Model, int]] = {}  # from the oldest, each with its file's size
_lock = threading.RLock()


def shared(content: bytes, options: Any, opened: Callable[[], Model]) -> Model:
    """A new model. It shares its weights and plans with the others of this content and options."""
    key = xxhash.xxh3_128_digest(content), options
    with _lock:
        entry = _latest[key] = _latest.pop(key) if key in _latest else (opened(), len(content))
        while len(_latest) > 1 and (
            len(_latest) > MAX_MODELS or sum(size for _, size in _latest.values()) > MAX_BYTES
        ):
            del _latest[next(iter(_latest))]
    return copy.copy(entry[0])


def reduced_function(model: Model, function: Callable[..., Any]) -> tuple[Any, ...]:
    """By value where Dask or the like has imported cloudpickle, and otherwise by name."""
    module, name = getattr(function, "__module__", ""), getattr(function, "__qualname__", "")
    pickler = sys.modules.get("cloudpickle", pickle)
    if pickler is pickle and getattr(sys.modules.get(module), name, None) is model:  # a decorator
        return pkgutil.resolve_name, (f"{module}:{name}",)
    try:
        content = pickler.dumps(function)
    except (pickle.PicklingError, AttributeError, TypeError) as error:
        raise pickle.PicklingError(
            "a compiled function has no graph yet, and the function itself does not pickle; call "
            "it with example inputs first"
        ) from error
    return unpickled_function, (content, model._device_name(), *model._settings)


def unpickled_function(content: bytes, device: str | None, *settings: Any) -> Model:
    """Pickles name this function, so its place and its parameters may never change."""
    from .._model.function import FunctionModel, FunctionSource

    def compiled() -> Model:
        source = FunctionSource(pickle.loads(content))
        return FunctionModel(source, device, Settings.parse(*settings))

    return shared(content, (device, *settings), compiled)
