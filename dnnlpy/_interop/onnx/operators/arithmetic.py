"""Operators that compute each element by itself."""

import functools
import math
from typing import Literal

import ml_dtypes

from ...._graph import ops
from ...._graph.evaluate import data_of
from ...._graph.graph import Value, scalar
from ...._problems.types import BOOL, F32, F64, FLOATS, S32, S64, U32, U64, DType
from ..table import Translator, operator
from .common import as_scalar, float_of, unrounded, widened
from .float8 import RoundMode, converted, decoded

# The step of each operator that has no attributes.
_UNARY = {
    "Abs": "abs", "Acos": "acos", "Acosh": "acosh", "Asin": "asin", "Asinh": "asinh",
    "Atan": "atan", "Atanh": "atanh", "Ceil": "ceil", "Cos": "cos", "Cosh": "cosh", "Exp": "exp",
    "Expm1": "expm1", "Floor": "floor", "Log": "log", "Log1p": "log1p",
    "Mish": "mish", "Neg": "neg", "Reciprocal": "reciprocal", "Relu": "relu", "Round": "round",
    "Sigmoid": "logistic", "Sign": "sign", "Sin": "sin", "Sinh": "sinh", "Sqrt": "sqrt",
    "Tan": "tan", "Tanh": "tanh",
}  # fmt: skip
_OF_SEVERAL = {
    "Add": "add", "Sub": "sub", "Mul": "mul", "Div": "div", "Max": "max",
    "Min": "min", "Equal": "eq", "Greater": "gt", "GreaterOrEqual": "ge", "Less": "lt",
    "LessOrEqual": "le", "And": "min", "Or": "max", "Xor": "ne", "BitwiseAnd": "bit_and",
    "BitwiseOr": "bit_or", "BitwiseXor": "bit_xor",
}  # fmt: skip
_LAST_ODD_FLOAT32 = 2**24 - 1


def _unary(step: str) -> Translator:
    def translate(x: Value) -> Value:
        return ops.step(step, x)

    return translate


def _of_several(step: str) -> Translator:
    def translate(*inputs: Value) -> Value:
        return functools.reduce(functools.partial(ops.step, step), inputs)

    return translate


for _name, _step in _UNARY.items():
    operator(_name)(_unary(_step))
for _name, _step in _OF_SEVERAL.items():
    operator(_name)(_of_several(_step))


@operator("Sum")
def total(first: Value, *others: Value) -> Value:
    start = unrounded(first) if len(others) > 1 else first
    return ops.cast(_of_several("add")(start, *others), first.dtype)


@operator("Mean")
def mean(first: Value, *others: Value) -> Value:
    summed = _of_several("add")(widened(first), *others)
    return ops.step("div", summed, 1 + len(others), dtype=first.dtype)


@operator("Mod")
def mod(a: Value, b: Value, *, fmod: Literal[0, 1] = 0) -> Value:
    return ops.step("fmod" if fmod else "mod", a, b)


@operator("Pow")
def power(x: Value, y: Value) -> Value:
    if y.dtype == F64 or (x.dtype not in FLOATS and y.dtype in FLOATS):
        return ops.cast(ops.step("power", ops.cast(x, F64), y), x.dtype)
    if x.dtype not in FLOATS or y.dtype not in (S32, S64, U32, U64):
        return ops.step("power", x, y)
    if y.is_constant and (abs(data_of(y).astype(F64)) <= _LAST_ODD_FLOAT32).all():
        return ops.step("power", x, y)
    # A large odd exponent would become an even float, and the result would lose its sign. So one
    # factor of it is taken apart.
    is_large = ops.step("gt", ops.step("abs", y), _LAST_ODD_FLOAT32)
    odd = ops.where(is_large, ops.step("fmod", y, 2), scalar(0, y.dtype))
    factors = (ops.step("power", unrounded(x), each) for each in (ops.step("sub", y, odd), odd))
    return ops.step("mul", *factors, dtype=x.dtype)


@operator("Erf")
def erf(x: Value) -> Value:
    return ops.cast(ops.step("erf", x if x.dtype in FLOATS else widened(x)), x.dtype)


@operator("Not")
def logical_not(x: Value) -> Value:
    return ops.step("eq", x, 0)


@operator("BitwiseNot")
def bitwise_not(x: Value) -> Value:
    return ops.step("sub", ops.step("neg", x), 1)


@operator("BitShift", since=11)
def bit_shift(x: Value, distance: Value, *, direction: Literal["LEFT", "RIGHT"]) -> Value:
    return ops.step(f"shift_{direction.lower()}", x, distance)


@operator("IsNaN")
def is_nan(x: Value) -> Value:
    return ops.step("isnan", decoded(x))


@operator("IsInf")
def is_inf(
    x: Value, *, detect_negative: Literal[0, 1] = 1, detect_positive: Literal[0, 1] = 1
) -> Value:
    x = decoded(x)
    if detect_negative and detect_positive:
        return ops.step("isinf", x)
    if detect_negative or detect_positive:
        return ops.step("eq", x, math.inf if detect_positive else -math.inf)
    return ops.expand(scalar(False, BOOL), x.shape)


@operator("Where")
def where(condition: Value, x: Value, y: Value) -> Value:
    return ops.where(condition, x, y)


@operator("Cast")
def cast(x: Value, *, to: DType, saturate: int = 1, round_mode: RoundMode = "up") -> Value:
    return converted(x, to, bool(saturate), round_mode)


@operator("CastLike")
def cast_like(x: Value, like: Value, *, saturate: int = 1, round_mode: RoundMode = "up") -> Value:
    return converted(x, like.dtype, bool(saturate), round_mode)


@operator("BitCast")
def bit_cast(x: Value, *, to: DType) -> Value:
    return ops.bitcast(x, to)


@operator("Clip")
def clip(
    x: Value, min: Value | float | None = None, max: Value | float | None = None, *, version: int
) -> Value:
    """An absent bound is the largest finite number: of float32 before opset 11, then of `x`."""
    if x.dtype in FLOATS:
        dtype = x.dtype if version >= 11 else F32
        largest = float(ml_dtypes.finfo(dtype).max)  # type: ignore[no-untyped-call]
        min, max = -largest if min is None else min, largest if max is None else max
    low, high = (float_of(each) if isinstance(each, Value) else each for each in (min, max))
    if low is not None and high is not None and low <= high:
        return ops.step("clip", x, alpha=low, beta=high)
    for step, bound in (("max", min), ("min", max)):
        if isinstance(bound, Value):
            x = ops.step(step, x, as_scalar(bound, "a bound"))
        elif bound is not None:
            x = ops.step(step, x, scalar(bound, F64 if x.dtype == F64 else F32))
    return x


@operator("Shrink")
def shrink(x: Value, *, bias: float = 0.0, lambd: float = 0.5) -> Value:
    """ONNX's function would round both attributes to the type of `x`."""
    wide = widened(x)
    is_whole = x.dtype not in FLOATS and bias.is_integer() and abs(bias) < 2**63
    exact = ops.cast(x, S64) if is_whole else wide
    raised, lowered = (ops.step(step, exact, bias) for step in ("add", "sub"))
    rest = ops.where(ops.step("gt", wide, lambd), lowered, scalar(0, exact.dtype))
    return ops.cast(ops.where(ops.step("lt", wide, -lambd), raised, rest), x.dtype)


@operator("LeakyRelu")
def leaky_relu(x: Value, *, alpha: float = 0.01) -> Value:
    return ops.step("relu", x, alpha=alpha)


@operator("PRelu")
def prelu(x: Value, slope: Value) -> Value:
    return ops.step("prelu", x, slope)


@operator("Elu")
def elu(x: Value, *, alpha: float = 1.0) -> Value:
    return ops.step("elu", x, alpha=alpha)


@operator("Celu")
def celu(x: Value, *, alpha: float = 1.0) -> Value:
    wide = widened(x)
    below = ops.step("mul", ops.step("expm1", ops.step("div", wide, alpha)), alpha)
    return ops.cast(ops.where(ops.step("gt", wide, 0), wide, below), x.dtype)


@operator("Selu")
def selu(
    x: Value, *, alpha: float = 1.6732632423543772, gamma: float = 1.0507009873554805
) -> Value:
    unscaled = ops.step("elu", widened(x), alpha=alpha)
    return ops.step("mul", unscaled, gamma, dtype=x.dtype)


@operator("Gelu")
def gelu(x: Value, *, approximate: Literal["none", "tanh"] = "none") -> Value:
    return ops.step("gelu_tanh" if approximate == "tanh" else "gelu_erf", x)


@operator("HardSigmoid")
def hard_sigmoid(x: Value, *, alpha: float = 0.2, beta: float = 0.5) -> Value:
    return ops.step("hardsigmoid", x, alpha=alpha, beta=beta)


@operator("HardSwish")
def hard_swish(x: Value) -> Value:
    return ops.step("hardswish", x, alpha=1 / 6, beta=0.5)


@operator("Swish")
def swish(x: Value, *, alpha: float = 1.0) -> Value:
    return ops.step("swish", x, alpha=alpha)


@operator("Softplus")
def softplus(x: Value) -> Value:
    return ops.step("soft_relu", x, alpha=1)


@operator("Softsign")
def softsign(x: Value) -> Value:
    return ops.step("div", x, ops.step("add", ops.step("abs", widened(x)), 1))
