"""The kernel of a Winograd convolution, with every intermediate in a core's own cache.

A job is a block of tiles and one panel of output channels. A worker transforms a block's source
once. For each panel it then runs one small product for each point of the transform, and transforms
each tile back into the epilogue. A tile that comes out not finite is computed again, directly.
Arrays whose channels lie in planes go through a buffer, a row of tiles at a time.
"""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple, TypeVar

from ...ir import _dsl as ir
from .._epilogue import Fusion
from .._recipe import kernel_writer
from . import jobs, planes
from . import microkernel as micro
from .bilinear import Bilinear, Stages, flat, minimal_filter
from .microkernel import Prefetch, Tile
from .pack import PACKED
from .patch import Stager
from .source import Source, lanes_below
from .walk import Walk

_STAGE_CHANNELS = 64

Form = tuple[int, int, int]  # along one axis: results in a tile, taps, stride
_Count = TypeVar("_Count", int, ir.Expr)


class _Run(NamedTuple):
    """Tiles that follow each other along a row."""

    first: ir.Expr  # its number in the block
    length: ir.Expr
    corner: list[ir.Expr]  # of its first result


class Variant(NamedTuple):
    forms: tuple[Form, ...]
    tile: Tile
    src: Source
    weights: Source
    fusion: Fusion
    ragged_channels: bool
    ragged_panels: bool


def windows(forms: tuple[Form, ...], tiles: _Count) -> list[int | _Count]:
    """The extents of the source that a run of so many tiles reads."""
    *outer, last = (len(minimal_filter(*form).inputs[0]) for form in forms)
    results, _, stride = forms[-1]
    return [*outer, (tiles - 1) * (results * stride) + last]


@kernel_writer
def kernel(variant: Variant) -> ir.Kernel:
    k = ir.Builder("winograd")
    _Writer(k, variant).write()
    return jobs.finish(k, variant.tile.lanes, reserved_regs=variant.tile.rows + 5)


class _Writer:
    def __init__(self, k: ir.Builder, variant: Variant) -> None:
        self.k, self.variant, self.tile = k, variant, variant.tile
        self.filters: list[Bilinear] = [minimal_filter(*form) for form in variant.forms]
        self.points = [f.products for f in self.filters]
        self.results = [form[0] for form in variant.forms]
        self.rank, self.worker = len(variant.forms), jobs.worker(k)
        self.transformed = k.buffer("transformed", self.tile.scalar)  # [point][tile][channel]
        self.products = k.buffer("products", self.tile.scalar)  # [point][tile][column]
        self.along_rows = variant.fusion.along_rows
        self.sums_pitch = (
            k.argument("sums_pitch")
            if self.along_rows
            else ir.index(self.results[-1] * self.tile.width)
        )

    def write(self) -> None:
        k, block, ready = self.k, self.k.argument("block"), self.k.mutable("ready", -1)
        with jobs.each_job(k, self.worker) as job:
            unit, self.panel = jobs.unflatten(k, job, (0, k.argument("panels")))
            index, self.group = jobs.unflatten(k, unit, (0, k.argument("groups")))
            count = k.let("count", ir.minimum(block, k.argument("all_tiles") - index * block))
            with k.when(ir.unequal(unit, ready)):
                k.assign(ready, unit)
                with self.runs(index * block, count) as run:
                    if not self.variant.src.is_dense:
                        self.stage(run)
                    with k.loop("t", run.length) as t:
                        self.transform_source(run, t)
            self.multiply(count)
            with self.runs(index * block, count) as run:
                with k.loop("t", run.length) as t:
                    self.place_sums(t)
                    with k.when(ir.equal(self.transform_back(run.first + t), 0)):
                        self.recompute(self.corner(run, t))
                    if not self.along_rows:
                        self.finish(self.corner(run, t))
                if self.along_rows:
                    self.finish_rows(run)

    @contextmanager
    def runs(self, first_tile: ir.Expr, count: ir.Expr) -> Iterator[_Run]:
        k, tiles = self.k, self.k.arguments("tiles", self.rank + 1)
        done = k.mutable("done", 0)
        with k.repeat_while(done < count):
            places = jobs.unflatten(k, first_tile + done, tiles)
            corner = [
                k.let("corner", at * size)
                for at, size in zip(places, [1, *self.results], strict=True)
            ]
            length = k.let("length", ir.minimum(count - done, tiles[-1] - places[-1]))
            yield _Run(k.let("first_tile", done), length, corner)
            k.assign(done, done + length)

    def corner(self, run: _Run, t: ir.Expr) -> list[ir.Expr]:
        return [*run.corner[:-1], self.k.let("corner", run.corner[-1] + t * self.results[-1])]

    def plane(self, buffer: ir.Buffer, point: list[ir.Expr]) -> ir.Expr:
        number = self.worker * math.prod(self.points) + flat(point, self.points)
        return number * self.k.argument(f"{buffer.name}_plane")

    def origin(self, corner: list[ir.Expr]) -> list[ir.Expr]:
        """The spatial coordinates at which a tile's source starts."""
        parts = zip(
            corner[1:], self.variant.forms, self.k.arguments("axis_before", self.rank), strict=True
        )
        return [first * form[2] - before for first, form, before in parts]

    def source(
        self, corner: list[ir.Expr], shift: list[ir.Expr], channel: ir.Expr
    ) -> tuple[ir.Expr, ir.Expr]:
        """The offset of an element of a tile's source, and whether it is real."""
        k, spatial = self.k, [x + i for x, i in zip(self.origin(corner), shift, strict=True)]
        pairs = zip(spatial, k.arguments("axis_src", self.rank), strict=True)
        place = [corner[0], self.group * k.argument("in_channels") + channel, *spatial]
        return ir.dot(place, self.variant.src.strides(k)), ir.all_of(
            (x >= 0) & (x < n) for x, n in pairs
        )

    @property
    def patch(self) -> tuple[ir.Buffer, ir.Expr]:
        return self.k.buffer("patch", self.tile.scalar), self.worker * self.k.argument("patch_size")

    def stage(self, run: _Run) -> None:
        k, variant, channels = self.k, self.variant, self.k.argument("in_channels")
        firsts, lengths = (
            [run.corner[0], *self.origin(run.corner)],
            [1, *windows(variant.forms, run.length)],
        )
        extents = [k.argument("tiles0"), *k.arguments("axis_src", self.rank)]
        stager = Stager(
            k, variant.src, self.group * channels, channels, *self.patch, self.tile.lanes,
            variant.ragged_channels,
        )  # fmt: skip
        window = list(map(Walk.over, firsts, lengths, extents))
        self.pitches = stager.stage_dense(window, k.argument("pixel"))

    def transform_source(self, run: _Run, t: ir.Expr) -> None:
        k, tile, channels = self.k, self.tile, self.k.argument("in_channels")
        corner, (results, _, stride) = self.corner(run, t), self.variant.forms[-1]
        width = _STAGE_CHANNELS if self.rank < 3 else tile.width
        with k.loop("first", channels, step=width) as first:

            def read(shift: list[ir.Expr], c: ir.Expr) -> ir.Expr:
                mask = lanes_below(first + c, tile.lanes, channels, self.variant.ragged_channels)
                if self.variant.src.is_dense:
                    at, inside = self.source(corner, shift, first + c)
                    return self.variant.src.read(k, at, tile.type, 0, mask, inside)
                (patch, start), place = (
                    self.patch,
                    [ir.index(0), *shift[:-1], shift[-1] + t * (results * stride)],
                )
                at = start + ir.dot(place, self.pitches) + first + c
                return ir.load(patch, at, tile.lanes, mask=mask)

            def write(point: list[ir.Expr], c: ir.Expr, value: ir.Expr) -> None:
                at = (
                    self.plane(self.transformed, point)
                    + (run.first + t) * k.argument("pitch")
                    + first
                    + c
                )
                k.store(self.transformed, at, value)

            stages = Stages(k, [f.inputs for f in self.filters], tile.type, width)
            stages.run(read, write, k.let("channels", ir.minimum(width, channels - first)))

    def multiply(self, count: ir.Expr) -> None:
        k, tile, channels = self.k, self.tile, self.k.argument("in_channels")
        packed, pitch = k.buffer(PACKED, tile.scalar), k.argument("pitch")
        start = k.let(
            "start", (self.group * k.argument("panels") + self.panel) * k.argument("panel_size")
        )
        stored = [len(f.weights) for f in self.filters]
        with k.loops("point", self.points) as point:
            row = flat([ir.minimum(p, n - 1) for p, n in zip(point, stored, strict=True)], stored)
            weights = k.let("weights", start + row * (channels + 1) * tile.width)
            ahead = k.mutable("ahead", weights + (channels + 1) * tile.width)
            prefetch = Prefetch(ahead, k.argument("rate"))
            a, c = (k.let("plane", self.plane(b, point)) for b in (self.transformed, self.products))
            with micro.row_tiles(k, tile, count) as (first, height):

                def product(rows: int) -> None:
                    starts = [
                        k.let("row", a + ir.minimum(first + r, count - 1) * pitch)
                        for r in range(rows)
                    ]
                    sums = micro.new_sums(k, tile, rows)
                    micro.multiply_add(
                        k, tile, sums, self.transformed, starts, packed, weights, channels,
                        ragged=self.variant.ragged_channels, prefetch=prefetch,
                    )  # fmt: skip
                    micro.store_sums(
                        k, tile, sums, self.products, k.let("at", c + first * tile.width)
                    )

                micro.for_height(k, tile, height, product)

    def place_sums(self, t: ir.Expr) -> None:
        """Chooses where a tile's results wait for the epilogue: alone, or with those of its run."""
        k, row, rows = self.k, self.results[-1] * self.tile.width, math.prod(self.results[:-1])
        if self.along_rows:
            self.sums = k.buffer("sums", self.tile.scalar)
            self.sums_start = k.let("start", self.worker * rows * self.sums_pitch + t * row)
        else:
            self.sums = k.allocate("sums", self.tile.scalar, rows * row)
            self.sums_start = ir.index(0)

    def sum_at(self, result: list[ir.Expr], lane: ir.Value) -> ir.Expr:
        row = flat(result[:-1], self.results[:-1])
        return self.sums_start + row * self.sums_pitch + result[-1] * self.tile.width + lane

    def transform_back(self, t: ir.Expr) -> ir.Expr:
        """Fills `sums`, and returns whether all of them are finite."""
        k, tile = self.k, self.tile
        check = k.mutable("check", ir.Const(0, tile.type))

        def read(point: list[ir.Expr], lane: ir.Expr) -> ir.Expr:
            return ir.load(
                self.products, self.plane(self.products, point) + t * tile.width + lane, tile.lanes
            )

        def write(result: list[ir.Expr], lane: ir.Expr, value: ir.Expr) -> None:
            value = k.let("y", value)
            k.store(self.sums, self.sum_at(result, lane), value)
            k.assign(check, check + value)

        Stages(k, [f.output for f in self.filters], tile.type, tile.width).run(
            read, write, tile.width
        )
        return ir.call("dn_all_finite", check, returns=ir.Type(ir.Scalar.S32))

    def recompute(self, corner: list[ir.Expr]) -> None:
        """The direct sums, in the direct order, from the weights as they were given."""
        k, tile, variant = self.k, self.tile, self.variant
        with (
            k.loops("result", self.results) as result,
            k.loop("lane", tile.width, step=tile.lanes) as lane,
        ):
            k.store(self.sums, self.sum_at(result, lane), ir.Const(0, tile.type))
        with k.loops("tap", [form[1] for form in variant.forms]) as tap:
            with (
                k.loop("c", k.argument("in_channels")) as c,
                k.loop("lane", tile.width, step=tile.lanes) as lane,
            ):
                column = self.panel * tile.width + lane
                at = ir.dot([self.group, column, c, *tap], variant.weights.strides(k))
                w = k.let("w", variant.weights.read(k, at, tile.type, lanes_mask=self.mask(lane)))
                with k.loops("result", self.results) as result:
                    shift = [
                        r * form[2] + t
                        for r, form, t in zip(result, variant.forms, tap, strict=True)
                    ]
                    at, inside = self.source(corner, shift, c)
                    x = variant.src.read(k, at, ir.Type(tile.scalar), inside=inside)
                    total = ir.load(self.sums, self.sum_at(result, lane), tile.lanes)
                    k.store(self.sums, self.sum_at(result, lane), ir.fma(x, w, total))

    def mask(self, lane: ir.Value) -> ir.Expr:
        column, end = self.panel * self.tile.width + lane, self.k.argument("out_channels")
        return lanes_below(column, self.tile.lanes, end, self.variant.ragged_panels)

    def counts(self, corner: list[ir.Expr], tiles: ir.Value) -> list[ir.Expr]:
        """How many results so many tiles have along each axis, within the array."""
        sizes = [*self.results[:-1], tiles * self.results[-1]]
        parts = zip(sizes, self.k.arguments("axis_dst", self.rank), corner[1:], strict=True)
        return [ir.minimum(size, extent - first) for size, extent, first in parts]

    def finish(self, corner: list[ir.Expr]) -> None:
        k, tile, fusion, counts = self.k, self.tile, self.variant.fusion, self.counts(corner, 1)
        channel = k.let(
            "channel", self.group * k.argument("out_channels") + self.panel * tile.width
        )
        with k.group(ir.MASK_GROUP), k.loops("result", counts) as result:
            spatial = [first + r for first, r in zip(corner[1:], result, strict=True)]
            for lane in range(0, tile.width, tile.lanes):
                total = ir.load(self.sums, self.sum_at(result, lane), tile.lanes)
                fusion.store(
                    k,
                    total,
                    fusion.offsets(k, [corner[0], channel + lane, *spatial]),
                    self.mask(lane),
                )

    def finish_rows(self, run: _Run) -> None:
        k, tile, out_channels = self.k, self.tile, self.k.argument("out_channels")
        *counts, length = self.counts(run.corner, run.length)
        column = k.let("column", self.panel * tile.width)
        columns = k.let("columns", ir.minimum(tile.width, out_channels - column))
        self.place_sums(ir.index(0))
        with k.loops("result", counts) as result:
            spatial = [
                first + r for first, r in zip(run.corner[1:], [*result, ir.index(0)], strict=True)
            ]
            corner = [run.corner[0], self.group * out_channels + column, *spatial]
            start = k.let("start", self.sum_at([*result, ir.index(0)], 0))
            planes.store_row(
                k,
                self.variant.fusion,
                tile,
                self.sums,
                start,
                corner,
                columns,
                k.let("length", length),
            )
