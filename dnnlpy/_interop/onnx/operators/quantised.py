"""Operators on 8-bit integers that stand for real numbers. Their sums are exact."""

from collections.abc import Iterable
from typing import Any

from numpy.lib.array_utils import normalize_axis_index

from ...._graph import ops
from ...._graph.evaluate import data_of
from ...._graph.graph import Value, apply, node_of, scalar
from ...._graph.quantized import Matrix
from ...._problems.errors import UnsupportedError
from ...._problems.gemm import Matmul
from ...._problems.quantize import DynamicQuantize
from ...._problems.types import BF16, BYTES, F16, F32, FLOAT8, FLOATS, S16, S32, U8, U16, DType
from ..element_types import NIBBLES
from ..nodes import OnnxNode
from ..table import operator
from .common import along, as_scalar, repeated, unrounded
from .float8 import converted, decoded
from .layers import SPATIAL, AutoPad, Ints, convolve
from .matrices import are_constant, matrix_of_integers, widened

_LEAST_PACKED_BLOCK = 8  # shorter ones would be padded
_OTHER_CODES = (S16, U16, *FLOAT8)  # what QuantizeLinear makes, apart from 8-bit integers


def require_bytes(dtypes: Iterable[DType | None], others: tuple[DType, ...] = ()) -> None:
    for dtype in dtypes:
        if dtype is not None and dtype not in (*BYTES, *others):
            raise UnsupportedError(f"quantised data of type {dtype}")


def takes_bytes(*places: int, others: tuple[DType, ...] = (), spatial: bool = False) -> Any:
    """The options of an operator whose inputs in these places are bytes, or of `others`."""

    def check(node: OnnxNode) -> None:
        given = (node.inputs[place] for place in places if place < len(node.inputs))
        require_bytes((each.dtype for each in given if each), others)
        require_bytes([node.attributes.get("output_dtype")], FLOATS)
        if spatial:
            SPATIAL["check"](node)

    limits = " or ".join(["8-bit integers", *map(str, others)])
    return {"check": check, "limits": f"{limits}; {SPATIAL['limits']}" if spatial else limits}


def _spread(factor: Value, x: Value, axis: int, block_size: int, name: str) -> Value:
    """A scale or a zero point, shaped to broadcast with `x`."""
    if factor.size == 1 and (factor.rank <= 1 or not block_size):
        return ops.reshape(factor, ())
    if not block_size:
        return along(factor, axis, x, name)
    axis = normalize_axis_index(axis, x.rank)
    blocks = (*x.shape[:axis], -(-x.shape[axis] // block_size), *x.shape[axis + 1 :])
    if block_size < 0 or factor.shape != blocks:
        raise ValueError(f"{name} has shape {factor.shape}, not one for blocks of {block_size}")
    each_place = repeated(factor, axis, min(block_size, x.shape[axis]))
    return ops.cut(each_place, axis, slice(x.shape[axis]))


@operator("QuantizeLinear")
def quantize(
    x: Value,
    scale: Value,
    zero_point: Value | None = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: DType | None = None,
    precision: DType | None = None,
    saturate: int = 1,
    version: int,
) -> Value:
    """`saturate` applies only to 8-bit floats."""
    zero_point = zero_point or scalar(0, output_dtype or U8)
    require_bytes([zero_point.dtype], _OTHER_CODES)
    scale = decoded(scale)
    if output_dtype is not None and output_dtype != zero_point.dtype:
        raise ValueError(f"output_dtype is {output_dtype}, and the zero point {zero_point.dtype}")
    # Since opset 23, ONNX names the type of the division. Before, ONNX Runtime's float32 counts.
    dtype = precision or (scale.dtype if version >= 23 else F32)
    if dtype not in FLOATS:
        raise UnsupportedError(f"QuantizeLinear that divides in {dtype}")
    x = ops.cast(x, dtype)
    divisor = _spread(ops.cast(scale, dtype), x, axis, block_size, "the scale")
    offset = _spread(decoded(zero_point), x, axis, block_size, "the zero point")
    if zero_point.dtype not in FLOAT8:
        return ops.quantize(x, divisor, offset)
    shifted = ops.step("add", unrounded(ops.step("div", x, divisor)), offset)
    return converted(shifted, zero_point.dtype, bool(saturate))


def packed_matrix(
    x: Value, scale: Value, zero_point: Value | None, axis: int, block_size: int
) -> Matrix | None:
    """What a DequantizeLinear's inputs stand for, if they are a constant matrix in blocks."""
    is_matrix = x.rank == 2 and x.dtype in (*BYTES, *NIBBLES) and scale.dtype in (F32, F16, BF16)
    if not (is_matrix and are_constant(x, scale, zero_point) and x.size):
        return None
    if block_size < _LEAST_PACKED_BLOCK:
        return None
    axis = normalize_axis_index(axis, 2)
    blocks = tuple(-(-n // block_size) if i == axis else n for i, n in enumerate(x.shape))
    fits = zero_point is None or (zero_point.shape, zero_point.dtype) == (blocks, x.dtype)
    if scale.shape != blocks or not fits:
        return None
    return matrix_of_integers(x, scale, zero_point, axis, block_size)


@operator("DequantizeLinear", takes_nibbles=True)
def dequantize(
    x: Value,
    scale: Value,
    zero_point: Value | None = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: DType | None = None,
) -> Value:
    require_bytes([x.dtype], (*_OTHER_CODES, *NIBBLES, S32))
    if output_dtype not in (None, *FLOATS):
        raise ValueError(f"output_dtype is {output_dtype}; it must be a float of 16 bits or more")
    if matrix := packed_matrix(x, scale, zero_point, axis, block_size):
        rows = matrix.columns(ops.arange(matrix.shape[1]), output_dtype or scale.dtype)
        return rows if axis % 2 else ops.swap_last_axes(rows)
    x, scale = decoded(widened(x)), decoded(widened(scale))
    zero_point = zero_point and decoded(widened(zero_point))
    return ops.dequantize(
        x,
        _spread(scale, x, axis, block_size, "the scale"),
        _spread(zero_point or scalar(0, x.dtype), x, axis, block_size, "the zero point"),
        output_dtype or scale.dtype,
    )


@operator("DynamicQuantizeLinear")
def dynamic_quantize(x: Value) -> list[Value]:
    if not x.size:
        return [ops.cast(x, U8), scalar(1, F32), scalar(0, U8)]
    node = node_of(DynamicQuantize(), {"src": ops.cast(x, F32)})
    return [node.result(name) for name in ("dst", "scale", "zero_point")]


def _requantized(
    sums: Value, a_scale: Value, b_scale: Value, scale: Value, zero_point: Value
) -> Value:
    require_bytes([zero_point.dtype])
    product = ops.step("mul", ops.cast(a_scale, F32), ops.cast(b_scale, F32))
    if ops.broadcast_shape(product.shape, scale.shape, zero_point.shape, sums.shape) != sums.shape:
        raise ValueError(f"the scales do not broadcast to the result's shape, {sums.shape}")
    real = ops.dequantize(sums, product, scalar(0, S32), F32)
    return ops.quantize(real, ops.cast(scale, F32), zero_point)


def _zero_points(
    x: Value, w: Value, x_zero_point: Value | None, w_zero_point: Value | None
) -> dict[str, Value | None]:
    """The zero points as a convolution's inputs. It pads with that of `x`, given as a byte."""
    require_bytes([x.dtype, w.dtype])
    x_zero = _unless_zero(x_zero_point and as_scalar(x_zero_point, "x_zero_point"))
    w_zero = _unless_zero(w_zero_point)
    return {
        "src_zero_point": x_zero and ops.cast(x_zero, S32),
        f"src_zero_{x.dtype}": x_zero,
        "weight_zero_point": w_zero and ops.cast(w_zero, S32),
    }


@operator("ConvInteger", **takes_bytes(0, 1, spatial=True))
def integer_convolution(
    x: Value,
    w: Value,
    x_zero_point: Value | None = None,
    w_zero_point: Value | None = None,
    *,
    auto_pad: AutoPad = "NOTSET",
    dilations: Ints = None,
    group: int = 1,
    kernel_shape: Ints = None,
    pads: Ints = None,
    strides: Ints = None,
) -> Value:
    zero_points = _zero_points(x, w, x_zero_point, w_zero_point)
    return convolve(x, w, zero_points, auto_pad, dilations, group, kernel_shape, pads, strides)


@operator("QLinearConv", **takes_bytes(0, 3, 7, spatial=True))
def quantised_convolution(
    x: Value,
    x_scale: Value,
    x_zero_point: Value,
    w: Value,
    w_scale: Value,
    w_zero_point: Value,
    y_scale: Value,
    y_zero_point: Value,
    bias: Value | None = None,
    *,
    auto_pad: AutoPad = "NOTSET",
    dilations: Ints = None,
    group: int = 1,
    kernel_shape: Ints = None,
    pads: Ints = None,
    strides: Ints = None,
) -> Value:
    others = _zero_points(x, w, x_zero_point, w_zero_point) | {"bias": bias}
    sums = convolve(x, w, others, auto_pad, dilations, group, kernel_shape, pads, strides)
    return _requantized(
        sums,
        as_scalar(x_scale, "x_scale"),
        _spread(w_scale, sums, 1, 0, "w_scale"),
        as_scalar(y_scale, "y_scale"),
        as_scalar(y_zero_point, "y_zero_point"),
    )


@operator("MatMulInteger", **takes_bytes(0, 1))
def integer_matmul(
    a: Value, b: Value, a_zero_point: Value | None = None, b_zero_point: Value | None = None
) -> Value:
    """The product takes one zero point for `a`, and one for each column of `b`.

    Any others are multiplied by the sums of the other operand, and taken off afterwards.
    """
    require_bytes([a.dtype, b.dtype])
    a_zero = _unless_zero(a_zero_point and _for_rows(a_zero_point))
    b_zero = _unless_zero(b_zero_point and _for_columns(b_zero_point))
    if a_zero and a_zero.rank:
        ones = ops.expand(scalar(1, a.dtype), (1, a.shape[-1]))
        column_sums = integer_matmul(ones, b, None, b_zero)
        return _corrected(integer_matmul(a, b, None, b_zero), column_sums, a_zero)
    if b_zero and b_zero.rank > 1:
        ones = ops.expand(scalar(1, b.dtype), (a.shape[-1], 1))
        return _corrected(integer_matmul(a, b, a_zero), integer_matmul(a, ones, a_zero), b_zero)
    zero_points = {"src_zero_point": a_zero, "weight_zero_point": b_zero}
    given = {name: ops.cast(value, S32) for name, value in zero_points.items() if value}
    return apply(Matmul(ops.DEFAULT, ()), src=a, weights=b, **given)


def _corrected(product: Value, sums: Value, zero_point: Value) -> Value:
    correction = ops.step("mul", sums, ops.cast(zero_point, S32))
    return ops.step("sub", product, ops.expand(correction, product.shape))


@operator("QLinearMatMul", **takes_bytes(0, 3, 7))
def quantised_matmul(
    a: Value,
    a_scale: Value,
    a_zero_point: Value,
    b: Value,
    b_scale: Value,
    b_zero_point: Value,
    y_scale: Value,
    y_zero_point: Value,
) -> Value:
    sums = integer_matmul(a, b, a_zero_point, b_zero_point)
    scales = (_for_rows(a_scale), _for_columns(b_scale), _for_rows(y_scale))
    return _requantized(sums, *scales, _for_rows(y_zero_point))


def _for_rows(factor: Value) -> Value:
    """A scalar, or an array that broadcasts with a product and has a value for each row."""
    if factor.size == 1:
        return ops.reshape(factor, ())
    if factor.rank > 1 and factor.shape[-1] != 1:
        raise ValueError(f"a scale or zero point of shape {factor.shape} is not one for each row")
    return ops.reshape(factor, (-1, 1)) if factor.rank == 1 else factor


def _for_columns(factor: Value) -> Value:
    if factor.size == 1:
        return ops.reshape(factor, ())
    if factor.rank > 1 and factor.shape[-2] != 1:
        raise ValueError(f"a scale or zero point of shape {factor.shape} is not for each column")
    return factor


def _unless_zero(zero_point: Value | None) -> Value | None:
    """A kernel without a zero point has no compensation to compute."""
    is_zero = zero_point and zero_point.is_constant and not data_of(zero_point).any()
    return None if is_zero else zero_point
