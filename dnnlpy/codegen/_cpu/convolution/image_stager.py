"""Stages images of up to four channels row by row. Pixel by pixel, that would take longest."""

from collections.abc import Sequence

from ....ir import _dsl as ir
from ..shared.pack import pair
from ..shared.patch import Stager
from ..shared.pixel_stager import PatchAxis
from ..shared.source import lanes_within
from ..shared.walk import Walk, real_span

_BYTES = ir.Type(ir.Scalar.U8, 16)


class ImageStager(Stager):
    def stage_interleaved(self, walks: Sequence[Walk], planes: int) -> None:
        """As `stage`, for up to four planes of bytes whose rows are dense, and are not unfolded.

        A vector of words takes a pixel in each. Every four of them are closed up and stored.
        """
        k = self.k
        parts = enumerate(zip(walks, self._strides, strict=True))
        *outer, row = (PatchAxis.of(k, i, walk, stride) for i, (walk, stride) in parts)
        buffer, (_, plane_stride, *_) = self.source.access.bind(k)
        begin, end = real_span(k, row.walk.src, 1, row.window, row.walk.src_extent)
        used = [4 * pixel + plane for pixel in range(4) for plane in range(planes)]
        closed_up = used + [0] * (16 - len(used))
        with self._places(outer) as (at, to, inside), k.loop("x", row.window, step=16) as x:
            words = k.mutable("words", ir.Const(0, ir.Type(ir.Scalar.U32, 16)))

            def interleave(real: ir.Expr) -> None:
                for plane in range(planes):
                    first = at + plane * plane_stride + row.walk.src + x
                    stored = ir.load(buffer, first, 16, 1, real)
                    staged = self.source.real(k, stored, _BYTES, 0, ir.TRUE, real)
                    k.assign(words, words | ir.cast(staged, ir.Scalar.U32) * 256**plane)

            with k.when(inside & (x >= begin) & (x + 16 <= end)):
                interleave(ir.TRUE)
            with k.otherwise():
                interleave(inside & lanes_within(x, 16, begin, end))
            for i in range(0, 16, 4):
                four = ir.bitcast(ir.shuffle(words, *range(i, i + 4)), _BYTES)
                k.store(self.patch, to + (x + i) * planes, ir.shuffle(four, *closed_up))

    def stage_rgb(self, walks: Sequence[Walk]) -> None:
        """As `stage`, for three channels of floats in rows without gaps that are not unfolded.

        A 0 after each pixel fills its second pair.
        """
        k = self.k
        parts = enumerate(zip(walks, self._strides, strict=True))
        *outer, row = (PatchAxis.of(k, i, walk, stride) for i, (walk, stride) in parts)
        begin, end = real_span(k, row.walk.src, 1, row.window, row.walk.src_extent)
        is_packed = self.source.is_dense
        copy_pixels = self._copy_packed_pixels if is_packed else self._copy_planar_pixels
        size = 3 if is_packed else 1  # of a pixel, in a row of the source
        with (
            self._places(outer) as (at, to, inside),
            k.loop("x", row.window, step=4 if is_packed else 16) as x,
        ):

            def copy(real: ir.Expr) -> None:
                copy_pixels(at + (row.walk.src + x) * size, to + x * 4, real)

            with k.when(inside & (x >= begin) & (x * size + 16 <= end * size)):
                copy(ir.TRUE)
            with k.otherwise():
                copy(inside & lanes_within(x * size, 16, begin * size, end * size))

    def _copy_packed_pixels(self, at: ir.Expr, to: ir.Expr, real: ir.Expr) -> None:
        stored = ir.load(self.source.access.bind(self.k)[0], at, 16, 1, real)
        picks = (3 * (i // 4) + i % 4 if i % 4 < 3 else 16 for i in range(16))
        self._put(to, ir.call("dn_pick", stored, ir.Const(0, stored.type), *map(ir.index, picks)))

    def _copy_planar_pixels(self, at: ir.Expr, to: ir.Expr, real: ir.Expr) -> None:
        k = self.k
        buffer, (_, plane_stride, *_) = self.source.access.bind(k)
        planes = (ir.load(buffer, at + i * plane_stride, 16, 1, real) for i in range(3))
        colours = [self._parts(ir.cast(plane, ir.Scalar.F32)) for plane in planes]
        for (offset, red), (_, green), (_, blue) in zip(*colours, strict=True):
            first = k.let("first_pairs", pair(red, green))
            second = k.let("second_pairs", pair(blue, ir.Const(0, blue.type)))
            for start in range(0, 16, 4):
                picks = (ir.index(start + i // 2 + i % 2 * 16) for i in range(8))
                words = ir.call("dn_pick", first, second, *picks, returns=ir.Type(ir.Scalar.F32, 8))
                four = ir.bitcast(words, ir.Type(self.patch.scalar, 16))
                k.store(self.patch, to + offset + 4 * start, four)
