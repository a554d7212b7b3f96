"""Linear attention. A job takes one cache line of each row of a head's state through all tokens."""

from ...._problems.linear_attention import LinearAttentionProblem
from ....ir import _dsl as ir
from ..._epilogue import Access
from ..._linear_attention import Columns, accesses_of, values_of
from ..._plan import Plan, Tensors, is_ragged
from ..._recipe import kernel_writer
from ..._schedule import Schedule
from ..._target import Target
from ..shared import jobs, rows
from ..shared.source import lanes_below

_LANES = 16


def plan(
    problem: LinearAttentionProblem, tensors: Tensors, target: Target, schedule: Schedule
) -> Plan:
    batch, heads, _, width = tensors["state"].shape
    recipe = _kernel(accesses_of(tensors), is_ragged(width, _LANES))
    values, shape = values_of(problem, tensors), (batch, heads, width)
    launch = rows.launch(recipe, values, shape, (1, 1, _LANES), target, {})
    return Plan(f"{target.path}:linear_attention", (launch,))


@kernel_writer
def _kernel(accesses: tuple[Access, ...], has_remainder: bool) -> ir.Kernel:
    k = ir.Builder("linear_attention")
    with rows.each_box(k, 3) as (batch, head, columns):
        mask = lanes_below(columns.start, _LANES, columns.end, has_remainder)
        Columns(k, accesses, [batch.start, head.start], columns.start, _LANES, mask).run()
    return jobs.finish(k, _LANES)
