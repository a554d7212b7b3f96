"""Random numbers. The lanes are the blocks of one run."""

import dataclasses

from ...._problems.random import RUN, RandomProblem
from ....ir import _dsl as ir
from ..._plan import Plan, Tensors, ceil_div
from ..._random import LIBRARY, RandomVariant, values_of
from ..._recipe import kernel_writer
from ..._schedule import Schedule
from ..._target import Target
from ..shared import jobs, rows

_JOB_RUNS = 64


def plan(problem: RandomProblem, tensors: Tensors, target: Target, schedule: Schedule) -> Plan:
    runs = ceil_div(tensors["dst"].size, 4 * RUN)
    recipe, values = _kernel(RandomVariant.of(problem, tensors)), values_of(problem, tensors)
    launch = rows.launch(recipe, values, (runs,), (_JOB_RUNS,), target, {})
    return Plan(f"{target.path}:random", (launch,))


@kernel_writer
def _kernel(variant: RandomVariant) -> ir.Kernel:
    k = ir.Builder("random")
    with rows.each_box(k, 1) as box, rows.each_position(k, box) as (run,):
        variant.store(k, run * RUN, RUN)
    kernel = jobs.finish(k, RUN)
    return dataclasses.replace(kernel, libraries=(*kernel.libraries, LIBRARY))
