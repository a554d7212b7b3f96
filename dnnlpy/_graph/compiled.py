"""Plans a graph for a class of shapes: from its passes to its program."""

import dataclasses
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from .. import _operations
from .. import _sizes as sizes
from .._primitives.arrays import require_room
from .._primitives.binding import Binding, bind
from .._problems.tensor import Spec, Tensor, dense, tensor_of
from .._runtime import array as usm
from .._runtime import isa
from .._runtime.array import AnyArray, Array
from .._runtime.discovery import Device
from .._runtime.kernels import Progress, load_all
from .._runtime.linker import PlacedPlan, link
from .._sizes import Scope
from .._sizes.tape import Tape, constant_reader
from ..codegen._plan import Launch, Place, Plan
from ..codegen._target import Target
from .constants import Constants, Sharing, has_constant_weights
from .evaluate import evaluate
from .graph import FAULT, Graph, Value
from .in_place import overwrite_inputs
from .layout import Output, PlacedNode, lay_out
from .passes.precision import narrow_to_bfloat16
from .pipeline import optimise
from .runnable import Outline, RunnableGraph, SizeRules
from .settings import Settings
from .tables import FromSizes
from .text import operators


class PlannedNode(NamedTuple):
    node: PlacedNode
    binding: Binding
    placed: PlacedPlan


class CompiledGraph(RunnableGraph):
    """`outputs` gives each result's geometry. One that is None takes the layout that is quickest.

    Its free sizes are those of `scope`. With no device there are none, and the graph runs on the
    reference as it was written, but for its precision. `lay_out` explains `shared`, and
    `Constants` explains `sharing`.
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
        sharing: Sharing | None = None,
    ) -> None:
        for value in graph.outputs:
            require_room(Spec(value.shape, value.dtype))
        self.graph = graph
        shapes = [[None if sizes.is_free(n) else n for n in v.shape] for v in graph.outputs]
        if device is None:
            if settings.precision == "bfloat16":
                self.graph = narrow_to_bfloat16(graph)
            specs = (Spec(value.shape, value.dtype) for value in graph.outputs)
            results = [out or dense(spec) for out, spec in zip(outputs, specs, strict=True)]
            may_fault = any(FAULT in node.inputs.values() for node in graph.nodes())
            super().__init__(Outline(results, shapes, may_fault), None, None)
            return
        wanted = [out and tensor_of(*out) for out in outputs]
        placed, chosen = lay_out(optimise(graph, settings, device.target), inputs, wanted, shared)
        results = [out or tensor for out, tensor in zip(outputs, chosen, strict=True)]
        nodes = list(overwrite_inputs(placed))
        may_fault = any(s.memory is FAULT for node in nodes for s in node.inputs.values())
        arguments = [*graph.inputs, *map(Output, range(len(results))), *[FAULT] * may_fault]
        temporaries = _temporaries(nodes)

        bindings = _bindings(nodes)
        features = {feature for binding in bindings for feature in binding.wanted_features}
        target = isa.completed(device.target, device, features)
        self.planned = list(_planned(nodes, bindings, target))
        work = [
            (
                operators(node.operation),
                plan.path,
                binding.results["dst"].shape,
                binding.problem.multiply_adds,
            )
            for node, binding, (plan, _) in self.planned
        ]
        recipes = (run.recipe for each in self.planned for run in each.placed.launches)
        load_all(device, target, recipes, on_build)

        self._constants = constants = Constants(device, target, nodes, sharing)
        plans = [constants.with_packed(*each) for each in self.planned]
        tape = Tape(scope) if scope and scope.extents else None
        program = link(
            device, target, plans, arguments, constants, temporaries,
            tape=tape, tables=constants.tables,
        )  # fmt: skip
        read_work = tape.reader(work) if tape else constant_reader(sizes.example(work))
        rules = _rules(tape, constants.tables.values(), results) if tape else None
        probed = None if target == device.target else target
        outline = Outline(sizes.example(results), shapes, may_fault, rules, read_work, probed)
        super().__init__(outline, program, device)

    def run_on_reference(self, inputs: Sequence[AnyArray], results: Sequence[AnyArray]) -> None:
        arrays = dict(zip([*self.graph.inputs, FAULT], map(np.asarray, inputs), strict=False))
        for result, found in zip(results, evaluate(self.graph.outputs, arrays), strict=True):
            if isinstance(result, Array):
                usm.overwrite(result, found)
            else:
                result[...] = found


def _rules(tape: Tape, tables: Iterable[FromSizes], outputs: Sequence[Tensor]) -> SizeRules:
    """Gives a slot to each size that a call reads, and ends the planning."""
    assumptions = [
        (function, tape.reader(arguments), result)
        for function, arguments, result in tape.scope.assumptions.values()
    ]
    steps = [
        (
            dataclasses.replace(each, shape=(), arguments=()),
            tape.reader((each.shape, each.arguments)),
        )
        for each in tables
    ]
    slots = [
        Tensor(tuple(map(tape.slot, shape)), tuple(map(tape.slot, strides)), dtype)
        for shape, strides, dtype in outputs
    ]
    distinct = list(dict.fromkeys(slots))
    limits = tape.close()
    written = tape.slots, tape.instructions, limits
    return SizeRules(written, assumptions, steps, distinct, list(map(distinct.index, slots)))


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
    schedule = binding.schedule(dataclasses.replace(target, in_model=True), reused)
    plan = _operations.plan(binding.problem, binding.tensors, target, schedule)
    if any(sizes.is_free(*each.shape, *each.strides) for each in binding.tensors.values()):
        launches, prepare = (tuple(map(_buildable, runs)) for runs in (plan.launches, plan.prepare))
        plan = dataclasses.replace(plan, launches=launches, prepare=prepare)
    return plan


def _buildable(launch: Launch) -> Launch:
    """A size that a generator compiles into its kernel cannot stay free."""
    return dataclasses.replace(launch, recipe=sizes.pinned(launch.recipe))
