"""Lets a compiled function notice that an object which it has traced has been given new weights."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

_noted: ContextVar["set[WeightsStamp] | None"] = ContextVar("noted_stamps", default=None)
running_trace = _noted.get  # gives None outside a trace


class WeightsStamp:
    """Stands for one set of an object's weights, and is current until they are replaced."""

    is_current = True

    def note(self) -> None:
        """Call this before each use of the weights, so that a running trace records it."""
        if (noted := _noted.get()) is not None:
            noted.add(self)


@contextmanager
def noting_stamps() -> Iterator[set[WeightsStamp]]:
    """Collects the stamps of the objects that this thread calls within the context."""
    noted: set[WeightsStamp] = set()
    token = _noted.set(noted)
    try:
        yield noted
    finally:
        _noted.reset(token)
