"""The loops of a reduction's kernel. `reduction.py` plans its jobs."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from typing import NamedTuple

from ...._problems.reduce import NORMALISING
from ....ir import _dsl as ir
from ..._recipe import kernel_writer
from ..._reduction import statistics
from ..._reduction.kernel import PROLOGUE, PartWriter, Position, ReductionVariant
from ..._reduction.statistics import Merge, State
from ..shared import jobs
from ..shared.source import lanes_below

EXPONENTIALS = "exponentials"
BAND_WIDTH = 32  # the most vectors of rows that a job of `banded_kernel` has side by side
_BAND = 8  # steps along the reduced axis
_AHEAD_BYTES = 2048  # along a dense row
_Span = tuple[ir.Expr, ir.Expr]  # a begin and an end


def keeps_exponentials(variant: ReductionVariant) -> bool:
    return variant.statistic.kind == "softmax" and variant.stage == "finish"


@kernel_writer
def kernel(variant: ReductionVariant, lanes: int) -> ir.Kernel:
    k = ir.Builder(variant.name)
    kept = variant.kept
    worker = jobs.worker(k)
    with jobs.each_job(k, worker) as job, ExitStack() as nest:
        number, spans = _box(k, variant, job)
        share = _ReductionJob(worker, number, spans[kept:], _prefetcher(k, variant, job, lanes))
        outer = [nest.enter_context(k.loop("row", end, begin)) for begin, end in spans[: kept - 1]]
        for row, mask in _vectors(k, *spans[kept - 1], _row_lanes(variant, lanes)):
            _CpuPart(k, variant, lanes, share, [*outer, row], mask).write()
    return jobs.finish(k, max(lanes, 2), reserved_regs=4)


@kernel_writer
def banded_kernel(variant: ReductionVariant, lanes: int) -> ir.Kernel:
    """For a statistic of one pass, along one axis, with a row in each lane.

    To finish one vector of rows before the next would read one cache line from each of many
    pages. So all of a job's vectors take a few steps in turn, and keep their states in between.
    """
    k = ir.Builder(variant.name)
    worker = jobs.worker(k)
    with jobs.each_job(k, worker) as job, ExitStack() as nest:
        number, (*outer_spans, across, (begin, end)) = _box(k, variant, job)
        scalars = variant.statistic.fields * (2 if variant.statistic.kind in ("max", "min") else 1)
        states = [k.allocate("states", scalar, BAND_WIDTH * lanes) for scalar in scalars]
        outer = [nest.enter_context(k.loop("row", stop, start)) for start, stop in outer_spans]
        with k.loop("band", ir.maximum(end, begin + 1), begin, _BAND) as band:
            band_end = k.let("band_end", ir.minimum(band + _BAND, end))
            share = _ReductionJob(worker, number, [(band, band_end)], lambda: None)
            for row, mask in _vectors(k, *across, lanes):
                part = _Band(k, variant, lanes, share, [*outer, row], mask)
                part.write_band(states, row - across[0], begin, end)
    return jobs.finish(k, lanes, reserved_regs=4)


def _row_lanes(variant: ReductionVariant, lanes: int) -> int:
    return 1 if variant.along_rows else lanes


def _box(k: ir.Builder, variant: ReductionVariant, job: ir.Expr) -> tuple[ir.Expr, list[_Span]]:
    """Which part of its rows a job has, and its span along each axis."""
    kept = variant.kept
    extents, box, boxes = (k.arguments(n, variant.rank, low=0) for n in ("extent", "box", "boxes"))
    # Parts are outermost, so that a core goes through one stretch of a channels-last source.
    part, rows = jobs.unflatten(k, job, (0, k.let("row_boxes", math.prod(boxes[:kept]))))
    corner = jobs.unflatten(k, rows, boxes[:kept]) + jobs.unflatten(k, part, boxes[kept:])
    spans = []
    for at, size, extent in zip(corner, box, extents, strict=True):
        begin = k.let("begin", at * size)
        spans.append((begin, k.let("end", ir.minimum(begin + size, extent))))
    return part, spans


def _prefetcher(
    k: ir.Builder, variant: ReductionVariant, job: ir.Expr, lanes: int
) -> Callable[[], None]:
    """A function that writes the prefetch of one more vector of the next job's box.

    With a row in each lane, a job reads its box against the order of memory, which the hardware's
    prefetchers cannot follow. So the job before it fetches that box in order. A softmax of dense
    rows does the same while it computes.
    """
    lane_axis = variant.lane_axis
    along_rows = variant.along_rows
    line_axis = variant.kept - 1 if along_rows else -1
    if variant.statistic.merges or (along_rows and "softmax" not in variant.statistic.kind):
        return lambda: None
    accesses = [(k, variant.src)]
    if variant.prologue:
        accesses += [(k.scope(PROLOGUE), access) for access in variant.prologue.tensors]
    if variant.epilogue and variant.statistic.kind in NORMALISING:
        accesses += [(k, variant.epilogue.tensors[0])]
    _, spans = _box(k, variant, k.let("following", ir.minimum(job + 1, k.argument("jobs") - 1)))
    position: list[ir.Expr] = [begin for begin, _ in spans]
    lane = position[lane_axis] = k.mutable("lane_ahead", position[lane_axis])
    line = position[line_axis] = k.mutable("line_ahead", position[line_axis])

    def prefetch() -> None:
        with k.when(ir.unequal(k.argument("prefetches"), 0)):
            for scope, access in accesses:
                if access.strides[lane_axis] == 1:
                    buffer, strides = access.bind(scope)
                    k.run("dn_prefetch_far", ir.address(buffer, ir.dot(position, strides)))
            k.assign(lane, lane + lanes)
            with k.when(lane >= spans[lane_axis][1]):
                k.assign(lane, spans[lane_axis][0])
                k.assign(line, ir.minimum(line + 1, spans[line_axis][1] - 1))

    return prefetch


def _vectors(
    k: ir.Builder, begin: ir.Expr, end: ir.Expr, lanes: int
) -> Iterator[tuple[ir.Expr, ir.Expr]]:
    """Yields in a loop over the whole vectors of a span, and then for the masked rest."""
    rest = k.let("rest", end - ((end - begin) & (lanes - 1)) if lanes > 1 else end)
    with k.loop("at", rest, begin, lanes) as at:
        yield at, ir.TRUE
    if lanes > 1:
        with k.when(rest < end):
            yield rest, lanes_below(rest, lanes, end)


class _ReductionJob(NamedTuple):
    """What all the rows of a job have in common."""

    worker: ir.Expr
    number: ir.Expr  # of their part
    spans: Sequence[_Span]  # along the reduced axes
    prefetch: Callable[[], None]


class _CpuPart(PartWriter):
    """A job's part of the row at `row`, or of the vector of rows that starts there."""

    def __init__(
        self,
        k: ir.Builder,
        variant: ReductionVariant,
        lanes: int,
        job: _ReductionJob,
        row: Position,
        row_mask: ir.Expr,
    ) -> None:
        self.k = k
        self.variant = variant
        self.statistic = variant.statistic
        self.lanes = lanes
        self.job = job
        self.number = job.number
        self.row = row
        self.row_lanes = _row_lanes(variant, lanes)
        self.row_mask = row_mask
        self.start = [*row, *(begin for begin, _ in job.spans)]
        self.length = ir.index(math.prod(end - begin for begin, end in job.spans))

    def positions(self) -> Iterator[tuple[Position, ir.Expr]]:
        k = self.k
        *spans, innermost = self.job.spans
        with ExitStack() as nest:
            outer = [nest.enter_context(k.loop("at", end, begin)) for begin, end in spans]
            for at, mask in _vectors(k, *innermost, self.lanes // self.row_lanes):
                yield [*self.row, *outer, at], mask & self.row_mask

    def elements(self) -> Iterator[tuple[State, ir.Expr]]:
        """A lane that has no row is never stored, so its state needs no mask."""
        for element, mask in super().elements():
            yield element, mask if self.row_lanes == 1 else ir.TRUE

    def across_lanes(self, state: State, merge: Merge) -> State:
        lanes = self.lanes
        while lanes > self.row_lanes:
            lanes //= 2
            low = [ir.shuffle(field, *range(lanes)) for field in state]
            high = [ir.shuffle(field, *range(lanes, 2 * lanes)) for field in state]
            state = [self.k.let("merged", field) for field in merge(low, high)]
        return state

    def read(self, position: Position, lanes: int, mask: ir.Expr) -> State:
        if "softmax" not in self.statistic.kind or self.variant.stage == "apply":
            self.job.prefetch()
        if self._streams_rows and mask == ir.TRUE:
            # Widening each vector fills the CPU's queues, so its own loads do not get far ahead.
            buffer, strides = self.variant.src.bind(self.k)
            ahead = self.k.argument("prefetches") * (_AHEAD_BYTES // buffer.scalar.size)
            self.k.run("dn_prefetch", ir.address(buffer, ir.dot(position, strides) + ahead))
        return super().read(position, lanes, mask)

    @property
    def _streams_rows(self) -> bool:
        """Whether it sums dense rows of the source, in one pass."""
        variant = self.variant
        is_dense = variant.along_rows and variant.src.strides[variant.lane_axis] == 1
        return is_dense and self.statistic.kind in ("sum", "mean") and not self.statistic.merges

    def keep(self, exponential: ir.Expr) -> None:
        self.job.prefetch()  # of a softmax's passes, this one leaves the memory idle
        if keeps_exponentials(self.variant):
            self.k.store(*self._slot(self.position), exponential)

    def normalise(self, factors: State) -> None:
        if not keeps_exponentials(self.variant):
            super().normalise(factors)
            return
        for position, mask in self.positions():
            exponential = ir.load(*self._slot(position), self.lanes)
            self.store_result(exponential * factors[-1], position, mask)

    def _slot(self, position: Position) -> tuple[ir.Buffer, ir.Expr]:
        """Where a vector of exponentials is kept. A softmax has only one reduced axis."""
        buffer = self.k.buffer(EXPONENTIALS, self.statistic.value)
        return buffer, self.job.worker * self.k.argument("room") + position[-1] * self.row_lanes


class _Band(_CpuPart):
    """A few steps of a part. They go on from the state that the band before has left."""

    def write_band(
        self, states: Sequence[ir.Buffer], slot: ir.Expr, begin: ir.Expr, end: ir.Expr
    ) -> None:
        """The whole part spans from `begin` to `end`."""
        ((first, last),) = self.job.spans
        self._states, self._at = states, self.k.let("slot", slot)
        self._resumes = first > begin
        self._ahead = self.k.let("ahead", ir.minimum(end - last, _BAND))
        self.start = [*self.row, begin]
        state = statistics.gather(self)
        with self.k.when(last >= end):
            self.store(state)

    def fold(self, start: State, step: Merge, merge: Merge | None = None) -> State:
        k = self.k
        resumed = [k.mutable("resumed", ir.broadcast(field, self.lanes)) for field in start]
        with k.when(self._resumes):
            for field, buffer in zip(resumed, self._states, strict=True):
                k.assign(field, ir.load(buffer, self._at, self.lanes))
        state = super().fold(resumed, step, merge)
        for value, buffer in zip(state, self._states, strict=True):
            k.store(buffer, self._at, value)
        return state

    def read(self, position: Position, lanes: int, mask: ir.Expr) -> State:
        buffer, strides = self.variant.src.bind(self.k)
        ahead = [*position[:-1], position[-1] + self._ahead]
        self.k.run("dn_prefetch", ir.address(buffer, ir.dot(ahead, strides)))
        return super().read(position, lanes, mask)
