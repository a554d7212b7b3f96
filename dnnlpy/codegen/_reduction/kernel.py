"""A reduction's kernel, apart from its loops: how it reads an element, and where its results go."""

import abc
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from ..._problems.reduce import NORMALISING, SCANS
from ...ir import _dsl as ir
from .._epilogue import Access, Fusion
from .._plan import strides_of
from . import statistics
from .statistics import Part, State, Statistic

PROLOGUE = "pre"  # the scope of the prologue's arguments
Position = Sequence[ir.Expr]


class ReductionVariant(NamedTuple):
    """`stage` says what a kernel does.

    "gather"   Stores the state of each part, for the next level.
    "finish"   Reduces whole rows, and stores their results.
    "factors"  Reduces whole rows, and stores the factors that normalise them.
    "apply"    Normalises each part with those factors.
    """

    statistic: Statistic
    stage: str
    kept: int
    lane_axis: int
    src: Access
    prologue: Fusion | None
    epilogue: Fusion | None

    @property
    def rank(self) -> int:
        return len(self.src.strides)

    @property
    def name(self) -> str:
        return f"{self.statistic.kind}_{self.stage}" + "_from_parts" * self.statistic.merges

    @property
    def along_rows(self) -> bool:
        """Whether neighbouring lanes, or work-items, share a row."""
        return self.lane_axis >= self.kept

    @property
    def cuts_rows(self) -> bool:
        return self.stage in ("gather", "apply")


class PartWriter(Part):
    """A generator gives the loops in `positions`, and these attributes."""

    variant: ReductionVariant
    start: Position  # of the first element
    number: ir.Expr  # of this part among those of its row
    row_lanes = 1  # the number of rows that lie side by side in the lanes
    row_mask = ir.TRUE
    position: Position  # of the element that `elements` has just yielded

    @abc.abstractmethod
    def positions(self) -> Iterator[tuple[Position, ir.Expr]]:
        """Writes loops, and in the body of each yields a position and the mask of its lanes."""

    def elements(self) -> Iterator[tuple[State, ir.Expr]]:
        for position, mask in self.positions():
            self.position = position
            yield self.read(position, self.lanes, mask), mask

    def first(self) -> State:
        return self.read(self.start, self.row_lanes, self.row_mask & (self.length > 0))

    def read(self, position: Position, lanes: int, mask: ir.Expr) -> State:
        k = self.k
        variant = self.variant
        strides = strides_of(k, "src", variant.rank)
        if (known := variant.src.strides[variant.lane_axis]) is not None:
            strides[variant.lane_axis] = ir.Const(known, k.index_type)

        def load(name: str, scalar: ir.Scalar) -> ir.Expr:
            at = ir.dot(position, strides)
            step = strides[variant.lane_axis]
            return k.let("x", ir.load(k.buffer(name, scalar), at, lanes, step, mask))

        if self.statistic.merges:
            return [load(f"earlier{i}", scalar) for i, scalar in enumerate(self.statistic.fields)]
        x = ir.cast(load("src", variant.src.scalar), self.statistic.value)
        if variant.prologue:
            scope = k.scope(PROLOGUE)
            x = variant.prologue.apply(scope, x, variant.prologue.offsets(scope, position), mask)
        if not self.statistic.kind.startswith("arg"):
            return [k.let("x", x)]
        steps = strides_of(k, "index", variant.rank)
        index = ir.ramp(ir.dot(position, steps), lanes, steps[variant.lane_axis])
        return [k.let("x", x), k.let("index", ir.cast(index, ir.Scalar.S64))]

    def write(self) -> None:
        k = self.k
        kind = self.statistic.kind
        match self.variant.stage:
            case "factors":
                factors = statistics.row_factors(k, self.statistic, statistics.gather(self))
                with k.loop("copy", k.argument("copies")) as copy:
                    self._store_rows("factor", factors, copy)
            case "apply":
                self.normalise([self._factor(i) for i in range(statistics.FACTOR_COUNTS[kind])])
            case "finish" if kind in SCANS:
                for total in statistics.running_values(self):
                    self.store_result(total, self.position, self.row_mask)
            case "finish" if kind in NORMALISING:
                self.normalise(statistics.row_factors(k, self.statistic, statistics.gather(self)))
            case _:
                self.store(statistics.gather(self))

    def store(self, state: State) -> None:
        """Stores the part's state for the next level, or else the results of its whole rows."""
        if self.variant.stage == "gather":
            self._store_rows("state", state, self.number * self.k.argument("rows"))
        else:
            self._store_values(state)

    def normalise(self, factors: State) -> None:
        for position, mask in self.positions():
            (x,) = self.read(position, self.lanes, mask)
            self.store_result(
                statistics.normalised(self.statistic.kind, x, factors), position, mask
            )

    def _factor(self, number: int) -> ir.Expr:
        buffer = self.k.buffer(f"factor{number}", self.statistic.value)
        strides = strides_of(self.k, "rows", self.variant.rank)
        at = ir.dot(self.start, strides)
        # The factors lie in the source's order, so they are dense along the last kept axis.
        return self.k.let("factor", ir.load(buffer, at, self.row_lanes, mask=self.row_mask))

    def _store_values(self, state: State) -> None:
        """Stores the results of whole rows."""
        k = self.k
        self.store_result(statistics.row_value(k, self.statistic, state), self.start, self.row_mask)
        if self.variant.epilogue and self.statistic.kind == "moments":
            variance = statistics.variance(k, self.statistic, state)
            self._store("variance", "variance", ir.cast(variance, self.variant.epilogue.math), 0)

    def store_result(self, value: ir.Expr, position: Position, mask: ir.Expr) -> None:
        fusion = self.variant.epilogue
        assert fusion
        fusion.store(self.k, self.k.let("result", value), fusion.offsets(self.k, position), mask)

    def _store_rows(self, name: str, fields: State, offset: ir.Expr) -> None:
        for i, field in enumerate(fields):
            self._store(f"{name}{i}", "rows", field, offset)

    def _store(self, name: str, view: str, value: ir.Expr, offset: ir.Value) -> None:
        """Stores a value for each row. `view` names the strides."""
        k = self.k
        buffer = k.buffer(name, value.type.scalar)
        strides = strides_of(k, view, self.variant.rank)
        at = ir.dot(self.start, strides) + offset
        value = k.let("field", ir.broadcast(value, self.row_lanes))
        step = strides[self.variant.lane_axis]
        with k.when(ir.equal(step, 1) if self.row_lanes > 1 else ir.FALSE):
            k.store(buffer, at, value, 1, self.row_mask)
        with k.otherwise():
            k.store(buffer, at, value, step, self.row_mask)
