"""Refuses what a GPU cannot run, before and after any generator."""

from collections.abc import Callable

from ..._problems.problem import Problem
from .._plan import Plan, Tensors
from .._schedule import Schedule
from .._target import Target
from .doubles import require_no_float64
from .index import require_allocatable


def plan(
    generator: Callable[..., Plan],
    problem: Problem,
    tensors: Tensors,
    target: Target,
    schedule: Schedule,
) -> Plan:
    if not target.fp64:
        require_no_float64(problem, tensors)
    made = generator(problem, tensors, target, schedule)
    require_allocatable({**made.packed, **made.scratch}, target)
    return made
