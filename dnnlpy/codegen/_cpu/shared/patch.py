"""Stages the source of one box in a worker's own memory: channels last, converted and padded.

Whatever the source's type, strides and padding, the microkernel then reads this patch with no mask.
Along each axis the patch is either a plain window of the source or, if that is smaller, unfolded:
it then holds each result's taps side by side. So a patch never outgrows the products that read it.
"""

import itertools
from collections.abc import Sequence
from typing import NamedTuple

from .... import _sizes as sizes
from ...._problems.window import Axis
from ....ir import _dsl as ir
from ..._plan import numbered
from .pixel_stager import PatchAxis, PixelStager
from .plane_stager import PlaneStager
from .source import lanes_below
from .walk import Walk, real_span

SLACK = 64  # elements after the last pixel, since the last vector of a row is stored whole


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
        cls,
        axes: Sequence[Axis],
        box: Sequence[int],
        pixel: int,
        adjacent_taps: bool = False,
        staggers: bool = False,
    ) -> "Patch":
        """A pixel takes `pixel` elements. With `adjacent_taps`, a row's taps have no gaps.

        If it `staggers`, the rows and planes of a column spread over the cache's sets.
        """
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
            if staggers and i > 1:
                pitch += 16 * sizes.equal(pitch % 32, 0)  # as `staggered`, with no guard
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


class Stager(PixelStager):
    """Stages whole boxes."""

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
            PlaneStager(*self).copy(outer, row)
            return
        abut = ir.equal(row.stride, self.channels) & ir.equal(row.pitch, self.channels)
        whole_rows = self.ragged and not (self.source.zero_point or self.source.is_extended)
        with k.when(abut & ~row.unfolded if whole_rows else ir.FALSE):
            self._by_rows(outer, row)
        with k.otherwise():
            self._by_pixels(axes)

    def _by_pixels(self, axes: Sequence[PatchAxis]) -> None:
        """Vectors are stored whole and in order, so what spills past a pixel is overwritten."""
        k = self.k
        with self._places(axes) as (at, to, inside), k.group(ir.MASK_GROUP):
            self.stage_pixel(at, to, inside)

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
