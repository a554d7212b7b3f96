"""Activations and their gradients."""

import math
from collections.abc import Callable
from typing import Any

from ...._graph import ops
from ...._graph.graph import Value
from ...._graph.ops import step
from .common import (
    Expected,
    add,
    choose,
    converted,
    div,
    mul,
    number,
    one_minus,
    require,
    require_floats,
    sub,
    times,
    translates,
    wide,
)

_CUBIC = 0.044715  # the weight of the cube in GELU's approximation by tanh
_SLOPE = math.sqrt(2 / math.pi)


def _formula(names: str) -> Callable[[Callable[..., Any]], None]:
    """Enters a function of floats. Its tensors come in the type that the arithmetic is done in."""

    def enter(function: Callable[..., Any]) -> None:
        @translates(names)
        def translate(out: Expected, *arguments: Any) -> Any:
            require_floats(*(x for x in arguments if isinstance(x, Value)))
            return function(*(wide(x) if isinstance(x, Value) else x for x in arguments))

    return enter


def _logistic(x: Value) -> Value:
    return step("logistic", x)


def _strictly_between(x: Value, low: float, high: float) -> Value:
    return step("min", step("gt", x, low), step("lt", x, high))


# These are one step each, which reads and writes halves by itself.
translates("relu")(lambda out, x: step("relu", x))
translates("leaky_relu")(lambda out, x, slope: step("relu", x, alpha=slope))
translates("sigmoid")(lambda out, x: _logistic(converted(x, out.dtype)))
translates("silu")(lambda out, x: step("swish", x, alpha=1))
translates("mish")(lambda out, x: step("mish", x))
translates("hardsigmoid")(lambda out, x: step("hardsigmoid", x, alpha=1 / 6, beta=0.5))
translates("hardswish")(lambda out, x: step("hardswish", x, alpha=1 / 6, beta=0.5))
translates("gelu")(lambda out, x, form: step("gelu_tanh" if form == "tanh" else "gelu_erf", x))
translates("_prelu_kernel")(lambda out, x, slopes: step("prelu", x, slopes))


@translates("hardtanh")
def _hardtanh(out: Expected, x: Value, low: float, high: float) -> Value:
    require_floats(x)
    require(low <= high, "bounds in order")
    return step("clip", x, alpha=low, beta=high)


@_formula("elu")
def _elu(x: Value, alpha: float, scale: float, input_scale: float) -> Value:
    if input_scale == 1:
        return times(step("elu", x, alpha=alpha), scale)
    negative = mul(step("expm1", mul(x, input_scale)), alpha)
    return times(choose(step("gt", x, 0), x, negative), scale)


@_formula("celu")
def _celu(x: Value, alpha: float) -> Value:
    return choose(step("gt", x, 0), x, mul(step("expm1", div(x, alpha)), alpha))


@_formula("softplus")
def _softplus(x: Value, beta: float, threshold: float) -> Value:
    return choose(step("gt", times(x, beta), threshold), x, step("soft_relu", x, alpha=beta))


@translates("threshold")
def _threshold(out: Expected, x: Value, threshold: float, fill: float) -> Value:
    require_floats(x)
    return choose(step("le", x, number(threshold, wide(x).dtype)), fill, x)


@_formula("glu")
def _glu(x: Value, dim: int) -> Value:
    half = x.shape[dim] // 2
    return mul(ops.cut(x, dim, slice(half)), _logistic(ops.cut(x, dim, slice(half, None))))


@_formula("glu_backward")
def _glu_backward(grad: Value, x: Value, dim: int) -> Value:
    half = x.shape[dim] // 2
    gate = _logistic(ops.cut(x, dim, slice(half, None)))
    of_first = mul(grad, gate)
    of_second = mul(mul(of_first, one_minus(gate)), ops.cut(x, dim, slice(half)))
    return ops.concat([of_first, of_second], dim)


@_formula("threshold_backward")
def _threshold_backward(grad: Value, x: Value, threshold: float) -> Value:
    return choose(step("le", x, threshold), 0, grad)


@_formula("leaky_relu_backward")
def _leaky_relu_backward(grad: Value, x: Value, slope: float, is_result: bool) -> Value:
    require(slope >= 0 or not is_result, "a slope that keeps the sign")
    return choose(step("gt", x, 0), grad, mul(grad, slope))


@_formula("_prelu_kernel_backward")
def _prelu_backward(grad: Value, x: Value, slopes: Value) -> tuple[Value, Value]:
    is_positive = step("gt", x, 0)
    return choose(is_positive, grad, mul(grad, slopes)), choose(is_positive, 0, mul(grad, x))


@_formula("hardtanh_backward")
def _hardtanh_backward(grad: Value, x: Value, low: float, high: float) -> Value:
    return choose(step("max", step("le", x, low), step("ge", x, high)), 0, grad)


@_formula("hardsigmoid_backward")
def _hardsigmoid_backward(grad: Value, x: Value) -> Value:
    return choose(_strictly_between(x, -3, 3), div(grad, 6), 0)


@_formula("hardswish_backward")
def _hardswish_backward(grad: Value, x: Value) -> Value:
    middle = mul(step("linear", x, alpha=1 / 3, beta=0.5), grad)
    return choose(step("le", x, -3), 0, choose(step("lt", x, 3), middle, grad))


@_formula("sigmoid_backward")
def _sigmoid_backward(grad: Value, y: Value) -> Value:
    return mul(mul(one_minus(y), y), grad)


@_formula("tanh_backward")
def _tanh_backward(grad: Value, y: Value) -> Value:
    return mul(one_minus(step("square", y)), grad)


@_formula("silu_backward")
def _silu_backward(grad: Value, x: Value) -> Value:
    gate = _logistic(x)
    return mul(mul(add(mul(one_minus(gate), x), 1), gate), grad)


@_formula("mish_backward")
def _mish_backward(grad: Value, x: Value) -> Value:
    gate = step("tanh", step("soft_relu", x, alpha=1))
    return mul(add(mul(mul(one_minus(step("square", gate)), _logistic(x)), x), gate), grad)


@_formula("softplus_backward")
def _softplus_backward(grad: Value, x: Value, beta: float, threshold: float) -> Value:
    scaled = times(x, beta)
    return choose(step("gt", scaled, threshold), grad, mul(_logistic(scaled), grad))


@_formula("elu_backward")
def _elu_backward(
    grad: Value, alpha: float, scale: float, input_scale: float, is_result: bool, x: Value
) -> Value:
    require(alpha >= 0 or not is_result, "an alpha that keeps the sign")
    if is_result:
        slope = add(x, alpha * scale)
    else:
        slope = times(step("exp", times(x, input_scale)), alpha * scale)
    return mul(choose(step("le", x, 0), times(slope, input_scale), scale), grad)


@_formula("gelu_backward")
def _gelu_backward(grad: Value, x: Value, form: str) -> Value:
    """GELU is `x * gate(x)`, so its slope is `gate + x * density`."""
    square = step("square", x)
    if form == "tanh":
        gate = _logistic(mul(step("linear", square, alpha=2 * _SLOPE * _CUBIC, beta=2 * _SLOPE), x))
        inner_slope = step("linear", square, alpha=6 * _SLOPE * _CUBIC, beta=2 * _SLOPE)
        density = mul(sub(gate, step("square", gate)), inner_slope)
    else:
        gate = step("linear", step("erf", mul(x, math.sqrt(0.5))), alpha=0.5, beta=0.5)
        density = mul(step("exp", mul(square, -0.5)), _SLOPE / 2)
    return mul(add(mul(density, x), gate), grad)


@translates("native_dropout_backward")
def _masked(out: Expected, x: Value, mask: Value, scale: float) -> Value:
    """Dropout does the same in both directions, once its mask is drawn."""
    return times(mul(wide(x), mask), scale)
