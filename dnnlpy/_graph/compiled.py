"""A graph that is planned for a class of shapes, and that plan bound to the sizes of one call.

A call runs the host steps, which make the tables that follow from its sizes, and then one program.
"""

import dataclasses
from collections.abc import Hashable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from .. import _operations
from .. import _sizes as sizes
from .._primitives.arrays import require_room
from .._primitives.binding import Binding, bind
from .._problems.errors import IndexRangeError
from .._problems.tensor import Spec, Tensor, dense, tensor_of
from .._runtime import array as usm
from .._runtime import isa, loader
from .._runtime.array import AnyArray, Array
from .._runtime.discovery import Device
from .._runtime.kernels import Progress, load_all
from .._runtime.linker import PlacedPlan, link
from .._runtime.program import Program
from .._sizes import Scope
from .._sizes.tape import Tape
from ..codegen._plan import Launch, Place, Plan
from ..codegen._target import Target
from .constants import Constants, has_constant_weights
from .evaluate import evaluate
from .graph import FAULT, Graph, Value
from .in_place import overwrite_inputs
from .layout import Output, PlacedNode, lay_out
from .passes.precision import narrow_to_bfloat16
from .pipeline import optimise
from .settings import Settings

if TYPE_CHECKING:
    from .._runtime.native import SizeValues


class PlannedNode(NamedTuple):
    node: PlacedNode
    binding: Binding
    placed: PlacedPlan


class CompiledGraph:
    """`outputs` gives each result's geometry. One that is None takes the layout that is quickest.

    Its free sizes are those of `scope`. With no device there are none, and the graph runs on the
    reference as it was written, but for its precision. `lay_out` explains `shared`.
    """

    def __init__(
        self,
        graph: Graph,
        inputs: Sequence[Tensor],
        outputs: Sequence[Tensor | None],
        device: Device | None,
        settings: Settings,
        on_build: Progress | None = None,
        scope: Scope | None = None,
        shared: Mapping[Value, int] | None = None,
    ) -> None:
        for value in graph.outputs:
            require_room(Spec(value.shape, value.dtype))
        self.graph = graph
        self.device = device
        self.has_free_sizes = bool(scope and scope.extents)
        self._program: Program | None = None
        if device is None:
            if settings.precision == "bfloat16":
                self.graph = narrow_to_bfloat16(graph)
            specs = (Spec(value.shape, value.dtype) for value in graph.outputs)
            self._outputs = [out or dense(spec) for out, spec in zip(outputs, specs, strict=True)]
            self.may_fault = any(FAULT in node.inputs.values() for node in graph.nodes())
            return
        wanted = [out and tensor_of(*out) for out in outputs]
        nodes, chosen = lay_out(optimise(graph, settings, device.target), inputs, wanted, shared)
        self._outputs = [out or tensor for out, tensor in zip(outputs, chosen, strict=True)]
        self._tape = Tape(scope) if scope and scope.extents else None
        self._program = self._built(list(overwrite_inputs(nodes)), device, on_build)
        if self._tape:
            self._close(self._tape)

    def _built(self, nodes: list[PlacedNode], device: Device, on_build: Progress | None) -> Program:
        self.may_fault = any(s.memory is FAULT for node in nodes for s in node.inputs.values())
        arguments: list[Hashable] = [*self.graph.inputs, *map(Output, range(len(self._outputs)))]
        arguments += [FAULT] * self.may_fault
        temporaries = _temporaries(nodes)
        bindings = _bindings(nodes)
        wanted = {feature for binding in bindings for feature in binding.wanted_features}
        target = isa.completed(device.target, device, wanted)
        self.planned = list(_planned(nodes, bindings, target))
        self._work = [
            (binding.results["dst"].shape, binding.problem.multiply_adds)
            for _, binding, _ in self.planned
        ]
        recipes = (run.recipe for each in self.planned for run in each.placed.launches)
        load_all(device, target, recipes, on_build)
        self._constants = Constants(device, target, nodes)
        plans = [self._constants.with_packed(*each) for each in self.planned]
        return link(
            device, target, plans, arguments, self._constants, temporaries, tape=self._tape,
            tables=self._constants.tables,
        )  # fmt: skip

    def _close(self, tape: Tape) -> None:
        """Gives a slot to each size that `bind` reads, and hands the tape to the extension."""
        sizes.substituted(self._work, tape.slot)
        self._assumptions = [
            (holds, tape.reader(arguments)) for holds, arguments in tape.scope.assumptions.values()
        ]
        self._tables = [
            (value, step, tape.reader((step.shape, step.arguments)))
            for value, step in self._constants.tables.items()
        ]
        slots = [
            (tuple(map(tape.slot, shape)), tuple(map(tape.slot, strides)), dtype)
            for shape, strides, dtype in self._outputs
        ]
        self._output_slots = list(dict.fromkeys(slots))  # a decoder's caches all have the same
        self._output_kinds = list(map(self._output_slots.index, slots))
        limits = tape.close()
        self._evaluator = loader.native().SizeTape(tape.slots, tape.instructions, limits)

    def bind(self, numbers: tuple[int, ...] = ()) -> "BoundGraph | None":
        """For the call with these numbers. None if that is outside the class."""
        if not (self._program and self._tape):
            return BoundGraph(self, self._program, self._outputs, None)
        if (values := self._evaluator.evaluate(numbers)) is None:
            return None
        if not all(holds(*read(values)) for holds, read in self._assumptions):
            return None
        tables = [
            self._constants.resident_table(step.array_for(*read(values)))
            for _, step, read in self._tables
        ]
        kinds = [
            Tensor(values.whole(shape), values.whole(strides), dtype)
            for shape, strides, dtype in self._output_slots
        ]
        outputs = [kinds[kind] for kind in self._output_kinds]
        return BoundGraph(self, self._program.bound(values, tables), outputs, values)

    def work_of_nodes(self, bound: "BoundGraph") -> list[tuple[tuple[int, ...], int]]:
        """For each of `planned`, its result's shape and its multiply-adds in that call."""
        if not (self._tape and bound.values):
            return self._work
        return list(self._tape.reader(self._work)(bound.values))


class BoundGraph(NamedTuple):
    """Runs on arrays of one geometry."""

    compiled: CompiledGraph
    program: Program | None
    outputs: list[Tensor]
    values: "SizeValues | None"

    def run(self, inputs: Sequence[AnyArray], results: Sequence[AnyArray]) -> None:
        """Fills `results`, which are new arrays of the geometry of `outputs`."""
        fault = self.fault_flags()
        if self.program:
            device = self.compiled.device
            self.program.run_on(inputs, [*results, *fault], device, are_new=not fault)
        else:
            _run_on_reference(self.compiled.graph, [*inputs, *fault], results)
        raise_if_set(fault)

    def run_directly(self, inputs: Sequence[AnyArray], results: Sequence[AnyArray]) -> None:
        """As `run`, for host arrays that the device reads in place, and with no queue to follow."""
        assert self.program
        fault = self.fault_flags()
        self.program.run([*inputs, *results, *fault], True)
        raise_if_set(fault)

    def fault_flags(self) -> list[Any]:
        """What follows the results among the program's arguments."""
        return [np.zeros(FAULT.shape, FAULT.dtype)] if self.compiled.may_fault else []


def raise_if_set(fault_flags: list[Any]) -> None:
    if fault_flags and fault_flags[0][0]:
        raise IndexRangeError(
            "an index of a gather, a scatter or an embedding, or the length of a sequence, is out "
            "of range"
        )


def _run_on_reference(
    graph: Graph, inputs: Sequence[AnyArray], results: Sequence[AnyArray]
) -> None:
    arrays = dict(zip([*graph.inputs, FAULT], map(np.asarray, inputs), strict=False))
    for result, found in zip(results, evaluate(graph.outputs, arrays), strict=True):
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


def _bindings(nodes: list[PlacedNode]) -> list[Binding]:
    """A network repeats its layers. Those that differ only in their memories share one binding."""
    known: dict[str, Binding] = {}

    def binding(node: PlacedNode) -> Binding:
        inputs = {name: storage.tensor for name, storage in node.inputs.items()}
        outs = [storage.tensor for storage in node.results.values()]
        kind = type(node.operation)
        text = sizes.symbolic_text(lambda: repr((kind, node.operation, inputs, outs)))
        if text not in known:
            known[text] = bind(node.operation, inputs, outs)
        return known[text]

    return list(map(binding, nodes))


def _planned(
    nodes: list[PlacedNode], bindings: list[Binding], target: Target
) -> Iterator[PlannedNode]:
    """Nodes that share a binding share their plan too, unless only one has constant weights."""
    plans: dict[tuple[int, bool], Plan] = {}
    for node, binding in zip(nodes, bindings, strict=True):
        if binding.is_empty:
            continue
        reused = has_constant_weights(node, binding, target)
        if (key := (id(binding), reused)) not in plans:
            plans[key] = _plan(binding, target, reused)
        places = {
            name: Place(storage.memory, storage.offset * storage.tensor.dtype.itemsize)
            for name, storage in (node.inputs | node.results).items()
        }
        yield PlannedNode(node, binding, PlacedPlan(plans[key], places))


def _plan(binding: Binding, target: Target, reused: bool) -> Plan:
    schedule = binding.schedule(target, reused)
    plan = _operations.plan(binding.problem, binding.tensors, target, schedule)
    if any(sizes.is_free(*each.shape, *each.strides) for each in binding.tensors.values()):
        launches, prepare = (tuple(map(_buildable, runs)) for runs in (plan.launches, plan.prepare))
        plan = dataclasses.replace(plan, launches=launches, prepare=prepare)
    return plan


def _buildable(launch: Launch) -> Launch:
    """A size that a generator compiles into its kernel cannot stay free."""
    return dataclasses.replace(launch, recipe=sizes.pinned(launch.recipe))
