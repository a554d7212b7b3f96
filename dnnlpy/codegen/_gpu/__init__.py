"""Kernels for GPUs: one tiled product, and one walk over windows."""

from typing import assert_never

from ..._problems.problem import Conv, Gemm, Pool, Problem, WeightGradient
from .._plan import Plan, Tensors
from .._schedule import Schedule
from .._target import Target
from . import _conv, _gemm, _gradient, _window
from ._doubles import require_no_float64
from ._index import require_allocatable
from ._tiling import SPACE, Tiling

__all__ = ["SPACE", "plan"]


def plan(problem: Problem, tensors: Tensors, target: Target, schedule: Schedule) -> Plan:
    if not target.fp64:
        require_no_float64(tensors)
    match problem:
        case Conv(depthwise=True):
            result = _window.depthwise(problem, tensors, target)
        case Conv():
            result = _conv.plan(problem, tensors, target, Tiling.of(schedule))
        case WeightGradient():
            result = _gradient.plan(problem, tensors, target)
        case Gemm():
            result = _gemm.plan(problem, tensors, target)
        case Pool():
            result = _window.pool(problem, tensors, target)
        case _:
            assert_never(problem)
    require_allocatable({**result.packed, **result.scratch}, target)
    return result
