"""Sampling at computed coordinates. Lanes run along the channels, where those are dense."""

from .... import _sizes as sizes
from ...._problems.sample import Sample
from ....ir import _dsl as ir
from ..._plan import Plan, Tensors
from ..._recipe import kernel_writer
from ..._sample import Point, SampleVariant, values_of
from ..._schedule import Schedule
from ..._target import Target
from ..._types import SCALARS
from ..shared import jobs, rows

_BLOCK = 256
_POINT_COST = 8  # of finding a point's taps, in results


def plan(problem: Sample, tensors: Tensors, target: Target, schedule: Schedule) -> Plan:
    points = tensors["coordinates0"].shape
    width = tensors["src"].shape[1] // points[1]
    lanes = rows.lanes_for(SCALARS[tensors["src"].dtype], target)
    is_dense = all(sizes.are_same(tensors[name].strides[1], 1) for name in ("src", "dst"))
    while lanes > 1 and not (is_dense and width >= lanes):
        lanes //= 2
    recipe = _kernel(SampleVariant.of(problem, tensors, lanes, _BLOCK))
    box = jobs.box_of(points, rows.JOB_ELEMENTS // (width + _POINT_COST))
    launch = rows.launch(recipe, values_of(tensors), points, box, target, {})
    return Plan(f"{target.path}:sample", (launch,))


@kernel_writer
def _kernel(variant: SampleVariant) -> ir.Kernel:
    k = ir.Builder("sample")
    with rows.each_box(k, 4) as box, rows.each_position(k, box) as place:
        Point(k, variant, place, 0, k.argument("width", low=1)).write()
    return jobs.finish(k, max(variant.lanes, 4), reserved_regs=8)
