"""The kernel of a direct convolution: a loop over jobs, around one stage.

The stage reads a box, multiplies it by a panel, and hands the sums to a sink. The box's pixels are
the rows of the microkernel. Sums run over the taps in row-major order, and within a tap over the
channels.
"""

import functools
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

from ....ir import _dsl as ir
from ..._epilogue import Fusion
from ..._long_sums import PRODUCT_BLOCK, BlockedSums
from ..._recipe import kernel_writer
from ..shared import amx, jobs, weight_sums
from ..shared import microkernel as micro
from ..shared.microkernel import Prefetch, Tile
from ..shared.pack import PACKED
from ..shared.patch import Stager
from ..shared.source import Source
from ..shared.walk import Walk, walks
from .sinks import ChannelSink, Columns, PlaneSink

MAX_BLOCK = 512  # pixels in a box
MAX_LISTED = 1024  # words in a panel whose places are listed


class DirectVariant(NamedTuple):
    rank: int
    transposed: bool
    tile: Tile
    slices: int  # the weights are packed in panels of so many times the tile's width
    src: Source
    fusion: Fusion
    staged: bool  # the source is copied to a patch first
    merged: bool  # a row of taps is one run of the microkernel, so that few channels fill its loop
    listed: bool  # all the runs are joined into one, through a list of where each word lies
    patch_planes: bool  # the patch keeps a plane for each channel, as the source does
    byte_planes: int  # the source has so many planes of bytes, which are interleaved; or 0
    rgb: bool  # the source has three channels of bfloat16, which are padded to two pairs
    long: bool  # it sums in blocks
    spaced: bool  # a box takes every few results of a row
    ragged_run: bool  # a run is no multiple of the microkernel's unrolling
    ragged_channels: bool  # the source's channels do not fill the last vector
    ragged_panels: bool  # the result's channels do not fill the last panel


@kernel_writer
def kernel(variant: DirectVariant) -> ir.Kernel:
    k = ir.Builder("convolution")
    worker = jobs.worker(k)
    stage = DirectStage(k, variant, worker)
    chunk = k.argument("chunk")
    ready_box = k.mutable("ready_box", -1)
    with jobs.each_job(k, worker) as job:
        box_index, part = jobs.unflatten(k, job, (0, k.argument("chunks")))
        box = walks(k, box_index, variant.rank, variant.transposed)
        with k.when(ir.unequal(box_index, ready_box)):
            k.assign(ready_box, box_index)
            stage.read(box)
        end = ir.minimum((part + 1) * chunk, k.argument("panels"))
        with k.loop("panel", end, start=part * chunk) as panel:
            stage.compute(box, panel)
    return jobs.finish(k, variant.tile.lanes, reserved_regs=variant.tile.rows + 5)


class DirectStage:
    """`read` takes in a box of up to `capacity` pixels, and `compute` then gives its results.

    Between two stages, "src" or "dst" is a buffer that holds only a part of the tensor. The stage
    still works in the whole tensor's coordinates, and adds a `shift` to its offsets in that buffer.
    """

    def __init__(
        self, k: ir.Builder, variant: DirectVariant, worker: ir.Expr, capacity: int = MAX_BLOCK
    ) -> None:
        self.k = k
        self.variant = variant
        self.tile = tile = variant.tile
        self.worker = worker
        self.a = k.buffer("patch" if variant.staged else "src", tile.staged)
        self.b = k.buffer(PACKED, tile.scalar)
        self.pitch = ir.index(tile.width * variant.slices)  # between the steps of a packed panel
        self.words = k.argument("words")
        self.sink: ChannelSink | PlaneSink
        if variant.fusion.along_rows:
            self.sink = PlaneSink(k, variant.fusion, tile, worker, variant.spaced)
        else:
            self.sink = ChannelSink(k, variant.fusion, tile, capacity, variant.ragged_panels)
        self.pixels = k.mutable("pixels", 0)
        self.rows = k.allocate("rows", ir.Scalar.S64, capacity + tile.rows)  # each pixel's, in A
        # A transposed box has its own taps: for each axis their count, and the first one's weight.
        self.taps = k.allocate("taps", ir.Scalar.S64, 2 * variant.rank)
        self.zero = (
            variant.src.staged_zero(k) if variant.src.is_compensated(tile.instruction) else None
        )
        self.listing = self._list_words() if variant.listed else None

    def read(self, box: list[Walk], shift: ir.Value = 0) -> None:
        k = self.k
        start = self._stage(box) if self.variant.staged else self._in_place(box) + shift
        pitches = k.arguments("result_pitch", len(box))
        k.assign(self.pixels, 0)
        with k.loops("j", [walk.length for walk in box]) as j:
            k.store(self.rows, self.pixels, start + ir.dot(j, pitches))
            self.sink.locate(self.pixels, list(map(Walk.result, box, j)))
            k.assign(self.pixels, self.pixels + 1)
        with k.loop("spare", self.tile.rows) as spare:  # a tile may reach past the last pixel
            k.store(self.rows, self.pixels + spare, start)
            self.sink.locate(self.pixels + spare, [walk.dst for walk in box])
        for i, walk in enumerate(box[1:] if self.variant.transposed else ()):
            k.store(self.taps, 2 * i, walk.taps)
            k.store(self.taps, 2 * i + 1, walk.weight)

    def compute(self, box: list[Walk], panel: ir.Expr, shift: ir.Value = 0) -> None:
        """The results of the box that was read last, in one panel of channels."""
        k = self.k
        tile = self.tile
        group, own = self._group_of(panel)
        first_channel = k.let("first_channel", group * k.argument("in_channels"))
        weights = self._weights(panel, group, own)
        prefetch = self._prefetch_after(panel)
        pixels = k.let("pixels", self.pixels)
        compensation = self._compensation(weights, group, own)
        columns = Columns(group, k.let("column", own * tile.width), ir.index(shift))
        with (
            amx.registers(k, tile) as registers,
            k.group(ir.MASK_GROUP),
            micro.row_tiles(k, tile, pixels) as (first, height),
        ):

            def multiply_tiles(registers: amx.TileRegisters) -> None:
                operands = amx.AmxOperands(
                    self.a,
                    lambda r: ir.load(self.rows, first + r) + first_channel,
                    self.b,
                    self.pitch,
                )
                runs = functools.partial(self._matrix_runs, weights)
                with registers.product(operands, runs, height) as (r, sums):
                    if compensation is not None:
                        micro.compensate(k, tile, sums, compensation, 0)
                    self.sink.take(sums, first + r, pixels, columns)
                    self.sink.end_tile(first + r, ir.index(1), columns)

            def multiply(rows: int) -> None:
                self.sink.prefetch(first, rows, columns)
                starts = (ir.load(self.rows, first + r) + first_channel for r in range(rows))
                named = [k.let("row", start) for start in starts]
                sums = micro.new_sums(k, tile, rows)
                if compensation is not None:
                    micro.compensate(k, tile, sums, compensation, 0)
                self._multiply_add(sums, named, weights, prefetch)
                self.sink.take(sums, first, pixels, columns)

            if registers:
                multiply_tiles(registers)
            else:
                micro.for_height(k, tile, height, multiply)
                self.sink.end_tile(first, ir.minimum(height, pixels - first), columns)
        self.sink.end_box(box, columns)

    def _stage(self, box: list[Walk]) -> ir.Expr:
        """Copies the box's source to this worker's patch, and returns where that starts."""
        k = self.k
        start = k.let("start", self.worker * k.argument("patch_size"))
        src = self.variant.src
        channels = k.argument("channels")
        ragged = self.variant.ragged_channels
        stager = Stager(k, src, ir.index(0), channels, self.a, start, self.tile.lanes, ragged)
        if self.variant.byte_planes:
            stager.stage_interleaved(box, self.variant.byte_planes)
        elif self.variant.rgb:
            stager.stage_rgb(box)
        elif self.variant.patch_planes:
            stager.stage_planes(box)
        else:
            stager.stage(box)
        return start

    def _in_place(self, box: list[Walk]) -> ir.Expr:
        batch, *spatial = (walk.src for walk in box)
        return ir.dot([batch, 0, *spatial], self.variant.src.strides(self.k))

    def _group_of(self, panel: ir.Expr) -> list[ir.Expr]:
        """The panel's group, and its number within that."""
        if self.variant.merged:
            return [ir.index(0), panel]
        return jobs.unflatten(self.k, panel, (0, self.k.argument("group_panels")))

    def _weights(self, panel: ir.Expr, group: ir.Expr, own: ir.Expr) -> ir.Expr:
        """Where the panel starts in the packed weights."""
        k = self.k
        slices = self.variant.slices
        if slices == 1:
            return panel * k.argument("panel_size")
        packed = group * k.argument("packed_group_panels") + own // slices
        return k.let("weights", packed * k.argument("panel_size") + own % slices * self.tile.width)

    def _prefetch_after(self, panel: ir.Expr) -> Prefetch | None:
        if self.variant.slices > 1:  # the next panel is then another worker's
            return None
        k = self.k
        following = ir.select(panel + 1 < k.argument("panels"), panel + 1, 0)
        cursor = k.mutable("ahead", following * k.argument("panel_size"))
        return Prefetch(cursor, k.argument("rate"))

    def _compensation(self, weights: ir.Expr, group: ir.Expr, own: ir.Expr) -> ir.Buffer | None:
        """What the source's zero point adds to each of the panel's sums, if that needs undoing."""
        if self.zero is None:
            return None
        k = self.k
        stored = k.allocate("compensation", self.tile.scalar, self.tile.width)
        if self.variant.transposed:  # each box takes its own share of the taps
            sums = micro.new_sums(k, self.tile, 1)
            with self._runs() as (_, word):
                at = weights + word * self.pitch
                micro.add_compensation(
                    k, self.tile, sums, self.zero, self.b, at, self.words, self.pitch
                )
        else:
            column = group * k.argument("packed_group_panels") * self.pitch + own * self.tile.width
            sums = weight_sums.compensation(k, self.tile, self.zero, column)
        micro.store_sums(k, self.tile, sums, stored, 0)
        return stored

    def _list_words(self) -> ir.Buffer:
        """For each word of a panel, how far its elements lie in the patch from the first word's."""
        k = self.k
        listing = k.allocate("listing", ir.Scalar.S64, MAX_LISTED)
        with self._runs() as (distance, first), k.loop("word", self.words) as word:
            within = word * self.tile.depth
            if self.variant.patch_planes:
                tap, channel = jobs.unflatten(k, word, (0, k.argument("channels")))
                within = tap + channel * k.argument("plane_size")
            k.store(listing, first + word, distance + within)
        return listing

    @contextmanager
    def _runs(self) -> Iterator[tuple[ir.Expr, ir.Expr]]:
        """Loops over the taps, or rows of taps. Gives their distance in A and first word in B."""
        k = self.k
        variant = self.variant
        axes = range(1, variant.rank + 1 - variant.merged) if variant.staged else range(0)
        kernels: list[ir.Expr] = [k.argument(f"axis_kernel{i}", low=1) for i in axes]
        counts = [ir.load(self.taps, 2 * i - 2) for i in axes] if variant.transposed else kernels
        with k.loops("tap", counts) as tap:
            distance = k.let("distance", ir.dot(tap, [k.argument(f"tap_pitch{i}") for i in axes]))
            if variant.transposed:
                tap = [
                    ir.load(self.taps, 2 * i - 1) - t * k.argument(f"period{i}")
                    for i, t in zip(axes, tap, strict=True)
                ]
            yield distance, k.let("first_word", jobs.flatten(tap, kernels) * self.words)

    @contextmanager
    def _matrix_runs(self, weights: ir.Expr) -> Iterator[amx.AmxRun]:
        with self._runs() as (distance, first):
            yield amx.AmxRun(distance, self.k.let("at", weights + first * self.pitch), self.words)

    def _multiply_add(
        self, sums: micro.Sums, rows: list[ir.Expr], weights: ir.Expr, prefetch: Prefetch | None
    ) -> None:
        k = self.k
        add = functools.partial(micro.multiply_add, k, self.tile, sums, self.a, pitch=self.pitch)
        if self.listing:  # were this unrolled, the compiler would load too early, and spill
            column = functools.partial(ir.load, self.listing)
            add(rows, self.b, weights, k.argument("panel_words"), unrolled=False, column=column)
            return
        registers = [total for row in sums for total in row]
        blocks = BlockedSums(k, registers, PRODUCT_BLOCK, self.variant.long)
        ragged = self.variant.ragged_run
        with self._runs() as (distance, first), blocks.pieces(first, self.words) as (done, words):
            starts = [k.let("row", row + distance + done * self.tile.depth) for row in rows]
            at = k.let("at", weights + (first + done) * self.pitch)
            add(starts, self.b, at, words, ragged=ragged, prefetch=prefetch)
        blocks.finish()
