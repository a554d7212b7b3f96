"""A stream's caches, which grow along one axis, and the plans that append to them in place.

A cache lies at the start of a buffer that has room to spare along that axis. Where a graph's output
is its input with more rows, both are that one buffer, and so a call writes only the new rows.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from .. import _sizes as sizes
from .._graph.graph import Graph, Value
from .._graph.match import is_bare
from .._graph.runnable import BoundGraph, RunnableGraph
from .._problems import append
from .._problems.concat import Concat
from .._problems.tensor import Spec, Tensor, dense, dense_strides, tensor_of, with_axis
from .._problems.types import DType
from .._runtime import array as usm
from .._runtime.array import AnyArray, Array
from .._runtime.discovery import Device
from .._sizes import Scope
from .extents import Extents
from .segment import Segment, is_direct, result_allocator
from .steps import Call

Shape = tuple[int, ...]
Places = tuple[tuple[int, int], ...]  # of some caches, among a model's inputs and its outputs

_LEAST_SPARE_ROWS = 64
_TYPICAL_CAPACITY = 1024
_NO_BYTES = bytes(8)


class Caches(NamedTuple):
    """Those of one geometry. A decoder has dozens, and the host's work is done once for all."""

    places: Places
    buffers: list[Array]
    shape: Shape
    dtype: DType
    free_axes: tuple[int, ...]
    axis: int | None = None  # without one, the buffers have no room to spare
    capacity: int = 0  # their extent along it

    def with_room(self, axis: int | None, wanted: Shape, device: Device) -> "Caches":
        """These caches, in buffers that can hold the shape `wanted`, or else are dense."""
        if axis == self.axis and (axis is None or wanted[axis] < self.capacity):
            return self
        if axis is not None and self.axis is not None and axis != self.axis:
            return self.with_room(None, wanted, device).with_room(axis, wanted, device)
        capacity = 0
        if axis is not None:
            spare = 1 if wanted == self.shape else wanted[axis] // 2 + _LEAST_SPARE_ROWS
            capacity = wanted[axis] + spare
        shape = self.shape if axis is None else with_axis(wanted, axis, capacity)
        buffers = [usm.allocate(Spec(shape, self.dtype), device) for _ in self.buffers]
        along = axis if self.axis is None else self.axis
        if along is not None and 0 not in self.shape:
            for old, new in zip(self.buffers, buffers, strict=True):
                _copy_rows(old, new, along, self.shape[along])
        return self._replace(buffers=buffers, axis=axis, capacity=capacity)

    def only(self, places: Places) -> "Caches":
        by_place = dict(zip(self.places, self.buffers, strict=True))
        return self._replace(places=places, buffers=[by_place[each] for each in places])


class _Fate(NamedTuple):
    """What a plan does with some caches of one group. With no `axis`, it writes new arrays."""

    group: int
    places: Places
    axis: int | None


class CachingSegment(Segment):
    """A model's one segment, for calls whose caches are grouped like these.

    Its arguments are the model's `others`, and then a stand-in with each group's shape. A call's
    numbers end with the groups' capacities.
    """

    def __init__(self, main: Segment, groups: Sequence[Caches]) -> None:
        self._groups = [group.places for group in groups]
        cached = {place for places in self._groups for place, _ in places}
        self._others = [place for place in range(len(main.inputs)) if place not in cached]
        extents = [main.inputs[place] for place in self._others]
        for group in groups:
            declared = [None if a in group.free_axes else n for a, n in enumerate(group.shape)]
            extents.append(Extents(declared))
        on_host = [i for i, place in enumerate(self._others) if place in main.on_host]
        # Otherwise a generation would stop for a new plan whenever its length changed scale.
        has_one_scale = any(0 not in group.shape for group in groups)
        super().__init__(main.write, extents, (), on_host, has_one_scale)
        self._order: tuple[list[int], list[int]] | None = None
        self.store = main.store and main.store.for_part("caches", self._groups, has_one_scale)

    def run(
        self, given: Sequence[Any], groups: list[Caches], call: Call
    ) -> tuple[list[Any], list[Caches]] | None:
        """The results, with caches' buffers among them, and the new caches.

        It may lay out `groups` anew, which changes no element. It then gives None and runs
        nothing, since the new groups may call for another segment.
        """
        assert call.device
        others = [given[place] for place in self._others]
        bound = self._bound(others, groups, call)
        fates: list[_Fate] = bound.compiled.notes
        if len(fates) > len(groups):
            groups[:] = [groups[fate.group].only(fate.places) for fate in fates]
            return None
        shapes = [bound.outputs[fate.places[0][1]].shape for fate in fates]
        for i, (fate, shape) in enumerate(zip(fates, shapes, strict=True)):
            if (group := groups[i].with_room(fate.axis, shape, call.device)) is not groups[i]:
                groups[i] = group
                return None
        inputs = [each for i, each in enumerate(others) if i not in self.on_host]
        runs_directly = is_direct(inputs, call)
        fresh, order = self._order_of_outputs(len(bound.outputs))
        made = [result_allocator(bound.outputs[place], call)() for place in fresh]
        after = []
        for group, shape in zip(groups, shapes, strict=True):
            inputs += group.buffers
            buffers = group.buffers
            if group.axis is None:
                buffers = [usm.allocate(Spec(shape, group.dtype), call.device) for _ in buffers]
            made += buffers
            after.append(group._replace(buffers=buffers, shape=shape))
        results = list(map(made.__getitem__, order))
        (bound.run_directly if runs_directly else bound.run)(inputs, results)
        return results, after

    def _order_of_outputs(self, count: int) -> tuple[list[int], list[int]]:
        """The outputs that are no caches, and where each output is if the caches follow those."""
        if self._order is None:
            cached = [output for places in self._groups for _, output in places]
            fresh = sorted(set(range(count)).difference(cached))
            self._order = fresh, np.argsort(fresh + cached).tolist()
        return self._order

    def _bound(self, others: list[Any], groups: list[Caches], call: Call) -> BoundGraph:
        stand_ins = [_stand_in(group.shape, group.dtype) for group in groups]
        return self.bind(others + stand_ins, call, tuple(group.capacity for group in groups))

    def _compiler(
        self, inputs: dict[int, Tensor], known: dict[int, Any], call: Call, scope: Scope
    ) -> Callable[[], RunnableGraph]:
        stand_ins = [inputs.pop(len(self._others) + i) for i in range(len(self._groups))]
        tensors = {self._others[i]: tensor for i, tensor in inputs.items()}
        for places, (shape, _, dtype) in zip(self._groups, stand_ins, strict=True):
            tensors |= {place: dense(Spec(shape, dtype)) for place, _ in places}
        values = {place: Value(tensor.shape, tensor.dtype) for place, tensor in tensors.items()}
        graph = self._graph(values, {self._others[i]: each for i, each in known.items()})
        return functools.partial(self._appending, graph, values, tensors, call, scope)

    def _appending(
        self, graph: Graph, values: dict[int, Value], tensors: dict[int, Tensor], call: Call,
        scope: Scope,
    ) -> RunnableGraph:  # fmt: skip
        outputs = [dense(Spec(value.shape, value.dtype)) for value in graph.outputs]
        fates = self._fates_in(graph, values)
        first = len(scope.numbers) - len(self._groups)
        capacities = [
            scope.given(at, 0, _TYPICAL_CAPACITY) for at in range(first, len(scope.numbers))
        ]
        shared = {}
        for group, places, axis in fates:
            if axis is None:
                continue
            for place, output in places:
                shape, _, dtype = outputs[output]
                # A buffer that is too small binds like a larger one, and so tells what it needs.
                capacity = sizes.maximum(capacities[group], shape[axis] + 1)
                strides = dense_strides(Spec(with_axis(shape, axis, capacity), dtype))
                outputs[output] = tensor_of(shape, strides, dtype)
                tensors[place] = tensor_of(values[place].shape, strides, dtype)
                shared[values[place]] = output
        compiled = self._compiled(graph, [*tensors.values()], outputs, call, scope, shared)
        compiled.notes = fates
        return compiled

    def _fates_in(self, graph: Graph, values: dict[int, Value]) -> list[_Fate]:
        uses = graph.uses(graph.nodes())
        fates = []
        for group, places in enumerate(self._groups):
            alike: dict[Any, list[tuple[int, int]]] = {}
            for place, output in places:
                past, present = values[place], graph.outputs[output]
                if (past.rank, past.dtype) != (present.rank, present.dtype):
                    raise ValueError(f"an output of {present} cannot feed an input of {past}")
                axis = _appended_along(past, present, is_read_once=uses[past] <= 1)
                shape = sizes.symbolic_text(present.shape.__repr__)
                alike.setdefault((axis, shape), []).append((place, output))
            fates += [_Fate(group, tuple(each), axis) for (axis, _), each in alike.items()]
        return fates


def _appended_along(past: Value, present: Value, is_read_once: bool) -> int | None:
    """The axis along which `present` goes on from `past`, so that both can lie in one buffer."""
    if present is past:
        return 0
    if not (present.node and (present["src"] is past or not (past.size or present["src"].size))):
        return None
    if isinstance(present.operation, append.Append):
        return append.AXIS if is_read_once else None  # it may replace rows that are padding
    return present.operation.axis if is_bare(present, Concat) else None


def _stand_in(shape: Shape, dtype: DType) -> AnyArray:
    return np.ndarray(shape, dtype, _NO_BYTES, 0, (0,) * len(shape))


def _copy_rows(old: Array, new: Array, axis: int, length: int) -> None:
    stream = new._memory.stream
    row = math.prod(old.shape[axis + 1 :]) * old.dtype.itemsize
    stream.wait(old._memory)
    for i in range(math.prod(old.shape[:axis])):
        to, start = (each._pointer + i * each.shape[axis] * row for each in (new, old))
        stream.copy(to, start, length * row)
