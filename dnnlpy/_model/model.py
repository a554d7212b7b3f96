"""A model: a graph that is compiled for each geometry of its inputs."""

import threading
from collections import OrderedDict
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from .._graph.compiled import CompiledGraph
from .._graph.graph import Graph, Value, constant
from .._graph.pipeline import stages
from .._graph.settings import Settings
from .._graph.text import graph_text
from .._primitives import arrays, dispatch
from .._primitives.runner import allocator
from .._problems.tensor import Spec, dense
from .._runtime import discovery
from .._runtime.array import AnyArray, Array, geometry
from .._runtime.kernels import Progress
from ..codegen._arch import Arch
from ..codegen._target import Target
from ..tuning._choose import revision
from .profile import Profile, profile
from .source import ModelSource, Port, by_name, check_shapes, take

MAX_PLANS = 32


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
        self._plans: OrderedDict[tuple[Any, ...], CompiledGraph] = OrderedDict()
        self._lock = threading.RLock()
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
        compiled = self._compiled(call)
        results = _new_results(compiled, call)
        compiled.run(list(call.arrays.values()), results)
        return dispatch.in_kind(call.example, results)

    def profile(self, /, *inputs: Any, **named: Any) -> Profile:
        """Times each launch on these inputs. The result prints as a table."""
        call = self._take(inputs, named)
        compiled = self._compiled(call)
        return profile(compiled, list(call.arrays.values()), _new_results(compiled, call))

    def graphs(self, /, *inputs: Any, **named: Any) -> dict[str, str]:
        """The graph for these inputs as text: as "written", and after each pass by its name."""
        call = self._take(inputs, named)
        device = arrays.locate(self._device, call.arrays.values())
        target = device.target if device else Target.from_arch(Arch.cpu)
        found = stages(self._write(call), self._settings, target)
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

    def _compiled(self, call: ModelCall) -> CompiledGraph:
        device = arrays.locate(self._device, call.arrays.values())
        key = (
            device and (device.queue, device.target, device._takes_spirv, revision()),
            *((name, a.shape, a.strides, a.dtype) for name, a in call.arrays.items()),
            *((name, _exact_text(value)) for name, value in call.fixed.items()),
        )
        with self._lock:
            if key in self._plans:
                self._plans.move_to_end(key)
                return self._plans[key]
            if device and not self._plans:
                self._settings.warn_if_no_faster(device)
            graph = self._write(call)
            inputs = list(map(geometry, call.arrays.values()))
            outputs = [dense(Spec(value.shape, value.dtype)) for value in graph.outputs]
            compiled = CompiledGraph(graph, inputs, outputs, device, self._settings, self.on_build)
            self._plans[key] = compiled
            if len(self._plans) > MAX_PLANS:
                self._plans.popitem(last=False)
            return compiled

    def _write(self, call: ModelCall) -> Graph:
        values = {name: Value(array.shape, array.dtype) for name, array in call.arrays.items()}
        fixed = {n: constant(v) if isinstance(v, np.ndarray) else v for n, v in call.fixed.items()}
        outputs = self._source.write(values | fixed)
        if not outputs:
            raise ValueError("the model gives no result")
        return Graph(tuple(values.values()), tuple(outputs.values()))


def _new_results(compiled: CompiledGraph, call: ModelCall) -> list[AnyArray]:
    first = None if call.example is None else _resident(call.example)
    specs = (Spec(tensor.shape, tensor.dtype) for tensor in compiled.outputs)
    return [allocator(spec, first or call.example)() for spec in specs]


def _resident(obj: Any) -> Array | None:
    array = arrays.view("the first argument", obj)
    return array if isinstance(array, Array) else None


def _exact_text(value: Any) -> Any:
    """Equal only for values that are the same in every bit and in type."""
    return (value.shape, value.tobytes()) if isinstance(value, np.ndarray) else repr(value)
