"""Determinants, in float64. Each core works on one matrix at a time."""

from ...._problems.determinant import Determinant
from ....ir import _dsl as ir
from ..._determinant import write_determinant
from ..._plan import Plan, Tensors, round_up, stride_values
from ..._recipe import kernel_writer
from ..._schedule import Schedule
from ..._target import Target
from ..._types import SCALARS
from ..shared import jobs, rows

_F64 = ir.Scalar.F64
_LINE = 8  # elements, so that no two cores share a cache line


def plan(problem: Determinant, tensors: Tensors, target: Target, schedule: Schedule) -> Plan:
    batch, order, _ = tensors["src"].shape
    pitch = round_up(order, _LINE)
    recipe = _kernel(SCALARS[tensors["src"].dtype], rows.lanes_for(_F64, target))
    values = stride_values(tensors) | {"order": order, "pitch": pitch}
    box = jobs.box_of((batch,), rows.JOB_ELEMENTS // (order * pitch + 1))
    launch = rows.launch(recipe, values, (batch,), box, target, {})
    scratch = {"work": (launch.groups[0] * order * pitch + 1) * _F64.size}
    return Plan(f"{target.path}:determinant", (launch,), scratch)


@kernel_writer
def _kernel(stored: ir.Scalar, lanes: int) -> ir.Kernel:
    k = ir.Builder("determinant")
    with rows.each_box(k, 1) as box, rows.each_position(k, box) as (matrix,):
        write_determinant(k, stored, ir.Type(_F64, lanes), matrix, jobs.worker(k))
    return jobs.finish(k, lanes)
