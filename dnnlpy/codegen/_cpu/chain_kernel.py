"""The kernel of a chain: a direct convolution, a depthwise one, and perhaps a 1x1 one after that.

A job is a band of the depthwise layer's rows, in a chunk of channels. For each panel of the chunk,
the first stage writes the rows that the band needs to a *strip* in the worker's own cache, padding
included, and the depthwise stage reads them at once. A worker that goes on to the band below keeps
the rows that the two share, so it computes none twice.
"""

from typing import NamedTuple

from ..._problems.chain import layer_scope
from ...ir import _dsl as ir
from .._recipe import kernel_writer
from . import jobs
from .depthwise_kernel import DepthwiseStage, DepthwiseVariant
from .direct_kernel import DirectStage, DirectVariant
from .walk import Walk, forward_walk, real_span, walks

MAX_STRIP_PIXELS = 1024


class ChainVariant(NamedTuple):
    first: DirectVariant
    depthwise: DepthwiseVariant
    last: DirectVariant | None


@kernel_writer
def kernel(variant: ChainVariant) -> ir.Kernel:
    k = ir.Builder("conv_chain")
    worker = jobs.worker(k)
    first = DirectStage(k.scope(layer_scope(0)), variant.first, worker, MAX_STRIP_PIXELS)
    depthwise = DepthwiseStage(k.scope(layer_scope(1)), variant.depthwise)
    last = None
    if variant.last:
        last = DirectStage(k.scope(layer_scope(2)), variant.last, worker, MAX_STRIP_PIXELS)
    boxes = depthwise.k.arguments("boxes", 3)
    chunk = k.argument("chunk")
    width = variant.first.tile.width
    previous_job = k.mutable("previous_job", -1)
    with jobs.each_job(k, worker) as job:
        n, across, part, down = jobs.unflatten(
            k, job, (boxes[0], boxes[2], k.argument("chunks"), boxes[1])
        )
        band = walks(depthwise.k, jobs.flatten([n, down, across], boxes), rank=2)
        goes_on = ir.equal(job, previous_job + 1) & (down > 0)
        strip = _Strip.under(k, first, band, goes_on)
        k.assign(previous_job, job)
        needed = strip.missing(first.k)
        first.read(needed)
        band_shift = _band_shift(depthwise, band, worker) if last else 0
        end = ir.minimum((part + 1) * chunk, first.k.argument("panels"))
        with k.loop("panel", end, start=part * chunk) as panel:
            own = (panel - part * chunk) * k.argument("strip_pitch")
            start = k.let("strip_start", worker * k.argument("strips_size") + own)
            strip.prepare(start)
            shift = k.let("shift", start - strip.corner - panel * width)
            first.compute(lambda: needed, panel, shift)
            stop = ir.minimum((panel + 1) * width, depthwise.k.argument("channels"))
            step = variant.depthwise.tile.width
            with k.loop("c", stop, start=panel * width, step=step) as c:
                depthwise.compute(band, c, shift, band_shift)
        if last:
            pixels = [Walk.over(walk.dst, walk.length, walk.dst + walk.length) for walk in band]
            last.read(pixels, band_shift)
            with k.loop("panel", last.k.argument("panels")) as panel:
                last.compute(lambda: pixels, panel)
    return jobs.finish(k, variant.first.tile.lanes, reserved_regs=variant.first.tile.rows + 5)


def _band_shift(depthwise: DepthwiseStage, band: list[Walk], worker: ir.Expr) -> ir.Expr:
    """The shift that puts the depthwise stage's results in this worker's part of a buffer."""
    k = depthwise.k
    n, *spatial = (walk.dst for walk in band)
    corner = depthwise.variant.fusion.offsets(k, [n, 0, *spatial])["dst"]
    return k.let("band_shift", worker * k.argument("dst_size") - corner)


class _Strip(NamedTuple):
    """The first layer's results under one band, for one panel, as [row][column][channel]."""

    k: ir.Builder
    buffer: ir.Buffer
    vector: ir.Type
    width: int  # of a pixel
    band: list[Walk]
    kept: ir.Expr  # how many of its first rows the band above has left behind
    rows: tuple[ir.Expr, ir.Expr]  # those that are no padding, as (begin, end)
    columns: tuple[ir.Expr, ir.Expr]

    @classmethod
    def under(
        cls, k: ir.Builder, first: DirectStage, band: list[Walk], goes_on: ir.Expr
    ) -> "_Strip":
        buffer = first.variant.fusion.tensors[0].bind(first.k)[0]
        vector = ir.Type(buffer.scalar, first.tile.lanes)
        kept = k.let("kept", ir.select(goes_on, k.argument("shared_rows"), 0))
        rows, columns = (real_span(k, w.src, 1, w.window, w.src_extent) for w in band[1:])
        return cls(k, buffer, vector, first.tile.width, band, kept, rows, columns)

    @property
    def pitch(self) -> ir.Expr:
        return self.k.argument("row_pitch")

    @property
    def corner(self) -> ir.Expr:
        """The offset that its first pixel would have in a strip of the whole image."""
        return self.band[1].src * self.pitch + self.band[2].src * self.width

    def missing(self, first: ir.Builder) -> list[Walk]:
        """The box of the first layer that gives what is neither kept nor padding."""
        batch, down, across = self.band
        top = self.k.let("top", ir.maximum(self.rows[0], self.kept))
        left, right = self.columns
        return [
            batch,
            forward_walk(first, 1, down.src + top, ir.maximum(self.rows[1] - top, 0)),
            forward_walk(first, 2, across.src + left, right - left),
        ]

    def prepare(self, start: ir.Expr) -> None:
        """Moves the kept rows to the top, and writes the padding of the others."""
        k = self.k
        lanes = self.vector.lanes
        _, down, across = self.band
        below = k.let("below", start + k.argument("advance_rows") * self.pitch)
        with k.loop("i", self.kept * self.pitch, step=self.width) as i:
            for lane in range(0, self.width, lanes):
                k.store(
                    self.buffer, start + i + lane, ir.load(self.buffer, below + i + lane, lanes)
                )
        with k.loop("y", down.window, start=self.kept) as y:
            is_real = (y >= self.rows[0]) & (y < self.rows[1])
            left, right = (ir.select(is_real, edge, 0) for edge in self.columns)
            for begin, end in ((ir.index(0), left), (right, across.window)):
                with k.loop("x", end, start=begin) as x:
                    at = k.let("at", start + y * self.pitch + x * self.width)
                    for lane in range(0, self.width, lanes):
                        k.store(self.buffer, at + lane, ir.Const(0, self.vector))
