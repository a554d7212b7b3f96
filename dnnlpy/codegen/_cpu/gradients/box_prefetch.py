"""Fetches the next box of a tensor into the cache, a little at a time, while this one is summed."""

import math
from collections.abc import Sequence

from ....ir import _dsl as ir
from ..shared.microkernel import LINE_BYTES
from ..shared.source import Source
from ..shared.walk import Walk


class BoxPrefetch:
    """`steps` calls of `step` cover `channels` channels of the box, from `first_channel` on.

    It assumes that the box's pixels follow each other in memory, as they do where it has whole
    rows. It is idle unless channels lie together, since the hardware foresees the long runs of a
    plane by itself.
    """

    def __init__(
        self, k: ir.Builder, source: Source, first_channel: ir.Expr, channels: ir.Expr,
        box: Sequence[Walk], steps: ir.Value,
    ) -> None:  # fmt: skip
        self.k = k
        self.source = source
        self.channels = channels
        batch, _, *spatial = source.strides(k)
        firsts = [ir.maximum(walk.src, 0) for walk in box]
        lengths = (
            ir.maximum(ir.minimum(walk.src + walk.window, walk.src_extent) - first, 0)
            for walk, first in zip(box, firsts, strict=True)
        )
        has_gaps = box[-1].src_step > box[-1].taps  # then most of the pixels are never read
        self.stride = spatial[-1]
        self.at = k.mutable("ahead", ir.dot(firsts, [batch, *spatial]) + first_channel)
        self.left = k.mutable("left", ir.select(has_gaps, 0, math.prod(lengths)))
        self.rate = k.let("rate", ir.ceil_div(self.left, steps))

    def step(self) -> None:
        if not self.source.is_dense:
            return
        k = self.k
        buffer = self.source.access.bind(k)[0]
        count = k.let("pixels", ir.minimum(self.rate, self.left))
        line = LINE_BYTES // buffer.scalar.size
        with k.loop("pixel", count) as pixel, k.loop("c", self.channels, step=line) as c:
            k.run("dn_prefetch_far", ir.address(buffer, self.at + pixel * self.stride + c))
        k.assign(self.at, self.at + count * self.stride)
        k.assign(self.left, self.left - count)
