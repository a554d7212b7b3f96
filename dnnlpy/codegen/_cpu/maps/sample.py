"""Sampling at computed coordinates.

Where the channels are dense, lanes run along them, and each tap is one vector of the source. In
plain arrays they run along the points, and each lane reads its own element.
"""

import functools

from .... import _sizes as sizes
from ...._problems.sample import Sample
from ...._problems.types import F64
from ....ir import _dsl as ir
from ..._plan import Plan, Tensors, strides_of
from ..._recipe import kernel_writer
from ..._sample import Point, SampleVariant, values_of
from ..._sample_taps import MAX_UNROLLED_TAPS, TAPS_PER_AXIS, axis_taps, combined_taps
from ..._schedule import Schedule
from ..._target import Target
from ..._types import SCALARS
from ..shared import jobs, rows
from ..shared.source import lanes_below

_BLOCK = 256
_PLANES = 4  # that are read together; more would evict each other where their size is a power of 2
_POINT_COST = 8  # of finding a point's taps, in results
_NARROW_LIMIT = 2**29  # of a plane whose offsets are 32 bits
_S32, _F32 = ir.Scalar.S32, ir.Scalar.F32


def plan(problem: Sample, tensors: Tensors, target: Target, schedule: Schedule) -> Plan:
    batch, groups, *extents = points = tensors["coordinates0"].shape
    width = tensors["src"].shape[1] // groups
    lanes = rows.lanes_for(SCALARS[tensors["src"].dtype], target)
    if _suits_planes(problem, tensors):
        recipe = _along_points(SampleVariant.of(problem, tensors, lanes, _PLANES))
        shape = (batch, groups, width, *extents)
        *outer, height, columns = rows.box_for(points, lanes, rows.JOB_ELEMENTS // _PLANES)
        box = (*outer, _PLANES, height, columns)
    else:
        is_dense = all(sizes.are_same(tensors[name].strides[1], 1) for name in ("src", "dst"))
        while lanes > 1 and not (is_dense and width >= lanes):
            lanes //= 2
        recipe = _along_channels(SampleVariant.of(problem, tensors, lanes, _BLOCK))
        shape, box = points, jobs.box_of(points, rows.JOB_ELEMENTS // (width + _POINT_COST))
    launch = rows.launch(recipe, values_of(tensors), shape, box, target, {})
    return Plan(f"{target.path}:sample", (launch,))


def _suits_planes(problem: Sample, tensors: Tensors) -> bool:
    src = tensors["src"]
    reach = sum(n * (abs(s) + 1) for n, s in zip(src.shape[2:], src.strides[2:], strict=True))
    return (
        not problem.pooling
        and problem.padding != "reflection"
        and TAPS_PER_AXIS[problem.mode] ** (len(src.shape) - 2) <= MAX_UNROLLED_TAPS
        and "images" not in tensors
        and all(tensor.dtype != F64 for tensor in tensors.values())
        and sizes.are_same(tensors["dst"].strides[3], 1)
        and reach < _NARROW_LIMIT
    )


@kernel_writer
def _along_channels(variant: SampleVariant) -> ir.Kernel:
    k = ir.Builder("sample")
    with rows.each_box(k, 4) as box, rows.each_position(k, box) as place:
        Point(k, variant, place, 0, k.argument("width", low=1)).write()
    return jobs.finish(k, max(variant.lanes, 4), reserved_regs=8)


@kernel_writer
def _along_points(variant: SampleVariant) -> ir.Kernel:
    k = ir.Builder("sample_planes")
    lanes = variant.lanes
    buffers = {name: k.buffer(name, scalar) for name, scalar in variant.scalars}
    src_strides, dst_strides = strides_of(k, "src", variant.rank + 2), strides_of(k, "dst", 4)
    geometry = [
        [k.let("narrow", ir.cast(each, _S32)) for each in pair]
        for pair in zip(k.arguments("size", variant.rank), src_strides[2:], strict=True)
    ]

    def read(name: str, place: list[ir.Expr], mask: ir.Expr) -> ir.Expr:
        strides = strides_of(k, name, 4)
        given = ir.load(buffers[name], ir.dot(place, strides), lanes, strides[3], mask)
        return k.let("given", ir.cast(given, _F32))

    with (
        rows.each_box(k, 5) as (batches, groups, channels, heights, columns),
        rows.each_position(k, [batches, groups, heights]) as (image, group, row),
        k.loop("column", columns.end, columns.start, lanes) as column,
    ):
        place, mask = [image, group, row, column], lanes_below(column, lanes, columns.end)
        axes = [
            axis_taps(k, variant.problem, read(f"coordinates{a}", place, mask), size, stride, _F32)
            for a, (size, stride) in enumerate(geometry)
        ]
        taps = combined_taps(k, axes)
        scales = read("scales", place, mask) if "scales" in buffers else None
        with k.loop("member", channels.end, channels.start) as member:
            channel = k.let("channel", group * k.argument("width") + member)
            plane = k.let("plane", ir.dot([image, channel], src_strides[:2]))
            terms = []
            for offsets, weights, are_real in taps:
                each = (
                    ir.load(buffers["src"], plane + ir.shuffle(offsets, i)) for i in range(lanes)
                )
                elements = k.let("elements", ir.cast(ir.vector(*each), _F32))
                terms.append(ir.select(are_real, elements, 0) * weights)
            total = functools.reduce(ir.Expr.__add__, terms)
            result = ir.cast(total if scales is None else total * scales, buffers["dst"].scalar)
            at = ir.dot([image, channel, row], dst_strides[:3]) + column
            k.store(buffers["dst"], at, result, 1, mask)
    return jobs.finish(k, lanes, reserved_regs=8)
