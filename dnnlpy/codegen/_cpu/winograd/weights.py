"""Transforms a Winograd convolution's weights: in a launch of their own, or inside its kernel.

Transformed weights are several times the size of the given ones. Where they serve only one call
and would not fit the cache, each job transforms a chunk of channels just before it uses them.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

from ...._problems.tensor import Tensor
from ....ir import _dsl as ir
from ..._bilinear import Form, minimal_filter
from ..._recipe import kernel_writer
from ..shared import jobs
from ..shared.microkernel import Tile
from ..shared.pack import PACKED
from ..shared.source import Source, lanes_below
from ..shared.transpose import transposed
from .tile_transform import TileTransform

CHUNK = 64  # input channels that are transformed at a time

_Writer = Callable[[ir.Expr, ir.Expr, ir.Expr, ir.Expr], None]  # a point, channel, column, value


class _WeightChunk(NamedTuple):
    start: ir.Expr
    columns: ir.Expr  # from its first to the group's last
    channels: ir.Expr
    ahead: ir.Expr  # the distance to the next chunk, whose short runs the hardware cannot foresee


class WeightTransform(NamedTuple):
    """`run` is the axis of "weights" that is dense: "columns", "channels", "taps" or "none".

    Lanes run along the columns, so a run of channels or of taps is transposed on the way in.
    A run of taps goes on through the channels, as in plain weights.
    """

    forms: tuple[Form, ...]
    tile: Tile
    weights: Source
    run: str
    ragged: bool

    @staticmethod
    def run_of(weights: Tensor) -> str:
        _, column, channel, *steps = weights.strides
        taps = weights._replace(shape=weights.shape[3:], strides=tuple(steps))
        low, high = taps.span
        if column == 1 or channel == 1:
            return "columns" if column == 1 else "channels"
        is_dense = high - low == taps.size * taps.dtype.itemsize and not taps.overlaps_itself()
        return "taps" if is_dense and channel == taps.size else "none"

    @property
    def taps(self) -> list[int]:
        return [form.taps for form in self.forms]

    @property
    def points(self) -> list[int]:
        return [len(minimal_filter(*form).weights) for form in self.forms]

    def apply(self, k: ir.Builder, corner: list[ir.Expr], count: ir.Expr, write: _Writer) -> None:
        """One panel's width by `count` channels, from the (group, column, channel) `corner` on."""
        strides = self.weights.strides(k)
        is_last = corner[2] + CHUNK >= k.argument("in_channels")
        chunk = _WeightChunk(
            k.let("start", ir.dot(corner, strides[:3])),
            k.let("columns", k.argument("out_channels") - corner[1]),
            count,
            k.let("ahead", ir.select(is_last, 0, CHUNK * strides[2])),
        )
        (self._by_squares if self.run in ("channels", "taps") else self._in_place)(k, chunk, write)

    def _in_place(self, k: ir.Builder, chunk: _WeightChunk, write: _Writer) -> None:
        tile = self.tile
        buffer, strides = self.weights.access.bind(k)
        start, columns, count, ahead = chunk
        with k.loop("channel", count) as channel:

            def read(tap: list[ir.Expr], lane: ir.Expr) -> ir.Expr:
                at = k.let("at", start + ir.dot([lane, channel, *tap], strides[1:]))
                k.run("dn_prefetch_far", ir.address(buffer, at + ahead))
                mask = lanes_below(lane, tile.lanes, columns, self.ragged)
                return self.weights.read(k, at, tile.type, lanes_mask=mask)

            self._transform(k, tile.width).run(
                read,
                lambda point, lane, x: write(jobs.flatten(point, self.points), channel, lane, x),
                tile.width,
            )

    def _transform(self, k: ir.Builder, width: int) -> TileTransform:
        matrices = [minimal_filter(*form).weights for form in self.forms]
        return TileTransform(k, matrices, self.tile.type, width)

    def _by_squares(self, k: ir.Builder, chunk: _WeightChunk, write: _Writer) -> None:
        """Stages a vector of columns by as many channels, each tap's columns side by side."""
        tile = self.tile
        lanes = tile.lanes
        start, columns, count, ahead = chunk
        buffer, (_, column_stride, channel_stride, *tap_strides) = self.weights.access.bind(k)
        taps = math.prod(self.taps)
        staged = k.allocate("staged", tile.scalar, taps * lanes * lanes)
        # A run of taps is staged in the order of memory, in which they may run backwards.
        lowest = ir.dot([n - 1 for n in self.taps], [ir.minimum(s, 0) for s in tap_strides])
        with k.loop("c", count, step=lanes) as c, k.loop("lane", tile.width, step=lanes) as lane:
            corner = k.let("corner", start + lane * column_stride + c * channel_stride)
            channels = k.let("channels", ir.minimum(count - c, lanes))

            def square(at: ir.Expr, length: ir.Value) -> list[ir.Expr]:
                lines = []
                for i in range(lanes):
                    is_real = lane + i < columns if self.ragged else ir.TRUE
                    mask = lanes_below(0, lanes, ir.index(length)) & is_real
                    line = ir.load(buffer, at + i * column_stride, lanes, mask=mask)
                    k.run("dn_prefetch_far", ir.address(buffer, at + i * column_stride + ahead))
                    lines.append(ir.cast(line, tile.scalar))
                return transposed(k, lines)

            if self.run == "channels":
                with k.loops("tap", self.taps) as tap:
                    at = k.let("at", corner + ir.dot(tap, tap_strides))
                    for i, line in enumerate(square(at, channels)):
                        k.store(staged, (jobs.flatten(tap, self.taps) * lanes + i) * lanes, line)
            else:
                with k.loop("t", channels * taps, step=lanes) as t:
                    at = k.let("at", corner + lowest + t)
                    for i, line in enumerate(square(at, channels * taps - t)):
                        k.store(staged, (t + i) * lanes, line)

            def read(tap: list[ir.Expr], word: ir.Expr) -> ir.Expr:
                if self.run == "taps":
                    at = word * taps + (ir.dot(tap, tap_strides) - lowest) * lanes
                else:
                    at = jobs.flatten(tap, self.taps) * (lanes * lanes) + word
                return ir.load(staged, at, lanes)

            def keep(point: list[ir.Expr], word: ir.Expr, value: ir.Expr) -> None:
                write(jobs.flatten(point, self.points), c + word // lanes, lane, value)

            self._transform(k, lanes * lanes).run(read, keep, channels * lanes)


@kernel_writer
def packer(transform: WeightTransform) -> ir.Kernel:
    """Packs to [group][panel][point][channel][column]. A spare channel staggers the points."""
    k = ir.Builder("winograd_weights")
    tile = transform.tile
    packed = k.buffer(PACKED, tile.scalar)
    channels = k.argument("in_channels")
    with jobs.each_job(k, jobs.worker(k)) as job:
        number, chunk = jobs.unflatten(k, job, (0, ir.ceil_div(channels, CHUNK)))
        group, panel = jobs.unflatten(k, number, (0, k.argument("packed_panels")))
        first = k.let("first", chunk * CHUNK)
        start = k.let("start", number * k.argument("panel_size") + first * tile.width)

        def write(point: ir.Expr, channel: ir.Expr, column: ir.Expr, value: ir.Expr) -> None:
            at = k.let("at", start + (point * (channels + 1) + channel) * tile.width + column)
            k.store(packed, at, value)
            k.run("dn_prefetch_far", ir.address(packed, at + tile.width))

        count = k.let("count", ir.minimum(CHUNK, channels - first))
        transform.apply(k, [group, panel * tile.width, first], count, write)
    return jobs.finish(k, tile.lanes)
