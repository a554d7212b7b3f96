"""Traces a model at enough sizes that its saved graphs serve the calls that it could.

A trace with free sizes serves all calls for which its guards hold. The sizes around each trace are
tried against the guards so far, which is quick, and one that no graph serves is traced next.
"""

from collections import defaultdict, deque
from collections.abc import Iterator
from typing import Any

from .._graph.graph import Value
from .._model.recording import Family, Inputs, Recording
from .._problems.errors import UnsupportedError
from .._sizes import Scope
from .graphs import Graphs, serves

Point = tuple[int, ...]

_SIZES = (2, 3, 4, 5, 4096, 1024, 512, 256, 129, 128, 65, 64, 33, 32, 17, 16, 9, 8)
_MAX_TRIES = 1024
_MAX_TRACES = 128
_MAX_NODES = 30_000  # in all traces, which bounds the time
_MAX_PINS = 6  # a size that this many traces have pinned will be pinned at every value


def explore(family: Family, graphs: Graphs) -> bool:
    """Adds the traces to `graphs`. Gives False if one of the sizes could not stay free."""
    cases: list[Any] = []
    pins: dict[int, set[int]] = defaultdict(set)  # by the place in a point
    pending = deque([family.example, *((0, *family.example[1:]),) * bool(family.example)])
    seen = set(pending)
    tries = nodes = 0
    while pending and tries < _MAX_TRIES and len(cases) < _MAX_TRACES and nodes < _MAX_NODES:
        point = pending.popleft()
        if any(len(each) >= _MAX_PINS and point[i] not in each for i, each in pins.items()):
            continue
        try:
            inputs = family.inputs_at(point)
            if any(serves(case, inputs) for case in cases):
                continue
            tries += 1
            recording = _recorded(family, inputs)
        except Exception:  # the model takes no such inputs, or needs plain numbers for sizes
            if point != family.example:
                continue
            inputs = family.inputs_at(point)
            recording = Recording.of(inputs, family.write(inputs))
        try:
            cases.append(case := graphs.add(recording))
        except UnsupportedError:
            if point == family.example:
                raise
            continue
        nodes += len(graphs.graphs[case["graph"]]["nodes"])
        pinned = _pinned(family, point, case)
        for place in pinned:
            pins[place].add(point[place])
        if 0 not in point or point == family.example:
            others = list(_around(point, set() if point == family.example else pinned))
            pending += (each for each in dict.fromkeys(others) if each not in seen)
            seen.update(others)
    return all(len(each) < _MAX_PINS for each in pins.values())


def _recorded(family: Family, inputs: Inputs) -> Recording:
    """With a free size for each axis that may have one."""
    extents = {
        key: inputs[name].shape[axis]
        for name, axes in family.free_axes.items()
        for axis, key in axes.items()
    }
    numbers = list(extents.values())
    scope = Scope(numbers, {place: False for place, n in enumerate(numbers) if n > 1})
    free = {key: scope.extents.get(place, numbers[place]) for place, key in enumerate(extents)}
    given = dict(inputs)
    for name, axes in family.free_axes.items():
        shape = (free[axes[a]] if a in axes else n for a, n in enumerate(inputs[name].shape))
        given[name] = Value(tuple(shape), inputs[name].dtype)
    try:
        return Recording.of(given, family.write(given))
    finally:
        scope.is_open = False


def _pinned(family: Family, point: Point, case: Any) -> set[int]:
    """The places of the sizes, from 2 up, for which the case serves no other value nearby."""
    return {
        place
        for place, n in enumerate(point)
        if n > 1
        and not any(
            serves(case, family.inputs_at(_moved(point, place, other)))
            for other in (n + 1, n - 1, 2 * n, n // 2)
        )
    }


def _around(point: Point, kept: set[int]) -> Iterator[Point]:
    """The likelier calls come first, as the search may end early."""
    places = [place for place in range(len(point)) if place not in kept]
    for place in places:
        n = point[place]
        yield from (_moved(point, place, other) for other in (1, n + 1, 2 * n or 2))
    for size in _SIZES:
        yield from (_moved(point, place, size) for place in places)


def _moved(point: Point, place: int, size: int) -> Point:
    return (*point[:place], size, *point[place + 1 :])
