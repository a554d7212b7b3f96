"""Kernels for GPUs: one tiled product, and one walk over windows."""

from typing import assert_never

from ..._problems.errors import DeviceError
from ..._problems.problem import Conv, Gemm, Pool, Problem, WeightGradient
from ..._problems.types import F64
from .._plan import Plan, Tensors
from .._schedule import Schedule
from .._target import Target
from . import _conv, _gemm, _gradient, _window
from ._index import require_allocatable
from ._tiling import SPACE, Tiling

__all__ = ["SPACE", "plan"]


def plan(problem: Problem, tensors: Tensors, target: Target, schedule: Schedule) -> Plan:
    if not target.fp64:
        _require_no_doubles(problem, tensors)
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


def _require_no_doubles(problem: Problem, tensors: Tensors) -> None:
    for name, tensor in tensors.items():
        if tensor.dtype == F64:
            raise DeviceError(
                f"{name} is float64, which this device lacks; use float32, or device='cpu'"
            )
    if not isinstance(problem, WeightGradient) and problem.epilogue.math_type == F64:
        raise DeviceError(
            "this int32 result is only exact by way of float64, which this device lacks; give "
            "integer operands or a float32 result, or use device='cpu'"
        )
