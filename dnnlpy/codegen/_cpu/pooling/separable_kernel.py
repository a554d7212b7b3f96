"""The kernel of pooling in two passes, which reads the source in whole vectors in either layout.

The first pass reduces each column of the source under a row of results, and leaves those in a
buffer, padding included. The second reduces neighbouring columns. Lanes run along the channels if
those lie together, and otherwise along the rows.
"""

import functools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from ....ir import _dsl as ir
from ..._epilogue import Fusion
from ..._recipe import kernel_writer
from ..shared import jobs, rows
from ..shared.rows import Interval
from ..shared.source import Source, lanes_below
from ..shared.walk import real_span
from .windows import PoolAxis, Reducer

MAX_TAPS = 2**24  # of a window; float32 counts so many exactly
_VECTORS = 4  # that share a loop over the taps


class SeparableVariant(NamedTuple):
    reducer: Reducer
    count_padding: bool
    rank: int
    dilated: bool
    padded: bool  # some window reaches beyond the source
    stride: int | None  # along the rows, if the lanes run along those and it is 1 or 2
    src: Source
    fusion: Fusion


@kernel_writer
def kernel(variant: SeparableVariant) -> ir.Kernel:
    k = ir.Builder("separable_pool")
    worker = jobs.worker(k)
    start = k.let("start", worker * k.argument("columns_size"))
    with jobs.each_job(k, worker) as job:
        batch, channels, *outer, across = rows.box_of_job(k, variant.rank + 2, job)
        passes = _Passes(k, variant, [batch, channels, *outer, across], start)
        if variant.fusion.along_rows:
            # A load that straddles two recent stores waits for them, so all rows are stored first.
            for run in (passes.reduce_columns, passes.reduce_along_row):
                row = k.mutable("row", start)
                with rows.each_position(k, [batch, channels, *outer]) as position:
                    run(position, k.let("row", row))
                    k.assign(row, row + k.argument("pitch"))
        else:
            count = k.let("channels", channels.end - channels.start)
            with rows.each_position(k, [batch, *outer]) as (n, *spatial):
                position = [n, channels.start, *spatial]
                passes.reduce_columns(position, start, count)
                passes.reduce_pixels(position, start, count)
    return jobs.finish(k, variant.reducer.type.lanes, reserved_regs=6)


class _Passes:
    """For one box of results. A `position` gives a row of it, on all axes but the last."""

    def __init__(
        self, k: ir.Builder, variant: SeparableVariant, box: list[Interval], start: ir.Expr
    ) -> None:
        self.k = k
        self.variant = variant
        self.reducer = variant.reducer
        self.lanes = variant.reducer.type.lanes
        self.buffer = k.buffer("columns", variant.reducer.type.scalar)
        *self.outer, last = (PoolAxis.of(k, i + 1, variant.dilated) for i in range(variant.rank))
        self.last = last = last._replace(stride=ir.index(variant.stride or last.stride))
        across = box[-1]
        self.left = across.start
        self.width = k.let("width", across.end - across.start)
        self.first = k.let("first", last.origin(self.left))  # column of the source
        span = (last.kernel - 1) * last.dilation + 1
        self.columns = k.let("columns", (self.width - 1) * last.stride + span)
        self.real: tuple[ir.Expr, ir.Expr] = ir.index(0), self.columns
        self.counts = k.let("counts", start + k.argument("counts_start"))
        if variant.padded:
            self.real = real_span(k, self.first, 1, self.columns, last.real_end)
            if self.reducer.is_sum:
                self._count_taps()
        corner = [each.end - 1 for each in box]
        self.dst_end = k.let("dst_end", variant.fusion.offsets(k, corner)["dst"] + 1)

    def reduce_columns(self, position: list[ir.Expr], row: ir.Expr, pixel: ir.Value = 1) -> None:
        """Vectors are stored whole and in order, so what spills past a run is overwritten."""
        k, src = self.k, self.variant.src
        n, c, *windows = position
        strides = src.strides(k)
        pairs = list(zip(self.outer, windows, strict=True))
        ranges = [self._real_taps(axis, at) for axis, at in pairs]
        extents = [axis.extent for axis in self.outer]

        def offset(taps: Sequence[ir.Value], column: ir.Expr) -> ir.Expr:
            places = [a.origin(at) + t * a.dilation for (a, at), t in zip(pairs, taps, strict=True)]
            return ir.dot([n, c, *src.locate(k, places, extents)[0], column], strides)

        def read(
            column: ir.Expr, x: ir.Expr, vectors: int, mask: ir.Expr, taps: list[ir.Expr]
        ) -> Iterator[ir.Expr]:
            at = k.let("at", offset(taps, column) + x)
            for v in range(vectors):
                yield src.read(k, at + v * self.lanes, self.reducer.type, lanes_mask=mask)

        def reduce(column: ir.Expr, to: ir.Expr, length: ir.Value) -> None:
            room = ir.index(0)
            if not src.is_extended:  # lanes past the run do no harm, if they lie within the array
                room = k.argument("src_end") - offset([end - 1 for _, end in ranges], column)
            for x, vectors, mask in self._each_vector(ir.index(length), room):
                under = functools.partial(read, column, x, vectors, mask)
                for v, value in enumerate(self.reducer.reduce(k, vectors, ranges, under)):
                    k.store(self.buffer, row + to * pixel + x + v * self.lanes, value)

        def pad(begin: ir.Value, end: ir.Expr) -> None:
            if not self.variant.padded:
                return
            if src.is_extended:
                last = self.last
                stop = k.let("stop", ir.minimum(end, last.extent + last.after - self.first))
                with k.loop("column", stop, start=begin) as i:
                    (column,), _ = src.locate(k, [self.first + i], [last.extent])
                    reduce(column, i, pixel)
                begin = ir.maximum(begin, stop)
            with k.loop("x", end * pixel, start=begin * pixel, step=self.lanes) as x:
                k.store(self.buffer, row + x, ir.Const(self.reducer.neutral, self.reducer.type))

        begin, end = self.real
        pad(0, begin)
        if self.variant.fusion.along_rows:
            reduce(self.first + begin, begin, end - begin)
        else:  # pixels with no gaps between them are one run
            together = k.let("together", ir.select(ir.equal(strides[-1], pixel), end - begin, 1))
            with k.loop("column", end, start=begin, step=ir.maximum(together, 1)) as i:
                reduce(self.first + i, i, together * pixel)
        pad(end, self.columns)

    def reduce_along_row(self, position: list[ir.Expr], row: ir.Expr) -> None:
        stride = self.last.stride
        taps = self._column_taps(position)

        def load(at: ir.Expr) -> ir.Expr:
            if self.variant.stride != 2:
                return ir.load(self.buffer, at, self.lanes, stride)
            halves = (ir.load(self.buffer, at + i, self.lanes) for i in (0, self.lanes))
            return ir.call("dn_pick", *halves, *map(ir.index, range(0, 2 * self.lanes, 2)))

        # The next rows of the box overwrite what a whole vector spills, if they follow this one.
        start = self.variant.fusion.offsets(self.k, [*position, self.left])["dst"]
        room = (self.dst_end - start) * self.k.argument("may_spill")
        for x, vectors, mask in self._each_vector(self.width, room, bool(self.variant.stride)):
            places = [x + v * self.lanes for v in range(vectors)]
            totals = self._reduce_across([row + each * stride for each in places], 1, load)
            for place, total in zip(places, totals, strict=True):
                counts = self._row_taps(place, self.lanes) * taps
                self._store(total, counts, [*position, self.left + place], mask)

    def reduce_pixels(self, position: list[ir.Expr], row: ir.Expr, channels: ir.Expr) -> None:
        k = self.k
        n, first, *outer = position
        taps = self._column_taps(position)
        with k.loop("x", self.width) as x:
            pixel = k.let("pixel", row + x * self.last.stride * channels)
            count = k.let("count", self._row_taps(x, 1) * taps)
            for c, vectors, mask in self._each_vector(channels, ir.index(0)):
                places = [c + v * self.lanes for v in range(vectors)]
                totals = self._reduce_across(
                    [pixel + each for each in places],
                    channels,
                    lambda at: ir.load(self.buffer, at, self.lanes),
                )
                for place, total in zip(places, totals, strict=True):
                    self._store(total, count, [n, first + place, *outer, self.left + x], mask)

    def _reduce_across(
        self, starts: list[ir.Expr], pixel: ir.Value, load: Callable[[ir.Expr], ir.Expr]
    ) -> list[ir.Expr]:
        step = self.last.dilation * pixel
        return self.reducer.reduce(
            self.k,
            len(starts),
            [(0, self.last.kernel)],
            lambda taps: (load(start + taps[0] * step) for start in starts),
        )

    def _each_vector(
        self, length: ir.Expr, room: ir.Expr, grouped: bool = True
    ) -> Iterator[tuple[ir.Expr, int, ir.Expr]]:
        """Writes the caller's body for groups of vectors, for single ones, and with a mask.

        The mask is needed only if the last vector would pass `room` elements.
        """
        k, lanes = self.k, self.lanes
        groups = k.let("groups", length & -(_VECTORS * lanes) if grouped else 0)
        with k.loop("x", groups, step=_VECTORS * lanes) as x:
            yield x, _VECTORS, ir.TRUE
        rounded = k.let("rounded", (length + lanes - 1) & -lanes)
        whole = k.let("whole", ir.select(rounded <= room, rounded, length & -lanes))
        with k.loop("x", whole, groups, lanes) as x:
            yield x, 1, ir.TRUE
        with k.when(whole < length):
            yield whole, 1, lanes_below(whole, lanes, length)

    def _real_taps(self, axis: PoolAxis, window: ir.Expr) -> tuple[ir.Expr, ir.Expr]:
        if not self.variant.padded:
            return ir.index(0), axis.kernel
        begin, end = axis.real_taps(window, self.variant.src.is_extended)
        return self.k.let("begin", begin), self.k.let("end", end)

    def _count_taps(self) -> None:
        """Notes each window's divisor along the last axis. Only those at the ends fall short."""
        k, last = self.k, self.last
        with k.loop("x", self.width, step=self.lanes) as x:
            k.store(
                self.buffer, self.counts + x, ir.broadcast(self._number(last.kernel), self.lanes)
            )
        for end, step in ((ir.index(0), 1), (self.width - 1, -1)):
            at = k.mutable("x", end)
            count = k.mutable("count", 0)
            with k.repeat_while((at >= 0) & (at < self.width) & (count < last.kernel)):
                k.assign(count, last.divisor(self.left + at, self.variant.count_padding))
                k.store(self.buffer, self.counts + at, self._number(count))
                k.assign(at, at + step)

    def _row_taps(self, x: ir.Expr, lanes: int) -> ir.Expr:
        if self.variant.padded:
            return ir.load(self.buffer, self.counts + x, lanes)
        return self._number(self.last.kernel)

    def _column_taps(self, position: list[ir.Expr]) -> ir.Expr:
        counts = (
            axis.divisor(at, self.variant.count_padding) if self.variant.padded else axis.kernel
            for axis, at in zip(self.outer, position[2:], strict=True)
        )
        return self.k.let("taps", self._number(ir.index(math.prod(counts))))

    def _number(self, count: ir.Expr) -> ir.Expr:
        """In the type of the sums. To convert 64 bits, the compiler would call a function."""
        bounded = ir.minimum(ir.maximum(count, 0), MAX_TAPS)
        return ir.cast(ir.cast(bounded, ir.Scalar.S32), self.buffer.scalar)

    def _store(self, total: ir.Expr, count: ir.Expr, place: list[ir.Expr], mask: ir.Expr) -> None:
        k, fusion, quotient = self.k, self.variant.fusion, self.reducer.quotient
        if self.reducer.is_sum:
            divisor = k.let("divisor", ir.cast(count, quotient))
            total = ir.cast(total, quotient) / ir.select(divisor > 1, divisor, 1)
        fusion.store(k, total, fusion.offsets(k, place), mask)
