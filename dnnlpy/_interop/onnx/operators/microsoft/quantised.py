"""Operators on bytes. Each is written as dequantisation, the real operator and quantisation.

The passes of `_graph/passes/quantised` then make them work on the bytes themselves.
"""

from collections.abc import Callable
from typing import Any, Literal

from ....._graph import ops
from ....._graph.graph import Value, scalar
from ....._problems.result import require_shape
from ....._problems.types import F32
from ...schemas import MICROSOFT
from ...signatures import Floats, Integers, with_attributes_of
from ...table import OPERATORS, STANDARD, Translator, operator
from .. import layers, quantised
from ..arithmetic import leaky_relu
from ..common import as_scalar
from ..quantised import require_bytes, takes_bytes

for _name in ("QuantizeLinear", "DequantizeLinear"):
    OPERATORS[MICROSOFT, _name] = OPERATORS[STANDARD, _name]


def dequantised(x: Value, scale: Value, zero_point: Value | None) -> Value:
    require_bytes([x.dtype])
    return ops.dequantize(x, *_coding(scale, zero_point, x))


def _quantised(real: Value, scale: Value, zero_point: Value | None, like: Value) -> Value:
    """With no zero point, the bytes have the type of `like`."""
    return ops.quantize(real, *_coding(scale, zero_point, like))


def _coding(scale: Value, zero_point: Value | None, like: Value) -> tuple[Value, Value]:
    zero_point = as_scalar(zero_point or scalar(0, like.dtype), "a zero point")
    require_bytes([zero_point.dtype])
    return ops.cast(as_scalar(scale, "a scale"), F32), zero_point


def _in_layout(channels_last: int, function: Callable[[Value], Value], x: Value) -> Value:
    """Applies a function that expects the channels on the second axis."""
    if not channels_last:
        return function(x)
    y = function(ops.transpose(x, [0, -1, *range(1, x.rank - 1)]))
    return ops.transpose(y, [0, *range(2, y.rank), 1])


def _unary(function: Translator) -> Translator:
    @with_attributes_of(function)
    def translate(
        x: Integers,
        x_scale: Floats,
        x_zero_point: Integers | None,
        y_scale: Floats,
        y_zero_point: Integers | None = None,
        **attributes: Any,
    ) -> Value:
        real = function(dequantised(x, x_scale, x_zero_point), **attributes)
        return _quantised(real, y_scale, y_zero_point, x)

    return translate


def _binary(step: str) -> Translator:
    def translate(
        a: Integers,
        a_scale: Floats,
        a_zero_point: Integers | None,
        b: Integers,
        b_scale: Floats,
        b_zero_point: Integers | None,
        c_scale: Floats,
        c_zero_point: Integers | None = None,
    ) -> Value:
        reals = dequantised(a, a_scale, a_zero_point), dequantised(b, b_scale, b_zero_point)
        return _quantised(ops.step(step, *reals), c_scale, c_zero_point, a)

    return translate


def _in_either_layout(pool: Translator) -> Translator:
    @with_attributes_of(pool)
    def translate(x: Value, *, channels_last: Literal[0, 1] = 0, **attributes: Any) -> Value:
        return _in_layout(channels_last, lambda plain: pool(plain, **attributes), x)

    return translate


def _softmax(x: Value, *, opset: int, axis: int = -1) -> Value:
    softmax = OPERATORS[STANDARD, "Softmax"].translate
    result: Value = softmax(x, axis=axis, version=opset)
    return result


_TRANSLATORS = {
    "QLinearAdd": _binary("add"),
    "QLinearMul": _binary("mul"),
    "QLinearSigmoid": _unary(lambda x: ops.step("logistic", x)),
    "QLinearLeakyRelu": _unary(leaky_relu),
    "QLinearSoftmax": _unary(_softmax),
    "QLinearAveragePool": _unary(_in_either_layout(layers.average_pool)),
    "QLinearGlobalAveragePool": _unary(_in_either_layout(layers.global_average_pool)),
}
for _name, _translate in _TRANSLATORS.items():
    operator(_name, MICROSOFT, **takes_bytes(0, spatial=_name == "QLinearAveragePool"))(_translate)


@operator("QLinearConcat", MICROSOFT, **takes_bytes(1))
def concat(y_scale: Floats, y_zero_point: Integers, *parts: Value, axis: int) -> Value:
    if len(parts) % 3:
        raise ValueError("each of its parts must have a scale and a zero point")
    reals = [dequantised(*parts[first : first + 3]) for first in range(0, len(parts), 3)]
    return _quantised(ops.concat(reals, axis), y_scale, y_zero_point, parts[0])


@operator("QLinearWhere", MICROSOFT, **takes_bytes(1, 4))
def where(
    condition: Value,
    x: Integers,
    x_scale: Floats,
    x_zero_point: Integers,
    y: Integers,
    y_scale: Floats,
    y_zero_point: Integers,
    z_scale: Floats,
    z_zero_point: Integers,
) -> Value:
    reals = dequantised(x, x_scale, x_zero_point), dequantised(y, y_scale, y_zero_point)
    return _quantised(ops.where(condition, *reals), z_scale, z_zero_point, x)


@operator("QLinearConv", MICROSOFT, **takes_bytes(0, 3, 7, spatial=True))
@with_attributes_of(quantised.quantised_convolution)
def convolution(
    x: Integers,
    x_scale: Floats,
    x_zero_point: Integers,
    w: Integers,
    w_scale: Floats,
    w_zero_point: Integers,
    y_scale: Floats,
    y_zero_point: Integers,
    bias: Integers | None = None,
    *,
    channels_last: Literal[0, 1] = 0,
    **attributes: Any,
) -> Value:
    others = x_scale, x_zero_point, w, w_scale, w_zero_point, y_scale, y_zero_point, bias
    return _in_layout(
        channels_last, lambda src: quantised.quantised_convolution(src, *others, **attributes), x
    )


@operator("NhwcMaxPool", MICROSOFT, **layers.SPATIAL)
@with_attributes_of(layers.max_pool)
def max_pool(x: Value, **attributes: Any) -> Value:
    return _in_layout(1, lambda plain: layers.max_pool(plain, **attributes)[0], x)


@operator("QGemm", MICROSOFT, **takes_bytes(0, 3))
def gemm(
    a: Integers,
    a_scale: Floats,
    a_zero_point: Integers,
    b: Integers,
    b_scale: Floats,
    b_zero_point: Integers,
    c: Integers | None = None,
    y_scale: Floats | None = None,
    y_zero_point: Integers | None = None,
    *,
    alpha: float = 1.0,
    transA: Literal[0, 1] = 0,
    transB: Literal[0, 1] = 0,
) -> Value:
    """`c` is in the units of the sums. With no `y_scale` the result is real."""
    if (a.rank, b.rank) != (2, 2):
        raise ValueError(f"A has shape {a.shape} and B {b.shape}; they must be matrices")
    a, b = ops.swap_last_axes(a) if transA else a, ops.swap_last_axes(b) if transB else b
    a_zero_point = as_scalar(a_zero_point, "a_zero_point")
    sums = ops.cast(quantised.integer_matmul(a, b, a_zero_point, b_zero_point), F32)
    total = ops.step("add", sums, ops.cast(c, F32)) if c else sums
    scale = ops.step("mul", ops.step("mul", as_scalar(a_scale, "a_scale"), alpha), b_scale)
    real = ops.step("mul", total, scale)
    require_shape("the scaled product", real.shape, sums.shape)
    return _quantised(real, y_scale, y_zero_point, a) if y_scale else real


@operator("MatMulIntegerToFloat", MICROSOFT, **takes_bytes(0, 1))
def integer_matmul_to_float(
    a: Integers,
    b: Integers,
    a_scale: Floats,
    b_scale: Floats,
    a_zero_point: Integers | None = None,
    b_zero_point: Integers | None = None,
    bias: Floats | None = None,
) -> Value:
    sums = ops.cast(quantised.integer_matmul(a, b, a_zero_point, b_zero_point), F32)
    scales = (ops.reshape(each, ()) if each.size == 1 else each for each in (a_scale, b_scale))
    real = ops.step("mul", sums, ops.step("mul", *(ops.cast(each, F32) for each in scales)))
    real = ops.step("add", real, bias) if bias else real
    require_shape("the scaled product", real.shape, sums.shape)
    return ops.cast(real, a_scale.dtype)


@operator("DynamicQuantizeMatMul", MICROSOFT, **takes_bytes(1))
def dynamic_matmul(
    a: Floats,
    b: Integers,
    b_scale: Floats,
    b_zero_point: Integers | None = None,
    bias: Floats | None = None,
) -> Value:
    stored, scale, zero_point = quantised.dynamic_quantize(a)
    real = integer_matmul_to_float(stored, b, scale, b_scale, zero_point, b_zero_point, bias)
    return ops.cast(real, a.dtype)
