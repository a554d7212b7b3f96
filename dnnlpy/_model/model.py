"""A model: a graph that is planned once for each class of its inputs' shapes."""

import itertools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from .._graph.compiled import BoundGraph, CompiledGraph
from .._graph.graph import Graph, Value, constant
from .._graph.pipeline import stages
from .._graph.plans import Plans, input_tensor, with_free_sizes
from .._graph.settings import Settings
from .._graph.text import graph_text
from .._primitives import arrays, dispatch
from .._primitives.runner import allocator
from .._problems.tensor import Spec, dense
from .._runtime import discovery
from .._runtime.array import AnyArray, Array
from .._runtime.discovery import Device
from .._runtime.kernels import Progress
from .._sizes import Scope
from ..codegen._arch import Arch
from ..codegen._target import Target
from ..tuning._choose import revision
from .profile import Profile, profile
from .source import ModelSource, Port, by_name, check_shapes, take


class ModelCall(NamedTuple):
    """A call's arguments, sorted by how they reach the graph."""

    arrays: dict[str, AnyArray]  # the program's inputs
    fixed: dict[str, Any]  # what is written into the graph, so that it has a plan for each value
    example: Any  # the results are of its kind


class Model:
    """A whole model that runs in one submission, from `load` or `compile`. It is thread-safe."""

    __module__ = "dnnlpy"

    def __init__(self, source: ModelSource, device: Any, settings: Settings) -> None:
        if device is not None:
            discovery.resolve(device)  # a wrong device is reported now, and not at the first call
        self._source = source
        self._device = device
        self._settings = settings
        self._plans = Plans()
        # If set, it is called with (done, total) after each kernel that a call has to build.
        self.on_build: Progress | None = None

    @property
    def inputs(self) -> dict[str, Port]:
        """Each input's `shape` and `dtype`, by name. A free size is a name or None."""
        return dict(self._source.inputs)

    @property
    def outputs(self) -> dict[str, Port]:
        """Each result's `shape` and `dtype`, by name, in the order in which a call gives them."""
        return dict(self._source.outputs)

    def __call__(self, /, *inputs: Any, **named: Any) -> Any:
        """One new array, or a tuple of several, of the same kind as the first argument."""
        call = self._take(inputs, named)
        bound = self._bound(call)
        results = _new_results(bound, call)
        bound.run(list(call.arrays.values()), results)
        return dispatch.in_kind(call.example, results)

    def profile(self, /, *inputs: Any, **named: Any) -> Profile:
        """Times each launch on these inputs. The result prints as a table."""
        call = self._take(inputs, named)
        bound = self._bound(call)
        return profile(bound, list(call.arrays.values()), _new_results(bound, call))

    def graphs(self, /, *inputs: Any, **named: Any) -> dict[str, str]:
        """The graph for these inputs as text: as "written", and after each pass by its name."""
        call = self._take(inputs, named)
        device = arrays.locate(self._device, call.arrays.values())
        target = device.target if device else Target.from_arch(Arch.cpu)
        found = stages(
            self._write(call, [a.shape for a in call.arrays.values()]), self._settings, target
        )
        return {name: graph_text(graph) for name, graph in found}

    def __repr__(self) -> str:
        ends = (
            ", ".join(
                f"{name}: {port.dtype}{list(port.shape or ())}" for name, port in ports.items()
            )
            for ports in (self.inputs, self.outputs)
        )
        return f"<dnnlpy.Model {' -> '.join(ends)}>"

    def _take(self, positional: Sequence[Any], named: Mapping[str, Any]) -> ModelCall:
        ports, on_host = self._source.inputs, self._source.host_inputs
        given = by_name(ports, positional, named)
        taken = {name: take(name, obj, ports[name].dtype) for name, obj in given.items()}
        check_shapes(ports, {name: array.shape for name, array in taken.items()})
        fixed = {name: np.array(taken.pop(name)) for name in ports if name in on_host}
        return ModelCall(taken, fixed, next(iter([*positional, *named.values()]), None))

    def _bound(self, call: ModelCall) -> BoundGraph:
        given = call.arrays.values()
        device = arrays.locate(self._device, given)
        key = (
            device and (device.queue, device.target, device._takes_spirv, revision()),
            *[(name, a.ndim, a.dtype) for name, a in call.arrays.items()],
            *[(name, _exact_text(value)) for name, value in call.fixed.items()],
        )
        numbers = tuple([number for a in given for number in (*a.shape, *a.strides)])
        plans = self._plans
        return plans.find(key, numbers) or plans.add(
            key, numbers, lambda: self._plan(call, numbers, device)
        )

    def _plan(
        self, call: ModelCall, numbers: tuple[int, ...], device: Device | None
    ) -> CompiledGraph:
        if device and not len(self._plans):
            self._settings.warn_if_no_faster(device)
        given = list(call.arrays.values())
        starts = list(itertools.accumulate((2 * array.ndim for array in given), initial=0))
        # Inputs with the same extent on the same axis, as tokens and their mask have, share a size.
        firsts: dict[tuple[int, int], int] = {}
        places = {
            starts[i] + axis: firsts.setdefault((axis, given[i].shape[axis]), starts[i] + axis)
            for i, axis in (self._free_axes(call) if device else ())
        }
        batches = {start for start, array in zip(starts, given, strict=False) if array.ndim > 1}

        def write(scope: Scope) -> Callable[[], CompiledGraph]:
            inputs = []
            for start, array in zip(starts, given, strict=False):
                extents = enumerate(array.shape, start)
                shape: list[Any] = [scope.extents.get(places.get(at, -1), n) for at, n in extents]
                inputs.append(input_tensor(scope, start, shape, array.dtype, array.dtype.itemsize))
            graph = self._write(call, [tensor.shape for tensor in inputs])
            outputs = [dense(Spec(value.shape, value.dtype)) for value in graph.outputs]
            return lambda: CompiledGraph(
                graph, inputs, outputs, device, self._settings, self.on_build, scope
            )

        return with_free_sizes(numbers, {at: at in batches for at in firsts.values()}, write)

    def _free_axes(self, call: ModelCall) -> list[tuple[int, int]]:
        """Each is the number of one of the call's arrays, and an axis of it."""
        ports = self._source.inputs
        return [
            (i, axis)
            for i, (name, array) in enumerate(call.arrays.items())
            for axis, extent in enumerate(ports[name].shape or [None] * array.ndim)
            if not isinstance(extent, int)
        ]

    def _write(self, call: ModelCall, shapes: Sequence[tuple[int, ...]]) -> Graph:
        pairs = zip(call.arrays.items(), shapes, strict=True)
        values = {name: Value(shape, array.dtype) for (name, array), shape in pairs}
        fixed = {n: constant(v) if isinstance(v, np.ndarray) else v for n, v in call.fixed.items()}
        outputs = self._source.write(values | fixed)
        if not outputs:
            raise ValueError("the model gives no result")
        return Graph(tuple(values.values()), tuple(outputs.values()))


def _new_results(bound: BoundGraph, call: ModelCall) -> list[AnyArray]:
    first = None if call.example is None else _resident(call.example)
    specs = (Spec(tensor.shape, tensor.dtype) for tensor in bound.outputs)
    return [allocator(spec, first or call.example)() for spec in specs]


def _resident(obj: Any) -> Array | None:
    array = arrays.view("the first argument", obj)
    return array if isinstance(array, Array) else None


def _exact_text(value: Any) -> Any:
    """Equal only for values that are the same in every bit and in type."""
    return (value.shape, value.tobytes()) if isinstance(value, np.ndarray) else repr(value)
