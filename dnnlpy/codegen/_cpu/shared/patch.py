"""Stages the source of one box in a worker's own memory: channels last, converted and padded.

Whatever the source's type, strides and padding, the microkernel then reads this patch with no mask.
Along each axis the patch is either a plain window of the source or, if that is smaller, unfolded:
it then holds each result's taps side by side. So a patch never outgrows the products that read it.
"""

import itertools
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import NamedTuple

from .... import _sizes as sizes
from ...._problems.window import Axis
from ....ir import _dsl as ir
from ..._plan import numbered
from . import parts as bfloat16_parts
from .microkernel import LINE_BYTES
from .source import Source, lanes_below, lanes_within
from .transpose import transpose
from .walk import Walk, real_span

SLACK = 64  # elements after the last pixel, since the last vector of a row is stored whole
_BYTES = ir.Type(ir.Scalar.U8, 16)


class AxisLayout(NamedTuple):
    """One axis of a patch. Each field is a kernel argument, numbered by the axis."""

    unfold: int
    pitch: int  # between its elements
    result_pitch: int  # between the first taps of two results
    tap_pitch: int


class Patch(NamedTuple):
    size: int  # in elements
    values: dict[str, int]

    @classmethod
    def of(
        cls, axes: Sequence[Axis], box: Sequence[int], pixel: int, adjacent_taps: bool = False
    ) -> "Patch":
        """A pixel takes `pixel` elements. With `adjacent_taps`, a row's taps have no gaps."""
        layouts: list[AxisLayout] = []
        pitch = pixel
        for i, (axis, count) in reversed(list(enumerate(zip(axes, box, strict=True)))):
            window = (count - 1) * axis.stride + axis.span
            unfolded = count * axis.kernel
            has_gaps = adjacent_taps and i == len(axes) - 1 and axis.span > axis.kernel
            if sizes.typical(unfolded) < sizes.typical(window) or has_gaps:
                layouts.insert(0, AxisLayout(1, pitch, axis.kernel * pitch, pitch))
                pitch *= unfolded
            else:
                steps = (
                    sizes.minimum(step, window) * pitch for step in (axis.stride, axis.dilation)
                )
                layouts.insert(0, AxisLayout(0, pitch, *steps))
                pitch *= window
        return cls.laid_out(layouts, pitch + SLACK)

    @classmethod
    def laid_out(cls, layouts: Sequence[AxisLayout], size: int) -> "Patch":
        values: dict[str, int] = {}
        for name in AxisLayout._fields:
            values |= numbered(name, (getattr(layout, name) for layout in layouts))
        return cls(size, values)


def staggered(channels: int) -> int:
    """A pixel's size in a patch. A power of two would crowd a few of the cache's sets."""
    return channels + 16 * (channels % 32 == 0)


class PatchAxis(NamedTuple):
    """One axis of a box, in the source and in the patch."""

    walk: Walk
    stride: ir.Expr
    unfolded: ir.Expr
    pitch: ir.Expr
    result_pitch: ir.Expr
    window: ir.Expr

    @classmethod
    def of(cls, k: ir.Builder, i: int, walk: Walk, stride: ir.Expr) -> "PatchAxis":
        unfold, pitch, result_pitch = (k.argument(f"{name}{i}") for name in AxisLayout._fields[:3])
        unfolded = ir.unequal(unfold, 0) if i else ir.FALSE
        return cls(walk, stride, unfolded, pitch, result_pitch, k.let("window", walk.window))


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
    # For AMX: each pixel is filled up with zeros to so many elements, and copied in whole lines.
    filled: ir.Expr | None = None
    part_size: ir.Expr | None = None  # float32 is split, into patches that lie so far apart

    def stage(self, walks: Sequence[Walk]) -> None:
        """Lays the patch out as the kernel's arguments from `Patch.values` say."""
        parts = enumerate(zip(walks, self._strides, strict=True))
        self._copy(*(PatchAxis.of(self.k, i, walk, stride) for i, (walk, stride) in parts))

    def stage_planes(self, walks: Sequence[Walk]) -> None:
        """Stages each channel as an image of its own, the argument "plane_size" after the last."""
        k = self.k
        access = self.source.access
        plane = self.source._replace(access=access._replace(strides=(None, 1, *access.strides[2:])))
        with k.loop("plane", self.channels) as c:
            at = k.let("at", (self.first_channel + c) * self.source.strides(k)[1])
            to = k.let("to", self.start + c * k.argument("plane_size"))
            Stager(k, plane, at, ir.index(1), self.patch, to, self.lanes, ragged=True).stage(walks)

    def stage_dense(self, walks: Sequence[Walk], pixel: ir.Value) -> list[ir.Expr]:
        """Stages walks of one tap with no gaps between pixels, and returns each axis's pitch."""
        pitches = [ir.index(pixel)]
        for walk in reversed(walks[1:]):
            pitches.insert(0, self.k.let("pitch", pitches[0] * walk.length))
        parts = zip(walks, self._strides, pitches, strict=True)
        self._copy(
            *(PatchAxis(w, stride, ir.FALSE, pitch, pitch, w.length) for w, stride, pitch in parts)
        )
        return pitches

    @property
    def _strides(self) -> list[ir.Expr]:
        batch, _, *spatial = self.source.strides(self.k)
        return [batch, *spatial]

    def _copy(self, *axes: PatchAxis) -> None:
        k = self.k
        *outer, row = axes
        if not self.source.is_dense:
            self._from_planes(outer, row)
            return
        abut = ir.equal(row.stride, self.channels) & ir.equal(row.pitch, self.channels)
        whole_rows = self.ragged and not (self.source.zero_point or self.source.is_extended)
        with k.when(abut & ~row.unfolded if whole_rows else ir.FALSE):
            self._by_rows(outer, row)
        with k.otherwise():
            self._by_pixels(axes)

    @property
    def _type(self) -> ir.Type:
        """In which it reads the source."""
        return ir.Type(self.patch.scalar if self.part_size is None else ir.Scalar.F32, self.lanes)

    def _parts(self, value: ir.Expr) -> list[tuple[ir.Value, ir.Expr]]:
        """Each part's offset in the patch, and its value as float32."""
        if self.part_size is None:
            return [(0, value)]
        split = bfloat16_parts.split(self.k, value)
        return [(i * self.part_size, part) for i, part in enumerate(split)]

    def _put(self, to: ir.Expr, value: ir.Expr, mask: ir.Expr = ir.TRUE) -> None:
        for offset, part in self._parts(value):
            stored = part if self.part_size is None else bfloat16_parts.halves(part)
            self.k.store(self.patch, to + offset, stored, mask=mask)

    def _by_pixels(self, axes: Sequence[PatchAxis]) -> None:
        """Vectors are stored whole and in order, so what spills past a pixel is overwritten."""
        k = self.k
        with self._places(axes) as (at, to, inside), k.group(ir.MASK_GROUP):
            self.stage_pixel(at, to, inside)

    def stage_pixel(self, at: ir.Expr, to: ir.Expr, inside: ir.Expr) -> None:
        """Copies the channels of the pixel at `at`, or zeros unless it lies `inside`."""
        k = self.k
        stride = self.source.strides(k)[self.source.lane_axis]
        copied = self._copy_lines(at + self.first_channel, to, inside)
        with k.loop("c", self._end, start=copied, step=self.lanes) as c:
            mask = lanes_below(c, self.lanes, self.channels, self.ragged)
            channel = self.first_channel + c
            value = self.source.read(k, at + channel * stride, self._type, channel, mask, inside)
            self._put(to + c, value)

    @property
    def _end(self) -> ir.Expr:
        return self.channels if self.filled is None else self.filled

    def _copy_lines(self, at: ir.Expr, to: ir.Expr, inside: ir.Expr) -> ir.Value:
        """Copies a real pixel's whole cache lines, if it may. Gives how many elements that is."""
        k = self.k
        buffer = self.source.access.bind(k)[0]
        is_plain = self.source.is_dense and buffer.scalar.size == self.patch.scalar.size
        is_bytes = self.patch.scalar is ir.Scalar.U8
        if (self.filled is None and not is_bytes) or self.source.zero_point or not is_plain:
            return 0
        line = LINE_BYTES // buffer.scalar.size
        flips = ir.index(
            0x8080_8080 * (buffer.scalar is not self.patch.scalar)
        )  # adds 128 to bytes
        copied = k.let("copied", ir.select(inside, self.channels & -line, 0))
        with k.loop("c", copied, step=line) as c:
            if self.filled is None:  # only AMX's kernels have the function below
                for i in range(0, line, _BYTES.lanes):
                    k.store(self.patch, to + c + i, self.source.read(k, at + c + i, _BYTES))
            else:
                ends = ir.address(self.patch, to + c), ir.address(buffer, at + c)
                k.run("dn_copy_line", *ends, flips)
        return copied

    def _by_rows(self, outer: Sequence[PatchAxis], row: PatchAxis) -> None:
        """Where pixels have no gaps, a row is padding, one run of the source, and padding."""
        k = self.k
        walk = row.walk
        begin, real_end = real_span(k, walk.src, 1, row.window, walk.src_extent)
        with self._places(outer) as (at, to, inside):
            at += self.first_channel + walk.src * self.channels
            edges = (0, begin, ir.select(inside, real_end, begin), row.window)
            parts = itertools.pairwise(k.let("edge", edge * self.channels) for edge in edges)
            for (low, high), real in zip(parts, (ir.FALSE, ir.TRUE, ir.FALSE), strict=True):
                with k.loop("x", high, start=low, step=self.lanes) as x:
                    mask = lanes_below(x, self.lanes, high)
                    value = self.source.read(k, at + x, self._type, 0, mask, real)
                    self._put(to + x, value)

    def _from_planes(self, outer: Sequence[PatchAxis], row: PatchAxis) -> None:
        """Reads squares along the rows, and transposes them. `planes.py` says why."""
        k = self.k
        lanes = self.lanes
        walk = row.walk
        buffer, (_, channel_stride, *_) = self.source.access.bind(k)
        square = k.allocate("square", buffer.scalar, lanes * lanes)
        count = k.let("count", ir.select(row.unfolded, walk.length, row.window))
        step = k.let("step", ir.select(row.unfolded, walk.src_step, 1))
        pitch = k.let("pitch", ir.select(row.unfolded, row.result_pitch, row.pitch))
        with k.loop("t", ir.select(row.unfolded, walk.taps, 1)) as t:
            left = k.let("left", walk.src + t * walk.tap_step)
            stride = step * row.stride
            begin, end = real_span(k, left, step, count, walk.src_extent)
            with (
                k.loop("c", self._end, step=lanes) as c,
                self._places(outer) as (at, to, inside),
                k.loop("j", count, step=lanes) as j,
                k.group(ir.MASK_GROUP),
            ):
                channel = k.let("channel", self.first_channel + c)
                line_start = at + channel * channel_stride
                at = k.let("at", line_start + left * row.stride + j * stride)
                real = lanes_within(j, lanes, begin, end)
                unread = (
                    self.channels - c if self.filled is None else ir.maximum(self.channels - c, 0)
                )
                planes = k.let("planes", ir.select(inside, ir.minimum(lanes, unread), 0))
                with k.loop("i", planes) as i:
                    line = self.source.load(k, at + i * channel_stride, lanes, stride, real)
                    k.store(square, i * lanes, line)
                with k.loop("i", lanes, start=planes) as i:
                    k.store(square, i * lanes, ir.Const(0, ir.Type(buffer.scalar, lanes)))
                transpose(k, lanes, (square, 0, lanes), (square, 0, lanes))
                # An odd number of halves is followed by a 0, which fills the last pair.
                padding = self.channels % 2 if self.patch.scalar is ir.Scalar.BF16 else 0
                stored_end = self.channels + padding if self.filled is None else self.filled
                mask = lanes_below(c, lanes, stored_end, self.ragged)
                with k.loop("i", ir.minimum(lanes, count - j)) as i:
                    stored = ir.load(square, i * lanes, lanes)
                    held = (j + i >= begin) & (j + i < end)
                    if self.source.is_extended:
                        stored = k.mutable("stored", stored)
                        with k.when(~held):
                            (x,), held = self.source.locate(
                                k, [left + (j + i) * step], [walk.src_extent]
                            )
                            pixel = line_start + x * row.stride
                            own = lanes_below(c, lanes, self.channels, self.ragged)
                            k.assign(stored, ir.load(buffer, pixel, lanes, channel_stride, own))
                    value = self.source.real(k, stored, self._type, channel, mask, inside & held)
                    self._put(to + t * row.pitch + (j + i) * pitch + c, value, mask)

    @contextmanager
    def _places(self, axes: Sequence[PatchAxis]) -> Iterator[tuple[ir.Expr, ir.Expr, ir.Expr]]:
        """Loops over these axes. Gives the offsets in source and patch, and false in padding."""
        k = self.k
        at = ir.index(0)
        to = self.start
        inside = ir.TRUE
        with ExitStack() as nest:
            for i, (walk, stride, unfolded, pitch, result_pitch, window) in enumerate(axes):
                j = nest.enter_context(k.loop("j", ir.select(unfolded, walk.length, 1)))
                t = nest.enter_context(k.loop("t", ir.select(unfolded, walk.taps, window)))
                step = ir.select(unfolded, walk.tap_step, 1)
                x = k.let("x", walk.src + j * walk.src_step + t * step)
                if i:
                    (x,), is_real = self.source.locate(k, [x], [walk.src_extent])
                    inside &= is_real
                at = k.let("at", at + x * stride)
                to = k.let("to", to + j * result_pitch + t * pitch)
            yield at, to, inside
