"""Kernels for GPUs: one tiled product, and one walk over windows."""

from dataclasses import replace
from typing import assert_never

from ..._problems.epilogue import Epilogue
from ..._problems.errors import DeviceError
from ..._problems.problem import Conv, Gemm, Pool, Problem, WeightGradient
from ..._problems.types import F64, S32, S64
from .._plan import Plan, Tensors
from .._schedule import Schedule
from .._target import Target
from . import _conv, _gemm, _gradient, _window
from ._index import require_allocatable
from ._tiling import SPACE, Tiling

__all__ = ["SPACE", "plan"]

_INTEGER_AVERAGE = S64, Epilogue((), F64, S32)  # it can be rounded exactly with no float64


def plan(problem: Problem, tensors: Tensors, target: Target, schedule: Schedule) -> Plan:
    if isinstance(problem, Pool) and (problem.sum_type, problem.epilogue) == _INTEGER_AVERAGE:
        problem = replace(problem, epilogue=Epilogue((), S64, S32))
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
            "int32 data meets floats here, which takes float64 to be exact, and this device lacks "
            "it; use an int32 bias or float32 data, or device='cpu'"
        )
