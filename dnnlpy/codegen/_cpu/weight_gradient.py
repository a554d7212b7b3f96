"""The gradients of a convolution's weights and bias.

A job owns a block of the weights and goes through all pixels, box by box and in order, so nothing
is added atomically. In the microkernel a row is one input channel at one tap, and a step one pixel.
"""

import math
from typing import NamedTuple

from ..._problems.problem import WeightGradient
from ...ir import _dsl as ir
from .._epilogue import Access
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

_PIXELS = 256  # in a box; it fixes the order of the sums, so it depends on no device
_MAX_ROWS = 576
_MAX_CHANNELS = 128
_MAX_COLUMNS = 128


class _Variant(NamedTuple):
    rank: int
    tile: Tile
    src: Source
    grad: Source
    dst: Access
    ragged_channels: bool
    ragged_panels: bool


def plan(problem: WeightGradient, tensors: Tensors, target: Target, schedule: Schedule) -> Plan:
    launches = [channel_sums.bias_gradient(problem, tensors, target)] * (
        tensors["grad_bias"].size > 0
    )
    if not tensors["dst"].size:
        return Plan(f"{target.path}:weight_gradient", tuple(launches))
    if problem.in_channels == problem.out_channels == 1:
        launches.append(channel_sums.depthwise_gradient(problem, tensors, target))
        return Plan(f"{target.path}:depthwise_weight_gradient", tuple(launches))
    tile = Tile.fitting(problem.out_channels, problem.sum_type, target)
    lattice, kernel = Lattice.of(problem.batch, problem.axes, False), tensors["dst"].shape[3:]
    most_channels = min(_MAX_ROWS // math.prod(kernel), _MAX_CHANNELS)
    channels = min(
        jobs.even_part(problem.in_channels, most_channels, tile.lanes), problem.in_channels
    )
    taps = jobs.box_of(kernel, _MAX_ROWS // channels)  # so a job stages only what its taps read
    rows, panels = channels * math.prod(taps), tile.panels(problem.out_channels)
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
        "carried": chunk * (rows + tile.rows) * tile.width,
    }
    values = stride_values(tensors) | lattice.values(box) | patch.values | numbered("count", counts)
    values |= {f"{name}_size": size for name, size in sizes.items()}
    values |= {"in_channels": problem.in_channels, "out_channels": problem.out_channels}
    values |= {"channels": channels, "rows": rows, "chunk": chunk} | numbered("taps", taps)
    values["all_boxes"] = math.prod(lattice.counts(box))
    variant = _Variant(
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
def _kernel(variant: _Variant) -> ir.Kernel:
    k = ir.Builder("weight_gradient")
    _Writer(k, variant).write()
    return jobs.finish(k, variant.tile.lanes, reserved_regs=variant.tile.rows + 5)


class _Writer:
    def __init__(self, k: ir.Builder, variant: _Variant) -> None:
        self.k, self.variant, self.tile = k, variant, variant.tile
        self.worker = jobs.worker(k)
        self.patch, self.panels, self.carried = (
            k.buffer(name, self.tile.scalar) for name in ("patch", "panels", "carried")
        )
        self.start = {
            name: k.let(f"{name}_start", self.worker * k.argument(f"{name}_size"))
            for name in ("patch", "panels", "carried")
        }
        # Where each row lies in the patch and in the result, and each pixel in the patch.
        self.rows = k.allocate("rows", ir.Scalar.S64, _MAX_ROWS + 2 * self.tile.rows)
        self.places = k.allocate("places", ir.Scalar.S64, _MAX_ROWS + 2 * self.tile.rows)
        self.pixels = k.allocate("pixels", ir.Scalar.S64, _PIXELS)

    def write(self) -> None:
        k, tile = self.k, self.tile
        channels, rows, chunk = (k.argument(name) for name in ("channels", "rows", "chunk"))
        if self.variant.ragged_panels:  # what lay in the spare columns might be slow to multiply
            self.clear(self.panels)
        with jobs.each_job(k, self.worker) as job:
            self.group, channel_block, *tap_blocks, row_block, part = jobs.unflatten(
                k, job, k.arguments("count", self.variant.rank + 4)
            )
            self.choose_taps(tap_blocks)
            channel = k.let("channel", channel_block * channels)
            own_channels = k.let(
                "channels", ir.minimum(channels, k.argument("in_channels") - channel)
            )
            left_rows = math.prod(self.taps, start=own_channels) - row_block * rows
            self.count = k.let("count", ir.maximum(ir.minimum(rows, left_rows), 0))
            self.left = k.let("left", part * chunk * tile.width)
            left_panels = ir.ceil_div(k.argument("out_channels") - self.left, tile.width)
            self.chunk = k.let("chunk", ir.minimum(chunk, left_panels))
            self.list_rows(channel, row_block * rows)
            self.clear(self.carried)
            with k.loop("box", k.argument("all_boxes")) as box_index:
                batch, *spatial = walks(k, box_index, self.variant.rank)
                box = [batch] + [
                    walk._replace(src=walk.src + first * walk.tap_step, taps=taps)
                    for walk, first, taps in zip(spatial, self.first_tap, self.taps, strict=True)
                ]
                Stager(
                    k, self.variant.src, self.group * k.argument("in_channels") + channel,
                    own_channels, self.patch, self.start["patch"], tile.lanes,
                    self.variant.ragged_channels,
                ).stage(box)  # fmt: skip
                self.multiply(self.stage_gradient(box))
            self.finish()

    def choose_taps(self, blocks: list[ir.Expr]) -> None:
        k, self.first_tap, self.taps = self.k, [], []
        for i, (block, size) in enumerate(
            zip(blocks, k.arguments("taps", len(blocks)), strict=True)
        ):
            first = k.let("first_tap", block * size)
            self.first_tap.append(first)
            self.taps.append(
                k.let("taps", ir.minimum(size, k.argument(f"axis_kernel{i + 1}") - first))
            )

    def clear(self, buffer: ir.Buffer) -> None:
        with self.k.loop("i", self.k.argument(f"{buffer.name}_size"), step=self.tile.lanes) as i:
            self.k.store(buffer, self.start[buffer.name] + i, ir.Const(0, self.tile.type))

    def list_rows(self, channel: ir.Expr, first: ir.Expr) -> None:
        k, axes = self.k, range(1, self.variant.rank + 1)
        with k.loop("r", self.count + self.tile.rows) as r:
            c, *tap = jobs.unflatten(k, ir.select(r < self.count, first + r, 0), (0, *self.taps))
            shift = ir.dot(tap, [k.argument(f"tap_pitch{i}") for i in axes])
            k.store(self.rows, r, self.start["patch"] + shift + c)
            tap = [first + t for first, t in zip(self.first_tap, tap, strict=True)]
            place = ir.dot([self.group, 0, channel + c, *tap], self.variant.dst.bind(k)[1])
            k.store(self.places, r, place)

    def stage_gradient(self, box: list[Walk]) -> ir.Expr:
        """Packs the box's gradients into panels, lists its pixels, and returns their number."""
        k, tile, grad = self.k, self.tile, self.variant.grad
        pixel, out_channels = k.mutable("pixel", 0), k.argument("out_channels")
        with k.loops("j", [walk.length for walk in box]) as j:
            k.store(self.pixels, pixel, ir.dot(j, k.arguments("result_pitch", len(box))))
            k.assign(pixel, pixel + 1)
        results = [Walk.over(walk.dst, walk.length, walk.dst + walk.length) for walk in box]
        with k.loop("panel", self.chunk) as panel:
            column = k.let("column", self.left + panel * tile.width)
            Stager(
                k, grad, self.group * out_channels + column,
                k.let("columns", ir.minimum(tile.width, out_channels - column)), self.panels,
                self.start["panels"] + panel * (_PIXELS * tile.width), tile.lanes,
                self.variant.ragged_panels,
            ).stage_dense(results, tile.width)  # fmt: skip
        return k.let("pixels", pixel)

    def carried_at(self, panel: ir.Expr, row: ir.Expr) -> ir.Expr:
        rows = self.k.argument("rows") + self.tile.rows
        return self.start["carried"] + (panel * rows + row) * self.tile.width

    def multiply(self, pixels: ir.Expr) -> None:
        """Each box is summed from 0 and then added, which keeps long sums accurate."""
        k, tile = self.k, self.tile
        with (
            k.loop("panel", self.chunk) as panel,
            micro.row_tiles(k, tile, self.count) as (first, height),
        ):

            def product(count: int) -> None:
                rows = [k.let("row", ir.load(self.rows, first + r)) for r in range(count)]
                sums = micro.new_sums(k, tile, count)
                micro.multiply_add(
                    k, tile, sums, self.patch, rows, self.panels,
                    k.let("start", self.start["panels"] + panel * (_PIXELS * tile.width)), pixels,
                    column=lambda step: ir.load(self.pixels, step),
                )  # fmt: skip
                micro.add_sums(
                    k, tile, sums, self.carried, k.let("at", self.carried_at(panel, first))
                )

            micro.for_height(k, tile, height, product)

    def finish(self) -> None:
        k, tile, (dst, strides) = self.k, self.tile, self.variant.dst.bind(self.k)
        with (
            k.loop("panel", self.chunk) as panel,
            k.loop("lane", tile.width, step=tile.lanes) as lane,
        ):
            column = k.let("column", self.left + panel * tile.width + lane)
            mask = lanes_below(
                column, tile.lanes, k.argument("out_channels"), self.variant.ragged_panels
            )
            with k.group(ir.MASK_GROUP), k.loop("r", self.count) as r:
                total = ir.load(self.carried, self.carried_at(panel, r) + lane, tile.lanes)
                at = ir.load(self.places, r) + column * strides[1]
                k.store(dst, at, ir.cast(total, dst.scalar), strides[1], mask)
