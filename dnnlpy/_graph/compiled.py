"""A graph that is ready to run on arrays of one geometry: as one `Program`, or on the reference."""

from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

import numpy as np

from .. import _operations
from .._primitives.arrays import require_room
from .._primitives.binding import Binding, bind
from .._problems.errors import IndexRangeError
from .._problems.tensor import Spec, Tensor, dense
from .._runtime import array as usm
from .._runtime import isa
from .._runtime.array import AnyArray, Array
from .._runtime.discovery import Device
from .._runtime.kernels import Progress, load_all
from .._runtime.program import PlacedPlan, Program
from ..codegen._plan import Place
from ..codegen._target import Target
from .constants import Constants, is_packed_from
from .evaluate import evaluate
from .graph import FAULT, Graph, Value
from .in_place import overwrite_inputs
from .layout import Output, PlacedNode, lay_out
from .passes.precision import narrow_to_bfloat16
from .pipeline import optimise
from .settings import Settings


class PlannedNode(NamedTuple):
    node: PlacedNode
    binding: Binding
    placed: PlacedPlan


class CompiledGraph:
    """`outputs` gives each result's geometry. One that is None takes the layout that is quickest.

    With no device, the graph runs on the reference as it was written, but for its precision.
    """

    def __init__(
        self,
        graph: Graph,
        inputs: Sequence[Tensor],
        outputs: Sequence[Tensor | None],
        device: Device | None,
        settings: Settings,
        on_build: Progress | None = None,
    ) -> None:
        for value in graph.outputs:
            require_room(Spec(value.shape, value.dtype))
        self._graph = graph
        self._device = device
        self.program: Program | None = None
        if device is None:
            if settings.precision == "bfloat16":
                self._graph = narrow_to_bfloat16(graph)
            specs = (Spec(value.shape, value.dtype) for value in graph.outputs)
            self.outputs = [out or dense(spec) for out, spec in zip(outputs, specs, strict=True)]
            self._may_fault = any(FAULT in node.inputs.values() for node in graph.nodes())
            return
        target = device.target
        nodes, self.outputs = lay_out(optimise(graph, settings, target), inputs, outputs)
        nodes = list(overwrite_inputs(nodes))
        self._may_fault = any(s.memory is FAULT for node in nodes for s in node.inputs.values())
        arguments: list[Hashable] = [*graph.inputs, *map(Output, range(len(outputs)))]
        arguments += [FAULT] * self._may_fault
        temporaries = _temporaries(nodes)
        bindings = list(map(_binding, nodes))
        wanted = {feature for binding in bindings for feature in binding.wanted_features}
        target = isa.completed(target, device, wanted)
        self.planned = [
            PlannedNode(node, binding, _plan(node, binding, target))
            for node, binding in zip(nodes, bindings, strict=True)
            if not binding.is_empty
        ]
        recipes = (run.recipe for each in self.planned for run in each.placed.launches)
        load_all(device, target, recipes, on_build)
        constants = Constants(device, target, nodes)
        plans = [
            constants.with_packed(node, placed) if _has_constant_weights(node, target) else placed
            for node, _, placed in self.planned
        ]
        self.program = Program(device, target, plans, arguments, constants, temporaries)

    def run(self, inputs: Sequence[AnyArray], results: Sequence[AnyArray]) -> None:
        """Fills `results`, which are new arrays of the geometry of `outputs`."""
        fault = self.fault_flags()
        if self.program:
            self.program.run_on(inputs, [*results, *fault], self._device, are_new=not fault)
        else:
            self._run_on_reference(inputs, results, fault)
        if fault and fault[0].any():
            raise IndexRangeError("an index of a gather or an embedding is out of range")

    def fault_flags(self) -> list[Any]:
        """What follows the results among the program's arguments."""
        return [np.zeros(FAULT.shape, FAULT.dtype)] if self._may_fault else []

    def _run_on_reference(
        self, inputs: Sequence[AnyArray], results: Sequence[AnyArray], fault: list[Any]
    ) -> None:
        values = [*self._graph.inputs, *[FAULT] * len(fault)]
        arrays = dict(zip(values, map(np.asarray, [*inputs, *fault]), strict=True))
        for result, found in zip(results, evaluate(self._graph.outputs, arrays), strict=True):
            if isinstance(result, Array):
                usm.overwrite(result, found)
            else:
                result[...] = found


def _temporaries(nodes: list[PlacedNode]) -> dict[Hashable, int]:
    """The sizes of the memories that kernels write and that are no output."""
    written = (storage.memory for node in nodes for storage in node.results.values())
    temporaries = [memory for memory in written if isinstance(memory, Value)]
    for value in temporaries:
        require_room(Spec(value.shape, value.dtype))
    return {value: value.size * value.dtype.itemsize for value in temporaries}


def _binding(node: PlacedNode) -> Binding:
    inputs = {name: storage.tensor for name, storage in node.inputs.items()}
    return bind(node.operation, inputs, [storage.tensor for storage in node.results.values()])


def _plan(node: PlacedNode, binding: Binding, target: Target) -> PlacedPlan:
    schedule = binding.schedule(target, reused=_has_constant_weights(node, target))
    plan = _operations.plan(binding.problem, binding.tensors, target, schedule)
    places = {
        name: Place(storage.memory, storage.offset * storage.tensor.dtype.itemsize)
        for name, storage in (node.inputs | node.results).items()
    }
    return PlacedPlan(plan, places)


def _has_constant_weights(node: PlacedNode, target: Target) -> bool:
    memories = [each.memory for name, each in node.inputs.items() if is_packed_from(name, target)]
    return bool(memories) and all(isinstance(m, Value) and m.is_constant for m in memories)
