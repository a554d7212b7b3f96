"""Appending to a cache. A job takes whole heads."""

from .... import _sizes as sizes
from ...._problems.append import Append
from ....ir import _dsl as ir
from ... import _append
from ..._plan import Plan, Tensors, ceil_div, is_ragged
from ..._recipe import kernel_writer
from ..._schedule import Schedule
from ..._target import Target
from ..shared import jobs, rows
from ..shared.source import lanes_below


def plan(problem: Append, tensors: Tensors, target: Target, schedule: Schedule) -> Plan:
    batch, heads, count, width = tensors["rows"].shape
    accesses = _append.accesses_of(tensors)
    lanes = rows.lanes_for(accesses[0].scalar, target)
    recipe = _kernel(accesses, lanes, is_ragged(width, lanes))
    together = sizes.minimum(heads, ceil_div(rows.JOB_ELEMENTS, sizes.maximum(count * width, 1)))
    values = _append.values_of(problem, tensors)
    launch = rows.launch(recipe, values, (batch, heads), (1, together), target, {})
    return Plan(f"{target.path}:append", (launch,))


@kernel_writer
def _kernel(accesses: _append.Accesses, lanes: int, has_remainder: bool) -> ir.Kernel:
    k = ir.Builder("append")
    width = k.argument("width")
    with (
        rows.each_box(k, 2) as box,
        rows.each_position(k, box) as head,
        _append.each_row(k, head[0]) as numbers,
        k.loop("c", width, step=lanes) as c,
    ):
        mask = lanes_below(c, lanes, width, has_remainder)
        _append.copy(k, accesses, head, numbers, c, lanes, mask)
    return jobs.finish(k, lanes)
