"""A model's plans: one for each class of shapes, whichever front end writes the graph."""

import itertools
import threading
from collections.abc import Callable, Hashable, Mapping, Sequence

from .. import _sizes as sizes
from .._problems.tensor import Tensor, tensor_of
from .._problems.types import DType
from .._sizes import Scope
from .runnable import BoundGraph, RunnableGraph

MAX_CLASSES = 32  # a model needs more only if its sizes are pinned, or its arguments decide shapes

Numbers = tuple[int, ...]


class _ShapeClass:
    def __init__(self, key: Hashable, numbers: Numbers, compiled: RunnableGraph) -> None:
        self.key = key
        self.compiled = compiled
        self.last_use = 0
        bound = compiled.bind(numbers)
        assert bound is not None, "a plan must serve the call that it was made for"
        self._latest = numbers, bound

    def bind(self, numbers: Numbers) -> BoundGraph | None:
        latest, bound = self._latest
        if numbers == latest:
            return bound
        found = self.compiled.bind(numbers) if self.compiled.outline.rules else None
        if found is not None:
            self._latest = numbers, found
        return found


class Plans:
    """A call is described by `numbers`, its sizes and strides, and by a `key` for all the rest."""

    def __init__(self) -> None:
        self._classes: tuple[_ShapeClass, ...] = ()  # replaced whole, so calls need no lock
        self._clock = itertools.count(1)
        self._planning = threading.RLock()

    def __len__(self) -> int:
        return len(self._classes)

    def find(self, key: Hashable, numbers: Numbers) -> BoundGraph | None:
        """Of the classes that hold a call, the oldest serves it, and so always the same one."""
        for each in self._classes:
            if each.key == key and (bound := each.bind(numbers)) is not None:
                each.last_use = next(self._clock)
                return bound
        return None

    def add(self, key: Hashable, numbers: Numbers, plan: Callable[[], RunnableGraph]) -> BoundGraph:
        """For a call that `find` has missed. Only other such calls wait for it."""
        with self._planning:
            while (bound := self.find(key, numbers)) is None:
                kept = self._classes
                if len(kept) == MAX_CLASSES:
                    unused = min(kept, key=lambda each: each.last_use)
                    kept = tuple(each for each in kept if each is not unused)
                self._classes = (*kept, _ShapeClass(key, numbers, plan()))
            return bound


def with_free_sizes(
    numbers: Numbers,
    free: Mapping[int, bool],
    write: Callable[[Scope], Callable[[], RunnableGraph]],
    counts: Sequence[int] = (),
    has_one_scale: bool = False,
) -> RunnableGraph:
    """Plans with as many of the `free` extents and `counts` as can stay so. `Scope` explains them.

    `write` writes the graph, and gives the function that compiles it. If that has pinned an
    extent, it writes the graph again, since a known size makes a better plan.
    """
    free = {place: is_batch for place, is_batch in free.items() if numbers[place] > 1}
    while True:
        scope = Scope(numbers, free, counts, has_one_scale)
        try:
            try:
                compile_graph = write(scope)
            except Exception:  # the code of a traced function may need plain numbers
                if not (free or counts):
                    raise
                free, counts = {}, ()
                continue
            if not any(map(scope.is_pinned, scope.extents)):
                return compile_graph()
            free = {place: each for place, each in free.items() if not scope.is_pinned(place)}
            counts = [place for place in counts if not scope.is_pinned(place)]
        finally:
            scope.is_open = False


def input_tensor(
    scope: Scope, place: int, shape: Sequence[int], dtype: DType, stride_unit: int
) -> Tensor:
    """The geometry of an input whose extents, and then strides, are the numbers from `place` on.

    In an array with a free extent, a stride that skips elements is free too.
    """
    rank = len(shape)
    given = scope.numbers[place + rank : place + 2 * rank]
    strides = [0] * rank
    dense = 1  # the stride that would follow the axes so far with no gap
    for axis in sorted(range(rank), key=lambda axis: abs(given[axis])):
        scope.expect(place + axis, shape[axis])
        if shape[axis] <= 1:
            continue
        at, stride = place + rank + axis, given[axis] // stride_unit
        if abs(stride) == sizes.example(dense):
            stride = dense if stride > 0 else -dense
        elif stride > 1 and sizes.is_free(*shape):
            typical = 2 * sizes.typical(dense) * stride_unit
            stride = scope.given(at, 2 * stride_unit, typical) // stride_unit
        scope.expect(at, stride * stride_unit)
        strides[axis] = stride
        dense = abs(stride) * shape[axis] or dense
    return tensor_of(tuple(shape), tuple(strides), dtype)
