"""Turns convolutions and products of dequantised bytes into exact sums of the bytes themselves."""

from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ...._problems import conv
from ...._problems.gemm import Matmul
from ...._problems.result import Result
from ...._problems.small_weights import fitted_to
from ...._problems.types import BYTES, F32, FLOATS, S8, S32, U8
from ... import ops
from ...evaluate import data_of
from ...graph import Graph, Value, apply, constant
from ...match import is_bare
from ...rewrite import IsPrivate, rewrite
from .forms import aligned, dequantised, uncast, uniformly_dequantised

_AS_FLOATS = Result(F32, None)
_LONGEST_SUM = (2**31 - 1) // 255**2  # so many products of differences of bytes fit an int32


def sum_bytes(graph: Graph) -> Graph:
    """Such a layer gives its sums in float32. The scales and the bias follow as their own nodes.

    So nothing is assumed of how the bias was quantised, or of the factors after the layer.
    """
    return rewrite(graph, _integer_layer)


def is_byte_layer(value: Value) -> bool:
    """Whether it is the sums of a convolution or a product of bytes, with no step after them."""
    layer = value.operation
    if not isinstance(layer, conv.Forward | Matmul) or layer.post_ops:
        return False
    assert value.node is not None
    is_scaled = any("scale" in name or name.startswith("dst") for name in value.node.inputs)
    return value["src"].dtype in BYTES and value["weights"].dtype in BYTES and not is_scaled


def column_axis(layer: Value) -> int:
    """The axis of a layer's result along which its weights differ."""
    return 1 if isinstance(layer.operation, conv.Forward) else layer.rank - 1


def for_columns(vector: Value, layer: Value) -> Value:
    """Shaped to broadcast with the layer's result."""
    return ops.reshape(vector, (-1, *[1] * (layer.rank - 1 - column_axis(layer))))


def _integer_layer(value: Value, is_private: IsPrivate) -> Value | None:
    sums = uncast(value, F32)
    if sums and sums.dtype == S32 and is_byte_layer(sums) and is_private(sums):
        assert sums.node is not None
        bias = sums.node.inputs.get("bias")
        is_whole = bias is None or bias.dtype not in FLOATS  # or else int32 rounds the result
        fits = is_whole and sums["weights"].rank > 1
        return _summed(sums, dict(sums.node.inputs)) if fits else None
    if value.dtype == F32 and (is_bare(value, conv.Forward) or is_bare(value, Matmul)):
        return _from_floats(value)
    return None


def _from_floats(layer: Value) -> Value | None:
    assert layer.node is not None
    inputs = dict(layer.node.inputs)
    src = uniformly_dequantised(inputs.pop("src"))
    weights = dequantised(inputs.pop("weights"))
    if not (src and weights) or inputs.keys() - {"bias"} or not _can_sum(layer):
        return None
    scales, zeros = (_by_column(factor, layer) for factor in weights[1])
    if scales is None or zeros is None:
        return None
    inputs |= {"src": src[0], "weights": weights[0]}
    if src[1].zero_point:
        inputs["src_zero_point"] = ops.cast(constant(src[1].zero_point), S32)
    if zeros.any():
        inputs["weight_zero_point"] = constant(zeros.astype(S32))
    bias = inputs.pop("bias", None)
    scale = for_columns(constant(np.asarray(scales * src[1].scale)), layer)
    return _with_bias(ops.step("mul", _summed(layer, inputs), scale), bias, layer)


def _with_bias(sums: Value, bias: Value | None, layer: Value) -> Value:
    """A vector holds a value for each column. A bias of any other rank broadcasts as usual."""
    if bias is None:
        return sums
    bias = ops.cast(bias, F32)
    return ops.step("add", sums, for_columns(bias, layer) if bias.rank == 1 else bias)


def _can_sum(layer: Value) -> bool:
    weights = layer["weights"]
    if not (layer.size and weights.size) or weights.rank < 2:
        return False
    if isinstance(layer.operation, Matmul):
        return weights.shape[-2] <= _LONGEST_SUM
    return layer.operation.algorithm != "winograd" and weights.size <= _LONGEST_SUM * layer.shape[1]


def _by_column(factor: NDArray[Any], layer: Value) -> NDArray[Any] | None:
    """A factor of the weights as a scalar or a vector, unless it varies within one sum."""
    if not factor.ndim:
        return factor
    operation = layer.operation
    rank = layer["weights"].rank
    axis = rank - 1 if isinstance(operation, Matmul) else int(operation.transposed)
    columns = layer.shape[column_axis(layer)]
    if aligned(factor, rank).shape[axis] != factor.size:
        return None
    return np.tile(factor.ravel(), columns // factor.size)  # a transposed layer's groups repeat it


def _summed(layer: Value, inputs: dict[str, Value]) -> Value:
    """The layer on these bytes, in the form that its quickest kernel takes."""
    zero = inputs.get("src_zero_point")
    byte = uncast(zero, S32) if zero and not zero.rank else None
    if byte and byte.dtype == inputs["src"].dtype:
        inputs[f"src_zero_{byte.dtype}"] = byte
    if byte and byte.node and byte.name == "zero_point":  # of a dynamic quantisation
        inputs["src_zero_point"] = byte.node.result("wide_zero_point")
    operation = replace(layer.operation, result=_AS_FLOATS)
    if signed := _signed_weights(layer, inputs):
        inputs["weights"], values = signed
        inputs.pop("weight_zero_point", None)
        operation = fitted_to(operation, values)
    bias = inputs.pop("bias", None)
    return _with_bias(apply(operation, **inputs), bias, layer)


def _signed_weights(layer: Value, inputs: dict[str, Value]) -> tuple[Value, NDArray[Any]] | None:
    """Constant weights less their zero points, if that fits the signed bytes that VNNI takes.

    The second result holds their values.
    """
    weights = inputs["weights"]
    given = inputs.get("weight_zero_point") or constant(np.zeros((), S32))
    if not (weights.is_constant and given.is_constant and weights.size):
        return None
    if (distinct := np.unique(data_of(given))).size == 1:
        given = constant(distinct)
    elif isinstance(layer.operation, conv.Forward):
        if layer.operation.transposed:
            return None
        given = ops.reshape(given, (-1, *[1] * (weights.rank - 1)))
    data, zeros = data_of(weights), data_of(given)
    shared = tuple(axis for axis, n in enumerate(aligned(zeros, data.ndim).shape) if n == 1)
    low = int((data.min(shared, keepdims=True) - zeros).min())
    high = int((data.max(shared, keepdims=True) - zeros).max())
    if low < np.iinfo(S8).min or high > np.iinfo(S8).max:
        return None
    if weights.dtype == U8 or zeros.any():
        weights = ops.step("sub", weights, given, dtype=S8)
        data = data.view(S8) - zeros.astype(S8)  # both may wrap, but the difference fits
    return weights, data
