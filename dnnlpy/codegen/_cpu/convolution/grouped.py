"""A convolution of channels-last arrays whose groups are small, as in ResNeXt and RegNet.

One group would leave most of a vector empty. So a vector holds several groups, and a permutation
spreads one channel of each over that group's lanes. The packed weights and the order of the sums
are those of the direct plan, so the layout changes no bit of a result.
"""

import dataclasses
import math
from collections.abc import Iterator
from typing import NamedTuple

from .... import _sizes as sizes
from ...._problems.problem import Conv
from ...._problems.types import F32
from ....ir import _dsl as ir
from ..._epilogue import Fusion, parameter_values
from ..._plan import Plan, Tensors, ceil_div, stride_values
from ..._recipe import kernel_writer
from ..._schedule import Schedule
from ..._target import Target
from ..shared import cuts, jobs
from ..shared.pack import PACKED
from ..shared.source import Source, lanes_below
from ..shared.walk import Lattice, Walk, walks
from . import direct

_PIXELS = 7  # in a tile; the rows of most networks are a multiple of it
_BOX_PIXELS = 224
_MAX_WORDS = 256  # products in one sum


class GroupedVariant(NamedTuple):
    rank: int
    group_size: int
    vector: ir.Type
    src: Source
    fusion: Fusion
    ragged: bool  # the channels do not fill the last vector


def applies(problem: Conv, tensors: Tensors, target: Target) -> bool:
    lanes = target.vector_bytes // F32.itemsize
    return (
        problem.in_channels == problem.out_channels
        and problem.in_channels in (2, 4, 8)
        and problem.in_channels < lanes <= problem.groups * problem.in_channels
        and _words(problem) <= _MAX_WORDS
        and not problem.transposed
        and tensors["src"].dtype == problem.sum_type == F32
        and "src_zero_point" not in tensors
        and tensors["src"].strides[1] == tensors["dst"].strides[1] == 1
    )


def plan(problem: Conv, tensors: Tensors, target: Target, schedule: Schedule, base: Plan) -> Plan:
    """`base` is the direct plan that this one replaces, and packs the weights."""
    lanes = target.vector_bytes // F32.itemsize
    channels = problem.groups * problem.in_channels
    variant = GroupedVariant(
        rank=len(problem.axes),
        group_size=problem.in_channels,
        vector=ir.Type(ir.Scalar.F32, lanes),
        src=Source.of("src", tensors, 1)._replace(padding_mode=problem.padding_mode),
        fusion=Fusion.of(problem.epilogue, tensors, 1),
        ragged=channels % lanes != 0,
    )
    lattice = Lattice.of(problem.batch, problem.axes, transposed=False)
    vectors = ceil_div(channels, lanes)
    cut = cuts.quickest(_cuts(lattice, vectors, _words(problem)), target)
    values = stride_values(tensors) | lattice.values(cut.choice)
    values |= {
        "vectors": vectors,
        "groups": problem.groups,
        "in_channels": problem.in_channels,
        "words": _words(problem),
        "packed_width": direct.tile_of(problem, target, schedule).width,
    }
    run = cut.launch(_kernel(variant), values | parameter_values(problem.epilogue), target)
    return dataclasses.replace(base, path=f"{base.path}_grouped", launches=(run,), scratch={})


def _words(problem: Conv) -> int:
    return problem.in_channels * math.prod(axis.kernel for axis in problem.axes)


def _cuts(lattice: Lattice, vectors: int, words: int) -> Iterator[cuts.JobCut[tuple[int, ...]]]:
    """A job is a box of results in one vector of channels."""
    for box in cuts.distinct(map(lattice.box, cuts.smaller(_BOX_PIXELS, _PIXELS))):
        count = math.prod(lattice.counts(box)) * vectors
        yield cuts.JobCut(box, count, cycles=(sizes.typical(math.prod(box)) + _PIXELS) * words)


@kernel_writer
def _kernel(variant: GroupedVariant) -> ir.Kernel:
    k = ir.Builder("grouped")
    lanes = variant.vector.lanes
    with jobs.each_job(k, jobs.worker(k)) as job:
        box_index, vector = jobs.unflatten(k, job, (0, k.argument("vectors")))
        box = walks(k, box_index, variant.rank)
        channel = k.let("channel", vector * lanes)
        weights = _gather_weights(k, variant, channel)
        channels = k.argument("groups") * variant.group_size
        mask = lanes_below(channel, lanes, channels, variant.ragged)
        finished = k.allocate("sums", variant.vector.scalar, _PIXELS * lanes)
        with (
            k.group(ir.MASK_GROUP),
            k.loops("j", [walk.length for walk in box[:-1]]) as outer,
            k.loop("first", box[-1].length, step=_PIXELS) as first,
        ):
            sums = _multiply(k, variant, box, [*outer, first], channel, mask, weights)
            for i, total in enumerate(sums):
                k.store(finished, i * lanes, total)
            with k.loop("p", ir.minimum(_PIXELS, box[-1].length - first)) as p:
                n, *spatial = map(Walk.result, box, [*outer, first + p])
                offsets = variant.fusion.offsets(k, [n, channel, *spatial])
                variant.fusion.store(k, ir.load(finished, p * lanes, lanes), offsets, mask)
    return jobs.finish(k, lanes, reserved_regs=6)


def _gather_weights(k: ir.Builder, variant: GroupedVariant, channel: ir.Expr) -> ir.Buffer:
    """Puts the panels of a vector's groups side by side. Lanes past the last group repeat it."""
    size = variant.group_size
    lanes = variant.vector.lanes
    words = k.argument("words")
    packed = k.buffer(PACKED, variant.vector.scalar)
    weights = k.allocate("weights", variant.vector.scalar, _MAX_WORDS * lanes)
    with k.loop("lane", lanes, step=size) as lane, k.loop("word", words) as word:
        group = ir.minimum((channel + lane) // size, k.argument("groups") - 1)
        at = (group * words + word) * k.argument("packed_width")
        k.store(weights, word * lanes + lane, ir.load(packed, at, size))
    return weights


def _multiply(
    k: ir.Builder,
    variant: GroupedVariant,
    box: list[Walk],
    corner: list[ir.Expr],
    channel: ir.Expr,
    mask: ir.Expr,
    weights: ir.Buffer,
) -> list[ir.Var]:
    """The sums of one tile, which starts at `corner` of the box."""
    size = variant.group_size
    lanes = variant.vector.lanes
    n, *origin = (walk.src + j * walk.src_step for walk, j in zip(box, corner, strict=True))
    spatial = box[1:]
    taps = [walk.taps for walk in spatial]
    sums = [k.mutable("sum", ir.Const(0, variant.vector)) for _ in range(_PIXELS)]
    with k.loops("tap", taps) as tap:
        parts = zip(origin, tap, spatial, strict=True)
        *outer, left = (k.let("place", x + t * walk.tap_step) for x, t, walk in parts)
        pixels = []
        for p in range(_PIXELS):
            place = [*outer, left + p * box[-1].src_step]
            place, is_real = variant.src.locate(k, place, [walk.src_extent for walk in spatial])
            at = ir.dot([n, channel, *place], variant.src.strides(k))
            pixels.append(k.let("x", variant.src.read(k, at, variant.vector, 0, mask, is_real)))
        first_word = k.let("first_word", jobs.flatten(tap, taps) * size)
        leaders = (ir.Const(lane - lane % size, ir.Type(ir.Scalar.U32)) for lane in range(lanes))
        picks = k.mutable("picks", ir.vector(*leaders))
        # Given a constant count, the compiler would take two instructions for each permutation.
        with k.loop("c", k.argument("in_channels", low=1)) as c:
            weight = k.let("w", ir.load(weights, (first_word + c) * lanes, lanes))
            for total, pixel in zip(sums, pixels, strict=True):
                k.assign(total, ir.fma(ir.call("dn_pick", pixel, picks), weight, total))
            k.assign(picks, picks + 1)
    return sums
