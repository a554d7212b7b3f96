"""Kernels for GPUs: one tiled product, and one walk over windows."""

from typing import assert_never

from ..._problems.problem import Conv, Gemm, Pool, Problem, WeightGradient
from .._plan import Plan, Tensors
from .._schedule import Schedule
from .._target import Target
from . import conv, gemm, gradient, window
from .doubles import require_no_float64
from .index import require_allocatable
from .tiling import SPACE, Tiling

__all__ = ["SPACE", "plan"]


def plan(problem: Problem, tensors: Tensors, target: Target, schedule: Schedule) -> Plan:
    if not target.fp64:
        require_no_float64(tensors)
    match problem:
        case Conv(depthwise=True):
            result = window.depthwise(problem, tensors, target)
        case Conv():
            result = conv.plan(problem, tensors, target, Tiling.of(schedule))
        case WeightGradient():
            result = gradient.plan(problem, tensors, target)
        case Gemm():
            result = gemm.plan(problem, tensors, target)
        case Pool():
            result = window.pool(problem, tensors, target)
        case _:
            assert_never(problem)
    require_allocatable({**result.packed, **result.scratch}, target)
    return result
