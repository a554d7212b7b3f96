"""The work on one block of a weight gradient. `direct_gradient.py` explains it."""

from typing import NamedTuple

from ....ir import _dsl as ir
from ..._epilogue import Access
from ..._long_sums import BLOCK, BLOCKS_PER_CARRY, carry_stored
from ..shared import jobs
from ..shared import microkernel as micro
from ..shared.microkernel import Tile
from ..shared.pack import pair
from ..shared.patch import Stager
from ..shared.source import Source
from ..shared.walk import Walk, walks
from .gradient_slices import SliceBoxes
from .weight_sink import WeightSink

PIXELS = BLOCK  # in a box; this fixes the order of the sums, so it must not depend on the device
MAX_ROWS = 576


class DirectGradientVariant(NamedTuple):
    rank: int
    tile: Tile
    src: Source
    grad: Source
    dst: Access
    patch_planes: bool  # the patch keeps a plane for each channel, as the source does
    ragged_channels: bool
    ragged_panels: bool


class WeightBlock(NamedTuple):
    """The weights of one job: `channels` by `taps` rows, and `panels` panels of columns."""

    slice: ir.Expr
    group: ir.Expr
    first_channel: ir.Expr
    channels: ir.Expr
    first_tap: list[ir.Expr]
    taps: list[ir.Expr]
    left: ir.Expr  # the first column
    panels: ir.Expr

    @classmethod
    def of(cls, k: ir.Builder, variant: DirectGradientVariant, job: ir.Expr) -> "WeightBlock":
        counts = k.arguments("count", variant.rank + 4)
        number, group, channel_part, *tap_parts, chunk = jobs.unflatten(k, job, counts)

        def span(part: ir.Expr, size: str, total: ir.Expr) -> tuple[ir.Expr, ir.Expr]:
            """The first element of a part and its length, where the argument `size` is the most."""
            first = k.let("first", part * k.argument(size))
            return first, k.let("length", ir.minimum(k.argument(size), total - first))

        first_channel, channels = span(channel_part, "channels", k.argument("in_channels"))
        tap_spans = [
            span(part, f"taps{i}", k.argument(f"axis_kernel{i + 1}"))
            for i, part in enumerate(tap_parts)
        ]
        first_tap, taps = map(list, zip(*tap_spans, strict=True))
        width = variant.tile.width
        first_panel, panels = span(chunk, "chunk", ir.ceil_div(k.argument("out_channels"), width))
        left = k.let("left", first_panel * width)
        return cls(number, group, first_channel, channels, first_tap, taps, left, panels)


class DirectGradientStage:
    def __init__(self, k: ir.Builder, variant: DirectGradientVariant, worker: ir.Expr) -> None:
        self.k = k
        self.variant = variant
        self.tile = variant.tile
        self.patch, self.panels, self.partial, self.totals = (
            k.buffer(name, self.tile.scalar) for name in ("patch", "panels", "partial", "totals")
        )
        self.start = {
            name: k.let(f"{name}_start", worker * k.argument(f"{name}_size"))
            for name in ("patch", "panels", "partial")
        }
        # Where each row and each pixel lies in the patch.
        self.rows = k.allocate("rows", ir.Scalar.S64, MAX_ROWS + self.tile.rows)
        self.pixels = k.allocate("pixels", ir.Scalar.S64, PIXELS)
        if variant.ragged_panels:  # what lay in the spare columns might be slow to multiply
            self.clear("panels", self.panels)

    def run(self, block: WeightBlock) -> None:
        k = self.k
        corner = [block.slice, block.group, block.left, block.first_channel, *block.first_tap]
        sink = WeightSink(k, self.variant.dst, corner, block.channels, block.taps, MAX_ROWS)
        self.list_rows(sink)
        self.clear("partial", self.partial)
        boxes = SliceBoxes.of(k, block.slice)
        with k.loop("box", boxes.count) as number:
            with k.when((number > 0) & ir.equal(number % BLOCKS_PER_CARRY, 0)):
                self.carry(begun=number > BLOCKS_PER_CARRY)
            box = walks(k, boxes.first + number, self.variant.rank)
            pixels = self.list_pixels(box)
            if self.tile.takes_float_pairs:
                self.stage_pairs(block, box, pixels)
            else:
                self.stage_source(block, box)
                self.stage_gradient(block, box)
            self.multiply(block, sink, pixels)
        self.store(block, sink, has_totals=boxes.count > BLOCKS_PER_CARRY)

    def clear(self, name: str, buffer: ir.Buffer) -> None:
        with self.k.loop("i", self.k.argument(f"{name}_size"), step=self.tile.lanes) as i:
            self.k.store(buffer, self.start[name] + i, ir.Const(0, self.tile.type))

    def carry(self, begun: ir.Expr) -> None:
        lanes = self.tile.lanes
        with self.k.loop("i", self.k.argument("partial_size"), step=lanes) as i:
            carry_stored(self.k, self.totals, self.partial, self.start["partial"] + i, lanes, begun)

    def list_rows(self, sink: WeightSink) -> None:
        k = self.k
        pitches = [k.argument(f"tap_pitch{i + 1}") for i in range(self.variant.rank)]
        channel_pitch = k.argument("plane_size") if self.variant.patch_planes else 1
        with sink.each_row() as (row, channel, tap):
            at = self.start["patch"] + ir.dot(tap, pitches) + channel * channel_pitch
            k.store(self.rows, row, at)
        with k.loop("spare", self.tile.rows) as spare:  # a tile may reach past the last row
            k.store(self.rows, sink.rows + spare, self.start["patch"])

    def list_pixels(self, box: list[Walk]) -> ir.Expr:
        """Lists where each pixel lies in the patch, and returns the number of pixels."""
        k = self.k
        pixel = k.mutable("pixel", 0)
        with k.loops("j", [walk.length for walk in box]) as j:
            k.store(self.pixels, pixel, ir.dot(j, k.arguments("result_pitch", len(box))))
            k.assign(pixel, pixel + 1)
        return k.let("pixels", pixel)

    def stage_pairs(self, block: WeightBlock, box: list[Walk], pixels: ir.Expr) -> None:
        """Stages the box in both halves of the batch, and joins the two copies in the first."""
        k = self.k
        images, *spatial = box
        patch_half = k.let("patch_half", k.argument("patch_size") // 2)
        panels_half = k.let("panels_half", k.argument("panels_size") // 2)
        with k.when(images.src + k.argument("axis_src0") + images.length > k.argument("batch")):
            self.clear("patch", self.patch)  # the last image of an odd batch is paired with zeros
            self.clear("panels", self.panels)
        with k.loop("half", 2) as half:
            first = k.let("first", images.src + half * k.argument("axis_src0"))
            count = k.let("count", ir.minimum(images.length, k.argument("batch") - first))
            own = [images._replace(src=first, dst=first, length=count), *spatial]
            self.stage_source(block, own, half * patch_half)
            self.stage_gradient(block, own, half * panels_half)
        self.join(self.patch, self.start["patch"], patch_half, patch_half)
        with k.loop("panel", block.panels) as panel:
            self.join(self.panels, self.panel_at(panel), pixels * self.tile.width, panels_half)

    def join(self, buffer: ir.Buffer, start: ir.Expr, count: ir.Expr, distance: ir.Expr) -> None:
        lanes = self.tile.lanes
        with self.k.loop("i", start + count, start=start, step=lanes) as i:
            words = pair(ir.load(buffer, i, lanes), ir.load(buffer, i + distance, lanes))
            self.k.store(buffer, i, words)

    def stage_source(self, block: WeightBlock, box: list[Walk], shift: ir.Value = 0) -> None:
        """Stages what the block's taps read for the box."""
        batch, *spatial = box
        narrowed = [
            walk._replace(src=walk.src + first * walk.tap_step, taps=taps)
            for walk, first, taps in zip(spatial, block.first_tap, block.taps, strict=True)
        ]
        channel = block.group * self.k.argument("in_channels") + block.first_channel
        stager = Stager(
            self.k, self.variant.src, channel, block.channels, self.patch,
            self.start["patch"] + shift, self.tile.lanes, self.variant.ragged_channels,
        )  # fmt: skip
        stage = stager.stage_planes if self.variant.patch_planes else stager.stage
        stage([batch, *narrowed])

    def stage_gradient(self, block: WeightBlock, box: list[Walk], shift: ir.Value = 0) -> None:
        """Packs the box's gradients into panels."""
        k = self.k
        tile = self.tile
        out_channels = k.argument("out_channels")
        results = [Walk.over(walk.dst, walk.length, walk.dst + walk.length) for walk in box]
        with k.loop("panel", block.panels) as panel:
            column = k.let("column", block.left + panel * tile.width)
            Stager(
                k, self.variant.grad, block.group * out_channels + column,
                k.let("columns", ir.minimum(tile.width, out_channels - column)), self.panels,
                self.panel_at(panel) + shift, tile.lanes, self.variant.ragged_panels,
            ).stage_dense(results, tile.width)  # fmt: skip

    def panel_at(self, panel: ir.Expr) -> ir.Expr:
        return self.start["panels"] + panel * (PIXELS * self.tile.width)

    def partial_at(self, panel: ir.Expr, row: ir.Expr) -> ir.Expr:
        rows = self.k.argument("rows") + self.tile.rows
        return self.start["partial"] + (panel * rows + row) * self.tile.width

    def multiply(self, block: WeightBlock, sink: WeightSink, pixels: ir.Expr) -> None:
        """Each box is summed from 0 and then added, which keeps long sums accurate."""
        k = self.k
        tile = self.tile
        k.run("dn_free_registers")  # the masks of the staging would displace a sum
        with (
            k.loop("panel", block.panels) as panel,
            micro.row_tiles(k, tile, sink.rows) as (first, height),
        ):

            def product(count: int) -> None:
                starts = [k.let("row", ir.load(self.rows, first + r)) for r in range(count)]
                sums = micro.new_sums(k, tile, count)
                micro.multiply_add(
                    k, tile, sums, self.patch, starts, self.panels,
                    k.let("start", self.panel_at(panel)), pixels,
                    column=lambda step: ir.load(self.pixels, step),
                )  # fmt: skip
                at = k.let("at", self.partial_at(panel, first))
                micro.add_sums(k, tile, sums, self.partial, at)

            micro.for_height(k, tile, height, product)

    def store(self, block: WeightBlock, sink: WeightSink, has_totals: ir.Expr) -> None:
        k = self.k
        tile = self.tile
        with k.when(has_totals), k.loop("i", k.argument("partial_size"), step=tile.lanes) as i:
            at = k.let("at", self.start["partial"] + i)
            total = ir.load(self.totals, at, tile.lanes) + ir.load(self.partial, at, tile.lanes)
            k.store(self.partial, at, total)
        columns = ir.minimum(block.panels * tile.width, k.argument("out_channels") - block.left)
        with k.loop("column", columns, step=tile.lanes) as column:
            start = k.let("start", self.partial_at(column // tile.width, ir.index(0)))
            start = k.let("start", start + column % tile.width)
            sink.store(
                column, k.let("count", columns - column), tile.lanes,
                lambda row: ir.load(self.partial, start + row * tile.width, tile.lanes),
            )  # fmt: skip
