"""Repeats a call wholly in the extension, for functions, objects and models alike.

A call's *key* holds its arguments, with each array as its kind and geometry, and the DNNLPY_
variables. Calls with equal keys pass the same checks and run the same program. So the second such
call is watched on its way through Python: the code that runs its program `report`s that, and the
addresses show which argument went where. All later calls take that *shortcut*.

There is none if an array was copied or its elements were read, since it is then no argument of the
program. Our own classes of arguments, such as post-ops, enter a key as their `_key_parts`.
"""

import functools
import sys
import threading
from collections.abc import Callable, Hashable, Sequence
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, NamedTuple

from .._problems import torch_views
from .._runtime import array as usm
from .._runtime import loader
from .._runtime.array import Array, pointer_of
from .._runtime.program import Program

if TYPE_CHECKING:
    from .._runtime.native import Shortcut

MAX_SHORTCUTS = 8  # for a model, each of whose shortcuts holds the tables of its sizes
_EXTENSION = "dnnlpy._runtime.native"
_MAX_HELD_BYTES = 2**18  # of host arrays that a call derived from its options, such as tables
_MAX_SMALL_BYTES = 2**18  # a far larger `Array` starts at a huge page within its block


class Run(NamedTuple):
    """A run of a program that needs no staging and no fence.

    Each hazard is an input's number, the range of its distances from `out` at which the two
    overlap, and whether it may be `out` itself. With `on_fault`, a flag follows the results.
    """

    program: Program
    inputs: Sequence[Any]
    results: Sequence[Any]
    hazards: Sequence[tuple[int, int, int, bool]] = ()
    on_fault: Callable[[list[Any]], None] | None = None


@dataclass
class _Watch:
    run: Run | None = None
    conditions: list[tuple[Callable[[], Any], Any]] = field(default_factory=list)


_watch: ContextVar[_Watch | None] = ContextVar("watch", default=None)


def is_watched() -> bool:
    return _watch.get() is not None


def report(run: Run) -> None:
    """Tells the call that is being watched, if any is, what it has come down to."""
    if watch := _watch.get():
        watch.run = run


def assume(function: Callable[[], Any], value: Any) -> None:
    """A shortcut for the present call is to hold only while the function gives this value."""
    if watch := _watch.get():
        watch.conditions.append((function, value))


class Shortcuts:
    """The shortcuts of the latest calls.

    `repeat(context, arguments, out)` runs one and gives its result, or gives None. The `context`
    holds our own values, which never change. The `arguments` are the caller's, and include `out`.
    """

    def __init__(self, capacity: int) -> None:
        self._capacity = capacity
        self._known: dict[Hashable, Shortcut] = {}
        self._is_worth_watching: dict[Hashable, bool] = {}  # for each call that has been seen
        self._lock = threading.RLock()
        # Until a device has been used, there may be no extension to load.
        self.repeat: Callable[[Any, Any, Any], Any] = lambda *_: None

    def __len__(self) -> int:
        return len(self._known)

    def call(self, context: Any, arguments: Any, function: Callable[[], Any]) -> Any:
        """The result of a call with no `out`. A call that is being watched must see its inside."""
        result = None if is_watched() else self.repeat(context, arguments, None)
        return self.learn(context, arguments, None, function) if result is None else result

    def learn(self, context: Any, arguments: Any, out: Any, function: Callable[[], Any]) -> Any:
        """Calls the function, which takes the long way, and keeps a shortcut if there is one."""
        if _EXTENSION not in sys.modules or is_watched():
            return function()
        native = loader.native()
        key, addresses = native.shortcut_key(context, arguments)
        if not self._is_worth_watching.get(key):
            if key is not None and key not in self._is_worth_watching:
                self._add(self._is_worth_watching, key, True)
            return function()
        watch = _Watch()
        token = _watch.set(watch)
        try:
            result = function()
        finally:
            _watch.reset(token)
        if native.shortcut_key(context, arguments) != (key, addresses):  # another thread's doing
            return result
        if (shortcut := _shortcut(watch, addresses, out, result)) is None:
            self._add(self._is_worth_watching, key, False)
        else:
            self._add(self._known, key, shortcut)
            self.repeat = functools.partial(native.repeat_call, self._known)
        return result

    def _add(self, table: dict[Hashable, Any], key: Hashable, value: Any) -> None:
        with self._lock:
            if key not in table and len(table) >= self._capacity:
                del table[next(iter(table))]
            table[key] = value


def _shortcut(watch: _Watch, addresses: list[int], out: Any, returned: Any) -> "Shortcut | None":
    """`addresses` are those of the call's arrays."""
    run = watch.run
    is_several = type(returned) in (tuple, list)
    results = list(returned) if is_several else [returned]
    if run is None or not results or (out is not None and (is_several or returned is not out)):
        return None
    if list(map(_address, results)) != list(map(_address, run.results)):
        return None
    sources = _sources([*run.inputs, *([] if out is None else run.results)], addresses)
    if sources is None:
        return None
    made: Shortcut = loader.native().Shortcut(
        run.program,
        sources,
        list(map(_allocator_like, results)) if out is None else [],
        hazards=run.hazards,
        conditions=watch.conditions,
        collect=type(returned) if is_several else None,
        count_write=torch_views.write_counter() if torch_views.is_tensor(out) else None,
        on_fault=run.on_fault,
        wait=not all(isinstance(array, Array) for array in (*run.inputs, *run.results)),
    )
    return made


def _sources(arrays: list[Any], addresses: list[int]) -> list[Any] | None:
    """For each array its place among the call's own, or else the array, which is then a constant.

    None if one of the call's own is missing.
    """
    unused = dict(enumerate(addresses))
    sources = []
    held_bytes = 0
    for array in arrays:
        address = _address(array)
        place = next((place for place, own in unused.items() if own == address), None)
        if place is None:
            held_bytes += array.nbytes
        else:
            del unused[place]
        sources.append(array if place is None else place)
    return None if unused or held_bytes > _MAX_HELD_BYTES else sources


def _address(array: Any) -> int | None:
    if torch_views.is_tensor(array):
        return int(array.data_ptr())
    return pointer_of(array) if isinstance(array, Array) or hasattr(array, "ctypes") else None


def _allocator_like(result: Any) -> Any:
    native = loader.native()
    if torch_views.is_tensor(result):
        return native.TensorAllocator(torch_views.allocator_like(result))
    if not isinstance(result, Array):
        return native.NumpyAllocator(result)
    allocate = usm.allocator_like(result)
    is_small = result.nbytes <= _MAX_SMALL_BYTES
    return native.UsmAllocator(allocate, result) if is_small else native.Allocator(allocate)
