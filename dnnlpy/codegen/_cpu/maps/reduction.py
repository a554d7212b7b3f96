"""Reductions, softmax and norms. A job is a box of the source, and lanes run along its dense axis.

Where that axis is reduced, the lanes share one row and are merged at its end. Where it is kept,
each lane has a row of its own. Floats are summed in float64, which keeps up with memory, and is
accurate enough for a variance to be found in one pass.
"""

import math

from .... import _sizes as sizes
from ...._problems.elementwise import MapProblem
from ...._problems.reduce import NORMALISING, SCANS, Reduction
from ...._problems.tensor import Tensor
from ...._problems.types import F32, F64
from ....ir import _dsl as ir
from ..._long_sums import BLOCK
from ..._plan import Launch, Plan, Tensors, Values, ceil_div, numbered
from ..._reduction.kernel import ReductionVariant
from ..._reduction.levels import ReductionPlanner
from ..._reduction.nest import Nest, memory_order
from ..._schedule import Schedule
from ..._target import Target
from ..._types import SCALARS
from ..shared import jobs
from ..shared.lanes import REDUCTION_LANES
from . import elementwise
from .reduction_kernel import BAND_WIDTH, EXPONENTIALS, banded_kernel, keeps_exponentials, kernel

# These count vectors. No cut depends on the number of cores, so no result does.
_JOB = 1024
_ROW_COST = 8  # merging a row's lanes and finishing it takes about as long as reading so many
_LONGEST_DENSE_PART = 4096  # it stays in the second-level cache between passes
_LONGEST_STRIDED_PART = 1024
_LONGEST_FLOAT64_SUM = 32  # float64 has no wider type to be summed in
_CUT_JOB = 2048  # a job that has only part of its rows
_CUT_WIDTH = 16  # the most vectors of rows side by side in such a job
_LEAST_NARROWED = 2**14  # shorter rows would not repay a kernel of their own
_LEAST_COPIED = 2**16  # elements
_LEAST_STREAMED = 64  # elements along the lanes
_LEAST_BANDED = 16  # steps
_LIGHT_KINDS = ("sum", "mean", "max", "min")

# A source of fewer bytes is likely to be in a cache, and prefetching it only costs time.
_LEAST_PREFETCHED = 2 * 2**20
_LEAST_PREFETCHED_SOFTMAX = 6 * 2**20


def plan(problem: Reduction, tensors: Tensors, target: Target, schedule: Schedule) -> Plan:
    if _is_copy(problem, tensors):
        return elementwise.plan(MapProblem(problem.epilogue), tensors, target, schedule)
    real = _sum_type(problem, tensors["src"], target)
    return _CpuPlanner(problem, tensors, target, real).plan()


def _is_copy(problem: Reduction, tensors: Tensors) -> bool:
    """Whether it takes the best of one element, in enough rows to repay another kernel."""
    src, dst = tensors["src"], tensors["dst"]
    return (
        problem.kind in ("max", "min")
        and all(sizes.are_same(src.shape[axis], 1) for axis in problem.axes)
        and not (problem.prologue.steps or problem.epilogue.steps)
        and src.dtype == dst.dtype
        and sizes.typical(src.size) >= _LEAST_COPIED
    )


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
        """A light step waits for the one before it, so AVX2 takes two vectors side by side."""
        lanes = self.target.vector_bytes // self.statistic.value.size
        return 16 if lanes == 8 and self._streams(Nest.of(self.sources, self.axes)) else lanes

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
        is_banded = self._is_banded(variant, nest)
        width = sizes.minimum(kept[-1], _CUT_WIDTH) if is_banded else 1
        if variant.cuts_rows:
            width = 1 if along_rows else sizes.minimum(kept[-1], _CUT_WIDTH)
            part = jobs.box_of(
                part, sizes.minimum(_CUT_JOB // width, self._longest_part(along_rows))
            )
        rows = sizes.maximum(_JOB // (math.prod(part) + _ROW_COST), width)
        box = [*jobs.box_of(kept, rows), *part]
        if is_banded:
            box[nest.kept - 1] = sizes.minimum(box[nest.kept - 1], BAND_WIDTH)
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
        writer = banded_kernel if is_banded else kernel
        recipe = writer(variant, 1 if is_serial else self._used_lanes(variant, nest))
        launch = jobs.launch(recipe, values, math.prod(boxes), self.target)
        if keeps_exponentials(variant):
            self.scratch[EXPONENTIALS] = launch.groups[0] * room * self.statistic.value.size
        return launch, parts

    def _is_banded(self, variant: ReductionVariant, nest: Nest) -> bool:
        """Whether many light steps would each lead far ahead in the source."""
        if variant.along_rows or len(nest.shape) != nest.kept + 1 or not self._streams(nest):
            return False
        return sizes.typical(nest.length) >= _LEAST_BANDED

    def _streams(self, nest: Nest) -> bool:
        """Whether the steps are light, and have a long and dense axis along the lanes."""
        problem = self.problem
        if problem.kind not in _LIGHT_KINDS or problem.prologue.steps or self.statistic.merges:
            return False
        axis, src = self.lane_axis(nest, self.axes), nest.tensors["src"]
        is_dense = src.dtype == F32 and sizes.are_same(src.strides[axis], 1)
        return is_dense and sizes.typical(nest.shape[axis]) >= _LEAST_STREAMED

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
