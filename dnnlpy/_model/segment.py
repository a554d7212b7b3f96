"""A part of a model that runs as one program, with a plan for each class of its inputs' shapes."""

import functools
import itertools
from collections.abc import Callable, Collection, Hashable, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from .._graph.plans import Plans, input_tensor, with_free_sizes
from .._graph.runnable import BoundGraph, RunnableGraph, raise_if_set
from .._primitives.arrays import aligned_allocator, allocator
from .._primitives.shortcuts import MAX_SHORTCUTS, Run, Shortcuts, is_watched, report
from .._problems.tensor import Spec, Tensor, dense
from .._problems.types import F32, F64
from .._runtime import array as usm
from .._runtime import kernels, threads
from .._runtime.array import AnyArray, Array
from .._sizes import Scope
from .._sizes.size import MAX_EXTENT, SMALL
from .extents import Extents, shared_sizes
from .steps import Call

# A plan from disk needs no graph, so the methods that write one import what that takes.
if TYPE_CHECKING:
    from .._graph.graph import Graph, Value
    from .plan_store import PlanStore

Writer = Callable[[list[Any]], "Sequence[Value]"]


class _Arguments(NamedTuple):
    """A segment's arguments by their places, sorted by how they reach its graph."""

    arrays: dict[int, AnyArray]  # the program's inputs
    counts: dict[int, Any]  # small arrays whose elements are sizes of the call
    fixed: dict[int, Any]  # what is written into the graph, so that each value has a plan

    def key(self) -> Hashable:
        return (
            *[(array.ndim, array.dtype) for array in self.arrays.values()],
            *[(place, array.shape, array.dtype) for place, array in self.counts.items()],
            *[(place, _exact_text(value)) for place, value in self.fixed.items()],
        )

    def numbers(self) -> tuple[Any, ...]:
        """Each array's extents and strides, and then the counts."""
        geometries = [n for array in self.arrays.values() for n in (*array.shape, *array.strides)]
        counts = [n + 0 for array in self.counts.values() for n in array.ravel().tolist()]
        return (*geometries, *counts)

    def starts(self) -> dict[int, int]:
        """Where each argument's numbers begin."""
        lengths = [2 * a.ndim for a in self.arrays.values()]
        lengths += [a.size for a in self.counts.values()]
        starts = itertools.accumulate(lengths, initial=0)
        return dict(zip([*self.arrays, *self.counts], starts, strict=False))


class Segment:
    """`write` takes a `Value` for each argument that is an array, and gives the results.

    The arguments at the places `on_host` decide shapes, or are no arrays. `inputs` and `outputs`
    tell which axes are free, and are shared with the steps before and after this one. `Scope`
    explains `has_one_scale`.
    """

    def __init__(
        self,
        write: Writer,
        inputs: Sequence[Extents],
        outputs: Sequence[Extents] = (),
        on_host: Collection[int] = (),
        has_one_scale: bool = False,
    ) -> None:
        self.write = write
        self.on_host = sorted(on_host)
        self.plans = Plans()
        self.store: PlanStore | None = None  # where its plans are kept for other processes
        self.inputs = inputs
        self._has_one_scale = has_one_scale
        self._outputs = outputs
        self._on_device = [place for place in range(len(inputs)) if place not in on_host]
        self._shortcuts = Shortcuts(MAX_SHORTCUTS)

    def __call__(self, given: Sequence[Any], call: Call) -> list[AnyArray]:
        """The results are new, dense and row-major."""
        arrays = [given[place] for place in self._on_device] if self.on_host else given
        if call.number is None or call.example is not None or call.watcher:
            return self._run(given, arrays, call)
        context = call.number, [_exact_text(given[place]) for place in self.on_host]
        results: list[AnyArray] = self._shortcuts.call(
            context, arrays, lambda: self._run(given, arrays, call)
        )
        return results

    def _run(self, given: Sequence[Any], arrays: Sequence[Any], call: Call) -> list[AnyArray]:
        if call.watcher:
            call.watcher.segment(self, given, call)
        bound = self.bind(given, call)
        results = [result_allocator(tensor, call)() for tensor in bound.outputs]
        runs_directly = bound.program and is_direct(given, call)
        (bound.run_directly if runs_directly else bound.run)(arrays, results)
        if is_watched() and bound.program and call.device:
            fault = bound.fault_flags()
            if bound.program.runs_directly_on([*arrays, *results, *fault], call.device):
                report(Run(bound.program, arrays, results, (), raise_if_set if fault else None))
        return results

    def bind(self, given: Sequence[Any], call: Call, more: tuple[int, ...] = ()) -> BoundGraph:
        """It runs on the arguments that are not `on_host`. `more` follows their numbers."""
        arguments = self._sorted(given)
        key, numbers = (call.key, arguments.key()), arguments.numbers() + more
        plan = functools.partial(self._plan, arguments, numbers, call)
        return self.plans.find(key, numbers) or self.plans.add(key, numbers, plan)

    def graph(self, given: Sequence[Any]) -> "Graph":
        """With no free size."""
        from .._graph.graph import Value

        arrays, counts, fixed = self._sorted(given)
        values = {place: Value(array.shape, array.dtype) for place, array in arrays.items()}
        return self._graph(values, counts | fixed)

    def _sorted(self, given: Sequence[Any]) -> _Arguments:
        arguments = _Arguments({place: given[place] for place in self._on_device}, {}, {})
        if not all(isinstance(each, np.ndarray | Array) for each in arguments.arrays.values()):
            raise ValueError("an operator that takes a tensor is given a sequence, or nothing")
        for place in self.on_host:
            value = given[place]
            if isinstance(value, Array | np.ndarray):
                value = np.array(value)
            (arguments.counts if _holds_counts(value) else arguments.fixed)[place] = value
        return arguments

    def _plan(self, arguments: _Arguments, numbers: tuple[Any, ...], call: Call) -> RunnableGraph:
        if call.device and not len(self.plans):
            call.settings.warn_if_no_faster(call.device)
        starts = arguments.starts()
        axes = {i: self.inputs[i].note(array.shape) for i, array in arguments.arrays.items()}
        axes |= {i: list(range(array.size)) for i, array in arguments.counts.items()}
        shared = shared_sizes(
            [(starts[i] + axis, axis, numbers[starts[i] + axis]) for axis in axes[i]]
            for i in (axes if call.device else ())
        )
        free = {
            at: axis == 0 and array.ndim > 1
            for i, array in arguments.arrays.items()
            for axis, at in enumerate(range(starts[i], starts[i] + array.ndim))
            if shared.get(at) == at
        }
        counts = sorted(set(shared.values()) - free.keys())
        write = functools.partial(self._written, arguments, shared, call)
        plan = functools.partial(with_free_sizes, numbers, free, write, counts, self._has_one_scale)
        with threads.exactly(call.workers):
            if self.store and call.device:
                fixed = [
                    [None if axis in axes[i] and n > 1 else n for axis, n in enumerate(array.shape)]
                    for i, array in arguments.arrays.items()
                ]
                # With all of this the same, a plan whose guards hold is the one `plan` would make.
                kind = arguments.key(), fixed, shared, free, counts, call.settings[:2]
                made = self.store.found_or_planned(kind, numbers, call.device, plan)
            else:
                made = plan()
        for extents, shape in zip(self._outputs, made.outline.fixed_shapes, strict=False):
            extents.note(shape)
        return made

    def _written(
        self, arguments: _Arguments, shared: dict[int, int], call: Call, scope: Scope
    ) -> Callable[[], RunnableGraph]:
        """Writes the graph with the scope's sizes, and gives the function that compiles it."""
        from .._graph.graph import array_of

        if call.device:
            kernels.expect_builds(call.device)
        starts = arguments.starts()

        def sizes_of(i: int, count: int) -> list[Any]:
            places = range(starts[i], starts[i] + count)
            return [scope.extents.get(shared.get(at, -1), scope.numbers[at]) for at in places]

        inputs = {
            i: input_tensor(scope, starts[i], sizes_of(i, a.ndim), a.dtype, a.dtype.itemsize)
            for i, a in arguments.arrays.items()
        }
        known = dict(arguments.fixed)
        for i, array in arguments.counts.items():
            elements = sizes_of(i, array.size)
            for at, element in enumerate(elements, starts[i]):
                scope.expect(at, element)
            known[i] = array_of(elements, array.shape, array.dtype)
        return self._compiler(inputs, known, call, scope)

    def _compiler(
        self, inputs: dict[int, Tensor], known: dict[int, Any], call: Call, scope: Scope
    ) -> Callable[[], RunnableGraph]:
        from .._graph.graph import Value

        graph = self._graph({i: Value(t.shape, t.dtype) for i, t in inputs.items()}, known)
        outputs = [dense(Spec(value.shape, value.dtype)) for value in graph.outputs]
        return functools.partial(self._compiled, graph, [*inputs.values()], outputs, call, scope)

    def _compiled(
        self, graph: "Graph", inputs: list[Tensor], outputs: list[Tensor], call: Call, scope: Scope,
        shared: "dict[Value, int] | None" = None,
    ) -> RunnableGraph:  # fmt: skip
        from .._graph.compiled import CompiledGraph

        sharing = self.store.weights.shared if self.store else None
        return CompiledGraph(
            graph,
            inputs,
            outputs,
            call.device,
            call.settings,
            call.on_build,
            scope,
            shared,
            sharing,
        )

    def _graph(self, inputs: "dict[int, Value]", known: dict[int, Any]) -> "Graph":
        from .._graph.graph import Graph, constant

        values = {i: constant(x) if isinstance(x, np.ndarray) else x for i, x in known.items()}
        values |= inputs
        outputs = self.write([values[place] for place in range(len(values))])
        if not outputs:
            raise ValueError("the model gives no result")
        return Graph(tuple(inputs.values()), tuple(outputs))


def is_direct(given: Sequence[Any], call: Call) -> bool:
    """Whether all arrays are NumPy's and are read in place, with no queue to follow."""
    device = call.device
    if not device or call.example is not None or call.watcher:
        return False
    is_on_host = not any(isinstance(each, Array) for each in given)
    return is_on_host and device._reads_host and not device._users_queue


def result_allocator(tensor: Tensor, call: Call) -> Callable[[], AnyArray]:
    """`call.example` may be a device, for results that stay on it."""
    if call.example is None:
        return aligned_allocator(tensor.shape, tensor.dtype)
    spec = Spec(tensor.shape, tensor.dtype)
    if call.device and call.example is call.device:
        return functools.partial(usm.allocate, spec, call.device)
    return allocator(spec, call.example)


def _holds_counts(value: Any) -> bool:
    """Whether sizes can stand for its elements. They cannot tell 0.0 from -0.0."""
    if not isinstance(value, np.ndarray) or value.size > SMALL:
        return False
    if value.dtype.kind in "iub":
        return all(abs(each) <= MAX_EXTENT for each in value.ravel().tolist())
    is_float = value.dtype in (F32, F64)
    return is_float and all(0 < abs(each) <= MAX_EXTENT for each in value.ravel().tolist())


def _exact_text(value: Any) -> Any:
    """Equal only for values that are the same in every bit and in type."""
    if isinstance(value, np.ndarray):
        return value.shape, value.dtype, value.tobytes()
    return repr(value)
