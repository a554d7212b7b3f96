"""Direct convolution, forward and transposed.

A job is a box of results and some panels of output channels. The box's pixels are the rows of the
microkernel, and its batch of products is the kernel's taps. Sums run over the taps in row-major
order, and within a tap over the channels.
"""

import functools
import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple

from ..._problems.problem import Conv
from ...ir import _dsl as ir
from .._epilogue import Fusion, parameter_values
from .._plan import Plan, Tensors, ceil_div, numbered, round_up, stride_values
from .._recipe import kernel_writer
from .._schedule import Schedule
from .._target import Target
from . import jobs, planes
from . import microkernel as micro
from .microkernel import Prefetch, Tile
from .pack import PACKED, pack
from .patch import Patch, Stager, staggered
from .source import Source, lanes_below
from .walk import Lattice, Walk, walks

MAX_BLOCK = 512
_SHORT_RUN = 64  # words: the loop over a shorter one spends much of its time starting
_MAX_LISTED = 1024  # words
_MAX_PATCH = 2**22  # elements
_STREAMING_PIXELS = 24  # fewer take as long, since they wait for their weights


class _Variant(NamedTuple):
    rank: int
    transposed: bool
    tile: Tile
    src: Source
    fusion: Fusion
    staged: bool
    merged: bool  # a row of taps is one run: with few channels, that is what fills the loop
    listed: bool  # short runs are joined into one, by a list of where each word lies
    spaced: bool  # a box takes every few results of a row
    ragged_run: bool
    ragged_channels: bool
    ragged_panels: bool


def tile_of(problem: Conv, target: Target, schedule: Schedule) -> Tile:
    """With vectors of half the width, where those hold a group's results."""
    tile = Tile.of(schedule.get("rows"), schedule.get("vectors"), problem.sum_type, target)
    is_narrow = tile.type.size > 32 and 2 * problem.out_channels <= tile.lanes
    return tile._replace(lanes=tile.lanes // 2) if is_narrow else tile


def plan(problem: Conv, tensors: Tensors, target: Target, schedule: Schedule) -> Plan:
    tile = tile_of(problem, target, schedule).for_operands(tensors, target)
    lattice = Lattice.of(problem.batch, problem.axes, problem.transposed)
    src, channels = (
        Source.of_rows(tensors, 1, tile.instruction),
        problem.groups * problem.in_channels,
    )
    merged = problem.groups == 1 and not problem.transposed
    pointwise = all(a.kernel == 1 and a.before <= 0 and a.after <= 0 for a in problem.axes)
    whole_words = problem.in_channels % tile.depth == 0
    ready = src.is_ready(tile.staged) and whole_words and not problem.transposed
    staged = not (pointwise and ready)
    words = ceil_div(problem.in_channels * (problem.axes[-1].kernel if merged else 1), tile.depth)
    packing = pack(tensors, tile, merged, problem.out_channels, target)

    pixel = channels if merged else staggered(channels)
    box, patch = _box(lattice, schedule.get("block"), pixel, merged)
    pixels, panels = math.prod(box), problem.groups * tile.panels(problem.out_channels)
    panel_cycles = max(pixels, _STREAMING_PIXELS) * (packing.panel_words + 8)
    chunk = jobs.even_part(panels, ceil_div(jobs.JOB_CYCLES, panel_cycles))
    count = math.prod(lattice.counts(box)) * ceil_div(panels, chunk)
    patch_size = round_up(patch.size, 64)

    values = stride_values(tensors) | lattice.values(box) | patch.values
    if not staged:
        strides = (tensors["src"].strides[0], *tensors["src"].strides[2:])
        steps = (axis.stride if axis.dst > 1 else 0 for axis in lattice.axes)
        values |= numbered("result_pitch", (a * b for a, b in zip(steps, strides, strict=True)))
    values |= {
        "channels": channels,
        "in_channels": problem.in_channels,
        "out_channels": problem.out_channels,
        "words": words,
        "panel_words": packing.panel_words,
        "panel_size": packing.panel_words * tile.width,
        "panels": panels,
        "group_panels": panels // problem.groups,
        "chunk": chunk,
        "chunks": ceil_div(panels, chunk),
        "patch_size": patch_size,
        "sums_size": (pixels + tile.rows + tile.lanes) * tile.width,
        "rate": tile.prefetch_rate(ceil_div(pixels, tile.rows)),
    }
    listed = words < min(packing.panel_words, _SHORT_RUN) and packing.panel_words <= _MAX_LISTED
    listed &= not problem.transposed and tile.leaves_a_register(target)
    fusion = planes.fusion_for(problem.epilogue, tensors)
    variant = _Variant(
        len(problem.axes),
        problem.transposed,
        tile,
        src,
        fusion,
        staged,
        merged,
        listed,
        spaced=fusion.along_rows and lattice.phases[-1] > 1,
        ragged_run=not listed and words % tile.unroll != 0,
        ragged_channels=staged and channels % tile.lanes != 0,
        ragged_panels=problem.out_channels % tile.width != 0,
    )
    run = jobs.launch(_kernel(variant), values | parameter_values(problem.epilogue), count, target)
    scratch = {"patch": run.groups[0] * patch_size * tile.staged.size} if staged else {}
    if fusion.along_rows:
        scratch["sums"] = run.groups[0] * values["sums_size"] * tile.scalar.size
    few = merged and staged and problem.in_channels < tile.lanes
    path = f"{target.path}:{'first_layer' if few else 'direct'}"
    return packing.before(Plan(path, (run,), scratch))


def _box(lattice: Lattice, block: int, pixel: int, merged: bool) -> tuple[tuple[int, ...], Patch]:
    """A long, dilated kernel unfolds into a large patch, and then takes a smaller box."""
    box = lattice.box(block)
    patch = Patch.of(lattice.seen_by(box), box, pixel, adjacent_taps=merged)
    if patch.size > _MAX_PATCH and block > 8:
        return _box(lattice, block // 2, pixel, merged)
    return box, patch


@kernel_writer
def _kernel(variant: _Variant) -> ir.Kernel:
    k = ir.Builder("convolution")
    _Writer(k, variant).write()
    return jobs.finish(k, variant.tile.lanes, reserved_regs=variant.tile.rows + 5)


class _Writer:
    def __init__(self, k: ir.Builder, variant: _Variant) -> None:
        self.k, self.variant, self.tile = k, variant, variant.tile
        self.worker = jobs.worker(k)
        self.a = k.buffer("patch" if variant.staged else "src", self.tile.staged)
        self.b = k.buffer(PACKED, self.tile.scalar)
        self.along_rows = variant.fusion.along_rows
        if self.along_rows:  # then the sums of a whole box wait for the epilogue
            self.sums = k.buffer("sums", self.tile.scalar)
            self.sums_start = k.let("start", self.worker * k.argument("sums_size"))
        else:
            self.sums = k.allocate("sums", self.tile.scalar, self.tile.rows * self.tile.width)
        # For each pixel of the box, where it lies in the source and in the epilogue's tensors.
        self.rows = k.allocate("rows", ir.Scalar.S64, MAX_BLOCK + self.tile.rows)
        self.places = {
            name: k.allocate("places", ir.Scalar.S64, MAX_BLOCK + self.tile.rows)
            for name in variant.fusion.varying
            if not self.along_rows
        }
        self.zero = variant.src.staged_zero(k) if self.tile.instruction.needs_compensation else None
        if self.zero is not None:
            self.compensation = k.allocate("compensation", self.tile.scalar, self.tile.width)
        if variant.listed:
            self.columns = k.allocate("columns", ir.Scalar.S64, _MAX_LISTED)
        self.words, self.pixels = k.argument("words"), k.mutable("pixels", 0)
        # For each axis, the taps that the box takes. Only a transposed box has its own.
        self.taps = k.allocate("taps", ir.Scalar.S64, 2 * variant.rank)

    def write(self) -> None:
        k = self.k
        chunk, ready_box = k.argument("chunk"), k.mutable("ready_box", -1)
        if self.variant.listed:
            with self.segments() as (shift, first), k.loop("word", self.words) as word:
                k.store(self.columns, first + word, shift + word * self.tile.depth)
        with jobs.each_job(k, self.worker) as job:
            box, part = jobs.unflatten(k, job, (0, k.argument("chunks")))
            with k.when(ir.unequal(box, ready_box)):
                k.assign(ready_box, box)
                self.prepare(walks(k, box, self.variant.rank, self.variant.transposed))
            end = ir.minimum((part + 1) * chunk, k.argument("panels"))
            with k.loop("panel", end, start=part * chunk) as panel:
                self.panel(panel, box)

    def prepare(self, box: list[Walk]) -> None:
        k, variant = self.k, self.variant
        if variant.staged:
            start = k.let("start", self.worker * k.argument("patch_size"))
            channels, lanes = k.argument("channels"), self.tile.lanes
            ragged = variant.ragged_channels
            Stager(k, variant.src, ir.index(0), channels, self.a, start, lanes, ragged).stage(box)
        else:
            start = ir.dot([box[0].src, 0, *(walk.src for walk in box[1:])], variant.src.strides(k))
        k.assign(self.pixels, 0)
        with k.loops("j", [walk.length for walk in box]) as j:
            k.store(
                self.rows, self.pixels, start + ir.dot(j, k.arguments("result_pitch", len(box)))
            )
            n, *spatial = (walk.dst + i * walk.dst_step for walk, i in zip(box, j, strict=True))
            offsets = variant.fusion.offsets(k, [n, 0, *spatial])
            for name, table in self.places.items():
                k.store(table, self.pixels, offsets[name])
            k.assign(self.pixels, self.pixels + 1)
        with k.loop("spare", self.tile.rows) as spare:  # a tile may reach past the last pixel
            for table in (self.rows, *self.places.values()):
                k.store(table, self.pixels + spare, start)
        for i, walk in enumerate(box[1:] if variant.transposed else ()):
            k.store(self.taps, 2 * i, walk.taps)
            k.store(self.taps, 2 * i + 1, walk.weight)

    def panel(self, panel: ir.Expr, box: ir.Expr) -> None:
        k, tile, size = self.k, self.tile, self.k.argument("panel_size")
        group, own = ir.index(0), panel
        if not self.variant.merged:
            group, own = jobs.unflatten(k, panel, (0, k.argument("group_panels")))
        first_channel = k.let("first_channel", group * k.argument("in_channels"))
        following = ir.select(panel + 1 < k.argument("panels"), panel + 1, 0)
        prefetch = Prefetch(k.mutable("ahead", following * size), k.argument("rate"))
        pixels = k.let("pixels", self.pixels)
        if self.zero is not None:
            compensation = micro.new_sums(k, tile, 1)
            with self.segments() as (_, word):
                at = panel * size + word * tile.width
                micro.add_compensation(k, tile, compensation, self.zero, self.b, at, self.words)
            micro.store_sums(k, tile, compensation, self.compensation, 0)
        column = k.let("column", own * tile.width)
        with k.group(ir.MASK_GROUP), micro.row_tiles(k, tile, pixels) as (first, height):

            def run(rows: int) -> None:
                for r in range(rows):
                    self.prefetch(first + r, group * k.argument("out_channels") + column)
                starts = (ir.load(self.rows, first + r) + first_channel for r in range(rows))
                sums = self.product(
                    [k.let("row", start) for start in starts], panel * size, prefetch
                )
                if not self.in_registers:
                    at = self.sums_start + first * tile.width if self.along_rows else 0
                    micro.store_sums(k, tile, sums, self.sums, at)
                    return
                for r, totals in enumerate(sums):
                    with k.when(ir.TRUE if rows == tile.rows else first + r < pixels):
                        self.finish(first + r, totals, group, column)

            micro.for_height(k, tile, height, run)
            if not (self.in_registers or self.along_rows):
                with k.loop("r", ir.minimum(height, pixels - first)) as r:
                    lanes = range(0, tile.width, tile.lanes)
                    totals = [
                        ir.load(self.sums, r * tile.width + lane, tile.lanes) for lane in lanes
                    ]
                    self.finish(first + r, totals, group, column)
        if self.along_rows:
            self.finish_rows(
                walks(k, box, self.variant.rank, self.variant.transposed), group, column
            )

    @property
    def in_registers(self) -> bool:
        """One copy of a long epilogue builds faster than one for each row, and runs as fast."""
        return self.variant.fusion.is_light and not (self.variant.ragged_panels or self.along_rows)

    def prefetch(self, pixel: ir.Expr, channel: ir.Expr) -> None:
        """The epilogue's operands. Their lines lie too far apart for a hardware prefetcher."""
        for access in self.variant.fusion.tensors[1:]:
            if access.name in self.places and access.strides[1] == 1:
                buffer, at = access.bind(self.k)[0], ir.load(self.places[access.name], pixel)
                for lane in range(0, self.tile.width, micro.LINE_BYTES // buffer.scalar.size):
                    self.k.run("dn_prefetch", ir.address(buffer, at + channel + lane))

    @contextmanager
    def segments(self) -> Iterator[tuple[ir.Expr, ir.Expr]]:
        """For each tap or row of taps, its distance in the patch and its first word in a panel."""
        k, variant = self.k, self.variant
        axes = range(1, variant.rank + 1 - variant.merged) if variant.staged else range(0)
        kernels: list[ir.Expr] = [k.argument(f"axis_kernel{i}", low=1) for i in axes]
        taps = [ir.load(self.taps, 2 * i - 2) for i in axes] if variant.transposed else kernels
        with k.loops("tap", taps) as tap:
            shift = k.let("shift", ir.dot(tap, [k.argument(f"tap_pitch{i}") for i in axes]))
            segment = ir.index(0)
            for i, t, kernel in zip(axes, tap, kernels, strict=True):
                if variant.transposed:
                    t = ir.load(self.taps, 2 * i - 1) - t * k.argument(f"period{i}")
                segment = segment * kernel + t
            yield shift, k.let("segment", segment * self.words)

    def product(self, rows: list[ir.Expr], panel: ir.Expr, prefetch: Prefetch) -> micro.Sums:
        k, tile = self.k, self.tile
        sums = micro.new_sums(k, tile, len(rows))
        if self.zero is not None:
            micro.compensate(k, tile, sums, self.compensation, 0)
        add = functools.partial(micro.multiply_add, k, tile, sums, self.a)
        if self.variant.listed:  # were it unrolled, the compiler would load too early, and spill
            column = functools.partial(ir.load, self.columns)
            add(rows, self.b, panel, k.argument("panel_words"), unrolled=False, column=column)
            return sums
        with self.segments() as (shift, word):
            shifted = [k.let("row", row + shift) for row in rows]
            at, ragged = k.let("at", panel + word * tile.width), self.variant.ragged_run
            add(shifted, self.b, at, self.words, ragged=ragged, prefetch=prefetch)
        return sums

    def finish(
        self, pixel: ir.Expr, sums: Sequence[ir.Expr], group: ir.Expr, column: ir.Expr
    ) -> None:
        k, tile, fusion = self.k, self.tile, self.variant.fusion
        out_channels, ragged = k.argument("out_channels"), self.variant.ragged_panels
        places = {
            name: k.let("place", ir.load(table, pixel)) for name, table in self.places.items()
        }
        for lane, total in zip(range(0, tile.width, tile.lanes), sums, strict=True):
            offsets = fusion.along_lanes(k, places, group * out_channels + column + lane)
            fusion.store(
                k, total, offsets, lanes_below(column + lane, tile.lanes, out_channels, ragged)
            )

    def finish_rows(self, box: list[Walk], group: ir.Expr, column: ir.Expr) -> None:
        k, tile, (*outer, row) = self.k, self.tile, box
        out_channels, start = k.argument("out_channels"), k.mutable("row_start", self.sums_start)
        columns = k.let("columns", ir.minimum(tile.width, out_channels - column))
        with k.loops("j", [walk.length for walk in outer]) as j:
            n, *spatial = (walk.dst + i * walk.dst_step for walk, i in zip(outer, j, strict=True))
            corner = [n, group * out_channels + column, *spatial, row.dst]
            first, step = k.let("start", start), row.dst_step if self.variant.spaced else 1
            planes.store_row(
                k, self.variant.fusion, tile, self.sums, first, corner, columns, row.length, step
            )
            k.assign(start, start + row.length * tile.width)
