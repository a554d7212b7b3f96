"""What every way to fill a patch shares: the loops over its places, and the copy of one pixel."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import NamedTuple

from ....ir import _dsl as ir
from . import parts as bfloat16_parts
from .microkernel import LINE_BYTES
from .source import Source, lanes_below
from .walk import Walk

_BYTES = ir.Type(ir.Scalar.U8, 16)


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
        names = ("unfold", "pitch", "result_pitch")  # as in `patch.AxisLayout`
        unfold, pitch, result_pitch = (k.argument(f"{name}{i}") for name in names)
        unfolded = ir.unequal(unfold, 0) if i else ir.FALSE
        return cls(walk, stride, unfolded, pitch, result_pitch, k.let("window", walk.window))


class PixelStager(NamedTuple):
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
