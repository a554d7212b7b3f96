"""Convolution of plain arrays with few results a group, such as a filter on an image.

Too few channels would fill a vector, so lanes run along the rows. A staged plane is read as one
long row, and the sums that fall between two real rows are dropped. Weights and the order of the
sums are those of the direct or depthwise kernel, so the layout changes no bit of a result.
"""

import dataclasses
import functools
import math
from typing import NamedTuple

from ..._problems.problem import Conv
from ...ir import _dsl as ir
from .._epilogue import Fusion, parameter_values
from .._plan import Plan, Tensors, round_up, stride_values
from .._schedule import Schedule
from .._target import Target
from .._types import SCALARS
from . import depthwise, direct, jobs
from .pack import PACKED
from .patch import Patch
from .source import Source, lanes_below
from .walk import Lattice, Walk, walks

_VECTORS = 8
_MAX_OUT_CHANNELS = 8
_MAX_RESULTS = 4096  # in a box


class _Variant(NamedTuple):
    rank: int
    depthwise: bool
    one_channel: bool
    type: ir.Type
    width: int  # of a panel of weights
    src: Source
    fusion: Fusion


def applies(problem: Conv, tensors: Tensors) -> bool:
    return (
        problem.out_channels <= _MAX_OUT_CHANNELS
        and problem.in_channels > 0
        and SCALARS[problem.sum_type].is_float
        and not (problem.transposed or "src_zero_point" in tensors)
        and all(axis.stride == axis.dilation == 1 for axis in problem.axes)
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
    patch, step = Patch.of(lattice.axes, box, 1), _VECTORS * vector.lanes
    plane = round_up(patch.size, step) + vector.lanes  # staggered over the cache's sets
    sizes = {
        "patch": problem.in_channels * plane + step,
        "sums": round_up(box[-2] * patch.values[f"pitch{rank - 1}"], step),
    }
    values = stride_values(tensors) | lattice.values(box) | patch.values
    values |= {f"{name}_size": size + vector.lanes for name, size in sizes.items()}
    values |= {"plane": plane, "words": words, "groups": problem.groups}
    values |= {"in_channels": problem.in_channels, "out_channels": problem.out_channels}
    values["group_columns"] = 1 if problem.depthwise else round_up(problem.out_channels, width)
    src, fusion = (
        Source.of("src", tensors, rank + 1),
        Fusion.of(problem.epilogue, tensors, rank + 1),
    )
    kernel = _kernel(
        _Variant(rank, problem.depthwise, problem.in_channels == 1, vector, width, src, fusion)
    )
    count = math.prod(lattice.counts(box)) * problem.groups
    run = jobs.launch(kernel, values | parameter_values(problem.epilogue), count, target)
    scratch = {name: run.groups[0] * values[f"{name}_size"] * vector.scalar.size for name in sizes}
    return dataclasses.replace(base, path=f"{base.path}_planar", launches=(run,), scratch=scratch)


@functools.lru_cache(maxsize=64)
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

    def write(self) -> None:
        k, out_channels = self.k, self.k.argument("out_channels")
        with jobs.each_job(k, self.worker) as job:
            group, box_index = jobs.unflatten(
                k, job, (0, k.argument("jobs") // k.argument("groups"))
            )
            box = walks(k, box_index, self.variant.rank)
            self.stage(box, group)
            with (
                k.loops("j", [walk.length for walk in box[:-2]]) as j,
                k.loop("o", out_channels) as o,
            ):
                start = self.patch_start + ir.dot(j, self.pitches[:-2])
                self.multiply(box, start, group * k.argument("group_columns") + o)
                self.finish(box, j, group * out_channels + o)

    def stage(self, box: list[Walk], group: ir.Expr) -> None:
        """Vectors are stored whole and in order, so what spills past a row is overwritten."""
        k, src, row = self.k, self.variant.src, box[-1]
        *windows, columns = (k.let("window", walk.length + walk.taps - 1) for walk in box)
        padding = k.let("padding", ir.minimum(ir.maximum(-row.src, 0), columns))
        with k.loops("i", [self.channels, *windows]) as (c, *i), k.group(ir.MASK_GROUP):
            n, *place = (walk.src + offset for walk, offset in zip(box, i, strict=False))
            inside = ir.all_of(walk.holds(x) for walk, x in zip(box[1:], place, strict=False))
            at = k.let(
                "at", ir.dot([n, group * self.channels + c, *place, row.src], src.strides(k))
            )
            to = k.let(
                "to", self.patch_start + c * k.argument("plane") + ir.dot(i, self.pitches[:-1])
            )
            with k.loop("x", padding, step=self.lanes) as x:
                k.store(self.patch, to + x, ir.Const(0, self.variant.type))
            with k.loop("x", columns, start=padding, step=self.lanes) as x:
                mask = lanes_below(row.src + x, self.lanes, row.src_extent)
                k.store(self.patch, to + x, src.read(k, at + x, self.variant.type, 0, mask, inside))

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
                at = k.let(
                    "at", start + x + c * k.argument("plane") + ir.dot(tap, self.pitches[1:])
                )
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
