"""Calls that have been checked, planned and built, and the cache that finds them again."""

import functools
import threading
from collections.abc import Callable, Hashable, Iterable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple

from .._runtime import loader
from .._runtime.array import AnyArray
from .._runtime.program import Program
from ..codegen._plan import Plan
from .binding import Binding

if TYPE_CHECKING:
    from .._runtime.native import Shortcut


class Hazard(NamedTuple):
    """An input that must be copied first, if it lies at one of these distances from a result."""

    result: int
    input: str
    distances: range  # in bytes
    may_coincide: bool  # it may be the result itself: each element is read before it is written


@dataclass(frozen=True)
class PreparedCall:
    """All that is known of a call before its arrays' addresses are."""

    binding: Binding
    hazards: list[Hazard]
    plan: Plan | None = None
    program: Program | None = None
    shortcut: "Shortcut | None" = None


class CallCache:
    """Prepared calls, by a context, the DNNLPY_ variables, and their arrays' kinds and geometries.

    `repeat(context, inputs, out)` runs such a call wholly in the extension, and gives its result.
    It gives None where there is no such call, or the call has no shortcut.
    """

    def __init__(self, capacity: int) -> None:
        self._capacity = capacity
        self._calls: dict[Hashable, PreparedCall] = {}
        self._lock = threading.RLock()
        # Until a device has been used, there may be no extension to load.
        self.repeat: Callable[[Any, Iterable[Any], Any], Any] = lambda *_: None

    def key(self, context: Any, inputs: Iterable[AnyArray], outs: tuple[AnyArray, ...]) -> Hashable:
        found: Hashable = loader.native().call_key(context, inputs, outs)
        return found

    def get(self, key: Hashable) -> PreparedCall | None:
        return self._calls.get(key)

    def add(self, key: Hashable, call: PreparedCall) -> None:
        if key is None:  # one of its arrays is of a class that the extension does not know
            return
        with self._lock:
            if len(self._calls) >= self._capacity:
                del self._calls[next(iter(self._calls))]
            self._calls[key] = call
        self.repeat = functools.partial(loader.native().repeat_call, self._calls)
