"""A plan for a class of shapes, as calls need it, and that plan bound to the sizes of one call.

A call runs the host steps, which make the tables that follow from its sizes, and then one program.
"""

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from .._problems.errors import IndexRangeError
from .._problems.tensor import Tensor
from .._runtime import array as usm
from .._runtime import loader
from .._runtime.array import AnyArray
from .._runtime.discovery import Device
from .._runtime.program import Program
from .._sizes.tape import Reader
from ..codegen._target import Target

if TYPE_CHECKING:
    from .._runtime.native import SizeValues
    from .tables import FromSizes


class SizeRules(NamedTuple):
    """How all that varies follows from a call's numbers."""

    tape: tuple[Any, Any, Any]  # its slots, instructions and limits
    assumptions: list[tuple[Callable[..., Any], Reader, Any]]  # a function, arguments and result
    tables: "list[tuple[FromSizes, Reader]]"  # each with its shape and arguments
    output_slots: list[Tensor]  # those that differ; a decoder's caches all have the same
    output_kinds: list[int]  # each output's place among those


class Outline(NamedTuple):
    """All that is known of a plan, apart from its program. It holds no graph and no `Size`."""

    outputs: list[Tensor]  # in the call that it was planned for
    fixed_shapes: list[list[Any]]  # the outputs' shapes, with None for each free extent
    may_fault: bool
    rules: SizeRules | None = None
    # Each node's operators, code path, result's shape and multiply-adds.
    nodes: Reader | None = None
    probed: Target | None = None  # its target, if that has instructions that a probe has found


class RunnableGraph:
    """It is a `CompiledGraph` if this process has planned it."""

    notes: Any = None  # its planner's own, which are stored with it

    def __init__(self, outline: Outline, program: Program | None, device: Device | None) -> None:
        self.outline = outline
        self.program = program
        self.device = device
        if outline.rules:
            self._evaluator = loader.native().SizeTape(*outline.rules.tape)

    def bind(self, numbers: tuple[int, ...] = ()) -> "BoundGraph | None":
        """For the call with these numbers. None if that is outside the class."""
        program, rules = self.program, self.outline.rules
        if not (program and rules):
            return BoundGraph(self, program, self.outline.outputs, None)
        if (values := values_within(rules, self._evaluator, numbers)) is None:
            return None
        tables = [
            usm.adopt(table.array_for(*read(values)), program.device, copies_small=False)
            for table, read in rules.tables
        ]
        kinds = [
            Tensor(values.whole(shape), values.whole(strides), dtype)
            for shape, strides, dtype in rules.output_slots
        ]
        outputs = [kinds[kind] for kind in rules.output_kinds]
        return BoundGraph(self, program.bound(values, tables), outputs, values)

    def run_on_reference(self, inputs: Sequence[AnyArray], results: Sequence[AnyArray]) -> None:
        raise NotImplementedError("only a CompiledGraph can be without a program")


def values_within(rules: SizeRules, evaluator: Any, numbers: Sequence[Any]) -> "SizeValues | None":
    """What the tape gives for a call, if that is in the class."""
    values: SizeValues | None = evaluator.evaluate(numbers)
    if values is None:
        return None
    holds = (function(*read(values)) == result for function, read, result in rules.assumptions)
    return values if all(holds) else None


class BoundGraph(NamedTuple):
    """Runs on arrays of one geometry."""

    compiled: RunnableGraph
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
            self.compiled.run_on_reference([*inputs, *fault], results)
        raise_if_set(fault)

    def run_directly(self, inputs: Sequence[AnyArray], results: Sequence[AnyArray]) -> None:
        """As `run`, for host arrays that the device reads in place, and with no queue to follow."""
        assert self.program
        fault = self.fault_flags()
        self.program.run([*inputs, *results, *fault], True)
        raise_if_set(fault)

    def fault_flags(self) -> list[Any]:
        """What follows the results among the program's arguments: the array for `FAULT`."""
        return [np.zeros(1, np.int32)] if self.compiled.outline.may_fault else []


def raise_if_set(fault_flags: list[Any]) -> None:
    if fault_flags and fault_flags[0][0]:
        raise IndexRangeError(
            "an index of a gather, a scatter or an embedding, or the length of a sequence, is out "
            "of range"
        )
