"""Stages a source that keeps each channel in a plane, by transposing squares of it.

Short rows would leave most of each square empty. So where rows follow each other in memory, they
are read as one *run*. The padding is written first, and then the runs.
"""

from collections.abc import Sequence
from typing import NamedTuple

from ....ir import _dsl as ir
from .pixel_stager import PatchAxis, PixelStager
from .source import lanes_below
from .transpose import transposed
from .walk import real_span

_LONGEST_JOINED = 64  # pixels in a row


class _Run(NamedTuple):
    """`length` pixels of the source. Of each `period` pixels, the patch holds the first `kept`."""

    length: ir.Expr
    period: ir.Expr
    kept: ir.Expr
    stride: ir.Expr  # between pixels in the source
    pitch: ir.Expr  # between pixels in the patch
    gap: ir.Expr  # what the patch skips after each period


class PlaneStager(PixelStager):
    def copy(self, outer: Sequence[PatchAxis], row: PatchAxis) -> None:
        k = self.k
        walk = row.walk
        count = k.let("count", ir.select(row.unfolded, walk.length, row.window))
        step = k.let("step", ir.select(row.unfolded, walk.src_step, 1))
        pitch = k.let("pitch", ir.select(row.unfolded, row.result_pitch, row.pitch))
        taps = k.let("taps", ir.select(row.unfolded, walk.taps, 1))
        self._pad(outer, row, count, step, pitch, taps)
        blocks = k.let("blocks", ir.ceil_div(self._end, self.lanes))
        with k.loop("block", blocks) as block, k.loop("t", taps) as t:
            c = k.let("c", (blocks - 1 - block) * self.lanes)  # `_stored_end` says why backwards
            left = k.let("left", walk.src + t * walk.tap_step)
            begin, end = real_span(k, left, step, count, walk.src_extent)
            kept = k.let("kept", end - begin)
            run = _Run(kept, kept + 1, kept, k.let("stride", step * row.stride), pitch, ir.index(0))
            axes, run, skipped = self._joined(outer, row, run)
            first = k.let("first", (left + begin * step) * row.stride)
            first_to = k.let("first_to", skipped + t * row.pitch + begin * pitch)
            stored_end = self._stored_end(taps)
            with self._places(axes) as (at, to, inside), k.when(inside):
                self._copy_run(run, at + first, to + first_to, c, stored_end)

    def _pad(
        self, outer: Sequence[PatchAxis], row: PatchAxis, count: ir.Expr, step: ir.Expr,
        pitch: ir.Expr, taps: ir.Expr,
    ) -> None:  # fmt: skip
        """Writes every pixel that is padding, in order. It may spoil the others."""
        k = self.k
        walk = row.walk
        begin, _ = real_span(k, walk.src, step, count, walk.src_extent)
        _, end = real_span(k, walk.src + (taps - 1) * walk.tap_step, step, count, walk.src_extent)
        with self._places(outer) as (at, to, inside):
            real = k.let("real", ir.select(inside, ir.maximum(end - begin, 0), 0))
            with k.loop("i", count - real) as i, k.loop("t", taps) as t, k.group(ir.MASK_GROUP):
                j = k.let("j", ir.select(i < begin, i, i + real))
                x = walk.src + j * step + t * walk.tap_step
                (x,), is_real = self.source.locate(k, [x], [walk.src_extent])
                is_read = inside & is_real if self.source.is_extended else ir.FALSE
                self.stage_pixel(at + x * row.stride, to + j * pitch + t * row.pitch, is_read)

    def _joined(
        self, outer: Sequence[PatchAxis], row: PatchAxis, run: _Run
    ) -> tuple[list[PatchAxis], _Run, ir.Value]:
        """Makes one run of a plane's real rows, if that pays.

        Gives the axes that are left to loop over, the run, and how much of the patch precedes it.
        """
        k = self.k
        *others, column = outer
        if not others or self.source.is_extended:
            return list(outer), run, 0
        width = row.walk.src_extent
        joins = ~row.unfolded & ~column.unfolded & ir.equal(column.stride, width * row.stride)
        joins = k.let("joins", joins & (width <= _LONGEST_JOINED) & (2 * run.kept > width))
        top, bottom = real_span(k, column.walk.src, 1, column.window, column.walk.src_extent)
        top = k.let("top", ir.select(joins, top, 0))
        column = column._replace(
            walk=column.walk._replace(src=column.walk.src + top),
            window=k.let("window", ir.select(joins, ir.minimum(bottom - top, 1), column.window)),
        )
        run = run._replace(
            length=k.let("length", run.kept + ir.select(joins, (bottom - top - 1) * width, 0)),
            period=k.let("period", ir.select(joins, width, run.period)),
            gap=k.let("gap", column.pitch - width * run.pitch),
        )
        return [*others, column], run, top * column.pitch

    def _stored_end(self, taps: ir.Expr) -> ir.Expr:
        """The channel from which on no lane may be stored.

        Masked stores are slow, so where it can, a pixel's last vector spills zeros into the next
        pixels. Those are padding, or are written later.
        """
        # An odd number of halves is followed by a 0, which fills the last pair.
        padding = self.channels % 2 if self.patch.scalar is ir.Scalar.BF16 else 0
        end = self.channels + padding if self.filled is None else self.filled
        if self.source.is_extended or self.source.zero_point or self.patch.scalar is ir.Scalar.U8:
            return end
        return self.k.let("stored_end", ir.select(taps > 1, end, end + self.lanes))

    def _copy_run(
        self, run: _Run, at: ir.Expr, to: ir.Expr, c: ir.Expr, stored_end: ir.Expr
    ) -> None:
        """For a vector of channels from `c` on."""
        k = self.k
        lanes = self.lanes
        square = k.allocate("square", self.source.access.scalar, lanes * lanes)
        channel = k.let("channel", self.first_channel + c)
        at = k.let("at", at + channel * self.source.strides(k)[1])
        to = k.mutable("to", to + c)
        x = k.mutable("x", 0)

        def put(place: ir.Expr, stored: ir.Expr, mask: ir.Expr) -> None:
            own = lanes_below(c, lanes, self.channels, self.ragged or self.filled is not None)
            self._put(place, self.source.real(k, stored, self._type, channel, own, ir.TRUE), mask)

        def advance(pixels: int) -> None:
            wraps = k.let("wraps", ir.equal(x + pixels, run.period))
            k.assign(to, to + pixels * run.pitch + ir.select(wraps, run.gap, 0))
            k.assign(x, ir.select(wraps, 0, x + pixels))

        is_short = self.part_size is None and self.source.zero_point is None  # to write out
        with k.loop("j", run.length, step=lanes) as j, k.group(ir.MASK_GROUP):
            lines = self._lines(square, at + j * run.stride, run.stride, run.length - j, c)
            pixels = transposed(k, lines)
            is_whole = (x + lanes <= run.kept) & (c + lanes <= stored_end)
            with k.when(is_whole if is_short else ir.FALSE):
                for i, pixel in enumerate(pixels):
                    put(to + i * run.pitch, pixel, ir.TRUE)
                advance(lanes)
            with k.otherwise():
                for i, pixel in enumerate(pixels):
                    k.store(square, i * lanes, pixel)
                with k.loop("i", ir.minimum(lanes, run.length - j)) as number:
                    with k.when(x < run.kept):
                        mask = lanes_below(c, lanes, stored_end, self.ragged)
                        put(to, ir.load(square, number * lanes, lanes), mask)
                    advance(1)

    def _lines(
        self, square: ir.Buffer, at: ir.Expr, stride: ir.Expr, count: ir.Expr, c: ir.Expr
    ) -> list[ir.Var]:
        """A vector from each of the planes from `c` on. Past `count` pixels they are 0."""
        k = self.k
        lanes = self.lanes
        buffer, (_, plane_stride, *_) = self.source.access.bind(k)
        at = k.let("at", at)
        is_ragged = self.ragged or self.filled is not None
        planes = k.let("planes", ir.minimum(lanes, self.channels - c) if is_ragged else lanes)
        zero = ir.Const(0, ir.Type(buffer.scalar, lanes))
        lines = [k.mutable("line", zero) for _ in range(lanes)]
        with k.when(ir.equal(stride, 1) & (count >= lanes)):
            for i, line in enumerate(lines):
                k.assign(line, ir.load(buffer, at + i * plane_stride, lanes, mask=planes > i))
        with k.otherwise():
            with k.loop("plane", planes) as plane:
                real = lanes_below(0, lanes, count)
                stored = self.source.load(k, at + plane * plane_stride, lanes, stride, real)
                k.store(square, plane * lanes, stored)
            for i, line in enumerate(lines):
                k.assign(line, ir.load(square, i * lanes, lanes, mask=planes > i))
        return lines
