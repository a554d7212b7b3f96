"""Sampling at computed coordinates. A work-item makes one result."""

import math

from ..._problems.sample import Sample
from ...ir import _dsl as ir
from .._plan import Plan, Tensors, numbered
from .._recipe import kernel_writer
from .._sample import Point, SampleVariant, values_of
from .._schedule import Schedule
from .._target import Target
from .index import LIBRARY, Divisor, each_element, element_group, index_type, launch_each, unravel


def plan(problem: Sample, tensors: Tensors, target: Target, schedule: Schedule) -> Plan:
    points = tensors["coordinates0"].shape
    shape = (*points, tensors["src"].shape[1] // points[1])
    index = index_type(tensors, (), 10 * tensors["src"].size)  # a reflection spans five periods
    recipe = _kernel(SampleVariant.of(problem, tensors, 1, 1), index, element_group(target))
    values = {**values_of(tensors), **numbered("extent", shape)}
    launch = launch_each(recipe, values, math.prod(shape))
    return Plan(f"{target.hardware}:portable:sample", (launch,))


@kernel_writer
def _kernel(variant: SampleVariant, index: ir.Scalar, items: int) -> ir.Kernel:
    k = ir.Builder("sample", index)
    with each_element(k) as element:
        *place, channel = unravel(k, element, Divisor.arguments(k, "extent", 5)[1:])
        Point(k, variant, place, channel, ir.Const(1, k.index_type)).write()
    return k.finish(work_group=(items, 1, 1), libraries=(LIBRARY,))
