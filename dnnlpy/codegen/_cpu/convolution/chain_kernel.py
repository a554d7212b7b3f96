"""The kernel of a chain: a direct convolution, a depthwise one, and perhaps a 1x1 one after that.

A job is a band of the depthwise layer's rows, in a chunk of channels. For each panel of the chunk,
the first stage writes the rows that the band needs to a *strip* in the worker's own cache, padding
included, and the depthwise stage reads them at once. A worker that goes on to the band below keeps
the rows that the two share, so it computes none twice.
"""

from typing import NamedTuple

from ...._problems.chain import layer_scope
from ....ir import _dsl as ir
from ..._recipe import kernel_writer
from ..matrix.registers import tile_registers
from ..shared import jobs
from ..shared.walk import Walk, forward_walk, real_span, walks
from .depthwise_kernel import DepthwiseStage
from .depthwise_sums import DepthwiseVariant
from .direct_kernel import stage_of
from .direct_stage import DirectStage, DirectVariant

MAX_STRIP_PIXELS = 1024


class ChainVariant(NamedTuple):
    first: DirectVariant
    depthwise: DepthwiseVariant
    last: DirectVariant | None


@kernel_writer
def kernel(variant: ChainVariant) -> ir.Kernel:
    k = ir.Builder("conv_chain")
    worker = jobs.worker(k)
    layers = [layer for layer in (variant.first, variant.last) if layer]
    with tile_registers(k, any(layer.tile.matrix for layer in layers)) as registers:
        first = stage_of(
            k.scope(layer_scope(0)), variant.first, worker, registers, MAX_STRIP_PIXELS
        )
        depthwise = DepthwiseStage(k.scope(layer_scope(1)), variant.depthwise)
        last = None
        if variant.last:
            scope = k.scope(layer_scope(2))
            last = stage_of(scope, variant.last, worker, registers, MAX_STRIP_PIXELS)
        _each_band(k, first, depthwise, last)
    return jobs.finish(k, first.tile.lanes, first.tile.reserved_regs, registers is not None)


def _each_band(
    k: ir.Builder, first: DirectStage, depthwise: DepthwiseStage, last: DirectStage | None
) -> None:
    worker = first.worker
    images, bands, columns = boxes = depthwise.k.arguments("boxes", 3)
    previous_job = k.mutable("previous_job", -1)
    with jobs.each_job(k, worker) as job:
        extents = (images, columns, k.argument("chunks"), bands)
        n, across, chunk, down = jobs.unflatten(k, job, extents)
        band = walks(depthwise.k, jobs.flatten([n, down, across], boxes), rank=2)
        strip = _Strip.under(k, first, band, ir.equal(job, previous_job + 1) & (down > 0))
        k.assign(previous_job, job)
        shift = _band_shift(depthwise, band, worker * k.argument("band_size")) if last else 0
        _expand_and_filter(first, depthwise, strip, chunk, shift)
        if last:
            _project(last, band, shift)


def _expand_and_filter(
    first: DirectStage,
    depthwise: DepthwiseStage,
    strip: "_Strip",
    chunk: ir.Expr,
    dst_shift: ir.Value,
) -> None:
    """Runs the first two layers on one band, a panel of the chunk at a time."""
    k = strip.k
    width = first.tile.width
    box = strip.missing(first.k)
    first.read(box)
    begin = k.let("first_panel", chunk * k.argument("chunk"))
    end = ir.minimum(begin + k.argument("chunk"), first.k.argument("panels"))
    with k.loop("panel", end, start=begin) as panel:
        own = first.worker * k.argument("strips_size")
        start = k.let("strip_start", own + (panel - begin) * k.argument("strip_pitch"))
        strip.prepare(start)
        shift = k.let("shift", start - strip.corner - panel * width)
        first.compute(box, panel, shift)
        k.run("dn_free_registers")
        stop = ir.minimum((panel + 1) * width, depthwise.k.argument("channels"))
        depthwise.compute(strip.band, panel * width, stop, shift, dst_shift)


def _project(last: DirectStage, band: list[Walk], src_shift: ir.Value) -> None:
    """Runs the 1x1 layer on all the channels of one band."""
    box = [Walk.over(walk.dst, walk.length, walk.dst + walk.length) for walk in band]
    last.read(box, src_shift)
    last.compute_panels(box, 0, last.k.argument("panels"))


def _band_shift(depthwise: DepthwiseStage, band: list[Walk], start: ir.Expr) -> ir.Expr:
    """The shift that puts the depthwise stage's results for the band at `start` of its buffer."""
    n, *spatial = (walk.dst for walk in band)
    corner = depthwise.variant.fusion.offsets(depthwise.k, [n, 0, *spatial])["dst"]
    return depthwise.k.let("band_shift", start - corner)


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
        """`goes_on` says that this worker's last job was the band above, in the same channels."""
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
