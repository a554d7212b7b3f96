"""The kernel of a weight gradient by Winograd's method.

A job owns some input channels and one panel of output channels, and goes through a slice of the
tiles, box by box. It transforms a box's source and gradient, and adds their product at each point
to "products". There the microkernel's rows are input channels, and its steps are tiles.

The transforms spread an infinity or a NaN over all taps. So a sum that comes out not finite is
computed again, directly.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeVar

from ....ir import _dsl as ir
from ..._bilinear import Bilinear, Form, Matrix, minimal_filter
from ..._epilogue import Access
from ..._long_sums import BLOCKS_PER_CARRY
from ..._recipe import kernel_writer
from ..shared import jobs
from ..shared import microkernel as micro
from ..shared.microkernel import Tile
from ..shared.patch import Stager, staggered
from ..shared.source import Source, lanes_below
from ..shared.walk import Walk, walks
from ..winograd.tile_transform import TileTransform, all_finite
from .box_prefetch import BoxPrefetch
from .gradient_slices import SliceBoxes
from .weight_sink import WeightSink

_Count = TypeVar("_Count", int, ir.Expr)
_STAGGER = 16  # words between the points' planes, which would otherwise share their cache sets


@functools.cache
def gradient_filter(form: Form) -> Bilinear:
    """The forward form with the roles changed: a tile's gradient filters the source into taps."""
    forward = minimal_filter(*form)
    last = len(forward.weights) - 1
    weights = (forward.weights[min(point, last)] for point in range(forward.products))
    return Bilinear(
        forward.inputs, tuple(zip(*forward.output, strict=True)), tuple(zip(*weights, strict=True))
    )


class WinogradGradientVariant(NamedTuple):
    forms: tuple[Form, ...]
    tile: Tile
    channels: int  # the most input channels in a job
    src: Source
    grad: Source
    dst: Access
    ragged_channels: bool
    ragged_panels: bool

    @property
    def rows(self) -> int:
        """The most rows of the result in a job."""
        return self.channels * math.prod(form.taps for form in self.forms)

    @staticmethod
    def plane(rows: _Count, width: int) -> _Count:
        """The words from one point to the next, in a buffer of [point][row][width]."""
        return rows * width + _STAGGER


class _TiledOperand(NamedTuple):
    """The source or the gradient, as one job transforms it into [point][tile][channel]."""

    buffer: str
    source: Source
    matrices: list[Matrix]
    first_channel: ir.Expr
    channels: ir.Expr
    width: int  # the most channels
    ragged: bool

    def mask(self, channel: ir.Expr, lanes: int) -> ir.Expr:
        return lanes_below(channel, lanes, self.channels, self.ragged)


@kernel_writer
def kernel(variant: WinogradGradientVariant) -> ir.Kernel:
    k = ir.Builder("winograd_weight_gradient")
    worker = jobs.worker(k)
    with jobs.each_job(k, worker) as job:
        _WinogradGradientJob(k, variant, worker, job).run()
    return jobs.finish(k, variant.tile.lanes, reserved_regs=variant.tile.rows + 5)


class _WinogradGradientJob:
    def __init__(
        self, k: ir.Builder, variant: WinogradGradientVariant, worker: ir.Expr, job: ir.Expr
    ) -> None:
        self.k = k
        self.variant = variant
        self.tile = tile = variant.tile
        self.worker = worker
        self.filters = [gradient_filter(form) for form in variant.forms]
        self.points = [each.products for each in self.filters]
        number, group, part, panel = jobs.unflatten(k, job, k.arguments("count", 4))
        self.boxes = SliceBoxes.of(k, number)
        in_channels = k.argument("in_channels")
        out_channels = k.argument("out_channels")
        first = k.let("first", part * k.argument("channels"))
        left = k.let("left", panel * tile.width)
        self.src = _TiledOperand(
            "sources", variant.src, [each.inputs for each in self.filters],
            k.let("channel", group * in_channels + first),
            k.let("channels", ir.minimum(k.argument("channels"), in_channels - first)),
            variant.channels, variant.ragged_channels,
        )  # fmt: skip
        self.grad = _TiledOperand(
            "gradients", variant.grad, [each.weights for each in self.filters],
            k.let("column", group * out_channels + left),
            k.let("columns", ir.minimum(tile.width, out_channels - left)),
            tile.width, variant.ragged_panels,
        )  # fmt: skip
        taps = [form.taps for form in variant.forms]
        corner = [number, group, left, first, *(ir.index(0) for _ in taps)]
        self.sink = WeightSink(k, variant.dst, corner, self.src.channels, taps, variant.rows)

    def run(self) -> None:
        """Products are transformed back from time to time, which keeps long sums accurate."""
        k = self.k
        lanes = self.tile.lanes
        sums, start = self.own("sums")
        with k.loop("i", self.variant.rows * self.tile.width, step=lanes) as i:
            k.store(sums, start + i, ir.Const(0, self.tile.type))
        check = k.mutable("check", ir.Const(0, self.tile.type))
        with k.loop("round", self.boxes.count, step=BLOCKS_PER_CARRY) as first:
            end = ir.minimum(first + BLOCKS_PER_CARRY, self.boxes.count)
            with k.loop("box", end, start=first) as number:
                box = self.box(number)
                self.transform(self.src, box)
                self.transform(self.grad, self.gradient_walks(box))
                tiles = math.prod(walk.length for walk in box)
                self.multiply(tiles, self.prefetches(number + 1), begun=number > first)
            self.transform_back(check)
        with k.when(~all_finite(check)):
            self.mend()
        with k.loop("column", self.grad.channels, step=lanes) as column:
            count = k.let("count", self.grad.channels - column)
            self.sink.store(column, count, lanes, lambda row: self.sum_of(row, column))

    def own(self, name: str) -> tuple[ir.Buffer, ir.Expr]:
        """A scratch buffer, and where this worker's part of it starts."""
        return self.k.buffer(name, self.tile.scalar), self.worker * self.k.argument(f"{name}_size")

    def transformed(self, operand: _TiledOperand, point: ir.Expr) -> tuple[ir.Buffer, ir.Expr]:
        buffer, start = self.own(operand.buffer)
        plane = self.variant.plane(ir.index(self.k.argument("box_tiles")), operand.width)
        return buffer, start + point * plane

    def products(self, point: ir.Expr, row: ir.Expr) -> tuple[ir.Buffer, ir.Expr]:
        buffer, start = self.own("products")
        plane = self.variant.plane(self.variant.channels + self.tile.rows, self.tile.width)
        return buffer, start + point * plane + row * self.tile.width

    def sum_at(self, row: ir.Expr, column: ir.Expr) -> tuple[ir.Buffer, ir.Expr]:
        buffer, start = self.own("sums")
        return buffer, start + row * self.tile.width + column

    def sum_of(self, row: ir.Expr, column: ir.Expr) -> ir.Expr:
        return ir.load(*self.sum_at(row, column), self.tile.lanes)

    def box(self, number: ir.Expr) -> list[Walk]:
        """A walk's results are tiles, and its taps are the source elements that a tile reads."""
        return walks(self.k, self.boxes.first + number, len(self.variant.forms))

    def gradient_walks(self, box: list[Walk]) -> list[Walk]:
        """The same tiles, with the gradient's elements as their taps."""
        batch, *spatial = box
        extents = self.k.arguments("results", len(spatial))
        sizes = (ir.index(form.results) for form in self.variant.forms)
        return [batch] + [
            walk._replace(src=walk.dst * size, src_step=size, taps=size, src_extent=extent)
            for walk, size, extent in zip(spatial, sizes, extents, strict=True)
        ]

    def transform(self, operand: _TiledOperand, box: list[Walk]) -> None:
        k = self.k
        read = self.reader(operand, box)
        transform = TileTransform(k, operand.matrices, self.tile.type, operand.width)
        lengths = [walk.length for walk in box]
        with k.loops("j", lengths) as j:
            row = k.let("row", jobs.flatten(j, lengths) * operand.width)
            corner = [k.let("corner", at * walk.src_step) for at, walk in zip(j, box, strict=True)]

            def element(within: list[ir.Expr], channel: ir.Expr) -> ir.Expr:
                return read(
                    [x + i for x, i in zip(corner, [ir.index(0), *within], strict=True)], channel
                )

            def write(point: list[ir.Expr], channel: ir.Expr, value: ir.Expr) -> None:
                buffer, plane = self.transformed(operand, jobs.flatten(point, self.points))
                k.store(buffer, plane + row + channel, value)

            # The spare columns of a panel are multiplied too, so they must hold zeros.
            transform.run(
                element, write, operand.width if operand is self.grad else operand.channels
            )

    def reader(
        self, operand: _TiledOperand, box: list[Walk]
    ) -> Callable[[Sequence[ir.Expr], ir.Expr], ir.Expr]:
        """Reads a vector, given its distance from the box's first element and its channel."""
        k = self.k
        lanes = self.tile.lanes
        if operand.source.is_dense:
            return lambda place, channel: self.read(
                operand, box, place, channel, self.tile.type, operand.mask(channel, lanes)
            )
        patch, start = self.own("patch")
        stager = Stager(
            k, operand.source, operand.first_channel, operand.channels, patch, start, lanes,
            operand.ragged,
        )  # fmt: skip
        windows = [Walk.over(w.src, k.let("window", w.window), w.src_extent) for w in box]
        pitches = stager.stage_dense(windows, staggered(operand.width))
        return lambda place, channel: ir.load(
            patch, start + ir.dot(place, pitches) + channel, lanes, 1, operand.mask(channel, lanes)
        )

    def read(
        self, operand: _TiledOperand, box: list[Walk], place: Sequence[ir.Expr], channel: ir.Expr,
        wanted: ir.Type, mask: ir.Expr = ir.TRUE,
    ) -> ir.Expr:  # fmt: skip
        """Reads from the array itself, with no patch. Padding gives 0."""
        n, *spatial = (walk.src + x for walk, x in zip(box, place, strict=True))
        is_real = ir.all_of(map(Walk.holds, box[1:], spatial))
        at = ir.dot([n, operand.first_channel + channel, *spatial], operand.source.strides(self.k))
        return operand.source.read(self.k, at, wanted, 0, mask, is_real)

    def prefetches(self, number: ir.Expr) -> list[BoxPrefetch]:
        """The prefetchers for that box, or for the last. They advance at each microkernel tile."""
        box = self.box(ir.minimum(number, self.boxes.count - 1))
        steps = math.prod(self.points) * ir.ceil_div(self.src.channels, self.tile.rows)
        return [
            BoxPrefetch(self.k, each.source, each.first_channel, each.channels, its_box, steps)
            for each, its_box in ((self.src, box), (self.grad, self.gradient_walks(box)))
        ]

    def multiply(self, tiles: ir.Value, prefetches: list[BoxPrefetch], begun: ir.Expr) -> None:
        """Each box is summed from 0 and then added. Unless `begun`, "products" holds nothing."""
        k = self.k
        tile = self.tile
        steps = k.let("tiles", tiles)
        with (
            k.loop("point", math.prod(self.points)) as point,
            micro.row_tiles(k, tile, self.src.channels) as (first, height),
        ):
            for prefetch in prefetches:
                prefetch.step()
            a, a_plane = self.transformed(self.src, point)
            b, b_plane = self.transformed(self.grad, point)
            a_start = k.let("row", a_plane + first)
            b_start = k.let("panel", b_plane)
            c, c_row = self.products(point, first)
            c_start = k.let("at", c_row)

            def product(rows: int) -> None:
                sums = micro.new_sums(k, tile, rows)
                micro.multiply_add(
                    k, tile, sums, a, [a_start + r for r in range(rows)], b, b_start, steps,
                    column=lambda step: step * self.src.width,
                )  # fmt: skip
                with k.when(begun):
                    micro.add_sums(k, tile, sums, c, c_start)
                with k.otherwise():
                    micro.store_sums(k, tile, sums, c, c_start)

            micro.for_height(k, tile, height, product)

    def transform_back(self, check: ir.Var) -> None:
        """Adds "products" to "sums", and every new sum to `check`."""
        k = self.k
        tile = self.tile
        transform = TileTransform(k, [each.output for each in self.filters], tile.type, tile.width)
        with k.loop("channel", self.src.channels) as channel:

            def read(point: list[ir.Expr], column: ir.Expr) -> ir.Expr:
                buffer, start = self.products(jobs.flatten(point, self.points), channel)
                return ir.load(buffer, start + column, tile.lanes)

            def write(tap: list[ir.Expr], column: ir.Expr, value: ir.Expr) -> None:
                row = self.sink.row(channel, tap)
                total = k.let("total", self.sum_of(row, column) + value)
                k.store(*self.sum_at(row, column), total)
                k.assign(check, check + total)

            transform.run(read, write, tile.width)

    def mend(self) -> None:
        """Sums directly where Winograd's sum is not finite.

        Only those lanes are replaced, so the result does not depend on the panel's width.
        """
        k = self.k
        with (
            self.sink.each_row() as (row, channel, tap),
            k.loop("column", self.grad.channels, step=self.tile.lanes) as column,
        ):
            found = k.let("found", self.sum_of(row, column))
            with k.when(~all_finite(found)):
                direct = self.direct_sum(channel, tap, column)
                is_finite = ir.call("fabs", found) < math.inf
                k.store(*self.sum_at(row, column), ir.select(is_finite, found, direct))

    def direct_sum(self, channel: ir.Expr, tap: list[ir.Expr], column: ir.Expr) -> ir.Expr:
        k = self.k
        vector = self.tile.type
        mask = self.grad.mask(column, vector.lanes)
        total = k.mutable("total", ir.Const(0, vector))
        with k.loop("box", self.boxes.count) as number:
            box = self.box(number)
            results = self.gradient_walks(box)
            partial = k.mutable("partial", ir.Const(0, vector))
            with k.loops("j", [ir.minimum(w.window, w.src_extent - w.src) for w in results]) as j:
                strides = (w.src_step // r.src_step for w, r in zip(box, results, strict=True))
                offsets = [ir.index(0), *tap]
                under = [at * step + t for at, step, t in zip(j, strides, offsets, strict=True)]
                x = self.read(self.src, box, under, channel, ir.Type(vector.scalar))
                gradient = self.read(self.grad, results, j, column, vector, mask)
                k.assign(partial, ir.fma(x, gradient, partial))
            k.assign(total, total + partial)
        return total
