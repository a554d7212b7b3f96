"""From a target to its family of generators."""

from .._problems.problem import Problem
from ._arch import Arch
from ._plan import Plan, Tensors
from ._schedule import Schedule
from ._target import Target


def plan(problem: Problem, tensors: Tensors, target: Target, schedule: Schedule) -> Plan:
    """The generators are imported here, so that importing the package does not pay for them."""
    if target.arch is Arch.cpu:
        from . import _cpu

        return _cpu.plan(problem, tensors, target, schedule)
    from . import _gpu

    return _gpu.plan(problem, tensors, target, schedule)
