"""Stages the source of one box in a worker's own memory: channels last, converted and padded.

Whatever the source's type, strides and padding, the microkernel then reads it with no mask. Along
an axis the patch is a plain window of the source, or where that would be larger it is unfolded,
with each result's taps side by side. So a patch never outgrows the products that read it.
"""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import NamedTuple

from ..._problems.window import Axis
from ...ir import _dsl as ir
from .._plan import numbered
from .source import Source, lanes_below
from .walk import Walk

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


def stage(
    k: ir.Builder,
    source: Source,
    walks: Sequence[Walk],
    first_channel: ir.Expr,
    channels: ir.Expr,
    patch: ir.Buffer,
    start: ir.Expr,
    lanes: int,
    ragged: bool,
) -> None:
    """Vectors are stored whole, in an order in which what spills past a pixel is overwritten."""
    batch_stride, channel_stride, *spatial = source.strides(k)
    strides, wanted = [batch_stride, *spatial], ir.Type(patch.scalar, lanes)

    def copy(at: ir.Expr, to: ir.Expr, inside: ir.Expr, c: ir.Expr, readable: ir.Expr) -> None:
        mask, channel = lanes_below(c, lanes, readable, ragged), first_channel + c
        value = source.read(k, at + channel * channel_stride, wanted, channel, mask, inside)
        k.store(patch, to + c, value)

    if not source.is_dense:  # a few planes at a time, along their rows
        vectors = k.let("vectors", ir.ceil_div(channels, lanes))
        with (
            k.loop("vector", vectors) as v,
            _pixels(k, walks, strides, start) as (at, to, inside, _),
        ):
            with k.group(ir.MASK_GROUP):
                copy(at, to, inside, (vectors - 1 - v) * lanes, channels)
        return
    with _pixels(k, walks, strides, start) as (at, to, inside, x), k.group(ir.MASK_GROUP):
        readable = channels
        if ragged and source.zero_point is None:  # where pixels abut, a vector may read on
            abut = ir.equal(strides[-1], channels)
            readable = k.let("readable", ir.select(abut, walks[-1].src_extent - x, 1) * channels)
        with k.loop("c", channels, step=lanes) as c:
            copy(at, to, inside, c, readable)


@contextmanager
def _pixels(
    k: ir.Builder, walks: Sequence[Walk], strides: Sequence[ir.Expr], to: ir.Expr
) -> Iterator[tuple[ir.Expr, ir.Expr, ir.Expr, ir.Expr]]:
    """Each pixel's offsets in source and patch, whether it is real, and its last coordinate."""
    at, inside = ir.index(0), ir.TRUE
    with ExitStack() as nest:
        for i, (walk, stride) in enumerate(zip(walks, strides, strict=True)):
            unfold, pitch, result_pitch = (k.argument(f"{name}{i}") for name in _FIELDS[:3])
            unfolded = ir.unequal(unfold, 0) if i else ir.FALSE
            window = (walk.length - 1) * walk.src_step + (walk.taps - 1) * walk.tap_step + 1
            j = nest.enter_context(k.loop("j", ir.select(unfolded, walk.length, 1)))
            t = nest.enter_context(k.loop("t", ir.select(unfolded, walk.taps, window)))
            x = k.let("x", walk.src + j * walk.src_step + t * ir.select(unfolded, walk.tap_step, 1))
            at, to = k.let("at", at + x * stride), k.let("to", to + j * result_pitch + t * pitch)
            inside = inside & walk.holds(x) if i else inside
        yield at, to, inside, x
