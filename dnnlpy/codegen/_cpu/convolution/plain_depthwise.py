"""A depthwise convolution of plain arrays, with lanes along the channels.

A job is a box of results in one vector of channels. It transposes the source into a patch, sums,
and transposes the sums back. That suits short rows and strides, where `planar.py` is slow. The
packed weights and the order of the sums are those of the depthwise plan.
"""

import dataclasses
import math
from collections.abc import Iterator
from typing import NamedTuple

from .... import _sizes as sizes
from ...._problems.problem import Conv
from ....ir import _dsl as ir
from ..._epilogue import Fusion, parameter_values
from ..._plan import Plan, Tensors, ceil_div, round_up, stride_values
from ..._recipe import kernel_writer
from ..._schedule import Schedule
from ..._target import Target
from ..._types import SCALARS
from ..shared import cuts, jobs, planes
from ..shared.microkernel import Tile
from ..shared.pack import PACKED
from ..shared.patch import Patch, Stager
from ..shared.source import Source
from ..shared.walk import Lattice, Walk, has_long_sums, walks_at
from . import depthwise

_PIXELS = 8  # in a register tile
_MAX_BOX = 1024  # results of one phase
_MAX_PHASES = 64  # of a transposed convolution
_MAX_PATCH = 2**14  # pixels


class PlainDepthwiseVariant(NamedTuple):
    rank: int
    transposed: bool
    tile: Tile
    width: int  # of a panel of weights
    src: Source
    fusion: Fusion


def applies(problem: Conv, tensors: Tensors) -> bool:
    phases = math.prod(axis.stride for axis in problem.axes) if problem.transposed else 1
    return (
        problem.depthwise
        and SCALARS[problem.sum_type].is_float
        and "src_zero_point" not in tensors
        and not has_long_sums(problem)
        and phases <= _MAX_PHASES
        and not any(Source.of(name, tensors, 1).is_dense for name in ("src", "dst"))
    )


def plan(problem: Conv, tensors: Tensors, target: Target, schedule: Schedule, base: Plan) -> Plan:
    """`base` is the depthwise plan that this one replaces, and packs the weights."""
    tile = Tile.of(_PIXELS, 1, problem.sum_type, target)
    variant = PlainDepthwiseVariant(
        rank=len(problem.axes),
        transposed=problem.transposed,
        tile=tile,
        width=depthwise.tile_of(problem, target, schedule).width,
        src=Source.of("src", tensors, 1)._replace(padding_mode=problem.padding_mode),
        fusion=planes.fusion_for(problem.epilogue, tensors, target),
    )
    lattice = Lattice.of(problem.batch, problem.axes, problem.transposed)
    cut = cuts.quickest(_cuts(lattice, tile.panels(problem.groups)), target)
    box = cut.choice
    patch = Patch.of(lattice.seen_by(box), box, tile.lanes, staggers=True)
    words = {
        "patch": round_up(patch.size, 64),
        "sums": (math.prod(box) * math.prod(lattice.phases) + 2 * tile.lanes) * tile.lanes,
    }
    values = stride_values(tensors) | lattice.values(box) | patch.values
    values |= {f"{name}_size": size for name, size in words.items()}
    values |= {"groups": problem.groups, "words": math.prod(tensors["weights"].shape[2:])}
    run = cut.launch(_kernel(variant), values | parameter_values(problem.epilogue), target)
    scratch = {name: run.groups[0] * size * tile.scalar.size for name, size in words.items()}
    return dataclasses.replace(base, path=f"{base.path}_plain", launches=(run,), scratch=scratch)


def _cuts(lattice: Lattice, vectors: int) -> Iterator[cuts.JobCut[tuple[int, ...]]]:
    phases = math.prod(lattice.phases)
    taps = math.prod(axis.kernel for axis in lattice.steps)
    most = max(_MAX_BOX // sizes.typical(phases), 8 * _PIXELS)
    for box in cuts.distinct(map(lattice.box, cuts.smaller(most))):
        pixels = sizes.typical(math.prod(box))
        staged = sizes.typical(Patch.of(lattice.seen_by(box), box, 1).size)
        if staged <= _MAX_PATCH or pixels <= _PIXELS:
            blocks = math.prod(ceil_div(a.dst, n) for a, n in zip(lattice.steps, box, strict=True))
            cycles = 3 * staged + round_up(pixels, _PIXELS) * (taps / 2 + 5)
            yield cuts.JobCut(box, blocks * vectors, sizes.typical(phases) * cycles)


@kernel_writer
def _kernel(variant: PlainDepthwiseVariant) -> ir.Kernel:
    k = ir.Builder("plain_depthwise")
    worker = jobs.worker(k)
    lanes = variant.tile.lanes
    stage = _Stage(k, variant, worker)
    phases: list[ir.Expr] = [ir.index(1)] * (variant.rank + 1)
    if variant.transposed:
        phases[1:] = k.arguments("phases", variant.rank + 1, low=1)[1:]
    boxes = k.arguments("boxes", variant.rank + 1)
    batch, *spatial = (k.let("blocks", n // each) for n, each in zip(boxes, phases, strict=True))
    vectors = k.let("vectors", ir.ceil_div(k.argument("groups"), lanes))
    with jobs.each_job(k, worker) as job:
        n, vector, *blocks = jobs.unflatten(k, job, [batch, vectors, *spatial])
        channel = k.let("channel", vector * lanes)
        count = k.let("channels", ir.minimum(lanes, k.argument("groups") - channel))
        whole = _all_phases(k, [n, *blocks], phases)
        with k.loops("phase", phases) as phase:
            parts = zip([n, *blocks], phases, phase, strict=True)
            box = walks_at(k, [block * each + p for block, each, p in parts], variant.transposed)
            stage.read(box, channel, count)
            stage.locate(box, whole)
            stage.multiply(box, channel)
        planes.store_box(
            k, variant.fusion, variant.tile, stage.sums, stage.sums_start, whole, channel, count
        )
    return jobs.finish(k, lanes, variant.tile.reserved_regs)


def _all_phases(k: ir.Builder, blocks: list[ir.Expr], phases: list[ir.Expr]) -> list[Walk]:
    """The results of a job. It takes every phase of its box, so that it can store whole rows."""
    whole = []
    for i, (block, count) in enumerate(zip(blocks, phases, strict=True)):
        size, extent = k.argument(f"box{i}") * count, k.argument(f"axis_dst{i}")
        first = k.let("first", block * size)
        whole.append(Walk.over(first, k.let("count", ir.minimum(size, extent - first)), extent))
    return whole


class _Stage:
    """For one phase of a box, call `read`, `locate` and `multiply`."""

    def __init__(self, k: ir.Builder, variant: PlainDepthwiseVariant, worker: ir.Expr) -> None:
        self.k = k
        self.variant = variant
        self.tile = variant.tile
        self.patch = k.buffer("patch", self.tile.scalar)
        self.sums = k.buffer("sums", self.tile.scalar)
        self.patch_start = k.let("start", worker * k.argument("patch_size"))
        self.sums_start = k.let("start", worker * k.argument("sums_size"))
        self.pixels = k.mutable("pixels", 0)
        # For each result, where its window starts in the patch, and where it lies among the sums.
        self.windows = k.allocate("windows", ir.Scalar.S64, _MAX_BOX + _PIXELS)
        self.places = k.allocate("places", ir.Scalar.S64, _MAX_BOX + _PIXELS)

    def read(self, box: list[Walk], channel: ir.Expr, count: ir.Expr) -> None:
        Stager(
            self.k, self.variant.src, channel, count, self.patch, self.patch_start,
            self.tile.lanes, ragged=True,
        ).stage(box)  # fmt: skip

    def locate(self, box: list[Walk], whole: list[Walk]) -> None:
        k = self.k
        pitches = k.arguments("result_pitch", len(box))
        k.assign(self.pixels, 0)
        with k.loops("j", [walk.length for walk in box]) as j:
            within = [walk.result(i) - of.dst for walk, i, of in zip(box, j, whole, strict=True)]
            number = jobs.flatten(within, [walk.length for walk in whole])
            k.store(self.windows, self.pixels, self.patch_start + ir.dot(j, pitches))
            k.store(self.places, self.pixels, self.sums_start + number * self.tile.lanes)
            k.assign(self.pixels, self.pixels + 1)
        last_vector = self.sums_start + k.argument("sums_size") - self.tile.lanes
        with k.loop("spare", _PIXELS) as spare:  # a tile may reach past the last result
            k.store(self.windows, self.pixels + spare, self.patch_start)
            k.store(self.places, self.pixels + spare, last_vector)

    def multiply(self, box: list[Walk], channel: ir.Expr) -> None:
        k = self.k
        lanes, width = self.tile.lanes, self.variant.width
        packed = k.buffer(PACKED, self.tile.scalar)
        panel = k.let("panel", channel // width * width * k.argument("words") + channel % width)
        _, *spatial = box
        kernel = k.arguments("axis_kernel", len(box))[1:]
        pitches = k.arguments("tap_pitch", len(box))[1:]
        *outer, last = (walk.taps for walk in spatial)
        with k.loop("first", self.pixels, step=_PIXELS) as first:
            windows = [k.let("window", ir.load(self.windows, first + r)) for r in range(_PIXELS)]
            sums = [k.mutable("sum", ir.Const(0, self.tile.type)) for _ in windows]
            with k.loops("tap", [last, *outer]) as (column, *others):
                tap = [*others, column]
                place = [w.weight + t * w.weight_step for w, t in zip(spatial, tap, strict=True)]
                w = k.let("w", ir.load(packed, panel + jobs.flatten(place, kernel) * width, lanes))
                distance = k.let("distance", ir.dot(tap, pitches))
                for window, total in zip(windows, sums, strict=True):
                    x = ir.load(self.patch, window + distance, lanes)
                    k.assign(total, ir.fma(x, w, total))
            for r, total in enumerate(sums):
                k.store(self.sums, ir.load(self.places, first + r), total)
