"""Depthwise convolution: lanes run along the channels, and a tile of sums along a row.

A packed integer weight is a pair whose second half is 0, so a whole 32-bit element can meet it.
"""

import functools
import math
from typing import NamedTuple

from ..._problems.problem import Conv
from ...ir import _dsl as ir
from .._epilogue import Fusion, parameter_values
from .._plan import Plan, Tensors, ceil_div, round_up, stride_values
from .._schedule import Schedule
from .._target import Target
from . import jobs
from .microkernel import Tile, add_product
from .pack import PACKED, pack
from .source import Source, lanes_below
from .walk import Lattice, Walk, walks

_MAX_UNROLLED_TAPS = 7
_MAX_UNROLLED_STEP = 4


class _Variant(NamedTuple):
    rank: int
    transposed: bool
    tile: Tile  # its rows are pixels
    row: tuple[int, int, int] | None  # taps, stride and dilation, where a row's taps are unrolled
    src: Source
    fusion: Fusion
    ragged: bool


def plan(problem: Conv, tensors: Tensors, target: Target, schedule: Schedule) -> Plan:
    tile = Tile.of(schedule.get("pixels"), 1, problem.sum_type, target)
    lattice = Lattice.of(problem.batch, problem.axes, problem.transposed)
    src, channels, last = Source.of("src", tensors, 1), problem.groups, problem.axes[-1]
    # The channels are packed as one group's columns, so a vector of them lies together.
    weights = tensors["weights"].permute(1, 0, *range(2, len(tensors["weights"].shape)))
    packing = pack({**tensors, "weights": weights}, tile, False, 0, target)
    chunk = round_up(channels, tile.lanes) if src.is_dense else tile.lanes
    taps = math.prod(axis.kernel for axis in lattice.steps)
    box = lattice.box(max(jobs.JOB_CYCLES // 2 * tile.lanes // (taps * chunk), 4 * tile.rows))
    values = stride_values(tensors) | lattice.values(box)
    values |= {"channels": channels, "chunk": chunk, "chunks": ceil_div(channels, chunk)}
    values |= {"panel_words": packing.panel_words, "all_boxes": math.prod(lattice.counts(box))}
    small = (
        last.kernel <= _MAX_UNROLLED_TAPS and max(last.stride, last.dilation) <= _MAX_UNROLLED_STEP
    )
    variant = _Variant(
        len(problem.axes),
        problem.transposed,
        tile,
        (last.kernel, last.stride, last.dilation) if small and not problem.transposed else None,
        src,
        Fusion.of(problem.epilogue, tensors, 1),
        ragged=channels % tile.lanes != 0,
    )
    count = values["all_boxes"] * values["chunks"]
    run = jobs.launch(_kernel(variant), values | parameter_values(problem.epilogue), count, target)
    return Plan(f"{target.path}:depthwise", (run,), {}, (packing.launch,), {PACKED: packing.size})


@functools.lru_cache(maxsize=256)
def _kernel(variant: _Variant) -> ir.Kernel:
    k, tile = ir.Builder("depthwise"), variant.tile
    channels, chunk = k.argument("channels"), k.argument("chunk")
    with jobs.each_job(k, jobs.worker(k)) as job:
        part, box_index = jobs.unflatten(k, job, (0, k.argument("all_boxes")))
        *outer, row = walks(k, box_index, variant.rank, variant.transposed)
        end = k.let("end", ir.minimum((part + 1) * chunk, channels))
        with k.loops("j", [walk.count for walk in outer]) as j:
            with k.loop("pixel", row.count, step=tile.rows) as pixel, k.group(ir.MASK_GROUP):
                with k.loop("c", end, start=part * chunk, step=tile.lanes) as c:
                    _tile(k, variant, [*outer, row], [*j, pixel], c)
    return jobs.finish(k, tile.lanes, reserved_regs=6)


def _tile(k: ir.Builder, variant: _Variant, box: list[Walk], j: list[ir.Expr], c: ir.Expr) -> None:
    tile, row = variant.tile, box[-1]
    packed, strides = k.buffer(PACKED, tile.scalar), variant.src.strides(k)
    mask = lanes_below(c, tile.lanes, k.argument("channels"), variant.ragged)
    n, *origin = (walk.src + i * walk.src_step for walk, i in zip(box, j, strict=True))
    sums = [k.mutable("sum", ir.Const(0, tile.type)) for _ in range(tile.rows)]
    with k.loops("tap", [walk.taps for walk in box[1:-1]]) as tap:
        line = [x + t * walk.tap_step for x, t, walk in zip(origin, tap, box[1:], strict=False)]
        with k.when(ir.all_of(walk.holds(x) for walk, x in zip(box[1:], line, strict=False))):
            start, segment = k.let("start", ir.dot([n, c, *line, origin[-1]], strides)), ir.index(0)
            for i, (walk, t) in enumerate(zip(box[1:], [*tap, 0], strict=True), start=1):
                segment = (
                    segment * k.argument(f"axis_kernel{i}") + walk.weight + t * walk.weight_step
                )
            weights = k.let("weights", c * k.argument("panel_words") + segment * tile.lanes)

            def weight(t: ir.Value) -> ir.Expr:
                return k.let(
                    "w", ir.load(packed, weights + t * row.weight_step * tile.lanes, tile.lanes)
                )

            def element(shift: ir.Value) -> ir.Expr:
                at, inside = start + shift * strides[-1], row.holds(origin[-1] + shift)
                return k.let("x", variant.src.read(k, at, tile.type, c, mask, inside))

            if variant.row:  # each element is loaded once, for all the taps that it meets
                taps, stride, dilation = variant.row
                w = [weight(t) for t in range(taps)]
                uses = {
                    (p, t): p * stride + t * dilation for p in range(tile.rows) for t in range(taps)
                }
                for shift in sorted(set(uses.values())):
                    x = element(shift)
                    for p, t in (use for use, at in uses.items() if at == shift):
                        k.assign(sums[p], add_product(sums[p], x, w[t]))
            else:
                with k.loop("tap", row.taps) as t:
                    w = [weight(t)]
                    for p, total in enumerate(sums):
                        x = element(p * row.src_step + t * row.tap_step)
                        k.assign(total, add_product(total, x, w[0]))
    n, *spatial = (walk.dst + i * walk.dst_step for walk, i in zip(box, j, strict=True))
    for p, total in enumerate(sums):
        with k.when(j[-1] + p < row.count):
            place = [n, c, *spatial[:-1], spatial[-1] + p * row.dst_step]
            variant.fusion.store(k, total, variant.fusion.offsets(k, place), mask)
