"""The kernel of a convolution on plain arrays with too few results a group to fill a vector.

Lanes run along the rows. A staged plane is read as one long row, and the sums that fall between two
real rows are dropped. Each phase of a stride is staged as a plane, and each phase of a transposed
convolution is a box. The sums run in the order of the direct or depthwise kernel, so the layout
changes no bit of a result.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

from ....ir import _dsl as ir
from ..._epilogue import Fusion
from ..._long_sums import PRODUCT_BLOCK, BlockedSums
from ..._recipe import kernel_writer
from ..shared import jobs, planes, rows
from ..shared.pack import PACKED
from ..shared.source import Source, lanes_below
from ..shared.walk import Walk, real_span, walks

VECTORS = 8  # of sums
SHARED_TAPS = 4  # of a column, for which a tall tile loads each source row once
MAX_SPAN = 64  # of a kernel with a stride or a dilation


class PlanarVariant(NamedTuple):
    rank: int
    depthwise: bool
    one_channel: bool
    stepped: bool  # there is a stride or a dilation
    transposed: bool
    spaced: bool  # a box's results are spaced apart along a row
    tall: bool  # the registers of a tile lie one under another, and not along a row
    long: bool  # it sums in blocks
    type: ir.Type
    width: int  # of a panel of weights
    src: Source
    fusion: Fusion


@kernel_writer
def kernel(variant: PlanarVariant) -> ir.Kernel:
    k = ir.Builder("planar")
    worker = jobs.worker(k)
    stage = PlanarStage(k, variant, worker)
    with jobs.each_job(k, worker) as job:
        group, box_index = jobs.unflatten(k, job, (0, k.argument("jobs") // k.argument("groups")))
        box = walks(k, box_index, variant.rank, variant.transposed)
        if not variant.stepped:
            box = [walk._replace(src_step=ir.index(1), tap_step=ir.index(1)) for walk in box]
        stage.read(box, group)
        stage.compute(box, group)
    return jobs.finish(k, variant.type.lanes, reserved_regs=6)


class PlanarStage:
    """`read` stages the source of one box and group, and `compute` then gives its results."""

    def __init__(self, k: ir.Builder, variant: PlanarVariant, worker: ir.Expr) -> None:
        self.k = k
        self.variant = variant
        self.lanes = variant.type.lanes
        self.patch = k.buffer("patch", variant.type.scalar)
        self.sums = k.buffer("sums", variant.type.scalar)
        self.patch_start = k.let("start", worker * k.argument("patch_size"))
        self.sums_start = k.let("start", worker * k.argument("sums_size"))
        self.channels = ir.index(1) if variant.one_channel else k.argument("in_channels")
        self.pitches = [*k.arguments("pitch", variant.rank), ir.index(1)]
        self.sums_pitch = k.argument("sums_pitch")
        self.kernel = k.arguments("axis_kernel", variant.rank + 1)[1:]
        self.phases = [ir.index(1)] * variant.rank
        self.distances = None  # of each axis's taps in the patch, where they are not evenly spaced
        if variant.stepped:
            self.phases = k.arguments("planes", variant.rank)
            self.distances = k.allocate("distances", ir.Scalar.S64, variant.rank * MAX_SPAN)
        # Between the planes of the channels, and between those of each axis's phases.
        self.plane_pitches = [
            math.prod(self.phases[i:], start=ir.index(k.argument("plane")))
            for i in range(variant.rank + 1)
        ]

    def read(self, box: list[Walk], group: ir.Expr) -> None:
        k = self.k
        row = box[-1]
        src = self.variant.src
        if self.distances:
            self._list_distances(box, self.distances)
        *windows, columns = (
            k.let("window", walk.length + (walk.taps - 1) * walk.tap_step // walk.src_step)
            for walk in box
        )
        with k.loops("plane", [self.channels, *self.phases]) as (c, *phase):
            firsts = (walk.src + p for walk, p in zip(box, [ir.index(0), *phase], strict=True))
            *corner, left = (k.let("corner", first) for first in firsts)
            begin, end = real_span(k, left, row.src_step, columns, row.src_extent)
            with k.loops("i", windows) as i, k.group(ir.MASK_GROUP):
                steps = zip(corner, i, box, strict=False)
                n, *place = (x + j * walk.src_step for x, j, walk in steps)
                place, inside = src.locate(k, place, [walk.src_extent for walk in box[1:-1]])
                position = [n, group * self.channels + c, *place, left]
                at = k.let("at", ir.dot(position, src.strides(k)))
                offset = ir.dot([c, *phase, *i], self.plane_pitches + self.pitches[:-1])
                to = k.let("to", self.patch_start + offset)
                # Vectors are stored whole and in order, so what spills past a row is overwritten.
                with k.loop("x", begin, step=self.lanes) as x:
                    k.store(self.patch, to + x, ir.Const(0, self.variant.type))
                with k.loop("x", columns, start=begin, step=self.lanes) as x:
                    real = inside & lanes_below(x, self.lanes, end)
                    first = at + x * row.src_step
                    stored = src.load(k, first, self.lanes, row.src_step, real)
                    k.store(self.patch, to + x, ir.cast(stored, self.patch.scalar))
                for low, high in [(ir.index(0), begin), (end, columns)] if src.is_extended else []:
                    with k.loop("x", high, start=low) as x:
                        (element,), _ = src.locate(k, [left + x * row.src_step], [row.src_extent])
                        value = src.read(k, at - left + element, ir.Type(self.patch.scalar))
                        k.store(self.patch, to + x, value)

    def compute(self, box: list[Walk], group: ir.Expr) -> None:
        k = self.k
        out_channels = k.argument("out_channels")
        with k.loops("j", [walk.length for walk in box[:-2]]) as j, k.loop("o", out_channels) as o:
            start = self.patch_start + ir.dot(j, self.pitches[:-2])
            multiply = self._multiply_tall if self.variant.tall else self._multiply
            multiply(box, start, group * k.argument("group_columns") + o)
            self._store(box, j, group * out_channels + o)

    def _list_distances(self, box: list[Walk], distances: ir.Buffer) -> None:
        for i, walk in enumerate(box[1:]):
            with self.k.loop("tap", walk.taps) as tap:
                place = jobs.unflatten(self.k, tap * walk.tap_step, (0, walk.src_step))
                distance = ir.dot(place, (self.pitches[i + 1], self.plane_pitches[i + 1]))
                self.k.store(distances, i * MAX_SPAN + tap, distance)

    def _distance(self, tap: list[ir.Expr]) -> ir.Expr:
        """How far a tap lies in the patch from the first."""
        if self.distances is None:
            return ir.dot(tap, self.pitches[1:])
        parts = (ir.load(self.distances, i * MAX_SPAN + t) for i, t in enumerate(tap))
        return sum(parts, ir.index(0))

    def _weights_of(self, box: list[Walk], column: ir.Expr) -> Callable[..., ir.Expr]:
        """A function from a tap of the box, and a channel, to its weight in all lanes."""
        k = self.k
        width = self.variant.width
        packed = k.buffer(PACKED, self.variant.type.scalar)
        start = k.let("weights", column // width * k.argument("words") * width + column % width)

        def weight(tap: list[ir.Expr], c: ir.Value) -> ir.Expr:
            word = jobs.flatten([*_in_kernel(box, tap), c], [*self.kernel, self.channels])
            return k.let("w", ir.broadcast(ir.load(packed, start + word * width), self.lanes))

        return weight

    def _in_order(self, per_axis: list[ir.Expr]) -> list[ir.Expr]:
        """The axes in the order of the sum, outermost first."""
        return [per_axis[-1], *per_axis[:-1]] if self.variant.depthwise else per_axis

    def _multiply(self, box: list[Walk], start: ir.Expr, column: ir.Expr) -> None:
        """Fills `sums` with one plane of results, from one column of the packed weights."""
        k = self.k
        variant = self.variant
        weight = self._weights_of(box, column)
        taps = self._in_order([walk.taps for walk in box[1:]])
        length = (box[-2].length - 1) * self.pitches[-2] + box[-1].length
        with k.loop("x", length, step=VECTORS * self.lanes) as x:
            sums = [k.mutable("sum", ir.Const(0, variant.type)) for _ in range(VECTORS)]
            blocks = BlockedSums(k, sums, PRODUCT_BLOCK, variant.long)
            with k.loops("tap", [*taps, self.channels]) as (*tap, c):
                tap = [*tap[1:], tap[0]] if variant.depthwise else tap
                term = [*self._in_order(_in_kernel(box, tap)), c]
                blocks.reach(jobs.flatten(term, [*self._in_order(self.kernel), self.channels]))
                w = weight(tap, c)
                at = k.let("at", start + x + c * self.plane_pitches[0] + self._distance(tap))
                for v, total in enumerate(sums):
                    value = ir.load(self.patch, at + v * self.lanes, self.lanes)
                    k.assign(total, ir.fma(value, w, total))
            blocks.finish()
            for v, total in enumerate(sums):
                k.store(self.sums, self.sums_start + x + v * self.lanes, total)

    def _multiply_tall(self, box: list[Walk], start: ir.Expr, column: ir.Expr) -> None:
        """As `_multiply`. A depthwise sum runs down the columns, so a tile's rows share loads."""
        k = self.k
        weight = self._weights_of(box, column)
        *outer, height, width = (walk.taps for walk in box[1:])
        pitch = self.pitches[-2]
        whole = k.let("whole", height // SHARED_TAPS * SHARED_TAPS)
        with (
            k.loop("y", box[-2].length, step=VECTORS) as y,
            k.loop("x", box[-1].length, step=self.lanes) as x,
        ):
            sums = [k.mutable("sum", ir.Const(0, self.variant.type)) for _ in range(VECTORS)]
            with k.loops("tap", [width, *outer]) as (last, *tap):

                def add(first: ir.Expr, count: int) -> None:
                    weights = [weight([*tap, first + i, last], 0) for i in range(count)]
                    at = k.let("at", start + y * pitch + x + self._distance([*tap, first, last]))
                    for row in range(VECTORS + count - 1):
                        value = k.let("x", ir.load(self.patch, at + row * pitch, self.lanes))
                        for i, w in enumerate(weights):
                            if 0 <= row - i < VECTORS:
                                k.assign(sums[row - i], ir.fma(value, w, sums[row - i]))

                with k.loop("row", whole, step=SHARED_TAPS) as first:
                    add(first, SHARED_TAPS)
                with k.loop("row", height, whole) as first:
                    add(first, 1)
            for row, total in enumerate(sums):
                k.store(self.sums, self.sums_start + (y + row) * self.sums_pitch + x, total)

    def _store(self, box: list[Walk], j: list[ir.Expr], channel: ir.Expr) -> None:
        k = self.k
        fusion = self.variant.fusion
        columns = box[-1].length

        def store(y: ir.Expr, x: ir.Expr, mask: ir.Expr, spacing: ir.Value) -> None:
            n, *spatial = map(Walk.result, box, [*j, y, x])
            total = ir.load(self.sums, self.sums_start + y * self.sums_pitch + x, self.lanes)
            fusion.store(k, total, fusion.offsets(k, [n, channel, *spatial]), mask, spacing)

        with k.loop("y", box[-2].length) as y:
            if self.variant.spaced:  # a mask would then cost a branch for each lane
                for x, mask in rows.each_vector(k, columns, self.lanes):
                    store(y, x, mask, box[-1].dst_step)
            else:
                for x, mask in planes.result_vectors(k, fusion, columns, self.lanes):
                    store(y, x, mask, 1)


def _in_kernel(box: list[Walk], tap: list[ir.Expr]) -> list[ir.Expr]:
    """Where a tap of the box lies among the weights."""
    return [walk.weight + t * walk.weight_step for walk, t in zip(box[1:], tap, strict=True)]
