"""The gradients of a convolution's weights and bias.

A job owns a block of the weights and goes through all pixels, box by box and in order, so nothing
is added atomically. In the microkernel a row is one input channel at one tap, and a step one pixel.
"""

import math
from typing import NamedTuple

from ..._problems.problem import WeightGradient
from ...ir import _dsl as ir
from .._epilogue import Access
from .._long_sums import BLOCK, BLOCKS_PER_CARRY, carry_stored
from .._plan import Plan, Tensors, ceil_div, numbered, round_up, stride_values
from .._recipe import kernel_writer
from .._schedule import Schedule
from .._target import Target
from . import channel_sums, jobs
from . import microkernel as micro
from .microkernel import Tile
from .patch import Patch, Stager, staggered
from .source import Source, lanes_below
from .walk import Lattice, Walk, walks

_PIXELS = BLOCK  # in a box; this fixes the order of the sums, so it must not depend on the device
_MAX_ROWS = 576
_MAX_CHANNELS = 128
_MAX_COLUMNS = 128


class _WeightGradientVariant(NamedTuple):
    rank: int
    tile: Tile
    src: Source
    grad: Source
    dst: Access
    ragged_channels: bool
    ragged_panels: bool


def plan(problem: WeightGradient, tensors: Tensors, target: Target, schedule: Schedule) -> Plan:
    launches = []
    if "grad_bias" in tensors and tensors["grad_bias"].size:
        launches.append(channel_sums.bias_gradient(problem, tensors, target))
    if not tensors["dst"].size:
        return Plan(f"{target.path}:weight_gradient", tuple(launches))
    if problem.in_channels == problem.out_channels == 1:
        launches.append(channel_sums.depthwise_gradient(problem, tensors, target))
        return Plan(f"{target.path}:depthwise_weight_gradient", tuple(launches))
    tile = Tile.fitting(problem.out_channels, problem.sum_type, target)
    lattice = Lattice.of(problem.batch, problem.axes, False)
    kernel = tensors["dst"].shape[3:]
    most_channels = min(_MAX_ROWS // math.prod(kernel), _MAX_CHANNELS)
    channels = min(
        jobs.even_part(problem.in_channels, most_channels, tile.lanes), problem.in_channels
    )
    taps = jobs.box_of(kernel, _MAX_ROWS // channels)  # so a job stages only what its taps read
    rows = channels * math.prod(taps)
    panels = tile.panels(problem.out_channels)
    counts = [
        problem.groups,
        ceil_div(problem.in_channels, channels),
        *map(ceil_div, kernel, taps),
        1,
    ]
    if math.prod(counts) * panels < target.compute_units:  # too few jobs: cut the rows finer
        rows = jobs.even_part(rows, ceil_div(rows, target.compute_units), tile.rows)
        counts[-1] = ceil_div(channels * math.prod(taps), rows)
    wanted = ceil_div(target.compute_units, math.prod(counts))
    chunk = jobs.even_part(panels, min(_MAX_COLUMNS // tile.width, ceil_div(panels, wanted)))
    counts.append(ceil_div(panels, chunk))
    box = lattice.box(_PIXELS)
    axes = [axis._replace(kernel=n) for axis, n in zip(lattice.axes, (1, *taps), strict=True)]
    patch = Patch.of(axes, box, staggered(channels))
    sizes = {
        "patch": round_up(patch.size, 64),
        "panels": chunk * _PIXELS * tile.width,
        "partial": chunk * (rows + tile.rows) * tile.width,
    }
    boxes = math.prod(lattice.counts(box))
    sizes["totals"] = sizes["partial"] if boxes > BLOCKS_PER_CARRY else 0
    values = stride_values(tensors) | lattice.values(box) | patch.values | numbered("count", counts)
    values |= {f"{name}_size": size for name, size in sizes.items()}
    values |= {"in_channels": problem.in_channels, "out_channels": problem.out_channels}
    values |= {"channels": channels, "rows": rows, "chunk": chunk} | numbered("taps", taps)
    values["all_boxes"] = boxes
    variant = _WeightGradientVariant(
        len(problem.axes),
        tile,
        Source.of("src", tensors, 1),
        Source.of("grad", tensors, 1),
        Access.of("dst", tensors["dst"], 1),
        ragged_channels=problem.in_channels % tile.lanes != 0,
        ragged_panels=problem.out_channels % tile.width != 0,
    )
    run = jobs.launch(_kernel(variant), values, math.prod(counts), target)
    scratch = {name: run.groups[0] * size * tile.scalar.size for name, size in sizes.items()}
    return Plan(f"{target.path}:weight_gradient", (*launches, run), scratch)


@kernel_writer
def _kernel(variant: _WeightGradientVariant) -> ir.Kernel:
    k = ir.Builder("weight_gradient")
    worker = jobs.worker(k)
    stage = _WeightGradientStage(k, variant, worker)
    with jobs.each_job(k, worker) as job:
        stage.run(job)
    return jobs.finish(k, variant.tile.lanes, reserved_regs=variant.tile.rows + 5)


class _WeightBlock(NamedTuple):
    """The weights of one job: `rows` pairs of an input channel and a tap, by `panels` panels."""

    group: ir.Expr
    first_channel: ir.Expr
    channels: ir.Expr
    first_tap: list[ir.Expr]
    taps: list[ir.Expr]
    first_row: ir.Expr
    rows: ir.Expr
    left: ir.Expr
    panels: ir.Expr

    @classmethod
    def of(cls, k: ir.Builder, variant: _WeightGradientVariant, job: ir.Expr) -> "_WeightBlock":
        counts = k.arguments("count", variant.rank + 4)
        group, channel_part, *tap_parts, row_part, chunk = jobs.unflatten(k, job, counts)

        def span(part: ir.Expr, size: str, total: ir.Expr) -> tuple[ir.Expr, ir.Expr]:
            """The first element of a part and its length, where the argument `size` is the most."""
            first = k.let("first", part * k.argument(size))
            return first, k.let(
                "length", ir.maximum(ir.minimum(k.argument(size), total - first), 0)
            )

        first_channel, channels = span(channel_part, "channels", k.argument("in_channels"))
        tap_spans = [
            span(part, f"taps{i}", k.argument(f"axis_kernel{i + 1}"))
            for i, part in enumerate(tap_parts)
        ]
        first_tap, taps = map(list, zip(*tap_spans, strict=True))
        first_row, rows = span(row_part, "rows", math.prod(taps, start=channels))
        width = variant.tile.width
        first_panel, panels = span(chunk, "chunk", ir.ceil_div(k.argument("out_channels"), width))
        left = k.let("left", first_panel * width)
        return cls(group, first_channel, channels, first_tap, taps, first_row, rows, left, panels)


class _WeightGradientStage:
    def __init__(self, k: ir.Builder, variant: _WeightGradientVariant, worker: ir.Expr) -> None:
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
        # Where each row lies in the patch and in the result, and each pixel in the patch.
        self.rows = k.allocate("rows", ir.Scalar.S64, _MAX_ROWS + 2 * self.tile.rows)
        self.places = k.allocate("places", ir.Scalar.S64, _MAX_ROWS + 2 * self.tile.rows)
        self.pixels = k.allocate("pixels", ir.Scalar.S64, _PIXELS)
        if variant.ragged_panels:  # what lay in the spare columns might be slow to multiply
            self.clear("panels", self.panels)

    def run(self, job: ir.Expr) -> None:
        k = self.k
        block = _WeightBlock.of(k, self.variant, job)
        self.list_rows(block)
        self.clear("partial", self.partial)
        with k.loop("box", k.argument("all_boxes")) as number:
            with k.when((number > 0) & ir.equal(number % BLOCKS_PER_CARRY, 0)):
                self.carry(begun=number > BLOCKS_PER_CARRY)
            box = walks(k, number, self.variant.rank)
            self.stage_source(block, box)
            self.multiply(block, self.stage_gradient(block, box))
        self.store(block)

    def clear(self, name: str, buffer: ir.Buffer) -> None:
        with self.k.loop("i", self.k.argument(f"{name}_size"), step=self.tile.lanes) as i:
            self.k.store(buffer, self.start[name] + i, ir.Const(0, self.tile.type))

    def carry(self, begun: ir.Expr) -> None:
        lanes = self.tile.lanes
        with self.k.loop("i", self.k.argument("partial_size"), step=lanes) as i:
            carry_stored(self.k, self.totals, self.partial, self.start["partial"] + i, lanes, begun)

    def list_rows(self, block: _WeightBlock) -> None:
        k = self.k
        tap_pitches = [k.argument(f"tap_pitch{i + 1}") for i in range(self.variant.rank)]
        with k.loop("r", block.rows + self.tile.rows) as r:
            row = ir.select(r < block.rows, block.first_row + r, 0)
            c, *tap = jobs.unflatten(k, row, (0, *block.taps))
            k.store(self.rows, r, self.start["patch"] + ir.dot(tap, tap_pitches) + c)
            tap = [first + t for first, t in zip(block.first_tap, tap, strict=True)]
            position: list[ir.Value] = [block.group, 0, block.first_channel + c, *tap]
            k.store(self.places, r, ir.dot(position, self.variant.dst.bind(k)[1]))

    def stage_source(self, block: _WeightBlock, box: list[Walk]) -> None:
        """Stages what the block's taps read for the box."""
        batch, *spatial = box
        narrowed = [
            walk._replace(src=walk.src + first * walk.tap_step, taps=taps)
            for walk, first, taps in zip(spatial, block.first_tap, block.taps, strict=True)
        ]
        channel = block.group * self.k.argument("in_channels") + block.first_channel
        Stager(
            self.k, self.variant.src, channel, block.channels, self.patch, self.start["patch"],
            self.tile.lanes, self.variant.ragged_channels,
        ).stage([batch, *narrowed])  # fmt: skip

    def stage_gradient(self, block: _WeightBlock, box: list[Walk]) -> ir.Expr:
        """Packs the box's gradients into panels, lists its pixels, and returns their number."""
        k = self.k
        tile = self.tile
        out_channels = k.argument("out_channels")
        pixel = k.mutable("pixel", 0)
        with k.loops("j", [walk.length for walk in box]) as j:
            k.store(self.pixels, pixel, ir.dot(j, k.arguments("result_pitch", len(box))))
            k.assign(pixel, pixel + 1)
        results = [Walk.over(walk.dst, walk.length, walk.dst + walk.length) for walk in box]
        with k.loop("panel", block.panels) as panel:
            column = k.let("column", block.left + panel * tile.width)
            Stager(
                k, self.variant.grad, block.group * out_channels + column,
                k.let("columns", ir.minimum(tile.width, out_channels - column)), self.panels,
                self.panel_at(panel), tile.lanes, self.variant.ragged_panels,
            ).stage_dense(results, tile.width)  # fmt: skip
        return k.let("pixels", pixel)

    def panel_at(self, panel: ir.Expr) -> ir.Expr:
        return self.start["panels"] + panel * (_PIXELS * self.tile.width)

    def partial_at(self, panel: ir.Expr, row: ir.Expr) -> ir.Expr:
        rows = self.k.argument("rows") + self.tile.rows
        return self.start["partial"] + (panel * rows + row) * self.tile.width

    def multiply(self, block: _WeightBlock, pixels: ir.Expr) -> None:
        """Each box is summed from 0 and then added, which keeps long sums accurate."""
        k = self.k
        tile = self.tile
        with (
            k.loop("panel", block.panels) as panel,
            micro.row_tiles(k, tile, block.rows) as (first, height),
        ):

            def product(count: int) -> None:
                rows = [k.let("row", ir.load(self.rows, first + r)) for r in range(count)]
                sums = micro.new_sums(k, tile, count)
                micro.multiply_add(
                    k, tile, sums, self.patch, rows, self.panels,
                    k.let("start", self.panel_at(panel)), pixels,
                    column=lambda step: ir.load(self.pixels, step),
                )  # fmt: skip
                at = k.let("at", self.partial_at(panel, first))
                micro.add_sums(k, tile, sums, self.partial, at)

            micro.for_height(k, tile, height, product)

    def store(self, block: _WeightBlock) -> None:
        k = self.k
        tile = self.tile
        dst, strides = self.variant.dst.bind(k)
        has_totals = k.argument("all_boxes") > BLOCKS_PER_CARRY
        with (
            k.loop("panel", block.panels) as panel,
            k.loop("lane", tile.width, step=tile.lanes) as lane,
        ):
            column = k.let("column", block.left + panel * tile.width + lane)
            end = k.argument("out_channels")
            mask = lanes_below(column, tile.lanes, end, self.variant.ragged_panels)
            with k.group(ir.MASK_GROUP), k.loop("r", block.rows) as r:
                at = k.let("at", self.partial_at(panel, r) + lane)
                total = ir.load(self.totals, at, tile.lanes, mask=has_totals)
                total += ir.load(self.partial, at, tile.lanes)
                to = ir.load(self.places, r) + column * strides[1]
                k.store(dst, to, ir.cast(total, dst.scalar), strides[1], mask)
