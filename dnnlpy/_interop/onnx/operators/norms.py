"""Softmax and the norms. Their statistics are float32 at least, whatever `stash_type` allows."""

import math
from collections.abc import Callable, Sequence
from typing import Literal

from numpy.lib.array_utils import normalize_axis_index

from ...._graph import norms, ops
from ...._graph.graph import Value, scalar
from ...._problems.errors import UnsupportedError
from ...._problems.result import require_shape
from ...._problems.types import F32, F64, DType
from ..nodes import OnnxNode
from ..table import Translator, operator
from .common import along, places, repeated, scaled_for_squares, widened


def _on_rows(function: Callable[[Value, int], Value]) -> Translator:
    def translate(x: Value, *, axis: int | None = None, version: int) -> Value:
        if version >= 13:
            return function(x, -1 if axis is None else axis)
        # Before opset 13, a row was all the axes from `axis` on.
        first = normalize_axis_index(1 if axis is None else axis, x.rank)
        rows = ops.reshape(x, (*x.shape[:first], math.prod(x.shape[first:])))
        return ops.reshape(function(rows, -1), x.shape)

    return translate


def _hardmax(x: Value, axis: int) -> Value:
    largest = ops.reduce(x, "argmax", [axis], keepdims=True)
    return ops.cast(ops.step("eq", largest, places(x.shape, axis)), x.dtype)


operator("Softmax")(_on_rows(ops.softmax))
operator("LogSoftmax")(_on_rows(lambda x, axis: ops.softmax(x, axis, log=True)))
operator("Hardmax")(_on_rows(_hardmax))


def _check_inference(node: OnnxNode) -> None:
    if len(node.outputs) > 1 and not node.attributes.get("training_mode"):
        raise UnsupportedError("BatchNormalization with several outputs and no training_mode")


@operator("BatchNormalization", check=_check_inference, limits="one output before opset 14")
def batch_norm(
    x: Value,
    scale: Value,
    bias: Value,
    mean: Value,
    variance: Value,
    *,
    epsilon: float = 1e-5,
    momentum: float = 0.9,
    spatial: Literal[0, 1] = 1,
    training_mode: Literal[0, 1] = 0,
) -> list[Value]:
    """In training mode it takes the batch's statistics, and also gives the running ones."""
    statistics_type = mean.dtype
    data = widened(ops.reshape(x, (-1, 1)) if x.rank == 1 else x)  # a vector has one channel
    if not spatial:  # each element of a sample has its own statistics, as if it were a channel
        data = ops.reshape(data, (data.shape[0], math.prod(data.shape[1:])))
        scale, bias, mean, variance = (
            ops.reshape(each, (each.size,)) for each in (scale, bias, mean, variance)
        )
    named = {"scale": scale, "B": bias, "mean": mean, "var": variance}
    scale, bias, mean, variance = (
        along(ops.cast(vector, data.dtype), 1, data, name) for name, vector in named.items()
    )
    running = []
    if training_mode:
        current = norms.moments(data, (0, *range(2, data.rank)))
        for old, new in zip((mean, variance), current, strict=True):
            parts = ops.step("mul", old, momentum), ops.step("mul", new, 1 - momentum)
            running.append(ops.reshape(ops.step("add", *parts, dtype=statistics_type), [-1]))
        rstd = norms.reciprocal_deviation(current[1], epsilon)
        result = norms.normalised(data, current[0], rstd, scale, bias)
    else:
        result = norms.fixed_batch_norm(data, mean, variance, epsilon, scale, bias)
    return [ops.reshape(ops.cast(result, x.dtype), x.shape), *running]


def _stashed(x: Value, stash_type: DType | None) -> Value:
    return ops.cast(x, F64) if (stash_type or F32) == F64 else x


def _axes_from(axis: int, x: Value) -> tuple[int, ...]:
    return tuple(range(normalize_axis_index(axis, x.rank), x.rank))


@operator("LayerNormalization")
def layer_norm(
    x: Value,
    scale: Value,
    bias: Value | None = None,
    *,
    axis: int = -1,
    epsilon: float = 1e-5,
    stash_type: DType | None = None,
    outputs: int,
) -> list[Value]:
    axes = _axes_from(axis, x)
    src = _stashed(x, stash_type)
    bias = bias if bias and bias.size else None  # ONNX Runtime takes an empty one as none
    result = norms.layer_norm(src, axes, epsilon, scale, bias, x.dtype)
    statistics = norms.statistics(src, axes, epsilon) if outputs > 1 else ()
    return [result, *(ops.cast(each, stash_type or F32) for each in statistics)]


@operator("RMSNormalization")
def rms_norm(
    x: Value,
    scale: Value,
    *,
    axis: int = -1,
    epsilon: float = 1e-5,
    stash_type: DType | None = None,
) -> Value:
    src, axes = _stashed(x, stash_type), _axes_from(axis, x)
    return norms.layer_norm(src, axes, epsilon, scale, None, scale.dtype, centred=False)


@operator("GroupNormalization")
def group_norm(
    x: Value,
    scale: Value,
    bias: Value,
    *,
    num_groups: int,
    epsilon: float = 1e-5,
    stash_type: DType | None = None,
    version: int,
) -> Value:
    if x.rank < 2 or num_groups < 1 or x.shape[1] % num_groups:
        raise ValueError(f"the channels of shape {x.shape} do not form {num_groups} groups")
    affine = {"scale": scale, "bias": bias}
    for name, vector in affine.items():
        require_shape(name, vector.shape, (x.shape[1] if version >= 21 else num_groups,))
        if version < 21:  # it had one value for each group
            affine[name] = repeated(vector, 0, x.shape[1] // num_groups)
    return norms.group_norm(_stashed(x, stash_type), num_groups, epsilon, **affine, dtype=x.dtype)


@operator("InstanceNormalization")
def instance_norm(x: Value, scale: Value, bias: Value, *, epsilon: float = 1e-5) -> Value:
    return group_norm(x, scale, bias, num_groups=max(scale.size, 1), epsilon=epsilon, version=21)


@operator("LpNormalization")
def lp_norm(x: Value, *, axis: int = -1, p: Literal[1, 2] = 2) -> Value:
    scaled, _ = scaled_for_squares(x, [axis])
    norm = norms.vector_norm(scaled, p, ops.sorted_axes([axis], x.rank), keepdims=True)
    # A row of zeros stays as it is.
    norm = ops.where(ops.step("eq", norm, 0), scalar(1, norm.dtype), norm)
    return ops.step("div", scaled, norm, dtype=x.dtype)


@operator("MeanVarianceNormalization")
def mean_variance_norm(
    x: Value, *, axes: Sequence[int] = (0, 2, 3), epsilon: float = 1e-9
) -> Value:
    """Written out here, since the squares in ONNX's function may overflow."""
    axes = axes or range(x.rank)
    centred, factor = scaled_for_squares(x, axes)
    for _ in range(2):  # the second round takes off the rounding error of the first mean
        centred = ops.step("sub", centred, ops.reduce(centred, "mean", axes, keepdims=True))
    variance = ops.reduce(ops.step("square", centred), "mean", axes, keepdims=True)
    least = ops.step("mul", factor, epsilon) if factor else epsilon
    deviation = ops.step("add", ops.step("sqrt", variance), least)
    return ops.step("div", centred, deviation, dtype=x.dtype)
