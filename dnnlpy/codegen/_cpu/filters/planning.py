"""Gives a filter's axes their roles, and sizes its tiles and its scratch."""

import itertools
import math
from dataclasses import dataclass, replace

from ...._problems.filter import MAX_FILTERED_AXES, FilterAxis, FilterProblem
from ...._problems.types import F32, U8, U16
from ....ir import _dsl as ir
from ..._filter import UNFILTERED, FilterMath, SlidingWindow, math_values, weight_runs
from ..._maps import MapAxis, merged_axes, unit_axis, viewed
from ..._plan import Plan, Tensors, ceil_div, round_up, stride_values
from ..._schedule import Schedule
from ..._target import Target
from ..shared import jobs, rows
from ..shared.lanes import FILTER_LANES
from . import kernel
from .passes import levels_for
from .stage import BLOCK, Depth, FilterVariant

_LEAST_RANK = 5
_FEW_CHANNELS = 64  # up to this many are interleaved in the rows, where their strides allow it
_MANY_CHANNELS = 512  # more are never interleaved, because the halo grows with them
_LEAST_ROW_BYTES = 2048
_ROW_RING_BYTES = 32 * 1024  # it should stay in the first-level cache
_MAX_RING_BYTES = 64 * 2**20
_JOB_BYTES = 2**17  # of staged results; a smaller job is not worth waking another core
_LEAST_HALOS = 3  # in the height of a tile of planes


@dataclass(frozen=True)
class _FilterAxes:
    """The batch axes, then z, y and x. The x axis counts pixels of `channels` elements each."""

    axes: list[MapAxis]
    channels: MapAxis

    def window(self, problem: FilterProblem, name: str) -> FilterAxis:
        origin = self.named(name).origin
        return next((each for each in problem.axes if each.axis == origin), UNFILTERED)

    def named(self, name: str) -> MapAxis:
        return self.axes["zyx".index(name) - 3]

    @property
    def shape(self) -> tuple[int, ...]:
        *outer, row = (axis.extent for axis in self.axes)
        return (*outer, row * self.channels.extent)


def plan(problem: FilterProblem, tensors: Tensors, target: Target, schedule: Schedule) -> Plan:
    arrays = {name: tensors[name] for name in ("dst", "src")}
    if _sums_in_16_bits(problem, tensors):
        problem = replace(problem, work_type=U16)
    arithmetic = FilterMath.of(problem, tensors)
    layout = _roles(problem, arrays)
    tiling = _FilterTiling(problem, layout, arithmetic.work, target)
    is_too_large = tiling.row_ring_bytes > _MAX_RING_BYTES
    if is_too_large and tiling.depth == "none" and tiling.is_separable:
        *batch, z, y, x = layout.axes  # as z, this axis can do without a ring
        layout = replace(layout, axes=[*batch, z, y, unit_axis(arrays), x])
        tiling = _FilterTiling(problem, layout, arithmetic.work, target)
    box = tiling.box()
    regions = tiling.regions(box)
    starts = list(itertools.accumulate(regions.values(), initial=0))

    values = math_values(problem) | _axis_values(problem, tensors, layout)
    values |= {f"{name}_at": start for name, start in zip(regions, starts, strict=False)}
    values |= {
        "skew": tiling.skew,
        "levels": tiling.levels,
        "pitch": tiling.pitch(box[-1]),
        "plane_size": tiling.plane_size(box[-2], box[-1]),
        "rows_each": starts[-1],
        "columns_each": tiling.pitch(box[-1]),
    }
    variant = _variant(problem, arithmetic, tiling)
    writer = kernel.separable if tiling.is_separable else kernel.dense
    launch = rows.launch(writer(variant), values, layout.shape, box, target, {})
    workers = launch.groups[0]
    scratch = {
        "rows": workers * starts[-1] * arithmetic.work.size,
        "columns": workers * tiling.pitch(box[-1]) * ir.Scalar.S64.size,
    }
    return Plan(f"{target.path}:filter", (launch,), scratch)


def _sums_in_16_bits(problem: FilterProblem, tensors: Tensors) -> bool:
    """A small box of bytes has the same exact sum there as in float32, and twice the lanes."""
    if (problem.kind, problem.work_type, tensors["src"].dtype) != ("mean", F32, U8):
        return False
    window_size = math.prod(each.size for each in problem.axes)
    return problem.fill in range(256) and window_size * 255 < 2**16


def _roles(problem: FilterProblem, arrays: Tensors) -> _FilterAxes:
    """The filtered axes come last, in the order of the result's memory."""
    axes = merged_axes(arrays, [each.axis for each in problem.axes])
    filtered = [axis for axis in axes if axis.origin is not None]
    if any(axis.extent == 1 for axis in filtered):  # such an axis has no place in memory
        filtered.sort(key=lambda axis: axis.origin or 0)
    batch = [axis for axis in axes if axis.origin is None]
    has_free_role = len(filtered) < MAX_FILTERED_AXES
    channels = unit_axis(arrays)
    last = axes[-1]
    if last.origin is None and filtered:
        nests = filtered[-1].strides["dst"] == last.extent * last.strides["dst"]
        if nests and last.extent <= (_FEW_CHANNELS if has_free_role else _MANY_CHANNELS):
            channels = batch.pop()
        elif has_free_role and last.extent >= FILTER_LANES.long:
            filtered.append(batch.pop())
    ordered = batch + filtered
    if filtered and channels.extent == 1:
        row = _long_row(problem, len(arrays["dst"].shape), filtered, batch if has_free_role else [])
        ordered = [*(axis for axis in ordered if axis is not row), row]
    spare = [unit_axis(arrays)] * (_LEAST_RANK - len(ordered))
    return _FilterAxes(spare + ordered, channels)


def _long_row(
    problem: FilterProblem, rank: int, filtered: list[MapAxis], batch: list[MapAxis]
) -> MapAxis:
    """The axis that the lanes run along.

    The order of the filtered axes decides the rounding. So it depends only on what a chunk of an
    array has in common with the whole.
    """
    wholes: dict[int | None, int] = {each.axis: each.whole_extent for each in problem.axes}
    candidates = batch + (filtered if filtered[-1].origin == rank - 1 else filtered[-1:])
    extents = [wholes.get(axis.origin) or axis.extent for axis in candidates]
    return candidates[FILTER_LANES.choose(extents)]


def _axis_values(problem: FilterProblem, tensors: Tensors, layout: _FilterAxes) -> dict[str, int]:
    arrays = {name: tensors[name] for name in ("dst", "src")}
    rank = len(layout.axes)
    values = stride_values(viewed(arrays, layout.axes, rank))
    channels = layout.channels
    pixel_stride = layout.named("x").strides["src"]
    is_interleaved = channels.extent > 1
    if is_interleaved:
        values[f"dst_stride{rank - 1}"] = channels.strides["dst"]
    values["channels"] = channels.extent
    values["channel_stride"] = channels.strides["src"]
    has_dense_pixels = channels.strides["src"] == 1 or not is_interleaved
    values["src_is_dense"] = has_dense_pixels and pixel_stride == channels.extent
    runs = weight_runs(problem, tensors)
    last = MAX_FILTERED_AXES - 1  # the pass of an axis that is not filtered
    for name in "zyx":
        window = layout.window(problem, name)
        values |= SlidingWindow.values(name, window, layout.named(name).extent + sum(window.trim))
        values |= ir.scoped(name, {"phase": window.phase, "symmetry": window.symmetry})
        values[f"{name}_pass"] = problem.axes.index(window) if window in problem.axes else last
        first, step = runs.get(window, (0, 0))
        values |= ir.scoped(name, {"first": first, "step": step, "is_filtered": window in runs})
    return values


def _variant(
    problem: FilterProblem, arithmetic: FilterMath, tiling: "_FilterTiling"
) -> FilterVariant:
    is_separable = problem.kind == "separable"
    # Two floats can overflow where their weighted sum does not, so only integers are folded.
    cannot_overflow = arithmetic.src.is_integer and abs(problem.fill) < 2**64
    # A fill that is not finite spoils every result that it reaches, in any order of passes.
    has_fill = problem.fill != 0 and math.isfinite(problem.fill)
    return FilterVariant(
        arithmetic,
        tiling.lanes,
        len(tiling.shape),
        tiling.depth,
        is_folded=is_separable and cannot_overflow and all(each.symmetry for each in problem.axes),
        adds_fill=is_separable and has_fill and len(problem.axes) > 1,
    )


class _FilterTiling:
    """Sizes are in elements of the work type. None of them changes a result."""

    def __init__(
        self, problem: FilterProblem, layout: _FilterAxes, work: ir.Scalar, target: Target
    ) -> None:
        self.shape = layout.shape
        self.target = target
        self.element_bytes = work.size
        self.lanes = target.vector_bytes // work.size
        self.block = BLOCK * self.lanes
        self.is_separable = problem.kind != "dense"
        self.has_weights = problem.kind in ("separable", "dense")
        self.sizes = {name: layout.window(problem, name).size for name in "zyx"}
        self.skew = -layout.window(problem, "x").reach * layout.channels.extent % self.lanes
        self.x_halo = (self.sizes["x"] - 1) * layout.channels.extent
        self.levels = 0 if self.has_weights else levels_for(self.sizes["x"])
        self.depth: Depth = "none" if layout.named("z").origin is None else "ring"
        self.width = self._width()
        self.row_ring_bytes = self.sizes["y"] * self.pitch(self.width) * work.size
        height = min(_LEAST_HALOS * self.sizes["y"], self.shape[-2])
        if self.is_separable and self._plane_ring_bytes(height) > _MAX_RING_BYTES:
            self.depth = "reread"

    def pitch(self, width: int) -> int:
        """Reads may pass a row's end by a block. One more vector spreads rows over cache sets."""
        return round_up(self.skew + width + self.x_halo, self.block) + self.block + self.lanes

    def plane_size(self, height: int, width: int) -> int:
        return (height + self.sizes["y"] - 1) * self.pitch(width) if self.depth == "ring" else 0

    def _plane_ring_bytes(self, height: int) -> int:
        return self.sizes["z"] * self.plane_size(height, self.width) * self.element_bytes

    def _width(self) -> int:
        """A tile's width. Its ring of rows should fit the cache, and its halo be a small share."""
        fitting = _ROW_RING_BYTES // ((self.sizes["y"] + 2) * self.element_bytes) - self.x_halo
        least = max(_LEAST_ROW_BYTES // self.element_bytes, 2 * self.x_halo)
        return min(jobs.even_part(self.shape[-1], max(fitting, least), self.block), self.shape[-1])

    def box(self) -> tuple[int, ...]:
        """A job's results. Each tile stages its halo again, so tiles are as large as can be."""
        box = [*self.shape[:-1], self.width]
        halos = [0] * (len(box) - 3) + [self.sizes["z"] - 1, self.sizes["y"] - 1]
        if self.depth == "ring":
            fitting = self.target.cache_bytes // 2 * self.sizes["y"] // self._plane_ring_bytes(1)
            least = max(_LEAST_HALOS * halos[-1], 1)
            box[-2] = jobs.even_part(box[-2], max(fitting - halos[-1], least))
        while math.prod(box) * self.element_bytes > _JOB_BYTES:
            # Halve the axis whose halo is the smallest share of it.
            cuttable = (axis for axis, halo in enumerate(halos) if box[axis] > max(halo, 1))
            axis = min(cuttable, key=lambda axis: halos[axis] / box[axis], default=None)
            count = math.prod(map(ceil_div, self.shape, box))
            if axis is None or self._are_enough(count, halos[axis] / box[axis]):
                break
            box[axis] = ceil_div(box[axis], 2)
        return tuple(box)

    def _are_enough(self, count: int, more_work: float) -> bool:
        """Whether `count` jobs suffice.

        More jobs even out the workers' loads, but halving each job adds the share `more_work`.
        """
        each, rest = divmod(count, self.target.compute_units)
        if more_work > 1 / 8 and each and not rest:
            return True
        return each >= (4 if more_work > 1 / 32 else 16)

    def regions(self, box: tuple[int, ...]) -> dict[str, int]:
        """The parts of a worker's scratch. A ring has one more slot, for its running total."""
        pitch = self.pitch(box[-1])
        weights = {name: size * self.has_weights for name, size in self.sizes.items()}
        if not self.is_separable:
            weights["x"] = math.prod(self.sizes.values())
        return {
            **{f"{name}_weights": round_up(size, self.block) for name, size in weights.items()},
            "neutral": pitch,
            "outside": pitch,
            "line": (self.levels + 1) * pitch,
            "y_ring": (self.sizes["y"] + 1) * pitch,
            "z_ring": (self.sizes["z"] + 1) * self.plane_size(box[-2], box[-1]),
        }
