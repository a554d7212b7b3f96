"""Depthwise convolution. Lanes run along the channels, and a kernel goes along a row of results.

Sums run over the last axis's taps, and within each over the other axes' in row-major order.
A packed integer weight is a pair whose second half is 0, so a whole 32-bit element can meet it.
"""

import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple

from ..._problems.problem import Conv
from ...ir import _dsl as ir
from .._epilogue import Fusion, parameter_values
from .._plan import Plan, Tensors, ceil_div, stride_values
from .._recipe import kernel_writer
from .._schedule import Schedule
from .._target import Target
from . import jobs
from .microkernel import Tile
from .pack import PACKED, pack
from .source import Source, lanes_below
from .walk import Lattice, Walk, walks

_MAX_SLIDING_WIDTH = 7
_MAX_SLIDING_TAPS = 49
_TILE_PIXELS = 6


class _Variant(NamedTuple):
    rank: int
    transposed: bool
    tile: Tile
    sliding: tuple[tuple[int, ...], int] | None  # a small kernel, and its stride along the row
    src: Source
    fusion: Fusion
    ragged: bool


def tile_of(problem: Conv, target: Target, schedule: Schedule) -> Tile:
    return Tile.of(_TILE_PIXELS, schedule.get("vectors"), problem.sum_type, target)


def plan(problem: Conv, tensors: Tensors, target: Target, schedule: Schedule) -> Plan:
    tile = tile_of(problem, target, schedule)
    lattice = Lattice.of(problem.batch, problem.axes, problem.transposed)
    src, channels, last = Source.of("src", tensors, 1), problem.groups, problem.axes[-1]
    # The channels are packed as one group's columns, so that a vector of them lies together.
    weights = tensors["weights"].permute(1, 0, *range(2, len(tensors["weights"].shape)))
    packing = pack({**tensors, "weights": weights}, tile, False, 0, target)
    kernel = tuple(axis.kernel for axis in problem.axes)
    box = lattice.box(schedule.get("block"))
    panel_cycles = math.prod(box) * (math.prod(kernel) + 4) * tile.vectors
    chunk = jobs.even_part(channels, jobs.JOB_CYCLES // 2 // panel_cycles * tile.width, tile.width)
    values = stride_values(tensors) | lattice.values(box)
    values |= {"channels": channels, "chunk": chunk, "chunks": ceil_div(channels, chunk)}
    values["panel_words"] = packing.panel_words
    slides = not problem.transposed and math.prod(kernel) <= _MAX_SLIDING_TAPS
    slides &= last.stride <= last.span == last.kernel <= _MAX_SLIDING_WIDTH
    variant = _Variant(
        len(kernel),
        problem.transposed,
        tile,
        (kernel, last.stride) if slides else None,
        src,
        Fusion.of(problem.epilogue, tensors, 1),
        ragged=channels % tile.width != 0,
    )
    count = math.prod(lattice.counts(box)) * values["chunks"]
    run = jobs.launch(_kernel(variant), values | parameter_values(problem.epilogue), count, target)
    return packing.before(Plan(f"{target.path}:depthwise", (run,)))


@kernel_writer
def _kernel(variant: _Variant) -> ir.Kernel:
    k, tile = ir.Builder("depthwise"), variant.tile
    chunk = k.argument("chunk")
    with jobs.each_job(k, jobs.worker(k)) as job:
        box_index, part = jobs.unflatten(k, job, (0, k.argument("chunks", low=1)))
        box = walks(k, box_index, variant.rank, variant.transposed)
        end = k.let("end", ir.minimum((part + 1) * chunk, k.argument("channels")))
        with k.loop("c", end, start=part * chunk, step=tile.width) as c, k.group(ir.MASK_GROUP):
            taps = range(math.prod(variant.sliding[0]) if variant.sliding else 0)
            weights = [_weights(k, tile, c, tap) for tap in taps]
            with k.loops("j", [walk.length for walk in box[:-1]]) as j:
                row = _Row(k, variant, box, j, c)
                row.slide(*variant.sliding, weights) if variant.sliding else row.tiles()
    return jobs.finish(k, tile.lanes, reserved_regs=6)


def _weights(k: ir.Builder, tile: Tile, c: ir.Expr, tap: ir.Value) -> list[ir.Expr]:
    packed, at = k.buffer(PACKED, tile.scalar), c * k.argument("panel_words") + tap * tile.width
    lanes = range(0, tile.width, tile.lanes)
    return [k.let("w", ir.load(packed, at + lane, tile.lanes)) for lane in lanes]


class _Row:
    """One row of results, in the channels of one panel."""

    def __init__(
        self, k: ir.Builder, variant: _Variant, box: list[Walk], j: list[ir.Expr], c: ir.Expr
    ) -> None:
        self.k, self.variant, self.tile, self.box, self.c = k, variant, variant.tile, box, c
        self.lanes = range(0, self.tile.width, self.tile.lanes)
        self.zero = ir.Const(0, self.tile.type)
        self.src = [walk.src + i * walk.src_step for walk, i in zip(box, j, strict=False)]
        self.dst = [walk.dst + i * walk.dst_step for walk, i in zip(box, j, strict=False)]
        self.strides = variant.src.strides(k)

    def mask(self, lane: int) -> ir.Expr:
        channels = self.k.argument("channels")
        return lanes_below(self.c + lane, self.tile.lanes, channels, self.variant.ragged)

    def line(self, tap: Sequence[ir.Value]) -> tuple[ir.Expr, ir.Expr]:
        """The offset of the source row under a tap of the other axes, and whether it is real."""
        outer = self.box[1:-1]
        place = [x + t * walk.tap_step for walk, x, t in zip(outer, self.src[1:], tap, strict=True)]
        start = self.k.let("line", ir.dot([self.src[0], self.c, *place, 0], self.strides))
        return start, ir.all_of(walk.holds(x) for walk, x in zip(outer, place, strict=True))

    def read(
        self, line: tuple[ir.Expr, ir.Expr], x: ir.Expr, inside: bool = False
    ) -> list[ir.Expr]:
        k, (start, real) = self.k, line
        values = [k.mutable("x", self.zero) for _ in self.lanes]
        with k.when(ir.TRUE if inside else real & self.box[-1].holds(x)):
            for lane, value in zip(self.lanes, values, strict=True):
                at = start + x * self.strides[-1] + lane * self.strides[1]
                channel, mask = self.c + lane, self.mask(lane)
                k.assign(value, self.variant.src.read(k, at, self.tile.type, channel, mask))
        return list(values)

    def add(self, sums: Sequence[ir.Var], values: list[ir.Expr], weights: list[ir.Expr]) -> None:
        for total, value, weight in zip(sums, values, weights, strict=True):
            self.k.assign(total, self.tile.instruction(value, weight, total))

    def store(self, j: ir.Expr, sums: Sequence[ir.Expr]) -> None:
        row, fusion = self.box[-1], self.variant.fusion
        for lane, total in zip(self.lanes, sums, strict=True):
            place = [self.dst[0], self.c + lane, *self.dst[1:], row.dst + j * row.dst_step]
            fusion.store(self.k, total, fusion.offsets(self.k, place), self.mask(lane))

    def slide(self, kernel: tuple[int, ...], stride: int, weights: list[list[ir.Expr]]) -> None:
        """Loads each column of the source once, for all the unfinished results that it meets."""
        k, row, width = self.k, self.box[-1], kernel[-1]
        lines = [self.line(tap) for tap in itertools.product(*map(range, kernel[:-1]))]
        pending = [
            [k.mutable("sum", self.zero) for _ in self.lanes]
            for _ in range(ceil_div(width, stride))
        ]

        def take(first: ir.Expr, columns: range, inside: bool = False) -> None:
            for column, (i, line) in itertools.product(columns, enumerate(lines)):
                values = self.read(line, first + column, inside)
                for sums, tap in zip(pending, range(column, -1, -stride), strict=False):
                    self.add(sums, values, weights[i * width + tap])

        take(row.src, range(width - stride))
        columns, real = (
            range(width - stride, width),
            k.let("real", ir.all_of(line[1] for line in lines)),
        )
        with k.loop("j", row.length) as j:
            first = k.let("first", row.src + j * stride)
            with k.when(real & row.holds(first + columns[0]) & (first + width <= row.src_extent)):
                take(first, columns, inside=True)
            with k.otherwise():
                take(first, columns)
            self.store(j, pending[0])
            for sums, later in itertools.pairwise(pending):
                for total, value in zip(sums, later, strict=True):
                    k.assign(total, value)
            for total in pending[-1]:
                k.assign(total, self.zero)

    def tiles(self) -> None:
        """Any kernel: a few results at a time, which share each load of a weight."""
        k, row, outer = self.k, self.box[-1], self.box[1:-1]
        with k.loop("j", row.length, step=self.tile.rows) as j:
            pixels = [
                [k.mutable("sum", self.zero) for _ in self.lanes] for _ in range(self.tile.rows)
            ]
            with k.loops("tap", [walk.taps for walk in (row, *outer)]) as (last, *tap):
                segment = ir.index(0)
                for i, (walk, t) in enumerate(
                    zip(self.box[1:], [*tap, last], strict=True), start=1
                ):
                    segment = (
                        segment * k.argument(f"axis_kernel{i}") + walk.weight + t * walk.weight_step
                    )
                line, weights = self.line(tap), _weights(k, self.tile, self.c, segment)
                for p, sums in enumerate(pixels):
                    x = row.src + (j + p) * row.src_step + last * row.tap_step
                    self.add(sums, self.read(line, x), weights)
            for p, sums in enumerate(pixels):
                with k.when(j + p < row.length):
                    self.store(j + p, sums)
