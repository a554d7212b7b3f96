"""The last stage of a Winograd kernel: transforms each tile back, and runs the epilogue.

The transforms spread an infinity or a NaN over a whole tile. So a tile that comes out not finite
is computed again, directly. So is one whose scaled products have too large an error.
"""

import math
from typing import NamedTuple

from ....ir import _dsl as ir
from ..shared import jobs, planes
from ..shared.source import lanes_below
from . import scaled_products
from .tile_transform import TileTransform, all_finite
from .tiles import TileBlock, TileRun


def write_results(block: TileBlock, panel: ir.Expr) -> None:
    """From "products" to the result, in one panel of channels."""
    k = block.k
    along_rows = block.variant.fusion.along_rows
    with block.runs() as run:
        with k.loop("t", run.length) as t:
            sums = _TileSums.of(block, panel, t)
            is_finite = sums.transform_back(run.first + t)
            if block.variant.pairs:
                sums.mend_scaled(block.corner(run, t), run.first + t)
            else:
                with k.when(~is_finite):
                    sums.mend(block.corner(run, t))
            if not along_rows:
                sums.store(block.corner(run, t))
        if along_rows:
            _TileSums.of(block, panel, ir.index(0)).store_planes(run)


class _TileSums(NamedTuple):
    """Where one tile's sums wait for the epilogue, as [result][column]."""

    block: TileBlock
    column: ir.Expr  # the panel's first, within the group
    buffer: ir.Buffer
    start: ir.Expr
    pitch: ir.Expr  # between rows of results

    @classmethod
    def of(cls, block: TileBlock, panel: ir.Expr, t: ir.Expr) -> "_TileSums":
        """For a result in planes, tile `t` lies beside the others of its run."""
        k = block.k
        tile = block.variant.tile
        *outer, last = block.variant.results
        column = panel * tile.width
        rows = math.prod(outer)
        if not block.variant.fusion.along_rows:
            own = k.allocate("sums", tile.scalar, rows * last * tile.width)
            return cls(block, column, own, ir.index(0), ir.index(last * tile.width))
        pitch = k.argument("sums_pitch")
        start = k.let("start", block.worker * rows * pitch + t * last * tile.width)
        return cls(block, column, k.buffer("sums", tile.scalar), start, pitch)

    def at(self, result: list[ir.Expr], lane: ir.Value) -> ir.Expr:
        variant = self.block.variant
        row = jobs.flatten(result[:-1], variant.results[:-1])
        return self.start + row * self.pitch + result[-1] * variant.tile.width + lane

    def load(self, result: list[ir.Expr], lane: ir.Value) -> ir.Expr:
        return ir.load(self.buffer, self.at(result, lane), self.block.variant.tile.lanes)

    def mask(self, lane: ir.Value) -> ir.Expr:
        variant = self.block.variant
        end = self.block.k.argument("out_channels")
        return lanes_below(self.column + lane, variant.tile.lanes, end, variant.ragged_panels)

    def transform_back(self, number: ir.Expr) -> ir.Expr:
        """Fills the sums from that tile of the block. Tells if all are finite, unless scaled."""
        k = self.block.k
        tile = self.block.variant.tile
        scaled = self.block.variant.pairs is not None
        check = k.mutable("check", ir.Const(0, tile.type))

        def read(point: list[ir.Expr], lane: ir.Expr) -> ir.Expr:
            products, plane = self.block.plane("products", point)
            sums = ir.load(products, plane + number * tile.width + lane, tile.lanes)
            return scaled_products.real_product(self.block, number, point, sums) if scaled else sums

        def write(result: list[ir.Expr], lane: ir.Expr, value: ir.Expr) -> None:
            if scaled:
                value *= scaled_products.column_scales(self.block, self.column + lane)
            value = k.let("y", value)
            k.store(self.buffer, self.at(result, lane), value)
            if not scaled:
                k.assign(check, check + value)

        matrices = [each.output for each in self.block.variant.filters]
        TileTransform(k, matrices, tile.type, tile.width).run(read, write, tile.width)
        return all_finite(check)

    def mend(self, corner: list[ir.Expr]) -> None:
        """It judges each vector of channels alone, so that the panel's width changes no bit."""
        k = self.block.k
        tile = self.block.variant.tile
        with k.loop("lane", tile.width, step=tile.lanes) as lane:
            check = k.mutable("check", ir.Const(0, tile.type))
            with k.loops("result", self.block.variant.results) as result:
                k.assign(check, ir.fma(self.load(result, lane), 0, check))
            with k.when(~all_finite(check)):
                self._sum_directly(corner, lane)

    def mend_scaled(self, corner: list[ir.Expr], number: ir.Expr) -> None:
        """As `mend`, by the error that the scales foretell. Only results within the array count."""
        k = self.block.k
        variant = self.block.variant
        lanes = range(0, variant.tile.width, variant.tile.lanes)
        squares = [k.mutable("squares", ir.Const(0, variant.tile.type)) for _ in lanes]
        counts = [k.let("count", count) for count in self._counts(corner, 1)]
        with k.loops("result", counts) as result:
            for lane, total in zip(lanes, squares, strict=True):
                y = k.let("y", self.load(result, lane))
                k.assign(total, ir.fma(y, y, total))
        real = ir.cast(math.prod(counts, start=ir.index(1)), variant.tile.scalar)
        to_whole_tile = k.let("to_whole_tile", math.prod(variant.results) / real)
        margins = k.allocate("margins", variant.tile.scalar, variant.tile.vectors)
        for i, (lane, total) in enumerate(zip(lanes, squares, strict=True)):
            whole = total * to_whole_tile
            k.store(
                margins, i, scaled_products.margin(self.block, number, self.column + lane, whole)
            )
        with k.loop("vector", variant.tile.vectors) as vector:
            margin = k.let("margin", ir.load(margins, vector))
            with k.when(~((margin >= 0) & (margin < math.inf))):
                self._sum_directly(corner, vector * variant.tile.lanes)

    def _sum_directly(self, corner: list[ir.Expr], lane: ir.Expr) -> None:
        """In the direct kernel's order, from the weights as they were given."""
        k = self.block.k
        variant = self.block.variant
        vector = variant.tile.type
        with k.loops("result", variant.results) as result:
            k.store(self.buffer, self.at(result, lane), ir.Const(0, vector))
        taps = [form.taps for form in variant.forms]
        with k.loops("tap", [*taps, k.argument("in_channels")]) as (*tap, c):
            position = [self.block.group, self.column + lane, c, *tap]
            at = ir.dot(position, variant.weights.strides(k))
            w = k.let("w", variant.weights.read(k, at, vector, lanes_mask=self.mask(lane)))
            with k.loops("result", variant.results) as result:
                parts = zip(result, variant.forms, tap, strict=True)
                element = [r * form.stride + t for r, form, t in parts]
                at, is_real = self.block.source(corner, element, c)
                x = variant.src.read(k, at, ir.Type(vector.scalar), inside=is_real)
                k.store(self.buffer, self.at(result, lane), ir.fma(x, w, self.load(result, lane)))

    def store(self, corner: list[ir.Expr]) -> None:
        k = self.block.k
        variant = self.block.variant
        channel = k.let("channel", self._channel)
        with k.group(ir.MASK_GROUP), k.loops("result", self._counts(corner, 1)) as result:
            spatial = [first + r for first, r in zip(corner[1:], result, strict=True)]
            for lane in range(0, variant.tile.width, variant.tile.lanes):
                offsets = variant.fusion.offsets(k, [corner[0], channel + lane, *spatial])
                variant.fusion.store(k, self.load(result, lane), offsets, self.mask(lane))

    def store_planes(self, run: TileRun) -> None:
        """The sums of the whole run that this tile begins."""
        k = self.block.k
        variant = self.block.variant
        *counts, length = self._counts(run.corner, run.length)
        left = k.argument("out_channels") - self.column
        columns = k.let("columns", ir.minimum(variant.tile.width, left))
        with k.loops("result", counts) as outer:
            result = [*outer, ir.index(0)]
            spatial = [first + r for first, r in zip(run.corner[1:], result, strict=True)]
            planes.store_row(
                k, variant.fusion, variant.tile, self.buffer, k.let("start", self.at(result, 0)),
                [run.corner[0], self._channel, *spatial], columns, k.let("length", length),
            )  # fmt: skip

    @property
    def _channel(self) -> ir.Expr:
        return self.block.group * self.block.k.argument("out_channels") + self.column

    def _counts(self, corner: list[ir.Expr], tiles: ir.Value) -> list[ir.Expr]:
        """How many results a run of so many tiles has along each axis, within the array."""
        *outer, last = self.block.variant.results
        extents = self.block.arguments("axis_dst")
        parts = zip([*outer, tiles * last], extents, corner[1:], strict=True)
        return [ir.minimum(size, extent - first) for size, extent, first in parts]
