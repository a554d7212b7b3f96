"""Stages the source of one box in a worker's own memory: channels last, converted and padded.

Whatever the source's type, strides and padding, the microkernel then reads it with no mask. Along
an axis the patch is a plain window of the source, or where that would be larger it is unfolded,
with each result's taps side by side. So a patch never outgrows the products that read it.
"""

import itertools
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import NamedTuple

from ..._problems.window import Axis
from ...ir import _dsl as ir
from .._plan import numbered
from .source import Source, lanes_below, lanes_within
from .transpose import transpose
from .walk import Walk, real_span

SLACK = 32  # elements: a pixel's last vector is stored whole


class Patch(NamedTuple):
    size: int  # in elements
    values: dict[str, int]

    @classmethod
    def of(
        cls, axes: Sequence[Axis], box: Sequence[int], pixel: int, adjacent_taps: bool = False
    ) -> "Patch":
        """A pixel takes so many elements. `adjacent_taps` asks that of the last axis."""
        rows: list[tuple[int, ...]] = []
        pitch = pixel
        for i, (axis, count) in reversed(list(enumerate(zip(axes, box, strict=True)))):
            window, unfolded = (count - 1) * axis.stride + axis.span, count * axis.kernel
            gaps = adjacent_taps and i == len(axes) - 1 and axis.span > axis.kernel
            unfold = unfolded < window or gaps
            steps = (
                (axis.kernel, 1)
                if unfold
                else (min(axis.stride, window), min(axis.dilation, window))
            )
            rows.insert(0, (int(unfold), pitch, steps[0] * pitch, steps[1] * pitch))
            pitch *= unfolded if unfold else window
        values: dict[str, int] = {}
        for name, column in zip(_FIELDS, zip(*rows, strict=True), strict=True):
            values |= numbered(name, column)
        return cls(pitch + SLACK, values)


_FIELDS = ("unfold", "pitch", "result_pitch", "tap_pitch")


def staggered(channels: int) -> int:
    """A pixel's size in a patch. A power of two would crowd a few of the cache's sets."""
    return channels + 16 * (channels % 32 == 0)


class _Line(NamedTuple):
    """One axis of a box, in the source and in the patch."""

    walk: Walk
    stride: ir.Expr
    unfolded: ir.Expr
    pitch: ir.Expr
    result_pitch: ir.Expr
    window: ir.Expr

    @classmethod
    def of(cls, k: ir.Builder, i: int, walk: Walk, stride: ir.Expr) -> "_Line":
        unfold, pitch, result_pitch = (k.argument(f"{name}{i}") for name in _FIELDS[:3])
        window = (walk.length - 1) * walk.src_step + (walk.taps - 1) * walk.tap_step + 1
        unfolded = ir.unequal(unfold, 0) if i else ir.FALSE
        return cls(walk, stride, unfolded, pitch, result_pitch, k.let("window", window))


class Stager(NamedTuple):
    """Copies `channels` channels from `first_channel` on, to `patch` from `start` on."""

    k: ir.Builder
    source: Source
    first_channel: ir.Expr
    channels: ir.Expr
    patch: ir.Buffer
    start: ir.Expr
    lanes: int
    ragged: bool

    def stage(self, walks: Sequence[Walk]) -> None:
        """In the form that the kernel's arguments from `Patch` give."""
        parts = enumerate(zip(walks, self._strides, strict=True))
        self._copy(*(_Line.of(self.k, i, walk, stride) for i, (walk, stride) in parts))

    def stage_dense(self, walks: Sequence[Walk], pixel: ir.Value) -> list[ir.Expr]:
        """Of walks with one tap, whose pixels then follow one another. Returns their pitches."""
        pitches = [ir.index(pixel)]
        for walk in reversed(walks[1:]):
            pitches.insert(0, self.k.let("pitch", pitches[0] * walk.length))
        parts = zip(walks, self._strides, pitches, strict=True)
        self._copy(
            *(_Line(w, stride, ir.FALSE, pitch, pitch, w.length) for w, stride, pitch in parts)
        )
        return pitches

    @property
    def _strides(self) -> list[ir.Expr]:
        batch, _, *spatial = self.source.strides(self.k)
        return [batch, *spatial]

    def _copy(self, *lines: _Line) -> None:
        k, (*outer, row) = self.k, lines
        if not self.source.is_dense:
            self._from_planes(outer, row)
            return
        abut = ir.equal(row.stride, self.channels) & ir.equal(row.pitch, self.channels)
        whole_rows = self.ragged and self.source.zero_point is None
        with k.when(abut & ~row.unfolded if whole_rows else ir.FALSE):
            self._by_rows(outer, row)
        with k.otherwise():
            self._by_pixels(lines)

    @property
    def _type(self) -> ir.Type:
        return ir.Type(self.patch.scalar, self.lanes)

    def _by_pixels(self, lines: Sequence[_Line]) -> None:
        """Vectors are stored whole and in order, so what spills past a pixel is overwritten."""
        k = self.k
        with self._places(lines) as (at, to, inside), k.group(ir.MASK_GROUP):
            with k.loop("c", self.channels, step=self.lanes) as c:
                mask = lanes_below(c, self.lanes, self.channels, self.ragged)
                channel = self.first_channel + c
                value = self.source.read(k, at + channel, self._type, channel, mask, inside)
                k.store(self.patch, to + c, value)

    def _by_rows(self, outer: Sequence[_Line], row: _Line) -> None:
        """Where pixels abut, a row is its padding, one run of the source, and more padding."""
        k, walk = self.k, row.walk
        begin, real_end = real_span(k, walk.src, 1, row.window, walk.src_extent)
        with self._places(outer) as (at, to, inside):
            at += self.first_channel + walk.src * self.channels
            edges = (0, begin, ir.select(inside, real_end, begin), row.window)
            parts = itertools.pairwise(k.let("edge", edge * self.channels) for edge in edges)
            for (low, high), real in zip(parts, (ir.FALSE, ir.TRUE, ir.FALSE), strict=True):
                with k.loop("x", high, start=low, step=self.lanes) as x:
                    mask = lanes_below(x, self.lanes, high)
                    k.store(
                        self.patch, to + x, self.source.read(k, at + x, self._type, 0, mask, real)
                    )

    def _from_planes(self, outer: Sequence[_Line], row: _Line) -> None:
        """Reads squares along the rows, and turns them over. `planes.py` says why."""
        k, lanes, walk = self.k, self.lanes, row.walk
        buffer, (_, channel_stride, *_) = self.source.access.bind(k)
        square = k.allocate("square", buffer.scalar, lanes * lanes)
        count, step, pitch = (
            k.let("along", ir.select(row.unfolded, *pair))
            for pair in (
                (walk.length, row.window),
                (walk.src_step, 1),
                (row.result_pitch, row.pitch),
            )
        )
        with k.loop("t", ir.select(row.unfolded, walk.taps, 1)) as t:
            left, stride = k.let("left", walk.src + t * walk.tap_step), step * row.stride
            begin, end = real_span(k, left, step, count, walk.src_extent)
            with (
                k.loop("c", self.channels, step=lanes) as c,
                self._places(outer) as (at, to, inside),
                k.loop("j", count, step=lanes) as j,
                k.group(ir.MASK_GROUP),
            ):
                channel = k.let("channel", self.first_channel + c)
                at = k.let("at", at + channel * channel_stride + left * row.stride + j * stride)
                real = lanes_within(j, lanes, begin, end)
                planes = k.let("planes", ir.select(inside, ir.minimum(lanes, self.channels - c), 0))
                with k.loop("i", planes) as i:
                    line = self.source.load(k, at + i * channel_stride, lanes, stride, real)
                    k.store(square, i * lanes, line)
                with k.loop("i", lanes, start=planes) as i:
                    k.store(square, i * lanes, ir.Const(0, ir.Type(buffer.scalar, lanes)))
                transpose(k, lanes, (square, 0, lanes), (square, 0, lanes))
                mask = lanes_below(c, lanes, self.channels, self.ragged)
                with k.loop("i", ir.minimum(lanes, count - j)) as i:
                    stored, held = (
                        ir.load(square, i * lanes, lanes),
                        (j + i >= begin) & (j + i < end),
                    )
                    value = self.source.real(k, stored, self._type, channel, mask, inside & held)
                    k.store(self.patch, to + t * row.pitch + (j + i) * pitch + c, value, mask=mask)

    @contextmanager
    def _places(self, lines: Sequence[_Line]) -> Iterator[tuple[ir.Expr, ir.Expr, ir.Expr]]:
        """Each place along these axes: its offsets in source and patch, and whether it is real."""
        k, at, to, inside = self.k, ir.index(0), self.start, ir.TRUE
        with ExitStack() as nest:
            for i, (walk, stride, unfolded, pitch, result_pitch, window) in enumerate(lines):
                j = nest.enter_context(k.loop("j", ir.select(unfolded, walk.length, 1)))
                t = nest.enter_context(k.loop("t", ir.select(unfolded, walk.taps, window)))
                x = k.let(
                    "x", walk.src + j * walk.src_step + t * ir.select(unfolded, walk.tap_step, 1)
                )
                at, to = (
                    k.let("at", at + x * stride),
                    k.let("to", to + j * result_pitch + t * pitch),
                )
                inside = inside & walk.holds(x) if i else inside
            yield at, to, inside
