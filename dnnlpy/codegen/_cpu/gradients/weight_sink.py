"""Stores a block of a weight gradient.

A kernel's sums have a row for each pair of an input channel and a tap, and their lanes run along
the output channels. In the result it is the rows that lie together, so squares are transposed.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

from ...._problems.tensor import Tensor
from ....ir import _dsl as ir
from ..._epilogue import Access
from ..shared import jobs
from ..shared.transpose import transposed


def order_values(dst: Tensor) -> dict[str, int]:
    """The argument that puts a block's rows in the order in which they lie in `dst`."""
    channel, *taps = map(abs, dst.strides[3:])
    return {"channels_first": int(channel > max(taps))}


class WeightSink:
    """For `channels` by `taps` rows from `corner` on, which is a place in "dst".

    The axes of "dst" are (slices, groups, out_channels, in_channels, *kernel).
    """

    def __init__(
        self, k: ir.Builder, dst: Access, corner: Sequence[ir.Value], channels: ir.Expr,
        taps: Sequence[ir.Value], capacity: int,
    ) -> None:  # fmt: skip
        self.k = k
        self.dst, strides = dst.bind(k)
        self.column_stride = strides[2]
        self.channels = channels
        self.taps = taps
        all_taps = k.let("taps", math.prod(taps))
        self.rows = k.let("rows", channels * all_taps)
        channels_first = ir.unequal(k.argument("channels_first"), 0)
        self.channel_step = k.let("channel_step", ir.select(channels_first, all_taps, 1))
        self.tap_step = k.let("tap_step", ir.select(channels_first, 1, channels))
        self.places = k.allocate("places", ir.Scalar.S64, capacity)  # each row's, in "dst"
        start = k.let("start", ir.dot(corner, strides))
        with self.each_row() as (row, channel, tap):
            k.store(self.places, row, start + ir.dot([channel, *tap], strides[3:]))

    def row(self, channel: ir.Expr, tap: Sequence[ir.Expr]) -> ir.Expr:
        return channel * self.channel_step + jobs.flatten(tap, self.taps) * self.tap_step

    @contextmanager
    def each_row(self) -> Iterator[tuple[ir.Expr, ir.Expr, list[ir.Expr]]]:
        """Gives a row's number, and its channel and tap within the block."""
        with self.k.loops("tap", [*self.taps, self.channels]) as (*tap, channel):
            yield self.k.let("row", self.row(channel, tap)), channel, tap

    def store(
        self, column: ir.Expr, count: ir.Expr, lanes: int, read: Callable[[ir.Expr], ir.Expr]
    ) -> None:
        """Stores `count` columns from the block's `column` on. `read` gives a row's vector."""
        k = self.k
        left = k.let("left", column * self.column_stride)
        with k.loop("square", self.rows, step=lanes) as square:
            # The last square overlaps the one before it, so that it is whole.
            first = k.let("first", ir.maximum(ir.minimum(square, self.rows - lanes), 0))
            with k.when(self._is_run(first, lanes)):
                at = k.let("at", left + ir.load(self.places, first))
                for i, line in enumerate(transposed(k, [read(first + r) for r in range(lanes)])):
                    value = ir.cast(line, self.dst.scalar)
                    k.store(self.dst, at + i * self.column_stride, value, mask=i < count)
            with (
                k.otherwise(),
                k.loop("row", ir.minimum(square + lanes, self.rows), start=square) as row,
            ):
                value = ir.cast(read(row), self.dst.scalar)
                mask = ir.ramp(ir.index(0), lanes) < count
                k.store(self.dst, left + ir.load(self.places, row), value, self.column_stride, mask)

    def _is_run(self, first: ir.Expr, lanes: int) -> ir.Expr:
        """Whether that many rows exist from `first` on, and are adjacent in "dst"."""
        is_whole = self.rows >= lanes
        places = self.k.let("places", ir.load(self.places, first, lanes, mask=is_whole))
        adjacent = ir.equal(places, ir.ramp(ir.shuffle(places, 0), lanes))
        return is_whole & ir.call("all", adjacent, returns=ir.TRUE.type)
