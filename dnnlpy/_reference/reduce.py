"""Reductions, norms, softmax and cumulative sums, each as its formula."""

import math
from collections.abc import Mapping

import numpy as np

from .._problems.reduce import Reduction
from .._problems.types import S64
from .epilogue import store
from .rounding import Array, round_to


def reduce(problem: Reduction, arrays: Mapping[str, Array]) -> None:
    whole = (slice(None),) * arrays["src"].ndim
    x = arrays["src"].astype(np.int64 if problem.value_type == S64 else np.float64)
    if problem.prologue.steps:
        unrounded = problem.prologue._replace(dst_type=x.dtype)
        store(unrounded, x, {**arrays, "dst": x}, whole)
    if problem.kind == "moments":
        arrays["variance"][...] = round_to(_variance(x, problem.axes), arrays["variance"].dtype)
    values = _formula(problem, x)
    if problem.epilogue.math_type != S64:
        values = values.astype(np.float64)
    store(problem.epilogue, values, arrays, whole)


def _formula(problem: Reduction, x: Array) -> Array:
    axes = problem.axes
    lowest, highest = (-(2**63), 2**63 - 1) if x.dtype == S64 else (-np.inf, np.inf)
    match problem.kind:
        case "sum":
            values = np.sum(x, axes, keepdims=True)
        case "prod":
            values = np.prod(x, axes, keepdims=True)
        case "mean" | "moments":
            values = _mean(x, axes)
        case "deviation":
            values = np.sqrt(_variance(x, axes))
        case "max":
            values = np.max(x, axes, keepdims=True, initial=lowest)
        case "min":
            values = np.min(x, axes, keepdims=True, initial=highest)
        case "argmax" | "argmin":
            kept = [axis for axis in range(x.ndim) if axis not in axes]
            rows = x.transpose(*kept, *axes).reshape(*(x.shape[axis] for axis in kept), -1)
            values = np.expand_dims(getattr(np, problem.kind)(rows, -1), axes)
        case "scan_prod":
            values = np.cumprod(x, axes[0])
        case "scan_logsumexp":
            values = np.logaddexp.accumulate(x, axes[0])
        case "scan_sum":
            values = np.cumsum(x, axes[0], S64 if x.dtype == S64 else np.longdouble).astype(x.dtype)
        case "softmax":
            exponentials = np.exp(x - np.max(x, axes, keepdims=True))
            values = exponentials / np.sum(exponentials, axes, keepdims=True)
        case "log_softmax":
            # One maximum is left out of the sum, since its term of 1 would swallow a tiny rest.
            x = x - np.max(x, axes, keepdims=True)
            rest = np.sum(np.exp(x), axes, keepdims=True, where=x != 0)
            values = x - np.log1p(rest + (np.sum(x == 0, axes, keepdims=True) - 1))
        case _:
            x = x - _mean(x, axes) if problem.kind == "norm" else x
            values = x / np.sqrt(_mean(np.square(x), axes) + problem.eps)
    return np.asarray(values)


def _variance(x: Array, axes: tuple[int, ...]) -> Array:
    return _mean(np.square(x - _mean(x, axes)), axes)


def _mean(x: Array, axes: tuple[int, ...]) -> Array:
    """The mean of no elements is NaN, with no warning."""
    count = np.float64(math.prod(x.shape[axis] for axis in axes))
    return np.asarray(np.sum(x, axes, keepdims=True) / count)
