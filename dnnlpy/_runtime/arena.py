"""The one block of memory that holds all of a program's temporaries."""

import bisect
import itertools
import math
import threading
from collections.abc import Hashable, Mapping
from typing import NamedTuple
from weakref import WeakValueDictionary

from .. import _sizes as sizes
from ..codegen._plan import round_up
from . import loader, machine
from .array import Array
from .discovery import Device
from .staging import allocate_bytes

MAX_SMALL_ARENA = 256 * 2**20
_ALIGNMENT = 128
_GAPS_TRIED = 64  # so that planning stays linear, however many gaps there are


class Lifetime(NamedTuple):
    """A temporary of `size` bytes is in use from step `first` to step `last`, both included."""

    size: int
    first: int
    last: int


def plan_arena(lifetimes: Mapping[Hashable, Lifetime]) -> tuple[dict[Hashable, int], int]:
    """Each temporary's offset, and the arena's size.

    A temporary takes the most recently freed gap that holds it, which is likely to be in cache.
    """
    # The spare line keeps arrays whose sizes are powers of two out of each other's cache sets.
    room = {name: round_up(life.size, _ALIGNMENT) + _ALIGNMENT for name, life in lifetimes.items()}
    typical = {name: sizes.typical(size) for name, size in room.items()}
    events = [(life.first, False, name) for name, life in lifetimes.items()]
    events += [(life.last, True, name) for name, life in lifetimes.items()]
    events.sort(key=lambda event: (event[0], event[1], -typical[event[2]]))
    offsets: dict[Hashable, int] = {}
    gaps = _Gaps()
    for _, is_freed, name in events:
        if is_freed:
            gaps.add(offsets[name], offsets[name] + typical[name])
        else:
            offsets[name] = gaps.take(typical[name])
    if sizes.is_free(*room.values()):
        return _stacked(room, offsets, events)
    return offsets, gaps.top


def _stacked(
    room: Mapping[Hashable, int],
    typical_offsets: Mapping[Hashable, int],
    events: list[tuple[int, bool, Hashable]],
) -> tuple[dict[Hashable, int], int]:
    """For free sizes: each temporary starts above those that lie below it at typical sizes."""
    place = typical_offsets.__getitem__
    below: dict[Hashable, list[Hashable]] = {name: [] for name in room}
    live: list[Hashable] = []  # from the lowest up
    for _, is_freed, name in events:
        at = bisect.bisect_left(live, place(name), key=place)
        if is_freed:
            del live[at]
            continue
        below[name] += live[max(at - 1, 0) : at]
        for above in live[at : at + 1]:
            below[above].append(name)
        live.insert(at, name)
    offsets: dict[Hashable, int] = {}
    for name in sorted(room, key=place):
        offsets[name] = sizes.maximum(0, *(offsets[each] + room[each] for each in below[name]))
    covered = {each for names in below.values() for each in names}
    return offsets, sizes.maximum(0, *(offsets[n] + room[n] for n in room if n not in covered))


class _Gaps:
    """The free ranges below `top`, in the order in which they were freed."""

    def __init__(self) -> None:
        self.top = 0
        self._end_of: dict[int, int] = {}
        self._start_of: dict[int, int] = {}

    def add(self, start: int, end: int) -> None:
        if start in self._start_of:
            start = self._start_of[start]
            self._remove(start)
        if end in self._end_of:
            end = self._remove(end)
        self._end_of[start] = end
        self._start_of[end] = start

    def take(self, size: int) -> int:
        latest = itertools.islice(reversed(self._end_of.items()), _GAPS_TRIED)
        at_top = self._start_of.get(self.top, self.top)
        start = next((start for start, end in latest if end - start >= size), at_top)
        end = self._remove(start) if start in self._end_of else start
        if start + size < end:
            self.add(start + size, end)
        self.top = max(self.top, start + size)
        return start

    def _remove(self, start: int) -> int:
        end = self._end_of.pop(start)
        del self._start_of[end]
        return end


def require_room(device: Device, size: int) -> None:
    """Refuses an arena larger than memory. Linux would grant it, and kill the process later."""
    facts = device._stream.facts
    room = min(facts.max_allocation, machine.memory_bytes() if facts.is_cpu else math.inf)
    if size > room:
        raise MemoryError(f"the temporary arrays need {size} bytes, and there is room for {room}")


class _SharedMemory:
    """Queued programs run one after another, so they share the largest arena of them all."""

    def __init__(self) -> None:
        self.array: Array | None = None
        self.spares = loader.native().ArenaPool()  # for runs on callers' threads, which overlap


# Large programs share separate memory, which is freed with the last of them.
_shared: WeakValueDictionary[Hashable, _SharedMemory] = WeakValueDictionary()
_lock = threading.RLock()


class Arena:
    """Gives each run of a program the memory for its temporaries."""

    def __init__(self, device: Device, size: int, keeps_large: bool) -> None:
        self._device = device
        self.size = size
        self.shared: _SharedMemory | None = None
        if keeps_large or size <= MAX_SMALL_ARENA:
            with _lock:
                key = device._stream, size > MAX_SMALL_ARENA
                self.shared = _shared.get(key) or _shared.setdefault(key, _SharedMemory())

    def for_queue(self) -> Array:
        if (shared := self.shared) is None:
            return allocate_bytes(self._device, self.size)
        array = shared.array
        if array is None or array.size < self.size:
            array = shared.array = self.allocate()
        return array

    def allocate(self) -> Array:
        size = self.size
        if size <= MAX_SMALL_ARENA:
            size = 1 << (size - 1).bit_length()
        array = allocate_bytes(self._device, size)
        array._memory.lent = True  # so that it is freed once it has been outgrown
        return array
