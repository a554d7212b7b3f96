"""Winograd convolution in one launch, with every intermediate in a core's own cache.

A job is a block of tiles and one panel of output channels. A worker transforms a block's source
once. For each panel it then runs one small product for each point of the transform, and transforms
each tile back into the epilogue. A tile that comes out not finite is computed again, directly.
"""

import functools
import math
from typing import NamedTuple

from ..._problems.problem import Conv
from ...ir import _dsl as ir
from .._epilogue import Fusion, parameter_values
from .._plan import Plan, Tensors, ceil_div, numbered, round_up, stride_values
from .._schedule import Schedule
from .._target import Target
from . import jobs
from . import microkernel as micro
from .bilinear import Bilinear, Stages, flat, minimal_filter
from .microkernel import Prefetch, Tile
from .pack import PACKED
from .source import Source, lanes_below

MAX_BLOCK = 96
TILE_NAMES = ("tile_d", "tile_h", "tile_w")
_STAGE_CHANNELS = 64
_STAGGER = 16  # words between the points' planes, which would else share their cache sets

Form = tuple[int, int, int]  # along one axis: results in a tile, taps, stride


class _Variant(NamedTuple):
    forms: tuple[Form, ...]
    tile: Tile
    src: Source
    weights: Source
    fusion: Fusion
    ragged_channels: bool
    ragged_panels: bool


def forms_of(problem: Conv, schedule: Schedule) -> tuple[Form, ...]:
    names = TILE_NAMES[-len(problem.axes) :]
    return tuple(
        (schedule.get(n), a.kernel, a.stride) for n, a in zip(names, problem.axes, strict=True)
    )


def plan(problem: Conv, tensors: Tensors, target: Target, schedule: Schedule) -> Plan:
    tile = Tile.of(schedule.get("rows"), schedule.get("vectors"), problem.sum_type, target)
    forms, axes, channels = forms_of(problem, schedule), problem.axes, problem.in_channels
    filters = [minimal_filter(*form) for form in forms]
    points = math.prod(f.products for f in filters)
    panel_size = math.prod(len(f.weights) for f in filters) * (channels + 1) * tile.width
    tiles = [
        problem.batch,
        *(ceil_div(a.dst, form[0]) for a, form in zip(axes, forms, strict=True)),
    ]
    block, panels = (
        jobs.even_part(math.prod(tiles), schedule.get("block")),
        tile.panels(problem.out_channels),
    )
    pitch = round_up(channels, tile.lanes)
    planes = {
        "transformed": (block + tile.rows) * pitch + _STAGGER,
        "products": (block + tile.rows) * tile.width + _STAGGER,
    }
    rate = tile.prefetch_rate(ceil_div(block, tile.rows))
    values = stride_values(tensors) | numbered("tiles", tiles)
    values |= {f"{name}_plane": size for name, size in planes.items()}
    for field in ("src", "dst", "before"):
        values |= numbered(f"axis_{field}", (getattr(axis, field) for axis in axes))
    values |= {"in_channels": channels, "out_channels": problem.out_channels, "pitch": pitch}
    values |= {"groups": problem.groups, "panels": panels, "panel_size": panel_size, "rate": rate}
    values |= {"block": block, "all_tiles": math.prod(tiles)}
    weights, ragged_panels = (
        Source.of("weights", tensors, 1),
        problem.out_channels % tile.width != 0,
    )
    variant = _Variant(
        forms,
        tile,
        Source.of("src", tensors, 1),
        weights,
        Fusion.of(problem.epilogue, tensors, 1),
        ragged_channels=channels % tile.lanes != 0,
        ragged_panels=ragged_panels,
    )
    count = ceil_div(math.prod(tiles), block) * problem.groups * panels
    run = jobs.launch(_kernel(variant), values | parameter_values(problem.epilogue), count, target)
    packer = _weights_kernel(forms, tile._replace(rows=0), weights, ragged_panels)
    return Plan(
        f"{target.path}:winograd_{'x'.join(str(form[0]) for form in forms)}",
        (run,),
        {name: run.groups[0] * points * size * 4 for name, size in planes.items()},
        (jobs.launch(packer, values, problem.groups * panels, target),),
        {PACKED: problem.groups * panels * panel_size * 4},
    )


@functools.lru_cache(maxsize=64)
def _weights_kernel(
    forms: tuple[Form, ...], tile: Tile, weights: Source, ragged: bool
) -> ir.Kernel:
    """Packs to [group][panel][point][channel][column]. A spare channel staggers the points."""
    k, matrices = ir.Builder("winograd_weights"), [minimal_filter(*form).weights for form in forms]
    packed, channels = k.buffer(PACKED, tile.scalar), k.argument("in_channels")
    with jobs.each_job(k, jobs.worker(k)) as job, k.loop("channel", channels) as channel:
        group, panel = jobs.unflatten(k, job, (0, k.argument("panels")))

        def read(tap: list[ir.Expr], lane: ir.Expr) -> ir.Expr:
            column = panel * tile.width + lane
            mask = lanes_below(column, tile.lanes, k.argument("out_channels"), ragged)
            at = ir.dot([group, column, channel, *tap], weights.strides(k))
            return weights.read(k, at, tile.type, lanes_mask=mask)

        def write(point: list[ir.Expr], lane: ir.Expr, value: ir.Expr) -> None:
            row = flat(point, [len(matrix) for matrix in matrices]) * (channels + 1) + channel
            at = k.let("at", job * k.argument("panel_size") + row * tile.width + lane)
            k.store(packed, at, value)
            k.run("dn_prefetch_far", ir.address(packed, at + tile.width))

        Stages(k, matrices, tile.type, tile.width).run(read, write, tile.width)
    return jobs.finish(k, tile.lanes)


@functools.lru_cache(maxsize=128)
def _kernel(variant: _Variant) -> ir.Kernel:
    k = ir.Builder("winograd")
    _Writer(k, variant).write()
    return jobs.finish(k, variant.tile.lanes, reserved_regs=variant.tile.rows + 5)


class _Writer:
    def __init__(self, k: ir.Builder, variant: _Variant) -> None:
        self.k, self.variant, self.tile = k, variant, variant.tile
        self.filters: list[Bilinear] = [minimal_filter(*form) for form in variant.forms]
        self.points = [f.products for f in self.filters]
        self.results = [form[0] for form in variant.forms]
        self.rank, self.worker = len(variant.forms), jobs.worker(k)
        self.transformed = k.buffer("transformed", self.tile.scalar)  # [point][tile][channel]
        self.products = k.buffer("products", self.tile.scalar)  # [point][tile][column]
        self.corners = k.allocate("corners", ir.Scalar.S64, MAX_BLOCK * (self.rank + 1))
        self.sums = k.allocate("sums", self.tile.scalar, math.prod(self.results) * self.tile.width)

    def write(self) -> None:
        k, block, ready = self.k, self.k.argument("block"), self.k.mutable("ready", -1)
        with jobs.each_job(k, self.worker) as job:
            unit, self.panel = jobs.unflatten(k, job, (0, k.argument("panels")))
            index, self.group = jobs.unflatten(k, unit, (0, k.argument("groups")))
            count = k.let("count", ir.minimum(block, k.argument("all_tiles") - index * block))
            with k.when(ir.unequal(unit, ready)):
                k.assign(ready, unit)
                with k.loop("t", count) as t:
                    self.transform_source(t, index * block + t)
            self.multiply(count)
            with k.loop("t", count) as t:
                corner = [
                    k.let("corner", ir.load(self.corners, t * (self.rank + 1) + i))
                    for i in range(self.rank + 1)
                ]
                with k.when(ir.equal(self.transform_back(t), 0)):
                    self.recompute(corner)
                self.finish(corner)

    def plane(self, buffer: ir.Buffer, point: list[ir.Expr]) -> ir.Expr:
        number = self.worker * math.prod(self.points) + flat(point, self.points)
        return number * self.k.argument(f"{buffer.name}_plane")

    def source(
        self, corner: list[ir.Expr], shift: list[ir.Expr], channel: ir.Expr
    ) -> tuple[ir.Expr, ir.Expr]:
        """The offset of an element of a tile's source, and whether it is real."""
        k, strides = self.k, [form[2] for form in self.variant.forms]
        parts = zip(corner[1:], strides, k.arguments("axis_before", self.rank), shift, strict=True)
        spatial = [first * stride - before + offset for first, stride, before, offset in parts]
        pairs = zip(spatial, k.arguments("axis_src", self.rank), strict=True)
        place = [corner[0], self.group * k.argument("in_channels") + channel, *spatial]
        return ir.dot(place, self.variant.src.strides(k)), ir.all_of(
            (x >= 0) & (x < n) for x, n in pairs
        )

    def transform_source(self, t: ir.Expr, number: ir.Expr) -> None:
        k, tile, channels = self.k, self.tile, self.k.argument("in_channels")
        places = jobs.unflatten(k, number, k.arguments("tiles", self.rank + 1))
        corner = [
            k.let("corner", at * size) for at, size in zip(places, [1, *self.results], strict=True)
        ]
        for i, at in enumerate(corner):
            k.store(self.corners, t * (self.rank + 1) + i, at)
        width = _STAGE_CHANNELS if self.rank < 3 else tile.width
        with k.loop("first", channels, step=width) as first:

            def read(shift: list[ir.Expr], c: ir.Expr) -> ir.Expr:
                at, inside = self.source(corner, shift, first + c)
                mask = lanes_below(first + c, tile.lanes, channels, self.variant.ragged_channels)
                return self.variant.src.read(k, at, tile.type, 0, mask, inside)

            def write(point: list[ir.Expr], c: ir.Expr, value: ir.Expr) -> None:
                at = self.plane(self.transformed, point) + t * k.argument("pitch") + first + c
                k.store(self.transformed, at, value)

            stages = Stages(k, [f.inputs for f in self.filters], tile.type, width)
            stages.run(read, write, k.let("channels", ir.minimum(width, channels - first)))

    def multiply(self, count: ir.Expr) -> None:
        k, tile, channels = self.k, self.tile, self.k.argument("in_channels")
        packed, pitch = k.buffer(PACKED, tile.scalar), k.argument("pitch")
        start = k.let(
            "start", (self.group * k.argument("panels") + self.panel) * k.argument("panel_size")
        )
        stored = [len(f.weights) for f in self.filters]
        with k.loops("point", self.points) as point:
            row = flat([ir.minimum(p, n - 1) for p, n in zip(point, stored, strict=True)], stored)
            weights = k.let("weights", start + row * (channels + 1) * tile.width)
            ahead = k.mutable("ahead", weights + (channels + 1) * tile.width)
            prefetch = Prefetch(ahead, k.argument("rate"))
            a, c = (k.let("plane", self.plane(b, point)) for b in (self.transformed, self.products))
            with micro.row_tiles(k, tile, count) as (first, height):

                def product(rows: int) -> None:
                    starts = [
                        k.let("row", a + ir.minimum(first + r, count - 1) * pitch)
                        for r in range(rows)
                    ]
                    sums = micro.new_sums(k, tile, rows)
                    micro.multiply_add(
                        k, tile, sums, self.transformed, starts, packed, weights, channels,
                        ragged=self.variant.ragged_channels, prefetch=prefetch,
                    )  # fmt: skip
                    micro.store_sums(
                        k, tile, sums, self.products, k.let("at", c + first * tile.width)
                    )

                micro.for_height(k, tile, height, product)

    def sum_at(self, result: list[ir.Expr], lane: ir.Value) -> ir.Expr:
        return flat(result, self.results) * self.tile.width + lane

    def transform_back(self, t: ir.Expr) -> ir.Expr:
        """Fills `sums`, and returns whether all of them are finite."""
        k, tile = self.k, self.tile
        check = k.mutable("check", ir.Const(0, tile.type))

        def read(point: list[ir.Expr], lane: ir.Expr) -> ir.Expr:
            return ir.load(
                self.products, self.plane(self.products, point) + t * tile.width + lane, tile.lanes
            )

        def write(result: list[ir.Expr], lane: ir.Expr, value: ir.Expr) -> None:
            value = k.let("y", value)
            k.store(self.sums, self.sum_at(result, lane), value)
            k.assign(check, check + value)

        Stages(k, [f.output for f in self.filters], tile.type, tile.width).run(
            read, write, tile.width
        )
        return ir.call("dn_all_finite", check, returns=ir.Type(ir.Scalar.S32))

    def recompute(self, corner: list[ir.Expr]) -> None:
        """The direct sums, in the direct order, from the weights as they were given."""
        k, tile, variant = self.k, self.tile, self.variant
        with k.loop("i", self.sums.size, step=tile.lanes) as i:
            k.store(self.sums, i, ir.Const(0, tile.type))
        with k.loops("tap", [form[1] for form in variant.forms]) as tap:
            with (
                k.loop("c", k.argument("in_channels")) as c,
                k.loop("lane", tile.width, step=tile.lanes) as lane,
            ):
                column = self.panel * tile.width + lane
                at = ir.dot([self.group, column, c, *tap], variant.weights.strides(k))
                w = k.let("w", variant.weights.read(k, at, tile.type, lanes_mask=self.mask(lane)))
                with k.loops("result", self.results) as result:
                    shift = [
                        r * form[2] + t
                        for r, form, t in zip(result, variant.forms, tap, strict=True)
                    ]
                    at, inside = self.source(corner, shift, c)
                    x = variant.src.read(k, at, ir.Type(tile.scalar), inside=inside)
                    total = ir.load(self.sums, self.sum_at(result, lane), tile.lanes)
                    k.store(self.sums, self.sum_at(result, lane), ir.fma(x, w, total))

    def mask(self, lane: ir.Value) -> ir.Expr:
        column, end = self.panel * self.tile.width + lane, self.k.argument("out_channels")
        return lanes_below(column, self.tile.lanes, end, self.variant.ragged_panels)

    def finish(self, corner: list[ir.Expr]) -> None:
        k, tile, fusion = self.k, self.tile, self.variant.fusion
        parts = zip(self.results, k.arguments("axis_dst", self.rank), corner[1:], strict=True)
        counts = [ir.minimum(size, extent - first) for size, extent, first in parts]
        channel = k.let(
            "channel", self.group * k.argument("out_channels") + self.panel * tile.width
        )
        with k.group(ir.MASK_GROUP), k.loops("result", counts) as result:
            spatial = [first + r for first, r in zip(corner[1:], result, strict=True)]
            for lane in range(0, tile.width, tile.lanes):
                total = ir.load(self.sums, self.sum_at(result, lane), tile.lanes)
                fusion.store(
                    k,
                    total,
                    fusion.offsets(k, [corner[0], channel + lane, *spatial]),
                    self.mask(lane),
                )
