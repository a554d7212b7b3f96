"""Reductions, softmax and norms. A job is a box of the source, and lanes run along its dense axis.

Where that axis is reduced, the lanes share one row and are merged at its end. Where it is kept,
each lane has a row of its own. Floats are summed in float64, which keeps up with memory, and is
accurate enough for a variance to be found in one pass.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from typing import NamedTuple

from .... import _sizes as sizes
from ...._problems.reduce import NORMALISING, SCANS, Reduction
from ...._problems.tensor import Tensor
from ...._problems.types import F64
from ....ir import _dsl as ir
from ..._long_sums import BLOCK
from ..._plan import Launch, Plan, Tensors, Values, ceil_div, numbered
from ..._recipe import kernel_writer
from ..._reduction.kernel import PROLOGUE, PartWriter, Position, ReductionVariant
from ..._reduction.levels import ReductionPlanner
from ..._reduction.nest import Nest, memory_order
from ..._reduction.statistics import Merge, State
from ..._schedule import Schedule
from ..._target import Target
from ..._types import SCALARS
from ..shared import jobs
from ..shared.lanes import REDUCTION_LANES
from ..shared.source import lanes_below

# These count vectors. No cut depends on the number of cores, so no result does.
_JOB = 1024
_ROW_COST = 8  # merging a row's lanes and finishing it takes about as long as reading so many
_LONGEST_DENSE_PART = 4096  # it stays in the second-level cache between passes
_LONGEST_STRIDED_PART = 1024
_LONGEST_FLOAT64_SUM = 32  # float64 has no wider type to be summed in
_CUT_JOB = 2048  # a job that has only part of its rows
_CUT_WIDTH = 16  # the most vectors of rows side by side in such a job
_LEAST_NARROWED = 2**14  # shorter rows would not repay a kernel of their own

# A source of fewer bytes is likely to be in a cache, and prefetching it only costs time.
_LEAST_PREFETCHED = 2 * 2**20
_LEAST_PREFETCHED_SOFTMAX = 6 * 2**20

_EXPONENTIALS = "exponentials"
_Span = tuple[ir.Expr, ir.Expr]  # a begin and an end


def plan(problem: Reduction, tensors: Tensors, target: Target, schedule: Schedule) -> Plan:
    real = _sum_type(problem, tensors["src"], target)
    return _CpuPlanner(problem, tensors, target, real).plan()


def _sum_type(problem: Reduction, src: Tensor, target: Target) -> ir.Scalar:
    """A short softmax is not widened. Its terms cannot cancel, and it would take a third longer."""
    if "softmax" not in problem.kind:
        return ir.Scalar.F64
    (axis,) = problem.axes
    lanes = target.vector_bytes // problem.value_type.itemsize if src.strides[axis] == 1 else 1
    return SCALARS[problem.value_type] if src.shape[axis] <= BLOCK * lanes else ir.Scalar.F64


class _CpuPlanner(ReductionPlanner):
    @property
    def lanes(self) -> int:
        return self.target.vector_bytes // self.statistic.value.size

    def lane_axis(self, nest: Nest, axes: tuple[int, ...]) -> int:
        order = memory_order(self.sources["src"])
        if sizes.are_same(
            nest.length, 1
        ):  # the kernel is then the one that longer rows are likely to take
            along_rows = self.problem.kind in NORMALISING or nest.rows == 1
        elif REDUCTION_LANES.leaves_dense_axis(nest.length, nest.rows):
            along_rows = False
        else:
            along_rows = order[-1] in axes
        return len(nest.shape) - 1 if along_rows else nest.kept - 1

    def axes_to_cut(self) -> tuple[int, ...] | None:
        if self.problem.kind in SCANS:
            return None
        nest = Nest.of(self.sources, self.axes)
        lane_axis = self.lane_axis(nest, self.axes)
        along_rows = lane_axis >= nest.kept
        if along_rows and self._keeps_runs(nest):
            innermost = memory_order(self.sources["src"])[-1]
            return tuple(axis for axis in self.axes if axis != innermost)
        steps = math.prod(self._in_vectors(nest, lane_axis)[nest.kept :])
        if not self._sums_float64:  # uncut rows are then only slower
            steps = sizes.typical(steps)
        return None if steps <= self._longest_part(along_rows) else self.axes

    def launch(self, variant: ReductionVariant, nest: Nest, values: Values) -> tuple[Launch, int]:
        along_rows = variant.along_rows
        extents = self._in_vectors(nest, variant.lane_axis)
        kept = extents[: nest.kept]
        part = tuple(max(extent, 1) for extent in extents[nest.kept :])
        width = 1
        if variant.cuts_rows:
            width = 1 if along_rows else sizes.minimum(kept[-1], _CUT_WIDTH)
            part = jobs.box_of(
                part, sizes.minimum(_CUT_JOB // width, self._longest_part(along_rows))
            )
        rows = sizes.maximum(_JOB // (math.prod(part) + _ROW_COST), width)
        box = [*jobs.box_of(kept, rows), *part]
        boxes = [
            sizes.maximum(ceil_div(extent, size), 1)
            for extent, size in zip(extents, box, strict=True)
        ]
        box[variant.lane_axis] *= self.lanes
        parts = math.prod(boxes[nest.kept :])

        room = math.prod(part) * self.lanes
        values = {**values, **numbered("box", box), **numbered("boxes", boxes), "room": room}
        src = self.sources["src"]
        least = _LEAST_PREFETCHED_SOFTMAX if "softmax" in self.problem.kind else _LEAST_PREFETCHED
        values["prefetches"] = sizes.less(least - 1, src.size * src.dtype.itemsize)
        is_serial = self.problem.kind in SCANS and along_rows
        recipe = _kernel(variant, 1 if is_serial else self._used_lanes(variant, nest))
        launch = jobs.launch(recipe, values, math.prod(boxes), self.target)
        if _keeps_exponentials(variant):
            self.scratch[_EXPONENTIALS] = launch.groups[0] * room * self.statistic.value.size
        return launch, parts

    def _used_lanes(self, variant: ReductionVariant, nest: Nest) -> int:
        """Eight long rows, as a volume of eight channels has, fill half a vector with no mask."""
        is_half = (
            self.lanes == 16
            and sizes.are_same(nest.shape[variant.lane_axis], 8)
            and not variant.along_rows
        )
        return 8 if is_half and sizes.typical(nest.length) >= _LEAST_NARROWED else self.lanes

    def _keeps_runs(self, nest: Nest) -> bool:
        """Whether a row is many short runs, as a group of channels-last channels is.

        Those would waste lanes. So the first level treats each place in a run as a row of its own,
        which lets the runs of neighbouring rows share a vector.
        """
        src = self.sources["src"]
        run = nest.shape[-1]
        if self.statistic.merges or "index" in self.sources or sizes.is_free(run):
            return False
        has_many_runs = 1 < run < 64 and sizes.typical(nest.length) >= 16 * run
        return has_many_runs and sizes.are_same(run, src.shape[memory_order(src)[-1]])

    def _in_vectors(self, nest: Nest, lane_axis: int) -> list[int]:
        return [ceil_div(n, self.lanes) if a == lane_axis else n for a, n in enumerate(nest.shape)]

    @property
    def _sums_float64(self) -> bool:
        return self.tensors["src"].dtype == F64 and self.problem.kind in ("sum", "mean")

    def _longest_part(self, along_rows: bool) -> int:
        if self._sums_float64:
            return _LONGEST_FLOAT64_SUM
        return _LONGEST_DENSE_PART if along_rows else _LONGEST_STRIDED_PART


def _keeps_exponentials(variant: ReductionVariant) -> bool:
    return variant.statistic.kind == "softmax" and variant.stage == "finish"


@kernel_writer
def _kernel(variant: ReductionVariant, lanes: int) -> ir.Kernel:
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
        return super().read(position, lanes, mask)

    def keep(self, exponential: ir.Expr) -> None:
        self.job.prefetch()  # of a softmax's passes, this one leaves the memory idle
        if _keeps_exponentials(self.variant):
            self.k.store(*self._slot(self.position), exponential)

    def normalise(self, factors: State) -> None:
        if not _keeps_exponentials(self.variant):
            super().normalise(factors)
            return
        for position, mask in self.positions():
            exponential = ir.load(*self._slot(position), self.lanes)
            self.store_result(exponential * factors[-1], position, mask)

    def _slot(self, position: Position) -> tuple[ir.Buffer, ir.Expr]:
        """Where a vector of exponentials is kept. A softmax has only one reduced axis."""
        buffer = self.k.buffer(_EXPONENTIALS, self.statistic.value)
        return buffer, self.job.worker * self.k.argument("room") + position[-1] * self.row_lanes
