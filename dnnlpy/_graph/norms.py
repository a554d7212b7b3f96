"""The norms and their statistics, written once for all front ends.

Statistics keep the reduced axes. They are float64 for float64 data, and otherwise float32.
"""

import math

from .._problems.norm import GroupNorm, LayerNorm
from .._problems.reduce import Moments
from .._problems.result import Result
from .._problems.types import DType
from . import ops
from .graph import Value, apply, node_of, scalar

Axes = tuple[int, ...]


def moments(x: Value, axes: Axes) -> tuple[Value, Value]:
    """The mean and the biased variance."""
    node = node_of(Moments(axes), {"src": x})
    return node.result(), node.result("variance")


def reciprocal_deviation(variance: Value, eps: float) -> Value:
    return ops.step("rsqrt", ops.step("add", variance, eps))


def statistics(x: Value, axes: Axes, eps: float) -> tuple[Value, Value]:
    """The mean and the reciprocal deviation, which `normalised` takes."""
    mean, variance = moments(x, axes)
    return mean, reciprocal_deviation(variance, eps)


def normalised(
    x: Value, mean: Value, rstd: Value, scale: Value | None, bias: Value | None
) -> Value:
    """`(x - mean) * rstd * scale + bias`, in the type of the statistics."""
    y = ops.step("mul", ops.step("sub", x, mean, dtype=mean.dtype), rstd)
    y = ops.step("mul", y, scale) if scale else y
    return ops.step("add", y, bias) if bias else y


def fixed_batch_norm(
    x: Value, mean: Value, variance: Value, eps: float, scale: Value | None, bias: Value | None
) -> Value:
    """A norm with given statistics, in their type. All arrays must broadcast to `x`.

    It is written as one product and one sum, which a pass can fold into the layer before it.
    """
    rstd = reciprocal_deviation(variance, eps)
    factor = ops.step("mul", rstd, scale) if scale else rstd
    scaled_mean = ops.step("mul", mean, factor)
    shift = ops.step("sub", bias, scaled_mean) if bias else ops.step("neg", scaled_mean)
    return ops.step("add", ops.step("mul", x, factor, dtype=factor.dtype), shift)


def layer_norm(
    x: Value, axes: Axes, eps: float, scale: Value | None, bias: Value | None,
    dtype: DType | None = None, centred: bool = True,
) -> Value:  # fmt: skip
    """One operation that gives no statistics. It is an RMS norm unless `centred`."""
    operation = LayerNorm(Result(dtype, None), (), axes, eps, centred)
    return apply(operation, src=x, **_affine_inputs(scale, bias))


def group_norm(
    x: Value, groups: int, eps: float, scale: Value | None, bias: Value | None,
    dtype: DType | None = None,
) -> Value:  # fmt: skip
    """`scale` and `bias` hold a value for each channel."""
    operation = GroupNorm(Result(dtype, None), (), groups, eps)
    return apply(operation, src=x, **_affine_inputs(scale, bias))


def _affine_inputs(scale: Value | None, bias: Value | None) -> dict[str, Value]:
    return {name: each for name, each in (("scale", scale), ("bias", bias)) if each}


def vector_norm(x: Value, order: float, axes: Axes, keepdims: bool) -> Value:
    """The norm of order 1, 2 or infinity, computed in the type of `x`."""
    if all(x.shape[axis] == 1 for axis in axes):  # a lone element's square might overflow
        shape = (n for axis, n in enumerate(x.shape) if keepdims or axis not in axes)
        return ops.reshape(ops.step("abs", x), shape)
    if order == 2:
        return ops.step("sqrt", ops.reduce(ops.step("square", x), "sum", axes, keepdims))
    return ops.reduce(ops.step("abs", x), {1: "sum", math.inf: "max"}[order], axes, keepdims)


def logsumexp(x: Value, axes: Axes, keepdims: bool) -> Value:
    """The largest element is taken off first where it is finite, so that no term overflows."""
    largest = ops.reduce(x, "max", axes, keepdims=True)
    shift = ops.where(ops.step("isinf", largest), scalar(0, x.dtype), largest)
    total = ops.reduce(ops.step("exp", ops.step("sub", x, shift)), "sum", axes, keepdims)
    return ops.step("add", ops.step("log", total), ops.reshape(shift, total.shape))
