"""A model is a sequence of steps: programs on the device, and between them work on the host."""

from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from contextvars import ContextVar
from typing import Any, NamedTuple, Protocol

from .._graph.settings import Settings
from .._runtime.discovery import Device
from .._runtime.kernels import Progress

# It is called before each run of a branch or a body, and raises to end the call.
check_for_stop: ContextVar[Callable[[], None] | None] = ContextVar("check_for_stop", default=None)


class Watcher(Protocol):
    """Sees the steps of a call as they run."""

    def segment(self, segment: Any, given: Sequence[Any], call: "Call") -> None: ...

    def host_step(self, name: str, results: Sequence[Any], seconds: float) -> None: ...


class Call(NamedTuple):
    """What all steps of a call share."""

    device: Device | None
    settings: Settings
    workers: int
    key: Hashable  # a plan serves only calls with an equal key
    on_build: Progress | None = None
    example: Any = None  # results are allocated as `allocator` does for it
    watcher: Watcher | None = None
    number: int | None = None  # calls on host arrays that share all else have the same number


# It takes and gives arrays, lists of arrays for sequences, and None for what is absent.
Step = Callable[[Sequence[Any], Call], Sequence[Any]]


class Entry(NamedTuple):
    """A step, with the names of the values that it reads and writes."""

    step: Step
    reads: Sequence[Hashable]
    writes: Sequence[Hashable]


class Routine:
    """Steps that run in order. It is a step itself. Its results may be its inputs or constants."""

    def __init__(
        self,
        inputs: Sequence[Hashable],
        constants: Mapping[Hashable, Any],
        entries: Sequence[Entry],
        outputs: Sequence[Hashable],
    ) -> None:
        self._inputs = inputs
        self._constants = dict(constants)
        self._entries = list(zip(entries, _last_uses(entries, outputs), strict=True))
        self._outputs = outputs

    def __call__(self, given: Sequence[Any], call: Call) -> list[Any]:
        if (check := check_for_stop.get()) is not None:
            check()
        values = self._constants.copy()
        values.update(zip(self._inputs, given, strict=True))
        for (step, reads, writes), unneeded in self._entries:
            values.update(zip(writes, step([values[name] for name in reads], call), strict=False))
            for name in unneeded:
                del values[name]
        return [values[name] for name in self._outputs]


def _last_uses(entries: Sequence[Entry], outputs: Iterable[Hashable]) -> list[set[Hashable]]:
    """For each entry, the values that nothing needs after it."""
    needed = set(outputs)
    found = []
    for _, reads, writes in reversed(entries):
        found.append({*reads, *writes} - needed)
        needed.update(reads)
    return found[::-1]
