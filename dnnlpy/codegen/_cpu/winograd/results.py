"""The last stage of a Winograd kernel: transforms each tile back, and runs the epilogue.

The transforms spread an infinity, a NaN or an outlier's rounding error over a whole tile. So such a
tile is summed again, directly. So is one whose scaled products have too large an error.
"""

import functools
import math
import operator
from typing import NamedTuple

from ....ir import _dsl as ir
from ..shared import jobs, planes
from ..shared.microkernel import LINE_BYTES
from . import scaled_products
from .direct_sum import sum_directly
from .outliers import Verdict
from .tile_transform import TileTransform, all_finite
from .tiles import TileBlock, TileRun

_S32 = ir.Type(ir.Scalar.S32)


def write_results(block: TileBlock, panel: ir.Expr) -> None:
    """From "products" to the result, in one panel of channels."""
    k = block.k
    along_rows = block.variant.fusion.along_rows
    with block.runs() as run:
        with k.loop("t", run.length) as t:
            sums = _TileSums.of(block, panel, t)
            corner = block.corner(run, t)
            number = run.first + t
            is_finite = sums.transform_back(number)
            sums.mend(corner, number, is_finite)
            if not along_rows:
                sums.store(corner, block.step_to_next(run, t))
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

    def keep(self, result: list[ir.Expr], lane: ir.Value, value: ir.Expr) -> None:
        self.block.k.store(self.buffer, self.at(result, lane), value)

    def transform_back(self, number: ir.Expr) -> ir.Expr:
        """Fills the sums from that tile of the block.

        Unless scaled, returns whether all are finite.
        """
        k = self.block.k
        tile = self.block.variant.tile
        scaled = self.block.variant.pairs is not None
        check = k.mutable("check", ir.Const(0, tile.type))

        def read(point: list[ir.Expr], lane: ir.Expr) -> ir.Expr:
            products, start = self.block.products(number, self.block.number_of(point))
            sums = ir.load(products, start + lane, tile.lanes)
            return scaled_products.real_product(self.block, number, point, sums) if scaled else sums

        def write(result: list[ir.Expr], lane: ir.Expr, value: ir.Expr) -> None:
            if scaled:
                value *= scaled_products.column_scales(self.block, self.column + lane)
            value = k.let("y", value)
            self.keep(result, lane, value)
            if not scaled:
                k.assign(check, check + value)

        matrices = [each.output for each in self.block.variant.filters]
        TileTransform(k, matrices, tile.type, tile.width).run(read, write, tile.width)
        return all_finite(check)

    def mend(self, corner: list[ir.Expr], number: ir.Expr, is_finite: ir.Expr) -> None:
        """Replaces the sums that cannot be trusted.

        Each vector of channels is judged alone, so the result does not depend on the panel's width.
        """
        k = self.block.k
        variant = self.block.variant
        vectors = variant.tile.vectors
        verdict = Verdict(self.block, number)
        with k.when(verdict.has_zero_windows):
            self._clear_zero_windows(corner, verdict)
        with k.when(ir.TRUE if variant.pairs else verdict.is_spoiled | ~is_finite):
            failures = self._too_noisy(corner, number) if variant.pairs else self._not_finite()
            failures = [k.let("fails", each | verdict.is_spoiled) for each in failures]
            with k.when(functools.reduce(operator.or_, failures)):
                is_wanted = k.allocate("is_wanted", _S32.scalar, vectors)
                for i, fails in enumerate(failures):
                    k.store(is_wanted, i, ir.select(fails, ir.Const(1, _S32), 0))
                sum_directly(self.block, corner, self.column, is_wanted, self.keep)

    def _clear_zero_windows(self, corner: list[ir.Expr], verdict: Verdict) -> None:
        """Sets the sum `y` of each all-zero window to `y - y`, which keeps a NaN visible."""
        k = self.block.k
        with k.loops("row", self.block.results_within(corner)[:-1]) as row:
            zeros = k.let("zeros", verdict.zero_windows(row))
            for i in range(self.block.variant.results[-1]):
                result = [*row, ir.index(i)]
                factor = k.let("factor", ir.cast(ir.minimum(zeros & 1 << i, 1), ir.Scalar.F32))
                for lane in self._lanes:
                    y = k.let("y", self.load(result, lane))
                    self.keep(result, lane, ir.fma(y, -factor, y))

    def _not_finite(self) -> list[ir.Expr]:
        """For each vector of channels, whether it has a sum that is not finite."""
        k = self.block.k
        checks = [
            k.mutable("check", ir.Const(0, self.block.variant.tile.type)) for _ in self._lanes
        ]
        with k.loops("result", self.block.variant.results) as result:
            for lane, check in zip(self._lanes, checks, strict=True):
                k.assign(check, ir.fma(self.load(result, lane), 0, check))
        return [~all_finite(check) for check in checks]

    def _too_noisy(self, corner: list[ir.Expr], number: ir.Expr) -> list[ir.Expr]:
        """For each vector, whether the scales foretell too large an error within the array."""
        k = self.block.k
        variant = self.block.variant
        squares = [k.mutable("squares", ir.Const(0, variant.tile.type)) for _ in self._lanes]
        counts = [k.let("count", count) for count in self.block.results_within(corner)]
        with k.loops("result", counts) as result:
            for lane, total in zip(self._lanes, squares, strict=True):
                y = k.let("y", self.load(result, lane))
                k.assign(total, ir.fma(y, y, total))
        real = ir.cast(math.prod(counts, start=ir.index(1)), variant.tile.scalar)
        to_whole_tile = k.let("to_whole_tile", math.prod(variant.results) / real)
        failures = []
        for lane, total in zip(self._lanes, squares, strict=True):
            whole = total * to_whole_tile
            margin = scaled_products.margin(self.block, number, self.column + lane, whole)
            margin = k.let("margin", margin)
            failures.append(~((margin >= 0) & (margin < math.inf)))
        return failures

    def store(self, corner: list[ir.Expr], to_next: list[ir.Expr]) -> None:
        """It also prefetches for the next tile, which lies so many results away."""
        k = self.block.k
        fusion = self.block.variant.fusion
        channel = k.let("channel", self._channel)
        counts = self.block.results_within(corner)
        distances = fusion.offsets(k, [to_next[0], 0, *to_next[1:]])
        streams = [a for a in fusion.tensors if a.name in fusion.varying and a.strides[1] == 1]
        ahead = [k.let("ahead", distances[access.name]) for access in streams]
        with k.group(ir.MASK_GROUP), k.loops("result", counts) as result:
            spatial = self.block.stepped(corner[1:], result)
            for lane in self._lanes:
                offsets = fusion.offsets(k, [corner[0], channel + lane, *spatial])
                for access, distance in zip(streams, ahead, strict=True):
                    if lane * access.scalar.size % LINE_BYTES == 0:
                        at = offsets[access.name] + distance
                        k.run("dn_prefetch", ir.address(access.bind(k)[0], at))
                mask = self.block.column_mask(self.column + lane)
                fusion.store(k, self.load(result, lane), offsets, mask)

    def store_planes(self, run: TileRun) -> None:
        """The sums of the whole run that this tile begins."""
        k = self.block.k
        variant = self.block.variant
        *counts, length = self.block.results_within(run.corner, run.length)
        left = k.argument("out_channels") - self.column
        columns = k.let("columns", ir.minimum(variant.tile.width, left))
        with k.loops("result", counts) as outer:
            result = [*outer, ir.index(0)]
            spatial = self.block.stepped(run.corner[1:], result)
            planes.store_row(
                k, variant.fusion, variant.tile, self.buffer, k.let("start", self.at(result, 0)),
                [run.corner[0], self._channel, *spatial], columns, k.let("length", length),
                self.block.dilations[-1] if variant.dilated else 1,
            )  # fmt: skip

    @property
    def _channel(self) -> ir.Expr:
        return self.block.group * self.block.k.argument("out_channels") + self.column

    @property
    def _lanes(self) -> range:
        """Where each of the panel's vectors starts."""
        tile = self.block.variant.tile
        return range(0, tile.width, tile.lanes)
