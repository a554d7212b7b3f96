"""Gathers. Where one index picks a whole row, the row is copied in vectors."""

from ...._problems.gather import GatherProblem
from ....ir import _dsl as ir
from ..._gather import GatherVariant, pieces
from ..._maps import RANK
from ..._plan import Plan, Tensors
from ..._recipe import kernel_writer
from ..._schedule import Schedule
from ..._target import Target
from ..shared import jobs, rows


def plan(problem: GatherProblem, tensors: Tensors, target: Target, schedule: Schedule) -> Plan:
    launches = []
    for variant, shape, values, places in pieces(problem, tensors):
        lanes = rows.lanes_for(variant.dst.scalar, target)
        box = rows.box_for(shape, lanes)
        launches.append(rows.launch(_kernel(variant, lanes), values, shape, box, target, places))
    return Plan(f"{target.path}:gather", tuple(launches))


@kernel_writer
def _kernel(variant: GatherVariant, lanes: int) -> ir.Kernel:
    k = ir.Builder("gather")
    src, src_strides = variant.src.bind(k)
    dst, dst_strides = variant.dst.bind(k)
    is_dense = ir.equal(src_strides[-1], 1) & ir.equal(dst_strides[-1], 1)
    with rows.each_box(k, RANK) as box, rows.each_position(k, box[:-1]) as outer:
        start, end = box[-1]
        with k.when(is_dense & ir.equal(variant.indices.bind(k)[1][-1], 0)):
            offset, valid = variant.find(k, [*outer, start])
            first = k.let("first", ir.dot([*outer, start], dst_strides))
            for x, mask in rows.each_vector(k, end - start, lanes):
                k.store(dst, first + x, ir.load(src, offset + x, lanes, 1, valid & mask), 1, mask)
        with k.otherwise(), k.loop("x", end, start) as x:
            variant.copy_one(k, [*outer, x])
    return jobs.finish(k, lanes)
