"""Resampling, with lanes along the result's dense axis.

Where that axis is not resampled, as with channels last, each tap is one vector of the source.
Where it is, each lane has its own index. Those of a vector usually lie close together, so a few
dense vectors of the source are loaded, and the lanes are picked from them in registers.
"""

import functools
import math

from .... import _sizes as sizes
from ...._problems.resample import ResampleProblem
from ....ir import _dsl as ir
from ..._maps import MapAxis, unit_axis
from ..._plan import Plan, Tensors, ceil_div
from ..._recipe import kernel_writer
from ..._resample import Footprint, Sampling, axes_of, sampling_of
from ..._schedule import Schedule
from ..._target import Target
from ..._types import SCALARS
from ..shared import jobs, rows
from ..shared.lanes import RESAMPLE_LANES
from ..shared.source import lanes_below
from . import shrink

_STAGED_TAPS = 4096  # of all the results in a box's row
_FEW_TAPS = 4
_MANY_TAPS = 8
# The staged indices of the taps that read nothing.
_FILLED = -1
_SKIPPED = -2
_S32 = ir.Scalar.S32


def plan(problem: ResampleProblem, tensors: Tensors, target: Target, schedule: Schedule) -> Plan:
    lanes = rows.lanes_for(SCALARS[problem.sum_type], target)
    taps = {axis: tensors[f"indices{axis}"].shape[1] for axis in problem.axes}
    weighted = any(f"weights{axis}" in tensors for axis in problem.axes)
    # Along a resampled axis a sum would change its order, and AVX-512 masks short rows cheaply.
    any_axis = not weighted and target.vector_bytes < 64
    axes = _with_long_lanes(axes_of(problem, tensors), taps, any_axis)
    lane_axis = axes[-1].origin
    lane_taps = 0 if lane_axis is None else taps[lane_axis]
    src_width = 0 if lane_axis is None else tensors["src"].shape[lane_axis]
    widths = src_width, axes[-1].extent
    has_fill = "fill" in tensors
    if _shrinks(lane_taps, *widths, has_fill) or (
        not has_fill and _staging_pays(math.prod(taps.values()), lane_taps, *widths, lanes)
    ):
        sampling, shape, values = sampling_of(problem, tensors, axes)
        return shrink.plan(sampling, shape, {**values, "src_width": src_width}, lanes, target)
    if lane_taps * lanes > _STAGED_TAPS:  # too many to stage, so each result is a row by itself
        axes.append(unit_axis(tensors))
        lane_taps = 0
    sampling, shape, values = sampling_of(problem, tensors, axes)
    values = {**values, "src_width": src_width}
    all_taps = sizes.maximum(math.prod(taps.values()), 4)
    elements = sizes.maximum(rows.JOB_ELEMENTS * 4 // all_taps, lanes)
    most = sizes.minimum(elements, _STAGED_TAPS // sizes.maximum(lane_taps, 1))
    width = jobs.even_part(shape[-1], most, lanes)
    box = (*jobs.box_of(shape[:-1], elements // width), width)
    recipe = (_along_lanes if lane_taps else _across_lanes)(sampling, lanes)
    launch = rows.launch(recipe, values, shape, box, target, {})
    return Plan(f"{target.path}:resample", (launch,))


def _shrinks(taps: int, src_width: int, dst_width: int, has_fill: bool) -> bool:
    """A source may be far larger than a typical one. That is worth a class of shapes."""
    if shrink.applies(*sizes.typical((taps, src_width, dst_width)), has_fill):
        return True
    is_wide = sizes.is_free(taps) and taps > _MANY_TAPS
    return is_wide and shrink.applies(taps, src_width, dst_width, has_fill)


def _most_windows(lanes: int) -> int:
    """Indices that span more vectors than this are read lane by lane."""
    return 3 * lanes // 4


def _staging_pays(all_taps: int, taps: int, src_width: int, dst_width: int, lanes: int) -> bool:
    """`_along_lanes` sums the other axes' taps anew for each of its own, and `shrink` only once.

    The costs are rough cycles for one row of results.
    """
    if sizes.is_free(all_taps, src_width, dst_width) or not 0 < taps < all_taps or not dst_width:
        return False
    terms = all_taps // taps
    windows = ceil_div(min(lanes, dst_width) * src_width, dst_width * lanes)
    picked = ceil_div(dst_width, lanes) * taps * windows * (4 * terms + 6)
    if src_width <= lanes:
        return False  # the one window is summed once
    if windows > _most_windows(lanes):
        picked = 3 * dst_width * all_taps
    staged = terms * (4 * ceil_div(src_width, lanes) + 6) + 4 * dst_width * taps
    return staged < picked and src_width <= shrink.MAX_WIDTH


def _with_long_lanes(axes: list[MapAxis], taps: dict[int, int], any_axis: bool) -> list[MapAxis]:
    """If rows are very short and have few taps, puts the lanes along a long strided axis."""
    if sizes.typical(math.prod(taps.values())) > _FEW_TAPS:
        return axes
    candidates = [*(axis for axis in axes[:-1] if any_axis or axis.origin is None), axes[-1]]
    chosen = candidates[RESAMPLE_LANES.choose([axis.extent for axis in candidates])]
    return [*(axis for axis in axes if axis is not chosen), chosen]


@kernel_writer
def _across_lanes(sampling: Sampling, lanes: int) -> ir.Kernel:
    k = ir.Builder("resample")
    src, (*_, stride) = sampling.src.bind(k)

    def read(x: ir.Expr, mask: ir.Expr, at: ir.Expr) -> ir.Expr:
        return ir.load(src, at + x * stride, lanes, stride, mask)

    with rows.each_box(k, sampling.rank) as box, rows.each_position(k, box[:-1]) as outer:
        start, end = box[-1]
        footprint = Footprint(k, sampling, sampling.tables, [*outer, start])
        offsets = sampling.fusion.offsets(k, [*outer, start])
        for x, mask in rows.each_vector(k, end - start, lanes):
            total = footprint.sum(lanes, functools.partial(read, x, mask))
            result = sampling.filled(k, footprint.inside, total)
            sampling.fusion.store(k, result, sampling.fusion.along_lanes(k, offsets, x), mask)
    return jobs.finish(k, lanes, reserved_regs=8)


@kernel_writer
def _along_lanes(sampling: Sampling, lanes: int) -> ir.Kernel:
    k = ir.Builder("resample_rows")
    taps = _LaneTaps(k, sampling, lanes)
    staged_from = k.mutable("staged_from", -1)
    with rows.each_box(k, sampling.rank) as box:
        start, end = box[-1]
        width = k.let("width", end - start)
        with k.when(ir.unequal(start, staged_from)):
            taps.stage(start, width)
            k.assign(staged_from, start)
        with rows.each_position(k, box[:-1]) as outer:
            footprint = Footprint(k, sampling, sampling.tables[:-1], [*outer, ir.index(0)])
            offsets = sampling.fusion.offsets(k, [*outer, start])
            taps.begin_row()
            with k.loop("x", width, step=lanes) as x:
                inside = footprint.inside & ir.unequal(taps.indices_at(x, 0), _FILLED)
                result = sampling.filled(k, inside, taps.sum(footprint, x, width - x))
                moved = sampling.fusion.along_lanes(k, offsets, x)
                sampling.fusion.store(k, result, moved, lanes_below(x, lanes, width))
    return jobs.finish(k, lanes, reserved_regs=8)


class _LaneTaps:
    """The lane axis's tables, staged as one vector for each tap of each vector of results."""

    def __init__(self, k: ir.Builder, sampling: Sampling, lanes: int) -> None:
        self.k = k
        self.lanes = lanes
        self.table = sampling.tables[-1]
        self.taps = ir.index(self.table.unrolled or self.table.taps(k))
        self.type = ir.Type(sampling.sum_type, lanes)
        self.src, (*_, self.stride) = sampling.src.bind(k)
        self.indices = k.allocate("lane_indices", _S32, _STAGED_TAPS)
        self.weights = k.allocate("lane_weights", sampling.sum_type, _STAGED_TAPS)
        # The source elements from low to below high hold all that such a vector reads.
        self.lows = k.allocate("lows", _S32, _STAGED_TAPS // lanes)
        self.highs = k.allocate("highs", _S32, _STAGED_TAPS // lanes)

    def _slot(self, x: ir.Expr, tap: ir.Value) -> ir.Expr:
        return x * self.taps + tap * self.lanes

    def indices_at(self, x: ir.Expr, tap: ir.Value) -> ir.Expr:
        return ir.load(self.indices, self._slot(x, tap), self.lanes)

    def stage(self, start: ir.Expr, width: ir.Expr) -> None:
        k, table = self.k, self.table
        with k.loop("x", width, step=self.lanes) as x, k.loop("tap", self.taps) as tap:
            slot = k.let("slot", self._slot(x, tap))
            low = k.mutable("low", ir.Const(_S32.limits[1], ir.Type(_S32)))
            high = k.mutable("high", ir.Const(0, ir.Type(_S32)))
            with k.loop("lane", self.lanes) as lane:
                result = start + ir.minimum(x + lane, width - 1)  # spare lanes repeat the last
                index = k.mutable("index", table.source_index(k, result, tap))
                if table.weights:
                    weight = k.let("weight", table.weight(k, result, tap, self.type.scalar))
                    k.store(self.weights, slot + lane, weight)
                    k.assign(index, ir.select(ir.equal(weight, 0) & (index >= 0), _SKIPPED, index))
                k.store(self.indices, slot + lane, index)
                with k.when(index >= 0):
                    k.assign(low, ir.minimum(low, index))
                    k.assign(high, ir.maximum(high, index + 1))
            # A window that would cross the end of the row moves back, so that it needs no mask.
            last = ir.cast(ir.maximum(k.argument("src_width") - self.lanes, 0), _S32)
            k.store(self.lows, slot // self.lanes, ir.minimum(low, last))
            k.store(self.highs, slot // self.lanes, high)

    def begin_row(self) -> None:
        """The latest window is kept, since in a narrow source all taps and results share one."""
        self.latest = self.k.mutable("latest", ir.Const(-1, ir.Type(_S32)))
        self.sums = self.k.mutable("sums", ir.Const(0, self.type))

    def sum(self, footprint: Footprint, x: ir.Expr, count: ir.Expr) -> ir.Expr:
        """The vector of results from `x` on, of which only `count` may be needed."""
        k = self.k
        if not self.table.weights:
            return self._picked(footprint, x, 0, count)
        total = k.mutable("total", ir.Const(0, self.type))
        with k.loop("tap", self.taps, unroll=2 if self.table.unrolled == 2 else 1) as tap:
            weights = ir.load(self.weights, self._slot(x, tap), self.lanes)
            k.assign(total, ir.fma(weights, self._picked(footprint, x, tap, count), total))
        return total

    def _picked(self, footprint: Footprint, x: ir.Expr, tap: ir.Value, count: ir.Expr) -> ir.Expr:
        """Each lane's sum over the other axes, at its index for this tap. Without one it is 0."""
        k, lanes = self.k, self.lanes
        slot = k.let("slot", self._slot(x, tap))
        low, high = (k.let("end", ir.load(b, slot // lanes)) for b in (self.lows, self.highs))
        picked = k.mutable("picked", ir.Const(0, self.type))
        is_dense = ir.equal(self.stride, 1) | ir.equal(k.argument("src_width"), 1)
        with k.when(is_dense & (high - low <= _most_windows(lanes) * lanes)):
            indices = k.let("indices", self.indices_at(x, tap))
            with k.loop("window", high, low, ir.Const(lanes, low.type)) as window:
                with k.when(ir.unequal(window, self.latest)):
                    k.assign(self.sums, self._window(footprint, window))
                    k.assign(self.latest, window)
                moved = ir.call("dn_pick", self.sums, indices - window)
                k.assign(picked, ir.select(indices >= window, moved, picked))
        with k.otherwise():
            each = k.allocate("each", self.type.scalar, lanes)
            k.store(each, 0, picked)
            with k.loop("lane", ir.minimum(count, lanes)) as lane:
                index = k.let("index", ir.load(self.indices, slot + lane))
                with k.when(index >= 0):
                    value = footprint.sum(1, lambda at: ir.load(self.src, at + index * self.stride))
                    k.store(each, lane, value)
            k.assign(picked, ir.load(each, 0, lanes))
        return picked

    def _window(self, footprint: Footprint, start: ir.Expr) -> ir.Expr:
        """The sums over the other axes, for one vector of the source."""
        lanes = self.lanes
        mask = lanes_below(ir.cast(start, ir.Scalar.S64), lanes, self.k.argument("src_width"))
        return footprint.sum(lanes, lambda at: ir.load(self.src, at + start, lanes, 1, mask))
