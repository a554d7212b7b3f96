"""What the CPU's and the GPU's recurrences share: everything but the products with the weights.

Each sequence keeps its states in planes of the scratch buffer "state". The hidden state has two,
so that a step can write the new one while other workers still read the old one.
"""

from collections.abc import Sequence
from typing import NamedTuple

from .._problems.recurrence import Activation, Cell, RecurrenceProblem
from ..ir import _dsl as ir
from ._epilogue import Access
from ._gates import activated, clipped
from ._plan import Tensors, round_up, stride_values
from ._types import SCALARS

STATE = "state"
_CELL = _UPDATE_GATE = 2  # the planes after those of the hidden state
_RESET_STATE = 3
_PLANES = 4


class CellVariant(NamedTuple):
    """What is compiled in. The numbers of the cell are left out, since they are arguments."""

    cell: Cell
    sums: ir.Scalar
    tensors: tuple[Access, ...]

    @classmethod
    def of(cls, problem: RecurrenceProblem, tensors: Tensors) -> "CellVariant":
        cell = problem.cell._replace(
            activations=tuple(Activation(each.name) for each in problem.cell.activations),
            clip=None if problem.cell.clip is None else 0.0,
        )
        accesses = tuple(
            Access.of(name, tensor, len(tensor.shape) - 1)
            for name, tensor in sorted(tensors.items())
            if name != "weights"
        )
        return cls(cell, SCALARS[problem.sum_type], accesses)

    @property
    def stages(self) -> tuple[range, ...]:
        """The gates whose products can be taken together. A step runs its stages in turn."""
        if self.cell.kind == "gru" and not self.cell.linear_before_reset:
            return range(2), range(2, 3)
        return (range(self.cell.gates),)

    def access(self, name: str) -> Access | None:
        return next((each for each in self.tensors if each.name == name), None)


def arguments(problem: RecurrenceProblem, tensors: Tensors, width: int) -> dict[str, int | float]:
    """A plane of the state holds whole blocks of `width` units."""
    plane = round_up(problem.hidden, width)
    values: dict[str, int | float] = {
        **stride_values(tensors),
        "steps": problem.steps,
        "batch": problem.batch,
        "hidden": problem.hidden,
        "reverse": int(problem.reverse),
        "clip": problem.cell.clip or 0.0,
        "plane": plane,
        # A spare block keeps the rows of a batch from crowding a few of the cache's sets.
        "state_pitch": _PLANES * plane + width,
    }
    for i, activation in enumerate(problem.cell.activations):
        values |= {f"alpha{i}": activation.alpha, f"beta{i}": activation.beta}
    return values


def state_elements(problem: RecurrenceProblem, width: int) -> int:
    return problem.directions * problem.batch * (_PLANES * round_up(problem.hidden, width) + width)


def factor_of(
    k: ir.Builder, direction: ir.Expr, row: ir.Expr, step: ir.Expr, stage: int
) -> ir.Expr:
    """Where in the state the vector starts that this stage multiplies by the weights."""
    return _plane(k, direction, row, _RESET_STATE if stage else step % 2)


def _plane(k: ir.Builder, direction: ir.Expr, row: ir.Expr, plane: ir.Value) -> ir.Expr:
    sequence = direction * k.argument("batch") + row
    return sequence * k.argument("state_pitch") + plane * k.argument("plane")


def length_of(k: ir.Builder, variant: CellVariant, row: ir.Expr) -> ir.Expr:
    """The steps of a sequence. An invalid length faults, and gives 0."""
    steps = k.argument("steps")
    if (access := variant.access("lengths")) is None:
        return steps
    lengths, (stride,) = access.bind(k)
    given = k.let("given", ir.cast(ir.load(lengths, row * stride), ir.Scalar.S64))
    is_valid = k.let("is_valid", (given >= 0) & (given <= steps))
    with k.when(~is_valid):
        k.store(k.buffer("fault", ir.Scalar.S32), 0, ir.Const(1, ir.Type(ir.Scalar.S32)))
    return k.let("length", ir.cast(ir.select(is_valid, given, 0), k.index_type.scalar))


def time_of(k: ir.Builder, direction: ir.Expr, length: ir.Expr, step: ir.Expr) -> ir.Expr:
    """The place in the sequence that a step reads and writes."""
    is_reversed = (direction + k.argument("reverse") > 0) & (step < length)
    return k.let("time", ir.select(is_reversed, length - 1 - step, step))


class Units:
    """A vector of the hidden units of one sequence, from `first` on."""

    def __init__(
        self,
        k: ir.Builder,
        variant: CellVariant,
        sequence: tuple[ir.Expr, ir.Expr, ir.Expr],
        first: ir.Expr,
        lanes: int = 1,
        mask: ir.Expr = ir.TRUE,
    ) -> None:
        self.k = k
        self.variant = variant
        self.cell = variant.cell
        self.direction, self.row, self.length = sequence
        self.first = first
        self.mask = mask
        self.zero = ir.Const(0, ir.Type(variant.sums, lanes))

    def start(self) -> None:
        """Takes in the first states."""
        for name, planes in zip(self.cell.states, ((0, 1), (_CELL,)), strict=False):
            first = self._read(f"first_{name}", [self.direction, self.row])
            for plane in planes:
                self._keep(plane, first)
            with self.k.when(ir.equal(self.length, 0)):
                self._write(f"last_{name}", [self.direction, self.row], self.zero)

    def open_gates(self, step: ir.Expr, stage: int, products: Sequence[ir.Expr]) -> list[ir.Expr]:
        """The first half of a stage, given its products. It gives what `finish` takes, if anything.

        Each half is one long chain of instructions. Apart, more of them run at once on a CPU.
        """
        place = self._place(step)
        inputs = [self._read("src", place, gate) for gate in self.variant.stages[stage]]
        sums = [x + product for x, product in zip(inputs, products, strict=True)]
        if self.cell.kind == "lstm":
            return self._lstm_gates(sums)
        if self.cell.kind == "rnn":
            return sums
        if stage == 1:
            return [self._kept(_UPDATE_GATE), sums[0]]
        update, reset = (self._gate(0, each) for each in sums[:2])
        if self.cell.linear_before_reset:
            recalled = products[2] + self._read("reset_bias", [self.direction])
            return [update, ir.fma(reset, recalled, inputs[2])]
        self._keep(_UPDATE_GATE, update)
        self._keep(_RESET_STATE, reset * self._kept(step % 2))
        return []

    def finish(self, step: ir.Expr, opened: Sequence[ir.Expr]) -> None:
        """Computes the new hidden state, and writes the step's results."""
        if self.cell.kind == "lstm":
            new = opened[0] * self._activated(2, opened[1])
        elif self.cell.kind == "gru":
            update, candidate = opened
            new = ir.fma(1 - update, self._gate(1, candidate), update * self._kept(step % 2))
        else:
            new = self._gate(0, opened[0])
        new = self.k.let("new", new)
        self._keep(1 - step % 2, new)
        self._write("dst", self._place(step), new)
        with self.k.when(ir.equal(step + 1, self.length)):
            for name, state in zip(self.cell.states, (new, opened[-1]), strict=False):
                self._write(f"last_{name}", [self.direction, self.row], state)

    def rest(self, step: ir.Expr) -> None:
        """A step past the end of the sequence."""
        self._write("dst", [step, self.row, self.direction], self.zero)

    def _place(self, step: ir.Expr) -> list[ir.Expr]:
        return [time_of(self.k, self.direction, self.length, step), self.row, self.direction]

    def _lstm_gates(self, sums: Sequence[ir.Expr]) -> list[ir.Expr]:
        """The output gate, and the new state of the cell."""

        def gate(number: int, state: ir.Expr) -> ir.Expr:
            if not self.variant.access("peepholes"):
                return self._gate(0, sums[number])
            peephole = self._read("peepholes", [self.direction], number)
            return self._gate(0, ir.fma(peephole, state, sums[number]))

        earlier = self._kept(_CELL)
        admitted = gate(0, earlier)
        kept = 1 - admitted if self.cell.input_forget else gate(2, earlier)
        state = self.k.let("cell", ir.fma(kept, earlier, admitted * self._gate(1, sums[3])))
        self._keep(_CELL, state)
        return [gate(1, state), state]

    def _gate(self, activation: int, x: ir.Expr) -> ir.Expr:
        if self.cell.clip is not None:
            x = clipped(self.k, x, self.k.argument("clip", self.variant.sums))
        return self._activated(activation, x)

    def _activated(self, activation: int, x: ir.Expr) -> ir.Expr:
        def parameter(name: str) -> ir.Expr:
            return self.k.argument(f"{name}{activation}", self.variant.sums)

        name = self.cell.activations[activation].name
        return self.k.let("gate", activated(self.k, name, self.k.let("x", x), parameter))

    def _read(self, name: str, place: Sequence[ir.Expr], gate: int = 0) -> ir.Expr:
        """From an input, or 0 if that is absent."""
        if (access := self.variant.access(name)) is None:
            return self.zero
        buffer, strides = access.bind(self.k)
        at = ir.dot([*place, gate * self.k.argument("hidden") + self.first], strides)
        stored = ir.load(buffer, at, self.zero.type.lanes, strides[-1], self.mask)
        return self.k.let(name, ir.cast(stored, self.variant.sums))

    def _write(self, name: str, place: Sequence[ir.Expr], value: ir.Expr) -> None:
        access = self.variant.access(name)
        assert access is not None
        buffer, strides = access.bind(self.k)
        at = ir.dot([*place, self.first], strides)
        self.k.store(buffer, at, ir.cast(value, buffer.scalar), strides[-1], self.mask)

    def _kept(self, plane: ir.Value) -> ir.Expr:
        at = _plane(self.k, self.direction, self.row, plane) + self.first
        state = self.k.buffer(STATE, self.variant.sums)
        return self.k.let("kept", ir.load(state, at, self.zero.type.lanes))

    def _keep(self, plane: ir.Value, value: ir.Expr) -> None:
        at = _plane(self.k, self.direction, self.row, plane) + self.first
        self.k.store(self.k.buffer(STATE, self.variant.sums), at, value)
