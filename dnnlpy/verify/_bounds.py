"""Which differences from the reference can rounding explain?

Each sum goes through the epilogue as an interval. A step widens it only where its arithmetic is
inexact for that very element, so that an exact element's interval is one point.
"""

import math
from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from .._benchdnn.case import Case
from .._problems.descriptor import Descriptor
from .._reference.epilogue import apply
from .._reference.rounding import round_to
from ._call import FilledCall, FilledPostOp
from ._data import PoolConfig
from ._fill import Array

FAST_ALGORITHM_ERROR = 1e-4  # of the largest sum
FAST_ALGORITHM_CHANNELS = 32

_NEVER_ROUND = {"abs", "clip", "round", "min", "max", "select", "eq", "ne", "ge", "gt", "le", "lt"}
_ROUND_ONCE = {"add", "sub", "mul", "relu", "prelu", "square"}
# In units of the last place. OpenCL allows 2.5 for a division and 16 for erf and pow, and a
# post-op may chain several. Sums such as 1 + erf(x) also leave an absolute error.
_DIVISION_ULPS = 4
_FUNCTION_ULPS = 64
_FUNCTION_ULPS_OF_ONE = 16


def explained(case: Case, call: FilledCall, actual: Array, where: Array) -> Array:
    """For each element of the first result that the mask `where` picks, whether it is allowed."""
    precision = np.finfo(np.float64 if "f64" in (case.types[0], case.types[-1]) else np.float32)
    sums = call.sums()
    with np.errstate(all="ignore"):
        picked = sums[where]
        error = np.broadcast_to(_error_of_sums(case, call, sums), sums.shape)[where]
        error = error + _DIVISION_ULPS * _rounding(picked, float(precision.eps))
        low, high = picked - error, picked + error
        undecided = np.zeros(picked.shape, bool)
        for step in _steps(call):
            operands = tuple(np.broadcast_to(v, sums.shape)[where] for v in step.operands)
            ends = _ends(step._replace(operands=operands), low, high, float(precision.eps))
            ends = np.where(np.abs(ends) > precision.max, ends * np.inf, ends)
            # Where an interval lies partly outside a function's domain, any result is allowed.
            undecided |= np.isnan(ends).any(0) & ~np.isnan(ends).all(0)
            low, high = ends.min(0), ends.max(0)
        low, high = (round_to(end, actual.dtype).astype(np.float64) for end in (low, high))
        found = actual[where].astype(np.float64)
        return np.asarray(undecided | ((low <= found) & (found <= high)))


def _error_of_sums(case: Case, call: FilledCall, sums: Array) -> Array | float:
    if not isinstance(case.shape, Descriptor):
        return 0.0
    if case.driver == "conv" and case.is_forward and case.algorithm != "direct":
        channels = min(case.shape.src_channels, case.shape.dst_channels) // case.shape.groups
        may_be_fast = (
            case.types[0] in ("f32", "f16", "bf16") and channels >= FAST_ALGORITHM_CHANNELS
        )
        if may_be_fast or case.algorithm == "winograd":
            return FAST_ALGORITHM_ERROR * float(np.abs(sums).max())
    if not case.algorithm.startswith("avg"):
        return 0.0
    taps = math.prod(axis.kernel for axis in case.shape.axes)
    is_padded = any(amount > 0 for pair in case.shape.padding for amount in pair)
    if taps.bit_count() == 1 and (case.algorithm == "avg_p" or not is_padded):
        return 0.0  # every division is by a power of two
    if case.is_forward:
        return PoolConfig(*case.types).tolerance * np.abs(sums)
    # Quotients of both signs are summed, so the error depends on the sum of their magnitudes.
    sizes = replace(call, arguments=(np.abs(call.arguments[0]), *call.arguments[1:])).sums()
    return PoolConfig(*case.types[::-1]).tolerance * sizes


def _steps(call: FilledCall) -> Iterator[FilledPostOp]:
    """The whole epilogue as post-ops. The operand of a sum is the result's old value."""
    epilogue = call.epilogue
    old = call.results[0]
    quant = epilogue.quant

    def per_channel(name: str, values: Array | float) -> FilledPostOp:
        if call.function != "matmul":  # whose channels are the last axis
            values = np.reshape(values, (-1, *[1] * (old.ndim - 2)))
        return FilledPostOp(name, (), (np.asarray(values),))

    yield per_channel("mul", epilogue.blend.get("alpha", 1))
    if epilogue.blend.get("beta"):
        yield FilledPostOp("sum", (epilogue.blend["beta"], 0), (old,))
    scale = quant.get("src_scale", 1) * quant.get("weight_scale", 1)
    yield per_channel("mul", np.asarray(scale, np.float32))
    if epilogue.bias is not None:
        yield per_channel("add", epilogue.bias)
    for step in epilogue.post_ops:
        if step.name == "sum":
            yield step._replace(operands=(old,))
        else:
            yield step._replace(name=step.name.removesuffix("_v2"))
    yield per_channel("div", quant.get("dst_scale", 1))
    yield per_channel("add", quant.get("dst_zero_point", 0))


def _ends(step: FilledPostOp, low: Array, high: Array, eps: float) -> Array:
    """Candidates for the ends of an interval after a step, stacked."""
    operands = [operand.astype(np.float64) for operand in step.operands]
    alpha, beta = (*step.parameters, 0.0, 0.0)[:2]
    turning_point = operands[0] if step.name in ("eq", "ne") else 0
    x = np.stack([low, np.clip(turning_point, low, high), high])
    y = apply(step.name, x, *operands, alpha=alpha, beta=beta)
    error: Array
    if step.name in _NEVER_ROUND:
        return y
    if step.name in _ROUND_ONCE:
        error = _rounding(y, eps)
    elif step.name in ("linear", "sum"):
        product = alpha * (x if step.name == "linear" else operands[0] - beta)
        error = _rounding(product, eps) + _rounding(y, eps)
    elif step.name == "div":
        is_power_of_two = np.abs(np.frexp(operands[0])[0]) == 0.5
        error = np.where(is_power_of_two, _rounding(y, eps), _DIVISION_ULPS * eps * np.abs(y))
    else:
        error = eps * (_FUNCTION_ULPS * np.abs(y) + _FUNCTION_ULPS_OF_ONE)
    error = np.where(np.isfinite(y), error, 0)
    return np.concatenate([y - error, y + error])


def _rounding(values: Array, eps: float) -> Array:
    """The largest rounding error of each value. It is 0 where float32 holds the value exactly."""
    is_exact = (values.astype(np.float32) == values) | ~np.isfinite(values)
    return np.where(is_exact, 0, eps * np.abs(values) + np.finfo(np.float32).smallest_normal)
