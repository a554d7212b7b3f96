"""Small layers that ONNX defines through other operators. Halves are rounded once, at the end."""

from typing import Literal

import numpy as np
from numpy.lib.array_utils import normalize_axis_tuple

from ...._graph import ops
from ...._graph.graph import Value, from_sizes, scalar
from ...._primitives.arrays import require_room
from ...._problems.result import require_shape
from ...._problems.tensor import Spec
from ...._problems.types import F32, F64, S64, DType
from ..table import Array, operator
from .arithmetic import gelu, swish
from .common import require_length, unrounded
from .layers import convolution


@operator("ThresholdedRelu")
def thresholded_relu(x: Value, *, alpha: float = 1.0) -> Value:
    return ops.where(ops.step("gt", unrounded(x), alpha), x, scalar(0, x.dtype))


@operator("GeGLU")
def gated_gelu(a: Value, b: Value, *, approximate: Literal["none", "tanh"] = "none") -> Value:
    return _gated(gelu(unrounded(a), approximate=approximate), b)


@operator("SwiGLU")
def gated_swish(a: Value, b: Value, *, alpha: float = 1.0) -> Value:
    return _gated(swish(unrounded(a), alpha=alpha), b)


def _gated(gate: Value, b: Value) -> Value:
    require_shape("B", b.shape, gate.shape)
    return ops.cast(ops.step("mul", gate, unrounded(b)), b.dtype)


@operator("CenterCropPad")
def centre_crop_pad(x: Value, shape: list[int], *, axes: list[int] | None = None) -> Value:
    named = normalize_axis_tuple(range(x.rank) if axes is None else axes, x.rank)
    require_length("the shape", shape, len(named))
    widths = [(0, 0)] * x.rank
    for axis, extent in zip(named, shape, strict=True):
        added = extent - x.shape[axis]
        before = added // 2 if added >= 0 else -(-added // 2)
        widths[axis] = before, added - before
    return ops.pad(x, widths, scalar(0, x.dtype))


@operator("CausalConvWithState")
def causal_convolution(
    x: Value,
    weight: Value,
    bias: Value | None = None,
    past: Value | None = None,
    *,
    activation: Literal["none", "silu", "swish"] = "none",
    dilation: int = 1,
) -> list[Value]:
    if x.rank != 3 or weight.rank != 3 or min(weight.shape[2], dilation) < 1:
        shapes = f"the input has shape {x.shape} and the weight {weight.shape}"
        raise ValueError(f"{shapes}, with dilation {dilation}, which do not fit")
    batch, channels, length = x.shape
    require_shape("the weight", weight.shape, (channels, 1, weight.shape[2]))
    kept = (batch, channels, (weight.shape[2] - 1) * dilation)
    past = past or ops.expand(scalar(0, x.dtype), kept)
    require_shape("past_state", past.shape, kept)
    whole = ops.concat([past, x], 2)
    y = x
    if x.size:
        wide = unrounded(whole), unrounded(weight), bias and unrounded(bias)
        y = convolution(*wide, dilations=[dilation], group=channels)
        y = ops.cast(y if activation == "none" else swish(y), x.dtype)
    return [y, ops.cut(whole, 2, slice(length, None))]


@operator("GroupedMatMul")
def grouped_product(
    x: Value, weights: Value, picks: Value, bias: Value | None = None, *, transB: int = 0
) -> Value:
    if (x.rank, weights.rank, picks.rank) != (2, 3, 2) or picks.shape[0] != x.shape[0]:
        raise ValueError(f"its inputs' shapes {x.shape}, {weights.shape} and {picks.shape} differ")
    matrices = ops.swap_last_axes(weights) if transB else weights
    (rows, depth), (groups, _, width) = x.shape, matrices.shape
    shape = (*picks.shape, width)
    if picks.size < groups:  # then it costs less to copy the matrices than to multiply by all
        chosen = unrounded(ops.gather(matrices, picks, 0, negative=False))
        y = ops.reshape(ops.matmul(ops.reshape(unrounded(x), (rows, 1, 1, depth)), chosen), shape)
    else:
        every = ops.transpose(ops.matmul(unrounded(x), unrounded(matrices)), (1, 0, 2))
        spread = ops.expand(ops.reshape(picks, (*picks.shape, 1)), shape)
        y = ops.gather(every, spread, 1, elements=True, negative=False)
    if bias:
        require_shape("the bias", bias.shape, (groups, width))
        y = ops.step("add", y, unrounded(ops.gather(bias, picks, 0, negative=False)))
    return ops.cast(y, x.dtype)


@operator("BlackmanWindow")
def blackman(size: int, *, periodic: int = 1, output_datatype: DType | None = None) -> Value:
    return _window(size, periodic, output_datatype, 0.42, -0.5, 0.08)


@operator("HannWindow")
def hann(size: int, *, periodic: int = 1, output_datatype: DType | None = None) -> Value:
    return _window(size, periodic, output_datatype, 0.5, -0.5)


@operator("HammingWindow")
def hamming(
    size: int,
    *,
    periodic: int = 1,
    output_datatype: DType | None = None,
    alpha: float = 0.54,
    beta: float = 0.46,
    version: int,
) -> Value:
    alpha, beta = (alpha, beta) if version >= 29 else (25 / 46, 21 / 46)
    return _window(size, periodic, output_datatype, alpha, -beta)


def _window(size: int, periodic: int, dtype: DType | None, *weights: float) -> Value:
    if size < 0:
        raise ValueError(f"size is {size}; it must not be negative")
    require_room(Spec((4, size), S64))
    period = size if periodic else size - 1
    return ops.cast(from_sizes((size,), F64, _cosine_sum, size, period, *weights), dtype or F32)


def _cosine_sum(size: int, period: int, *weights: float) -> Array:
    with np.errstate(invalid="ignore"):  # a symmetric window of one element is NaN
        angles = 2 * np.pi * np.arange(size) / period
    return np.asarray(sum(each * np.cos(turns * angles) for turns, each in enumerate(weights)))
