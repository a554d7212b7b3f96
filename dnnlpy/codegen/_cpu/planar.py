"""Convolution of plain arrays with few results a group, such as a filter on an image.

Too few channels would fill a vector, so lanes run along the rows. A staged plane is read as one
long row, and the sums that fall between two real rows are dropped. Each phase of a stride is
staged as a plane. Weights and the order of the sums are those of the direct or depthwise kernel,
so the layout changes no bit of a result.
"""

import dataclasses
import math
from typing import NamedTuple

from ..._problems.problem import Conv
from ...ir import _dsl as ir
from .._epilogue import Fusion, parameter_values
from .._plan import Plan, Tensors, numbered, round_up, stride_values
from .._recipe import kernel_writer
from .._schedule import Schedule
from .._target import Target
from .._types import SCALARS
from . import depthwise, direct, jobs
from .pack import PACKED
from .patch import Patch
from .source import Source, lanes_below
from .walk import Lattice, Walk, real_span, walks

_VECTORS = 8
_MAX_OUT_CHANNELS = 8
_MAX_RESULTS = 4096  # in a box
_MAX_STRIDE = 3
_MIN_STRIDED_ROW = 32  # results; a shorter row is mostly tail, which is read lane by lane
_MAX_SPAN = 64  # of a kernel with a stride or a dilation


class _Variant(NamedTuple):
    rank: int
    depthwise: bool
    one_channel: bool
    stepped: bool  # there is a stride or a dilation
    type: ir.Type
    width: int  # of a panel of weights
    src: Source
    fusion: Fusion


def _is_stepped(problem: Conv) -> bool:
    return any(axis.stride > 1 or axis.dilation > 1 for axis in problem.axes)


def applies(problem: Conv, tensors: Tensors) -> bool:
    small_steps = all(a.stride <= _MAX_STRIDE and a.span <= _MAX_SPAN for a in problem.axes)
    return (
        problem.out_channels <= _MAX_OUT_CHANNELS
        and problem.in_channels > 0
        and SCALARS[problem.sum_type].is_float
        and not (problem.transposed or "src_zero_point" in tensors)
        and (small_steps or not _is_stepped(problem))
        and (problem.axes[-1].stride == 1 or problem.axes[-1].dst >= _MIN_STRIDED_ROW)
        and tensors["src"].strides[-1] == tensors["dst"].strides[-1] == 1
    )


def plan(problem: Conv, tensors: Tensors, target: Target, schedule: Schedule, base: Plan) -> Plan:
    """`base` is the plan that this one replaces, and packs the weights."""
    vector = ir.Type(SCALARS[problem.sum_type], target.vector_bytes // problem.sum_type.itemsize)
    lattice, rank = Lattice.of(problem.batch, problem.axes, False), len(problem.axes)
    tile_of = depthwise.tile_of if problem.depthwise else direct.tile_of
    width, words = tile_of(problem, target, schedule).width, math.prod(tensors["weights"].shape[2:])
    halo = math.prod(axis.kernel for axis in problem.axes[:-1]) * problem.in_channels
    box = lattice.box(min(max(target.cache_bytes // (4 * halo), 256), _MAX_RESULTS))
    phased = [
        a._replace(kernel=(a.span - 1) // a.stride + 1, stride=1, dilation=1) for a in lattice.axes
    ]
    phases = [min(axis.stride, axis.span) for axis in problem.axes]
    patch, step = Patch.of(phased, box, 1), _VECTORS * vector.lanes
    plane = round_up(patch.size, step) + vector.lanes  # staggered over the cache's sets
    sizes = {
        "patch": problem.in_channels * math.prod(phases) * plane + step,
        "sums": round_up(box[-2] * patch.values[f"pitch{rank - 1}"], step),
    }
    values = (
        stride_values(tensors) | lattice.values(box) | patch.values | numbered("planes", phases)
    )
    values |= {f"{name}_size": size + vector.lanes for name, size in sizes.items()}
    values |= {"plane": plane, "words": words, "groups": problem.groups}
    values |= {"in_channels": problem.in_channels, "out_channels": problem.out_channels}
    values["group_columns"] = 1 if problem.depthwise else round_up(problem.out_channels, width)
    src, fusion = (
        Source.of("src", tensors, rank + 1),
        Fusion.of(problem.epilogue, tensors, rank + 1),
    )
    kernel = _kernel(
        _Variant(
            rank,
            problem.depthwise,
            problem.in_channels == 1,
            _is_stepped(problem),
            vector,
            width,
            src,
            fusion,
        )
    )
    count = math.prod(lattice.counts(box)) * problem.groups
    run = jobs.launch(kernel, values | parameter_values(problem.epilogue), count, target)
    scratch = {name: run.groups[0] * values[f"{name}_size"] * vector.scalar.size for name in sizes}
    return dataclasses.replace(base, path=f"{base.path}_planar", launches=(run,), scratch=scratch)


@kernel_writer
def _kernel(variant: _Variant) -> ir.Kernel:
    k = ir.Builder("planar")
    _Writer(k, variant).write()
    return jobs.finish(k, variant.type.lanes, reserved_regs=6)


class _Writer:
    def __init__(self, k: ir.Builder, variant: _Variant) -> None:
        self.k, self.variant, self.lanes = k, variant, variant.type.lanes
        self.worker = jobs.worker(k)
        self.patch, self.sums = (k.buffer(name, variant.type.scalar) for name in ("patch", "sums"))
        self.patch_start = k.let("start", self.worker * k.argument("patch_size"))
        self.sums_start = k.let("start", self.worker * k.argument("sums_size"))
        self.channels = ir.index(1) if variant.one_channel else k.argument("in_channels")
        self.pitches = [*k.arguments("pitch", variant.rank), ir.index(1)]
        self.phases = (
            k.arguments("planes", variant.rank) if variant.stepped else [ir.index(1)] * variant.rank
        )
        # Between the planes of the channels, and between those of each axis's phases.
        self.plane_pitches = [
            math.prod(self.phases[i:], start=k.argument("plane") + 0)
            for i in range(variant.rank + 1)
        ]
        if variant.stepped:
            self.shifts = k.allocate("shifts", ir.Scalar.S64, variant.rank * _MAX_SPAN)

    def write(self) -> None:
        k, out_channels = self.k, self.k.argument("out_channels")
        with jobs.each_job(k, self.worker) as job:
            group, box_index = jobs.unflatten(
                k, job, (0, k.argument("jobs") // k.argument("groups"))
            )
            box = walks(k, box_index, self.variant.rank)
            if self.variant.stepped:
                self.list_shifts(box)
            else:
                box = [walk._replace(src_step=ir.index(1), tap_step=ir.index(1)) for walk in box]
            self.stage(box, group)
            with (
                k.loops("j", [walk.length for walk in box[:-2]]) as j,
                k.loop("o", out_channels) as o,
            ):
                start = self.patch_start + ir.dot(j, self.pitches[:-2])
                self.multiply(box, start, group * k.argument("group_columns") + o)
                self.finish(box, j, group * out_channels + o)

    def list_shifts(self, box: list[Walk]) -> None:
        for i, walk in enumerate(box[1:]):
            with self.k.loop("tap", walk.taps) as tap:
                place = jobs.unflatten(self.k, tap * walk.tap_step, (0, walk.src_step))
                shift = ir.dot(place, (self.pitches[i + 1], self.plane_pitches[i + 1]))
                self.k.store(self.shifts, i * _MAX_SPAN + tap, shift)

    def shift(self, tap: list[ir.Expr]) -> ir.Expr:
        """How far a tap lies in the patch from the first."""
        if not self.variant.stepped:
            return ir.dot(tap, self.pitches[1:])
        return sum(
            (ir.load(self.shifts, i * _MAX_SPAN + t) for i, t in enumerate(tap)), ir.index(0)
        )

    def stage(self, box: list[Walk], group: ir.Expr) -> None:
        """Vectors are stored whole and in order, so what spills past a row is overwritten."""
        k, src, row = self.k, self.variant.src, box[-1]
        *windows, columns = (
            k.let("window", walk.length + (walk.taps - 1) * walk.tap_step // walk.src_step)
            for walk in box
        )
        with k.loops("plane", [self.channels, *self.phases]) as (c, *phase):
            *corner, left = (
                k.let("corner", walk.src + p)
                for walk, p in zip(box, [ir.index(0), *phase], strict=True)
            )
            begin, end = real_span(k, left, row.src_step, columns, row.src_extent)
            with k.loops("i", windows) as i, k.group(ir.MASK_GROUP):
                n, *place = (
                    x + j * walk.src_step for x, j, walk in zip(corner, i, box, strict=False)
                )
                inside = ir.all_of(walk.holds(x) for walk, x in zip(box[1:], place, strict=False))
                at = k.let(
                    "at", ir.dot([n, group * self.channels + c, *place, left], src.strides(k))
                )
                to = k.let(
                    "to",
                    self.patch_start
                    + ir.dot([c, *phase, *i], self.plane_pitches + self.pitches[:-1]),
                )
                with k.loop("x", begin, step=self.lanes) as x:
                    k.store(self.patch, to + x, ir.Const(0, self.variant.type))
                with k.loop("x", columns, start=begin, step=self.lanes) as x:
                    real = inside & lanes_below(x, self.lanes, end)
                    stored = src.load(k, at + x * row.src_step, self.lanes, row.src_step, real)
                    k.store(self.patch, to + x, ir.cast(stored, self.patch.scalar))

    def multiply(self, box: list[Walk], start: ir.Expr, column: ir.Expr) -> None:
        k, variant, width = self.k, self.variant, self.variant.width
        packed, taps = k.buffer(PACKED, variant.type.scalar), [walk.taps for walk in box[1:]]
        weights = k.let("weights", column // width * k.argument("words") * width + column % width)
        length = (box[-2].length - 1) * self.pitches[-2] + box[-1].length
        with k.loop("x", length, step=_VECTORS * self.lanes) as x:
            sums = [k.mutable("sum", ir.Const(0, variant.type)) for _ in range(_VECTORS)]
            order = [taps[-1], *taps[:-1]] if variant.depthwise else taps
            with k.loops("tap", [*order, self.channels]) as (*tap, c):
                tap, word = [*tap[1:], tap[0]] if variant.depthwise else tap, ir.index(0)
                for i, count in zip([*tap, c], [*taps, self.channels], strict=True):
                    word = word * count + i
                w = k.let("w", ir.broadcast(ir.load(packed, weights + word * width), self.lanes))
                at = k.let("at", start + x + c * self.plane_pitches[0] + self.shift(tap))
                for v, total in enumerate(sums):
                    k.assign(
                        total,
                        ir.fma(ir.load(self.patch, at + v * self.lanes, self.lanes), w, total),
                    )
            for v, total in enumerate(sums):
                k.store(self.sums, self.sums_start + x + v * self.lanes, total)

    def finish(self, box: list[Walk], j: list[ir.Expr], channel: ir.Expr) -> None:
        k, fusion, columns = self.k, self.variant.fusion, box[-1].length
        with k.loop("y", box[-2].length) as y, k.loop("x", columns, step=self.lanes) as x:
            n, *spatial = (walk.dst + i for walk, i in zip(box, [*j, y, x], strict=True))
            total = ir.load(self.sums, self.sums_start + y * self.pitches[-2] + x, self.lanes)
            offsets = fusion.offsets(k, [n, channel, *spatial])
            fusion.store(k, total, offsets, lanes_below(x, self.lanes, columns))
