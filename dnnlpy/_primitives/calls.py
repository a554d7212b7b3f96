"""Calls that have been checked, planned and built, and the cache that finds them again."""

from collections.abc import Hashable, Iterable
from dataclasses import dataclass
from typing import NamedTuple

from .._runtime import loader
from .._runtime.array import AnyArray
from .._runtime.program import Program
from ..codegen._plan import Plan
from .binding import Binding
from .shortcuts import Shortcuts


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


class CallCache(Shortcuts):
    """Shortcuts, and the prepared calls that serve those which take the long way."""

    def __init__(self, capacity: int) -> None:
        super().__init__(capacity)
        self._calls: dict[Hashable, PreparedCall] = {}

    def key(
        self, context: Hashable, inputs: Iterable[AnyArray], outs: tuple[AnyArray, ...]
    ) -> Hashable:
        found: Hashable = loader.native().call_key(context, [*inputs], outs)
        return found

    def get(self, key: Hashable) -> PreparedCall | None:
        return self._calls.get(key)

    def add(self, key: Hashable, call: PreparedCall) -> None:
        if key is not None:
            self._add(self._calls, key, call)
